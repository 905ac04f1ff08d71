//! The format of `credentials.json`: for each provider, an API key or an OAuth account.

use std::collections::BTreeMap;

use agentd_harness::model::ApiKey;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// By provider name.
pub type Credentials = BTreeMap<String, Credential>;

/// Untagged, because release 0.1.0 stored each key as a bare string. No type here is `Debug`, since they hold secrets.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Credential {
    Key(String),
    Account(Box<Account>),
}

/// An OAuth registration. It outlives a logout, because the next sign-in must present the same ids.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Account {
    /// Identifies this installation. Not a secret.
    pub host_id: String,
    pub client: Option<Registration>,
    /// The `sub` claim of the last verified ID token.
    pub subject: Option<String>,
    pub tokens: Option<Tokens>,
    /// `None` until the user has answered.
    pub unattended_consent: Option<Consent>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Registration {
    /// The server that issued `client_id`. The refresh token goes only there, whatever the settings say later.
    pub auth_url: String,
    pub client_id: String,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tokens {
    pub access_token: String,
    pub refresh_token: String,
    /// From this time on, a request refreshes the tokens first.
    pub refresh_at: Timestamp,
    pub expires_at: Timestamp,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Consent {
    pub is_allowed: bool,
    pub answered_at: Timestamp,
}

impl Credential {
    /// Returns the key or access token, or `None` for an account that is signed out.
    pub fn get_key(&self) -> Option<ApiKey> {
        match self {
            Self::Key(key) => Some(ApiKey::new(key)),
            Self::Account(account) => account.tokens.as_ref().map(|tokens| ApiKey::new(&tokens.access_token)),
        }
    }

    /// Returns every value that must be masked.
    pub fn list_secrets(&self) -> Vec<ApiKey> {
        match self {
            Self::Key(key) => vec![ApiKey::new(key)],
            Self::Account(account) => account.tokens.iter().flat_map(Tokens::list_secrets).collect(),
        }
    }
}

impl Account {
    pub fn new() -> Self {
        let host_id = uuid::Uuid::new_v4().urn().to_string();
        Self { host_id, client: None, subject: None, tokens: None, unattended_consent: None }
    }
}

impl Tokens {
    pub fn list_secrets(&self) -> [ApiKey; 2] {
        [ApiKey::new(&self.access_token), ApiKey::new(&self.refresh_token)]
    }
}
