//! The use cases that span the daemon's parts.

mod backup;
mod changes;
mod concurrent_writers;
mod dispatch;
mod doctor;
mod entries;
mod jobs;
mod maintenance;
mod rewind;
mod rewind_note;
mod session_opening;
mod session_removal;
mod trust;
mod worktree_cleanup;
mod worktrees;

use std::sync::Arc;

use agentd_extensions::learning::Learning;
use agentd_harness_state::policy::PolicyStore;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

pub use backup::{BackupService, restore};
pub use changes::ChangeService;
pub use dispatch::{ConditionSandboxes, RunDispatcher};
pub use doctor::{Doctor, Finding};
pub use entries::{EntryChange, EntrySelector, EntryService};
pub use jobs::{JobDestination, JobService};
pub use maintenance::Maintenance;
pub use rewind::{RewindOptions, RewindResult, RewindScope, RewindService};
pub use session_opening::{Caller, OpenedSession, SessionOpener, SessionOptions};
pub use session_removal::{RemovalReason, SessionRemover};
pub use trust::TrustService;
pub use worktrees::{WorktreeService, WorktreeView};

use crate::config::SettingsSource;
use crate::features::approvals::ApprovalResolver;
use crate::features::questions::Questions;
use crate::inbox::Inbox;
use crate::models::Models;
use crate::scheduler::Scheduler;
use crate::sessions::SessionRegistry;
use crate::store::Store;
use crate::usage::{BudgetTracker, UsageHistory};

/// The components that RPC handlers call. This struct has no behaviour, and no component refers to it.
pub struct Services {
    pub started_at: Timestamp,
    /// Cancelled when the daemon begins to shut down.
    pub closing: CancellationToken,
    pub settings: SettingsSource,
    pub store: Store,
    pub sessions: Arc<SessionRegistry>,
    pub scheduler: Arc<Scheduler>,
    pub inbox: Arc<Inbox>,
    pub models: Arc<Models>,
    pub usage: Arc<UsageHistory>,
    pub spending: Arc<BudgetTracker>,
    pub policies: Arc<PolicyStore>,
    pub learning: Arc<Learning>,
    pub approvals: ApprovalResolver,
    pub questions: Arc<Questions>,
    pub opener: SessionOpener,
    pub remover: Arc<SessionRemover>,
    pub jobs: JobService,
    pub rewinds: RewindService,
    pub changes: ChangeService,
    pub entries: EntryService,
    pub trust: TrustService,
    pub worktrees: Arc<WorktreeService>,
    pub doctor: Doctor,
    pub backup: BackupService,
}
