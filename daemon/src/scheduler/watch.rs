//! Jobs that run when files change.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use globset::{GlobBuilder, GlobMatcher};
use jiff::Timestamp;
use notify::event::ModifyKind;
use notify::{Config, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::runs::MAX_CHANGED_FILES;
use super::{Job, Scheduler, Trigger};
use crate::ids::JobId;
use crate::{Error, ErrorKind, Result, files};

const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(300);
/// Files that change continuously still trigger a run at this interval.
const MAX_DEBOUNCE_DURATION: Duration = Duration::from_secs(30);
/// The interval between checks for a replaced root directory, whose watcher no longer receives events.
const ROOT_CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Watchers(Mutex<HashMap<JobId, Watch>>);

struct Watch {
    marker_path: PathBuf,
    _task: AbortOnDropHandle<()>,
}

pub struct WatchPattern {
    /// The directory named by the glob's leading literal components.
    base: PathBuf,
    relative_glob: GlobMatcher,
    is_recursive: bool,
}

/// The state shared by the watcher's thread and the job's task.
struct WatchState {
    pattern: WatchPattern,
    /// A file that exists while the job's own tools run. It is also watched, so the order of events shows which changes
    /// the job made, without comparing timestamps.
    marker_path: PathBuf,
    state_directory: PathBuf,
    files: Mutex<BTreeSet<PathBuf>>,
    changed: Notify,
}

impl Watchers {
    pub fn stop(&self, job: &JobId) {
        self.set_writing(job, false);
        self.0.lock().remove(job);
    }

    pub fn set_writing(&self, job: &JobId, is_writing: bool) {
        if let Some(Watch { marker_path, .. }) = self.0.lock().get(job) {
            if !is_writing {
                remove_marker(marker_path);
            } else if let Err(error) = std::fs::write(marker_path, "") {
                tracing::warn!(job_id = %job, %error, "cannot create the watcher's marker file");
            }
        }
    }
}

fn remove_marker(path: &Path) {
    if let Err(error) = std::fs::remove_file(path)
        && error.kind() != std::io::ErrorKind::NotFound
    {
        tracing::warn!(path = %path.display(), %error, "cannot remove the watcher's marker file");
    }
}

impl Scheduler {
    /// Returns once the job's watcher is receiving events. Does nothing for other triggers.
    pub(super) async fn start_watcher(self: &Arc<Self>, job: &Job) -> Result<()> {
        let Trigger::Watch { directory, glob } = &job.spec.trigger else { return Ok(()) };
        let marker_directory = self.state_directory.join("watching");
        files::create_private_dir(&marker_directory)?;
        let marker_directory =
            marker_directory.canonicalize().map_err(|error| Error::from_file_error(&marker_directory, error))?;
        let marker_path = marker_directory.join(&*job.id);
        let state_directory = marker_directory.parent().unwrap_or(&marker_directory).into();
        remove_marker(&marker_path);
        let pattern = WatchPattern::new(directory, glob)?;
        let watch_state = Arc::new(WatchState {
            pattern,
            marker_path: marker_path.clone(),
            state_directory,
            files: Mutex::default(),
            changed: Notify::new(),
        });
        let active_watcher = watch_state.clone().create_watcher().await?;
        let task = tokio::spawn(self.clone().trigger_runs_on_changes(job.id.clone(), watch_state, active_watcher));
        self.watchers.0.lock().insert(job.id.clone(), Watch { marker_path, _task: AbortOnDropHandle::new(task) });
        Ok(())
    }

    async fn trigger_runs_on_changes(
        self: Arc<Self>,
        job: JobId,
        watch_state: Arc<WatchState>,
        mut active_watcher: ActiveWatcher,
    ) {
        loop {
            let was_woken = timeout(ROOT_CHECK_INTERVAL, watch_state.changed.notified()).await.is_ok();
            if was_woken {
                let deadline = Instant::now() + MAX_DEBOUNCE_DURATION;
                while Instant::now() < deadline
                    && timeout(DEBOUNCE_INTERVAL, watch_state.changed.notified()).await.is_ok()
                {}
            }
            if watch_state.pattern.find_root() != active_watcher.root {
                match watch_state.clone().create_watcher().await {
                    Ok(new_watcher) => active_watcher = new_watcher,
                    Err(error) => tracing::warn!(job_id = %job, %error, "cannot restart the job's watcher"),
                }
                if was_woken {
                    watch_state.record_directory_changes(&watch_state.pattern.base);
                }
            }
            let files = std::mem::take(&mut *watch_state.files.lock());
            if !files.is_empty() {
                let (result, _) =
                    self.apply_change(|state, batch| state.trigger_run(&job, files, Timestamp::now(), batch));
                if let Err(error) = result {
                    tracing::debug!(job_id = %job, %error, "file changes did not trigger a run");
                }
            }
        }
    }
}

struct ActiveWatcher {
    _watcher: RecommendedWatcher,
    root: WatchRoot,
}

/// The watched directory. The inode and creation time distinguish it from a replacement at the same path.
#[derive(Default, PartialEq)]
struct WatchRoot {
    path: PathBuf,
    inode: u64,
    created_at: Option<std::time::SystemTime>,
}

impl WatchPattern {
    /// Resolves `glob` against `directory`. A `glob` that names a directory matches every file below it.
    pub fn new(directory: &Path, glob: &str) -> Result<Self> {
        let glob =
            if directory.join(glob).is_dir() { format!("{}/**", glob.trim_end_matches('/')) } else { glob.into() };
        let literal_length =
            glob[..glob.find(['*', '?', '[', '{']).unwrap_or(glob.len())].rfind('/').map_or(0, |index| index + 1);
        let base = directory.join(&glob[..literal_length]);
        let relative_glob = &glob[literal_length..];
        let matcher = GlobBuilder::new(relative_glob).literal_separator(true).build().map_err(|error| {
            ErrorKind::Invalid.with_message(format_args!("{error}; give a pattern in quotes, such as 'src/**/*.rs'"))
        })?;
        // The base directory may not exist yet.
        let base = base.canonicalize().unwrap_or_else(|_| base.components().collect());
        Ok(Self {
            base,
            relative_glob: matcher.compile_matcher(),
            is_recursive: relative_glob.contains('/') || relative_glob.contains("**"),
        })
    }

    /// Returns the base directory or, if it does not exist, its nearest existing ancestor.
    fn find_root(&self) -> WatchRoot {
        let read_root = |directory: &Path| {
            let metadata = directory.metadata().ok()?;
            // Not every file system records creation times.
            Some(WatchRoot { path: directory.into(), inode: metadata.ino(), created_at: metadata.created().ok() })
        };
        self.base.ancestors().find_map(read_root).unwrap_or_default()
    }
}

impl WatchState {
    async fn create_watcher(self: Arc<Self>) -> Result<ActiveWatcher> {
        let root = self.pattern.find_root();
        let watch_state = self.clone();
        let mut is_writing = self.marker_path.exists();
        let handle_event = move |event: notify::Result<notify::Event>| {
            for (path, kind) in event.iter().flat_map(|event| event.paths.iter().map(|path| (path, event.kind))) {
                match kind {
                    _ if *path == watch_state.marker_path => is_writing = !kind.is_remove(),
                    _ if is_writing => {}
                    EventKind::Create(_) | EventKind::Modify(ModifyKind::Name(_)) if path.is_dir() => {
                        watch_state.record_directory_changes(path)
                    }
                    _ => watch_state.record_change(path),
                }
            }
        };
        let start_watching = move || {
            let is_recursive = self.pattern.is_recursive && root.path == self.pattern.base;
            let config = Config::default().with_event_kinds(EventKindMask::CORE).with_follow_symlinks(false);
            let result = RecommendedWatcher::new(handle_event, config).and_then(|mut watcher| {
                watcher.watch(&self.marker_path.with_file_name(""), RecursiveMode::NonRecursive)?;
                watcher.watch(
                    &root.path,
                    if is_recursive { RecursiveMode::Recursive } else { RecursiveMode::NonRecursive },
                )?;
                Ok(watcher)
            });
            let hint = "watch fewer directories, or raise the system's limits on watches";
            let build_error = |error| {
                ErrorKind::NotReady.with_message(format_args!("cannot watch {}: {error}; {hint}", root.path.display()))
            };
            result.map_err(build_error).map(|watcher| ActiveWatcher { _watcher: watcher, root })
        };
        tokio::task::spawn_blocking(start_watching).await?
    }

    /// Records every matching file below `directory`, because files can be written in a new directory before it is
    /// watched.
    fn record_directory_changes(&self, directory: &Path) {
        if self.pattern.base.starts_with(directory)
            || self.pattern.is_recursive && directory.starts_with(&self.pattern.base)
        {
            let entries = ignore::WalkBuilder::new(directory).standard_filters(false).build().flatten();
            for entry in entries {
                self.record_change(entry.path());
            }
            self.changed.notify_one();
        }
    }

    fn record_change(&self, path: &Path) {
        let Ok(relative_path) = path.strip_prefix(&self.pattern.base) else { return };
        let is_internal = path.starts_with(&self.state_directory) || relative_path.iter().any(|name| name == ".git");
        if !is_internal && self.pattern.relative_glob.is_match(relative_path) && !path.is_dir() {
            let mut files = self.files.lock();
            if files.len() < MAX_CHANGED_FILES {
                // The run is stored as JSON, which requires UTF-8 paths.
                files.insert(path.to_string_lossy().as_ref().into());
            }
            self.changed.notify_one();
        }
    }
}
