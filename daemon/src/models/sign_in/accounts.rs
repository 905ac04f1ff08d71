//! The stored ChatGPT account: its tokens, their refresh and revocation, and the consent to unattended use.

use std::sync::Arc;

use agentd_harness::Workspace;
use agentd_harness::model::{ApiKey, ModelError};
use jiff::Timestamp;
use tokio::sync::Mutex;
use tokio_util::task::TaskTracker;

use super::oauth::{AuthServer, OAuthError};
use super::{CHATGPT, chatgpt};
use crate::models::Keys;
use crate::models::credential_file::{Account, Consent, Credential, Registration, Tokens};
use crate::models::credential_source::describe_missing_credentials;
use crate::sessions::ModelChoice;
use crate::{Error, ErrorKind, Result};

pub struct Accounts {
    keys: Arc<Keys>,
    /// Held during every change of the tokens, since a refresh token is valid only once.
    /// It contains rotated tokens that could not be written, as on a full disk; they are not used until they are.
    unsaved_tokens: Mutex<Option<Tokens>>,
    refresh_tasks: TaskTracker,
}

pub struct StoredSignIn {
    pub is_first_sign_in: bool,
    pub needs_consent_answer: bool,
    /// Set if the tokens of the account that was replaced could not be revoked.
    pub warning: Option<String>,
}

impl Accounts {
    pub fn new(keys: Arc<Keys>) -> Self {
        Self { keys, unsaved_tokens: Mutex::default(), refresh_tasks: TaskTracker::new() }
    }

    /// Returns the access token of `tokens`, or a new one if it is due for a refresh or is `rejected_key`.
    pub async fn get_access_token(
        self: &Arc<Self>,
        tokens: &Tokens,
        rejected_key: Option<&ApiKey>,
        workspace: &Workspace,
    ) -> Result<ApiKey, ModelError> {
        let access_token = ApiKey::new(&tokens.access_token);
        let was_rejected = rejected_key == Some(&access_token);
        if !was_rejected && Timestamp::now() < tokens.refresh_at {
            return Ok(access_token);
        }
        let accounts = self.clone();
        let stale_token = tokens.access_token.clone();
        let workspace = workspace.clone();
        // An interrupt drops this future, which must not drop the response that carries the rotated refresh token.
        let task = self.refresh_tasks.spawn(async move { accounts.refresh_tokens(&stale_token, &workspace).await });
        match task.await.map_err(to_transient_error)? {
            Ok(refreshed) => Ok(ApiKey::new(&refreshed.access_token)),
            Err(ModelError::Transient { .. }) if !was_rejected && Timestamp::now() < tokens.expires_at => {
                Ok(access_token)
            }
            Err(error) => Err(error),
        }
    }

    async fn refresh_tokens(&self, stale_token: &str, workspace: &Workspace) -> Result<Tokens, ModelError> {
        let mut unsaved_tokens = self.unsaved_tokens.lock().await;
        self.flush_tokens(&mut unsaved_tokens).map_err(to_transient_error)?;
        let account = self.read_account().map_err(to_transient_error)?;
        let Some(Account { client: Some(client), tokens: Some(tokens), .. }) = account else {
            return Err(ModelError::Unauthorized(describe_missing_credentials(CHATGPT)));
        };
        // Another task refreshed them while this one waited for the lock.
        if tokens.access_token != stale_token && Timestamp::now() < tokens.expires_at {
            return Ok(tokens);
        }
        if self.refresh_tasks.is_closed() {
            return Err(to_transient_error(Error::closing()));
        }
        let server = AuthServer::new(&client.auth_url, workspace).map_err(to_transient_error)?;
        self.keys.mask_secrets(tokens.list_secrets());
        match chatgpt::refresh_tokens(&server, &client.client_id, &tokens.refresh_token).await {
            Ok(refreshed) => {
                self.keys.mask_secrets(refreshed.list_secrets());
                *unsaved_tokens = Some(refreshed.clone());
                self.flush_tokens(&mut unsaved_tokens).map_err(to_transient_error)?;
                Ok(refreshed)
            }
            Err(error @ OAuthError::Unavailable(_)) => Err(to_transient_error(error)),
            Err(error) => {
                if chatgpt::is_refresh_token_invalid(&error) {
                    self.update_account(|account| account.tokens = None)
                        .unwrap_or_else(|error| tracing::warn!(%error, "cannot remove the invalid tokens"));
                }
                Err(ModelError::Unauthorized(format!(
                    "the ChatGPT sign-in is no longer valid ({error}); sign in again with `agent login {CHATGPT}`"
                )))
            }
        }
    }

    fn flush_tokens(&self, unsaved_tokens: &mut Option<Tokens>) -> Result<()> {
        if unsaved_tokens.is_some() {
            self.update_account(|account| account.tokens.clone_from(unsaved_tokens))?;
            *unsaved_tokens = None;
        }
        Ok(())
    }

    /// Lets no more refreshes begin, and returns once the result of a running one is stored.
    pub async fn finish_refreshes(&self) {
        self.refresh_tasks.close();
        self.refresh_tasks.wait().await;
        if let Err(error) = self.flush_tokens(&mut *self.unsaved_tokens.lock().await) {
            tracing::error!(%error, "cannot store the refreshed tokens");
        }
    }

    pub(super) fn get_or_create_account(&self) -> Result<Account> {
        self.read_account()?.map_or_else(|| self.update_account(|account| account.clone()), Ok)
    }

    /// Keeps an issued client id even if the code exchange then fails, so that a retry does not register again.
    pub(super) fn store_first_registration(&self, client: &Registration) -> Result<()> {
        self.update_account(|account| {
            if account.subject.is_none() {
                account.client = Some(client.clone());
            }
        })
    }

    pub(super) async fn store_sign_in(
        &self,
        client: Registration,
        subject: String,
        tokens: Tokens,
        workspace: &Workspace,
    ) -> Result<StoredSignIn> {
        let mut unsaved_tokens = self.unsaved_tokens.lock().await;
        self.flush_tokens(&mut unsaved_tokens)?;
        let previous = self.get_or_create_account()?;
        let is_same_client = previous.client.as_ref() == Some(&client);
        if is_same_client && previous.subject.as_ref().is_some_and(|previous| *previous != subject) {
            return Err(ErrorKind::Denied.with_message(
                "that is not the account that signed in here before; changing it needs `--new-account`",
            ));
        }
        let is_first_sign_in = !is_same_client || previous.subject.is_none();
        let needs_consent_answer = self.update_account(|account| {
            account.client = Some(client);
            account.subject = Some(subject);
            account.tokens = Some(tokens);
            if is_first_sign_in {
                account.unattended_consent = None;
            }
            account.unattended_consent.is_none()
        })?;
        drop(unsaved_tokens);
        self.keys.mask_secrets(previous.tokens.iter().flat_map(Tokens::list_secrets));
        // Revoking an earlier token of the same client could revoke the new one with it.
        let warning = if is_same_client { None } else { revoke_tokens(&previous, workspace).await.err() };
        Ok(StoredSignIn { is_first_sign_in, needs_consent_answer, warning })
    }

    /// Removes the tokens and the consent. Returns a note on the revocation, or `None` if there were no tokens.
    pub async fn sign_out(&self, workspace: &Workspace) -> Result<Option<String>> {
        let mut unsaved_tokens = self.unsaved_tokens.lock().await;
        let Some(mut previous) = self.read_account()? else { return Ok(None) };
        self.update_account(|account| {
            account.tokens = None;
            account.unattended_consent = None;
        })?;
        previous.tokens = unsaved_tokens.take().or(previous.tokens);
        drop(unsaved_tokens);
        let Some(tokens) = &previous.tokens else { return Ok(None) };
        self.keys.mask_secrets(tokens.list_secrets());
        let revoked = revoke_tokens(&previous, workspace).await;
        Ok(Some(revoked.err().unwrap_or_else(|| "The ChatGPT sign-in was revoked.".into())))
    }

    /// Records the user's answer, and returns the text that confirms it.
    pub fn set_unattended_consent(&self, is_allowed: bool) -> Result<String> {
        if self.read_account()?.is_none_or(|account| account.tokens.is_none()) {
            return Err(ErrorKind::NotFound.with_message(describe_missing_credentials(CHATGPT)));
        }
        let consent = Consent { is_allowed, answered_at: Timestamp::now() };
        self.update_account(|account| account.unattended_consent = Some(consent))?;
        let (verb, opposite_flag) = if is_allowed { ("may", "deny") } else { ("will not", "allow") };
        Ok(format!(
            "Unattended work {verb} use your ChatGPT plan. `agent login {CHATGPT} --{opposite_flag}-unattended` changes that."
        ))
    }

    /// Fails if `model_id` is billed to a ChatGPT plan whose user has not consented to unattended use.
    pub fn check_unattended_use(&self, model_id: &str) -> Result<()> {
        if model_id.split('/').next() != Some(CHATGPT) {
            return Ok(());
        }
        match self.keys.read_credentials()?.remove(CHATGPT) {
            Some(Credential::Key(_)) => Ok(()),
            Some(Credential::Account(account)) if account.unattended_consent.is_some_and(|value| value.is_allowed) => {
                Ok(())
            }
            _ => Err(ErrorKind::Denied.with_message(format_args!(
                "unattended use of your ChatGPT plan needs your consent; to give it, run \
                 `agent login {CHATGPT} --allow-unattended`"
            ))),
        }
    }

    /// Returns the warning for a job whose session uses `model`, if its requests would be refused.
    pub fn get_job_warning(&self, model: &ModelChoice) -> Option<String> {
        let error = self.check_unattended_use(model.current.as_ref()?).err()?;
        Some(format!("the job's model requests will be refused: {error}"))
    }

    fn read_account(&self) -> Result<Option<Account>> {
        match self.keys.read_credentials()?.remove(CHATGPT) {
            Some(Credential::Account(account)) => Ok(Some(*account)),
            _ => Ok(None),
        }
    }

    fn update_account<R>(&self, change: impl FnOnce(&mut Account) -> R) -> Result<R> {
        self.keys.update_credentials(|credentials| {
            let mut account = match credentials.remove(CHATGPT) {
                Some(Credential::Account(account)) => account,
                _ => Box::new(Account::new()),
            };
            let result = change(&mut account);
            credentials.insert(CHATGPT.into(), Credential::Account(account));
            result
        })
    }
}

/// The error is a warning for the user.
async fn revoke_tokens(account: &Account, workspace: &Workspace) -> Result<(), String> {
    let Account { client: Some(client), tokens: Some(tokens), .. } = account else { return Ok(()) };
    let revoked: Result<()> = async {
        let server = AuthServer::new(&client.auth_url, workspace)?;
        Ok(chatgpt::revoke_token(&server, &client.client_id, &tokens.refresh_token).await?)
    }
    .await;
    revoked.map_err(|error| {
        format!("The revocation of the old ChatGPT tokens was not confirmed ({error}); disconnect agentd in ChatGPT's settings.")
    })
}

fn to_transient_error(cause: impl std::fmt::Display) -> ModelError {
    ModelError::Transient { message: format!("cannot refresh the ChatGPT sign-in: {cause}"), retry_after: None }
}
