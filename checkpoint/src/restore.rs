//! Writes planned states to a project's files. Each step is atomic and can be repeated.
//!
//! A sandboxed process may be running in the project, so no path is resolved through a symbolic link.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

use rustix::fs::{self as sys, AtFlags, Mode, OFlags};
use rustix::io::Errno;
use xattr::FileExt;

use crate::blobs::Blobs;
use crate::changes::{Change, DEFAULT_FILE_MODE, Entry, is_directory};
use crate::error::{PathContext, Result};
use crate::git::refs::remove_packed_refs;
use crate::git::split_git_path;
use crate::ignore_rules::{MAX_GIT_FILE_BYTES, open_regular_file, read_regular_file};
use crate::path::RelativePath;
use crate::project::Project;

pub(crate) const TEMPORARY_NAME: &str = ".agentd-restore.tmp";
/// With more steps, one sync of every file system is faster than a sync of each file.
const MAX_INDIVIDUAL_SYNC_COUNT: usize = 200;
const OWNER_ACCESS: u32 = 0o700;

struct Restorer<'a> {
    project: &'a Project,
    blobs: &'a Blobs,
    syncs_each_file: bool,
}

/// Makes each change, and returns once all are durable.
pub(crate) fn write_steps(project: &Project, blobs: &Blobs, steps: &[(RelativePath, Change)]) -> Result<()> {
    let restorer = Restorer { project, blobs, syncs_each_file: steps.len() <= MAX_INDIVIDUAL_SYNC_COUNT };
    std::fs::create_dir_all(&project.root).with_path(&project.root)?;
    // A read-only directory is writable meanwhile. One that has a step of its own gets its mode from that step.
    let mut parents: BTreeSet<_> = steps.iter().map(|(path, _)| path.parent()).collect();
    for (path, _) in steps {
        parents.remove(path);
    }
    let mut read_only_parents = Vec::new();
    for parent in parents {
        if let Ok(metadata) = project.to_absolute(&parent).symlink_metadata()
            && metadata.mode() & OWNER_ACCESS != OWNER_ACCESS
            && restorer.set_directory_mode(&parent, metadata.mode() | OWNER_ACCESS).is_ok()
        {
            read_only_parents.push((parent, metadata.mode()));
        }
    }
    let result = write_all(&restorer, steps);
    read_only_parents.iter().rev().try_for_each(|(parent, mode)| restorer.set_directory_mode(parent, *mode)).and(result)
}

fn write_all(restorer: &Restorer, steps: &[(RelativePath, Change)]) -> Result<()> {
    let project = restorer.project;
    for (path, change) in steps {
        if let Some(Entry::Directory { mode }) = change.before {
            restorer.set_directory_mode(path, mode | OWNER_ACCESS)?;
        }
    }
    restorer.remove_from_packed_refs(steps)?;
    for (path, Change { before, after }) in steps.iter().rev() {
        if before.is_some() && (after.is_none() || is_directory(before) != is_directory(after)) {
            restorer.remove(path, is_directory(before)).with_path(&project.to_absolute(path))?;
        }
    }
    for (path, change) in steps {
        if let Some(entry) = &change.after {
            restorer.create(path, entry)?;
        }
    }
    for (path, change) in steps.iter().rev() {
        if let Some(Entry::Directory { mode }) = change.after {
            restorer.set_directory_mode(path, mode)?;
        }
    }
    if !restorer.syncs_each_file {
        sys::sync();
        return Ok(());
    }
    for parent in steps.iter().map(|(path, _)| path.parent()).collect::<BTreeSet<_>>() {
        // A directory that was removed needs no sync.
        if let Ok(directory) = open_directory(project, &parent) {
            directory.sync_all().with_path(&project.to_absolute(&parent))?;
        }
    }
    Ok(())
}

/// Removes the file that an interrupted write to one of `paths` can leave.
pub(crate) fn remove_temporary_files<'a>(project: &Project, paths: impl Iterator<Item = &'a RelativePath>) {
    let parents = paths.flat_map(|path| [Some(path.parent()), split_git_path(path).map(|(directory, _)| directory)]);
    for parent in parents.flatten().collect::<BTreeSet<_>>() {
        // Almost every directory has no such file.
        let _ =
            open_directory(project, &parent).and_then(|parent| sys::unlinkat(parent, TEMPORARY_NAME, AtFlags::empty()));
    }
}

fn open_directory(project: &Project, path: &RelativePath) -> Result<File, Errno> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let (base, rest) = project.split_path(path);
    let base = sys::open(base, flags, Mode::empty())?;
    rest.iter().try_fold(base, |directory, name| sys::openat(directory, name, flags, Mode::empty())).map(File::from)
}

impl Restorer<'_> {
    fn set_directory_mode(&self, path: &RelativePath, mode: u32) -> Result<()> {
        let absolute_path = self.project.to_absolute(path);
        let mode = Mode::from_bits_truncate(mode as _);
        match open_directory(self.project, path) {
            // The error shows that the path is a directory and not a link.
            Err(Errno::ACCESS) => open_directory(self.project, &path.parent())
                .and_then(|parent| sys::chmodat(parent, path.file_name(), mode, AtFlags::empty())),
            result => result.and_then(|directory| sys::fchmod(directory, mode)),
        }
        .with_path(&absolute_path)
    }

    fn remove(&self, path: &RelativePath, is_directory: bool) -> Result<(), Errno> {
        let flags = if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let parent = open_directory(self.project, &path.parent());
        match parent.and_then(|parent| sys::unlinkat(parent, OsStr::from_bytes(path.file_name()), flags)) {
            // A packed ref has no file. A directory can hold what checkpoints do not list, such as a socket.
            Err(Errno::NOENT | Errno::NOTEMPTY) => Ok(()),
            result => result,
        }
    }

    fn create(&self, path: &RelativePath, entry: &Entry) -> Result<()> {
        let absolute_path = self.project.to_absolute(path);
        match entry {
            Entry::File { content, mode } => {
                self.replace_file(path, *mode, |file| self.blobs.copy_to(*content, file, &absolute_path))
            }
            Entry::Symlink { target } => {
                let parent = open_directory(self.project, &path.parent()).with_path(&absolute_path)?;
                sys::symlinkat(&**target, &parent, TEMPORARY_NAME)
                    .and_then(|()| sys::renameat(&parent, TEMPORARY_NAME, &parent, path.file_name()))
                    .with_path(&absolute_path)
            }
            Entry::Directory { .. } if self.project.split_path(path).1.as_os_str().is_empty() => {
                std::fs::create_dir_all(&absolute_path).with_path(&absolute_path)
            }
            Entry::Directory { .. } => {
                let parent = open_directory(self.project, &path.parent()).with_path(&absolute_path)?;
                match sys::mkdirat(parent, path.file_name(), Mode::RWXU) {
                    Err(Errno::EXIST) => Ok(()),
                    result => result.with_path(&absolute_path),
                }
            }
            Entry::Excluded { .. } => Ok(()),
        }
    }

    fn replace_file(&self, path: &RelativePath, mode: u32, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let absolute_path = self.project.to_absolute(path);
        let parent = open_directory(self.project, &path.parent()).with_path(&absolute_path)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let descriptor = sys::openat(&parent, TEMPORARY_NAME, flags, Mode::RUSR | Mode::WUSR);
        let mut file = File::from(descriptor.with_path(&absolute_path)?);
        write(&mut file)?;
        if let Err(error) = open_regular_file(&absolute_path).and_then(|old_file| copy_attributes(&old_file, &file)) {
            tracing::trace!(%error, "the replaced file's owner and extended attributes are not copied");
        }
        file.set_permissions(Permissions::from_mode(mode)).with_path(&absolute_path)?;
        if self.syncs_each_file {
            file.sync_all().with_path(&absolute_path)?;
        }
        sys::renameat(&parent, TEMPORARY_NAME, &parent, path.file_name()).with_path(&absolute_path)
    }

    fn remove_from_packed_refs(&self, steps: &[(RelativePath, Change)]) -> Result<()> {
        let mut removed_names = BTreeMap::<RelativePath, BTreeSet<&[u8]>>::new();
        for (path, _) in steps.iter().filter(|(_, change)| change.after.is_none()) {
            if let Some((directory, name)) = split_git_path(path).filter(|(_, name)| name.starts_with(b"refs")) {
                removed_names.entry(directory).or_default().insert(name);
            }
        }
        for (directory, names) in removed_names {
            let path = directory.join("packed-refs");
            let absolute_path = self.project.to_absolute(&path);
            let Ok(bytes) = read_regular_file(&absolute_path, MAX_GIT_FILE_BYTES) else { continue };
            let remaining = remove_packed_refs(&bytes, |name| names.contains(name));
            if names.contains(&b"refs"[..]) {
                self.remove(&path, false).with_path(&absolute_path)?;
            } else if remaining != bytes {
                self.replace_file(&path, DEFAULT_FILE_MODE, |file| {
                    file.write_all(&remaining).with_path(&absolute_path)
                })?;
            }
        }
        Ok(())
    }
}

fn copy_attributes(source: &File, target: &File) -> io::Result<()> {
    for name in source.list_xattr()? {
        target.set_xattr(&name, &source.get_xattr(&name)?.unwrap_or_default())?;
    }
    let metadata = source.metadata()?;
    fchown(target, Some(metadata.uid()), Some(metadata.gid()))
}
