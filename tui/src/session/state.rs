//! The state of the session view.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use agentd_proto::v1::{Command, Job, Prompt, Session, Snapshot, ToolCall};

use super::blocks::Block;
use super::files::PathCompleter;
use super::login::{self, Login};
use super::menu::Menu;
use super::rewind;
use super::scrollback::Scrollback;
use crate::editor::Editor;
use crate::terminal::Size;

pub const QUIT: &str = "quit";

/// tmux reports the size every 250 ms during a drag, so a resize ends only after a longer interval.
const RESIZE_DEBOUNCE: Duration = Duration::from_millis(400);

const NO_MODEL_MESSAGE: &str = "No model yet: use /login PROVIDER, or set a key such as OPENAI_API_KEY.\n\
    Or try /academy, which works without one.";

pub struct State {
    pub session: Session,
    /// Sorted by name.
    pub commands: Vec<Command>,
    /// The queued prompts, keyed by id.
    pub queue: BTreeMap<u64, Prompt>,
    /// The calls that have no result yet. The first is the one that runs.
    pub calls: Vec<ToolCall>,
    /// The tail of the running command's output.
    pub output: String,
    pub activity: Activity,
    pub connection: Connection,
    pub scrollback: Scrollback,
    pub editor: Editor,
    /// The active login prompt, which receives keys instead of the editor.
    pub login: Option<Login>,
    pub menu: Option<Menu>,
    /// The Ctrl+R search query, and whether it has a match.
    pub search: Option<(String, bool)>,
    /// The index of the completion candidate selected with the arrow keys.
    pub selected_candidate: Option<usize>,
    /// Whether the last key was the first Esc of a possible Esc Esc.
    pub is_escape_pending: bool,
    pub files: PathCompleter,
    /// When this client saw the turn begin.
    pub running_since: Option<Instant>,
    pub size: Size,
    /// The time at which the current resize is considered finished.
    resize_deadline: Option<Instant>,
    /// The home directory, which is displayed as `~`.
    pub home: Option<PathBuf>,
    /// Paused jobs, which are listed after the history has been replayed so that they stay visible.
    pub paused_jobs: Vec<Job>,
    /// The prompt id of the last `/help`, to whose output the key bindings are appended.
    pub help_prompt_id: Option<u64>,
    /// The prompt ids of commands that run concurrently with streaming output. Their end does not end that output.
    pub concurrent_prompt_ids: Vec<u64>,
    pub pending_requests: PendingRequests,
    pub is_detaching: bool,
    /// The time at which the user last detached. It is cleared once the "while you were away" marker is written.
    pub away_since_ms: Option<i64>,
    /// When the running call began.
    pub call_started_ms: i64,
    /// The token count of the last request and its reply.
    pub context_tokens: u64,
    /// The session's total cost, if the model's prices are known.
    pub cost: Option<f64>,
}

/// What a running turn is waiting for, apart from a tool.
pub enum Activity {
    Working,
    /// Holds the end of the reasoning that has streamed.
    Thinking(String),
    Retrying {
        at: Instant,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Connection {
    Up,
    Lost,
    /// The session was stopped or removed.
    Closed,
    ShutDown,
}

/// The outstanding requests that must complete before the client detaches.
#[derive(Default)]
pub struct PendingRequests {
    pub in_flight: usize,
    /// The id of the last accepted prompt, and the deadline for waiting for its outcome.
    pub awaited_prompt: Option<(u64, Instant)>,
    /// The highest id of a prompt whose turn has ended.
    pub last_ended_prompt_id: u64,
    /// A session name from a send response that the session's events have not reported yet.
    pub new_name: Option<String>,
}

impl State {
    pub fn new(snapshot: Snapshot, size: Size, home: Option<PathBuf>) -> Self {
        let mut state = Self {
            session: Session::default(),
            commands: Vec::new(),
            queue: BTreeMap::new(),
            calls: Vec::new(),
            output: String::new(),
            activity: Activity::Working,
            connection: Connection::Up,
            scrollback: Scrollback::new(size.text_width(), true),
            editor: Editor::new(),
            login: None,
            menu: None,
            search: None,
            selected_candidate: None,
            is_escape_pending: false,
            files: PathCompleter::default(),
            running_since: None,
            size,
            resize_deadline: None,
            home,
            paused_jobs: Vec::new(),
            help_prompt_id: None,
            concurrent_prompt_ids: Vec::new(),
            pending_requests: PendingRequests::default(),
            is_detaching: false,
            away_since_ms: None,
            call_started_ms: 0,
            context_tokens: 0,
            cost: None,
        };
        state.load_snapshot(snapshot);
        if state.session.clients <= 1 {
            state.away_since_ms = state.session.seen_at_ms;
        }
        if state.session.model.is_none() {
            state.scrollback.add(Block::Plain(NO_MODEL_MESSAGE));
        }
        state
    }

    pub fn load_snapshot(&mut self, snapshot: Snapshot) {
        use agentd_proto::v1::entry::Kind;
        let to_queued_prompt =
            |kind| if let Some(Kind::Queued(prompt)) = kind { Some((prompt.id, prompt)) } else { None };
        self.queue = snapshot.queue.into_iter().filter_map(|entry| to_queued_prompt(entry.kind)).collect();
        self.commands = snapshot.commands;
        let client_commands = [
            (QUIT, "Detach; the session carries on"),
            (login::COMMAND, "Sign in, or store an API key (PROVIDER)"),
            (rewind::COMMAND, rewind::DESCRIPTION),
        ];
        self.commands.extend(
            client_commands.map(|(name, description)| Command { name: name.into(), description: description.into() }),
        );
        self.commands.sort_by(|a, b| a.name.cmp(&b.name));
        self.session = snapshot.session.unwrap_or_default();
        self.output.clear();
        self.paused_jobs.extend(snapshot.paused_jobs);
        self.connection = Connection::Up;
        self.activity = Activity::Working;
        self.pending_requests.new_name = None;
    }

    /// Puts `text` in the editor, before anything that the user has typed meanwhile.
    pub fn prepend_to_draft(&mut self, text: String) {
        let draft = if self.editor.is_empty() { text } else { format!("{text}\n{}", self.editor.get_text()) };
        self.editor.set_text(&draft);
    }

    pub fn resize(&mut self, size: Size, now: Instant) {
        self.resize_deadline =
            if size == self.size { self.resize_deadline.filter(|at| *at > now) } else { Some(now + RESIZE_DEBOUNCE) };
        self.size = size;
        self.scrollback.width = size.text_width();
    }

    pub fn is_resizing(&self) -> bool {
        self.resize_deadline.is_some()
    }

    pub fn name(&self) -> &str {
        self.pending_requests.new_name.as_ref().unwrap_or(&self.session.name)
    }

    pub fn is_running(&self) -> bool {
        self.connection == Connection::Up && ["running", "waiting"].contains(&self.session.status.as_str())
    }

    /// Returns the next time at which the view changes without an event, or `None` while idle.
    pub fn get_next_tick(&self, now: Instant) -> Option<Instant> {
        match self.activity {
            _ if self.is_detaching && self.pending_requests.in_flight > 0 => None,
            _ if self.is_detaching => self.pending_requests.awaited_prompt.map(|(_, deadline)| deadline),
            _ if self.is_resizing() => self.resize_deadline,
            Activity::Retrying { at } if at > now && self.is_running() => {
                Some(now + Duration::new(0, (at - now).subsec_nanos()))
            }
            _ => self.running_since.map(|since| since + Duration::from_secs((now - since).as_secs() + 1)),
        }
    }
}

impl PendingRequests {
    pub fn are_complete(&self, now: Instant) -> bool {
        self.in_flight == 0
            && self.awaited_prompt.is_none_or(|(id, deadline)| id <= self.last_ended_prompt_id || deadline <= now)
    }
}
