//! `agent new`, and the options of every command that creates a session.

use agentd_proto::v1;
use anyhow::Result;
use clap::Args;
use clap::builder::NonEmptyStringValueParser;

use super::{Env, send};
use crate::{json, output};

pub const PERMISSIONS: [&str; 3] = ["read-only", "workspace", "full"];

/// Start a session in this directory, without attaching
#[derive(Args)]
#[command(after_help = "Example:\n  agent new --name review 'Read the last commit and look for bugs'")]
pub struct New {
    #[command(flatten)]
    options: Options,
    /// The first prompt; `-` reads standard input
    prompt: Option<String>,
    /// Work on this goal until the --until command succeeds
    #[arg(long, value_name = "TEXT", requires = "until", conflicts_with = "prompt", value_parser = NonEmptyStringValueParser::new())]
    goal: Option<String>,
    #[arg(long, value_name = "COMMAND", requires = "goal", value_parser = NonEmptyStringValueParser::new())]
    until: Option<String>,
}

#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// The session's name
    #[arg(long)]
    name: Option<String>,
    /// The model, as PROVIDER/MODEL
    #[arg(long)]
    model: Option<String>,
    /// The reasoning level; a model that lacks it uses the next higher one, else its highest
    #[arg(long, value_name = "LEVEL", value_parser = ["off", "minimal", "low", "medium", "high", "xhigh", "max"])]
    reasoning: Option<String>,
    /// What the session's tools may change [default: workspace]
    #[arg(long, value_parser = PERMISSIONS)]
    permissions: Option<String>,
    /// Work in a new git worktree and branch, from HEAD; `agent apply` merges the result
    #[arg(long)]
    worktree: bool,
    /// Write every request and tool call under trace/
    #[arg(long)]
    trace: bool,
    /// Offer only these tools, separated by commas; an empty list offers none
    #[arg(long, value_name = "NAMES")]
    tools: Option<String>,
    /// Run this extension in the session; can be repeated
    #[arg(short, long = "extension", value_name = "PATH")]
    extensions: Vec<String>,
}

impl Options {
    /// With `reuse`, the daemon returns the directory's latest session with that label, if one exists.
    pub fn into_request(self, reuse: Option<&str>) -> Result<v1::CreateRequest> {
        let parse_names =
            |list: String| list.split([',', ' ']).filter(|name| !name.is_empty()).map(Into::into).collect();
        Ok(v1::CreateRequest {
            caller: Some(agentd_client::get_caller()?),
            name: self.name,
            model: self.model,
            tools: self.tools.map(|list| v1::ToolNames { names: parse_names(list) }),
            reasoning: self.reasoning,
            trace: self.trace,
            permissions: self.permissions,
            extensions: self.extensions,
            worktree: self.worktree,
            prompt: None,
            reuse: reuse.map(|label| v1::Reuse { label: label.into() }),
        })
    }
}

impl New {
    pub async fn run(self, env: &Env) -> Result<()> {
        let goal = self.goal.zip(self.until).map(|(goal, until)| format!("/goal {goal} --until {until}"));
        let prompt = self.prompt.map(send::resolve_text_argument).transpose()?.or(goal);
        let request = v1::CreateRequest { prompt, ..self.options.into_request(None)? };
        let session = env.connect_client().await?.sessions().create(request).await?.into_inner();
        print_session_warnings(&session);
        print_worktree_notice(&session);
        env.print_result(json::serialize_session(&session), &session.name)
    }
}

/// Tells the creator of `session` where it works, if that is a worktree.
pub fn print_worktree_notice(session: &v1::Session) {
    if let Some(root) = &session.worktree {
        let command = agentd_client::remote::format_command_line(&format!("apply {}", session.name));
        output::print_diagnostic(format!(
            "{} works in the worktree {root}; `{command}` merges its changes.",
            session.name
        ));
    }
}

pub fn print_session_warnings(session: &v1::Session) {
    output::print_warnings(&session.warnings);
    if let Some(reason) = &session.reason {
        output::print_warning(format!("{} is parked: {reason}", session.name));
    }
}
