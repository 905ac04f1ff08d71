//! `agent rewind`.

use agentd_client::text::{format_local_time, format_sender, truncate_to_line};
use agentd_proto::v1::{self, RewindScope};
use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use super::Env;
use crate::{json, output};

/// Restore a session's files and conversation to before an earlier prompt
#[derive(Args)]
#[command(after_help = "Examples:\n  agent rewind review\n  agent rewind review --to 12 --files-only")]
pub struct Rewind {
    /// A name, an id or a unique id prefix
    session: String,
    /// The prompt to rewind to [default: list the prompts]
    #[arg(long, value_name = "SEQ")]
    to: Option<u64>,
    /// Keep the conversation
    #[arg(long, requires = "to", conflicts_with = "conversation_only")]
    files_only: bool,
    /// Keep the files
    #[arg(long, requires = "to")]
    conversation_only: bool,
    /// Overwrite later edits that conflict
    #[arg(long, requires = "to", conflicts_with = "conversation_only")]
    force: bool,
    /// The maximum number of prompts to list
    #[arg(short = 'n', long, value_name = "N", default_value_t = 100, conflicts_with = "to")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
}

impl Rewind {
    pub async fn run(self, env: &Env) -> Result<()> {
        let Some(to_seq) = self.to else { return self.list_points(env).await };
        let scope = match (self.files_only, self.conversation_only) {
            (true, _) => RewindScope::Files,
            (_, true) => RewindScope::Conversation,
            _ => RewindScope::Both,
        };
        let caller = Some(agentd_client::get_caller()?);
        let request =
            v1::RewindRequest { session: self.session, caller, to_seq, scope: scope.into(), force: self.force };
        let v1::RewindResponse { point, restored_files, warnings } =
            env.connect_client().await?.rewinds().rewind(request).await?.into_inner();
        output::print_warnings(&warnings);
        let point = point.unwrap_or_default();
        let mut data = serialize_point(&point);
        data["conversationRestored"] = (scope != RewindScope::Files).into();
        data["restoredFiles"] = json!(restored_files);
        let files = output::format_count(restored_files.len(), "file");
        let restored = match scope {
            RewindScope::Both => format!("the conversation and {files}"),
            RewindScope::Files => files,
            RewindScope::Conversation => "the conversation".into(),
        };
        let prompt = point.prompt.unwrap_or_default().text;
        env.print_result(data, format!("Restored {restored} to before #{}:\n{prompt}", point.seq))
    }

    async fn list_points(self, env: &Env) -> Result<()> {
        let request = v1::ListRewindPointsRequest { session: self.session, limit: self.limit };
        let v1::ListRewindPointsResponse { mut points, has_more } =
            env.connect_client().await?.rewinds().list_points(request).await?.into_inner();
        points.reverse();
        if env.json {
            output::print_json(&json::serialize_list(&points, serialize_point))?;
        } else {
            let format_row = |point: v1::RewindPoint| {
                let prompt = point.prompt.unwrap_or_default();
                let text = truncate_to_line(&prompt.text, 100);
                [point.seq.to_string(), format_local_time(point.time_ms), format_sender(&prompt), text]
            };
            let rows = points.into_iter().map(format_row);
            output::print_table(["SEQ", "TIME", "FROM", "PROMPT"], rows, "No prompt to rewind to.")?;
        }
        if has_more {
            output::print_warning(format!("only the latest {} are listed; raise `--limit` for more", self.limit));
        }
        Ok(())
    }
}

fn serialize_point(point: &v1::RewindPoint) -> Value {
    let prompt = point.prompt.clone().unwrap_or_default();
    json!({ "seq": point.seq, "time": json::serialize_time(point.time_ms), "origin": prompt.origin, "text": prompt.text })
}
