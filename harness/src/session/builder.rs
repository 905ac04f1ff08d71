//! The builder that configures and starts a session.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::RwLock;

use super::{ContextItem, Session, SessionError, SessionState, ToolRegistry, actor, preview};
use crate::journal::{Journal, Subscriber};
use crate::model::ModelSource;
use crate::transcript::{self, History, Transcript};
use crate::{BoxError, EntryKind, Event, Extension, Tool, Workspace};

/// A session that has not started. It has no tools or commands, and reads nothing from disk, until they are added.
#[must_use]
pub struct Builder {
    models: Box<dyn ModelSource>,
    workspace: Workspace,
    system_prompt: String,
    tools: Vec<Arc<dyn Tool>>,
    active_tools: Option<Vec<String>>,
    extensions: Vec<Arc<dyn Extension>>,
    transcript: Option<PathBuf>,
    subscriber: Option<Subscriber>,
}

impl Builder {
    pub(super) fn new(models: Box<dyn ModelSource>, workspace: Workspace) -> Self {
        Self {
            models,
            workspace,
            system_prompt: include_str!("system.md").trim_end().into(),
            tools: Vec::new(),
            active_tools: None,
            extensions: Vec::new(),
            transcript: None,
            subscriber: None,
        }
    }

    /// Replaces the base system prompt. `{cwd}` in `text` is replaced by the session's directory.
    pub fn system_prompt(self, text: impl Into<String>) -> Self {
        Self { system_prompt: text.into(), ..self }
    }

    /// Adds a tool.
    pub fn tool(mut self, tool: impl Tool) -> Self {
        self.tools.push(Arc::new(tool));
        self
    }

    /// Offers only these tools, unless an extension chooses others for a step.
    pub fn active_tools(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { active_tools: Some(names.into_iter().map(Into::into).collect()), ..self }
    }

    /// Adds an extension. Hooks run in the order that extensions were added.
    pub fn extension(mut self, extension: impl Extension) -> Self {
        self.extensions.push(Arc::new(extension));
        self
    }

    /// Sets the function that receives every entry, status change and tool start, in order and without loss. It runs
    /// outside the transcript's lock, and before the call that caused the event returns. It may read the session, but
    /// must not write to it.
    pub fn subscriber(self, subscriber: impl Fn(&Event) + Send + Sync + 'static) -> Self {
        Self { subscriber: Some(Box::new(subscriber)), ..self }
    }

    /// Keeps the transcript in this file, and resumes from it if it exists. The default is memory.
    pub fn transcript(self, path: impl Into<PathBuf>) -> Self {
        Self { transcript: Some(path.into()), ..self }
    }

    /// Starts the session on the current Tokio runtime, and resumes any prompts that are queued in its transcript.
    pub fn start(mut self) -> Result<Session, SessionError> {
        let tool_registry = self.build_tool_registry()?;
        let (transcript, entries) = match &self.transcript {
            Some(path) => Transcript::open(path)?,
            None => (Transcript::in_memory(), Vec::new()),
        };
        let is_new = transcript.last_seq() == 0;
        let journal = Journal::new(transcript, &entries, self.extensions.clone(), self.subscriber.take());
        if is_new {
            journal.append(EntryKind::Session { version: transcript::VERSION })?;
        }
        let shared = self.into_state(journal, tool_registry);
        Ok(Session { mailbox: actor::spawn(shared.clone())?, shared })
    }

    /// Returns the contents of the next request. Nothing is started or written, so the session may be running
    /// elsewhere.
    pub async fn preview(self) -> Result<Vec<ContextItem>, BoxError> {
        let tool_registry = self.build_tool_registry()?;
        let path = self.transcript.clone();
        let load_entries = move || path.map(|path| History::open(&path)?.load_since_checkpoint()).transpose();
        let entries = tokio::task::spawn_blocking(load_entries).await??.map(|(_, entries)| entries).unwrap_or_default();
        preview::list_context_items(
            self.into_state(Journal::new(Transcript::in_memory(), &entries, Vec::new(), None), tool_registry),
        )
        .await
    }

    fn build_tool_registry(&self) -> Result<ToolRegistry, SessionError> {
        ToolRegistry::new(self.tools.clone(), &self.extensions, self.active_tools.as_deref())
    }

    fn into_state(self, journal: Journal, tool_registry: ToolRegistry) -> Arc<SessionState> {
        // The path's hash is the same after a restart, and reveals nothing to the provider.
        let hash_path = |path: &PathBuf| xxhash_rust::xxh3::xxh3_64(path.as_os_str().as_encoded_bytes());
        let cache_key = self.transcript.as_ref().map_or_else(|| fastrand::u64(..), hash_path);
        Arc::new(SessionState {
            journal,
            tool_registry: RwLock::new(Arc::new(tool_registry)),
            has_started: Default::default(),
            is_queue_paused: Default::default(),
            extensions: self.extensions,
            base_prompt: self.system_prompt,
            models: self.models.into(),
            workspace: RwLock::new(self.workspace),
            span: tracing::Span::current(),
            observed_limits: Default::default(),
            cache_key: format!("{cache_key:016x}").into(),
        })
    }
}
