//! The warning about two sessions that can change the same checkout.

use agentd_harness::confine::Permissions;
use agentd_harness::{PromptOrigin, Status};

use crate::config::Settings;
use crate::sessions::{SessionEntry, SessionRegistry};

const READING_TOOLS: [&str; 4] = ["read", "grep", "find", "ls"];

/// Returns a warning if `new_session` can write, and so can another session that has a turn running in its checkout.
pub fn find_concurrent_writer_warning(
    sessions: &SessionRegistry,
    new_session: &SessionEntry,
    settings: &Settings,
    origin: &PromptOrigin,
) -> Option<String> {
    let find_writable_root = |session_entry: &SessionEntry| {
        let record = session_entry.record();
        let can_write = session_entry.resolve_permissions(settings) != Permissions::ReadOnly
            && record.tools.as_ref().is_none_or(|tools| tools.iter().any(|name| !READING_TOOLS.contains(&&**name)));
        if can_write { Some(record.to_workspace(Default::default()).checkout_root().to_owned()) } else { None }
    };
    // The session that runs the command knows about the new one.
    let is_creator = |id: &str| matches!(origin, PromptOrigin::Agent { session, .. } if session == id);
    let mut running_sessions = sessions.list_loaded();
    running_sessions.retain(|other| {
        other.id != new_session.id
            && !is_creator(&other.id)
            && matches!(other.to_view().status, Status::Running | Status::Waiting(_))
    });
    let root = find_writable_root(new_session)?;
    let other = running_sessions.iter().find(|other| find_writable_root(other).as_ref() == Some(&root))?;
    Some(format!(
        "the session {} is already running in {}, and the two can overwrite each other's changes; `--worktree` gives a \
         session its own git checkout",
        other.name(),
        root.display()
    ))
}
