//! The Linux backend, which translates a [`SandboxPolicy`] into Landlock rules.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;

use landlock::{
    ABI, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetError, RulesetStatus, Scope,
};
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

use crate::SandboxPolicy;

/// Earlier versions let a sandboxed process truncate any file.
const MIN_ABI: ABI = ABI::V3;
const WRITABLE_DEVICES: [&str; 8] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/ptmx", "/dev/pts"];
const MAX_CACHED_RULESETS: usize = 8;

/// An inode number, and a change time in seconds and nanoseconds. `None` if the path is inaccessible.
type PathFingerprint = Option<(u64, i64, i64)>;

struct CachedRuleset {
    policy: SandboxPolicy,
    fingerprints: Vec<PathFingerprint>,
    ruleset: RulesetCreated,
}

pub fn is_available() -> bool {
    static IS_AVAILABLE: LazyLock<bool> = LazyLock::new(|| {
        let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
        ruleset.handle_access(AccessFs::from_write(MIN_ABI)).and_then(Ruleset::create).is_ok()
    });
    *IS_AVAILABLE
}

/// Irreversibly restricts the calling thread and its future descendants.
/// This runs between `fork` and `exec`, so the error carries no cause, which would need an allocation.
pub fn restrict_thread(ruleset: RulesetCreated) -> io::Result<()> {
    match ruleset.restrict_self() {
        Ok(status) if status.ruleset != RulesetStatus::NotEnforced => Ok(()),
        _ => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

/// Prevents the calling thread and its descendants from reaching other processes by signal or abstract socket, if the
/// kernel supports Landlock scopes.
pub fn restrict_ipc_scope() -> io::Result<()> {
    // Every Landlock layer denies moving files between directories unless it has a rule that allows it.
    let refer_rule = PathBeneath::new(fs::File::open("/")?, AccessFs::Refer);
    let scoped = Ruleset::default().scope(Scope::Signal | Scope::AbstractUnixSocket);
    let ruleset = scoped.and_then(|ruleset| ruleset.handle_access(AccessFs::Refer)?.create()?.add_rule(refer_rule));
    ruleset.and_then(RulesetCreated::restrict_self).map(drop).map_err(io::Error::other)
}

/// Returns the ruleset for `policy`. Hiding a file needs a rule for every sibling of each of its ancestors, so a
/// ruleset is cached until the fingerprint of one of its paths changes.
pub fn get_ruleset(policy: &SandboxPolicy) -> io::Result<RulesetCreated> {
    static CACHE: Mutex<Vec<CachedRuleset>> = Mutex::new(Vec::new());
    let fingerprints = read_fingerprints(policy);
    let is_current = |cached: &&CachedRuleset| cached.policy == *policy && cached.fingerprints == fingerprints;
    if let Some(cached) = CACHE.lock().iter().find(is_current) {
        return cached.ruleset.try_clone();
    }
    let ruleset = build_ruleset(policy).map_err(io::Error::other)?;
    let mut cache = CACHE.lock();
    cache.retain(|cached| cached.policy != *policy);
    cache.insert(0, CachedRuleset { policy: policy.clone(), fingerprints, ruleset: ruleset.try_clone()? });
    cache.truncate(MAX_CACHED_RULESETS);
    Ok(ruleset)
}

/// Returns the inode of each granted path, and the inode and change time of each ancestor of the hidden file.
fn read_fingerprints(policy: &SandboxPolicy) -> Vec<PathFingerprint> {
    let granted_paths = policy.writable_paths.iter().chain(&policy.socket_paths);
    let granted_fingerprints = granted_paths.map(|path| Some((path.metadata().ok()?.ino(), 0, 0)));
    let ancestors = policy.hidden_file.iter().flat_map(|path| path.ancestors().skip(1));
    let ancestor_fingerprints = ancestors.map(|directory| {
        let metadata = directory.metadata().ok()?;
        Some((metadata.ino(), metadata.ctime(), metadata.ctime_nsec()))
    });
    granted_fingerprints.chain(ancestor_fingerprints).collect()
}

fn build_ruleset(policy: &SandboxPolicy) -> Result<RulesetCreated, RulesetError> {
    let read_access = BitFlags::from(AccessFs::ReadFile);
    let connect_access = BitFlags::from(AccessFs::ResolveUnix);
    let write_access = AccessFs::from_write(MIN_ABI);
    let mut ruleset = Ruleset::default().handle_access(write_access | read_access | connect_access)?.create()?;
    let mut allow_path = |path: &Path, access: BitFlags<AccessFs>, flags: OFlags| {
        // A missing path needs no rule. With `NOFOLLOW`, a rule on a symbolic link grants nothing.
        let Ok(file) = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC | flags, Mode::empty()) else {
            return Ok(());
        };
        (&mut ruleset).add_rule(PathBeneath::new(file, access)).map(drop)
    };
    // Creating a device file would bypass every other rule.
    let modify_access = write_access & !(AccessFs::MakeChar | AccessFs::MakeBlock) | read_access;
    for path in &policy.writable_paths {
        allow_path(path, modify_access, OFlags::NOFOLLOW)?;
    }
    for path in WRITABLE_DEVICES {
        allow_path(Path::new(path), AccessFs::WriteFile | AccessFs::Truncate, OFlags::empty())?;
    }
    for path in &policy.socket_paths {
        allow_path(path, connect_access, OFlags::empty())?;
    }
    let Some(hidden_file) = &policy.hidden_file else {
        allow_path(Path::new("/"), read_access, OFlags::empty())?;
        return Ok(ruleset);
    };
    for (excluded_path, directory) in hidden_file.ancestors().zip(hidden_file.ancestors().skip(1)) {
        // The entries of a directory that cannot be listed get no rule, and so stay unreadable.
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            // The hidden file is replaced by renaming a sibling dotfile, and a rule follows its inode through a rename.
            let is_possible_replacement =
                excluded_path == hidden_file && entry.file_name().as_encoded_bytes().starts_with(b".");
            if entry.path() != excluded_path && !is_possible_replacement {
                allow_path(&entry.path(), read_access, OFlags::NOFOLLOW)?;
            }
        }
    }
    Ok(ruleset)
}
