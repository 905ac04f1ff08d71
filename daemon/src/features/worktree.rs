//! Tells the model that it works in a worktree, saves a child's work, and requests clean-up after unattended work.

use std::sync::Arc;

use agentd_harness::{BoxError, Context, Extension, Section, Status, TurnEnd, Workspace, async_trait};

use crate::events::{SessionEvent, SessionSubscriber};
use crate::sessions::SessionEntry;
use crate::worktrees::Worktrees;

#[derive(Clone)]
pub struct WorktreeSession {
    pub worktrees: Arc<Worktrees>,
    pub session_entry: Arc<SessionEntry>,
}

#[async_trait]
impl Extension for WorktreeSession {
    fn name(&self) -> &str {
        "worktree"
    }

    fn build_system_sections(&self, workspace: &Workspace) -> Vec<Section> {
        let Some(worktree) = &workspace.worktree else { return Vec::new() };
        let text = format!(
            "You work in {}, your own git worktree of {}. Change files only in the worktree, and stay on its branch. \
             Committing is optional: the user reviews and applies all changes that git does not ignore. \
             The main git directory is read-only, so git reports a harmless error about `packed-refs.lock`.",
            worktree.root.display(),
            workspace.project_root().display()
        );
        vec![Section { source: "worktree".into(), text }]
    }

    /// A child's report refers its parent to the snapshot ref, so that ref must be current.
    async fn on_turn_end(&self, _: &Context, _: TurnEnd<'_>) -> Result<(), BoxError> {
        let record = self.session_entry.record();
        if record.has_own_worktree
            && record.parent.is_some()
            && let Some(name) = self.worktrees.parse_name(&record.cwd)
            && let Some(guard) = self.worktrees.lock(name).await?
        {
            guard.run_blocking(|worktree| worktree.take_snapshot()).await?;
        }
        Ok(())
    }
}

impl SessionSubscriber for WorktreeSession {
    fn handle_event(&self, event: SessionEvent<'_>) {
        if matches!(event, SessionEvent::StatusChanged(Status::Idle)) && self.session_entry.record().job.is_some() {
            self.worktrees.request_cleanup(&self.session_entry.cwd());
        }
    }
}
