//! Runs the real daemon with a wall clock that the test sets, and a SIGKILL at a chosen sync call. Linux only.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{Child, Stdio};
use std::time::SystemTime;

use crate::{TestEnvironment, wait_until};

pub struct FaultInjector<'a> {
    env: &'a TestEnvironment,
    /// Two native-endian `i64` values that the daemon maps: the clock offset in seconds, and the syncs left.
    control_file: File,
    directory: tempfile::TempDir,
    daemon: Option<Child>,
}

impl<'a> FaultInjector<'a> {
    /// Compiles the preload library. Faults apply only to a daemon that [`Self::restart_daemon`] starts.
    pub fn new(env: &'a TestEnvironment) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("fault_injector.c"), include_str!("fault_injector.c")).unwrap();
        let mut compiler = std::process::Command::new("cc");
        let status = compiler
            .args(["-shared", "-fPIC", "-o", "fault_injector.so", "fault_injector.c"])
            .current_dir(&directory)
            .status();
        assert!(status.unwrap().success());
        let control_file = File::create(directory.path().join("control")).unwrap();
        control_file.set_len(16).unwrap();
        Self { env, control_file, directory, daemon: None }
    }

    /// Kills any running daemon, and starts one with the preload library.
    pub fn restart_daemon(&mut self) {
        self.kill_daemon();
        self.kill_at_sync(0);
        let mut command = self.env.build_command(&["daemon"]);
        let directory = self.directory.path();
        command
            .env("LD_PRELOAD", directory.join("fault_injector.so"))
            .env("FAULT_CONTROL_FILE", directory.join("control"));
        self.daemon = Some(command.stderr(Stdio::null()).spawn().unwrap());
        wait_until("the daemon", || (self.env.run_command(&["status"]).code == 0).then_some(()));
    }

    pub fn kill_daemon(&mut self) {
        self.env.kill_daemon();
        if let Some(mut daemon) = self.daemon.take() {
            // The wait only reaps the process. This also runs in `drop`, which must not panic.
            let _ = daemon.wait();
        }
    }

    /// Sets the daemon's wall clock to `unix_seconds`. The clock keeps running from that time.
    pub fn set_clock(&self, unix_seconds: i64) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
        self.control_file.write_all_at(&(unix_seconds - now).to_ne_bytes(), 0).unwrap();
    }

    /// Kills the daemon just before its `count`th sync call from now. A `count` of 0 disables the kill.
    pub fn kill_at_sync(&self, count: i64) {
        self.control_file.write_all_at(&count.to_ne_bytes(), 8).unwrap();
    }
}

impl Drop for FaultInjector<'_> {
    fn drop(&mut self) {
        self.kill_daemon();
    }
}
