//! `/diff`, `/undo` and `/redo`, and telling the model of a reversal.

use std::sync::Arc;

use agentd_checkpoint::{Diff, FileStatus, Outcome, PatchDetail, RecordKind};
use agentd_harness::{BoxError, Command, Context, Extension, Flow, Workspace, async_trait};

use crate::checkpoints::{Checkpoints, Target, format_summary};
use crate::sessions::{SessionEntry, SessionRegistry};
use crate::{ErrorKind, Result};

/// A notice is stored in the transcript, so a larger patch is left to `agent diff`.
const MAX_PATCH_BYTES: usize = 64 << 10;
const MAX_LISTED_FILES: usize = 50;
const MAX_PENDING_NOTES: usize = 10;

/// Reverts changes, and tells the model of the session that made them.
#[derive(Clone)]
pub struct Reverter {
    pub checkpoints: Arc<Checkpoints>,
    pub sessions: Arc<SessionRegistry>,
}

/// A completed undo or redo.
pub struct Reversal {
    pub outcome: Outcome,
    pub diff: Diff,
}

impl Reverter {
    pub async fn undo(&self, target: &Target, turn: Option<u64>, force: bool) -> Result<Reversal> {
        let result = self.checkpoints.undo(target, turn, force).await;
        let note = self.describe_child_changes(target).await?;
        let mut outcome = result.map_err(|error| match &note {
            Some(note) if error.kind == ErrorKind::NotFound => error.kind.with_message(format_args!("{error}. {note}")),
            _ => error,
        })?;
        outcome.warnings.extend(note);
        self.tell_model(outcome).await
    }

    /// Like [`Checkpoints::build_diff`], with a note on child agents.
    pub async fn build_diff(
        &self,
        target: &Target,
        turn: Option<u64>,
        detail: PatchDetail,
    ) -> Result<(Diff, Vec<String>)> {
        let (diff, mut notes) = self.checkpoints.build_diff(target, turn, detail).await?;
        notes.extend(self.describe_child_changes(target).await?);
        Ok((diff, notes))
    }

    /// A child agent's changes belong to its own session, so a command on the parent names those sessions.
    async fn describe_child_changes(&self, target: &Target) -> Result<Option<String>> {
        let Target::Session(parent) = target else { return Ok(None) };
        let mut names = Vec::new();
        for child in self.sessions.collect_subtree(parent.clone()).into_iter().filter(|child| child.id != parent.id) {
            let records = self.checkpoints.list_records(&Target::Session(child.clone())).await?;
            if records.iter().any(|(record, is_reverted)| record.number > 0 && !is_reverted) {
                names.push(child.name());
            }
        }
        let listing = names.join(", ");
        Ok((!names.is_empty())
            .then(|| format!("Child agents changed files too; use `agent diff` or `agent undo` on: {listing}")))
    }

    pub async fn redo(&self, target: &Target, force: bool) -> Result<Reversal> {
        self.tell_model(self.checkpoints.redo(target, force).await?).await
    }

    async fn tell_model(&self, outcome: Outcome) -> Result<Reversal> {
        let record = outcome.record.clone();
        let diff = self.checkpoints.run(move |store, _| store.build_diff(&[record], PatchDetail::None)).await?;
        if let Some(session_entry) = self.sessions.find_by_id(&outcome.record.author.session_id.as_str().into()) {
            let action = match outcome.record.kind {
                RecordKind::Redo(_) => "restored changes of yours that they had undone",
                _ => "undid changes that you made",
            };
            let note = format!(
                "The user {action}. Read these files again before you rely on them:\n{}",
                format_listing(&diff)
            );
            let add_note = |notes: &mut Vec<String>| {
                notes.push(note);
                notes.drain(..notes.len().saturating_sub(MAX_PENDING_NOTES));
            };
            session_entry.update(|record| add_note(&mut record.pending_notes)).await?;
        }
        Ok(Reversal { outcome, diff })
    }
}

pub fn format_status(status: FileStatus) -> &'static str {
    match status {
        FileStatus::Added => "added",
        FileStatus::Modified => "modified",
        FileStatus::Deleted => "deleted",
    }
}

/// Returns a sentence on each change that a patch cannot show.
pub fn list_notes(diff: &Diff) -> impl Iterator<Item = String> {
    let uncovered = diff.uncovered_paths.iter().map(|path| format!("{path}: changed, and not covered by checkpoints"));
    diff.git_notes.iter().cloned().chain(uncovered).chain(diff.ambiguity.clone())
}

fn format_listing(diff: &Diff) -> String {
    let files = diff.files.iter().map(|file| format!("{}: {}", file.path, format_status(file.status)));
    let mut lines: Vec<_> = files.chain(list_notes(diff)).collect();
    if lines.len() > MAX_LISTED_FILES {
        let omitted_count = lines.drain(MAX_LISTED_FILES..).count();
        lines.push(format!("and {omitted_count} more"));
    }
    lines.join("\n")
}

pub struct ChangeCommands {
    pub reverter: Reverter,
    pub session_entry: Arc<SessionEntry>,
}

impl ChangeCommands {
    async fn show_diff(&self, cx: &Context, target: &Target, turn: Option<u64>) -> Result<(), BoxError> {
        let (diff, notes) = self.reverter.build_diff(target, turn, PatchDetail::Text).await?;
        let mut lines = vec![format_summary(diff.summarize())];
        if diff.files.iter().map(|file| file.patch.len()).sum::<usize>() > MAX_PATCH_BYTES {
            lines.push(format_listing(&diff));
            lines.push(format!("The patch is long; `agent diff {}` prints it.", self.session_entry.name()));
        } else {
            let patch: String = diff.files.iter().map(|file| String::from_utf8_lossy(&file.patch)).collect();
            if !patch.is_empty() {
                cx.reply_to_user(cx.get_secrets().redact(patch.trim_suffix('\n')))?;
            }
            lines.extend(list_notes(&diff));
        }
        lines.extend(notes);
        cx.reply_to_user(lines.join("\n"))
    }
}

#[async_trait]
impl Extension for ChangeCommands {
    fn name(&self) -> &str {
        "changes"
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![
            Command::new("diff", "Show what this session, or its turn N, changed in files").immediate().user_only(),
            Command::new(
                "undo",
                "Revert the file changes of the latest turn, or of turn N; --force overwrites conflicts",
            )
            .user_only(),
            Command::new("redo", "Reverse the latest undo").user_only(),
        ]
    }

    async fn run_command(&self, cx: &Context, name: &str, arguments: &str) -> Result<Flow, BoxError> {
        let mut turn = None;
        let mut force = false;
        for argument in arguments.split_whitespace() {
            match (argument, argument.parse()) {
                ("--force", _) if name != "diff" => force = true,
                ("--turn", _) if name != "redo" => {}
                (_, Ok(number)) if name != "redo" && turn.is_none() => turn = Some(number),
                _ => {
                    let usage = "`/diff [N]`, `/undo [N] [--force]` or `/redo [--force]`";
                    return Err(format!("invalid argument `{argument}`: expected {usage}").into());
                }
            }
        }
        let target = Target::Session(self.session_entry.clone());
        let (verb, Reversal { outcome, diff }) = match name {
            "undo" => ("Undone", self.reverter.undo(&target, turn, force).await?),
            "redo" => ("Redone", self.reverter.redo(&target, force).await?),
            _ => return self.show_diff(cx, &target, turn).await.map(|()| Flow::Done),
        };
        for warning in outcome.warnings {
            cx.warn(warning)?;
        }
        let text = format!("{verb}: {}\n{}", format_summary(outcome.record.summary), format_listing(&diff));
        cx.reply_to_user(text.trim_end())?;
        Ok(Flow::Done)
    }
}
