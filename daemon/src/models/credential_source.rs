//! Resolves a provider's key for each request, so that a login, a logout or an expiry applies in mid-turn.

use std::fmt;
use std::sync::Arc;

use agentd_harness::model::{ApiKey, CredentialSource, ModelError};
use agentd_harness::{Workspace, async_trait};

use super::credential_file::Credential;
use super::{Accounts, Keys};

pub struct ProviderCredentials {
    pub keys: Arc<Keys>,
    pub accounts: Arc<Accounts>,
    pub provider: String,
    pub key_command: Option<String>,
    pub environment_key: Option<ApiKey>,
    /// If false, a request with no key is sent without one.
    pub is_key_required: bool,
    pub workspace: Workspace,
}

#[async_trait]
impl CredentialSource for ProviderCredentials {
    async fn get_key(&self, rejected_key: Option<&ApiKey>) -> Result<Option<ApiKey>, ModelError> {
        let to_model_error = |error: crate::Error| ModelError::Unauthorized(error.message);
        // Read even if a command supplies the key: no request is sent while the stored secrets are unknown.
        let stored = self.keys.read_credentials().map_err(to_model_error)?.remove(&self.provider);
        if let Some(command) = &self.key_command {
            return self
                .keys
                .get_command_key(command, &self.workspace, rejected_key)
                .await
                .map(Some)
                .map_err(to_model_error);
        }
        match &stored {
            Some(Credential::Key(key)) => Ok(Some(ApiKey::new(key))),
            Some(Credential::Account(account)) if let Some(tokens) = &account.tokens => {
                self.accounts.get_access_token(tokens, rejected_key, &self.workspace).await.map(Some)
            }
            _ if self.environment_key.is_none() && self.is_key_required => {
                Err(ModelError::Unauthorized(describe_missing_credentials(&self.provider)))
            }
            _ => Ok(self.environment_key.clone()),
        }
    }
}

/// Omits the workspace, whose variables may hold keys.
impl fmt::Debug for ProviderCredentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ProviderCredentials").field("provider", &self.provider).finish_non_exhaustive()
    }
}

pub fn describe_missing_credentials(provider: &str) -> String {
    format!("not signed in to {provider}; run `agent login {provider}`")
}
