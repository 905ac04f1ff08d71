//! `agent note` and `agent memory`.

use agentd_client::get_caller;
use agentd_client::text::truncate_to_line;
use agentd_proto::v1;
use agentd_proto::v1::write_request::Action as Change;
use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::Env;
use super::send::resolve_text_argument;
use crate::{json, output};

#[derive(Args)]
pub struct Entries {
    #[command(subcommand)]
    action: Option<Action>,
    /// Use the global scope, which applies in every project
    #[arg(long, global = true, conflicts_with = "session")]
    global: bool,
    /// Use this session's scope
    #[arg(long, global = true, value_name = "NAME")]
    session: Option<String>,
}

#[derive(Subcommand)]
enum Action {
    /// List the entries of the project or the selected scope, newest first
    #[command(after_help = "Examples:\n  agent note list --all\n  agent memory list --all")]
    List {
        /// Include the global entries and those of every session
        #[arg(long)]
        all: bool,
    },
    /// Show an entry's full text, evidence and file path
    #[command(after_help = "Examples:\n  agent note show 3f2a\n  agent memory show 3f2a")]
    Show { id: String },
    /// Add an entry; `-` reads standard input
    #[command(
        after_help = "Examples:\n  agent note add 'Answer briefly.'\n  agent memory add 'Staging runs on port 5433.'"
    )]
    Add {
        #[arg(allow_hyphen_values = true)]
        text: String,
    },
    /// Replace an entry's text; without TEXT, open the entry in $EDITOR
    #[command(after_help = "Examples:\n  agent note edit 3f2a\n  agent memory edit 3f2a 'Staging runs on port 5434.'")]
    Edit { id: String, text: Option<String> },
    /// Remove an entry; `agent refine rollback` restores it
    #[command(after_help = "Examples:\n  agent note rm 3f2a\n  agent memory rm 3f2a")]
    Rm { id: String },
    /// List the best matches, from every scope unless one is selected
    #[command(after_help = "Examples:\n  agent note search briefly\n  agent memory search staging port")]
    Search {
        #[arg(required = true)]
        words: Vec<String>,
        #[arg(long, default_value_t = 20)]
        limit: u32,
    },
    /// Copy a project memory to .memory/ in the repository, for teammates; a note cannot be shared
    #[command(after_help = "Example:\n  agent memory share 3f2a")]
    Share { id: String },
}

impl Entries {
    pub async fn run(self, env: &Env, notes: bool) -> Result<()> {
        let selector =
            v1::Shelf { caller: Some(get_caller()?), notes, global: self.global, session: self.session, all: false };
        let mut learning = env.connect_client().await?.learning();
        let mut find_entries = async |all, request| {
            let selector = v1::Shelf { all, ..selector.clone() };
            let response = learning.find(v1::FindRequest { shelf: Some(selector), ..request }).await?.into_inner();
            output::print_warnings(&response.warnings);
            anyhow::Ok(response.entries)
        };
        let build_id_request = |id: &str| v1::FindRequest { id: Some(id.into()), ..Default::default() };
        let mut expected_content = None;
        let mut draft = None;
        let (id, action) = match self.action.unwrap_or(Action::List { all: false }) {
            Action::List { all } => {
                return print_entries(
                    env,
                    find_entries(all, Default::default()).await?,
                    if all {
                        "There are none for this project."
                    } else {
                        "None in this scope; `list --all` shows the others."
                    },
                );
            }
            Action::Search { words, limit } => {
                return print_entries(
                    env,
                    find_entries(true, v1::FindRequest { query: Some(words.join(" ")), limit, ..Default::default() })
                        .await?,
                    "No matches.",
                );
            }
            Action::Show { id } => {
                return print_entry(env, &find_entries(false, build_id_request(&id)).await?.pop().unwrap_or_default());
            }
            Action::Add { text } => (None, Change::Content(resolve_text_argument(text)?)),
            Action::Edit { id, text: Some(text) } => (Some(id), Change::Content(resolve_text_argument(text)?)),
            Action::Edit { id, text: None } => {
                let existing = find_entries(false, build_id_request(&id)).await?.pop().unwrap_or_default();
                let text = agentd_tui::edit_in_external_editor(&existing.content)?;
                expected_content = Some(existing.content);
                draft = Some(text.clone());
                (Some(existing.id), Change::Content(text))
            }
            Action::Rm { id } => (Some(id), Change::Remove(true)),
            Action::Share { id } => (Some(id), Change::Share(true)),
        };
        let request = v1::WriteRequest { shelf: Some(selector), id, action: Some(action), expected_content };
        let result = learning.write(request).await;
        if result.is_err()
            && let Some(text) = draft
        {
            output::print_diagnostic(format!("Not saved:\n{text}"));
        }
        let event = result?.into_inner();
        let change = event.changes.first().cloned().unwrap_or_default();
        let mut data = change.entry.as_ref().map_or(json!({ "path": change.path }), serialize_entry);
        data["event"] = event.id.into();
        env.print_result(
            data,
            event.changes.iter().filter_map(|change| change.diff.lines().next()).collect::<Vec<_>>().join("\n"),
        )
    }
}

pub fn serialize_entry(entry: &v1::StateEntry) -> Value {
    json!({
        "id": entry.id,
        "kind": entry.kind,
        "scope": entry.scope,
        "content": entry.content,
        "version": entry.version,
        "source": entry.source,
        "evidence": entry.evidence,
        "path": entry.path,
        "updatedAt": json::serialize_time(entry.updated_at_ms),
        "expiresAt": entry.expires_at_ms.map(json::serialize_time),
    })
}

fn print_entries(env: &Env, entries: Vec<v1::StateEntry>, empty_message: &str) -> Result<()> {
    if env.json {
        return Ok(output::print_json(&json::serialize_list(&entries, serialize_entry))?);
    }
    let format_row = |entry: v1::StateEntry| {
        [
            truncate_to_line(&entry.id, 60),
            entry.scope,
            entry.source,
            output::format_relative_time(entry.updated_at_ms),
            truncate_to_line(&entry.content, 80),
        ]
    };
    Ok(output::print_table(
        ["ID", "SCOPE", "SOURCE", "UPDATED", "TEXT"],
        entries.into_iter().map(format_row),
        empty_message,
    )?)
}

fn print_entry(env: &Env, entry: &v1::StateEntry) -> Result<()> {
    let expiry =
        entry.expires_at_ms.map(|time| format!(", expires {}", output::format_relative_time(time))).unwrap_or_default();
    let evidence: String = entry.evidence.iter().map(|quote| format!("\nEvidence: {quote}")).collect();
    let heading =
        format!("{} {} {}, version {}, {}{expiry}", entry.scope, entry.kind, entry.id, entry.version, entry.source);
    env.print_result(serialize_entry(entry), format!("{heading}\n{}{evidence}\n\n{}", entry.path, entry.content))
}
