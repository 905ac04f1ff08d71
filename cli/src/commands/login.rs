//! `agent login` and `agent logout`.

use std::fs::File;
use std::io::{self, IsTerminal, Read, stdin};
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use agentd_client::sign_in::{self, CONSENT_PROMPT, CONSENT_QUESTION, SignInAttempt, SignInOptions};
use agentd_client::{Client, Error, get_caller};
use agentd_proto::{SignInProvider, v1};
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::Env;
use crate::output;

/// Sign in to ChatGPT or OpenRouter, or store a provider's API key from hidden input or a pipe
#[derive(Args)]
#[command(
    after_help = "Examples:\n  agent login chatgpt\n  agent login anthropic\n  pass show openai | agent login openai"
)]
pub struct Login {
    /// chatgpt, openrouter, anthropic, openai, another from `agent models --all`, or one from your settings
    provider: Option<String>,
    /// Print the sign-in URL without opening it, and read the code or the final address from standard input
    #[arg(long)]
    no_browser: bool,
    /// Read an API key, and start no sign-in
    #[arg(long, conflicts_with_all = ["no_browser", "new_account", "allow_unattended", "deny_unattended"])]
    key: bool,
    /// Sign in with another account or workspace than before
    #[arg(long, help_heading = "ChatGPT")]
    new_account: bool,
    /// Let jobs, goals, child agents and background refinement use your plan; signs in only if needed
    #[arg(long, help_heading = "ChatGPT")]
    allow_unattended: bool,
    /// Refuse or withdraw that consent
    #[arg(long, conflicts_with = "allow_unattended", help_heading = "ChatGPT")]
    deny_unattended: bool,
}

/// Remove a stored key, or revoke a sign-in
#[derive(Args)]
#[command(after_help = "Example:\n  agent logout openai")]
pub struct Logout {
    /// The provider [default: every stored key and sign-in]
    provider: Option<String>,
}

impl Login {
    pub async fn run(self, env: &Env) -> Result<()> {
        let client = env.connect_client().await?;
        let provider = select_provider(&client, self.provider.clone()).await?;
        let sign_in_provider = SignInProvider::from_name(&provider);
        ensure!(
            sign_in_provider == Some(SignInProvider::ChatGpt) || !self.new_account && self.get_consent().is_none(),
            "`--new-account`, `--allow-unattended` and `--deny-unattended` apply only to chatgpt, not to {provider}"
        );
        match sign_in_provider {
            None if self.no_browser => {
                bail!("`--no-browser` applies only to chatgpt and openrouter, not to {provider}")
            }
            Some(SignInProvider::OpenRouter) if !self.no_browser && is_stdin_piped() => {
                store_key(env, &client, provider).await
            }
            Some(provider) if !self.key => self.sign_in(env, &client, provider).await,
            _ => store_key(env, &client, provider).await,
        }
    }

    /// Returns the answer that the flags give to the question on unattended use.
    fn get_consent(&self) -> Option<bool> {
        (self.allow_unattended || self.deny_unattended).then_some(self.allow_unattended)
    }

    async fn sign_in(&self, env: &Env, client: &Client, provider: SignInProvider) -> Result<()> {
        if let Some(is_allowed) = self.get_consent()
            && !self.new_account
        {
            match sign_in::set_unattended_consent(client, is_allowed).await {
                Err(Error::Refused { code: tonic::Code::NotFound, .. }) => {}
                summary => {
                    return env
                        .print_result(json!({ "provider": provider.name(), "unattended": is_allowed }), summary?);
                }
            }
        }
        // SIGINT is handled from here on, so that Ctrl+C restores the terminal's echo.
        let mut interrupts = signal(SignalKind::interrupt())?;
        tokio::select! {
            result = self.run_attempt(env, client, provider) => result,
            _ = interrupts.recv() => bail!("interrupted; run `agent login {}` to continue", provider.name()),
        }
    }

    async fn run_attempt(&self, env: &Env, client: &Client, provider: SignInProvider) -> Result<()> {
        let is_terminal = stdin().is_terminal();
        let echo_guard = if is_terminal { Some(EchoGuard::disable_echo()?) } else { None };
        let options = SignInOptions { no_browser: self.no_browser, new_account: self.new_account };
        let attempt = SignInAttempt::begin(client.clone(), provider, options).await?;
        output::print_diagnostic(format!("{}\n\n{}\n", attempt.get_heading(), attempt.authorization_url()));
        let terminal_hint = if is_terminal { " Input is hidden; Ctrl+C cancels." } else { "" };
        output::print_diagnostic(format!("{}{terminal_hint}", attempt.get_paste_hint()));
        let mut lines = spawn_line_reader();
        let report_invalid_input = |error: Error| {
            if !is_terminal {
                return Err(error);
            }
            output::print_warning(error.to_string());
            Ok(())
        };
        let completed = attempt.wait_for_completion(&mut lines, report_invalid_input).await?;
        drop(echo_guard);
        // With `--json`, the summary goes to stderr so that the user still sees the notice about the plan.
        if env.json {
            output::print_diagnostic(&completed.summary)
        } else {
            output::print_line(&completed.summary)?
        }

        let mut consent = self.get_consent();
        if consent.is_none() && completed.needs_consent_answer {
            if is_terminal {
                // Input that was typed before the question appeared must not count as consent.
                while lines.try_recv().is_ok() {}
                eprint!("\n{CONSENT_QUESTION}\n{CONSENT_PROMPT}");
                consent = lines.recv().await.map(|answer| sign_in::is_affirmative(&answer));
            } else {
                output::print_diagnostic(
                    "Unattended work will not use the plan until `agent login chatgpt --allow-unattended`.",
                );
            }
        }
        if let Some(is_allowed) = consent {
            output::print_diagnostic(sign_in::set_unattended_consent(client, is_allowed).await?);
        }
        if env.json {
            output::print_json(&json!({ "provider": completed.provider, "email": completed.email }))?;
        }
        Ok(())
    }
}

async fn select_provider(client: &Client, argument: Option<String>) -> Result<String> {
    let request = v1::ModelsRequest { caller: Some(get_caller()?), ..Default::default() };
    let models = client.config().models(request).await?.into_inner().models;
    let mut known_providers: Vec<_> = models.iter().map(|model| model.provider.as_str()).collect();
    known_providers.dedup();
    let provider = match argument {
        None if stdin().is_terminal() => {
            eprint!("Provider ({}): ", known_providers.join(", "));
            stdin().lines().next().transpose()?.unwrap_or_default().trim().into()
        }
        argument => argument.unwrap_or_default(),
    };
    // The error omits `provider`, since the user may have typed a key in that position.
    ensure!(
        known_providers.iter().any(|name| name.eq_ignore_ascii_case(&provider)),
        "name a provider, as in `agent login openai`; the known ones are {}",
        known_providers.join(", ")
    );
    Ok(provider)
}

async fn store_key(env: &Env, client: &Client, provider: String) -> Result<()> {
    let key = if stdin().is_terminal() {
        rpassword::prompt_password(format!("API key for {provider}: "))
    } else {
        io::read_to_string(stdin().take(1 << 16))
    };
    let key = key.context("cannot read the key; type or pipe it as plain text")?;
    let request = v1::LoginRequest { caller: Some(get_caller()?), provider, key };
    let provider = client.config().login(request).await?.into_inner().provider;
    env.print_result(json!({ "provider": provider }), format!("Stored the key for {provider}."))
}

/// A terminal and `/dev/null` are character devices; a key comes through a pipe, a socket or a file.
fn is_stdin_piped() -> bool {
    let metadata = stdin().as_fd().try_clone_to_owned().and_then(|descriptor| File::from(descriptor).metadata());
    metadata.is_ok_and(|metadata| !metadata.file_type().is_char_device())
}

/// A read of stdin cannot be cancelled, so one detached thread reads the lines for every prompt.
fn spawn_line_reader() -> mpsc::UnboundedReceiver<String> {
    let (sender, receiver) = mpsc::unbounded_channel();
    let read_lines = || io::BufRead::lines(stdin().lock().take(1 << 20)).map_while(Result::ok);
    std::thread::spawn(move || read_lines().try_for_each(|line| sender.send(line)));
    receiver
}

/// Hides typed input until it is dropped. `rpassword` cannot be used, since the callback must be able to end the prompt.
struct EchoGuard(Termios);

impl EchoGuard {
    fn disable_echo() -> io::Result<Self> {
        let original = termios::tcgetattr(stdin())?;
        let mut hidden = original.clone();
        hidden.local_modes.remove(LocalModes::ECHO);
        termios::tcsetattr(stdin(), OptionalActions::Now, &hidden)?;
        Ok(Self(original))
    }
}

impl Drop for EchoGuard {
    fn drop(&mut self) {
        // `Flush` discards a half-typed key, which the shell would otherwise display. `drop` cannot return an error.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Flush, &self.0);
    }
}

impl Logout {
    pub async fn run(self, env: &Env) -> Result<()> {
        let request = v1::LogoutRequest { caller: Some(get_caller()?), provider: self.provider };
        let v1::LogoutResponse { providers, revocation_note } =
            env.connect_client().await?.config().logout(request).await?.into_inner();
        let text = if providers.is_empty() {
            "No such key was stored.".into()
        } else {
            format!("Removed the key for {}.", providers.join(", "))
        };
        env.print_result(json!({ "providers": providers }), text)?;
        if let Some(note) = revocation_note {
            output::print_diagnostic(note);
        }
        Ok(())
    }
}
