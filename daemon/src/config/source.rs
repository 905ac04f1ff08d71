//! Serves settings as shared snapshots. A snapshot is replaced when one of its files changes.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use agentd_harness::Workspace;
use agentd_harness_state::files::FileFingerprint;
use agentd_proto::Home;
use parking_lot::Mutex;

use super::Settings;
use crate::Result;

const MAX_CACHED_PROJECTS: usize = 64;
/// A file can change twice within one tick of the file system's clock, so settings are not cached while a file is newer
/// than this.
const CLOCK_TICK: Duration = Duration::from_millis(20);
const WHOLE_SECOND_CLOCK_TICK: Duration = Duration::from_secs(2);

/// A handle on the settings of one home. Clones share the cache.
#[derive(Clone)]
pub struct SettingsSource(Arc<SettingsCache>);

struct SettingsCache {
    home: Home,
    /// The cached snapshots, keyed by project root.
    snapshots: Mutex<HashMap<PathBuf, Snapshot>>,
}

struct Snapshot {
    versions: [Option<FileVersion>; 3],
    settings: Arc<Settings>,
}

#[derive(PartialEq)]
struct FileVersion {
    fingerprint: FileFingerprint,
    /// The status change time, which no program can set back.
    changed_at: Duration,
}

impl SettingsSource {
    pub fn new(home: Home) -> Self {
        Self(Arc::new(SettingsCache { home, snapshots: Mutex::default() }))
    }

    pub fn home(&self) -> &Home {
        &self.0.home
    }

    /// Returns the user's settings, without those of any project.
    pub fn load_user_settings(&self) -> Result<Arc<Settings>> {
        let state_directory = &self.0.home.state;
        self.load(&Workspace { project: Some(state_directory.clone()), ..Workspace::new(state_directory) })
    }

    /// Returns the settings that apply in `workspace` now. While the files are unchanged, it opens none of them.
    pub fn load(&self, workspace: &Workspace) -> Result<Arc<Settings>> {
        let home = &self.0.home;
        let root = workspace.project_root();
        let paths = [
            super::get_user_settings_path(home),
            super::get_project_settings_path(root),
            super::get_trust_file_path(home),
        ];
        let versions = paths.map(|path| FileVersion::read(&path));
        if let Some(snapshot) = self.0.snapshots.lock().get(root)
            && snapshot.versions == versions
        {
            return Ok(snapshot.settings.clone());
        }
        let is_cacheable = versions.iter().flatten().all(FileVersion::is_older_than_clock_tick);
        let settings = Arc::new(super::read_settings(home, root)?);
        if is_cacheable {
            let mut snapshots = self.0.snapshots.lock();
            if snapshots.len() >= MAX_CACHED_PROJECTS {
                snapshots.clear();
            }
            snapshots.insert(root.into(), Snapshot { versions, settings: settings.clone() });
        }
        Ok(settings)
    }
}

impl FileVersion {
    /// Returns `None` if the metadata is unavailable. `read_settings` then reports any cause other than a missing file.
    fn read(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok()?;
        let changed_at = Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32);
        Some(Self { fingerprint: FileFingerprint::from_metadata(&metadata), changed_at })
    }

    fn is_older_than_clock_tick(&self) -> bool {
        let tick = if self.changed_at.subsec_nanos() == 0 { WHOLE_SECOND_CLOCK_TICK } else { CLOCK_TICK };
        (SystemTime::UNIX_EPOCH + self.changed_at).elapsed().is_ok_and(|age| age > tick)
    }
}
