//! Validates a planner's edits to notes and memories.

use std::path::Path;
use std::sync::Arc;

use agentd_harness::{BoxError, Context};
use agentd_harness_state::{Change, Draft, Entry, Kind, Scope, Source, files, secrets};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::planner::{Planner, format_block};
use super::snapshot::{Snapshot, VerifiedEvidence, is_quotable};
use super::{Learner, ValidatedPlan, format_preview, get_project_root, state};

const MAX_CONTENT_BYTES: usize = 2000;
/// The prefix of evidence that quotes another memory.
const MEMORY_CITATION_PREFIX: &str = "memory ";
/// All notes are delivered to the model, so this limit forces planners to merge them.
const MAX_NOTES: usize = 40;
const PROVISIONAL_TTL: SignedDuration = SignedDuration::from_hours(30 * 24);
pub const NO_EVIDENCE: &str = "none of its quotes is in the conversation word for word";
pub const NO_USER_EVIDENCE: &str = "an instruction needs the user's own words, and no quote is the user's";

#[derive(Deserialize)]
pub struct Edit {
    pub op: EditKind,
    pub kind: Option<Kind>,
    pub id: Option<String>,
    version: Option<u32>,
    #[serde(default)]
    content: String,
    #[serde(default)]
    evidence: Vec<Citation>,
    /// True if the planner classified the entry as safe to share.
    #[serde(default)]
    share: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EditKind {
    Add,
    Update,
    Remove,
    /// Confirms that the entry is still valid.
    Keep,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Citation {
    Quote(String),
    /// Cites a repository file. If `quote` is `None`, it claims that `file` does not exist.
    File {
        file: String,
        quote: Option<String>,
    },
}

/// The entries of one scope that are sent to a planner in full. The planner may change only these.
pub struct EditableEntries {
    pub scope: Scope,
    pub source: Source,
    pub entries: Vec<Arc<Entry>>,
    /// The number of entries, including those that did not fit in the planner's context window.
    pub total_count: usize,
    note_count: usize,
}

/// The entry after the edit, the file change, and the verified quotes.
type ValidEdit = (Option<Entry>, Option<Change>, Vec<String>);

impl EditableEntries {
    pub(super) async fn new(
        learner: &Learner,
        planner: &Planner,
        scope: Scope,
        source: Source,
        query: String,
    ) -> Result<Self, BoxError> {
        let mut remaining_bytes = planner.get_max_entry_bytes();
        let load_entries = move |learner: &Learner| {
            let scopes = [scope.clone()];
            let reader = learner.learning.store.read(&scopes)?;
            let kinds = [Kind::Note, Kind::Memory]
                .into_iter()
                .filter(|kind| source != Source::Consolidate || *kind == Kind::Memory);
            let ranked: Vec<_> = kinds
                .flat_map(|kind| reader.rank_entries(kind, &query, usize::MAX).0)
                .map(|(_, entry)| entry)
                .collect();
            let total_count = ranked.len();
            let mut entries = Vec::new();
            for entry in ranked {
                if let Some(remaining) = remaining_bytes.checked_sub(entry.content.len() + 80) {
                    remaining_bytes = remaining;
                    entries.push(entry);
                }
            }
            Ok(Self { scope, source, entries, total_count, note_count: reader.iter_entries(Kind::Note).count() })
        };
        learner.run_blocking(load_entries).await
    }

    pub fn render(&self) -> String {
        let format_entry = |entry: &Arc<Entry>| {
            let flag = if !self.is_editable(entry) {
                " locked"
            } else if entry.expires_at.is_some() {
                " provisional"
            } else {
                ""
            };
            format!(
                "<{0} id=\"{1}\" version=\"{2}\"{flag}>\n{3}\n</{0}>\n",
                entry.kind.as_str(),
                entry.id,
                entry.version,
                entry.content
            )
        };
        format_block("entries", &self.entries.iter().map(format_entry).collect::<String>())
    }

    pub(super) fn validate_edits(
        &self,
        learner: &Learner,
        cx: &Context,
        snapshot: &Snapshot,
        edits: &[Edit],
        max_edits: usize,
    ) -> ValidatedPlan {
        let mut validated = ValidatedPlan::default();
        let mut note_count = self.note_count;
        if self.entries.len() < self.total_count {
            let hidden_count = self.total_count - self.entries.len();
            validated.warnings.push(format!(
                "{hidden_count} of {} entries did not fit the planner's window, and were left as they are.",
                self.total_count
            ));
        }
        let validate_at_index = |(index, edit): (usize, &Edit)| {
            let earlier = &edits[..index];
            if edit.op != EditKind::Keep
                && earlier.iter().filter(|other| other.op != EditKind::Keep).count() >= max_edits
            {
                return Err(format!("a plan holds at most {max_edits} edits").into());
            }
            let is_duplicate = |other: &Edit| {
                if edit.op == EditKind::Add { other.content == edit.content } else { other.id == edit.id }
            };
            if earlier.iter().any(is_duplicate) {
                return Err("an earlier edit covers it".into());
            }
            self.validate_edit(learner, cx, edit, self.verify_citations(cx, snapshot, edit, edits), &mut note_count)
        };
        let results: Vec<_> = edits.iter().enumerate().map(validate_at_index).collect();
        let has_lost_text =
            edits.iter().zip(&results).any(|(edit, result)| edit.op != EditKind::Remove && result.is_err());
        for (edit, result) in edits.iter().zip(results) {
            match result {
                // The removed entry's facts may have been merged into an edit that was rejected.
                Ok((.., quotes))
                    if edit.op == EditKind::Remove
                        && has_lost_text
                        && quotes.iter().all(|quote| quote.starts_with(MEMORY_CITATION_PREFIX)) =>
                {
                    validated
                        .warnings
                        .push(format!("Dropped {}: the rest of its merge may not have passed.", edit.format_label()))
                }
                Ok((entry, change, quotes)) => {
                    if let Some(change) = change {
                        validated.evidence.extend(quotes);
                        validated.changes.push(change);
                    }
                    if edit.share
                        && self.source == Source::Consolidate
                        && let Some(entry) = entry
                    {
                        match state::plan_share(&get_project_root(cx), &entry) {
                            Ok(copy) if copy.before.is_none() => validated.changes.push(copy),
                            // `Learning::commit_event` updates an existing copy, unless someone has edited it.
                            Ok(_) => {}
                            Err(error) => {
                                validated.warnings.push(format!("Kept {} private: {error}.", edit.format_label()))
                            }
                        }
                    }
                }
                Err(error) => validated.warnings.push(format!("Dropped {}: {error}.", edit.format_label())),
            }
        }
        validated.warnings.truncate(30);
        validated
    }

    fn is_editable(&self, entry: &Entry) -> bool {
        self.source != Source::Auto || entry.source == Source::Auto
    }

    fn validate_edit(
        &self,
        learner: &Learner,
        cx: &Context,
        edit: &Edit,
        verified: VerifiedEvidence,
        note_count: &mut usize,
    ) -> Result<ValidEdit, BoxError> {
        let store = &learner.learning.store;
        let target = if edit.op == EditKind::Add { None } else { Some(self.find_target(edit)?) };
        let kind = target.map(|entry| entry.kind).or(edit.kind).unwrap_or(Kind::Memory);
        let is_provisional = self.source == Source::Auto && kind == Kind::Memory;
        let expires_at = if is_provisional { Some(Timestamp::now() + PROVISIONAL_TTL) } else { None };
        let mut draft =
            Draft { content: edit.content.clone(), source: self.source, evidence: verified.quotes.clone(), expires_at };
        let is_stale =
            |entry: &Entry| entry.expires_at.is_some_and(|time| time < Timestamp::now() + PROVISIONAL_TTL / 2);
        let change = match (edit.op, target) {
            (EditKind::Keep, Some(entry)) if !is_stale(entry) => return Ok((Some(entry.clone()), None, Vec::new())),
            (EditKind::Keep, Some(entry)) => {
                draft.content = entry.content.clone();
                draft.evidence = entry.evidence.clone();
                store.plan_update(entry, &draft)?
            }
            _ if verified.quotes.is_empty() => return Err(NO_EVIDENCE.into()),
            _ if kind == Kind::Note && self.source == Source::Consolidate => {
                return Err("this phase changes only memories".into());
            }
            _ if kind == Kind::Note && !verified.has_user_quote => return Err(NO_USER_EVIDENCE.into()),
            (EditKind::Remove, Some(entry)) => store.plan_removal(entry)?,
            _ if self.entries.iter().any(|entry| entry.kind == kind && entry.content == edit.content.trim()) => {
                return Err("an entry says that already".into());
            }
            (_, Some(entry)) => check_text(cx, &edit.content).map(|()| store.plan_update(entry, &draft))??,
            (_, None) if kind == Kind::Note && *note_count >= MAX_NOTES => {
                return Err(format!("the scope has {MAX_NOTES} notes; merge or remove some").into());
            }
            (_, None) => check_text(cx, &edit.content).map(|()| store.plan_addition(&self.scope, kind, &draft))??,
        };
        *note_count += usize::from(edit.op == EditKind::Add && kind == Kind::Note);
        Ok((store.parse_changed_entry(&change, &change.after), Some(change), verified.quotes))
    }

    fn find_target(&self, edit: &Edit) -> Result<&Entry, String> {
        let entry = self
            .entries
            .iter()
            .find(|entry| edit.id.as_ref() == Some(&entry.id))
            .ok_or("the planner was not shown such an entry")?;
        if !self.is_editable(entry) {
            return Err("an automatic pass changes only what automatic passes wrote".into());
        }
        if edit.op != EditKind::Keep && edit.version != Some(entry.version) {
            return Err(format!("it does not name the version that was read, {}", entry.version));
        }
        Ok(entry)
    }

    /// Verifies the evidence of `edit`. A consolidation may also cite repository files and other memories.
    fn verify_citations(&self, cx: &Context, snapshot: &Snapshot, edit: &Edit, plan: &[Edit]) -> VerifiedEvidence {
        let quotes = edit.evidence.iter().filter_map(|citation| match citation {
            Citation::Quote(quote) => Some(quote.as_str()),
            Citation::File { .. } => None,
        });
        let mut verified = snapshot.verify_quotes(quotes);
        if self.source == Source::Consolidate {
            let is_removed = |entry: &Entry| {
                plan.iter().any(|other| other.op == EditKind::Remove && other.id.as_ref() == Some(&entry.id))
            };
            let is_citable = |entry: &&Arc<Entry>| {
                edit.id.as_ref() != Some(&entry.id) && !(edit.op == EditKind::Remove && is_removed(entry))
            };
            let citations = edit.evidence.iter().take(6).filter_map(|citation| match citation {
                Citation::Quote(quote) => {
                    let cited_entry = self
                        .entries
                        .iter()
                        .filter(is_citable)
                        .find(|entry| is_quotable(quote) && entry.content.contains(quote))?;
                    Some(format!("{MEMORY_CITATION_PREFIX}{}: {quote}", cited_entry.id))
                }
                // A missing file is evidence only for a memory that names that file.
                Citation::File { file, quote: None }
                    if !self.find_target(edit).is_ok_and(|entry| entry.content.contains(file.as_str())) =>
                {
                    None
                }
                Citation::File { file, quote } => verify_file_citation(&get_project_root(cx), file, quote.as_deref()),
            });
            verified.quotes.extend(citations);
        }
        verified
    }
}

impl Edit {
    fn format_label(&self) -> String {
        match (self.op, &self.id) {
            (EditKind::Add, _) | (_, None) => format!(
                "\"{}\"",
                if secrets::reject_secrets(&self.content).is_ok() {
                    format_preview(&self.content)
                } else {
                    "…".into()
                }
            ),
            (_, Some(id)) => format!("the edit of {id:.40}"),
        }
    }
}

/// Checks the length of `text` that a model wants to store, and that it contains no secret.
pub fn check_text(cx: &Context, text: &str) -> Result<(), String> {
    if !(1..=MAX_CONTENT_BYTES).contains(&text.trim().len()) {
        return Err(format!("its text must have 1 to {MAX_CONTENT_BYTES} bytes"));
    }
    if cx.get_secrets().redact(text) != text {
        return Err("it holds a provider's key, which is a secret".into());
    }
    secrets::reject_secrets(text).map_err(|error| error.to_string())
}

/// Returns the evidence text if the citation is true. A file that is unreadable or outside `root` is not evidence.
fn verify_file_citation(root: &Path, file: &str, quote: Option<&str>) -> Option<String> {
    let path = agentd_harness::tools::resolve_symlinks(&root.join(file)).ok().filter(|path| path.starts_with(root))?;
    match (files::read_text(&path).ok()?, quote) {
        (None, None) => Some(format!("{file:.200} does not exist")),
        (Some(text), Some(quote)) if is_quotable(quote) && text.contains(quote) => Some(format!("{file}: {quote}")),
        _ => None,
    }
}
