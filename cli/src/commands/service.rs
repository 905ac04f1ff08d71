//! `agent service`.

use agentd_client::service;
use anyhow::{Result, anyhow};
use clap::{Args, Subcommand};
use serde_json::json;

use super::{Env, daemon};

/// Run the daemon under systemd or launchd, so that jobs run after a reboot or a crash
#[derive(Args)]
#[command(after_help = "Example:\n  agent service install")]
pub struct Service {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Write the service files for this executable and home directory, and restart the daemon under the service
    #[command(after_help = "Example:\n  agent service install")]
    Install,
    /// Stop the service and remove its files
    #[command(after_help = "Example:\n  agent service uninstall")]
    Uninstall,
    /// Show whether the service is installed and running
    #[command(after_help = "Example:\n  agent service status --json")]
    Status,
}

impl Service {
    pub async fn run(self, env: &Env) -> Result<()> {
        let service = service::Service::for_home(&env.home)?;
        let files = service.list_file_paths().iter().map(|path| path.display().to_string()).collect::<Vec<_>>();
        let text = match self.action {
            Action::Install => {
                service.write_files()?;
                service.reload_manager().map_err(|error| {
                    let files = files.join(" and ");
                    let lingering = service.describe_lingering();
                    anyhow!("wrote {files}, but {error}\nRun this again in a login session. {lingering}")
                })?;
                daemon::stop_daemon(env, daemon::DEFAULT_SHUTDOWN_TIMEOUT).await?;
                service.enable()?;
                format!("Installed {}.\n{}", files.join(" and "), service.describe_lingering())
            }
            Action::Uninstall if service.uninstall()? => {
                "Removed the service. `agent` starts the daemon when it needs it.".into()
            }
            Action::Status if service::Service::is_enabled_for(&env.home) => {
                let state = if service.is_active() { "running" } else { "not running" };
                format!("The service is installed, and {state}.\n{}", service.describe_lingering())
            }
            Action::Uninstall | Action::Status => {
                "The service is not installed; `agent service install` adds it.".into()
            }
        };
        let installed = service::Service::is_enabled_for(&env.home);
        env.print_result(
            json!({ "installed": installed, "active": installed && service.is_active(), "files": files }),
            text,
        )
    }
}
