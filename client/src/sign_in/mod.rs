//! The client's half of an OAuth sign-in: the browser, the loopback callback and pasted input. It sees no token.

mod browser;
mod callback;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use agentd_proto::{SignInProvider, v1};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinSet;
use tonic::{Code, Status};

use crate::{Client, Error, get_caller};
use browser::Browser;

const PAGE_FLUSH_TIMEOUT: Duration = Duration::from_millis(100);

/// What the user is asked once, after signing in to ChatGPT.
pub const CONSENT_QUESTION: &str = "Scheduled jobs, goals, child agents and background refinement can send requests \
    while you are away, and those count towards your ChatGPT plan's limits.";
pub const CONSENT_PROMPT: &str = "Allow unattended use of your plan? [y/N] ";

#[derive(Clone, Copy, Default)]
pub struct SignInOptions {
    /// Only print the URL, as when no browser is found.
    pub no_browser: bool,
    pub new_account: bool,
}

/// A sign-in that waits for the user. Dropping it closes the callback port.
pub struct SignInAttempt {
    provider: SignInProvider,
    authorization_url: String,
    timeout: Duration,
    has_browser: bool,
    listener: Option<TcpListener>,
    submitter: Submitter,
}

type Outcome = Result<v1::FinishSignInResponse, Status>;

/// Sends input to the daemon, one at a time, and keeps the outcome that ended the attempt.
#[derive(Clone)]
struct Submitter {
    client: Client,
    request: v1::FinishSignInRequest,
    outcome: Arc<Mutex<Option<Outcome>>>,
}

impl SignInAttempt {
    /// Starts listening, then opens the browser if there is one.
    pub async fn begin(client: Client, provider: SignInProvider, options: SignInOptions) -> Result<Self, Error> {
        let browser = if options.no_browser { None } else { Browser::detect() };
        // ChatGPT always redirects, and the port may be forwarded. OpenRouter can show a code instead.
        let listener = if browser.is_some() || provider == SignInProvider::ChatGpt {
            Some(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(Error::Callback)?)
        } else {
            None
        };
        let address = listener.as_ref().map(TcpListener::local_addr).transpose().map_err(Error::Callback)?;
        let caller = Some(get_caller()?);
        let request = v1::BeginSignInRequest {
            caller: caller.clone(),
            provider: provider.name().into(),
            callback_port: address.map(|address| address.port().into()),
            new_account: options.new_account,
        };
        let started = client.sign_in().begin(request).await?.into_inner();
        if let Some(browser) = &browser {
            browser.open_url(&started.authorization_url);
        }
        let request = v1::FinishSignInRequest { caller, attempt_id: started.attempt_id, input: String::new() };
        Ok(Self {
            provider,
            authorization_url: started.authorization_url,
            timeout: Duration::from_secs(started.timeout_seconds),
            has_browser: browser.is_some(),
            listener,
            submitter: Submitter { client, request, outcome: Arc::default() },
        })
    }

    pub fn authorization_url(&self) -> &str {
        &self.authorization_url
    }

    /// Returns the line that goes before the URL. OpenAI's guidelines fix the wording of its label.
    pub fn get_heading(&self) -> String {
        let label = match self.provider {
            SignInProvider::ChatGpt => "Continue with ChatGPT",
            SignInProvider::OpenRouter => "Sign in to OpenRouter",
        };
        format!(
            "{label} {}",
            if self.has_browser { "in your browser, or open:" } else { "in a browser on any machine:" }
        )
    }

    /// Returns the line that says what can be pasted.
    pub fn get_paste_hint(&self) -> &'static str {
        match (self.provider, self.has_browser) {
            (SignInProvider::ChatGpt, _) => "If the last page does not load, paste its address here.",
            (SignInProvider::OpenRouter, true) => {
                "If the last page does not load, paste its address here. An API key works too."
            }
            (SignInProvider::OpenRouter, false) => "Paste the code that the page shows. An API key works too.",
        }
    }

    /// Waits for the redirect, or for a pasted line that ends the attempt.
    /// `report_invalid_input` gets the reason for each line that does not; if it fails, so does the attempt.
    pub async fn wait_for_completion(
        self,
        pasted_lines: &mut mpsc::UnboundedReceiver<String>,
        mut report_invalid_input: impl FnMut(Error) -> Result<(), Error>,
    ) -> Result<v1::FinishSignInResponse, Error> {
        let mut connections = JoinSet::new();
        let mut deadline = std::pin::pin!(tokio::time::sleep(self.timeout));
        let mut is_input_open = true;
        loop {
            tokio::select! {
                stream = self.accept_connection() => {
                    connections.spawn(callback::serve_connection(stream?, self.submitter.clone()));
                    continue;
                }
                Some(_) = connections.join_next() => {}
                line = pasted_lines.recv(), if is_input_open => match line {
                    Some(line) if line.trim().is_empty() => {}
                    Some(line) => {
                        if let Err(status) = self.submitter.submit_input(line).await && is_still_pending(&status) {
                            report_invalid_input(status.into())?;
                        }
                    }
                    None if self.listener.is_none() => return Err(Error::NoSignInCode),
                    None => is_input_open = false,
                },
                () = &mut deadline => return Err(Error::SignInTimeout(self.timeout.as_secs() / 60)),
            }
            let outcome = self.submitter.outcome.lock().await.clone();
            if let Some(outcome) = outcome {
                // Another connection may have ended first, while the redirect's page is still being written.
                let _ = tokio::time::timeout(PAGE_FLUSH_TIMEOUT, connections.join_all()).await;
                return Ok(outcome?);
            }
        }
    }

    async fn accept_connection(&self) -> Result<TcpStream, Error> {
        match &self.listener {
            Some(listener) => listener.accept().await.map(|(stream, _)| stream).map_err(Error::Callback),
            None => std::future::pending().await,
        }
    }
}

impl Submitter {
    async fn submit_input(&self, input: String) -> Outcome {
        let mut final_outcome = self.outcome.lock().await;
        // A browser may request the redirect twice, and a code is valid only once.
        if let Some(outcome) = &*final_outcome {
            return outcome.clone();
        }
        let request = v1::FinishSignInRequest { input, ..self.request.clone() };
        let outcome = self.client.sign_in().finish(request).await.map(tonic::Response::into_inner);
        if !outcome.as_ref().is_err_and(is_still_pending) {
            *final_outcome = Some(outcome.clone());
        }
        outcome
    }
}

fn is_still_pending(status: &Status) -> bool {
    status.code() == Code::InvalidArgument
}

/// Records whether unattended work may use the ChatGPT plan, and returns the text that confirms it.
pub async fn set_unattended_consent(client: &Client, is_allowed: bool) -> Result<String, Error> {
    let request = v1::SetUnattendedConsentRequest { caller: Some(get_caller()?), is_allowed };
    Ok(client.sign_in().set_unattended_consent(request).await?.into_inner().summary)
}

/// Consent must be express, so only `y` and `yes` give it.
pub fn is_affirmative(answer: &str) -> bool {
    matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}
