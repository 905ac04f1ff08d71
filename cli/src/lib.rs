//! The command-line client. It parses arguments and prints results; the daemon executes the requests.

mod commands;
mod json;
mod output;

use std::process::ExitCode;

use agentd_daemon::StartError;
use agentd_proto::{EXIT_ALREADY_RUNNING, Home};

use commands::{Cli, Command};

pub fn run_cli() -> ExitCode {
    agentd_daemon::serve_if_launcher();
    report_exit_status(match Cli::parse_or_exit() {
        Cli { command: Some(Command::Daemon), .. } => run_daemon(),
        cli => run_client(cli),
    })
}

fn run_daemon() -> anyhow::Result<()> {
    Ok(agentd_daemon::run(Home::from_env()?)?)
}

fn run_client(cli: Cli) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(cli.run())
}

fn report_exit_status(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A pipe's reader, such as `head`, may exit before the output ends. That is not a failure.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let is_second_daemon = matches!(error.downcast_ref(), Some(StartError::AlreadyRunning(_)));
    match error.downcast::<tonic::Status>() {
        Ok(status) => output::print_diagnostic(format!("error: {}", agentd_client::Error::from(status))),
        Err(error) => output::print_diagnostic(format!("error: {error}")),
    }
    if is_second_daemon { EXIT_ALREADY_RUNNING.into() } else { ExitCode::FAILURE }
}
