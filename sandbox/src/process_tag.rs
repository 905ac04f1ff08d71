//! Tags that identify a process tree, even after a process is reparented or clears its environment.
//!
//! A tag is a pair of resource limits that Linux passes to every descendant and does not enforce. A process can lower
//! these limits but cannot raise them. All tags have the same sum, so a lowered tag is still recognized as a tag, and
//! never equals another generated tag.

use std::sync::LazyLock;

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

const TAG_RANGE: u64 = 1 << 40;

/// Tags are below this process's limits, which are themselves a tag if this process descends from a tagged one.
/// The limits are zero on a system without `/proc`, where tags are not applied.
static BASE_LIMITS: LazyLock<[u64; 2]> = LazyLock::new(|| read_hard_limits("self").unwrap_or_default());

/// The hard limits on file locks and on resident memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessTag([u64; 2]);

/// The result of [`read_process_tag`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TagLookup {
    /// The process has no tag that this process could have applied.
    Untagged,
    /// The process has this tag. If the process lowered its limits, the tag equals no generated tag.
    Tagged(ProcessTag),
    /// The limits could not be read, typically because the process has exited.
    Unreadable,
}

/// Reads the tag of the process `pid`. On systems other than Linux, every process is untagged.
pub fn read_process_tag(pid: i32) -> TagLookup {
    if !cfg!(target_os = "linux") || pid == 0 {
        return TagLookup::Untagged;
    }
    match read_hard_limits(&pid.to_string()) {
        Some(limits) if limits[0] >= BASE_LIMITS[0] || limits[1] >= BASE_LIMITS[1] => TagLookup::Untagged,
        Some(limits) => TagLookup::Tagged(ProcessTag(limits)),
        None => TagLookup::Unreadable,
    }
}

impl ProcessTag {
    /// Generates a random tag.
    pub fn new_random() -> Self {
        let [lock_limit, memory_limit] = BASE_LIMITS.map(|limit| limit.min(1 << 62));
        let range = TAG_RANGE.min(lock_limit / 2).min(memory_limit / 2).max(2);
        let offset = fastrand::u64(1..range);
        Self([lock_limit.saturating_sub(offset), memory_limit.saturating_sub(range - offset)])
    }

    /// Returns the limit on file locks, by which a script can find tagged processes in `/proc/*/limits`.
    pub fn lock_limit(self) -> u64 {
        self.0[0]
    }

    /// Tags the process `pid`, or the calling process if `pid` is `None`.
    #[cfg(target_os = "linux")]
    pub fn apply_to_process(self, pid: Option<Pid>) -> std::io::Result<()> {
        use rustix::process::{Resource, Rlimit, prlimit};
        for (resource, limit) in [Resource::Locks, Resource::Rss].into_iter().zip(self.0.map(Some)) {
            prlimit(pid, resource, Rlimit { current: limit, maximum: limit })?;
        }
        Ok(())
    }

    /// Does nothing, because only Linux supports tags.
    #[cfg(not(target_os = "linux"))]
    pub fn apply_to_process(self, _: Option<Pid>) -> std::io::Result<()> {
        Ok(())
    }
}

/// `process` is a process id or `self`. Returns `None` if its limits cannot be read.
fn read_hard_limits(process: &str) -> Option<[u64; 2]> {
    let table = std::fs::read_to_string(format!("/proc/{process}/limits")).ok()?;
    let parse_hard_limit = |name| {
        let value = table.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().nth(1)?;
        // The only non-numeric value is `unlimited`.
        Some(value.parse().unwrap_or(u64::MAX))
    };
    Some([parse_hard_limit("Max file locks")?, parse_hard_limit("Max resident set")?])
}
