//! `agent log`.

use agentd_client::text::{
    escape_control_characters, format_approval, format_local_time, format_rewind_target, format_sender,
    format_tool_call, get_result_text,
};
use agentd_client::{Follower, Update};
use agentd_proto::v1::attach_request::From;
use agentd_proto::v1::entry::Kind;
use agentd_proto::v1::{self, attach_event};
use anyhow::Result;
use clap::Args;

use super::Env;
use crate::output;

/// Print a session's transcript
#[derive(Args)]
#[command(after_help = "Example:\n  agent log review --tail 20 --follow")]
pub struct Log {
    /// A name, an id or a unique id prefix
    session: String,
    /// Print only the last N entries
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<u32>,
    /// Keep printing entries until the session stops
    #[arg(short, long)]
    follow: bool,
}

impl Log {
    pub async fn run(self, env: &Env) -> Result<()> {
        let client = env.connect_client().await?;
        let session = self.session;
        let json = env.json;
        if !self.follow {
            let request = v1::LogRequest { session, tail: self.tail, before_seq: None, json };
            let mut pages = client.sessions().log(request).await?.into_inner();
            while let Some(page) = pages.message().await? {
                print_page(page, json)?;
            }
            return Ok(());
        }
        let request = v1::AttachRequest { session, caller: None, from: self.tail.map(From::Tail), json };
        let mut follower = Follower::attach(client, request).await?;
        loop {
            match follower.read_update().await? {
                Update::Event(attach_event::Kind::Entries(page)) => print_page(page, json)?,
                Update::Event(attach_event::Kind::Closed(_)) => return Ok(()),
                Update::Event(_) => {}
                Update::Lost => output::print_diagnostic("Lost the daemon; reconnecting."),
            }
        }
    }
}

fn print_page(page: v1::Entries, json: bool) -> std::io::Result<()> {
    let format_line =
        |entry: v1::Entry| if json { Some(entry.json).filter(|line| !line.is_empty()) } else { format_entry(&entry) };
    let lines: Vec<_> = page.entries.into_iter().filter_map(format_line).collect();
    if lines.is_empty() { Ok(()) } else { output::print_raw(lines.join("\n")) }
}

/// Returns the author and text of `entry`, or `None` if the entry is not displayed to users.
pub fn get_author_and_text(
    entry: &v1::Entry,
    format_call: impl Fn(&v1::ToolCall) -> String,
) -> Option<(String, String)> {
    Some(match entry.kind.as_ref()? {
        Kind::Queued(prompt) => (format!("{} (queued)", format_sender(prompt)), prompt.text.clone()),
        Kind::Prompt(prompt) => (format_sender(prompt), prompt.text.clone()),
        Kind::Reply(reply) => {
            let calls = reply.calls.iter().map(|call| format!("\n→ {}", format_call(call)));
            ("assistant".into(), [reply.text.clone()].into_iter().chain(calls).collect())
        }
        Kind::ToolResult(result) if result.is_error => (format!("{} failed", result.name), result.text.clone()),
        Kind::ToolResult(result) => (result.name.clone(), get_result_text(result).into()),
        Kind::Notice(notice) => (if notice.warning { "warning" } else { "notice" }.into(), notice.text.clone()),
        Kind::TurnEnd(end) => (end.outcome.clone(), end.error.clone()?),
        Kind::Approval(request) => ("approval".into(), format_approval(request)),
        Kind::Reset(_) => return None,
        Kind::Rewind(rewind) => ("rewound".into(), format_rewind_target(rewind)),
        Kind::Compaction(compaction) => ("compacted".into(), compaction.summary.clone()),
    })
}

fn format_entry(entry: &v1::Entry) -> Option<String> {
    let (author, text) = get_author_and_text(entry, |call| format_tool_call(call, 200))?;
    // Continuation lines are indented, so that message text cannot be mistaken for the start of another entry.
    let text = text.trim().replace('\n', "\n    ");
    Some(
        escape_control_characters(&format!("[{}] #{} {author}: {text}", format_local_time(entry.time_ms), entry.seq))
            .into_owned(),
    )
}
