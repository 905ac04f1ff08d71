//! The `bash` tool, and the user's `!command`.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::capture::Capture;
use super::processes::{Processes, Program};
use crate::confine::Sandbox;
use crate::model::Secrets;
use crate::session::gates;
use crate::{
    BoxError, Command, Context, Environment, Extension, Flow, Tool, ToolCall, ToolEffects, ToolOutput, ToolSpec,
    Workspace, truncate_middle,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(10);
/// Linux rejects a longer argument.
const MAX_COMMAND_BYTES: usize = (128 << 10) - 1;

/// Adds the `bash` tool and `!command`. Their processes are killed when the session stops.
/// Clones share one set of processes.
#[derive(Clone)]
pub struct Shell {
    output_directory: PathBuf,
    variables: Environment,
    processes: Arc<Processes>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    command: String,
    /// Seconds; 600 by default
    timeout: Option<f64>,
    /// Ask the user to let it run outside the sandbox, which limits where it can write
    #[serde(default)]
    #[expect(dead_code, reason = "the permission gate reads this argument")]
    unconfined: bool,
}

impl Shell {
    /// Output that is too long for the model is saved in `output_directory`. That directory must hold nothing else,
    /// because its oldest files are deleted.
    pub fn new(output_directory: impl Into<PathBuf>) -> Self {
        Self { output_directory: output_directory.into(), variables: Environment::new(), processes: Processes::new() }
    }

    /// Sets an environment variable for every command.
    #[must_use]
    pub fn variable(mut self, name: &str, value: &str) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Runs `command_line` in `workspace`, without the variables that hold `secrets`. `details.exitCode` is null if the
    /// command was killed or timed out. Output is streamed to the subscribers of the session of `progress_context`.
    pub async fn run_command_line(
        &self,
        command_line: &str,
        workspace: &Workspace,
        secrets: &Secrets,
        sandbox: Option<Sandbox>,
        timeout: Duration,
        progress_context: Option<&Context>,
    ) -> io::Result<ToolOutput> {
        if command_line.len() > MAX_COMMAND_BYTES {
            return Err(io::Error::other("the command is over 128 KiB; write it to a file and run that"));
        }
        let (reader, writer) = io::pipe()?;
        let is_sandboxed = sandbox.as_ref().is_some_and(|sandbox| sandbox.policy.is_some());
        let shell =
            workspace.find_executable("bash").or(Some("/bin/bash".into()).filter(|bash: &PathBuf| bash.is_file()));
        let mut program =
            Program::new(shell.unwrap_or("/bin/sh".into()), vec!["-c".into(), command_line.into()], workspace, secrets);
        program.env.extend(self.variables.clone());
        let stdio = [std::fs::File::open("/dev/null")?.into(), writer.try_clone()?.into(), writer.into()];
        let mut child = self.processes.spawn(program, stdio, sandbox).await?;

        let mut output = pipe::Receiver::from_owned_fd(reader.into())?;
        let mut capture = Capture::new(&self.output_directory, secrets);
        let mut buffer = vec![0; 64 << 10];
        let mut is_open = true;
        let mut deadline = std::pin::pin!(tokio::time::sleep(timeout));
        let status = loop {
            tokio::select! {
                status = child.wait() => break Some(status?),
                () = &mut deadline => break None,
                () = capture.emit_progress(progress_context) => {}
                read_result = output.read(&mut buffer), if is_open => match read_result? {
                    0 => is_open = false,
                    byte_count => capture.push(&buffer[..byte_count]),
                },
            }
        };
        if status.is_some() {
            child.detach_group()
        } else {
            drop(child)
        }
        capture.drain_pipe(&output);
        // The pipe must stay open and drained, or a background process would get SIGPIPE at its next write.
        tokio::spawn(async move { tokio::io::copy(&mut output, &mut tokio::io::sink()).await });

        let mut text = capture.into_text();
        let exit_code = status.and_then(|status| status.code());
        let status_note = match (exit_code, status.and_then(|status| status.signal())) {
            (Some(0), _) if text.is_empty() => Some("No output.".into()),
            (Some(0), _) => None,
            (Some(code), _) if is_sandboxed && text.contains("ermission denied") => Some(format!(
                "Exit code {code}. The sandbox limits where commands write; if that is the cause, `unconfined` asks the user."
            )),
            (Some(code), _) => Some(format!("Exit code {code}.")),
            (None, Some(signal)) => Some(format!("Killed by signal {signal}.")),
            (None, None) => Some(format!("Timed out after {timeout:?}, and was ended.")),
        };
        if let Some(status_note) = status_note {
            text += &format!("{}[{status_note}]", if text.is_empty() || text.ends_with('\n') { "" } else { "\n" });
        }
        Ok(ToolOutput { is_error: exit_code != Some(0), details: json!({ "exitCode": exit_code }), ..text.into() })
    }

    async fn run_in_context(
        &self,
        cx: &Context,
        command_line: &str,
        timeout: Duration,
    ) -> Result<ToolOutput, BoxError> {
        let output = self
            .run_command_line(command_line, &cx.workspace(), &cx.get_secrets(), cx.get_sandbox()?, timeout, Some(cx))
            .await;
        output.map_err(|error| format!("The command could not start: {error}").into())
    }
}

#[async_trait]
impl Tool for Shell {
    fn spec(&self) -> ToolSpec {
        let description = "Run a command in a fresh bash, in the working directory, with no stdin. Returns when the shell \
                           exits; what `&` started lives on with the session. Long output is cut, and saved to a file.";
        ToolSpec::new::<Arguments>("bash", description)
    }

    fn effects(&self) -> ToolEffects {
        ToolEffects::EXECUTE | ToolEffects::NETWORK
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        let Arguments { command, timeout: timeout_seconds, .. } = serde_json::from_value(arguments)?;
        // A timeout that is not a positive number falls back to the default.
        let timeout = timeout_seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .filter(|timeout| !timeout.is_zero());
        self.run_in_context(cx, &command, timeout.unwrap_or(DEFAULT_TIMEOUT)).await
    }
}

#[async_trait]
impl Extension for Shell {
    fn name(&self) -> &str {
        "shell"
    }

    fn list_tools(&self) -> Vec<Arc<dyn Tool>> {
        vec![Arc::new(self.clone())]
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![Command::new("!", "Run a shell command and show the model its output; `!!` keeps it from the model")]
    }

    async fn run_command(&self, cx: &Context, _: &str, arguments: &str) -> Result<Flow, BoxError> {
        let private_command = arguments.strip_prefix('!');
        let command_line = private_command.unwrap_or(arguments).trim();
        if command_line.is_empty() {
            return Err("give a command after the `!`".into());
        }
        // The user's own command runs without checks. A command from a model is authorized like its `bash` calls.
        let call = ToolCall { id: "shell".into(), name: "bash".into(), arguments: json!({ "command": command_line }) };
        let unconfined =
            cx.origin().scope().is_none() || gates::authorize_call_without_approval(&cx.turn, &call).await?;
        let cx = &Context { unconfined, ..cx.clone() };
        cx.announce_call(&call).await?;
        let output = self.run_in_context(cx, command_line, Duration::MAX).await?;
        let text = cx.get_secrets().redact(output.text.trim_end());
        if private_command.is_none() {
            cx.add_context(format!(
                "I ran this command myself:\n$ {command_line}\n{}",
                truncate_middle(&text, cx.max_tool_output_bytes())
            ))?;
        }
        cx.reply_to_user(&text)?;
        if output.is_error {
            Err(format!("the command failed: {}", text.lines().last().unwrap_or_default()).into())
        } else {
            Ok(Flow::Done)
        }
    }

    fn is_busy(&self) -> bool {
        self.processes.has_running_process()
    }

    async fn stop(&self) {
        self.processes.kill_all().await;
    }
}
