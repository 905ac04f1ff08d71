//! The providers that the `SignIn` service supports.

/// A provider with an OAuth sign-in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignInProvider {
    ChatGpt,
    OpenRouter,
}

impl SignInProvider {
    /// Ignores letter case, as provider names do everywhere.
    pub fn from_name(name: &str) -> Option<Self> {
        [Self::ChatGpt, Self::OpenRouter].into_iter().find(|provider| provider.name().eq_ignore_ascii_case(name))
    }

    /// The name of its preset.
    pub const fn name(self) -> &'static str {
        match self {
            Self::ChatGpt => "chatgpt",
            Self::OpenRouter => "openrouter",
        }
    }
}
