//! Executes `agent daemon` under the conventional daemon name. One binary lets clients and the daemon share memory pages.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

fn main() -> std::io::Result<ExitCode> {
    let agent = std::env::current_exe()?.canonicalize()?.with_file_name("agent");
    let error = Command::new(&agent).arg("daemon").args(std::env::args_os().skip(1)).exec();
    eprintln!("error: cannot run {}: {error}; install `agent` beside `agentd`", agent.display());
    Ok(ExitCode::FAILURE)
}
