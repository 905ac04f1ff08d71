//! Tells which paths may have changed since the last scan.
//!
//! The kernel queues an inotify event before the call that caused it returns. Reading the queue at the time of a
//! checkpoint therefore misses nothing, and needs no thread. Where that does not hold, there is no watcher, and every
//! checkpoint scans the whole tree.

#[cfg(target_os = "linux")]
pub(crate) use inotify_backend::Watcher;
#[cfg(not(target_os = "linux"))]
pub(crate) use unsupported::Watcher;

#[cfg(target_os = "linux")]
mod inotify_backend {
    use std::collections::{BTreeSet, HashMap};
    use std::mem::MaybeUninit;
    use std::os::fd::OwnedFd;
    use std::path::Path;
    use std::sync::{Arc, LazyLock};

    use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
    use rustix::io::Errno;

    use crate::path::RelativePath;

    /// ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS, F2FS and bcachefs. Others can change without an event, as NFS does.
    const LOCAL_FILE_SYSTEMS: [u32; 8] =
        [0xef53, 0x5846_5342, 0x9123_683e, 0x0102_1994, 0x794c_7630, 0x2fc1_2fc1, 0xf2f5_2010, 0xca45_1a4e];

    /// A user's programs usually share 128 inotify instances.
    const MAX_WATCHER_COUNT: usize = 32;
    /// Each watcher holds a reference.
    static WATCHER_COUNTER: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

    pub struct Watcher {
        _counter: Arc<()>,
        descriptor: OwnedFd,
        directories: HashMap<i32, RelativePath>,
        local_devices: Vec<u64>,
    }

    impl Watcher {
        /// Returns `None` if too many inotify instances are in use.
        pub fn new() -> Option<Self> {
            if Arc::strong_count(&WATCHER_COUNTER) > MAX_WATCHER_COUNT {
                return None;
            }
            let descriptor = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
            Some(Self {
                _counter: WATCHER_COUNTER.clone(),
                descriptor,
                directories: HashMap::new(),
                local_devices: Vec::new(),
            })
        }

        /// Call it before listing the directory. If it returns false, the watcher is incomplete and must be dropped.
        pub fn watch(&mut self, path: &RelativePath, absolute_path: &Path, device: u64) -> bool {
            if !self.local_devices.contains(&device) {
                if !rustix::fs::statfs(absolute_path).is_ok_and(|fs| LOCAL_FILE_SYSTEMS.contains(&(fs.f_type as u32))) {
                    return false;
                }
                self.local_devices.push(device);
            }
            // `CLOSE_WRITE` reports writes through a memory mapping.
            let flags = WatchFlags::CREATE
                | WatchFlags::DELETE
                | WatchFlags::MOVE
                | WatchFlags::MODIFY
                | WatchFlags::ATTRIB
                | WatchFlags::CLOSE_WRITE
                | WatchFlags::DONT_FOLLOW
                | WatchFlags::EXCL_UNLINK;
            match inotify::add_watch(&self.descriptor, absolute_path, flags) {
                Ok(watch_id) => {
                    self.directories.insert(watch_id, path.clone());
                    true
                }
                // The parent's watch reports a directory that was removed, or whose mode changes.
                Err(error) => matches!(error, Errno::NOENT | Errno::ACCESS),
            }
        }

        /// Returns the paths with events, or `None` if events were lost.
        pub fn take_changed_paths(&mut self) -> Option<BTreeSet<RelativePath>> {
            let mut buffer = [MaybeUninit::uninit(); 16 << 10];
            let mut reader = inotify::Reader::new(&self.descriptor, &mut buffer);
            let mut paths = BTreeSet::new();
            loop {
                let event = match reader.next() {
                    Ok(event) if !event.events().intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::UNMOUNT) => event,
                    Err(Errno::AGAIN) => return Some(paths),
                    _ => return None,
                };
                if event.events().contains(ReadFlags::IGNORED) {
                    // The directory is gone. If it is the root, no parent's watch reports that.
                    paths.extend(self.directories.remove(&event.wd()));
                } else if let Some((directory, name)) = self.directories.get(&event.wd()).zip(event.file_name()) {
                    paths.insert(directory.join(name.to_bytes()));
                }
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod unsupported {
    use std::collections::BTreeSet;
    use std::path::Path;

    use crate::path::RelativePath;

    pub enum Watcher {}

    impl Watcher {
        pub fn new() -> Option<Self> {
            None
        }

        pub fn watch(&mut self, _: &RelativePath, _: &Path, _: u64) -> bool {
            match *self {}
        }

        pub fn take_changed_paths(&mut self) -> Option<BTreeSet<RelativePath>> {
            match *self {}
        }
    }
}
