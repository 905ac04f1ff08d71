//! Computes the paths that a sandboxed tool may write to and connect to.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use agentd_harness::Workspace;
use agentd_harness::confine::{Permissions, SandboxPolicy};
use agentd_harness_state::files;

use super::{EffectivePermissions, Permits};

/// Each entry holds a program, the variable that overrides its base directory, the default base directory, and the
/// cache subdirectories. Directories of executables and of configuration are deliberately excluded.
const BUILD_CACHES: [(&str, &str, &str, &[&str]); 17] = [
    ("cargo", "CARGO_HOME", "~/.cargo", &["registry", "git"]),
    ("npm", "npm_config_cache", "~/.npm", &[""]),
    ("pnpm", "XDG_DATA_HOME", "~/.local/share", &["pnpm/store"]),
    ("pnpm", "XDG_CACHE_HOME", "~/.cache", &["pnpm"]),
    ("yarn", "XDG_CACHE_HOME", "~/.cache", &["yarn"]),
    ("yarn", "", "~/.yarn", &["berry/cache", "berry/metadata", "berry/index"]),
    ("node", "XDG_CACHE_HOME", "~/.cache", &["node-gyp"]),
    ("bun", "", "~/.bun", &["install/cache"]),
    ("deno", "XDG_CACHE_HOME", "~/.cache", &["deno"]),
    ("pip", "XDG_CACHE_HOME", "~/.cache", &["pip"]),
    ("uv", "XDG_CACHE_HOME", "~/.cache", &["uv"]),
    ("go", "XDG_CACHE_HOME", "~/.cache", &["go-build"]),
    ("go", "GOPATH", "~/go", &["pkg"]),
    ("ccache", "XDG_CACHE_HOME", "~/.cache", &["ccache"]),
    ("sccache", "XDG_CACHE_HOME", "~/.cache", &["sccache"]),
    ("mvn", "", "~/.m2", &["repository"]),
    ("gradle", "GRADLE_USER_HOME", "~/.gradle", &["caches", "daemon", "native"]),
];
const CARGO_LOCK_FILES: [&str; 3] = [".package-cache", ".package-cache-mutate", ".global-cache"];
/// The sockets that resolve host names and user names.
const SYSTEM_SOCKETS: [&str; 5] =
    ["/run/nscd", "/run/systemd/resolve", "/run/systemd/userdb", "/run/avahi-daemon", "/var/lib/sss/pipes"];

/// The host program's own files. The paths contain no symbolic link.
pub struct ProtectedPaths {
    /// Directories in which no sandboxed process may write.
    pub directories: Vec<PathBuf>,
    /// The file that no sandboxed process may read.
    pub credentials_file: PathBuf,
    /// The host program's socket, which sandboxed processes may connect to.
    pub socket: PathBuf,
}

impl ProtectedPaths {
    pub(super) fn contains(&self, path: &Path) -> bool {
        self.directories.iter().any(|directory| path.starts_with(directory))
    }

    fn has_directory_under(&self, path: &Path) -> bool {
        self.directories.iter().any(|directory| directory.starts_with(path))
    }

    /// Returns the parts of `root` that may be made writable. If `root` contains a protected directory, its children
    /// are granted individually, except symbolic links and dotfiles, where programs keep their configuration.
    fn list_grantable_paths(&self, root: PathBuf) -> Vec<PathBuf> {
        if self.contains(&root) {
            return Vec::new();
        }
        if !self.has_directory_under(&root) {
            return vec![root];
        }
        // An entry that cannot be listed is not granted.
        let entries = fs::read_dir(root).into_iter().flatten().flatten();
        let visible_entries = entries
            .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".") && !entry.path().is_symlink());
        visible_entries.flat_map(|entry| self.list_grantable_paths(entry.path())).collect()
    }
}

impl Permits {
    pub(super) fn build_policy(&self, workspace: &Workspace, effective: &EffectivePermissions) -> SandboxPolicy {
        let EffectivePermissions { scope, settings, .. } = effective;
        let protected = &self.protected_paths;
        let mut policy = SandboxPolicy {
            hidden_file: Some(protected.credentials_file.clone()),
            socket_paths: vec![protected.socket.clone()],
            ..SandboxPolicy::default()
        };
        policy.socket_paths.extend(SYSTEM_SOCKETS.map(PathBuf::from));
        if scope.permissions == Permissions::ReadOnly {
            return policy;
        }
        let resolve_paths =
            |paths: &[String]| paths.iter().map(|path| workspace.resolve_path(path)).collect::<Vec<_>>();
        // If a symbolic link has replaced the recorded project root, following it would grant an arbitrary target.
        let is_project_canonical = scope.project.canonicalize().is_ok_and(|canonical| canonical == scope.project);
        if is_project_canonical {
            policy.writable_paths.extend(protected.list_grantable_paths(scope.project.clone()));
        }
        policy.socket_paths.extend(policy.writable_paths.iter().filter(|path| path.is_dir()).cloned());
        policy.socket_paths.extend(resolve_paths(&settings.sockets));
        policy.socket_paths.extend(workspace.get_variable("SSH_AUTH_SOCK").map(PathBuf::from));

        let mut extra_paths = match &settings.caches {
            Some(caches) => resolve_paths(caches),
            None => self.default_caches.get_or_init(|| prepare_default_caches(workspace)).clone(),
        };
        extra_paths.extend(resolve_paths(&settings.writable));
        if is_project_canonical {
            extra_paths.extend(
                files::find_external_git_directories(&scope.project).map(|(common_directory, _)| common_directory),
            );
        }
        let canonical_paths: Vec<_> =
            extra_paths.iter().filter_map(|path| canonicalize_ungranted_path(path, &policy.writable_paths)).collect();
        policy.writable_paths.extend(canonical_paths.into_iter().flat_map(|path| protected.list_grantable_paths(path)));

        let temporary_directories =
            [workspace.get_variable("TMPDIR").unwrap_or("/tmp"), "/tmp", "/var/tmp", "/dev/shm"];
        for (index, directory) in temporary_directories.into_iter().enumerate() {
            let canonical = canonicalize_ungranted_path(Path::new(directory), &policy.writable_paths);
            match canonical.filter(|directory| !protected.contains(directory)) {
                Some(directory) if !protected.has_directory_under(&directory) => policy.writable_paths.push(directory),
                Some(directory) if index == 0 => policy.temporary_directory = create_private_directory(&directory),
                _ => {}
            }
        }
        policy.writable_paths.extend(policy.temporary_directory.clone());
        policy
    }
}

/// Returns the canonical form of `path`, or `None` if `path` is inaccessible or inside `writable_paths`. A path inside
/// `writable_paths` is already granted, and a tool could have replaced it with a symbolic link to any target.
fn canonicalize_ungranted_path(path: &Path, writable_paths: &[PathBuf]) -> Option<PathBuf> {
    if writable_paths.iter().any(|writable| path.starts_with(writable)) {
        return None;
    }
    path.canonicalize().ok()
}

/// Returns the default build caches. A rule needs an existing path, so the caches of installed programs are created.
fn prepare_default_caches(workspace: &Workspace) -> Vec<PathBuf> {
    let search_path: Vec<_> = workspace.get_variable("PATH").unwrap_or_default().split(':').map(Path::new).collect();
    let mut caches =
        Vec::from_iter(workspace.get_variable("CARGO_TARGET_DIR").map(|path| workspace.resolve_path(path)));
    if workspace.get_variable("HOME").is_none() {
        return caches;
    }
    for (program, variable, default_directory, subdirectories) in BUILD_CACHES {
        let base_directory = workspace.resolve_path(workspace.get_variable(variable).unwrap_or(default_directory));
        for cache in subdirectories.iter().map(|name| base_directory.join(name)) {
            if !cache.exists()
                && search_path.iter().any(|directory| directory.join(program).is_file())
                && let Err(error) = fs::create_dir_all(&cache)
            {
                tracing::debug!(path = %cache.display(), %error, "cannot create a build cache directory");
            }
            if cache.exists() {
                caches.push(cache);
            }
        }
        if program == "cargo" && base_directory.exists() {
            // Cargo needs writable lock files to serialize concurrent builds.
            for lock_file in CARGO_LOCK_FILES.map(|name| base_directory.join(name)) {
                if lock_file.exists() || fs::File::create_new(&lock_file).is_ok() {
                    caches.push(lock_file);
                }
            }
        }
    }
    caches
}

/// Creates a per-user subdirectory of `parent`, a temporary directory that cannot be granted whole.
fn create_private_directory(parent: &Path) -> Option<PathBuf> {
    let uid = rustix::process::getuid().as_raw();
    let directory = parent.join(format!("agentd-tmp-{uid}"));
    // The directory may already exist. The ownership check below covers every failure.
    let _ = DirBuilder::new().mode(0o700).create(&directory);
    directory.symlink_metadata().is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == uid).then_some(directory)
}
