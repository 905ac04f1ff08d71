//! A session's child processes. A reaper process kills them when the session stops or when this process dies.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

#[cfg(target_os = "linux")]
use agentd_sandbox::Launcher;
use agentd_sandbox::{CommandSpec, ProcessTag};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use crate::confine::{Sandbox, peer};
use crate::model::Secrets;
use crate::{Environment, PromptOrigin, Workspace};

const OWNER_VARIABLE: &str = "AGENTD_OWNER";

/// Spawns processes that are killed when their session stops.
pub struct Processes {
    /// The value of `OWNER_VARIABLE`, which every descendant inherits.
    owner_id: String,
    state: Mutex<ReaperState>,
    #[cfg(target_os = "linux")]
    launcher: Mutex<Option<Launcher>>,
}

#[derive(Default)]
struct ReaperState {
    reaper: Option<Child>,
    process_groups: Vec<Pid>,
    sender_tags: Vec<(PromptOrigin, ProcessTag)>,
}

/// A program to spawn, with its arguments and environment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    /// The absolute path of the executable, which lets the standard library spawn it without forking this process.
    pub path: PathBuf,
    /// The arguments, without the program name.
    pub arguments: Vec<String>,
    /// The working directory.
    pub cwd: PathBuf,
    /// The complete environment. No variable is inherited.
    pub env: Environment,
}

/// A process that leads its own process group. Dropping it kills the group, unless it was detached.
pub struct Process {
    pid: Option<Pid>,
    exit_source: ExitSource,
    owner: Arc<Processes>,
}

enum ExitSource {
    Child(tokio::process::Child),
    /// The process is a child of the launcher, which writes the wait status to this stream.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Launcher(tokio::net::UnixStream),
}

/// A process, and the parent's ends of the pipes for its standard streams.
#[expect(missing_docs, reason = "the field names are self-explanatory")]
pub struct PipedProcess {
    pub process: Process,
    pub stdin: pipe::Sender,
    pub stdout: pipe::Receiver,
    pub stderr: pipe::Receiver,
}

impl Program {
    /// Uses the directory and the environment of `workspace`, without the variables that hold `secrets`.
    pub fn new(path: PathBuf, arguments: Vec<String>, workspace: &Workspace, secrets: &Secrets) -> Self {
        let env = workspace.env.iter().filter(|(name, value)| !secrets.is_secret_variable(name, value));
        Self {
            path,
            arguments,
            cwd: workspace.cwd.clone(),
            env: env.map(|(name, value)| (name.clone(), value.clone())).collect(),
        }
    }

    fn into_command_spec(self) -> CommandSpec {
        CommandSpec { path: self.path, arguments: self.arguments, cwd: self.cwd, env: self.env }
    }
}

impl Processes {
    /// Creates an empty set of processes. The reaper and the launcher start on first use.
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            owner_id: format!("{:016x}", fastrand::u64(..)),
            state: Mutex::default(),
            #[cfg(target_os = "linux")]
            launcher: Mutex::default(),
        })
    }

    /// Spawns `program` with `stdio` as its standard input, output and error.
    pub async fn spawn(
        self: &Arc<Self>,
        program: Program,
        stdio: [OwnedFd; 3],
        sandbox: Option<Sandbox>,
    ) -> io::Result<Process> {
        let mut spec = program.into_command_spec();
        spec.env.insert(OWNER_VARIABLE.into(), self.owner_id.clone());
        let tag = self.prepare_spawn(sandbox.as_ref().map(|sandbox| &sandbox.sender))?;
        match sandbox.and_then(|sandbox| sandbox.policy).zip(tag) {
            None => {
                let child = tokio::process::Command::from(spec.to_command(stdio)).spawn()?;
                let pid = child.id().and_then(|id| Pid::from_raw(id as i32));
                if let Some((tag, pid)) = tag.zip(pid) {
                    // The process may have exited already. An unsandboxed process could evade its tag in any case.
                    let _ = tag.apply_to_process(Some(pid));
                }
                Ok(self.track_process(pid, ExitSource::Child(child)))
            }
            #[cfg(target_os = "linux")]
            Some((policy, tag)) => {
                if let Some(directory) = &policy.temporary_directory {
                    spec.env.insert("TMPDIR".into(), directory.display().to_string());
                }
                let processes = self.clone();
                let launch_command = move || {
                    let mut cached_launcher = processes.launcher.lock();
                    let live_launcher =
                        cached_launcher.take().and_then(|mut launcher| launcher.is_alive().then_some(launcher));
                    let launcher = live_launcher.map_or_else(Launcher::start, Ok)?;
                    let (pid, status_stream) = launcher.launch_command(&spec, stdio, tag, &policy)?;
                    *cached_launcher = Some(launcher);
                    status_stream.set_nonblocking(true)?;
                    let exit_source = ExitSource::Launcher(tokio::net::UnixStream::from_std(status_stream)?);
                    Ok(processes.track_process(Pid::from_raw(pid), exit_source))
                };
                tokio::task::spawn_blocking(launch_command).await?
            }
            #[cfg(not(target_os = "linux"))]
            Some(_) => Err(io::Error::other("this system cannot confine a command")),
        }
    }

    /// Spawns `program` with a pipe for each standard stream.
    pub async fn spawn_piped(self: &Arc<Self>, program: Program, sandbox: Option<Sandbox>) -> io::Result<PipedProcess> {
        let (stdin_reader, stdin_writer) = io::pipe()?;
        let (stdout_reader, stdout_writer) = io::pipe()?;
        let (stderr_reader, stderr_writer) = io::pipe()?;
        let stdio = [stdin_reader.into(), stdout_writer.into(), stderr_writer.into()];
        Ok(PipedProcess {
            process: self.spawn(program, stdio, sandbox).await?,
            stdin: pipe::Sender::from_owned_fd(stdin_writer.into())?,
            stdout: pipe::Receiver::from_owned_fd(stdout_reader.into())?,
            stderr: pipe::Receiver::from_owned_fd(stderr_reader.into())?,
        })
    }

    /// Starts the reaper if it is not running, and returns the tag for `sender`.
    fn prepare_spawn(&self, sender: Option<&PromptOrigin>) -> io::Result<Option<ProcessTag>> {
        let mut state = self.state.lock();
        if !state.reaper.as_mut().is_some_and(|reaper| matches!(reaper.try_wait(), Ok(None))) {
            state.reaper = Some(self.start_reaper()?);
        }
        let Some(sender) = sender else { return Ok(None) };
        if let Some((_, tag)) = state.sender_tags.iter().find(|(registered, _)| registered == sender) {
            return Ok(Some(*tag));
        }
        let tag = peer::register_sender(sender.clone());
        state.sender_tags.push((sender.clone(), tag));
        Ok(Some(tag))
    }

    fn track_process(self: &Arc<Self>, pid: Option<Pid>, exit_source: ExitSource) -> Process {
        let mut state = self.state.lock();
        state.process_groups.extend(pid);
        state.notify_reaper();
        Process { pid, exit_source, owner: self.clone() }
    }

    /// Returns whether any spawned process, or a descendant of one, is still running.
    pub fn has_running_process(&self) -> bool {
        let mut state = self.state.lock();
        state.reaper.is_some() && (state.remove_exited_groups() > 0 || self.has_process_with_owner_id())
    }

    /// Kills every process, and waits until the reaper has exited.
    pub async fn kill_all(&self) {
        let reaper = {
            let mut state = self.state.lock();
            state.remove_exited_groups();
            for (_, tag) in state.sender_tags.drain(..) {
                peer::unregister_tag(tag);
            }
            std::mem::take(&mut *state).reaper
        };
        if let Some(mut reaper) = reaper {
            if let Some(Err(error)) = reaper.stdin.as_mut().map(|stdin| stdin.write_all(b"end\n")) {
                tracing::warn!(%error, "cannot ask the reaper to kill the session's processes");
            }
            // Waiting fails only if the reaper is already gone or the runtime is shutting down.
            let _ = tokio::task::spawn_blocking(move || reaper.wait()).await;
        }
        #[cfg(target_os = "linux")]
        drop(self.launcher.try_lock().and_then(|mut launcher| launcher.take()));
    }

    fn start_reaper(&self) -> io::Result<Child> {
        let mut reaper = Command::new("/bin/sh");
        let owner_entry = format!("{OWNER_VARIABLE}={}", self.owner_id);
        reaper.args(["-c", include_str!("reaper.sh"), "agentd-keeper", &owner_entry]);
        reaper.env_clear().env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin").current_dir("/").process_group(0);
        reaper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
    }

    /// Detects descendants that left their process group. Returns `false` on a system without `/proc`.
    fn has_process_with_owner_id(&self) -> bool {
        let mut entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.any(|entry| {
            std::fs::read(entry.path().join("environ"))
                .is_ok_and(|env| memchr::memmem::find(&env, self.owner_id.as_bytes()).is_some())
        })
    }
}

impl ReaperState {
    /// Returns the number of live groups. The kernel can reuse the id of an exited group, so the reaper must forget it.
    fn remove_exited_groups(&mut self) -> usize {
        let previous_count = self.process_groups.len();
        self.process_groups.retain(|group| test_kill_process_group(*group).is_ok());
        if self.process_groups.len() < previous_count {
            self.notify_reaper();
        }
        self.process_groups.len()
    }

    fn notify_reaper(&mut self) {
        let group_ids: Vec<_> = self.process_groups.iter().map(|group| group.as_raw_nonzero().to_string()).collect();
        let mut tags = vec!["none".to_owned()];
        tags.extend(self.sender_tags.iter().map(|(_, tag)| tag.lock_limit().to_string()));
        if let Some(stdin) = self.reaper.as_mut().and_then(|reaper| reaper.stdin.as_mut()) {
            // The write fails if the reaper was killed. The next spawn starts a new reaper.
            let _ = stdin.write_all(format!("{} {}\n", tags.join("|"), group_ids.join(" ")).as_bytes());
        }
    }
}

impl Process {
    /// Waits for the process, but not for the rest of its group. This method is cancellation safe.
    pub async fn wait(&mut self) -> io::Result<ExitStatus> {
        match &mut self.exit_source {
            ExitSource::Child(child) => child.wait().await,
            ExitSource::Launcher(status_stream) => {
                let mut status = [0; 4];
                let is_complete = status_stream.read(&mut status).await? == status.len();
                // A short read means that the launcher was killed, so the command is reported as killed too.
                Ok(ExitStatus::from_raw(if is_complete { i32::from_ne_bytes(status) } else { Signal::KILL.as_raw() }))
            }
        }
    }

    /// Sends `signal` to the whole process group.
    pub fn send_signal(&self, signal: Signal) {
        if let Some(pid) = self.pid {
            // The group may have exited already.
            let _ = kill_process_group(pid, signal);
        }
    }

    /// Drops the handle of an exited process without killing its group. Background processes in the group run until
    /// the session stops.
    pub fn detach_group(mut self) {
        self.pid = None;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let mut state = self.owner.state.lock();
        if let Some(pid) = self.pid {
            // The group may have exited already.
            let _ = kill_process_group(pid, Signal::KILL);
            state.process_groups.retain(|group| *group != pid);
            state.notify_reaper();
        }
        state.remove_exited_groups();
    }
}
