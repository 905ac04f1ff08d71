//! A helper process that spawns a group of sandboxed commands.
//!
//! Landlock lets a sandboxed process signal only the descendants of the same sandboxed ancestor. Without a common
//! ancestor, a command could not stop a server that an earlier command started. A thread of the host program cannot be
//! that ancestor, because commands could then kill the host program.

use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use rustix::thread::CapabilitySet;

use crate::{CommandSpec, ProcessTag, SandboxPolicy, landlock};

const LAUNCHER_ARGUMENT: &str = "--launch-confined-commands";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);

/// A handle to a launcher process. Dropping the handle kills the launcher.
pub struct Launcher {
    process: Child,
    socket: UnixStream,
}

impl Launcher {
    /// Starts the current executable as a launcher. Its `main` must call [`crate::serve_if_launcher`].
    pub fn start() -> io::Result<Self> {
        let (socket, remote_end) = UnixStream::pair()?;
        socket.set_write_timeout(Some(REQUEST_TIMEOUT))?;
        // This path still works after an upgrade has replaced the executable.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("agentd-launcher").arg(LAUNCHER_ARGUMENT).env_clear().current_dir("/").process_group(0);
        Ok(Self { process: command.stdin(OwnedFd::from(remote_end)).spawn()?, socket })
    }

    /// Returns whether the launcher process is still running.
    pub fn is_alive(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    /// Spawns `spec` with `tag`, under `policy`. Returns the process id, and a stream that will carry the wait status.
    pub fn launch_command(
        &self,
        spec: &CommandSpec,
        stdio: [OwnedFd; 3],
        tag: ProcessTag,
        policy: &SandboxPolicy,
    ) -> io::Result<(i32, UnixStream)> {
        let (mut stream, remote_end) = UnixStream::pair()?;
        let descriptors = [remote_end.as_fd(), stdio[0].as_fd(), stdio[1].as_fd(), stdio[2].as_fd()];
        let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut control = SendAncillaryBuffer::new(&mut control_buffer);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        rustix::net::sendmsg(&self.socket, &[IoSlice::new(b"+")], &mut control, SendFlags::NOSIGNAL)?;
        drop(remote_end);
        stream.set_write_timeout(Some(REQUEST_TIMEOUT))?;
        stream.set_read_timeout(Some(REQUEST_TIMEOUT))?;
        stream.write_all(&[serde_json::to_vec(&(spec, tag, policy))?, vec![b'\n']].concat())?;
        let mut response = [0; 4];
        stream.read_exact(&mut response)?;
        match i32::from_ne_bytes(response) {
            pid @ 1.. => Ok((pid, stream)),
            negated_errno => Err(io::Error::from_raw_os_error(-negated_errno)),
        }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        // These calls fail only if the launcher has already exited.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub fn serve_if_requested() {
    if std::env::args_os().nth(1).is_some_and(|argument| argument == LAUNCHER_ARGUMENT) {
        if let Err(error) = serve_requests() {
            eprintln!("the launcher of confined commands failed: {error}");
            std::process::exit(1);
        }
        std::process::exit(0);
    }
}

fn serve_requests() -> io::Result<()> {
    landlock::restrict_ipc_scope()?;
    drop_privileges()?;
    loop {
        let mut control_buffer = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut control = RecvAncillaryBuffer::new(&mut control_buffer);
        rustix::net::recvmsg(io::stdin(), &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let Some(RecvAncillaryMessage::ScmRights(descriptors)) = control.drain().next() else { return Ok(()) };
        let Ok([stream, stdio @ ..]) = <[OwnedFd; 4]>::try_from(descriptors.collect::<Vec<_>>()) else { continue };
        // If the request fails, its stream closes, which the requester reports as an error.
        std::thread::spawn(move || handle_request(stream.into(), stdio));
    }
}

/// Spawns one command. Replies with its process id or a negated `errno`, and later with its wait status.
fn handle_request(mut stream: UnixStream, stdio: [OwnedFd; 3]) -> io::Result<()> {
    let mut request = String::new();
    BufReader::new(&stream).read_line(&mut request)?;
    let (spec, tag, policy): (CommandSpec, ProcessTag, SandboxPolicy) = serde_json::from_str(&request)?;
    let spawn_result = landlock::get_ruleset(&policy).and_then(|ruleset| {
        let mut command = spec.to_command(stdio);
        let mut ruleset = Some(ruleset);
        // SAFETY: the closure only makes system calls. Sandboxing this thread instead would let the command trace it.
        #[expect(unsafe_code)]
        unsafe {
            command.pre_exec(move || {
                tag.apply_to_process(None)?;
                ruleset.take().map_or(Ok(()), landlock::restrict_thread)
            });
        }
        command.spawn()
    });
    match spawn_result {
        Err(error) => stream.write_all(&(-error.raw_os_error().unwrap_or(1)).to_ne_bytes()),
        Ok(mut child) => {
            if stream.write_all(&child.id().to_ne_bytes()).is_err() {
                child.kill()?;
            }
            stream.write_all(&child.wait()?.into_raw().to_ne_bytes())
        }
    }
}

/// Drops the capabilities that would let a command that runs as root remove its tag or bypass the policy.
fn drop_privileges() -> io::Result<()> {
    use CapabilitySet as Set;
    let retained = Set::CHOWN | Set::DAC_OVERRIDE | Set::FOWNER | Set::FSETID | Set::KILL | Set::SETGID | Set::SETUID;
    let retained = retained | Set::NET_BIND_SERVICE | Set::NET_RAW;
    let mut capability_sets = rustix::thread::capabilities(None)?;
    capability_sets.effective &= retained;
    capability_sets.permitted &= retained;
    capability_sets.inheritable = Set::empty();
    rustix::thread::set_no_new_privs(true)?;
    Ok(rustix::thread::set_capabilities(None, capability_sets)?)
}
