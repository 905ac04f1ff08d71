//! `agent list`.

use std::collections::{HashMap, HashSet};

use agentd_client::text::truncate_to_line;
use agentd_proto::v1;
use anyhow::Result;
use clap::Args;

use super::Env;
use crate::{json, output};

/// List sessions, most recently used first
#[derive(Args)]
#[command(after_help = "Example:\n  agent list --all")]
pub struct List {
    /// Include stopped sessions
    #[arg(short, long)]
    all: bool,
}

impl List {
    pub async fn run(self, env: &Env) -> Result<()> {
        let sessions =
            env.connect_client().await?.sessions().list(v1::ListRequest { all: self.all }).await?.into_inner().sessions;
        if env.json {
            return Ok(output::print_json(&json::serialize_list(&sessions, json::serialize_session))?);
        }
        let format_row = |(depth, session): (usize, &v1::Session)| {
            [
                format!("{}{}", "  ".repeat(depth), session.name),
                match session.inbox {
                    0 => session.status.clone(),
                    item_count => format!("{}, {item_count} in inbox", session.status),
                },
                session.clients.to_string(),
                session.messages.to_string(),
                truncate_to_line(&session.cwd, 200),
                output::format_relative_time(session.last_activity_at_ms),
                output::format_optional_cell(session.next_run_at_ms.map(output::format_relative_time)),
            ]
        };
        let header = ["NAME", "STATUS", "CLIENTS", "MESSAGES", "DIRECTORY", "LAST ACTIVITY", "NEXT RUN"];
        let empty_message =
            if self.all { "No sessions; `agent` starts one." } else { "No live sessions; `agent` starts one." };
        output::print_table(header, sort_as_tree(&sessions).into_iter().map(format_row), empty_message)?;
        for session in &sessions {
            super::new::print_session_warnings(session);
        }
        Ok(())
    }
}

/// Returns `sessions` in depth-first order, each with its depth. A session whose parent is not listed is a root.
fn sort_as_tree(sessions: &[v1::Session]) -> Vec<(usize, &v1::Session)> {
    let names: HashSet<_> = sessions.iter().map(|session| &session.name).collect();
    let mut children_by_parent = HashMap::<_, Vec<_>>::new();
    for session in sessions.iter().rev() {
        children_by_parent
            .entry(session.parent.as_ref().filter(|parent| names.contains(parent)))
            .or_default()
            .push(session);
    }
    let mut take_children =
        |parent, depth| children_by_parent.remove(&parent).into_iter().flatten().map(move |session| (depth, session));
    let mut pending = Vec::from_iter(take_children(None, 0));
    let mut rows = Vec::new();
    while let Some((depth, session)) = pending.pop() {
        rows.push((depth, session));
        pending.extend(take_children(Some(&session.name), depth + 1));
    }
    rows
}
