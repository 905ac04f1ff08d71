//! `agent wait`, `interrupt`, `stop`, `rename` and `rm`.

use agentd_client::text::format_paused_jobs;
use agentd_proto::v1;
use anyhow::{Result, bail};
use clap::Args;
use serde_json::json;

use super::Env;
use crate::{json, output};

#[derive(Args)]
pub struct Target {
    /// A name, an id or a unique id prefix
    session: String,
}

/// Rename a session
#[derive(Args)]
#[command(after_help = "Example:\n  agent rename calm-otter review")]
pub struct Rename {
    /// A name, an id or a unique id prefix
    session: String,
    /// The new name
    name: String,
}

impl Target {
    pub async fn wait(self, env: &Env) -> Result<()> {
        let session = env.connect_client().await?.sessions().wait(self.into_request()).await?.into_inner();
        if env.json {
            output::print_json(&json::serialize_session(&session))?;
        }
        match session.reason {
            Some(reason) => bail!("{} is parked: {reason}", session.name),
            None => Ok(()),
        }
    }

    pub async fn interrupt(self, env: &Env) -> Result<()> {
        let was_running =
            env.connect_client().await?.sessions().interrupt(self.into_request()).await?.into_inner().was_running;
        env.print_result(
            json!({ "interrupted": was_running }),
            if was_running { "Interrupted." } else { "No turn was running." },
        )
    }

    pub async fn stop(self, env: &Env) -> Result<()> {
        let stopped = env.connect_client().await?.sessions().stop(self.into_request()).await?.into_inner();
        let session = stopped.session.unwrap_or_default();
        let resume_command = agentd_client::remote::format_command_line(&format!("attach {}", session.name));
        let mut text = format!("Stopped {}. Its transcript is kept, and `{resume_command}` resumes it.", session.name);
        if stopped.queued > 0 {
            text += &format!("\n{} will run then.", output::format_count(stopped.queued as usize, "queued prompt"));
        }
        if let Some(jobs) = format_paused_jobs(&stopped.paused_jobs) {
            text += &format!("\n{jobs}");
        }
        let mut data = json::serialize_session(&session);
        data["pausedJobs"] = json::serialize_list(&stopped.paused_jobs, json::serialize_job);
        env.print_result(data, text)
    }

    pub async fn remove(self, env: &Env) -> Result<()> {
        let removed = env.connect_client().await?.sessions().remove(self.into_request()).await?.into_inner();
        let session = removed.session.unwrap_or_default();
        let jobs = removed.cancelled_jobs;
        let cancelled_jobs_suffix = if jobs.is_empty() {
            String::new()
        } else {
            format!(" and cancelled {}", output::format_count(jobs.len(), "job"))
        };
        let data = json!({ "id": session.id, "name": session.name, "cancelledJobs": json::serialize_list(&jobs, json::serialize_job) });
        env.print_result(data, format!("Removed {}{cancelled_jobs_suffix}.", session.name))
    }

    pub fn into_request(self) -> v1::SessionRequest {
        v1::SessionRequest { session: self.session }
    }
}

impl Rename {
    pub async fn run(self, env: &Env) -> Result<()> {
        let request = v1::RenameRequest { session: self.session, name: self.name };
        let session = env.connect_client().await?.sessions().rename(request).await?.into_inner();
        env.print_result(json::serialize_session(&session), format!("Renamed to {}.", session.name))
    }
}
