//! Loads policy files, and stores their trust state, grants and hit counts in the state directory. Each use checks the
//! files' fingerprints, so an edit applies to the next tool call.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::layers::{AcceptedPolicies, resolve_policies};
use super::{Diagnostic, Engine, Layer, PolicyFile, PolicySet};
use crate::files::{self, FileFingerprint};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_CACHED_PROJECTS: usize = 64;
const FILE_LAYERS: [Layer; 4] = [Layer::User, Layer::UserLocal, Layer::Project, Layer::ProjectLocal];
const LOCAL_FILE_NAME: &str = "harness.local.json";

static BUILT_IN: LazyLock<PolicyFile> = LazyLock::new(|| {
    let text = include_str!("built-in.json");
    jsonc_parser::parse_to_serde_value(text, &Default::default()).expect("a test parses the built-in policies")
});

/// The policies of every project.
pub struct PolicyStore {
    user_dir: PathBuf,
    state_dir: PathBuf,
    /// The cached policies, by project root. The lock also serializes writes to the state directory.
    cache: Mutex<HashMap<PathBuf, CacheEntry>>,
}

type CacheEntry = ([Option<FileFingerprint>; 4], Arc<PolicySet>);

/// A tool call that the user has permanently allowed in one project.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub id: String,
    /// The key that identifies the exact call and the approval that it required.
    #[serde(rename = "covers")]
    pub call_key: String,
}

/// The stored state of one layer. These fields define the stored format.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct LayerRecord {
    #[serde(rename = "lastGood")]
    last_valid: Option<PolicyFile>,
    accepted: AcceptedPolicies,
}

impl PolicyStore {
    pub fn new(user_dir: impl Into<PathBuf>, state_dir: impl Into<PathBuf>) -> Self {
        Self { user_dir: user_dir.into(), state_dir: state_dir.into(), cache: Mutex::default() }
    }

    pub fn get_file_path(&self, root: &Path, layer: Layer) -> PathBuf {
        let directory = if layer >= Layer::Project { root.join(".agent") } else { self.user_dir.clone() };
        directory.join(if matches!(layer, Layer::UserLocal | Layer::ProjectLocal) {
            LOCAL_FILE_NAME
        } else {
            "harness.json"
        })
    }

    pub fn get_policy_set(&self, root: &Path) -> io::Result<Arc<PolicySet>> {
        let fingerprints = FILE_LAYERS.map(|layer| FileFingerprint::read(&self.get_file_path(root, layer)));
        let mut cache = self.cache.lock();
        if let Some((_, rules)) = cache.get(root).filter(|(cached, _)| *cached == fingerprints) {
            return Ok(rules.clone());
        }
        let rules = self.load_policy_set(root, &cache, |_, _, _| {})?;
        if cache.len() >= MAX_CACHED_PROJECTS {
            cache.clear();
        }
        cache.insert(root.into(), (fingerprints, rules.clone()));
        Ok(rules)
    }

    /// Trusts the current content of the project's policy files.
    pub fn trust_project(&self, root: &Path) -> io::Result<()> {
        self.update_accepted(root, |_, current, accepted| {
            *accepted = AcceptedPolicies { trusted: current.clone(), added: Vec::new() }
        })
    }

    /// Trusts the current state of the policies `names` in `layer`, including their absence. The daemon calls it after
    /// its own writes.
    pub fn trust_names(&self, root: &Path, layer: Layer, names: &[String]) -> io::Result<()> {
        self.update_accepted(root, |changed_layer, current, accepted| {
            if changed_layer == layer {
                accepted.added.retain(|policy| !names.contains(&policy.name));
                accepted.trusted.policies.retain(|policy| !names.contains(&policy.name));
                accepted.accept_restrictions(current);
            }
        })
    }

    pub fn list_grants(&self, root: &Path) -> io::Result<Vec<Grant>> {
        read_record(&self.get_record_path(root, "grants"))
    }

    pub fn has_grant(&self, root: &Path, call_key: &str) -> io::Result<bool> {
        Ok(self.list_grants(root)?.iter().any(|grant| grant.call_key == call_key))
    }

    pub fn add_grant(&self, root: &Path, call_key: &str) -> io::Result<Grant> {
        let grant = Grant { id: files::compute_digest(call_key.as_bytes())[..8].into(), call_key: call_key.into() };
        self.update_record(root, "grants", |grants: &mut Vec<Grant>| {
            grants.retain(|other| *other != grant);
            grants.push(grant.clone());
        })?;
        Ok(grant)
    }

    /// Removes and returns the grants with this `id`.
    pub fn revoke_grant(&self, root: &Path, id: &str) -> io::Result<Vec<Grant>> {
        self.update_record(root, "grants", |grants: &mut Vec<Grant>| {
            grants.extract_if(.., |grant| grant.id == id).collect()
        })
    }

    /// Returns the number of matches in the project, by policy name.
    pub fn get_hit_counts(&self, root: &Path) -> io::Result<BTreeMap<String, u64>> {
        read_record(&self.get_record_path(root, "hits"))
    }

    pub fn record_hits<'a>(&self, root: &Path, names: impl Iterator<Item = &'a str>) -> io::Result<()> {
        self.update_record(root, "hits", |hits: &mut BTreeMap<String, u64>| {
            for name in names {
                *hits.entry(name.into()).or_default() += 1;
            }
        })
    }

    fn update_accepted(
        &self,
        root: &Path,
        apply_change: impl Fn(Layer, &PolicyFile, &mut AcceptedPolicies),
    ) -> io::Result<()> {
        let mut cache = self.cache.lock();
        cache.remove(root);
        self.load_policy_set(root, &cache, apply_change).map(drop)
    }

    fn load_policy_set(
        &self,
        root: &Path,
        cache: &HashMap<PathBuf, CacheEntry>,
        apply_change: impl Fn(Layer, &PolicyFile, &mut AcceptedPolicies),
    ) -> io::Result<Arc<PolicySet>> {
        let mut diagnostics = Vec::new();
        let mut is_incomplete = false;
        let mut layers = Vec::new();
        for layer in FILE_LAYERS {
            let record_path =
                self.get_record_path(if layer >= Layer::Project { root } else { Path::new("") }, layer.as_str());
            let path = self.get_file_path(root, layer);
            let before = read_record::<LayerRecord>(&record_path)?;
            let mut layer_record = before.clone();
            match read_policy_file(&path, before.last_valid.is_some()) {
                Ok(None) => layer_record.last_valid = None,
                Ok(Some((file, problems))) => {
                    layer_record.last_valid = Some(file);
                    diagnostics.extend(problems);
                }
                Err(Diagnostic { message, file, line }) => {
                    is_incomplete |= before.last_valid.is_none();
                    let fallback = if before.last_valid.is_some() {
                        "its last good version stays in force"
                    } else {
                        "calls that change things need confirmation"
                    };
                    diagnostics.push(Diagnostic {
                        file,
                        line,
                        message: format!("{message} (until that is fixed, {fallback})"),
                    });
                }
            }
            let current = layer_record.last_valid.clone().unwrap_or_default();
            if layer >= Layer::Project {
                layer_record.accepted.accept_restrictions(&current);
                apply_change(layer, &current, &mut layer_record.accepted);
            }
            if layer_record != before {
                self.write_record(&record_path, &layer_record)?;
            }
            layers.push((layer, current, layer_record.accepted));
        }
        ignore_local_file(&self.get_file_path(root, Layer::ProjectLocal));
        let user_layers = [(Layer::BuiltIn, &*BUILT_IN), (Layer::User, &layers[0].1), (Layer::UserLocal, &layers[1].1)];
        let project: Vec<_> =
            layers[2..].iter().map(|(layer, current, accepted)| (*layer, current, accepted)).collect();
        let (policies, untrusted) = resolve_policies(&user_layers, &project);
        let files = layers.iter().flat_map(|(_, current, accepted)| [current, &accepted.trusted]).chain([&*BUILT_IN]);
        let defined_names =
            files.flat_map(|file| file.policies.iter().map(|policy| &policy.name).chain(&file.disabled));
        let names = defined_names.chain(policies.iter().map(|(_, policy)| &policy.name)).cloned().collect();
        let skill_prompts = layers.into_iter().flat_map(|(_, file, _)| file.skill_prompts).collect();
        // Most projects define no policies, so they can share one compiled engine.
        let cached_engine =
            cache.values().find(|(_, rules)| rules.policies == policies).map(|(_, rules)| rules.engine.clone());
        let engine =
            cached_engine.unwrap_or_else(|| Arc::new(Engine::new(policies.iter().map(|(_, policy)| policy.clone()))));
        Ok(Arc::new(PolicySet {
            names,
            policies,
            engine,
            skill_prompts,
            diagnostics,
            untrusted_changes: untrusted,
            is_incomplete,
        }))
    }

    fn get_record_path(&self, root: &Path, kind: &str) -> PathBuf {
        let owner = if root.is_empty() { "own".into() } else { files::compute_project_key(root) };
        self.state_dir.join(format!("{owner}.{kind}.json"))
    }

    fn update_record<T: Serialize + DeserializeOwned + Default, R>(
        &self,
        root: &Path,
        kind: &str,
        apply_change: impl FnOnce(&mut T) -> R,
    ) -> io::Result<R> {
        let _guard = self.cache.lock();
        let record_path = self.get_record_path(root, kind);
        let mut value = read_record(&record_path)?;
        let result = apply_change(&mut value);
        self.write_record(&record_path, &value).map(|()| result)
    }

    fn write_record(&self, record_path: &Path, value: &impl Serialize) -> io::Result<()> {
        files::create_private_dir(&self.state_dir)?;
        files::replace_file(record_path, &serde_json::to_vec_pretty(value)?)
    }
}

fn read_record<T: DeserializeOwned + Default>(path: &Path) -> io::Result<T> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        result => serde_json::from_slice(&result?).map_err(|error| {
            io::Error::other(format!("{} is damaged ({error}); restore or delete it", path.display()))
        }),
    }
}

/// Returns `None` if there is no file. An empty file is an error if `has_previous_version`, because it probably results
/// from an incomplete write.
fn read_policy_file(
    path: &Path,
    has_previous_version: bool,
) -> Result<Option<(PolicyFile, Vec<Diagnostic>)>, Diagnostic> {
    let text = match path.metadata() {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        Ok(metadata) if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES => {
            Err("it must be a regular file of at most 1 MiB".into())
        }
        Ok(metadata) if metadata.len() == 0 && has_previous_version => {
            Err("it is empty; write {} in it, or delete it, to have no policies".into())
        }
        Ok(metadata) if metadata.len() == 0 => return Ok(None),
        _ => fs::read_to_string(path).map_err(|error| format!("{error}; save it as readable UTF-8 text")),
    };
    PolicyFile::parse(path, &text.map_err(|message| Diagnostic { file: path.into(), line: None, message })?).map(Some)
}

/// Adds the local policy file to `.gitignore`, on a best-effort basis. Symbolic links are not followed, because they
/// can point outside the project.
fn ignore_local_file(local_path: &Path) {
    let ignore_path = local_path.with_file_name(".gitignore");
    let is_regular_or_missing = ignore_path.symlink_metadata().map_or(true, |file| file.is_file());
    if !local_path.exists() || !is_regular_or_missing || local_path.parent().is_some_and(Path::is_symlink) {
        return;
    }
    if let Ok(before) = files::read_text(&ignore_path)
        && let after = add_local_ignore_rule(before.as_deref())
        && before.as_ref() != Some(&after)
        && let Err(error) = files::replace_keeping_mode(&ignore_path, after.as_bytes())
    {
        tracing::debug!(path = %ignore_path.display(), %error, "cannot add the local policy file to .gitignore");
    }
}

/// Returns the content of `.agent/.gitignore` that ignores the local policy file, given the current `text`.
pub fn add_local_ignore_rule(text: Option<&str>) -> String {
    match text {
        Some(text) if text.lines().any(|line| line.trim().trim_start_matches('/') == LOCAL_FILE_NAME) => text.into(),
        Some(text) => format!("{text}\n/{LOCAL_FILE_NAME}\n"),
        None => format!("/.gitignore\n/{LOCAL_FILE_NAME}\n"),
    }
}
