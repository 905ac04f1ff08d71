//! A temporary project with its store.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use agentd_checkpoint::{Author, Error, Limits, Outcome, PatchDetail, Progress, Project, Record, Store};
use tempfile::TempDir;

pub struct Fixture {
    pub directory: TempDir,
    pub project: Project,
    pub store: Store,
    pub limits: Limits,
    pub author: Author,
}

/// Runs `script` in `directory`, with fixed git identities and dates, and returns its output.
pub fn run_shell(directory: &Path, script: &str) -> String {
    let mut command = Command::new("sh");
    command.args(["-ec", script]).current_dir(directory);
    command.envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1")]);
    command.env("GIT_CEILING_DIRECTORIES", directory.parent().unwrap());
    for role in ["AUTHOR", "COMMITTER"] {
        for (field, value) in [("NAME", "test"), ("EMAIL", "test@example.com"), ("DATE", "2020-01-01T00:00:00Z")] {
            command.env(format!("GIT_{role}_{field}"), value);
        }
    }
    let output = command.output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

/// Returns the mode and the content of every path under `root`, apart from `.git`.
pub fn read_tree(root: &Path) -> BTreeMap<PathBuf, (u32, String)> {
    let walk = ignore::WalkBuilder::new(root)
        .standard_filters(false)
        .filter_entry(|entry| entry.file_name() != ".git")
        .build();
    let read_entry = |path: PathBuf| {
        let metadata = path.symlink_metadata().unwrap();
        let content = match metadata.file_type() {
            kind if kind.is_symlink() => fs::read_link(&path).unwrap().display().to_string(),
            kind if kind.is_file() => fs::read(&path).unwrap().escape_ascii().to_string(),
            _ => String::new(),
        };
        (path.strip_prefix(root).unwrap().into(), (metadata.mode(), content))
    };
    walk.skip(1).map(|entry| read_entry(entry.unwrap().into_path())).collect()
}

/// Returns the refs, `HEAD`, the index and the stash, after checking that no object is missing.
pub fn read_git_state(root: &Path) -> String {
    run_shell(
        root,
        "[ -d .git ] || exit 0; git fsck --no-reflogs --connectivity-only >/dev/null; git for-each-ref; cat .git/HEAD; git ls-files -s; git stash list",
    )
}

impl Fixture {
    pub fn new(setup_script: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap().join("project");
        fs::create_dir(&root).unwrap();
        run_shell(&root, setup_script);
        Self {
            store: Store::new(directory.path().join("store"), Vec::new()),
            project: Project::new(root),
            limits: Limits { max_bytes: 1 << 30, retention: Duration::from_hours(24) },
            author: Author { session_id: "s".into(), turn_seq: 1, run_id: None },
            directory,
        }
    }

    /// Replaces the store with a new one on the same files, as after a crash.
    pub fn reopen(&mut self) {
        self.store = Store::new(self.directory.path().join("store"), Vec::new());
    }

    pub fn run(&self, script: &str) -> String {
        run_shell(&self.project.root, script)
    }

    pub fn begin_call(&self) -> Result<(), Error> {
        self.store.begin_call(&self.project, &self.author, None, self.limits, &Progress::default())
    }

    pub fn run_call(&self, script: &str) {
        self.begin_call().unwrap();
        self.run(script);
        self.store.end_call(&self.project, "s", self.limits).unwrap();
    }

    pub fn end_turn(&self, is_seen: bool) -> Option<Record> {
        self.store.end_turn(&self.project, "s", is_seen, self.limits).unwrap()
    }

    pub fn run_turn(&self, script: &str) -> Record {
        self.run_call(script);
        self.end_turn(true).unwrap()
    }

    pub fn revert(&self, record: &Record, force: bool) -> Result<Outcome, Error> {
        self.store.revert(&self.project, std::slice::from_ref(record), &self.author, force, self.limits)
    }

    pub fn list_changed_paths(&self, record: &Record) -> Vec<String> {
        let diff = self.store.build_diff(std::slice::from_ref(record), PatchDetail::None).unwrap();
        diff.files.into_iter().map(|file| file.path).collect()
    }

    /// Runs `script` as a turn, undoes it, and checks that the files and the git state are as before.
    #[track_caller]
    pub fn assert_undo_restores(&self, script: &str) -> Record {
        let root = &self.project.root;
        let expected = (read_tree(root), read_git_state(root));
        let record = self.run_turn(script);
        self.revert(&record, false).unwrap();
        assert_eq!((read_tree(root), read_git_state(root)), expected);
        record
    }
}
