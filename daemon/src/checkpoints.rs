//! The daemon's checkpoint store. Its operations block, so each runs off the async runtime.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use agentd_checkpoint::{
    Author, Diff, ExternalGit, FileUpdate, Limits, Outcome, PatchDetail, Project, Record, RecordKind, Store, Summary,
};
use agentd_harness_state::files::find_external_git_directories;
use agentd_proto::{Home, v1};
use parking_lot::Mutex;

use crate::config::SettingsSource;
use crate::ids::SessionId;
use crate::sessions::SessionEntry;
use crate::worktrees::Worktrees;
use crate::{ErrorKind, Result};

/// After this time without a checkpoint, a project's manifest and watches are freed.
const PROJECT_IDLE_TIME: Duration = Duration::from_mins(5);

pub struct Checkpoints {
    store: Arc<Store>,
    settings: SettingsSource,
    worktrees: Arc<Worktrees>,
    /// The run of each loaded session's latest turn, so that its child agents' changes count toward that run.
    pub run_ids: Mutex<HashMap<SessionId, String>>,
}

/// Whose changes a command refers to.
#[derive(Clone)]
pub enum Target {
    Session(Arc<SessionEntry>),
    /// A run's id. The run's changes outlive its record and its session.
    Run(String),
}

impl Target {
    fn has_authored(&self, record: &Record) -> bool {
        match self {
            Self::Session(session_entry) => record.author.session_id == *session_entry.id,
            Self::Run(run_id) => record.author.run_id.as_ref() == Some(run_id),
        }
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Session(session_entry) => write!(formatter, "session `{}`", session_entry.name()),
            Self::Run(run_id) => write!(formatter, "run `{run_id}`"),
        }
    }
}

/// Returns the directories that a checkpoint of the checkout at `root` covers. It blocks.
pub fn resolve_project(root: &Path) -> Project {
    let external_git = find_external_git_directories(root)
        .map(|(common_directory, private_directory)| ExternalGit { common_directory, private_directory });
    Project { root: root.into(), external_git }
}

/// Formats `summary` as in `3 files, +12 −4`.
pub fn format_summary(summary: Summary) -> String {
    to_wire_summary(summary).to_string()
}

/// The wire type has the text form, so that the daemon and its clients print the same.
pub fn to_wire_summary(summary: Summary) -> v1::ChangeSummary {
    let Summary { file_count, additions, deletions, has_git_changes, uncovered_count } = summary;
    v1::ChangeSummary { files: file_count, additions, deletions, git: has_git_changes, uncovered: uncovered_count }
}

/// Keeps the records of the last one's project, since an operation applies to one directory.
fn retain_last_project(mut records: Vec<Record>) -> Vec<Record> {
    let last_root = records.last().map(|record| record.project.root.clone());
    records.retain(|record| Some(&record.project.root) == last_root.as_ref());
    records
}

impl Checkpoints {
    /// `private_directories` are the daemon's own, without symbolic links.
    pub fn new(
        home: &Home,
        settings: SettingsSource,
        private_directories: Vec<PathBuf>,
        worktrees: Arc<Worktrees>,
    ) -> Self {
        let store = Arc::new(Store::new(home.state.join("checkpoints"), private_directories));
        Self { store, settings, worktrees, run_ids: Mutex::default() }
    }

    /// Runs `operation` with the user's limits. It completes even if the caller is cancelled.
    pub async fn run<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Store, Limits) -> Result<T, agentd_checkpoint::Error> + Send + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        let settings = self.settings.clone();
        let run_operation = move || Ok(operation(&store, settings.load_user_settings()?.checkpoints.to_limits())?);
        tokio::task::spawn_blocking(run_operation).await?
    }

    /// Completes an undo that a crash interrupted. It blocks.
    pub fn recover(&self) -> Result<()> {
        // Invalid settings must not leave an undo half done.
        let read_limits = || self.settings.load_user_settings().unwrap_or_default().checkpoints.to_limits();
        Ok(self.store.recover(read_limits)?)
    }

    /// It blocks.
    pub fn unload_idle_projects(&self) {
        self.store.unload_idle_projects(PROJECT_IDLE_TIME);
    }

    /// Allows the records that `predicate` selects to be evicted.
    pub async fn mark_seen(&self, predicate: impl Fn(&Record) -> bool + Send + 'static) -> Result<()> {
        self.run(move |store, _| store.mark_seen(predicate)).await
    }

    /// Returns the target's records, oldest first, each with whether it is reverted now.
    pub async fn list_records(&self, target: &Target) -> Result<Vec<(Record, bool)>> {
        let target = target.clone();
        self.run(move |store, _| store.list_records(|record| target.has_authored(record))).await
    }

    /// Returns what each run that changed something changed, whether or not it was undone. `run_id` selects one run.
    pub async fn summarize_runs(&self, run_id: Option<String>) -> Result<HashMap<String, Summary>> {
        let is_selected = move |id: &String| run_id.as_ref().is_none_or(|run_id| run_id == id);
        self.run(move |store, _| {
            let mut summaries = HashMap::new();
            let mut records_by_run = HashMap::<String, Vec<Record>>::new();
            for (record, _) in store.list_records(|record| {
                record.kind == RecordKind::Turn && record.author.run_id.as_ref().is_some_and(&is_selected)
            })? {
                records_by_run.entry(record.author.run_id.clone().unwrap_or_default()).or_default().push(record);
            }
            for (run_id, records) in records_by_run {
                let summary = match &retain_last_project(records)[..] {
                    [record] => record.summary,
                    records => store.build_diff(records, PatchDetail::None)?.summarize(),
                };
                summaries.insert(run_id, summary);
            }
            Ok(summaries)
        })
        .await
    }

    /// Describes one numbered turn, or else all the target's turns that are not undone, and marks them as seen.
    pub async fn build_diff(
        &self,
        target: &Target,
        turn: Option<u64>,
        detail: PatchDetail,
    ) -> Result<(Diff, Vec<String>)> {
        let mut records = self.list_records(target).await?;
        match turn {
            Some(number) => records = vec![find_turn(target, records, number)?],
            None => records.retain(|(record, _)| record.kind == RecordKind::Turn),
        }
        let describe_undone = |record: &Record| match target {
            Target::Session(_) => format!("Turn {} is undone.", record.number),
            Target::Run(_) => "The run is undone.".to_owned(),
        };
        let undone = records.iter().filter(|(_, is_reverted)| *is_reverted);
        let mut notes: Vec<_> = undone.map(|(record, _)| describe_undone(record)).collect();
        notes.dedup();
        records.retain(|(_, is_reverted)| turn.is_some() || !is_reverted);
        let record_count = records.len();
        let records = retain_last_project(records.into_iter().map(|(record, _)| record).collect());
        if records.len() < record_count {
            notes.push("Changes in other directories are omitted; select their turns by number.".into());
        }
        let diff = self.run(move |store, _| {
            let diff = store.build_diff(&records, detail)?;
            let ids: HashSet<_> = records.iter().map(|record| record.id).collect();
            store.mark_seen(|record| ids.contains(&record.id))?;
            Ok(diff)
        });
        Ok((diff.await?, notes))
    }

    /// Reverts one numbered turn, or else a session's latest turn that changed files, or a whole run.
    pub async fn undo(&self, target: &Target, turn: Option<u64>, force: bool) -> Result<Outcome> {
        let mut records = self.list_records(target).await?;
        if let Some(number) = turn {
            records = vec![find_turn(target, records, number)?];
        }
        let has_changes = records.iter().any(|(record, _)| record.number > 0);
        let mut records = select_revertible(records);
        if let Target::Session(_) = target {
            records.drain(..records.len().saturating_sub(1));
        }
        if records.is_empty() {
            let cause = if has_changes {
                "its changes are already undone; `redo` brings them back"
            } else {
                "it has no recorded changes to files"
            };
            return Err(ErrorKind::NotFound.with_message(format_args!("nothing to undo in {target}: {cause}")));
        }
        self.revert(records, force).await
    }

    /// Reverts the session's turns from the prompt at `seq` onward. Returns `None` if they changed no file.
    pub async fn undo_from(&self, session_entry: &Arc<SessionEntry>, seq: u64, force: bool) -> Result<Option<Outcome>> {
        let mut records = self.list_records(&Target::Session(session_entry.clone())).await?;
        records.retain(|(record, _)| record.kind == RecordKind::Turn && record.author.turn_seq >= seq);
        let records = select_revertible(records);
        if records.is_empty() { Ok(None) } else { self.revert(records, force).await.map(Some) }
    }

    /// Reverts the target's latest undo.
    pub async fn redo(&self, target: &Target, force: bool) -> Result<Outcome> {
        let records = self.list_records(target).await?;
        let undo = records
            .into_iter()
            .rfind(|(record, is_reverted)| matches!(record.kind, RecordKind::Undo(_)) && !is_reverted);
        let (undo, _) = undo.ok_or_else(|| {
            ErrorKind::NotFound.with_message(format_args!("nothing to redo in {target}: no change is undone"))
        })?;
        self.revert(vec![undo], force).await
    }

    /// Merges `updates` into the checkout at `root`, all or nothing, as a change that `undo` can revert.
    pub async fn apply(
        &self,
        root: PathBuf,
        author: Author,
        label: String,
        updates: Vec<FileUpdate>,
        force: bool,
    ) -> Result<Outcome> {
        self.run(move |store, limits| store.apply(&resolve_project(&root), updates, label, &author, force, limits))
            .await
    }

    /// Returns the label of the session's last apply that is not undone.
    pub async fn find_applied_label(&self, session_id: &SessionId) -> Result<Option<String>> {
        let session_id = session_id.to_string();
        let records = self.run(move |store, _| store.list_records(|record| record.author.session_id == session_id));
        let records = records.await?.into_iter().rev();
        Ok(records.filter(|(_, is_reverted)| !is_reverted).find_map(|(record, _)| match record.kind {
            RecordKind::Apply(label) => Some(label),
            _ => None,
        }))
    }

    /// `records` is not empty. The reversal is attributed to the author of the last one.
    async fn revert(&self, records: Vec<Record>, force: bool) -> Result<Outcome> {
        // Clean-up may have removed the checkout that the records changed.
        let _worktree_lease = self.worktrees.acquire_lease(&records[records.len() - 1].project.root).await?;
        self.run(move |store, limits| {
            let last = &records[records.len() - 1];
            store.revert(&last.project, &records, &last.author, force, limits)
        })
        .await
    }
}

fn select_revertible(records: Vec<(Record, bool)>) -> Vec<Record> {
    let revertible = records.into_iter().filter(|(record, is_reverted)| record.number > 0 && !is_reverted);
    retain_last_project(revertible.map(|(record, _)| record).collect())
}

fn find_turn(target: &Target, mut records: Vec<(Record, bool)>, number: u64) -> Result<(Record, bool)> {
    records.retain(|(record, _)| record.number > 0);
    let range = match (records.first(), records.last()) {
        (Some((first, _)), Some((last, _))) => {
            format!("its turns that changed files are {} to {}", first.number, last.number)
        }
        _ => "none of its turns changed files".into(),
    };
    let record = records.into_iter().find(|(record, _)| record.number == number);
    record.ok_or_else(|| ErrorKind::NotFound.with_message(format_args!("{target} has no turn {number}; {range}")))
}
