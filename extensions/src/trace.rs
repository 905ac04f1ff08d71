//! Records a session's requests and tool calls. The tracer only observes, and its failures never end a turn.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use agentd_harness::{
    BoxError, Command, Context, EntryKind, Event, Extension, Flow, Workspace, async_trait, time, truncate_middle,
};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

const MAX_LOGGED_BYTES: usize = 2000;

/// Distinguishes this process's trace directories from those of an earlier process. A session that is reloaded by the
/// same process continues in its directory.
static PROCESS_START_TIME: LazyLock<Timestamp> = LazyLock::new(Timestamp::now);

/// Adds `/trace`. While tracing is on, writes to a directory under `trace/` in the session's working directory.
pub struct Tracer {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_enabled: bool,
    trace: Option<Trace>,
    /// The log line of a turn's first prompt, whose event arrives before `before_turn` opens the directory.
    pending_prompt_line: Option<String>,
    write_error: Option<io::Error>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct SavedState {
    #[serde(rename = "on")]
    is_enabled: bool,
    #[serde(rename = "folder")]
    directory: Option<(PathBuf, Timestamp)>,
}

struct Trace {
    directory: PathBuf,
    log: File,
    request_count: usize,
}

impl Tracer {
    /// Creates a tracer. If `is_enabled`, it traces from the first turn, unless the session has saved `/trace off`.
    pub fn new(is_enabled: bool) -> Self {
        Self { state: Mutex::new(State { is_enabled, ..State::default() }) }
    }

    /// Opens or closes the trace according to `requested`, or to the saved state if `requested` is `None`. Returns the
    /// directory of the open trace.
    fn update_trace(&self, cx: &Context, requested: Option<bool>) -> Result<Option<PathBuf>, BoxError> {
        let saved = cx.load_state::<SavedState>()?;
        let cwd = cx.workspace().cwd;
        let mut state = self.state.lock();
        state.is_enabled = requested.or(saved.as_ref().map(|saved| saved.is_enabled)).unwrap_or(state.is_enabled);
        state.trace.take_if(|trace| !trace.directory.is_dir());
        if !state.is_enabled {
            state.trace = None;
        } else if state.trace.is_none() {
            let previous = saved.as_ref().and_then(|saved| saved.directory.as_ref());
            let previous =
                previous.filter(|(directory, start_time)| *start_time == *PROCESS_START_TIME && directory.is_dir());
            let directory = previous
                .map_or_else(|| create_trace_directory(&cwd.join("trace")), |(directory, _)| Ok(directory.clone()));
            state.trace = Some(
                directory
                    .and_then(Trace::open)
                    .map_err(|error| format!("cannot trace under {}: {error}", cwd.display()))?,
            );
        }
        let directory = state.trace.as_ref().map(|trace| trace.directory.clone());
        let current = SavedState {
            is_enabled: state.is_enabled,
            directory: directory.clone().map(|directory| (directory, *PROCESS_START_TIME)),
        };
        // `save_state` emits an event, and `observe` takes this lock.
        drop(state);
        if requested.is_some() || current != saved.unwrap_or_default() {
            cx.save_state(Some(&current))?;
        }
        Ok(directory)
    }
}

#[async_trait]
impl Extension for Tracer {
    fn name(&self) -> &str {
        "trace"
    }

    /// Tracing is a setting of the session, and is not part of the conversation.
    fn keeps_state_on_rewind(&self, source: &str) -> bool {
        source == self.name()
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![Command::new("trace", "Write every request and tool call under trace/ (on; off)").immediate().user_only()]
    }

    async fn run_command(&self, cx: &Context, _: &str, arguments: &str) -> Result<Flow, BoxError> {
        let requested = match arguments.to_lowercase().as_str() {
            "" => None,
            "on" => Some(true),
            "off" => Some(false),
            _ => return Err("usage: /trace [on | off]".into()),
        };
        let directory = self.update_trace(cx, requested)?;
        cx.reply_to_user(
            directory.map_or("Tracing is off.".into(), |directory| format!("Tracing to {}.", directory.display())),
        )?;
        Ok(Flow::Done)
    }

    async fn before_turn(&self, cx: &Context) -> Result<(), BoxError> {
        let write_error = self.state.lock().write_error.take().map(|error| format!("the trace is incomplete: {error}"));
        let problems = write_error.into_iter().chain(self.update_trace(cx, None).err().map(|error| error.to_string()));
        for problem in problems {
            cx.warn(problem)?;
        }
        let mut state = self.state.lock();
        if let Some(line) = state.pending_prompt_line.take() {
            state.write_trace(|trace| trace.append_log_line(&line));
        }
        Ok(())
    }

    fn observe_event(&self, event: &Event) {
        let mut state = self.state.lock();
        let is_prompt = matches!(event, Event::Entry(entry) if entry.get_started_prompt().is_some());
        if state.trace.is_none() && is_prompt {
            state.pending_prompt_line = format_event(event);
        } else if state.trace.is_some()
            && let Some(line) = format_event(event)
        {
            state.pending_prompt_line = None;
            state.write_trace(|trace| trace.append_log_line(&line));
        }
    }

    fn observe_request(&self, system: &str, body: &[u8]) {
        self.state.lock().write_trace(|trace| {
            trace.request_count += 1;
            let number = trace.request_count;
            open_private_file(&trace.directory.join(format!("system-prompt-{number}.txt")))?
                .write_all(system.as_bytes())?;
            open_private_file(&trace.directory.join(format!("request-{number}.json")))?.write_all(body)?;
            trace.append_log_line(&format!("model request: request-{number}.json, {} bytes", body.len()))
        });
    }
}

impl State {
    fn write_trace(&mut self, write: impl FnOnce(&mut Trace) -> io::Result<()>) {
        if let Some(Err(error)) = self.trace.as_mut().map(write) {
            self.write_error = Some(error);
        }
    }
}

impl Trace {
    fn open(directory: PathBuf) -> io::Result<Self> {
        let request_count =
            (1..).take_while(|number| directory.join(format!("request-{number}.json")).exists()).count();
        Ok(Self { log: open_private_file(&directory.join("trace.log"))?, directory, request_count })
    }

    fn append_log_line(&mut self, line: &str) -> io::Result<()> {
        self.log.write_all(format!("{:.3} {line}\n", time::now()).as_bytes())
    }
}

/// Returns the log line for `event`. Text is quoted, so that it cannot forge a line or send control sequences to a
/// terminal.
fn format_event(event: &Event) -> Option<String> {
    let quote_text = |text: &str| format!("{:?}", truncate_middle(text, MAX_LOGGED_BYTES));
    Some(match event {
        Event::ToolStart(call) => format!(
            "tool request: {} {}",
            call.name,
            truncate_middle(&call.arguments.to_string(), MAX_LOGGED_BYTES).replace('\n', " ")
        ),
        Event::Retry { wait, reason } => format!("retry in {wait:.1?}: {}", quote_text(reason)),
        Event::Entry(entry) => match &entry.kind {
            EntryKind::User { text, .. } | EntryKind::Command { text, .. } => format!("prompt: {}", quote_text(text)),
            EntryKind::ToolResult { result, .. } => {
                format!(
                    "tool result: {}{} {}",
                    result.name,
                    if result.is_error { " (error)" } else { "" },
                    quote_text(&result.text)
                )
            }
            EntryKind::Compaction { tokens_before, .. } => format!("compaction: from {tokens_before} tokens"),
            EntryKind::TurnEnd { outcome, usage, .. } => {
                format!("turn end: {outcome:?}, {} tokens", usage.total_tokens()).to_lowercase()
            }
            _ => return None,
        },
        Event::Text(_) | Event::Reasoning(_) | Event::Output(_) | Event::Status(_) => return None,
    })
}

fn create_trace_directory(root: &Path) -> io::Result<PathBuf> {
    if root.is_symlink() {
        return Err(io::Error::other("`trace` there is a symbolic link"));
    }
    DirBuilder::new().recursive(true).mode(0o700).create(root)?;
    let name = Timestamp::now().strftime("%Y-%m-%dT%H-%M-%S%.6fZ").to_string();
    let directory = root.join(&name);
    DirBuilder::new().mode(0o700).create(&directory)?;
    // `trace/` may contain the project's own files, which git must not ignore.
    fs::write(directory.join(".gitignore"), "*\n")?;
    // Creation fails if the file exists, and an existing `.gitignore` must stay unchanged.
    if let Ok(mut ignore) = File::create_new(root.join(".gitignore")) {
        ignore.write_all(b"/.gitignore\n/latest\n")?;
    }
    let latest = root.join("latest");
    if latest.is_symlink() || !latest.exists() {
        symlink(name, directory.join("latest"))?;
        fs::rename(directory.join("latest"), latest)?;
    }
    Ok(directory)
}

fn open_private_file(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(path)
}
