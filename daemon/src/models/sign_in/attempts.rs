//! The sign-ins that wait for the user's browser. They are kept only in memory, so a restart ends them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentd_harness::Workspace;
use agentd_harness::model::Catalog;
use agentd_proto::SignInProvider;
use parking_lot::Mutex;

use super::oauth::{AuthServer, generate_random_string};
use super::openrouter::Input;
use super::{Accounts, CHATGPT, chatgpt, openrouter};
use crate::models::Keys;
use crate::{ErrorKind, Result};

pub const ATTEMPT_TIMEOUT: Duration = Duration::from_mins(10);
const MAX_PENDING_ATTEMPTS: usize = 16;
const OPENROUTER: &str = SignInProvider::OpenRouter.name();
const PLAN_NOTICE: &str = "Requests to chatgpt models now use your ChatGPT plan, and count towards its limits. \
    Manage that at https://chatgpt.com/settings/usage";

pub struct SignInAttempts {
    keys: Arc<Keys>,
    accounts: Arc<Accounts>,
    /// Oldest first.
    pending: Mutex<VecDeque<Arc<Attempt>>>,
}

struct Attempt {
    id: String,
    started_at: Instant,
    flow: Flow,
    workspace: Workspace,
}

enum Flow {
    ChatGpt(chatgpt::Authorization),
    OpenRouter(openrouter::Authorization),
}

pub struct SignInOptions {
    pub provider: SignInProvider,
    pub callback_port: Option<u16>,
    pub is_new_account: bool,
}

pub struct StartedSignIn {
    pub attempt_id: String,
    pub authorization_url: String,
}

pub struct CompletedSignIn {
    pub provider: &'static str,
    pub email: Option<String>,
    pub summary: String,
    pub needs_consent_answer: bool,
}

impl SignInAttempts {
    pub fn new(keys: Arc<Keys>, accounts: Arc<Accounts>) -> Self {
        Self { keys, accounts, pending: Mutex::default() }
    }

    pub fn begin_attempt(
        &self,
        options: &SignInOptions,
        catalog: &Catalog,
        workspace: Workspace,
    ) -> Result<StartedSignIn> {
        let auth_url = catalog.provider(options.provider.name())?.1.auth_url.clone();
        let server = AuthServer::new(&auth_url.unwrap_or_default(), &workspace)?;
        let flow = match (options.provider, options.callback_port) {
            (SignInProvider::OpenRouter, port) => Flow::OpenRouter(openrouter::Authorization::new(server, port)?),
            (SignInProvider::ChatGpt, None) => {
                return Err(ErrorKind::Invalid.with_message("`callback_port` is required for chatgpt"));
            }
            (SignInProvider::ChatGpt, Some(port)) => {
                let account = self.accounts.get_or_create_account()?;
                let client = account.client.filter(|client| !options.is_new_account && client.auth_url == server.url);
                let client_id = client.map(|client| client.client_id);
                Flow::ChatGpt(chatgpt::Authorization::new(server, account.host_id, client_id, port)?)
            }
        };
        let authorization_url = match &flow {
            Flow::ChatGpt(authorization) => authorization.build_url(),
            Flow::OpenRouter(authorization) => authorization.build_url(),
        };
        let attempt_id = generate_random_string()?;
        let mut pending = self.pending.lock();
        if pending.len() == MAX_PENDING_ATTEMPTS {
            pending.pop_front();
        }
        pending.push_back(Arc::new(Attempt { id: attempt_id.clone(), started_at: Instant::now(), flow, workspace }));
        Ok(StartedSignIn { attempt_id, authorization_url })
    }

    /// After [`ErrorKind::Invalid`] the attempt is still pending, so a stray request or a wrong paste cannot end it.
    pub async fn finish_attempt(&self, attempt_id: &str, input: &str) -> Result<CompletedSignIn> {
        let attempt = self.find_attempt(attempt_id)?;
        let (provider, result) = match &attempt.flow {
            Flow::ChatGpt(flow) => (CHATGPT, self.finish_chatgpt(flow, input.trim(), &attempt.workspace).await),
            Flow::OpenRouter(flow) => (OPENROUTER, self.finish_openrouter(flow, input.trim()).await),
        };
        if result.as_ref().is_err_and(|error| error.kind == ErrorKind::Invalid) {
            return result;
        }
        self.pending.lock().retain(|attempt| attempt.id != attempt_id);
        result.map_err(|error| {
            error.kind.with_message(format_args!("{error}; run `agent login {provider}` to try again"))
        })
    }

    fn find_attempt(&self, attempt_id: &str) -> Result<Arc<Attempt>> {
        let mut pending = self.pending.lock();
        pending.retain(|attempt| attempt.started_at.elapsed() < ATTEMPT_TIMEOUT);
        pending.iter().find(|attempt| attempt.id == attempt_id).cloned().ok_or_else(|| {
            ErrorKind::NotFound
                .with_message("the sign-in attempt has expired, or the daemon was restarted; run `agent login` again")
        })
    }

    async fn finish_chatgpt(
        &self,
        authorization: &chatgpt::Authorization,
        input: &str,
        workspace: &Workspace,
    ) -> Result<CompletedSignIn> {
        let grant = authorization.parse_redirect(input)?;
        self.accounts.store_first_registration(&grant.client)?;
        let (identity, tokens) = authorization.exchange_code(&grant).await?;
        let stored = self.accounts.store_sign_in(grant.client, identity.subject, tokens, workspace).await?;
        let account_name = identity.email.as_ref().map(|email| format!(" as {email}")).unwrap_or_default();
        let mut lines = vec![format!("Signed in to ChatGPT{account_name}.")];
        if stored.is_first_sign_in {
            lines.push(PLAN_NOTICE.into());
        }
        lines.extend(stored.warning);
        Ok(CompletedSignIn {
            provider: CHATGPT,
            email: identity.email,
            summary: lines.join("\n"),
            needs_consent_answer: stored.needs_consent_answer,
        })
    }

    async fn finish_openrouter(
        &self,
        authorization: &openrouter::Authorization,
        input: &str,
    ) -> Result<CompletedSignIn> {
        let key = match authorization.parse_input(input)? {
            Input::Code(code) => authorization.exchange_code(&code).await?,
            Input::ApiKey(key) => key,
        };
        self.keys.store_key(OPENROUTER, &key)?;
        let summary = format!("Stored the key for {OPENROUTER}.");
        Ok(CompletedSignIn { provider: OPENROUTER, email: None, summary, needs_consent_answer: false })
    }
}
