//! `agent usage`.

use agentd_client::get_caller;
use agentd_proto::v1;
use anyhow::Result;
use clap::Args;

use super::Env;
use crate::output::format_optional_cell;
use crate::{json, output};

/// Show tokens and cost by day and session
#[derive(Args)]
#[command(after_help = "Example:\n  agent usage --days 7")]
pub struct Usage {
    /// Show only this session
    session: Option<String>,
    /// Show only the last N days, including today
    #[arg(long, value_name = "N")]
    days: Option<u32>,
}

impl Usage {
    pub async fn run(self, env: &Env) -> Result<()> {
        let request = v1::UsageRequest { caller: Some(get_caller()?), session: self.session, days: self.days };
        let mut rows = env.connect_client().await?.config().usage(request).await?.into_inner().rows;
        if env.json {
            return Ok(output::print_json(&json::serialize_list(&rows, json::serialize_usage_row))?);
        }
        if rows.len() > 1 {
            let usages = rows.iter().filter_map(|row| row.usage);
            let usage = usages.reduce(|total, next| v1::Usage {
                input: total.input + next.input,
                cached: total.cached + next.cached,
                output: total.output + next.output,
                cost: total.cost.into_iter().chain(next.cost).reduce(|total, next| total + next),
            });
            let requests = rows.iter().map(|row| row.requests).sum();
            rows.push(v1::UsageRow { day: "total".into(), requests, usage, ..Default::default() });
        }
        let format_row = |row: v1::UsageRow| {
            let usage = row.usage.unwrap_or_default();
            let [requests, input, cached, output] =
                [row.requests, usage.input, usage.cached, usage.output].map(|count| count.to_string());
            [
                row.day,
                row.session,
                row.model,
                requests,
                input,
                cached,
                output,
                format_optional_cell(usage.cost.map(|cost| format!("${cost:.4}"))),
            ]
        };
        let header = ["DAY", "SESSION", "MODEL", "REQUESTS", "INPUT", "CACHED", "OUTPUT", "COST"];
        Ok(output::print_table(header, rows.into_iter().map(format_row), "No model requests yet.")?)
    }
}
