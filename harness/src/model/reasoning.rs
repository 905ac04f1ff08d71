//! Reasoning levels, and the choice among those that a model accepts.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The amount of reasoning that a model does before it answers, from least to greatest.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[expect(missing_docs, reason = "the variants are an ordered scale")]
pub enum Reasoning {
    Off,
    Minimal,
    Low,
    Medium,
    High,
    Xhigh,
    Max,
}

impl Reasoning {
    /// Every level, in ascending order.
    pub const ALL: [Self; 7] = [Self::Off, Self::Minimal, Self::Low, Self::Medium, Self::High, Self::Xhigh, Self::Max];

    /// The level as settings and commands name it.
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// The level as providers' `effort` fields name it.
    pub(super) fn as_effort(self) -> &'static str {
        if self == Self::Off { "none" } else { self.as_str() }
    }

    /// The level as a number of tokens, for models that take no effort.
    pub(super) fn to_token_budget(self) -> u64 {
        match self {
            Self::Off => 0,
            Self::Minimal => 1024,
            Self::Low => 2048,
            Self::Medium => 8192,
            Self::High | Self::Xhigh | Self::Max => 16_000,
        }
    }

    /// Returns the lowest of `levels` that is at least `self`, else the highest. `None` if `levels` is empty.
    pub(super) fn clamp_to(self, levels: &[Self]) -> Option<Self> {
        let levels = levels.iter().copied();
        levels.clone().filter(|level| *level >= self).min().or(levels.max())
    }
}

#[cfg(test)]
mod tests {
    use super::Reasoning::{High, Low, Max, Medium, Off};

    #[test]
    fn an_unsupported_level_becomes_the_next_higher_one_or_else_the_highest() {
        let clamped = [Off, Medium, High, Max].map(|level| level.clamp_to(&[Low, High]));
        assert_eq!(clamped, [Some(Low), Some(High), Some(High), Some(High)]);
        assert_eq!(High.clamp_to(&[]), None);
    }
}
