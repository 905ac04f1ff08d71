//! `agent fork`, `search` and `context`.

use agentd_client::text::{format_local_time, truncate_to_line};
use agentd_proto::v1;
use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::{Env, manage, new};
use crate::{json, output};

/// Start a session from a copy of another session's conversation
#[derive(Args)]
#[command(after_help = "Example:\n  agent fork review --at 12 --name second-try")]
pub struct Fork {
    /// A name, an id or a unique id prefix
    session: String,
    /// The last entry to copy, as `agent log` numbers them [default: the latest]
    #[arg(long, value_name = "SEQ")]
    at: Option<u64>,
    /// The new session's name
    #[arg(long)]
    name: Option<String>,
}

/// Search every session's messages for text, ignoring case
#[derive(Args)]
#[command(after_help = "Example:\n  agent search 'connection refused'")]
pub struct Search {
    text: String,
    /// Search only this session
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// The maximum number of matches to show
    #[arg(short = 'n', long, value_name = "N", default_value_t = 200)]
    limit: u32,
}

impl Fork {
    pub async fn run(self, env: &Env) -> Result<()> {
        let caller = Some(agentd_client::get_caller()?);
        let request =
            v1::ForkRequest { session: self.session, caller, at_seq: self.at, name: self.name.unwrap_or_default() };
        let session = env.connect_client().await?.sessions().fork(request).await?.into_inner();
        new::print_session_warnings(&session);
        env.print_result(json::serialize_session(&session), &session.name)
    }
}

impl Search {
    pub async fn run(self, env: &Env) -> Result<()> {
        let request =
            v1::SearchRequest { text: self.text, session: self.session.unwrap_or_default(), limit: self.limit };
        let v1::SearchResponse { hits, warnings } =
            env.connect_client().await?.sessions().search(request).await?.into_inner();
        if env.json {
            output::print_json(&json::serialize_list(&hits, json::serialize_hit))?;
        } else {
            let format_row = |hit: v1::SearchHit| {
                [
                    hit.session,
                    hit.seq.to_string(),
                    format_local_time(hit.time_ms),
                    hit.role,
                    truncate_to_line(&hit.excerpt, 200),
                ]
            };
            output::print_table(
                ["SESSION", "SEQ", "TIME", "FROM", "TEXT"],
                hits.into_iter().map(format_row),
                "No matches.",
            )?;
        }
        output::print_warnings(&warnings);
        Ok(())
    }
}

pub async fn show_context(env: &Env, target: manage::Target) -> Result<()> {
    let context = env.connect_client().await?.sessions().context(target.into_request()).await?.into_inner();
    let v1::ContextResponse { items, model, context_window, delivered } = context;
    let bytes = items.iter().map(|item| item.bytes).sum();
    let tokens = items.iter().map(|item| item.tokens).sum();
    if env.json {
        let sections = json::serialize_list(&items, json::serialize_context_item);
        let data = json!({ "model": model, "contextWindow": context_window, "bytes": bytes, "tokens": tokens, "sections": sections, "delivered": json::serialize_list(&delivered, json::serialize_delivery) });
        return Ok(output::print_json(&data)?);
    }
    let window = model.zip(context_window).map(|(model, window)| format!("of {window} in the window of {model}"));
    let total = v1::ContextItem {
        kind: "total".into(),
        bytes,
        tokens,
        start: window.unwrap_or_default(),
        ..Default::default()
    };
    let format_row = |item: v1::ContextItem| {
        [
            item.kind,
            truncate_to_line(&item.source, 100),
            item.bytes.to_string(),
            format!("~{}", item.tokens),
            truncate_to_line(&item.start, 60),
        ]
    };
    output::print_table(
        ["SECTION", "SOURCE", "BYTES", "TOKENS", "BEGINS"],
        items.into_iter().chain([total]).map(format_row),
        "",
    )?;
    for delivery in &delivered {
        output::print_line(super::refine::format_delivery(delivery))?;
    }
    Ok(())
}
