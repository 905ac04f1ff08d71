//! Resolves the effective policies from the policy files and the project changes that the user has trusted. It performs
//! no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Diagnostic, Engine, Policy, PolicyFile, SkillPrompt};

/// The source of a policy. The variants are ordered from the outermost to the innermost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layer {
    BuiltIn,
    User,
    UserLocal,
    Project,
    ProjectLocal,
}

/// The effective policies of one project.
pub struct PolicySet {
    pub policies: Vec<(Layer, Policy)>,
    /// Every name that any layer defines or disables.
    pub names: BTreeSet<String>,
    pub engine: Arc<Engine>,
    pub skill_prompts: BTreeMap<String, SkillPrompt>,
    pub diagnostics: Vec<Diagnostic>,
    /// A description of each change that the user has not yet trusted.
    pub untrusted_changes: Vec<String>,
    /// True if a file cannot be parsed and has no earlier valid version, so that its policies are unknown.
    pub is_incomplete: bool,
}

/// The accepted state of a project's policy file. It is stored outside the project.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AcceptedPolicies {
    /// The file as the user last trusted it.
    pub trusted: PolicyFile,
    /// The policies that took effect after that. They only add restrictions.
    pub added: Vec<Policy>,
}

impl Layer {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::BuiltIn => "built-in",
            Self::User => "user",
            Self::UserLocal => "user-local",
            Self::Project => "project",
            Self::ProjectLocal => "project-local",
        }
    }
}

impl AcceptedPolicies {
    /// Accepts the policies in `current` that add restrictions, which need no trust.
    pub fn accept_restrictions(&mut self, current: &PolicyFile) {
        for policy in current.policies.iter().filter(|policy| !current.disabled.contains(&policy.name)) {
            if !self.trusted.policies.contains(policy) && !self.added.contains(policy) {
                self.added.retain(|earlier| !policy.subsumes(earlier));
                self.added.push(policy.clone());
            }
        }
    }
}

/// Returns the effective policies, and a description of each untrusted change. `project` holds the current file and the
/// accepted state of each project layer.
pub fn resolve_policies(
    user_layers: &[(Layer, &PolicyFile)],
    project: &[(Layer, &PolicyFile, &AcceptedPolicies)],
) -> (Vec<(Layer, Policy)>, Vec<String>) {
    let trusted_files =
        user_layers.iter().copied().chain(project.iter().map(|(layer, _, accepted)| (*layer, &accepted.trusted)));
    let (mut policies, disabled) = merge_layers(trusted_files);
    for (layer, _, accepted) in project {
        for policy in accepted.added.iter().filter(|policy| !disabled.contains(&policy.name)) {
            policies.retain(|(_, earlier)| !policy.subsumes(earlier));
            policies.push((*layer, policy.clone()));
        }
    }
    let (requested, to_disable) =
        merge_layers(user_layers.iter().copied().chain(project.iter().map(|(layer, current, _)| (*layer, *current))));
    let is_retained = |policy: &Policy| requested.iter().any(|(_, requested)| requested.subsumes(policy));
    let describe_change = |(layer, Policy { name, .. }): &(Layer, Policy)| {
        let verb = if to_disable.contains(name) {
            "disabling"
        } else if requested.iter().all(|(_, requested)| requested.name != *name) {
            "removing"
        } else {
            "replacing"
        };
        format!("{verb} the {} policy `{name}`", layer.as_str())
    };
    let untrusted: BTreeSet<_> =
        policies.iter().filter(|(_, policy)| !is_retained(policy)).map(describe_change).collect();
    // A project that stops disabling or overriding an outer policy adds a restriction, which needs no trust.
    let restored: Vec<_> = requested
        .into_iter()
        .filter(|(_, requested)| !policies.iter().any(|(_, policy)| policy.subsumes(requested)))
        .collect();
    policies.extend(restored);
    (policies, untrusted.into_iter().collect())
}

/// Returns the merged policies and the disabled names. The innermost definition of a name takes precedence, and any
/// layer can disable a name.
fn merge_layers<'a>(files: impl Iterator<Item = (Layer, &'a PolicyFile)>) -> (Vec<(Layer, Policy)>, BTreeSet<String>) {
    let mut policies: Vec<(Layer, Policy)> = Vec::new();
    let mut disabled = BTreeSet::new();
    for (layer, file) in files {
        policies.retain(|(_, outer)| file.policies.iter().all(|policy| policy.name != outer.name));
        policies.extend(file.policies.iter().map(|policy| (layer, policy.clone())));
        disabled.extend(file.disabled.iter().cloned());
    }
    policies.retain(|(_, policy)| !disabled.contains(&policy.name));
    (policies, disabled)
}
