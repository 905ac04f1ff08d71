//! Reports which files of a directory may have changed, so that a read does not stat every file. The inotify queue is
//! drained synchronously on each read, so an earlier edit is never missed.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::Path;

#[derive(Default)]
pub struct DirectoryWatcher {
    #[cfg(target_os = "linux")]
    queue: Option<std::os::fd::OwnedFd>,
    /// The changed file names, by watch descriptor. A descriptor is absent if its events were lost.
    changed_names: HashMap<i32, HashSet<OsString>>,
}

impl DirectoryWatcher {
    /// Returns the file names that changed since the last call. `None` means that the caller must check every file.
    pub fn take_changed_names(&mut self, descriptor: Option<i32>) -> Option<HashSet<OsString>> {
        #[cfg(target_os = "linux")]
        self.drain_queue();
        self.changed_names.get_mut(&descriptor?).map(std::mem::take)
    }

    pub fn remove_watch(&mut self, descriptor: i32) {
        #[cfg(target_os = "linux")]
        if let Some(queue) = &self.queue {
            // The call fails if the kernel already removed the watch, as it does when the directory is deleted.
            let _ = rustix::fs::inotify::remove_watch(queue, descriptor);
        }
        self.changed_names.remove(&descriptor);
    }

    #[cfg(not(target_os = "linux"))]
    pub fn add_directory(&mut self, _: &Path) -> Option<i32> {
        None
    }

    #[cfg(target_os = "linux")]
    pub fn add_directory(&mut self, directory: &Path) -> Option<i32> {
        use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
        // If inotify fails, the result is `None`, and the caller checks every file on each read.
        self.queue = self.queue.take().or_else(|| inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok());
        let events = WatchFlags::MODIFY
            | WatchFlags::ATTRIB
            | WatchFlags::CREATE
            | WatchFlags::DELETE
            | WatchFlags::MOVE
            | WatchFlags::MOVE_SELF
            | WatchFlags::DELETE_SELF;
        let descriptor = inotify::add_watch(self.queue.as_ref()?, directory, events).ok()?;
        self.changed_names.insert(descriptor, HashSet::new());
        Some(descriptor)
    }

    #[cfg(target_os = "linux")]
    fn drain_queue(&mut self) {
        use std::os::unix::ffi::OsStrExt;
        let Some(queue) = &self.queue else { return };
        let mut buffer = [std::mem::MaybeUninit::uninit(); 4096];
        let mut events = rustix::fs::inotify::Reader::new(queue, &mut buffer);
        while let Ok(event) = events.next() {
            match (event.file_name(), self.changed_names.get_mut(&event.wd())) {
                (Some(name), Some(names)) => _ = names.insert(std::ffi::OsStr::from_bytes(name.to_bytes()).into()),
                // The queue overflowed.
                _ if event.wd() < 0 => self.changed_names.clear(),
                _ => _ = self.changed_names.remove(&event.wd()),
            }
        }
    }
}
