//! `agent backup` and `agent restore`.

use std::path::PathBuf;

use agentd_daemon::StartError;
use agentd_proto::v1;
use anyhow::{Result, anyhow, ensure};
use clap::Args;
use serde_json::json;

use super::Env;

/// Write every session, job, memory, setting and stored key to one new .tar.gz file
#[derive(Args)]
#[command(after_help = "Example:\n  agent backup ~/agentd.tar.gz")]
pub struct Backup {
    /// A file that does not exist yet
    file: PathBuf,
}

/// Replace the home directory with a backup; the current contents are moved, not deleted
#[derive(Args)]
#[command(after_help = "Example:\n  agent shutdown && agent restore ~/agentd.tar.gz")]
pub struct Restore {
    /// A file from `agent backup`
    file: PathBuf,
}

impl Backup {
    pub async fn run(self, env: &Env) -> Result<()> {
        ensure!(self.file.as_os_str() != "-", "a backup goes to a file; give its name");
        let path = std::path::absolute(&self.file)?.into_os_string().into_string();
        let path = path.map_err(|_| anyhow!("the path is not UTF-8; choose another"))?;
        let bytes = env
            .connect_client()
            .await?
            .daemon()
            .backup(v1::BackupRequest { path: path.clone() })
            .await?
            .get_ref()
            .bytes;
        let text =
            format!("Wrote {path} ({:.1} MB). It holds any stored keys, so keep it private.", bytes as f64 / 1e6);
        env.print_result(json!({ "path": path, "bytes": bytes }), text)
    }
}

impl Restore {
    pub async fn run(self, env: &Env) -> Result<()> {
        let previous_home = agentd_daemon::restore(&env.home, &self.file).await.map_err(|error| match error {
            StartError::AlreadyRunning(_) => anyhow!("the daemon is running; run `agent shutdown`, then this again"),
            error => error.into(),
        })?;
        let moved_notice: String =
            previous_home.iter().map(|directory| format!("\nWhat was here is in {}.", directory.display())).collect();
        let text = format!("Restored. Its jobs run once the daemon starts, as with `agent list`.{moved_notice}");
        env.print_result(json!({ "movedTo": previous_home }), text)
    }
}
