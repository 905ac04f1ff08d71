//! Keeps one project's manifest current, and attributes each change to the tool calls that are running.
//!
//! The state is a pure function of the journal, so a call that a crash interrupted is still open afterwards.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::blobs::{Blobs, Content};
use crate::changes::{Change, ChangeSet, Entry};
use crate::error::Result;
use crate::git::split_git_path;
use crate::ignore_rules::{IgnoreRules, RuleCache};
use crate::ingest::{Ingester, Progress};
use crate::journal::Journal;
use crate::manifest::{FileIdentity, Manifest, Node, get_state};
use crate::path::RelativePath;
use crate::project::Project;
use crate::records::Author;
use crate::scan::{CLOCK_TICK, Found, ScanOutput, Scanner};
use crate::watcher::Watcher;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct TrackerState {
    pub manifest: Manifest,
    /// At most one turn of each session, keyed by the session's id.
    pub open_turns: BTreeMap<String, OpenTurn>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct OpenTurn {
    pub author: Author,
    pub changes: ChangeSet,
    pub running_call: Option<CallScope>,
    call_started_at: SystemTime,
    /// Files that existed before a call began, and that the call moved into the covered paths.
    pub imported_files: BTreeSet<FileIdentity>,
    /// Whether the running call outlived the process that began it.
    has_crashed: bool,
}

/// The paths that a tool call can change.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum CallScope {
    Anywhere,
    /// One file, and the directories that lead to it.
    File(RelativePath),
}

/// The variants and their fields are a stored format.
#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    Snapshot(TrackerState),
    Update { nodes: Vec<(RelativePath, Option<Node>)>, is_attributed: bool },
    BeginCall { author: Author, scope: CallScope, time: SystemTime },
    MarkCrashed { session_id: String },
    EndCall { session_id: String },
    EndTurn { session_id: String },
}

/// The inputs of one checkpoint.
#[derive(Clone, Copy)]
pub(crate) struct RefreshOptions<'a> {
    pub max_store_bytes: u64,
    pub free_store_bytes: u64,
    pub private_directories: &'a [PathBuf],
    pub progress: &'a Progress,
    /// Paths to cover even if they are ignored.
    pub forced_paths: &'a [RelativePath],
    pub allows_partial: bool,
    /// False for the changes that an undo makes, which belong to no running call.
    pub is_attributed: bool,
}

pub(crate) struct Tracker {
    pub project: Project,
    pub state: TrackerState,
    journal: Journal<Event>,
    has_unsynced_changes: bool,
    /// `None` makes the next refresh scan the whole tree.
    watcher: Option<Watcher>,
    root_inode: Option<u64>,
    hard_linked_paths: BTreeSet<RelativePath>,
    covers_ignored_paths: bool,
    rule_cache: RuleCache,
}

impl TrackerState {
    pub fn read(path: &Path) -> Result<(Self, Journal<Event>)> {
        let mut state = Self::default();
        let journal = Journal::open(path, |event| state.apply(event))?;
        Ok((state, journal))
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Snapshot(state) => *self = state,
            Event::Update { nodes, is_attributed } => self.update_nodes(nodes, is_attributed),
            Event::MarkCrashed { session_id } => {
                self.open_turns.entry(session_id).and_modify(|turn| turn.has_crashed = true);
            }
            Event::BeginCall { author, scope, time } => {
                let new_turn = OpenTurn {
                    author: author.clone(),
                    changes: ChangeSet::default(),
                    running_call: None,
                    call_started_at: time,
                    imported_files: BTreeSet::new(),
                    has_crashed: false,
                };
                let turn = self.open_turns.entry(author.session_id).or_insert(new_turn);
                turn.running_call = Some(scope);
                turn.call_started_at = time;
            }
            Event::EndCall { session_id } => {
                self.open_turns.entry(session_id).and_modify(|turn| turn.running_call = None);
            }
            Event::EndTurn { session_id } => {
                self.open_turns.remove(&session_id);
            }
        }
    }

    fn update_nodes(&mut self, nodes: Vec<(RelativePath, Option<Node>)>, is_attributed: bool) {
        let mut earlier_states = Vec::new();
        if is_attributed && self.open_turns.values().any(|turn| turn.running_call.is_some()) {
            earlier_states.extend(nodes.iter().map(|(path, _)| (path.clone(), get_state(&self.manifest, path))));
        }
        let mut known_files = BTreeSet::new();
        for (path, node) in nodes {
            let replaced = match node {
                Some(node) => self.manifest.insert(path, node),
                None => self.manifest.remove(&path),
            };
            known_files.extend(replaced.and_then(|node| node.identity));
        }
        for (path, before) in earlier_states {
            let change = Change { before, after: get_state(&self.manifest, &path) };
            // A call that names this file is a likelier author than a concurrent command.
            let names_path =
                |turn: &OpenTurn| matches!(&turn.running_call, Some(CallScope::File(file)) if file.starts_with(&path));
            let is_named = self.open_turns.values().any(names_path);
            let is_author =
                |turn: &OpenTurn| names_path(turn) || !is_named && turn.running_call == Some(CallScope::Anywhere);
            let is_shared = self.open_turns.values().filter(|turn| is_author(turn)).count() > 1;
            let new_file =
                self.manifest.get(&path).and_then(|node| node.identity).filter(|file| !known_files.contains(file));
            for turn in self.open_turns.values_mut().filter(|turn| is_author(turn)) {
                turn.changes.push(&path, change.clone());
                turn.imported_files.extend(new_file.filter(|file| file.created_at + CLOCK_TICK < turn.call_started_at));
                if is_shared || turn.has_crashed {
                    turn.changes.ambiguous_paths.insert(path.clone());
                }
            }
        }
    }

    pub fn iter_contents(&self) -> impl Iterator<Item = Content> {
        let manifest_contents = self.manifest.values().filter_map(|node| match node.entry {
            Entry::File { content, .. } => Some(content),
            _ => None,
        });
        manifest_contents.chain(self.open_turns.values().flat_map(|turn| turn.changes.iter_contents()))
    }
}

impl Tracker {
    pub fn open(path: &Path, project: Project, blobs: &Blobs) -> Result<Self> {
        let (mut state, journal) = TrackerState::read(path)?;
        // A power failure can lose contents that were stored after the last sync.
        for node in state.manifest.values_mut() {
            if matches!(node.entry, Entry::File { content, .. } if !blobs.contains(content)) {
                node.fingerprint = 0;
            }
        }
        Ok(Self {
            project,
            state,
            journal,
            has_unsynced_changes: true,
            watcher: None,
            root_inode: None,
            hard_linked_paths: BTreeSet::new(),
            covers_ignored_paths: false,
            rule_cache: RuleCache::new(),
        })
    }

    pub fn record(&mut self, event: Event) -> Result<()> {
        self.journal.append(&event)?;
        // If a power failure loses the boundary between two calls, the turn is still complete.
        self.has_unsynced_changes |= match &event {
            Event::BeginCall { author, scope, .. } => {
                *scope != CallScope::Anywhere || !self.state.open_turns.contains_key(&author.session_id)
            }
            Event::EndCall { .. } => false,
            _ => true,
        };
        self.state.apply(event);
        Ok(())
    }

    /// Makes the state durable.
    pub fn sync(&mut self, blobs: &Blobs) -> Result<()> {
        if self.has_unsynced_changes {
            blobs.sync()?;
            if self.journal.needs_rewrite() {
                self.journal.rewrite(&Event::Snapshot(self.state.clone()))?;
            } else {
                self.journal.sync()?;
            }
            self.has_unsynced_changes = false;
        }
        Ok(())
    }

    /// Makes the next refresh check every path.
    pub fn distrust_watcher(&mut self) {
        self.watcher = None;
    }

    /// Brings the manifest up to date. After an error it is unchanged.
    pub fn refresh(&mut self, blobs: &Blobs, options: RefreshOptions) -> Result<()> {
        let result = self.scan(options).and_then(|output| self.store_differences(blobs, output, options));
        if result.is_err() {
            self.distrust_watcher();
        }
        result
    }

    fn scan(&mut self, options: RefreshOptions) -> Result<ScanOutput> {
        let call_paths = self.state.open_turns.values().filter_map(|turn| match &turn.running_call {
            Some(CallScope::File(path)) => Some(path),
            _ => None,
        });
        let requested_paths: Vec<_> = options.forced_paths.iter().chain(call_paths).cloned().collect();
        let forced_paths =
            requested_paths.iter().flat_map(|path| path.iter_ancestors().chain([path.clone()])).collect();
        let keeps_coverage = !self.state.open_turns.is_empty();
        let changed_paths = self.take_changed_paths(requested_paths);
        let changed_paths = changed_paths.filter(|_| keeps_coverage || !self.covers_ignored_paths);
        if changed_paths.is_none() {
            self.watcher = Watcher::new();
            self.hard_linked_paths.clear();
            self.covers_ignored_paths = false;
        }
        let mut scanner = Scanner {
            project: &self.project,
            manifest: &self.state.manifest,
            rules: IgnoreRules::new(&self.project, &mut self.rule_cache),
            watcher: &mut self.watcher,
            max_store_bytes: options.max_store_bytes,
            private_directories: options.private_directories,
            forced_paths: &forced_paths,
            keeps_coverage,
            max_working_bytes: if options.allows_partial { u64::MAX } else { options.max_store_bytes },
            output: ScanOutput::default(),
        };
        match &changed_paths {
            Some(paths) => scanner.scan_paths(paths)?,
            None => scanner.scan_all()?,
        }
        let output = scanner.output;
        self.covers_ignored_paths |= output.covers_ignored_paths;
        let linked_count = self.hard_linked_paths.len();
        self.hard_linked_paths.extend(output.hard_linked_paths.iter().cloned());
        if changed_paths.is_some() && self.hard_linked_paths.len() > linked_count {
            // The other name of a new hard link is unknown.
            self.distrust_watcher();
            return self.scan(options);
        }
        Ok(output)
    }

    /// Returns the paths to scan, or `None` for the whole tree.
    fn take_changed_paths(&mut self, requested_paths: Vec<RelativePath>) -> Option<BTreeSet<RelativePath>> {
        // A missing root is scanned as an empty tree.
        let root_inode = self.project.root.metadata().ok().map(|metadata| metadata.ino());
        if std::mem::replace(&mut self.root_inode, root_inode) != root_inode {
            return None;
        }
        let mut paths: BTreeSet<_> = self.hard_linked_paths.iter().cloned().collect();
        let mut has_index_changed = false;
        for path in self.watcher.as_mut()?.take_changed_paths()?.into_iter().chain(requested_paths) {
            paths.insert(match split_git_path(&path) {
                None if path.file_name() == b".gitignore" => path.parent(),
                None => path,
                Some((directory, b"" | b"info/exclude")) => directory.parent(),
                Some((directory, rest)) if rest == b"packed-refs" || rest.starts_with(b"refs/") => {
                    directory.join("refs")
                }
                Some((directory, rest)) if rest.starts_with(b"objects/pack/") => directory.join("objects/pack"),
                Some(_) => {
                    has_index_changed |= path.file_name() == b"index";
                    path
                }
            });
        }
        if has_index_changed {
            // An ignored path may have become tracked.
            let excluded = self.state.manifest.iter().filter(|(_, node)| matches!(node.entry, Entry::Excluded { .. }));
            paths.extend(excluded.map(|(path, _)| path.clone()).filter(|path| split_git_path(path).is_none()));
        }
        (!paths.contains(&RelativePath::default())).then_some(paths)
    }

    fn store_differences(&mut self, blobs: &Blobs, output: ScanOutput, options: RefreshOptions) -> Result<()> {
        let manifest = &self.state.manifest;
        let known_paths = output.scanned_paths.iter().flat_map(|path| {
            manifest.get_key_value(path).into_iter().chain(path.iter_descendants(manifest)).map(|(path, _)| path)
        });
        let removed_paths = known_paths.filter(|path| !output.found.contains_key(path));
        let mut nodes: Vec<_> = removed_paths.map(|path| (path.clone(), None)).collect();

        let is_unchanged =
            |path: &_, found: &_| matches!(found, Found::Known(node) if manifest.get(path) == Some(node));
        let mut changed: Vec<_> = output.found.into_iter().filter(|(path, found)| !is_unchanged(path, found)).collect();
        if options.allows_partial {
            // A modified file is more important than a new one, because an undo must overwrite it.
            changed.sort_by_key(|(path, _)| !manifest.contains_key(path));
        }
        let ingester = Ingester {
            project: &self.project,
            manifest,
            blobs,
            progress: options.progress,
            written_bytes_limit: blobs.written_bytes() + options.free_store_bytes,
            max_store_bytes: options.max_store_bytes,
            allows_partial: options.allows_partial,
        };
        nodes.extend(ingester.ingest(&changed)?.into_iter().filter(|(path, node)| manifest.get(path) != node.as_ref()));
        blobs.flush()?;
        if blobs.written_bytes() >= ingester.written_bytes_limit {
            // Files that did not fit are tried again.
            self.watcher = None;
        }
        if nodes.is_empty() {
            return Ok(());
        }
        self.record(Event::Update { nodes, is_attributed: options.is_attributed })
    }
}
