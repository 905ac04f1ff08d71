//! Argument parsing and dispatch. Each submodule implements one command or a group of related commands.

mod academy;
mod attach;
mod backup;
mod catalog;
mod changes;
mod daemon;
mod entries;
mod export;
mod harness;
mod history;
mod inbox;
mod list;
mod log;
mod login;
mod manage;
mod manual;
mod models;
mod new;
mod refine;
mod rewind;
mod schedule;
mod send;
mod service;
mod trust;
mod worktrees;

use agentd_client::Client;
use agentd_proto::{Home, v1};
use anyhow::Result;
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use serde_json::Value;

use crate::output;

/// Named AI-agent sessions that keep working after you close the terminal.
///
/// With no command, starts a session in this directory and attaches to it.
#[derive(Parser)]
#[command(name = "agent", version)]
#[command(
    after_help = "Examples:\n  agent --name review\n  git diff | agent -p 'Review this'\n  agent schedule --at 17:00 /academy"
)]
pub struct Cli {
    /// Print one answer and exit; piped input is added to the prompt
    #[arg(short, long, value_name = "PROMPT", allow_hyphen_values = true)]
    print: Option<String>,
    /// Continue this directory's latest session
    #[arg(short, long = "continue", conflicts_with_all = ["name", "tools", "extensions", "worktree"])]
    continue_latest: bool,
    #[command(flatten)]
    options: new::Options,
    /// Print data as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Use the daemon on HOST, through ssh; AGENT_HOST does the same
    #[arg(long, global = true, value_name = "HOST")]
    host: Option<String>,
    #[command(subcommand)]
    pub command: Option<Command>,
}

// `defer` builds only the invoked command's options, because building all of them measurably slows short commands.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    New(new::New),
    List(list::List),
    Attach(attach::Attach),
    Send(send::Send),
    Log(log::Log),
    /// Wait until a session has no running or queued turn
    #[command(after_help = "Example:\n  agent send review 'Run the tests' && agent wait review")]
    Wait(manage::Target),
    /// End a session's running turn
    #[command(after_help = "Example:\n  agent interrupt review")]
    Interrupt(manage::Target),
    /// End a session's turn and processes and pause its jobs; its transcript is kept
    #[command(after_help = "Example:\n  agent stop review")]
    Stop(manage::Target),
    Rename(manage::Rename),
    /// Delete a session and its transcript, and cancel its jobs
    #[command(after_help = "Example:\n  agent rm review")]
    Rm(manage::Target),
    Diff(changes::Diff),
    Undo(changes::Undo),
    /// Reverse the latest undo of a session or a run
    #[command(after_help = "Example:\n  agent redo fix")]
    Redo(changes::RevertOptions),
    Apply(worktrees::Apply),
    Discard(worktrees::Discard),
    Worktrees(worktrees::List),
    Fork(history::Fork),
    Rewind(rewind::Rewind),
    Search(history::Search),
    Export(export::Export),
    /// Show the contents of a session's next request, with each section's source and size
    #[command(after_help = "Example:\n  agent context review")]
    Context(manage::Target),
    Schedule(Box<schedule::Schedule>),
    Inbox(inbox::Inbox),
    Academy(academy::Academy),
    Login(login::Login),
    Logout(login::Logout),
    Models(catalog::Models),
    Usage(models::Usage),
    Approve(inbox::Approve),
    Deny(inbox::Deny),
    Harness(harness::Harness),
    Trust(trust::Trust),
    /// Manage notes: instructions that are added to every conversation in their scope
    #[command(after_help = "Example:\n  agent note add --global 'Answer in British English.'")]
    Note(entries::Entries),
    /// Manage memories: facts that are added to a conversation when they are relevant
    #[command(after_help = "Example:\n  agent memory search staging database")]
    Memory(entries::Entries),
    Refine(refine::Refine),
    Consolidate(refine::Consolidate),
    /// Show the running daemon, without starting one
    #[command(after_help = "Example:\n  agent status --json")]
    Status,
    /// Check the settings, models, keys, directories, disk and scheduler, as the daemon sees them
    #[command(after_help = "Example:\n  agent doctor")]
    Doctor,
    Restart(daemon::Restart),
    Service(service::Service),
    Backup(backup::Backup),
    Restore(backup::Restore),
    /// Print the completion script for a shell
    #[command(after_help = "Example:\n  echo 'source <(agent completions bash)' >> ~/.bashrc")]
    Completions {
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a directory
    #[command(after_help = "Example:\n  agent man ~/.local/share/man/man1")]
    Man {
        #[arg(value_name = "FOLDER")] // released name
        directory: std::path::PathBuf,
    },
    /// Shut down the daemon; queued prompts and jobs wait for its next start
    #[command(after_help = "Example:\n  agent shutdown")]
    Shutdown,
    /// Run the daemon in the foreground, as `agentd` does
    #[command(version, display_name = "agentd", after_help = "Example:\n  AGENTD_HOME=/tmp/trial agent daemon")]
    Daemon,
    /// Relay a `--host` connection to this machine's daemon
    #[command(hide = true, after_help = "Example:\n  ssh devbox agent relay --start")]
    Relay {
        #[arg(long)]
        start: bool,
    },
}

/// The state that every command receives.
pub struct Env {
    home: Home,
    json: bool,
    /// The connection to the remote daemon, if `--host` selects one.
    remote: Option<Client>,
}

impl Cli {
    pub fn parse_or_exit() -> Self {
        // Help and error messages refer to other commands, so they need the fully built definition.
        let matches = Self::command().try_get_matches().unwrap_or_else(|error| match error.kind() {
            ErrorKind::DisplayVersion => error.exit(),
            _ => {
                let mut full_command = Self::command();
                full_command.build();
                full_command.get_matches()
            }
        });
        // `matches` also lists a subcommand's global options, which must be excluded.
        let is_top_level_option = |id: &clap::Id| {
            Self::command().get_arguments().any(|argument| argument.get_id() == id && !argument.is_global_set())
        };
        let is_explicit_option = |id: &&clap::Id| {
            matches.try_contains_id(id.as_str()).is_ok()
                && matches.value_source(id.as_str()) == Some(ValueSource::CommandLine)
                && is_top_level_option(id)
        };
        if let Some(command) = matches.subcommand_name()
            && matches.ids().any(|id| is_explicit_option(&id))
        {
            let message = format!("options go after the command: agent {command} [OPTIONS]");
            Self::command().error(ErrorKind::ArgumentConflict, message).exit();
        }
        Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
    }

    pub async fn run(self) -> Result<()> {
        let home = Home::from_env()?;
        let mut remote = None;
        // An `AGENT_HOST` that is unset or not Unicode selects the local daemon.
        if let Some(host) = self.host.or(std::env::var("AGENT_HOST").ok()).filter(|host| !host.is_empty()) {
            if self.command.as_ref().is_some_and(Command::requires_daemon_host) {
                return Err(exec_on_host(&host));
            }
            agentd_client::remote::set_host(host);
            remote = Some(Client::connect_or_start(&home).await?);
        }
        let env = &Env { home, json: self.json, remote };
        let Some(command) = self.command else {
            let request = self.options.into_request(self.continue_latest.then_some(""))?;
            return match self.print {
                Some(prompt) => send::run_print_mode(env, request, prompt).await,
                None => attach::create_and_attach(env, request).await,
            };
        };
        match command {
            Command::New(new) => new.run(env).await,
            Command::List(list) => list.run(env).await,
            Command::Attach(attach) => attach.run(env).await,
            Command::Send(send) => send.run(env).await,
            Command::Log(log) => log.run(env).await,
            Command::Wait(target) => target.wait(env).await,
            Command::Interrupt(target) => target.interrupt(env).await,
            Command::Stop(target) => target.stop(env).await,
            Command::Rename(rename) => rename.run(env).await,
            Command::Rm(target) => target.remove(env).await,
            Command::Schedule(schedule) => schedule.run(env).await,
            Command::Academy(academy) => academy.run(env).await,
            Command::Diff(diff) => diff.run(env).await,
            Command::Undo(undo) => undo.run(env).await,
            Command::Redo(options) => options.redo(env).await,
            Command::Apply(apply) => apply.run(env).await,
            Command::Discard(discard) => discard.run(env).await,
            Command::Worktrees(list) => list.run(env).await,
            Command::Fork(fork) => fork.run(env).await,
            Command::Rewind(rewind) => rewind.run(env).await,
            Command::Search(search) => search.run(env).await,
            Command::Export(export) => export.run(env).await,
            Command::Context(target) => history::show_context(env, target).await,
            Command::Login(login) => login.run(env).await,
            Command::Logout(logout) => logout.run(env).await,
            Command::Models(models) => models.run(env).await,
            Command::Usage(usage) => usage.run(env).await,
            Command::Trust(trust) => trust.run(env).await,
            Command::Approve(approve) => approve.run(env).await,
            Command::Deny(deny) => deny.run(env).await,
            Command::Harness(harness) => harness.run(env).await,
            Command::Note(notes) => notes.run(env, true).await,
            Command::Memory(memories) => memories.run(env, false).await,
            Command::Refine(refine) => refine.run(env).await,
            Command::Consolidate(consolidate) => consolidate.run(env).await,
            Command::Inbox(inbox) => inbox.run(env).await,
            Command::Doctor => daemon::run_doctor(env).await,
            Command::Restart(restart) => restart.run(env).await,
            Command::Service(service) => service.run(env).await,
            Command::Backup(backup) => backup.run(env).await,
            Command::Restore(restore) => restore.run(env).await,
            Command::Completions { shell } => manual::print_completions(shell),
            Command::Man { directory } => manual::write_man_pages(&directory),
            Command::Status => daemon::show_status(env).await,
            Command::Shutdown => daemon::shutdown(env).await,
            // Exits at once, since a read of stdin cannot be cancelled.
            Command::Relay { start } => agentd_client::remote::run_relay(&env.home, start)
                .await
                .map(|()| std::process::exit(0))
                .map_err(Into::into),
            Command::Daemon => unreachable!("the daemon has a runtime of its own"),
        }
    }
}

impl Command {
    /// Returns whether the command accesses the daemon host's files or processes, and not only the daemon's socket.
    fn requires_daemon_host(&self) -> bool {
        match self {
            Self::Academy(academy) => academy.has_subcommand(),
            Self::Backup(_) | Self::Restore(_) => true,
            other => {
                matches!(other, Self::Status | Self::Doctor | Self::Restart(_) | Self::Service(_) | Self::Shutdown)
            }
        }
    }
}

/// Replaces this process with the same command on `host`. Returns only if `exec` fails.
fn exec_on_host(host: &str) -> anyhow::Error {
    use std::os::unix::process::CommandExt;
    let mut arguments: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--host=")).collect();
    if let Some(index) = arguments.iter().position(|argument| argument == "--host") {
        arguments.drain(index..index + 2);
    }
    anyhow::anyhow!("cannot run ssh: {}", agentd_client::remote::build_ssh_command(host, arguments).exec())
}

impl Env {
    async fn connect_client(&self) -> Result<Client> {
        if let Some(remote) = &self.remote {
            return Ok(remote.clone());
        }
        let client = Client::connect_or_start(&self.home).await?;
        // A daemon that is still starting has not recorded its version, so check again after a status request.
        if self.home.is_daemon_outdated()
            && client.daemon().status(v1::StatusRequest {}).await.is_ok()
            && self.home.is_daemon_outdated()
        {
            output::print_warning(daemon::OUTDATED_DAEMON_WARNING);
        }
        Ok(client)
    }

    /// Prints a command's result: `json` with `--json`, otherwise `text`.
    fn print_result(&self, json: Value, text: impl AsRef<str>) -> Result<()> {
        Ok(if self.json { output::print_json(&json) } else { output::print_line(text) }?)
    }
}
