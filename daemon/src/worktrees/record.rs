//! A worktree's stored metadata. Changing these types changes the stored format.

use std::path::PathBuf;

use agentd_checkpoint::worktree::Worktree;
use agentd_harness::WorktreePaths;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::ids::SessionId;

pub const RECORD_PREFIX: &str = "worktree/";

/// The record outlives the checkout and the session, for as long as the work is saved under a ref.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorktreeRecord {
    pub worktree: Worktree,
    /// The checkout whose `HEAD` was the base, and into which the work is applied: the project, or another worktree.
    pub source_root: PathBuf,
    /// The session that the worktree was created for.
    pub session_id: SessionId,
    /// That session's name when it was created.
    pub session_name: String,
    pub run_id: Option<String>,
    pub created_at: Timestamp,
    pub is_discarded: bool,
    /// Until this time the refs are kept, even if the work has been applied or discarded.
    pub retained_until: Option<Timestamp>,
}

impl WorktreeRecord {
    pub fn to_paths(&self) -> WorktreePaths {
        let Worktree { root, repository, .. } = &self.worktree;
        WorktreePaths { root: root.clone(), common_directory: repository.common_directory.clone() }
    }
}

pub fn format_record_key(name: &str) -> String {
    format!("{RECORD_PREFIX}{name}")
}
