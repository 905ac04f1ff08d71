//! The `agent` tool: child sessions, and messages between sessions.

mod reports;

use futures_util::future::join_all;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use agentd_harness::{
    BoxError, Context, Extension, Prompt, Status, Tool, ToolEffects, ToolOutput, ToolSpec, async_trait,
};
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::budget;
use crate::config::SettingsSource;
use crate::events::{SessionEvent, SessionSubscriber};
use crate::ids::Account;
use crate::scheduler::Job;
use crate::sessions::{NewSession, SessionEntry, SessionRecord};
pub use reports::ChildReports;
use reports::ChildWaitGuard;

const MAX_DEPTH: usize = 2;
const MAX_CHILDREN: usize = 8;
const MAX_MESSAGES_PER_MINUTE: usize = 30;

/// Ends sessions together with their jobs and descendants.
#[async_trait]
pub trait SessionTerminator: Send + Sync {
    /// Stops a session and then its descendants. Returns its jobs that were paused, and its number of queued prompts.
    async fn stop_session_tree(&self, session_entry: &Arc<SessionEntry>) -> crate::Result<(Vec<Job>, usize)>;

    /// Removes the oldest of `sessions` that unattended work created and that have stopped. A failure is logged.
    async fn prune_stopped_sessions(&self, sessions: Vec<Arc<SessionEntry>>);
}

#[derive(Clone)]
pub struct Children {
    settings: SettingsSource,
    reports: Arc<ChildReports>,
    terminator: Arc<dyn SessionTerminator>,
    session_entry: Arc<SessionEntry>,
    sent_at: Arc<Mutex<VecDeque<Instant>>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Arguments {
    action: Action,
    /// A session's name; optional for start
    name: Option<String>,
    /// The task or message
    text: Option<String>,
    /// For start: return its answer. Otherwise you are told when it ends
    #[serde(default)]
    wait: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Action {
    Start,
    Wait,
    Message,
    Stop,
}

impl Children {
    pub fn new(
        settings: SettingsSource,
        reports: Arc<ChildReports>,
        terminator: Arc<dyn SessionTerminator>,
        session_entry: Arc<SessionEntry>,
    ) -> Self {
        Self { settings, reports, terminator, session_entry, sent_at: Arc::default() }
    }

    /// Builds an unattended prompt. It is charged to the turn's account, or else to `Account::Agents`.
    fn build_prompt(&self, cx: &Context, text: Option<String>) -> Result<Prompt, BoxError> {
        let mut sent_at = self.sent_at.lock();
        sent_at.retain(|time| time.elapsed() < Duration::from_secs(60));
        if sent_at.len() >= MAX_MESSAGES_PER_MINUTE {
            return Err(format!("A session may send {MAX_MESSAGES_PER_MINUTE} messages a minute; wait.").into());
        }
        sent_at.push_back(Instant::now());
        let origin = budget::derive_unattended_origin(cx, Account::Agents)?;
        Ok(Prompt { text: text.ok_or("Give the `text`.")?, origin, follow_up: true })
    }

    async fn start_child(
        &self,
        cx: &Context,
        name: Option<String>,
        prompt: &Prompt,
    ) -> Result<Arc<SessionEntry>, BoxError> {
        let sessions = &self.reports.sessions;
        let workspace = cx.workspace();
        let ancestors =
            std::iter::successors(self.session_entry.record().parent, |id| sessions.find_by_id(id)?.record().parent);
        if ancestors.take(MAX_DEPTH).count() >= MAX_DEPTH {
            return Err(format!("Children go at most {MAX_DEPTH} deep; do this task yourself.").into());
        }
        if sessions.list_children(&self.session_entry).iter().filter(|child| !child.is_stopped()).count()
            >= MAX_CHILDREN
        {
            return Err(format!("A session may have {MAX_CHILDREN} children; `stop` one that is done.").into());
        }
        self.session_entry.update(|record| record.has_children = true).await?;
        let permissions = prompt.origin.scope().map(|scope| scope.permissions);
        let record = SessionRecord {
            name: name.unwrap_or_default(),
            parent: Some(self.session_entry.id.clone()),
            permissions,
            job: self.session_entry.record().job.or_else(|| Account::from_origin(&cx.origin())),
            ..self.session_entry.record().into_template()
        };
        let settings = self.settings.load(&workspace)?;
        let terminator = self.terminator.clone();
        let reports = self.reports.clone();
        let env = Arc::unwrap_or_clone(workspace.env);
        let prompt = prompt.clone();
        let parent = self.session_entry.clone();
        // A separate task, so that an interrupt cannot leave a session partly created.
        let creation = tokio::spawn(async move {
            if record.job.is_some() {
                terminator.prune_stopped_sessions(reports.sessions.list_children(&parent)).await;
            }
            let request =
                NewSession { id: None, record, env, settings: &settings, first_prompt: Some(&prompt), history: None };
            let child = reports.sessions.create(request).await?.session_entry.clone();
            reports.save_cursor(&child, 0).await.map(|()| child)
        });
        Ok(creation.await??)
    }

    fn find_child(&self, name: &str) -> Result<Arc<SessionEntry>, BoxError> {
        let session_entry = self.reports.sessions.find(name)?;
        if session_entry.record().parent.as_ref() != Some(&self.session_entry.id) {
            return Err("That session is not your child.".into());
        }
        Ok(session_entry)
    }
}

impl ChildReports {
    /// Waits for the active children of `parent` to finish, and returns their reports.
    pub async fn await_children(self: &Arc<Self>, parent: &SessionEntry) -> Vec<String> {
        let children = self.sessions.list_children(parent);
        let active_children =
            children.iter().filter(|child| matches!(child.to_view().status, Status::Running | Status::Waiting(_)));
        let reports = join_all(active_children.map(|child| self.await_child(child, None))).await;
        reports.into_iter().map(|report| report.unwrap_or_else(|cause| cause.to_string())).collect()
    }

    async fn await_child(
        self: &Arc<Self>,
        child: &Arc<SessionEntry>,
        task: Option<Prompt>,
    ) -> Result<String, BoxError> {
        let wait_guard = ChildWaitGuard::new(self.clone(), child.clone());
        let lease = self.sessions.acquire_lease(child).await?;
        if let Some(task) = task {
            lease.session.send(task).await?;
        }
        if lease.session.wait_until_idle().await.is_err() {
            // Only advances the report cursor. If that fails, the report is sent as a message instead.
            let _ = wait_guard.take_report().await;
            return Err(format!("Your child {} was stopped before it finished.", child.name()).into());
        }
        if let Status::Blocked(reason) = child.to_view().status {
            return Err(format!("{} cannot run: {reason}", child.name()).into());
        }
        wait_guard.take_report().await
    }
}

#[async_trait]
impl Tool for Children {
    fn spec(&self) -> ToolSpec {
        ToolSpec::new::<Arguments>(
            "agent",
            "Start a child agent here with a task (it sees nothing else), wait for it or stop it, or message any session.",
        )
    }

    fn effects(&self) -> ToolEffects {
        ToolEffects::HOST_STATE
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        let Arguments { action, name, text, wait } = serde_json::from_value(arguments)?;
        let sessions = &self.reports.sessions;
        let name = name.filter(|name| !name.is_empty());
        let require_name = || name.as_deref().ok_or("Give the session's `name`.");
        let text = match action {
            Action::Start => {
                let task = self.build_prompt(cx, text)?;
                let child = self.start_child(cx, name, &task).await?;
                if wait {
                    return Ok(self.reports.await_child(&child, Some(task)).await?.into());
                }
                sessions.acquire_lease(&child).await?.session.send(task).await?;
                format!("Started {}. You will get a message when it ends.", child.name())
            }
            Action::Wait => self.reports.await_child(&self.find_child(require_name()?)?, None).await?,
            Action::Message => {
                let prompt = self.build_prompt(cx, text)?;
                let text = format!("Message from the session {}:\n{}", self.session_entry.name(), prompt.text);
                sessions
                    .acquire_lease(&sessions.find(require_name()?)?)
                    .await?
                    .session
                    .send(Prompt { text, ..prompt })
                    .await?;
                "Sent.".into()
            }
            Action::Stop => {
                let child = self.find_child(require_name()?)?;
                // The guard suppresses the report message, because the parent stopped the child itself.
                let wait_guard = ChildWaitGuard::new(self.reports.clone(), child.clone());
                self.terminator.stop_session_tree(&child).await?;
                wait_guard.take_report().await.map(|_| "Stopped.".to_owned())?
            }
        };
        Ok(text.into())
    }
}

impl Extension for Children {
    fn name(&self) -> &str {
        "children"
    }

    fn list_tools(&self) -> Vec<Arc<dyn Tool>> {
        vec![Arc::new(self.clone())]
    }
}

impl SessionSubscriber for Children {
    fn handle_event(&self, event: SessionEvent<'_>) {
        if matches!(event, SessionEvent::TurnEnded(_)) && self.session_entry.parent().is_some() {
            tokio::spawn(self.reports.clone().send_pending_reports(self.session_entry.clone()));
        }
    }
}
