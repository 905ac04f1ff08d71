//! `agent trust`: accepts a project's guarded settings, policy changes and extensions together.

use std::path::Path;
use std::sync::Arc;

use agentd_harness_state::policy::PolicyStore;
use agentd_proto::Home;
use serde_json::{Map, Value};

use crate::features::extension_host;
use crate::{Result, config};

pub struct TrustService {
    pub home: Home,
    pub policies: Arc<PolicyStore>,
}

/// What trusting a project accepts.
pub struct TrustReport {
    pub guarded_settings: Map<String, Value>,
    /// The changes to policies and extensions, as sentences.
    pub changes: Vec<String>,
}

impl TrustService {
    /// Blocks. With `is_dry_run`, nothing is accepted.
    pub fn trust_project(&self, root: &Path, is_dry_run: bool) -> Result<TrustReport> {
        let guarded_settings = config::read_guarded_settings(&self.home, root)?;
        let mut changes = self.policies.get_policy_set(root)?.untrusted_changes.clone();
        let extensions = extension_host::list_untrusted_extensions(&self.home, root)?;
        changes.extend(extensions.iter().map(|path| format!("running the extension {}, unconfined", path.display())));
        if !is_dry_run {
            if !extensions.is_empty() {
                extension_host::trust_extensions(&self.home, root)?;
            }
            config::trust_settings(&self.home, root, guarded_settings.clone())?;
            self.policies.trust_project(root)?;
        }
        Ok(TrustReport { guarded_settings, changes })
    }
}
