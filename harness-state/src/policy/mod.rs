//! Policies are rules that match the text of a tool call. They execute no code.

mod engine;
mod file;
mod layers;
mod pattern;
mod store;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub use engine::{Engine, Match};
pub use file::{Diagnostic, PolicyFile, SkillPrompt, Target};
pub use layers::{Layer, PolicySet};
pub use pattern::Pattern;
pub use store::{Grant, PolicyStore, add_local_ignore_rule};

/// One policy, in the form that a policy file uses.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Policy {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tools: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub require: Option<Requirement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paths: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pattern: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patterns: Option<Vec<String>>,
    #[serde(default)]
    pub action: Action,
    #[serde(default)]
    pub reason: String,
}

/// An additional pattern that must match for the policy to apply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Requirement {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    pub pattern: String,
}

/// The effect of a matching policy. The variants are ordered from the least to the most strict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Observe,
    Confirm,
    #[default]
    Block,
}

impl Action {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Observe => "observe",
            Self::Confirm => "confirm",
            Self::Block => "block",
        }
    }
}

impl Policy {
    pub fn iter_patterns(&self) -> impl Iterator<Item = &String> {
        self.pattern.iter().chain(self.patterns.iter().flatten())
    }

    /// Returns whether this policy has the same name as `other`, and is provably at least as strict.
    pub fn subsumes(&self, other: &Self) -> bool {
        let is_superset = |superset: &Option<Vec<String>>, subset: &Option<Vec<String>>| {
            superset.as_ref().is_none_or(|superset| {
                subset.as_ref().is_some_and(|subset| subset.iter().all(|item| superset.contains(item)))
            })
        };
        self.name == other.name
            && self.action >= other.action
            && is_superset(&self.tools, &other.tools)
            && is_superset(&self.paths, &other.paths)
            && (self.require.is_none() || self.require == other.require)
            && other.iter_patterns().all(|pattern| self.iter_patterns().any(|own_pattern| own_pattern == pattern))
    }
}
