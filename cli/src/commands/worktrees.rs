//! `agent apply`, `discard` and `worktrees`.

use agentd_client::remote::format_command_line;
use agentd_proto::v1;
use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use super::Env;
use super::changes::print_reversal;
use crate::{json, output};

/// Merge a worktree's changes into your checkout, all or nothing; `agent undo` reverts that
#[derive(Args)]
#[command(after_help = "Examples:\n  agent apply fix\n  agent apply 3f2a9c1e-7")]
pub struct Apply {
    /// A session, a run id, or a branch from `agent worktrees`
    target: String,
    /// Overwrite conflicting edits; `agent undo` restores them
    #[arg(long)]
    force: bool,
}

/// Delete a worktree and its branch, and stop its session; the work stays under a ref
#[derive(Args)]
#[command(after_help = "Example:\n  agent discard fix")]
pub struct Discard {
    /// A session, a run id, or a branch from `agent worktrees`
    target: String,
}

/// List the worktrees, and whether each has work that is not applied
#[derive(Args)]
#[command(after_help = "Example:\n  agent worktrees")]
pub struct List {}

impl Apply {
    pub async fn run(self, env: &Env) -> Result<()> {
        let request =
            v1::ApplyRequest { caller: Some(agentd_client::get_caller()?), target: self.target, force: self.force };
        let response = env.connect_client().await?.worktrees().apply(request).await?.into_inner();
        if response.summary.is_none() && !env.json {
            output::print_warnings(&response.warnings);
            return Ok(output::print_line("Nothing to apply: the worktree has no changes that are not applied.")?);
        }
        print_reversal(env, "Applied", response)
    }
}

impl Discard {
    pub async fn run(self, env: &Env) -> Result<()> {
        let request = v1::DiscardRequest { caller: Some(agentd_client::get_caller()?), target: self.target };
        let worktree = env.connect_client().await?.worktrees().discard(request).await?.into_inner();
        let text = format!(
            "Discarded {}. Its work is saved as {}, and `{}` still merges it.",
            worktree.branch,
            worktree.r#ref,
            format_command_line(&format!("apply {}", worktree.branch))
        );
        env.print_result(serialize_worktree(&worktree), text)
    }
}

impl List {
    pub async fn run(self, env: &Env) -> Result<()> {
        let response = env.connect_client().await?.worktrees().list(v1::ListWorktreesRequest {}).await?;
        let worktrees = response.into_inner().worktrees;
        if env.json {
            return Ok(output::print_json(&json::serialize_list(&worktrees, serialize_worktree))?);
        }
        let format_row = |worktree: v1::Worktree| {
            [
                worktree.branch,
                worktree.status,
                worktree.session,
                output::format_relative_time(worktree.created_at_ms),
                worktree.project,
                output::format_optional_cell(worktree.path),
            ]
        };
        let header = ["BRANCH", "STATUS", "SESSION", "CREATED", "PROJECT", "CHECKOUT"];
        Ok(output::print_table(
            header,
            worktrees.into_iter().map(format_row),
            "No worktrees; `--worktree` creates one.",
        )?)
    }
}

fn serialize_worktree(worktree: &v1::Worktree) -> Value {
    json!({
        "branch": worktree.branch,
        "status": worktree.status,
        "session": worktree.session,
        "run": worktree.run,
        "path": worktree.path,
        "project": worktree.project,
        "ref": worktree.r#ref,
        "createdAt": json::serialize_time(worktree.created_at_ms),
    })
}
