//! Runs `git` without running any program that the repository names.
//!
//! An agent can write the repository's configuration, and the caller is not sandboxed. Commands that read or write file
//! contents, and so run filters, therefore use a private git directory that shares only the repository's objects.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::{Result, Worktree, WorktreeError, wrap_io_error};

/// Bounds a command that blocks, for example on a FIFO named `.gitignore`.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(600);
const LOCK_TIMEOUT: Duration = Duration::from_secs(60);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_ERROR_BYTES: u64 = 1000;

const INHERITED_VARIABLES: [&str; 4] = ["HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_NOSYSTEM"];
const FIXED_VARIABLES: [(&str, &str); 8] = [
    // A partial clone would otherwise fetch, with the transport command that its configuration names.
    ("GIT_ALLOW_PROTOCOL", ""),
    ("GIT_NO_LAZY_FETCH", "1"),
    ("GIT_NO_REPLACE_OBJECTS", "1"),
    ("GIT_TERMINAL_PROMPT", "0"),
    ("GIT_AUTHOR_NAME", "agentd"),
    ("GIT_AUTHOR_EMAIL", "agentd@localhost"),
    ("GIT_COMMITTER_NAME", "agentd"),
    ("GIT_COMMITTER_EMAIL", "agentd@localhost"),
];
const FIXED_SETTINGS: [&str; 8] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.fsync=objects,reference",
    "core.ignoreStat=false",
    "core.safecrlf=false",
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "submodule.recurse=false",
];
/// The repository's settings that affect a checkout's contents and cannot name a program.
const COPIED_SETTINGS_PATTERN: &str = r"^core\.(autocrlf|eol|filemode|ignorecase|precomposeunicode|symlinks)$";

/// Selects the variables that `git` gets. `PATH` loses the directories in which an agent could put its own `git`.
pub(super) fn select_variables(variables: &BTreeMap<String, String>, root: &Path) -> BTreeMap<String, String> {
    let mut selected = variables.clone();
    selected.retain(|name, _| INHERITED_VARIABLES.contains(&name.as_str()));
    let search_path = variables.get("PATH").map_or("/usr/bin:/bin", String::as_str).split(':');
    let is_trusted = |directory: &&str| directory.starts_with('/') && !Path::new(directory).starts_with(root);
    selected.insert("PATH".into(), Vec::from_iter(search_path.filter(is_trusted)).join(":"));
    selected
}

/// Splits the output of a command that ran with `-z`.
pub(super) fn split_records(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|byte| *byte == 0).filter(|record| !record.is_empty())
}

pub(super) fn decode_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// One `git` command.
pub(super) struct Git {
    command: Command,
    input: Vec<u8>,
    /// The file that receives standard error, if it is not a temporary file.
    error_file: Option<io::Result<File>>,
}

impl Git {
    pub fn new(environment: &BTreeMap<String, String>, git_directory: &Path) -> Self {
        let mut command = Command::new("git");
        command.current_dir("/").env_clear().envs(environment).envs(FIXED_VARIABLES).env("GIT_DIR", git_directory);
        command.args(FIXED_SETTINGS.iter().flat_map(|setting| ["-c", setting]));
        Self { command, input: Vec::new(), error_file: None }
    }

    pub fn work_tree(mut self, directory: &Path) -> Self {
        self.command.current_dir(directory).env("GIT_WORK_TREE", directory);
        self
    }

    pub fn index(mut self, file: &Path) -> Self {
        self.command.env("GIT_INDEX_FILE", file);
        self
    }

    /// Passes `paths` on standard input, each terminated by NUL.
    pub fn paths<'a>(mut self, paths: impl IntoIterator<Item = &'a Path>) -> Self {
        self.input =
            paths.into_iter().flat_map(|path| path.as_os_str().as_bytes().iter().chain(&[0])).copied().collect();
        self
    }

    pub fn run(self, arguments: &[&str]) -> Result<Vec<u8>> {
        self.run_accepting(arguments, &[0])
    }

    pub fn run_text(self, arguments: &[&str]) -> Result<String> {
        self.run(arguments).map(|output| String::from_utf8_lossy(&output).trim_end().into())
    }

    /// Returns the id of the commit that `revision` names, or `None` if it names none.
    pub fn resolve_commit(self, revision: &str) -> Result<Option<String>> {
        let arguments = ["rev-parse", "--quiet", "--verify", "--end-of-options", &format!("{revision}^{{commit}}")];
        let output = self.run_accepting(&arguments, &[0, 1])?;
        Ok(Some(String::from_utf8_lossy(&output).trim_end().to_owned()).filter(|id| !id.is_empty()))
    }

    /// Returns the standard output. Fails unless the exit code is one of `exit_codes`.
    pub fn run_accepting(mut self, arguments: &[&str], exit_codes: &[i32]) -> Result<Vec<u8>> {
        self.command.args(arguments);
        self.capture_output(exit_codes).map_err(|error| WorktreeError::Git {
            command: arguments.first().copied().unwrap_or_default().into(),
            message: error.to_string(),
        })
    }

    fn capture_output(mut self, exit_codes: &[i32]) -> io::Result<Vec<u8>> {
        let mut error_file = self.error_file.unwrap_or_else(tempfile::tempfile)?;
        error_file.set_len(0).and_then(|()| error_file.rewind())?;
        self.command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(error_file.try_clone()?);
        let mut child = self.command.spawn().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => io::Error::other("the program is not on `PATH`; install git"),
            _ => error,
        })?;
        let (mut stdin, mut stdout) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        // The write fails only if the command exits early, which its exit code reports.
        std::thread::spawn(move || stdin.write_all(&self.input));
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || {
            let mut output = Vec::new();
            sender.send(stdout.read_to_end(&mut output).map(|_| output))
        });
        let Ok(output) = receiver.recv_timeout(COMMAND_TIMEOUT) else {
            child.kill().and_then(|()| child.wait())?;
            return Err(io::Error::other(format!("it timed out after {} s", COMMAND_TIMEOUT.as_secs())));
        };
        let status = child.wait()?;
        if status.code().is_some_and(|code| exit_codes.contains(&code)) {
            return output;
        }
        let mut message = Vec::new();
        error_file.rewind().and_then(|()| error_file.take(MAX_ERROR_BYTES).read_to_end(&mut message))?;
        Err(io::Error::other(format!("{} ({status})", String::from_utf8_lossy(&message).trim())))
    }
}

/// A worktree whose private git directory exists and is locked.
pub(super) struct LockedWorktree<'a> {
    pub worktree: &'a Worktree,
    pub private_directory: PathBuf,
    /// Each command inherits this file as its standard error, and with it the lock. A command that outlives a killed
    /// caller therefore finishes before the next operation begins.
    lock_file: File,
}

impl<'a> LockedWorktree<'a> {
    pub fn acquire(worktree: &'a Worktree) -> Result<Self> {
        let private_directory = worktree.get_private_directory();
        let lock_file = lock_directory(&private_directory).map_err(wrap_io_error(&private_directory))?;
        let locked = Self { worktree, private_directory, lock_file };
        locked.initialize_private_directory()?;
        Ok(locked)
    }

    /// Builds a command for the repository's refs and objects. It must not read or write the files of a checkout.
    pub fn build_repository_command(&self) -> Git {
        self.build_command(&self.worktree.repository.common_directory)
    }

    /// Builds a command that may read and write the files under `work_tree`.
    pub fn build_private_command(&self, work_tree: &Path) -> Git {
        let mut git = self.build_command(&self.private_directory).work_tree(work_tree);
        // Git LFS, if the user's global configuration enables it, would otherwise use an empty store.
        let lfs_directory = self.worktree.repository.common_directory.join("lfs");
        git.command.arg("-c").arg(format!("lfs.storage={}", lfs_directory.display()));
        git
    }

    /// Returns the names that `git ls-files` lists in the checkout, using the index that the agent maintains.
    pub fn list_files(&self, options: &[&str]) -> Result<Vec<u8>> {
        let admin_directory = self.worktree.get_admin_directory();
        let common_directory = &self.worktree.repository.common_directory;
        // A split index can only be read through the directory that holds it.
        let mut git = self.build_command(if admin_directory.join("HEAD").is_file() {
            &admin_directory
        } else {
            common_directory
        });
        git.command.env("GIT_COMMON_DIR", common_directory);
        git.work_tree(&self.worktree.root)
            .index(&admin_directory.join("index"))
            .run(&[&["ls-files", "-z", "--exclude-standard"], options].concat())
    }

    /// Creates a directory for temporary files. After a crash, it is deleted with the private directory.
    pub fn create_temporary_directory(&self) -> Result<tempfile::TempDir> {
        tempfile::tempdir_in(&self.private_directory).map_err(wrap_io_error(&self.private_directory))
    }

    fn build_command(&self, git_directory: &Path) -> Git {
        let git = Git::new(&self.worktree.repository.environment, git_directory);
        Git { error_file: Some(self.lock_file.try_clone()), ..git }
    }

    fn initialize_private_directory(&self) -> Result<()> {
        let directory = &self.private_directory;
        // No command is running, so a lock file is stale. Usually there is none.
        let _ = fs::remove_file(directory.join("index.lock"));
        if directory.join("HEAD").exists() {
            return Ok(());
        }
        let settings = self
            .build_repository_command()
            .run_accepting(&["config", "-z", "--get-regexp", COPIED_SETTINGS_PATTERN], &[0, 1])?;
        let object_format = if self.worktree.base.len() == 64 { "sha256" } else { "sha1" };
        let mut config = format!("[extensions]\nobjectformat = {object_format}\n[core]\nrepositoryformatversion = 1\n");
        for setting in split_records(&settings).map(String::from_utf8_lossy) {
            let (key, value) = setting.split_once('\n').unwrap_or((&setting, "true"));
            if value.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
                config += &format!("{} = {value}\n", key.trim_start_matches("core."));
            }
        }
        let write_files = || {
            fs::create_dir_all(directory.join("refs"))?;
            for name in ["objects", "info"].into_iter().filter(|name| !directory.join(name).is_symlink()) {
                symlink(self.worktree.repository.common_directory.join(name), directory.join(name))?;
            }
            fs::write(directory.join("config"), config)?;
            // `HEAD` appears last and atomically, because it shows that the directory is complete.
            fs::write(directory.join("HEAD.new"), "ref: refs/heads/unused\n")?;
            fs::rename(directory.join("HEAD.new"), directory.join("HEAD"))
        };
        write_files().map_err(wrap_io_error(directory))
    }
}

fn lock_directory(directory: &Path) -> io::Result<File> {
    fs::create_dir_all(directory)?;
    let file = File::options().read(true).write(true).create(true).truncate(false).open(directory.join("lock"))?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => std::thread::sleep(LOCK_POLL_INTERVAL),
            Err(TryLockError::WouldBlock) => return Err(io::Error::other("an earlier `git` process still uses it")),
        }
    }
}
