//! Maps process tags to prompt origins, to distinguish a session's processes from the user's.

use std::collections::HashMap;
use std::sync::LazyLock;

use agentd_sandbox::{ProcessTag, TagLookup, read_process_tag};
use parking_lot::Mutex;

use crate::PromptOrigin;

static SENDERS_BY_TAG: LazyLock<Mutex<HashMap<ProcessTag, PromptOrigin>>> = LazyLock::new(Mutex::default);

/// The owner of a process.
#[derive(Clone, Debug, PartialEq)]
pub enum Peer {
    /// No session of this program started the process.
    External,
    /// A session started the process, whose prompts have this origin.
    Session(PromptOrigin),
    /// The process may belong to a session, but it has exited or has changed its tag.
    Unknown,
}

/// Returns the owner of the process `pid`. On systems other than Linux, every process is external.
pub fn identify_peer(pid: i32) -> Peer {
    match read_process_tag(pid) {
        TagLookup::Untagged => Peer::External,
        TagLookup::Tagged(tag) => SENDERS_BY_TAG.lock().get(&tag).cloned().map_or(Peer::Unknown, Peer::Session),
        TagLookup::Unreadable => Peer::Unknown,
    }
}

/// Returns a new tag that identifies processes as `sender` until it is passed to [`unregister_tag`].
pub fn register_sender(sender: PromptOrigin) -> ProcessTag {
    let tag = ProcessTag::new_random();
    SENDERS_BY_TAG.lock().insert(tag, sender);
    tag
}

pub fn unregister_tag(tag: ProcessTag) {
    SENDERS_BY_TAG.lock().remove(&tag);
}
