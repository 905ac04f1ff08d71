//! `agent trust`.

use agentd_proto::v1;
use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use super::Env;

/// Trust the commands and permissions that this project's files currently configure
#[derive(Args)]
#[command(after_help = "Example:\n  agent trust --dry-run && agent trust")]
pub struct Trust {
    /// Only show what would be trusted
    #[arg(long)]
    dry_run: bool,
}

impl Trust {
    pub async fn run(self, env: &Env) -> Result<()> {
        let request = v1::TrustRequest { caller: Some(agentd_client::get_caller()?), dry_run: self.dry_run };
        let v1::TrustResponse { project, settings_json, changes } =
            env.connect_client().await?.config().trust(request).await?.into_inner();
        let settings: Value = serde_json::from_str(&settings_json)?;
        let mut covered: String = changes.iter().map(|change| format!("\n- {change}")).collect();
        if settings != json!({}) {
            let indented_settings = format!("{settings:#}").replace('\n', "\n  ");
            covered += &format!("\n- the settings {indented_settings}");
        }
        let text = match (covered.is_empty(), self.dry_run) {
            (true, _) => format!("Nothing in {project} needs trust."),
            (false, true) => format!("Trusting {project} would accept:{covered}"),
            (false, false) => format!("Accepted for {project}; a later change needs trust again:{covered}"),
        };
        env.print_result(json!({ "project": project, "settings": settings, "changes": changes }), text)
    }
}
