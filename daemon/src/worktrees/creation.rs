//! Creates a session in a new worktree.

use std::path::Path;
use std::sync::Arc;

use agentd_checkpoint::worktree::Repository;
use agentd_harness::{PromptOrigin, Workspace};
use jiff::Timestamp;

use super::{WorktreeRecord, Worktrees};
use crate::ids::RunId;
use crate::sessions::{Lease, NewSession};
use crate::{Error, ErrorKind, Result, files};

/// Fails unless `origin` may write the checkout at `root`. Creating a worktree from it adds a branch to its repository.
pub fn check_worktree_access(origin: &PromptOrigin, root: &Path) -> Result<()> {
    if origin.scope().is_none_or(|scope| scope.can_write_checkout(root)) {
        return Ok(());
    }
    Err(ErrorKind::Denied.with_message(format_args!(
        "this session may not write {}, so it cannot create a worktree of it; ask the user",
        root.display()
    )))
}

impl Worktrees {
    /// Returns the repository and the commit from which a worktree for `workspace` would start.
    pub async fn find_base(&self, workspace: &Workspace) -> Result<(Repository, String)> {
        let Some(paths) = &workspace.worktree else {
            let workspace = workspace.clone();
            let discover = move || Repository::discover(workspace.project_root(), &workspace.env);
            return Ok(tokio::task::spawn_blocking(discover).await??);
        };
        // The `.git` file of a worktree is not used, because its agent can write it.
        let build_error = || {
            ErrorKind::NotReady
                .with_message(format_args!("the worktree {} has no commit to start from", paths.root.display()))
        };
        let guard = self.lock(self.parse_name(&paths.root).unwrap_or_default()).await?.ok_or_else(build_error)?;
        let head = guard.run_blocking(|worktree| worktree.resolve_head()).await?.ok_or_else(build_error)?;
        Ok((guard.record.worktree.repository, head))
    }

    /// Like [`crate::sessions::SessionRegistry::create`], but moves the session to the same directory of a new worktree.
    /// Also returns warnings. If the creation fails or is interrupted, clean-up removes the worktree.
    pub async fn create_session(
        self: &Arc<Self>,
        mut request: NewSession<'_>,
        run_id: Option<RunId>,
    ) -> Result<(Lease, Vec<String>)> {
        let source = request.record.to_workspace(Arc::new(request.env.clone()));
        self.sessions.assign_name(&mut request.record)?;
        let session_id = request.id.get_or_insert_with(|| self.sessions.generate_unused_id()).clone();
        let (repository, base) = self.find_base(&source).await?;

        let naming_guard = self.naming_lock.lock().await;
        let worktrees = self.clone();
        let session_name = request.record.name.clone();
        let plan_worktree = move || {
            files::create_private_dir(&worktrees.directory)?;
            // A record that cannot be read still occupies its name.
            let is_name_taken = |name: &str| !matches!(worktrees.load_record(name), Ok(None));
            Ok::<_, Error>(repository.plan_worktree(&worktrees.directory, &session_name, base, is_name_taken)?)
        };
        let record = WorktreeRecord {
            worktree: tokio::task::spawn_blocking(plan_worktree).await??,
            source_root: source.checkout_root().into(),
            session_id,
            session_name: request.record.name.clone(),
            run_id: run_id.map(|id| id.to_string()),
            created_at: Timestamp::now(),
            is_discarded: false,
            retained_until: None,
        };
        let name = record.worktree.name();
        // The lease comes first, so that clean-up does not see a worktree without a session.
        let _worktree_lease = self.start_lease(name);
        self.save_record(&record).await?;
        drop(naming_guard);

        let subdirectory = source.cwd.strip_prefix(source.checkout_root()).unwrap_or(Path::new(""));
        request.record.cwd = record.worktree.root.iter().chain(subdirectory).collect();
        request.record.project = Some(source.project_root().into());
        request.record.worktree = Some(record.to_paths());
        request.record.has_own_worktree = true;
        let warnings = match self.lock(name).await? {
            Some(guard) => guard.ensure_checkout(&request.record.cwd).await?,
            None => return Err(ErrorKind::Storage.with_message(format_args!("the worktree `{name}` has no record"))),
        };
        tracing::info!(session_id = %record.session_id, worktree = name, "worktree created");
        Ok((self.sessions.create(request).await?, warnings))
    }

    /// Like [`Self::create_session`], but logs the warnings, since no user is waiting.
    pub async fn create_unattended_session(
        self: &Arc<Self>,
        request: NewSession<'_>,
        run_id: Option<RunId>,
    ) -> Result<Lease> {
        let (lease, warnings) = self.create_session(request, run_id).await?;
        for warning in warnings {
            tracing::warn!(session_id = %lease.session_entry.id, warning, "the new worktree lacks a file");
        }
        Ok(lease)
    }
}
