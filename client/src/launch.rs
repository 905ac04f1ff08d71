//! Connects to the daemon, or starts exactly one. Only the lock file shows whether a daemon is alive, because the
//! socket may be stale or not yet created.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use agentd_proto::{EXIT_ALREADY_RUNNING, Home};
use tokio::net::UnixStream;

use crate::Error;
use crate::service::Service;

const DAEMON_TIMEOUT: Duration = Duration::from_secs(60);

/// The environment variables that the daemon inherits. It inherits no others, so that it holds no client's API keys.
pub(crate) const DAEMON_VARIABLES: &[&str] = &[
    "AGENTD_LOG",
    "HOME",
    "PATH",
    "TMPDIR",
    "XDG_CONFIG_HOME",
    "XDG_STATE_HOME",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "TZDIR",
    "RUST_BACKTRACE",
];

/// Connects to a running daemon. The lock is checked first, because under a service manager connecting starts one.
pub async fn connect(home: &Home) -> Result<UnixStream, Error> {
    let mut backoff = Backoff::new(home);
    while is_alive(home) {
        match try_connect(home).await? {
            Some(stream) => return Ok(stream),
            None => backoff.wait().await?,
        }
    }
    Err(Error::NotRunning)
}

pub async fn connect_or_start(home: &Home) -> Result<UnixStream, Error> {
    let mut backoff = Backoff::new(home);
    let mut launch = None::<Launch>;
    let mut has_started_service = false;
    loop {
        if let Some(stream) = try_connect(home).await? {
            return Ok(stream);
        }
        match &mut launch {
            None if has_started_service => {}
            None if !is_alive(home) && Service::is_enabled_for(home) => {
                Service::for_home(home)?.start()?;
                has_started_service = true;
            }
            None => launch = Launch::try_start(home)?,
            Some(started) => {
                if started.has_lost_race()? {
                    launch = None;
                }
            }
        }
        backoff.wait().await?;
    }
}

/// Waits until the daemon with `pid` has released the lock of `home`.
pub async fn wait_for_exit(home: &Home, pid: u32) -> Result<(), Error> {
    let mut backoff = Backoff::new(home);
    while is_alive(home) && std::fs::read_to_string(home.lock_path()).is_ok_and(|owner| owner.trim() == pid.to_string())
    {
        backoff.wait().await?;
    }
    Ok(())
}

async fn try_connect(home: &Home) -> Result<Option<UnixStream>, Error> {
    match UnixStream::connect(home.socket_path()).await {
        Ok(stream) => Ok(Some(stream)),
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::WouldBlock) =>
        {
            Ok(None)
        }
        Err(source) => Err(Error::Connect { socket: home.socket_path(), source }),
    }
}

/// Probes the lock with a brief shared lock. A daemon that is starting retries until that is released.
fn is_alive(home: &Home) -> bool {
    File::open(home.lock_path()).is_ok_and(|lock| matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

struct Launch {
    child: Child,
    /// Positioned where this daemon's output begins.
    log: File,
    /// Prevents other clients from starting a second daemon.
    _start_lock: File,
}

impl Launch {
    /// Starts a daemon. Returns `None` if one is running, or another client is starting one.
    fn try_start(home: &Home) -> Result<Option<Self>, Error> {
        let start_lock = home.open_private_file(&home.state.join("start.lock"))?;
        if matches!(start_lock.try_lock(), Err(TryLockError::WouldBlock)) || is_alive(home) {
            return Ok(None);
        }
        let output = home.open_private_file(&home.log_path())?;
        let mut log = home.open_private_file(&home.log_path())?;
        let child = log.seek(SeekFrom::End(0)).and_then(|_| spawn_daemon(home, output));
        Ok(Some(Self { child: child.map_err(|error| Error::Start(error.to_string()))?, log, _start_lock: start_lock }))
    }

    fn has_lost_race(&mut self) -> Result<bool, Error> {
        match self.child.try_wait().map_err(|error| Error::Start(error.to_string()))? {
            None => Ok(false),
            Some(status) if status.success() || status.code() == Some(EXIT_ALREADY_RUNNING.into()) => Ok(true),
            Some(status) => {
                let mut output = String::new();
                // If the log is unreadable, the error reports the exit status instead.
                let _ = self.log.read_to_string(&mut output);
                let cause = output.trim().trim_start_matches("error: ");
                Err(Error::Start(if cause.is_empty() { status.to_string() } else { cause.into() }))
            }
        }
    }
}

fn spawn_daemon(home: &Home, output: File) -> io::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("daemon").current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(output).env_clear();
    command.envs(DAEMON_VARIABLES.iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    if home.config == home.state {
        command.env("AGENTD_HOME", &home.state);
    }
    // SAFETY: `setsid` is async-signal-safe. It detaches the daemon from this terminal and its signals.
    #[expect(unsafe_code)]
    unsafe {
        command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?));
    }
    command.spawn()
}

/// A polling delay that grows with the elapsed time. Polling is needed because a missing socket has no event to await.
struct Backoff<'a> {
    home: &'a Home,
    started_at: Instant,
}

impl<'a> Backoff<'a> {
    fn new(home: &'a Home) -> Self {
        Self { home, started_at: Instant::now() }
    }

    async fn wait(&mut self) -> Result<(), Error> {
        let elapsed = self.started_at.elapsed();
        if elapsed > DAEMON_TIMEOUT {
            return Err(Error::Unresponsive(self.home.lock_path()));
        }
        tokio::time::sleep((elapsed / 20).clamp(Duration::from_micros(100), Duration::from_millis(100))).await;
        Ok(())
    }
}
