//! Backup and restore. A backup is one gzipped tar file: `state/`, `config/`, and the store's records as JSON lines.

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentd_extensions::learning::Learning;
use agentd_proto::Home;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::home_lock::lock_home;
use crate::sessions::SessionRegistry;
use crate::store::{Batch, Store, format};
use crate::{Error, ErrorKind, Result, StartError};

const CONFIG_PATHS: &[&str] = &[
    "settings.json",
    "harness.json",
    "harness.local.json",
    "AGENTS.md",
    "CLAUDE.md",
    "skills",
    "prompts",
    "extensions",
];
const STATE_PATHS: &[&str] = &[
    format::VERSION_FILE_NAME,
    "academy",
    "credentials.json",
    "guardrails",
    "harness",
    "trusted.json",
    "trusted-extensions.json",
];
const SESSIONS_DIRECTORY: &str = "sessions";
const STORE_DIRECTORY: &str = "store";
const RECORDS_FILE: &str = "store.jsonl";
const RECORDS_PER_BATCH: usize = 1000;

#[derive(Serialize, Deserialize)]
struct Record<'a> {
    key: String,
    #[serde(borrow)]
    value: &'a RawValue,
}

type Archive<'a> = tar::Builder<BufWriter<GzEncoder<&'a File>>>;

pub struct BackupService {
    pub home: Home,
    pub store: Store,
    pub sessions: Arc<SessionRegistry>,
    pub learning: Arc<Learning>,
}

impl BackupService {
    /// Writes a backup to `path` and returns its size in bytes. This call blocks. Sessions keep running, so the backup
    /// is crash-consistent.
    pub fn write_backup(&self, path: &Path) -> Result<u64> {
        if path.symlink_metadata().is_ok() {
            return Err(
                ErrorKind::AlreadyExists.with_message(format_args!("{} exists; choose another name", path.display()))
            );
        }
        let to_file_error = |error| Error::from_file_error(path, error);
        let directory = path.with_file_name(".");
        let mut records = BufWriter::new(tempfile::tempfile_in(&directory).map_err(to_file_error)?);
        let file = tempfile::NamedTempFile::new_in(&directory).map_err(to_file_error)?;
        let _rewrite_guard = self.sessions.rewrite_lock.blocking_lock();
        // Transcript lengths are taken before the records are read, so that no archived transcript contains a run that
        // the archived records have not claimed. A transcript with no metadata gets no length limit.
        let lengths = self.sessions.list_all().into_iter().filter_map(|session_entry| {
            Some((session_entry.id.clone(), session_entry.transcript_path().metadata().ok()?.len()))
        });
        let lengths = std::collections::HashMap::<_, _>::from_iter(lengths);
        self.store.visit_records(|key, value| {
            let written = serde_json::to_writer(&mut records, &Record { key: key.into(), value });
            written.map_err(io::Error::from).and_then(|()| records.write_all(b"\n")).map_err(to_file_error)
        })?;

        let mut archive = tar::Builder::new(BufWriter::new(GzEncoder::new(file.as_file(), Compression::fast())));
        archive.follow_symlinks(false);
        archive.sparse(false);
        // The read lock keeps the ledger consistent with the notes and memories.
        let reader = self.learning.store.read(&[]);
        for (prefix, directory, names) in
            [("state", &self.home.state, STATE_PATHS), ("config", &self.home.config, CONFIG_PATHS)]
        {
            for name in names {
                append_path(&mut archive, &directory.join(name), &Path::new(prefix).join(name), u64::MAX)
                    .map_err(to_file_error)?;
            }
        }
        drop(reader);
        for directory_entry in fs::read_dir(self.home.state.join(SESSIONS_DIRECTORY))? {
            let (source, name) =
                directory_entry.map(|directory_entry| (directory_entry.path(), directory_entry.file_name()))?;
            let length = name.to_str().and_then(|name| lengths.get(name.strip_suffix(".jsonl")?)).unwrap_or(&u64::MAX);
            append_path(&mut archive, &source, &Path::new("state").join(SESSIONS_DIRECTORY).join(name), *length)
                .map_err(to_file_error)?;
        }
        let finish_archive = || {
            let mut records = records.into_inner()?;
            records.rewind().and_then(|()| archive.append_file(RECORDS_FILE, &mut records))?;
            archive.into_inner()?.into_inner()?.finish()?.sync_all()
        };
        finish_archive().map_err(to_file_error)?;
        let file = file.persist_noclobber(path).map_err(|error| to_file_error(error.error))?;
        File::open(directory)
            .and_then(|directory| directory.sync_all())
            .and_then(|()| Ok(file.metadata()?.len()))
            .map_err(to_file_error)
    }
}

/// Appends `source` recursively, with at most `max_bytes` of each file. A file that is deleted concurrently is
/// skipped, and a file that grows is archived at its earlier length.
fn append_path(archive: &mut Archive, source: &Path, name: &Path, max_bytes: u64) -> io::Result<()> {
    // Settings and skills are often symlinks into a dotfiles directory, so links near the top are followed. Deeper or
    // dangling links are archived as links.
    let target_metadata = if name.iter().count() <= 3 { source.metadata().ok() } else { None };
    let append_source = || match target_metadata.map_or_else(|| source.symlink_metadata(), Ok)? {
        kind if kind.is_dir() => {
            archive.append_dir(name, source)?;
            for child in fs::read_dir(source)?.flatten() {
                append_path(archive, &child.path(), &name.join(child.file_name()), max_bytes)?;
            }
            Ok(())
        }
        kind if kind.is_file() => {
            let file = File::open(source)?;
            let mut header = tar::Header::new_gnu();
            let metadata = file.metadata()?;
            header.set_metadata(&metadata);
            header.set_size(metadata.len().min(max_bytes));
            archive.append_data(&mut header, name, file.chain(io::repeat(0)).take(metadata.len().min(max_bytes)))
        }
        kind if kind.is_symlink() => archive.append_path_with_name(source, name),
        _ => Ok(()),
    };
    append_source().or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Replaces the content of `home` with the backup at `path`. Returns the directories that hold the previous content.
pub async fn restore(home: &Home, path: &Path) -> Result<Vec<PathBuf>, StartError> {
    let _lock = lock_home(home)?;
    format::check_version(&home.state)?;
    crate::files::create_private_dir(&home.config)?;
    // There are two staging directories, because a rename cannot cross file systems.
    let [state, config] = [&home.state, &home.config].map(tempfile::tempdir_in);
    let (state, config) = (state.map_err(Error::from)?, config.map_err(Error::from)?);
    let build_restore_error = |cause: &dyn std::fmt::Display| {
        let cause = format!("{:.200}", cause.to_string());
        ErrorKind::Invalid
            .with_message(format_args!("cannot restore {}, so nothing was changed: {cause}", path.display()))
    };
    let records = unpack_archive(path, state.path(), config.path()).map_err(|error| {
        let cause = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source())
            .last()
            .unwrap_or(&error);
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied | io::ErrorKind::StorageFull => {
                build_restore_error(&cause)
            }
            _ => build_restore_error(&format_args!("it is damaged, or is not from `agent backup` ({cause})")),
        }
    })?;
    let (state_files, config_files) = (state.path().join("state"), config.path().join("config"));
    format::check_version(&state_files)
        .map_err(|_| build_restore_error(&"its format is newer than this program reads; upgrade that"))?;
    let store = Store::open(&state_files.join(STORE_DIRECTORY))?;
    let mut batch = Batch::default();
    for (line, line_number) in BufReader::new(records).lines().zip(1..) {
        let line = line.map_err(|error| build_restore_error(&error))?;
        let Record { key, value } = serde_json::from_str(&line)
            .map_err(|_| build_restore_error(&format_args!("line {line_number} of {RECORDS_FILE} is damaged")))?;
        batch.put(key, &value);
        if line_number % RECORDS_PER_BATCH == 0 {
            store.commit(std::mem::take(&mut batch)).await?;
        }
    }
    store.commit(batch).await?;
    rustix::fs::sync();

    let previous_name = format!("before-restore-{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ"));
    let mut previous_directories = Vec::new();
    for (staging_directory, directory, names) in [
        (state_files, &home.state, &[STATE_PATHS, &[SESSIONS_DIRECTORY, STORE_DIRECTORY]].concat()[..]),
        (config_files, &home.config, CONFIG_PATHS),
    ] {
        let previous_directory = directory.join(&previous_name);
        let exists = |path: &Path| path.symlink_metadata().is_ok();
        let move_path =
            |from: PathBuf, to: PathBuf| fs::rename(&from, to).map_err(|error| Error::from_file_error(&from, error));
        for name in names.iter().filter(|name| exists(&directory.join(name))) {
            crate::files::create_private_dir(&previous_directory)?;
            move_path(directory.join(name), previous_directory.join(name))?;
        }
        for name in names.iter().filter(|name| exists(&staging_directory.join(name))) {
            move_path(staging_directory.join(name), directory.join(name))?;
        }
        File::open(directory)?.sync_all()?;
        if previous_directory.exists() && !previous_directories.contains(&previous_directory) {
            previous_directories.push(previous_directory);
        }
    }
    Ok(previous_directories)
}

/// Unpacks the archive at `path` into `state` and `config`, and returns the file of store records.
fn unpack_archive(path: &Path, state: &Path, config: &Path) -> io::Result<File> {
    let mut archive = tar::Archive::new(GzDecoder::new(File::open(path)?));
    for member in archive.entries()? {
        let mut member = member?;
        let directory =
            if ["config", "./config"].iter().any(|prefix| member.path().is_ok_and(|path| path.starts_with(prefix))) {
                config
            } else {
                state
            };
        member.unpack_in(directory)?;
    }
    // The decoder verifies gzip's checksum only at the end of the stream.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    File::open(state.join(RECORDS_FILE)).map_err(|_| io::Error::other(format!("it has no {RECORDS_FILE}")))
}
