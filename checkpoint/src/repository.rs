//! One repository's directory in the store: its contents, and a tracker for each of its checkouts.

use std::collections::HashMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::blobs::Blobs;
use crate::error::{PathContext, Result};
use crate::journal::sync_parent;
use crate::project::Project;
use crate::tracker::Tracker;

pub(crate) const TRACKER_EXTENSION: &str = "tree";

pub(crate) struct Repository {
    directory: PathBuf,
    pub blobs: Blobs,
    /// The loaded trackers by their file, each with the time of its last use.
    pub trackers: HashMap<PathBuf, (Tracker, Instant)>,
}

pub(crate) fn create_private_directory(path: &Path) -> Result<()> {
    if !path.exists() {
        create_private_directory(path.parent().unwrap_or(Path::new("/")))?;
        DirBuilder::new().recursive(true).mode(0o700).create(path).with_path(path)?;
        sync_parent(path)?;
    }
    Ok(())
}

pub(crate) fn get_tracker_path(repository_directory: &Path, project: &Project) -> PathBuf {
    repository_directory.join(project.compute_key()).with_extension(TRACKER_EXTENSION)
}

impl Repository {
    pub fn open(directory: &Path) -> Result<Self> {
        create_private_directory(directory)?;
        Ok(Self { directory: directory.into(), blobs: Blobs::open(directory)?, trackers: HashMap::new() })
    }

    pub fn load_tracker(&mut self, project: &Project) -> Result<(&mut Tracker, &Blobs)> {
        let path = get_tracker_path(&self.directory, project);
        let tracker = match self.trackers.remove(&path) {
            Some((tracker, _)) if tracker.project == *project => tracker,
            _ => Tracker::open(&path, project.clone(), &self.blobs)?,
        };
        let (tracker, _) = self.trackers.entry(path).or_insert((tracker, Instant::now()));
        Ok((tracker, &self.blobs))
    }

    /// Unloads the trackers that have not been used for `idle_time`.
    pub fn unload_idle_trackers(&mut self, idle_time: Duration) {
        self.trackers.retain(|_, (_, used_at)| used_at.elapsed() < idle_time);
    }
}
