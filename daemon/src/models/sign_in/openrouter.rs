//! OpenRouter's PKCE flow, which ends in an ordinary API key.

use serde::Deserialize;

use super::oauth::{APPLICATION_NAME, AuthServer, Redirect, compute_code_challenge, generate_random_string};
use crate::{ErrorKind, Result};

const API_KEY_PREFIX: &str = "sk-";

pub struct Authorization {
    server: AuthServer,
    code_verifier: String,
    /// `None` makes the page show a code to paste.
    callback_url: Option<String>,
}

/// What the user or the browser gave to finish the flow.
pub enum Input {
    Code(String),
    ApiKey(String),
}

impl Authorization {
    pub fn new(server: AuthServer, callback_port: Option<u16>) -> Result<Self> {
        // OpenRouter returns no `state`, so a random path ties the redirect to this attempt.
        let path = generate_random_string()?;
        let callback_url = callback_port.map(|port| format!("http://127.0.0.1:{port}/auth/callback/{path}"));
        Ok(Self { server, code_verifier: generate_random_string()?, callback_url })
    }

    pub fn build_url(&self) -> String {
        let challenge = compute_code_challenge(&self.code_verifier);
        let mut parameters =
            vec![("code_challenge", &*challenge), ("code_challenge_method", "S256"), ("key_label", APPLICATION_NAME)];
        parameters.extend(self.callback_url.as_deref().map(|url| ("callback_url", url)));
        self.server.build_url("/auth", &parameters)
    }

    pub fn parse_input(&self, input: &str) -> Result<Input> {
        if let Some(redirect) = self.callback_url.as_ref().and_then(|url| Redirect::parse(input, url)) {
            return Ok(Input::Code(redirect.get_code()?.into()));
        }
        if input.contains("://") || input.contains("/auth/callback") {
            return Err(ErrorKind::Invalid.with_message("that URL is not the redirect of this sign-in attempt"));
        }
        match self.callback_url.is_none() && !input.starts_with(API_KEY_PREFIX) {
            true => Ok(Input::Code(input.into())),
            false => Ok(Input::ApiKey(input.into())),
        }
    }

    /// Returns the API key.
    pub async fn exchange_code(&self, code: &str) -> Result<String> {
        #[derive(Deserialize)]
        struct KeyResponse {
            key: String,
        }
        let fields = [("code", code), ("code_verifier", &self.code_verifier), ("code_challenge_method", "S256")];
        Ok(self.server.post_json::<KeyResponse>("/api/v1/auth/keys", &fields).await?.key)
    }
}
