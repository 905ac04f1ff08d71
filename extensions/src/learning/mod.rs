//! Notes, memories and learned rules. Every learned change goes through the same pipeline: a snapshot, a read-only
//! planner, validation in code, and one event in the log.

mod consolidate;
mod digest;
mod edits;
mod eval;
mod menu;
pub(crate) mod planner;
mod refine;
mod rules;
pub(crate) mod snapshot;
mod state;
mod tool;

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentd_harness::confine::Permissions;
use agentd_harness::{BoxError, Builder, Context};
use agentd_harness_state::{Change, Event, Scope};
use schemars::JsonSchema;
use serde::Deserialize;

pub use digest::{Delivery, read_deliveries};
pub use state::{Learning, list_scopes};

pub struct Settings {
    pub auto_refine: AutoRefine,
    pub auto_memory: bool,
    pub memory_budget_bytes: usize,
    pub agents_md: AgentsMd,
    /// If `None`, the planner uses the session's model.
    pub planner_model: Option<String>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct AutoRefine {
    pub enabled: bool,
    pub turn_interval: NonZeroU64,
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct AgentsMd {
    pub budget_bytes: usize,
    pub disabled: bool,
}

impl Default for AutoRefine {
    fn default() -> Self {
        Self { enabled: true, turn_interval: const { NonZeroU64::new(25).unwrap() } }
    }
}

impl Default for AgentsMd {
    fn default() -> Self {
        Self { budget_bytes: 16_384, disabled: false }
    }
}

/// The services that learning requires from the program that owns the sessions.
pub trait Host: Send + Sync + 'static {
    /// Returns the current settings. The result is not cached.
    fn load_settings(&self) -> Result<Settings, BoxError>;

    /// Returns the session name and transcript path of each session in the project at `root`.
    fn list_transcripts(&self, root: &Path) -> Vec<(String, PathBuf)>;
}

/// Adds the digest, the `memory` tool, `/refine`, `/consolidate`, `/harness` and `/memory` to a session.
pub fn register_extensions(builder: Builder, learning: Arc<Learning>, session: &str, host: impl Host) -> Builder {
    let learner = Learner { learning, session: session.into(), host: Arc::new(host) };
    builder
        .extension(digest::Digest::new(learner.clone()))
        .extension(refine::Refiner::new(learner.clone()))
        .extension(menu::Commands(learner))
}

/// One session's handle to the shared learning state.
#[derive(Clone)]
struct Learner {
    learning: Arc<Learning>,
    session: Arc<str>,
    host: Arc<dyn Host>,
}

/// The part of a plan that passed validation.
#[derive(Default)]
struct ValidatedPlan {
    changes: Vec<Change>,
    evidence: Vec<String>,
    /// Messages for the user, such as which edits were rejected and why.
    warnings: Vec<String>,
}

impl Learner {
    fn get_scopes(&self, cx: &Context) -> Vec<Scope> {
        list_scopes(cx.workspace().project_root(), Some(&self.session))
    }

    /// Runs `task`, which reads or syncs files, on the blocking thread pool.
    async fn run_blocking<T: Send + 'static>(
        &self,
        task: impl FnOnce(&Self) -> Result<T, BoxError> + Send + 'static,
    ) -> Result<T, BoxError> {
        let learner = self.clone();
        tokio::task::spawn_blocking(move || task(&learner)).await?
    }

    async fn commit_event(&self, cx: &Context, event: Event) -> Result<Event, BoxError> {
        let event =
            Event { session: Some(self.session.to_string()), unattended: cx.origin().job_id().is_some(), ..event };
        let root = get_project_root(cx);
        self.run_blocking(move |learner| Ok(learner.learning.commit_event(&root, event)?)).await
    }

    /// Commits the changes of `validated` as `event`, unless `dry_run` is true. Returns the report for the user.
    async fn apply_plan(
        &self,
        cx: &Context,
        validated: ValidatedPlan,
        event: Event,
        dry_run: bool,
    ) -> Result<String, BoxError> {
        let ValidatedPlan { changes, mut evidence, warnings } = validated;
        let mut seen = std::collections::BTreeSet::new();
        evidence.retain(|quote| seen.insert(quote.clone()));
        let mut event = Event { changes, evidence, ..event };
        let heading = if event.changes.is_empty() {
            "Nothing was changed.".into()
        } else if dry_run {
            "A dry run, so nothing was changed. It would make these changes:".into()
        } else {
            event = self.commit_event(cx, event).await?;
            format!("Changed, as event {0} (`agent refine rollback {0}` undoes it):", event.id)
        };
        let diffs = event.changes.iter().map(|change| self.learning.format_diff(change).trim_end().to_owned());
        Ok([heading].into_iter().chain(diffs).chain(warnings).collect::<Vec<_>>().join("\n"))
    }
}

fn get_project_root(cx: &Context) -> PathBuf {
    cx.workspace().project_root().into()
}

/// Fails unless the turn may write to the project, which is required to change the project's memories.
fn require_write_access(cx: &Context) -> Result<(), BoxError> {
    let permission_scope = cx.get_sandbox()?.and_then(|sandbox| sandbox.sender.scope().cloned());
    match permission_scope {
        Some(scope) if scope.permissions == Permissions::ReadOnly => {
            Err("this session's work is read-only; `/permissions` changes that".into())
        }
        Some(scope) if scope.permissions != Permissions::Full && !get_project_root(cx).starts_with(&scope.project) => {
            Err("this work came from another project".into())
        }
        _ => Ok(()),
    }
}

/// Splits the leading `known` options from `text`. Any other leading `--word` is an error.
fn parse_options<'a>(mut text: &'a str, known: &[&'static str]) -> Result<(Vec<&'static str>, &'a str), BoxError> {
    let mut flags = Vec::new();
    loop {
        let (word, rest) = split_first_word(text);
        match known.iter().find(|option| option.eq_ignore_ascii_case(word)) {
            Some(option) => flags.push(*option),
            None if word.starts_with("--") => {
                return Err(format!("unknown option `{word:.40}`; the options are {}", known.join(", ")).into());
            }
            None => break,
        }
        text = rest;
    }
    Ok((flags, text))
}

fn split_first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

/// Returns the start of `text` as one line of at most 70 characters.
fn format_preview(text: &str) -> String {
    let line = text.split_whitespace().take(40).collect::<Vec<_>>().join(" ");
    if line.chars().count() > 70 { format!("{line:.69}…") } else { line }
}
