//! A serializable description of a command.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use serde::{Deserialize, Serialize};

/// A command that can be spawned directly or sent to a launcher.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommandSpec {
    /// The absolute path of the executable.
    pub path: PathBuf,
    /// The arguments, without the program name.
    pub arguments: Vec<String>,
    /// The working directory.
    pub cwd: PathBuf,
    /// The complete environment. No variable is inherited.
    pub env: BTreeMap<String, String>,
}

impl CommandSpec {
    /// Builds a command that runs in a new process group, with the given standard streams.
    pub fn to_command(&self, [stdin, stdout, stderr]: [OwnedFd; 3]) -> Command {
        let mut command = Command::new(&self.path);
        command.args(&self.arguments).current_dir(&self.cwd).env_clear().envs(&self.env).process_group(0);
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        command
    }
}
