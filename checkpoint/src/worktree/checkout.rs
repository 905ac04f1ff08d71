//! Creates and deletes a worktree's checkout, branch and refs.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::git::LockedWorktree;
use super::{Result, Snapshot, Worktree, WorktreeError, wrap_io_error};

impl Worktree {
    /// Whether the checkout exists and is complete.
    pub fn has_checkout(&self) -> bool {
        self.root.is_dir() && !self.get_marker_path().exists()
    }

    /// Whether anything of the worktree is on disk outside the repository, even after an interrupted operation.
    pub fn has_files(&self) -> bool {
        self.root.exists() || self.get_private_directory().exists()
    }

    /// Creates the checkout from the latest snapshot, or else from the base, unless it exists. Returns warnings about
    /// included files that were not copied.
    pub fn ensure_checkout(&self) -> Result<Vec<String>> {
        if self.has_checkout() {
            return Ok(Vec::new());
        }
        let locked = LockedWorktree::acquire(self)?;
        locked.delete_checkout_files()?;
        let warnings = locked.create_checkout().inspect_err(|_| {
            // The marker remains, so the next operation repeats a deletion that fails here.
            let _ = locked.delete_checkout_files();
        })?;
        let marker_path = self.get_marker_path();
        fs::remove_file(&marker_path)
            .and_then(|()| File::open(&locked.private_directory)?.sync_all())
            .map_err(wrap_io_error(&marker_path))?;
        Ok(warnings)
    }

    /// Saves the work under refs, and then deletes the checkout. The branch is deleted too, if it has no commits.
    /// No process may be using the checkout.
    pub fn remove_checkout(&self) -> Result<Snapshot> {
        let locked = LockedWorktree::acquire(self)?;
        let snapshot = locked.take_snapshot()?;
        if let Some(path) = snapshot.nested_repositories.first() {
            return Err(WorktreeError::NestedRepository(self.root.join(path)));
        }
        if self.has_checkout() {
            locked.save_ignored_files()?;
        }
        locked.delete_checkout_files()?;
        locked.delete_branch_if_merged_into(&self.base)?;
        delete_directory(&locked.private_directory)?;
        Ok(snapshot)
    }

    /// Deletes the branch, unless it has a commit that `snapshot` lacks, or is checked out.
    pub fn delete_branch(&self, snapshot: &Snapshot) -> Result<()> {
        let locked = LockedWorktree::acquire(self)?;
        locked.delete_branch_if_merged_into(&snapshot.commit)?;
        locked.release()
    }

    /// Deletes the private refs, after which git may collect the saved work.
    pub fn delete_refs(&self) -> Result<()> {
        for name in [self.format_ignored_files_ref(), self.format_snapshot_ref()] {
            self.repository.build_command().run(&["update-ref", "--no-deref", "-d", &name])?;
        }
        Ok(())
    }

    /// Returns the file that exists while the checkout is incomplete, and so holds no unsaved work.
    fn get_marker_path(&self) -> PathBuf {
        self.get_private_directory().join("incomplete")
    }
}

impl LockedWorktree<'_> {
    /// Deletes the private directory, unless a checkout needs it.
    pub fn release(self) -> Result<()> {
        if self.worktree.root.exists() { Ok(()) } else { delete_directory(&self.private_directory) }
    }

    fn create_checkout(&self) -> Result<Vec<String>> {
        let Worktree { root, base, .. } = self.worktree;
        let snapshot = self.build_repository_command().resolve_commit(&self.worktree.format_snapshot_ref())?;
        let head = match &snapshot {
            Some(commit) => self.build_repository_command().resolve_commit(&format!("{commit}^"))?,
            None => self.worktree.resolve_branch()?,
        };
        let head = head.as_ref().unwrap_or(base);
        self.register_checkout(head)?;
        let git = || self.build_private_command(root);
        git().run(&["read-tree", "--reset", "-u", snapshot.as_ref().unwrap_or(head)])?;

        // The copy has the files' timestamps, which saves the agent's first `git status` from reading every file.
        let agent_index = self.worktree.get_admin_directory().join("index");
        File::open(self.private_directory.join("index"))
            .and_then(|mut source| io::copy(&mut source, &mut File::create_new(&agent_index)?))
            .map_err(wrap_io_error(&agent_index))?;
        if snapshot.is_some() {
            git().index(&agent_index).run(&["read-tree", "--reset", head])?;
        }
        self.restore_ignored_files()?;
        self.copy_included_files()
    }

    /// Links an empty checkout to the repository. `HEAD` is detached if the branch has moved away from `head`, or is
    /// checked out elsewhere.
    fn register_checkout(&self, head: &str) -> Result<()> {
        let admin_directory = self.worktree.get_admin_directory();
        if admin_directory.symlink_metadata().is_ok() {
            let source = io::Error::other("another worktree has that name; remove it with `git worktree remove`");
            return Err(WorktreeError::Io { path: admin_directory, source });
        }
        let branch = self.worktree.format_branch();
        let root = self.worktree.root.to_string_lossy();
        let add_worktree = |arguments: &[&str]| {
            self.build_repository_command().run(&[&["worktree", "add", "--quiet", "--no-checkout"], arguments].concat())
        };
        match self.worktree.resolve_branch()? {
            None => add_worktree(&["--no-track", "-b", &branch, &root, head])?,
            Some(tip) if tip == head && !self.is_branch_checked_out()? => add_worktree(&[&root, &branch])?,
            Some(_) => add_worktree(&["--detach", &root, head])?,
        };
        Ok(())
    }

    fn is_branch_checked_out(&self) -> Result<bool> {
        let listing = self.build_repository_command().run_text(&["worktree", "list", "--porcelain"])?;
        let expected_line = format!("branch refs/heads/{}", self.worktree.format_branch());
        Ok(listing.lines().any(|line| line == expected_line))
    }

    fn delete_branch_if_merged_into(&self, commit: &str) -> Result<()> {
        let Some(tip) = self.worktree.resolve_branch()? else { return Ok(()) };
        let unmerged = self.build_repository_command().run(&["rev-list", "-1", &tip, "--not", commit])?;
        if unmerged.is_empty() && !self.is_branch_checked_out()? {
            let name = format!("refs/heads/{}", self.worktree.format_branch());
            self.build_repository_command().run(&["update-ref", "--no-deref", "-d", &name, &tip])?;
        }
        Ok(())
    }

    /// Creates the marker, and deletes the checkout, its registration and its cached index.
    fn delete_checkout_files(&self) -> Result<()> {
        let marker_path = self.worktree.get_marker_path();
        let sync_directories =
            || self.private_directory.ancestors().take(3).try_for_each(|directory| File::open(directory)?.sync_all());
        File::create(&marker_path).and_then(|_| sync_directories()).map_err(wrap_io_error(&marker_path))?;
        delete_directory(&self.worktree.root)?;
        // The index usually does not exist. `read-tree --reset` replaces one that cannot be deleted.
        let _ = fs::remove_file(self.private_directory.join("index"));

        let admin_directory = self.worktree.get_admin_directory();
        let is_canonical = admin_directory.canonicalize().is_ok_and(|canonical| canonical == admin_directory);
        // The checkout is gone, so a link to an existing file belongs to another worktree that has since taken the name.
        let link_path = admin_directory.join("gitdir");
        let has_other_owner = link_path.is_file()
            && fs::read_to_string(&link_path).is_ok_and(|target| admin_directory.join(target.trim_end()).is_file());
        if is_canonical && !has_other_owner { delete_directory(&admin_directory) } else { Ok(()) }
    }
}

/// Deletes `directory` if it exists, even if it has read-only subdirectories, as Go's module cache does.
fn delete_directory(directory: &Path) -> Result<()> {
    let result = match fs::remove_dir_all(directory) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            make_directories_writable(directory).and_then(|()| fs::remove_dir_all(directory))
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    };
    result.map_err(wrap_io_error(directory))
}

fn make_directories_writable(root: &Path) -> io::Result<()> {
    let mut pending_directories = vec![root.to_owned()];
    while let Some(directory) = pending_directories.pop() {
        fs::set_permissions(&directory, Permissions::from_mode(0o700))?;
        for entry in fs::read_dir(&directory)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                pending_directories.push(entry.path());
            }
        }
    }
    Ok(())
}
