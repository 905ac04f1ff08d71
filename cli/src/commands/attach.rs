//! The commands that start the terminal client: `agent` without a subcommand, and `agent attach`.

use std::io::{IsTerminal, stdin, stdout};
use std::time::Duration;

use agentd_proto::v1;
use anyhow::{Result, ensure};
use clap::Args;

use super::Env;
use crate::output;

const STARTUP_NOTICE_DELAY: Duration = Duration::from_millis(500);

/// Open a session in the terminal, resuming it if it was stopped
#[derive(Args)]
#[command(after_help = "Example:\n  agent attach review")]
pub struct Attach {
    /// A name, an id or a unique id prefix; if omitted, the dashboard opens
    session: Option<String>,
}

impl Attach {
    pub async fn run(self, env: &Env) -> Result<()> {
        require_terminal()?;
        let client = env.connect_client().await?;
        match self.session {
            Some(session) => Ok(agentd_tui::run(client, session).await?),
            None => Ok(agentd_tui::run_dashboard(client).await?),
        }
    }
}

pub async fn create_and_attach(env: &Env, request: v1::CreateRequest) -> Result<()> {
    require_terminal()?;
    let client = env.connect_client().await?;
    let notice = tokio::spawn(async {
        tokio::time::sleep(STARTUP_NOTICE_DELAY).await;
        output::print_diagnostic("Starting the session and its extensions…");
    });
    let session = client.sessions().create(request).await?.into_inner();
    notice.abort();
    output::print_warnings(&session.warnings);
    super::new::print_worktree_notice(&session);
    Ok(agentd_tui::run(client, session.id).await?)
}

fn require_terminal() -> Result<()> {
    ensure!(
        stdin().is_terminal() && stdout().is_terminal(),
        "this needs a terminal; in a script, use `agent -p PROMPT`, or `agent new` and `agent send NAME TEXT --wait`"
    );
    Ok(())
}
