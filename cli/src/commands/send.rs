//! `agent send` and `agent -p`.

use std::io::{IsTerminal, Read, stderr, stdin};

use agentd_client::text::format_paused_jobs;
use agentd_daemon::Prompt;
use agentd_proto::v1::ask_event::Kind;
use agentd_proto::v1::ask_request::Target;
use agentd_proto::{MAX_PROMPT_BYTES, v1};
use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use serde_json::json;

use super::{Env, inbox, new};
use crate::{json, output};

/// Send a prompt or a slash command to a session, as if typed there
#[derive(Args)]
#[command(after_help = "Example:\n  git diff | agent send review - --wait")]
pub struct Send {
    /// A name, an id or a unique id prefix
    session: String,
    /// What to send; `-` reads standard input
    text: String,
    /// Wait for the turn to end, and print the reply
    #[arg(short, long)]
    wait: bool,
    /// Let a running turn end first, instead of steering it
    #[arg(long)]
    follow_up: bool,
}

impl Send {
    pub async fn run(self, env: &Env) -> Result<()> {
        let text = resolve_text_argument(self.text)?;
        let caller = Some(agentd_client::get_caller()?);
        let request = v1::SendRequest { session: self.session, caller, text, follow_up: self.follow_up };
        if self.wait {
            return send_and_print(env, Target::Send(request), |replies| replies.join("\n\n")).await;
        }
        let sent = env.connect_client().await?.sessions().send(request).await?.into_inner();
        let session = sent.session.unwrap_or_default();
        if let Some(text) = format_paused_jobs(&sent.paused_jobs) {
            output::print_diagnostic(text);
        }
        new::print_session_warnings(&session);
        if env.json {
            output::print_json(&json!({ "session": session.name, "promptId": sent.prompt_id }))?;
        }
        Ok(())
    }
}

/// Runs `agent -p`: sends `prompt` with any piped input, and prints the last reply.
pub async fn run_print_mode(env: &Env, request: v1::CreateRequest, prompt: String) -> Result<()> {
    let piped = if stdin().is_terminal() { String::new() } else { read_stdin()? };
    let prompt = match prompt.as_str() {
        "-" => piped,
        _ if piped.trim().is_empty() => prompt,
        _ => match Prompt::person(&prompt).parse_command() {
            Some(("!", _)) => {
                bail!("piped text would run as more of the shell command; pipe it to that command itself")
            }
            Some(_) => format!("{prompt}\n\n{piped}"),
            None => format!("{prompt}\n\n{}", output::format_code_block(&piped)),
        },
    };
    let request = v1::CreateRequest { prompt: Some(prompt), ..request };
    send_and_print(env, Target::Once(request), |mut replies| replies.pop().unwrap_or_default()).await
}

pub fn resolve_text_argument(text: String) -> Result<String> {
    if text == "-" { read_stdin() } else { Ok(text) }
}

fn read_stdin() -> Result<String> {
    let mut bytes = Vec::new();
    stdin().take(MAX_PROMPT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= MAX_PROMPT_BYTES,
        "the input is over the limit of {} MiB; put it in a file and ask the agent to read that",
        MAX_PROMPT_BYTES >> 20
    );
    let text =
        String::from_utf8(bytes).context("the input is not UTF-8 text; convert it, or name the file in the prompt")?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}

/// Waits for a prompt's turn, and prints the result of `format_replies`.
pub async fn send_and_print(
    env: &Env,
    target: Target,
    format_replies: impl FnOnce(Vec<String>) -> String,
) -> Result<()> {
    let (session, mut result) = wait_for_turn(env, target).await?;
    let reply = format_replies(std::mem::take(&mut result.replies));
    if env.json {
        let v1::TurnResult { outcome, error, usage, .. } = &result;
        let usage = usage.as_ref().map(json::serialize_usage);
        output::print_json(
            &json!({ "session": session.name, "outcome": outcome, "reply": reply, "error": error, "usage": usage }),
        )?;
    } else if !reply.is_empty() {
        output::print_reply(&reply)?;
    }
    require_completed(&result)
}

pub fn require_completed(result: &v1::TurnResult) -> Result<()> {
    match result.outcome.as_str() {
        "completed" => Ok(()),
        outcome => bail!(result.error.clone().unwrap_or(outcome.into())),
    }
}

/// Submits the prompt and waits for its turn, printing warnings and approval requests as they arrive.
pub async fn wait_for_turn(env: &Env, target: Target) -> Result<(v1::Session, v1::TurnResult)> {
    let creates_session = matches!(target, Target::Once(_));
    let can_ask = creates_session && stderr().is_terminal() && std::fs::File::open("/dev/tty").is_ok();
    let client = env.connect_client().await?;
    let mut events = client.sessions().ask(v1::AskRequest { target: Some(target), can_ask }).await?.into_inner();
    let mut session = v1::Session::default();
    let result = loop {
        match events.message().await?.ok_or(agentd_client::Error::Lost)?.kind {
            Some(Kind::Accepted(sent)) => {
                if let Some(text) = format_paused_jobs(&sent.paused_jobs) {
                    output::print_diagnostic(text);
                }
                session = sent.session.unwrap_or_default();
                output::print_warnings(&session.warnings);
                if creates_session {
                    super::new::print_worktree_notice(&session);
                }
            }
            Some(Kind::Warning(text)) => output::print_warning(text),
            Some(Kind::Progress(text)) => output::print_diagnostic(text),
            Some(Kind::Approval(request)) if can_ask => {
                let approval_prompt = inbox::prompt_for_approval(client.clone(), request);
                tokio::spawn(async { approval_prompt.await.map_err(|error| output::print_warning(error.to_string())) });
            }
            Some(Kind::Approval(request)) => output::print_diagnostic(inbox::format_approval_instructions(&request)),
            Some(Kind::Result(result)) => break result,
            None => {}
        }
    };
    Ok((session, result))
}
