//! `agent diff`, `undo` and `redo`.

use std::io::{self, IsTerminal, Write};

use agentd_client::text::escape_control_characters;
use agentd_proto::v1;
use anyhow::Result;
use clap::Args;
use clap::builder::styling::{AnsiColor, Style};
use serde_json::{Value, json};

use super::Env;
use crate::{json, output};

/// Show what a session or a run changed in files; piped, it is a patch for `git apply`
#[derive(Args)]
#[command(after_help = "Examples:\n  agent diff fix --stat\n  agent diff 3f2a9c1e-7 > night.patch")]
pub struct Diff {
    /// A session, or a run id from `agent schedule runs`
    target: String,
    /// Only this turn; turns that changed files are numbered from 1
    #[arg(long, value_name = "N")]
    turn: Option<u64>,
    /// List the files with their line counts
    #[arg(long)]
    stat: bool,
}

/// Revert a run, or a session's latest turn that changed files; your own edits stay
#[derive(Args)]
#[command(after_help = "Examples:\n  agent undo fix\n  agent undo 3f2a9c1e-7")]
pub struct Undo {
    #[command(flatten)]
    options: RevertOptions,
    /// Revert this turn; turns that changed files are numbered from 1
    #[arg(long, value_name = "N")]
    turn: Option<u64>,
}

#[derive(Args)]
pub struct RevertOptions {
    /// A session, or a run id from `agent schedule runs`
    target: String,
    /// Overwrite conflicting edits; reversing this command restores them
    #[arg(long)]
    force: bool,
}

impl Diff {
    pub async fn run(self, env: &Env) -> Result<()> {
        let is_terminal = io::stdout().is_terminal();
        let request = v1::DiffRequest {
            caller: Some(agentd_client::get_caller()?),
            target: self.target,
            turn: self.turn,
            patch: !self.stat && !env.json,
            binary: !is_terminal,
        };
        let mut parts = env.connect_client().await?.changes().diff(request).await?.into_inner();
        let mut diff = v1::DiffPart::default();
        while let Some(part) = parts.message().await? {
            if is_terminal {
                diff.patch.extend(part.patch);
            } else {
                io::stdout().write_all(&part.patch)?;
            }
            diff.files.extend(part.files);
            diff.notes.extend(part.notes);
            diff.summary = part.summary;
        }
        io::stdout().flush()?;
        let summary = diff.summary.unwrap_or_default().to_string();
        if env.json {
            output::print_json(&json::serialize_list(&diff.files, serialize_file))?;
        } else if self.stat {
            print_files(&diff.files)?;
            output::print_line(summary)?;
        } else {
            print_colored_patch(&String::from_utf8_lossy(&diff.patch))?;
            output::print_diagnostic(summary);
        }
        for note in diff.notes {
            output::print_diagnostic(note);
        }
        Ok(())
    }
}

impl Undo {
    pub async fn run(self, env: &Env) -> Result<()> {
        let request = v1::RevertRequest { turn: self.turn, ..self.options.into_request()? };
        print_reversal(env, "Undone", env.connect_client().await?.changes().undo(request).await?.into_inner())
    }
}

impl RevertOptions {
    pub async fn redo(self, env: &Env) -> Result<()> {
        print_reversal(
            env,
            "Redone",
            env.connect_client().await?.changes().redo(self.into_request()?).await?.into_inner(),
        )
    }

    fn into_request(self) -> Result<v1::RevertRequest> {
        Ok(v1::RevertRequest {
            caller: Some(agentd_client::get_caller()?),
            target: self.target,
            turn: None,
            force: self.force,
        })
    }
}

pub fn print_reversal(env: &Env, verb: &str, response: v1::RevertResponse) -> Result<()> {
    output::print_warnings(&response.warnings);
    let summary = response.summary.unwrap_or_default();
    if env.json {
        let files = json::serialize_list(&response.files, serialize_file);
        let data = json!({ "changes": json::serialize_changes(&summary), "files": files, "notes": response.notes });
        return Ok(output::print_json(&data)?);
    }
    print_files(&response.files)?;
    for note in &response.notes {
        output::print_line(note)?;
    }
    Ok(output::print_line(format!("{verb}: {summary}"))?)
}

fn serialize_file(file: &v1::ChangedFile) -> Value {
    json!({
        "path": file.path,
        "status": file.status,
        "additions": file.additions,
        "deletions": file.deletions,
        "binary": file.binary,
    })
}

fn print_files(files: &[v1::ChangedFile]) -> io::Result<()> {
    let format_row = |file: &v1::ChangedFile| {
        let lines = if file.binary { "binary".into() } else { format!("+{} −{}", file.additions, file.deletions) };
        [file.status.clone(), lines, file.path.replace('\n', "\\n")]
    };
    output::print_table(["STATUS", "LINES", "PATH"], files.iter().map(format_row), "No file changed.")
}

fn print_colored_patch(patch: &str) -> io::Result<()> {
    let has_color = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut output = io::BufWriter::new(io::stdout().lock());
    let mut is_header = false;
    for line in patch.lines() {
        is_header = line.starts_with("diff --git ") || is_header && !line.starts_with('@');
        let style = match line.chars().next() {
            _ if !has_color => Style::new(),
            _ if is_header => Style::new().bold(),
            Some('+') => AnsiColor::Green.on_default(),
            Some('-') => AnsiColor::Red.on_default(),
            Some('@') => AnsiColor::Cyan.on_default(),
            _ => Style::new(),
        };
        writeln!(output, "{style}{}{style:#}", escape_control_characters(line))?;
    }
    output.flush()
}
