//! Stores the requests that evaluation replays. Each case holds a whole context, so the total size of automatic cases
//! is bounded.

use std::fs::{self, DirEntry};
use std::path::{Path, PathBuf};

use crate::{Error, files, wrap_io_error};

const AUTOMATIC_DIRECTORY: &str = "auto";

pub struct CaseStore {
    pub(crate) directory: PathBuf,
    pub(crate) max_automatic_bytes: u64,
}

impl CaseStore {
    /// Stores `case` and returns the name for an event's `case` field. For a case that the user did not request,
    /// `automatic_session_id` is the session that produced it.
    pub fn save(&self, case: &[u8], automatic_session_id: Option<&str>) -> Result<String, Error> {
        let digest = files::compute_digest(case);
        let name = automatic_session_id
            .map_or_else(|| digest.clone(), |session| format!("{AUTOMATIC_DIRECTORY}/{session}.{digest}"));
        let path = self.directory.join(&name);
        files::create_private_dir(&path.with_file_name(""))
            .and_then(|()| files::replace_file(&path, case))
            .map_err(wrap_io_error(path))?;
        self.prune();
        Ok(name)
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>, Error> {
        let path = self.directory.join(name);
        fs::read(&path).map_err(wrap_io_error(path))
    }

    /// Removes the automatic cases of `session`.
    pub fn remove_session_cases(&self, session: &str) {
        let prefix = format!("{session}.");
        let session_files =
            self.list_automatic_files().filter(|file| file.file_name().to_string_lossy().starts_with(&prefix));
        for file in session_files {
            remove_case_file(&file.path());
        }
    }

    pub(crate) fn has_case(&self, name: &str) -> bool {
        self.directory.join(name).exists()
    }

    fn prune(&self) {
        // A file without readable metadata, such as one that was just removed, is skipped.
        let stat_file = |file: DirEntry| {
            file.metadata().and_then(|metadata| Ok((metadata.modified()?, metadata.len(), file.path()))).ok()
        };
        let mut case_files = Vec::from_iter(self.list_automatic_files().filter_map(stat_file));
        let mut newer_bytes = 0;
        case_files.sort();
        for (_, bytes, path) in case_files.into_iter().rev() {
            if newer_bytes >= self.max_automatic_bytes {
                remove_case_file(&path);
            }
            newer_bytes += bytes;
        }
    }

    fn list_automatic_files(&self) -> impl Iterator<Item = DirEntry> {
        fs::read_dir(self.directory.join(AUTOMATIC_DIRECTORY)).into_iter().flatten().flatten()
    }
}

fn remove_case_file(path: &Path) {
    if let Err(error) = fs::remove_file(path) {
        tracing::warn!(path = %path.display(), %error, "cannot remove an evaluation case");
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use super::*;

    #[test]
    fn the_oldest_automatic_cases_are_pruned_and_requested_cases_are_retained() {
        let directory = tempfile::tempdir().unwrap();
        let cases = CaseStore { directory: directory.path().into(), max_automatic_bytes: 30 };
        let sessions = [None, Some("a"), Some("a"), Some("ab"), Some("a"), Some("ab")];
        let names = Vec::from_iter(sessions.into_iter().zip(0..).map(|(session, number)| {
            let name = cases.save(&[number; 10], session).unwrap();
            let file = fs::File::open(directory.path().join(&name)).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(number.into())).unwrap();
            name
        }));
        let list_remaining = || Vec::from_iter(names.iter().filter_map(|name| Some(cases.read(name).ok()?[0])));
        assert_eq!(list_remaining(), [0, 3, 4, 5]);
        cases.remove_session_cases("a");
        assert_eq!(list_remaining(), [0, 3, 5]);
    }
}
