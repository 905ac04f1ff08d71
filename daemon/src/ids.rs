//! The ids of sessions, jobs and runs, and the accounts that unattended work is charged to.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;

use agentd_harness::PromptOrigin;
use serde::{Deserialize, Serialize};

macro_rules! define_id {
    ($(#[$documentation:meta])* $name:ident) => {
        $(#[$documentation])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(String);

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }

        impl From<String> for $name {
            fn from(text: String) -> Self {
                Self(text)
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl From<$name> for String {
            fn from(id: $name) -> Self {
                id.0
            }
        }
    };
}

define_id! {
    /// Identifies a session for its lifetime, across renames.
    SessionId
}

define_id! {
    /// Identifies a scheduled job.
    JobId
}

/// Identifies one run of a job. Its text is `JOB-NUMBER`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RunId {
    pub job: JobId,
    /// The 1-based sequence number among the job's runs.
    pub number: u64,
}

impl RunId {
    /// Returns the run that sent a prompt directly, if one did.
    pub fn from_origin(origin: &PromptOrigin) -> Option<Self> {
        let PromptOrigin::Job { run, .. } = origin else { return None };
        Self::parse(run)
    }

    /// Returns `None` if `text` is not `JOB-NUMBER`.
    pub fn parse(text: &str) -> Option<Self> {
        let (job, number) = text.rsplit_once('-')?;
        Some(Self { job: job.into(), number: number.parse().ok()? })
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.job, self.number)
    }
}

/// The account that unattended work is charged to. It is stored as text, in the `job` field of origins and records.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[serde(from = "String", into = "String")]
pub enum Account {
    /// The rounds of a `/goal` that no job started.
    #[strum(serialize = "(goal)")]
    Goal,
    /// The child agents and messages of a turn that no job started.
    #[strum(serialize = "(agents)")]
    Agents,
    /// Work that no prompt requested, such as automatic refinement.
    #[strum(serialize = "(background)")]
    Background,
    #[strum(default)]
    Job(JobId),
}

impl Account {
    /// Returns the account of a prompt. `None` if the prompt is attended.
    pub fn from_origin(origin: &PromptOrigin) -> Option<Self> {
        origin.job_id().map(Into::into)
    }

    pub fn as_job_id(&self) -> Option<&JobId> {
        if let Self::Job(id) = self { Some(id) } else { None }
    }
}

impl From<String> for Account {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl From<Account> for String {
    fn from(account: Account) -> Self {
        account.to_string()
    }
}

/// Stores an `Option<SessionId>` as state format 1 does, with empty text for `None`.
pub mod optional_session_id {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::SessionId;

    pub fn serialize<S: Serializer>(id: &Option<SessionId>, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(id.as_deref().unwrap_or_default())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SessionId>, D::Error> {
        Ok(Some(SessionId::deserialize(deserializer)?).filter(|id| !id.is_empty()))
    }
}
