//! Connects to a remote daemon through the user's `ssh`. On the remote host, `agent relay` prints a handshake line with
//! its working directory and environment, and then forwards its stdio to the daemon's socket.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use agentd_proto::{Home, v1};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::{Error, launch};

/// Output before this prefix comes from the remote shell, and is ignored.
const HANDSHAKE_PREFIX: &str = "agentd-relay-1 ";
const MAX_HANDSHAKE_BYTES: usize = 4 << 20;

pub(crate) static HOST: OnceLock<String> = OnceLock::new();
pub(crate) static CALLER: OnceLock<v1::Caller> = OnceLock::new();

/// Directs all later connections to `host`. After the first one, [`crate::caller`] returns the remote caller.
pub fn set_host(host: String) {
    // Only the first call takes effect.
    let _ = HOST.set(host);
}

pub fn get_host() -> Option<&'static String> {
    HOST.get()
}

/// Formats the `agent` command line that sends `arguments` to the same daemon as this process.
pub fn format_command_line(arguments: &str) -> String {
    format!("agent {}{arguments}", get_host().map(|host| format!("--host {host} ")).unwrap_or_default())
}

/// Builds the `ssh` command that runs `agent` with `arguments` on `host`.
pub fn build_ssh_command(host: &str, arguments: impl IntoIterator<Item = String>) -> std::process::Command {
    let quoted = arguments.into_iter().map(|word| format!(" '{}'", word.replace('\'', r"'\''")));
    // The `PATH` of a non-interactive ssh shell often lacks the directories that `agent` is installed in.
    let command_line = r#"env AGENT_HOST= PATH="$PATH:$HOME/.cargo/bin:$HOME/.local/bin" agent"#.to_owned()
        + &quoted.collect::<String>();
    let mut ssh = std::process::Command::new("ssh");
    ssh.args(["-T", "-o", "ServerAliveInterval=15", "--", host, &command_line]);
    ssh
}

pub(crate) async fn connect(host: &str, may_start: bool) -> Result<UnixStream, Error> {
    let build_error = |cause: String| Error::Remote { host: host.into(), cause };
    let spawn_ssh = || {
        let (local_socket, ssh_socket) = std::os::unix::net::UnixStream::pair()?;
        let mut ssh = tokio::process::Command::from(build_ssh_command(
            host,
            ["relay".into()].into_iter().chain(may_start.then(|| "--start".into())),
        ));
        let child = ssh
            .stdin(OwnedFd::from(ssh_socket.try_clone()?))
            .stdout(OwnedFd::from(ssh_socket))
            .stderr(std::process::Stdio::piped())
            .spawn()?;
        local_socket.set_nonblocking(true).and_then(|()| Ok((UnixStream::from_std(local_socket)?, child)))
    };
    let (mut stream, child) =
        spawn_ssh().map_err(|cause: std::io::Error| build_error(format!("cannot run ssh: {cause}")))?;
    let mut received = Vec::new();
    // The relay sends nothing after the handshake until it is acknowledged, so this loop reads no gRPC bytes.
    while received.len() < MAX_HANDSHAKE_BYTES && stream.read_buf(&mut received).await.is_ok_and(|count| count > 0) {
        let text = String::from_utf8_lossy(&received);
        let Some((handshake, _)) = text.split_once(HANDSHAKE_PREFIX).and_then(|(_, rest)| rest.split_once('\n')) else {
            continue;
        };
        let (cwd, env) = serde_json::from_str::<Option<_>>(handshake)
            .map_err(|cause| build_error(cause.to_string()))?
            .ok_or(Error::NotRunning)?;
        // On a reconnection, the caller from the first handshake is kept.
        let _ = CALLER.set(v1::Caller { cwd, env });
        return stream.write_all(b"\n").await.map(|()| stream).map_err(|_| Error::Lost);
    }
    drop(stream);
    // The connection has already failed; the output of `ssh` only adds detail.
    let stderr = child.wait_with_output().await.map(|output| output.stderr).unwrap_or_default();
    Err(build_error(String::from_utf8_lossy(&stderr).trim().into()))
}

/// Runs the remote side of the connection: sends the handshake, then forwards stdio to the daemon's socket.
pub async fn run_relay(home: &Home, may_start: bool) -> Result<(), Error> {
    let connection = if may_start { launch::connect_or_start(home).await } else { launch::connect(home).await };
    let (mut daemon, handshake) = match connection {
        Err(Error::NotRunning) => (None, None),
        connection => (Some(connection?), Some(crate::get_caller().map(|caller| (caller.cwd, caller.env))?)),
    };
    let mut input = tokio::io::stdin();
    let mut output = tokio::io::stdout();
    let forwarding = async {
        output.write_all(format!("{HANDSHAKE_PREFIX}{}\n", serde_json::json!(handshake)).as_bytes()).await?;
        output.flush().await?;
        let Some((mut daemon_reader, mut daemon_writer)) = daemon.as_mut().map(UnixStream::split) else { return Ok(0) };
        input.read_u8().await?;
        tokio::select! {
            sent = tokio::io::copy(&mut input, &mut daemon_writer) => sent,
            received = tokio::io::copy(&mut daemon_reader, &mut output) => received,
        }
    };
    forwarding.await.map(drop).map_err(|_| Error::Lost)
}
