//! Stores notes, memories and their ledger. Every change is checked, recorded in the ledger and written, under one
//! lock.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use serde_json::Value;

use crate::entries::{DirectoryWatcher, EntryDirectory, extract_terms};
use crate::ledger::{self, Ledger, Line};
use crate::{CaseStore, Change, Draft, Entry, Error, Event, Kind, Scope, Source, files, generate_id, wrap_io_error};

const MAX_CACHED_DIRECTORIES: usize = 512;
/// A directory with more entries than this is never evicted from the cache, because it is slow to reload.
const MAX_EVICTABLE_ENTRIES: usize = 100;
const MAX_QUERY_BYTES: usize = 4000;
const LEDGER_RETENTION_BYTES: u64 = 8 << 20;
const MAX_AUTOMATIC_CASE_BYTES: u64 = 64 << 20;

pub struct Store {
    pub cases: CaseStore,
    root: PathBuf,
    ledger: Ledger,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// True if the ledger's last event is known to be applied or abandoned.
    is_recovered: bool,
    watcher: DirectoryWatcher,
    directories: HashMap<(Scope, Kind), EntryDirectory>,
    /// The sum of the generations of the evicted directories.
    evicted_generations: u64,
    /// The ledger's length when it was last pruned.
    pruned_len: u64,
}

/// A consistent view of the entries in some scopes. It holds the store's lock, so drop it promptly.
pub struct Reader<'a> {
    state: MutexGuard<'a, State>,
    scopes: &'a [Scope],
}

/// An entry with its relevance to a query. The relevance is 0 if they share no term.
pub type RankedEntry = (f32, Arc<Entry>);

impl Store {
    /// Creates a store under `root`. No file is read until the first use.
    pub fn new(root: PathBuf) -> Self {
        let cases = CaseStore { directory: root.join("cases"), max_automatic_bytes: MAX_AUTOMATIC_CASE_BYTES };
        Self { cases, ledger: Ledger { path: root.join("ledger.jsonl") }, root, state: Mutex::default() }
    }

    /// Completes the event that a crash interrupted, if any. Every other operation does this first.
    pub fn recover(&self) -> Result<(), Error> {
        self.lock().map(drop)
    }

    pub fn read<'a>(&'a self, scopes: &'a [Scope]) -> Result<Reader<'a>, Error> {
        let mut state = self.lock()?;
        if state.directories.len() > MAX_CACHED_DIRECTORIES {
            state.evict_directories(|scope, directory| {
                !scopes.contains(scope) && directory.iter_entries().nth(MAX_EVICTABLE_ENTRIES).is_none()
            });
        }
        let State { watcher, directories, .. } = &mut *state;
        for (scope, kind) in scopes.iter().flat_map(|scope| [(scope, Kind::Note), (scope, Kind::Memory)]) {
            if kind == Kind::Memory || !matches!(scope, Scope::Shared(_)) {
                let create_directory =
                    || EntryDirectory::new(self.get_directory_path(scope, kind), kind, scope.clone());
                directories.entry((scope.clone(), kind)).or_insert_with(create_directory).refresh(watcher);
            }
        }
        Ok(Reader { state, scopes })
    }

    /// Evicts the directories of session `id` from the cache, and removes those that are empty.
    pub fn remove_empty_session_directories(&self, id: &str) {
        let scope = Scope::Session(id.into());
        let mut state = self.state.lock();
        state.evict_directories(|other, _| *other == scope);
        let [notes, memories] = [Kind::Note, Kind::Memory].map(|kind| self.get_directory_path(&scope, kind));
        for directory in [&notes, &memories, &notes.with_file_name("")] {
            // The call is expected to fail for a directory that is missing or not empty.
            let _ = fs::remove_dir(directory);
        }
    }

    /// Returns the scope of each session that has a directory of entries.
    pub fn list_session_scopes(&self) -> Vec<Scope> {
        let directories = fs::read_dir(self.root.join("sessions")).into_iter().flatten().flatten();
        directories.map(|directory| Scope::Session(directory.file_name().to_string_lossy().into())).collect()
    }

    pub fn plan_addition(&self, scope: &Scope, kind: Kind, draft: &Draft) -> Result<Change, Error> {
        let path = self.get_directory_path(scope, kind).join(format!("{}.md", generate_id()));
        Ok(Change { path, before: None, after: Some(draft.render(1)?) })
    }

    pub fn plan_update(&self, entry: &Entry, draft: &Draft) -> Result<Change, Error> {
        Ok(Change { after: Some(draft.render(entry.version.saturating_add(1))?), ..self.plan_removal(entry)? })
    }

    pub fn plan_removal(&self, entry: &Entry) -> Result<Change, Error> {
        if matches!(entry.scope, Scope::Shared(_)) {
            return Err(Error::Invalid(format!(
                "{} belongs to the repository; change the file itself",
                entry.path.display()
            )));
        }
        Ok(Change { path: entry.path.clone(), before: Some(entry.text.clone()), after: None })
    }

    /// Applies the changes of `event` in order, if every file still matches its `before`. Assigns the event's id and
    /// time.
    pub fn apply_event(&self, mut event: Event) -> Result<Event, Error> {
        let mut state = self.lock()?;
        for change in &mut event.changes {
            let path = self.root.join(&change.path);
            if files::read_text(&path).map_err(wrap_io_error(&path))? != change.before {
                return Err(Error::Conflict(path));
            }
            change.path = path.strip_prefix(&self.root).unwrap_or(&path).into();
        }
        event.id = generate_id();
        event.time = Timestamp::now();
        files::create_private_dir(&self.root).map_err(wrap_io_error(&self.root))?;
        self.ledger.append(&Line::Event(event.clone()))?;
        state.is_recovered = false;
        let finished = self.complete_event(&event)?;
        state.is_recovered = true;
        if event.unattended
            && self.ledger.len() >= state.pruned_len.max(LEDGER_RETENTION_BYTES) + LEDGER_RETENTION_BYTES
        {
            // The event is already applied, so a failure to prune must not fail this call.
            if let Err(error) = self.ledger.prune(LEDGER_RETENTION_BYTES) {
                tracing::warn!(%error, "cannot prune the ledger");
            }
            state.pruned_len = self.ledger.len();
        }
        finished.map(|()| event)
    }

    /// Returns the event that reverts the event whose id starts with `prefix`. Applying it fails if one of the files
    /// has changed since.
    pub fn plan_rollback(&self, prefix: &str) -> Result<Event, Error> {
        let Event { id, changes, .. } = self.find_event(prefix)?;
        let changes = changes
            .into_iter()
            .rev()
            .map(|change| Change { path: change.path, before: change.after, after: change.before })
            .collect();
        Ok(Event {
            trigger: format!("rollback of {id}"),
            source: Source::User,
            changes,
            rollback_of: Some(id),
            ..Event::default()
        })
    }

    /// Returns the applied events, oldest first.
    pub fn list_events(&self) -> Result<Vec<Event>, Error> {
        let lines = self.lock().and_then(|_guard| self.ledger.read_lines())?;
        let mut events = ledger::collect_events(lines)?;
        for event in &mut events {
            event.case.take_if(|name| !self.cases.has_case(name));
        }
        Ok(events)
    }

    pub fn find_event(&self, prefix: &str) -> Result<Event, Error> {
        let mut matches =
            self.list_events()?.into_iter().filter(|event| !prefix.is_empty() && event.id.starts_with(prefix));
        match (matches.next(), matches.next()) {
            (Some(event), None) => Ok(event),
            _ => Err(Error::NotFound(format!(
                "`{prefix}` is not the id of one event; `agent refine log` lists them, but for old unattended ones, which are pruned"
            ))),
        }
    }

    pub fn record_evaluation(&self, id: &str, result: Value) -> Result<(), Error> {
        let _guard = self.lock()?;
        self.ledger.append(&Line::Evaluated { id: id.into(), result })
    }

    /// Parses `text`, which is the `before` or `after` of `change`. Returns `None` unless it is a valid private note or
    /// memory.
    pub fn parse_changed_entry(&self, change: &Change, text: &Option<String>) -> Option<Entry> {
        let path = self.root.join(&change.path);
        let names: Vec<_> = path
            .strip_prefix(&self.root)
            .ok()?
            .components()
            .map(Component::as_os_str)
            .map(|name| name.to_string_lossy())
            .collect();
        let (scope, directory) = match &names[..] {
            [_, directory, _] => (Scope::Global, directory),
            [group, key, directory, _] if group == "projects" => (Scope::Project(key.to_string()), directory),
            [_, id, directory, _] => (Scope::Session(id.to_string()), directory),
            _ => return None,
        };
        let kind = if directory == Kind::Note.directory_name() { Kind::Note } else { Kind::Memory };
        Entry::parse(kind, scope, path.clone(), text.clone()?, Timestamp::now()).ok()
    }

    fn get_directory_path(&self, scope: &Scope, kind: Kind) -> PathBuf {
        match scope {
            Scope::Global => self.root.join("global").join(kind.directory_name()),
            Scope::Project(key) => self.root.join("projects").join(key).join(kind.directory_name()),
            Scope::Session(id) => self.root.join("sessions").join(id).join(kind.directory_name()),
            Scope::Shared(root) => root.join(".memory"),
        }
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>, Error> {
        let mut state = self.state.lock();
        if !state.is_recovered {
            // An event that is abandoned here was never acknowledged, so no caller awaits its error.
            if let Some(event) = self.ledger.recover_unfinished_event()?
                && let Err(error) = self.complete_event(&event)?
            {
                tracing::warn!(event_id = %event.id, %error, "abandoned an interrupted ledger event");
            }
            state.is_recovered = true;
        }
        Ok(state)
    }

    /// Writes all files of a recorded event, or restores them and returns the inner error. After an outer error, the
    /// next operation retries.
    fn complete_event(&self, event: &Event) -> Result<Result<(), Error>, Error> {
        let written = event
            .changes
            .iter()
            .try_for_each(|change| self.compare_and_swap_file(&change.path, &change.before, &change.after));
        if written.is_err() {
            for change in event.changes.iter().rev() {
                let is_written = files::read_text(&self.root.join(&change.path)).is_ok_and(|text| text == change.after);
                if is_written {
                    self.compare_and_swap_file(&change.path, &change.after, &change.before)?;
                }
            }
        }
        let id = event.id.clone();
        self.ledger.append(&if written.is_ok() { Line::Applied { id } } else { Line::Abandoned { id } })?;
        Ok(written)
    }

    fn compare_and_swap_file(
        &self,
        stored_path: &Path,
        expected: &Option<String>,
        replacement: &Option<String>,
    ) -> Result<(), Error> {
        let path = self.root.join(stored_path);
        match files::read_text(&path).map_err(wrap_io_error(&path))? {
            text if text == *replacement => return Ok(()),
            text if text != *expected => return Err(Error::Conflict(path)),
            _ => {}
        }
        let directory = path.parent().unwrap_or(&self.root);
        let written = match replacement {
            // A model can create a symbolic link in the project that points outside it.
            _ if stored_path.is_absolute() && path.ancestors().any(Path::is_symlink) => {
                Err(io::Error::other("it is behind a symbolic link"))
            }
            Some(text) if stored_path.is_absolute() => {
                fs::create_dir_all(directory).and_then(|()| files::replace_keeping_mode(&path, text.as_bytes()))
            }
            Some(text) => {
                files::create_private_dir(directory).and_then(|()| files::replace_file(&path, text.as_bytes()))
            }
            None => fs::remove_file(&path).and_then(|()| fs::File::open(directory)?.sync_all()),
        };
        written.map_err(wrap_io_error(&path))
    }
}

impl State {
    fn evict_directories(&mut self, should_evict: impl Fn(&Scope, &EntryDirectory) -> bool) {
        for (_, directory) in self.directories.extract_if(|(scope, _), directory| should_evict(scope, directory)) {
            self.evicted_generations += directory.generation;
            directory.close(&mut self.watcher);
        }
    }
}

impl Reader<'_> {
    /// Returns the entries of `kind` in no particular order, including expired entries.
    pub fn iter_entries(&self, kind: Kind) -> impl Iterator<Item = &Arc<Entry>> {
        self.iter_directories(kind).flat_map(EntryDirectory::iter_entries)
    }

    pub fn get(&self, id: &str) -> Option<&Arc<Entry>> {
        self.iter_directories(Kind::Note)
            .chain(self.iter_directories(Kind::Memory))
            .find_map(|directory| directory.get(id))
    }

    /// Returns the entry of `kind` whose id equals `prefix`, or is the only id that starts with it.
    pub fn find(&self, kind: Kind, prefix: &str) -> Result<Arc<Entry>, Error> {
        let mut matches = self.iter_entries(kind).filter(|entry| !prefix.is_empty() && entry.id.starts_with(prefix));
        // A shared copy has the same id as its private memory.
        let unique_match = matches.next().filter(|first| matches.all(|other| other.id == first.id));
        self.get(prefix).filter(|entry| entry.kind == kind).or(unique_match).cloned().ok_or_else(|| {
            let unreadable =
                self.iter_problems().find(|problem| !prefix.is_empty() && problem.contains(&format!("/{prefix}")));
            Error::NotFound(unreadable.map_or_else(
                || format!("`{prefix}` is not the id of one {0}; `agent {0} list --all` shows them", kind.as_str()),
                Into::into,
            ))
        })
    }

    /// Returns the best `limit` unexpired entries, ordered by relevance and then recency, and the total count.
    pub fn rank_entries(&self, kind: Kind, query: &str, limit: usize) -> (Vec<RankedEntry>, usize) {
        let mut query = extract_terms(&query[..query.floor_char_boundary(MAX_QUERY_BYTES)]);
        let now = Timestamp::now();
        query.sort();
        query.dedup();
        // A shared copy of a private memory is a duplicate.
        let is_copy = |entry: &Entry| {
            matches!(entry.scope, Scope::Shared(_))
                && self.get(&entry.id).is_some_and(|private| private.scope != entry.scope)
        };
        let scored = self
            .iter_directories(kind)
            .flat_map(|directory| directory.score_entries(&query))
            .filter(|(_, entry)| !entry.has_expired(now) && !is_copy(entry));
        let mut candidates: Vec<_> = scored
            .map(|(relevance, entry)| {
                let age_days = now.duration_since(entry.updated_at).as_secs_f32().max(0.0) / 86_400.0;
                (relevance * (1.0 + 0.25 / (1.0 + age_days / 30.0)), entry.updated_at, relevance, entry)
            })
            .collect();
        let total_count = candidates.len();
        let compare_rank = |a: &(f32, Timestamp, f32, &Arc<Entry>), b: &(f32, Timestamp, f32, &Arc<Entry>)| {
            b.0.total_cmp(&a.0).then(b.1.cmp(&a.1))
        };
        if limit < total_count {
            candidates.select_nth_unstable_by(limit, compare_rank);
            candidates.truncate(limit);
        }
        candidates.sort_by(compare_rank);
        (candidates.into_iter().map(|(.., relevance, entry)| (relevance, entry.clone())).collect(), total_count)
    }

    /// Returns an error message for each file that cannot be read.
    pub fn iter_problems(&self) -> impl Iterator<Item = &String> {
        self.iter_directories(Kind::Note)
            .chain(self.iter_directories(Kind::Memory))
            .flat_map(|directory| directory.problems.values())
    }

    /// Returns a number that changes whenever these scopes may have changed. It is valid only within one process.
    pub fn generation(&self) -> u64 {
        let generation_sum: u64 = self
            .iter_directories(Kind::Note)
            .chain(self.iter_directories(Kind::Memory))
            .map(|directory| directory.generation)
            .sum();
        generation_sum.wrapping_add(self.state.evicted_generations << 32)
    }

    fn iter_directories(&self, kind: Kind) -> impl Iterator<Item = &EntryDirectory> {
        self.scopes.iter().filter_map(move |scope| self.state.directories.get(&(scope.clone(), kind)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_atomic_after_a_crash_at_any_ledger_byte_or_between_files() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().join("state");
        let scopes = [Scope::Global];
        let store = Store::new(root.clone());
        let draft = Draft { content: "é".into(), ..Draft::default() };
        let changes: Vec<_> =
            (0..3).map(|_| store.plan_addition(&Scope::Global, Kind::Note, &draft).unwrap()).collect();
        store.apply_event(Event { changes: changes.clone(), ..Event::default() }).unwrap();
        let ledger = fs::read(root.join("ledger.jsonl")).unwrap();
        let event_line_end = ledger[..ledger.len() - 1].iter().rposition(|byte| *byte == b'\n').unwrap() + 1;
        for truncated_length in (0..ledger.len()).step_by(7).chain([event_line_end - 1, event_line_end]) {
            for written_count in 0..=if truncated_length < event_line_end { 0 } else { changes.len() } {
                for change in &changes[written_count..] {
                    // An earlier iteration may have removed the file.
                    let _ = fs::remove_file(&change.path);
                }
                fs::write(root.join("ledger.jsonl"), &ledger[..truncated_length]).unwrap();
                let reopened = Store::new(root.clone());
                let note_count = reopened.read(&scopes).unwrap().iter_entries(Kind::Note).count();
                assert_eq!(
                    (note_count, reopened.list_events().unwrap().len()),
                    if truncated_length < event_line_end { (0, 0) } else { (3, 1) },
                    "{truncated_length}"
                );
            }
        }
    }

    #[test]
    fn old_unattended_events_are_pruned_unless_rolled_back_or_evaluated() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::new(directory.path().into());
        let apply_addition = |source, unattended, evidence_bytes| {
            let draft = Draft { content: "A fact.".into(), ..Draft::default() };
            let changes = vec![store.plan_addition(&Scope::Global, Kind::Memory, &draft).unwrap()];
            let evidence = vec!["x".repeat(evidence_bytes)];
            store.apply_event(Event { source, unattended, evidence, changes, ..Event::default() }).unwrap().id
        };
        let [attended, undone, evaluated, _] =
            [false, true, true, true].map(|unattended| apply_addition(Source::Auto, unattended, 0));
        let rollback = store.apply_event(store.plan_rollback(&undone).unwrap()).unwrap().id;
        store.record_evaluation(&evaluated, "helps".into()).unwrap();
        let later_ids = Vec::from_iter((0..16).map(|_| apply_addition(Source::Consolidate, true, 1 << 20)));

        let reopened = Store::new(directory.path().into());
        let events = reopened.list_events().unwrap();
        let expected = [&[attended, undone, evaluated, rollback.clone()], &later_ids[8..]].concat();
        assert_eq!(Vec::from_iter(events.iter().map(|event| event.id.clone())), expected);
        assert_eq!(events[1].rolled_back_by, Some(rollback));
        assert_eq!(events[2].evaluation, Some("helps".into()));
        assert_eq!(reopened.read(&[Scope::Global]).unwrap().iter_entries(Kind::Memory).count(), 19);
    }

    #[test]
    fn an_event_with_a_file_that_cannot_be_written_changes_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        std::os::unix::fs::symlink(".", root.join("link")).unwrap();
        let store = Store::new(root.join("state"));
        let changes = ["first", "link/second"].map(|name| Change {
            path: root.join(name),
            before: None,
            after: Some("x".into()),
        });
        assert!(store.apply_event(Event { changes: changes.into(), ..Event::default() }).is_err());
        assert!(!root.join("first").exists());
        assert!(store.list_events().unwrap().is_empty());
    }
}
