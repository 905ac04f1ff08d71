//! `agent inbox`, `approve` and `deny`.

use agentd_client::text::{format_approval, format_tool_call, truncate_to_line};
use agentd_proto::v1;
use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;

use super::Env;
use crate::{json, output};

/// List pending approvals, unread replies, and work that did not finish
#[derive(Args)]
#[command(after_help = "Examples:\n  agent inbox\n  agent inbox clear")]
pub struct Inbox {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(Subcommand)]
enum Action {
    /// Remove one item, or all
    #[command(after_help = "Example:\n  agent inbox clear 3f2a")]
    Clear {
        /// An id or a unique prefix
        item: Option<String>,
    },
}

impl Inbox {
    pub async fn run(self, env: &Env) -> Result<()> {
        let mut inbox = env.connect_client().await?.inbox();
        if let Some(Action::Clear { item }) = self.action {
            let request = v1::ClearItemsRequest { caller: Some(agentd_client::get_caller()?), item };
            let cleared = inbox.clear(request).await?.into_inner().cleared;
            return env.print_result(
                json!({ "cleared": cleared }),
                format!("Cleared {}.", output::format_count(cleared as usize, "item")),
            );
        }
        let items = inbox.list(v1::ListItemsRequest {}).await?.into_inner().items;
        if env.json {
            return Ok(output::print_json(&json::serialize_list(&items, json::serialize_item))?);
        }
        let format_row = |item: &v1::Item| {
            let kind = if item.count > 1 { format!("{} ×{}", item.kind, item.count) } else { item.kind.clone() };
            let text = truncate_to_line(&item.text, if item.kind == "failure" { 400 } else { 80 });
            let text = item.changes.map(|changes| format!("[{changes}] ")).unwrap_or_default() + &text;
            [item.id.clone(), kind, item.session.clone(), output::format_relative_time(item.time_ms), text]
        };
        output::print_table(
            ["ID", "KIND", "SESSION", "WHEN", "WHAT"],
            items.iter().map(format_row),
            "Nothing needs you.",
        )?;
        for request in items.iter().filter_map(|item| item.approval.as_ref()) {
            output::print_line(format!("\n{}", format_approval_instructions(request)))?;
        }
        Ok(())
    }
}

/// Approve a pending tool call
#[derive(Args)]
#[command(after_help = "Example:\n  agent approve 3f2a9c1e")]
pub struct Approve {
    /// From `agent inbox`; an id or a unique prefix
    id: String,
    /// Also allow exactly this call in this project from now on
    #[arg(long)]
    always: bool,
}

/// Deny a pending tool call
#[derive(Args)]
#[command(after_help = "Example:\n  agent deny 3f2a9c1e 'Use the staging bucket'")]
pub struct Deny {
    /// From `agent inbox`; an id or a unique prefix
    id: String,
    /// The reason, which is sent to the model
    reason: Vec<String>,
}

impl Approve {
    pub async fn run(self, env: &Env) -> Result<()> {
        answer_approval(
            env,
            v1::AnswerRequest { id: self.id, approve: true, always: self.always, ..Default::default() },
        )
        .await
    }
}

impl Deny {
    pub async fn run(self, env: &Env) -> Result<()> {
        answer_approval(env, v1::AnswerRequest { id: self.id, reason: self.reason.join(" "), ..Default::default() })
            .await
    }
}

async fn answer_approval(env: &Env, request: v1::AnswerRequest) -> Result<()> {
    let approved = request.approve;
    let request = v1::AnswerRequest { caller: Some(agentd_client::get_caller()?), ..request };
    let v1::AnswerResponse { approval, session } =
        env.connect_client().await?.inbox().answer(request).await?.into_inner();
    let v1::Approval { id, call, .. } = approval.unwrap_or_default();
    let text = format!(
        "{} in {session}: {}",
        if approved { "Approved" } else { "Denied" },
        call.map_or("the question".into(), |call| format_tool_call(&call, 200))
    );
    env.print_result(json!({ "id": id, "session": session, "approved": approved }), text)
}

pub fn format_approval_instructions(request: &v1::Approval) -> String {
    let id = &request.id;
    let expiry = output::format_relative_time(request.expires_at_ms);
    format!(
        "{}\nAnswer with `agent approve {id} [--always]` or `agent deny {id}`. It expires {expiry}.",
        format_approval(request)
    )
}

/// Prompts for approval on the terminal. A separate thread reads, since the request may be answered elsewhere or expire.
pub async fn prompt_for_approval(client: agentd_client::Client, request: v1::Approval) -> Result<()> {
    output::print_diagnostic(format_approval(&request));
    eprint!("Run it? [y]es, [a]lways in this project, [N]o: ");
    let (sender, line) = tokio::sync::oneshot::channel();
    let terminal = std::io::BufReader::new(std::fs::File::open("/dev/tty")?);
    std::thread::spawn(|| sender.send(std::io::BufRead::lines(terminal).next()));
    let answer = line.await?.transpose()?.unwrap_or_default().trim().to_lowercase();
    let always = ["a", "always"].contains(&answer.as_str());
    let approve = always || ["y", "yes"].contains(&answer.as_str());
    let caller = Some(agentd_client::get_caller()?);
    client.inbox().answer(v1::AnswerRequest { caller, id: request.id, approve, always, reason: String::new() }).await?;
    Ok(())
}
