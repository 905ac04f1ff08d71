//! The session's actor. It admits prompts, runs one turn at a time, and records the end of each turn.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::task::{self, AbortHandle, JoinError, JoinSet};
use tracing::Instrument;

use super::rewind::QueuePause;
use super::{MAX_QUEUED_PROMPTS, PromptHandle, Session, SessionError, SessionState, Turn, TurnResult};
use crate::journal::JournalState;
use crate::model::Model;
use crate::transcript::TranscriptError;
use crate::turn_end::USER_INTERRUPT_MESSAGE;
use crate::{
    Admission, BoxError, EntryKind, Event, InterruptSource, Part, Prompt, PromptId, Status, TurnEnd, TurnEndReason,
    Usage, get_error_kind,
};

const CRASH_MESSAGE: &str = "the session's process ended during this turn; send a message to carry on";
const INTERRUPTED_CALL_MESSAGE: &str =
    "This call was interrupted and may have partly run. Check its effects before repeating it.";
const UNSTARTED_CALL_MESSAGE: &str = "This call did not run: the turn was interrupted while it waited for approval.";

/// The time that `on_turn_end` hooks get when the actor, and not the turn's task, runs them.
const END_HOOK_TIMEOUT: Duration = Duration::from_secs(5);

/// A send fails only if the caller has stopped waiting, so the actor ignores that error.
type Reply<T> = oneshot::Sender<T>;

pub(super) enum Request {
    Submit(Prompt, Reply<Result<PromptHandle, SessionError>>),
    Interrupt(Reply<bool>),
    Withdraw(Box<dyn Fn(&Prompt) -> bool + Send>, String, Reply<Result<(), SessionError>>),
    RecheckQueue(Reply<()>),
    PauseQueue(Session, Reply<Result<QueuePause, SessionError>>),
    WaitUntilIdle(Reply<()>),
    Stop { reason: String, keep_pending_approval: bool, reply: Reply<()> },
}

/// Ends any turn that a crash left active, and then starts the actor.
pub(super) fn spawn(shared: Arc<SessionState>) -> Result<mpsc::Sender<Request>, TranscriptError> {
    let mut journal = shared.journal.lock();
    let must_resume = journal.conversation.approval.is_some();
    let mut crashed_turn = None;
    if !must_resume {
        let prompts = journal.conversation.state.active_prompts.clone();
        if !prompts.is_empty() {
            crashed_turn = Some(Turn::new(shared.clone(), prompts, 0, None));
        }
        close_turn(&mut journal, InterruptSource::Crash, CRASH_MESSAGE)?;
    }
    let resumed_start_seq = match journal.conversation.state.active_prompts.first() {
        Some((prompt_id, _)) => journal.transcript.history().find_start_seq(*prompt_id)?,
        None => 0,
    };
    drop(journal);
    let (sender, mailbox) = mpsc::channel(32);
    let span = shared.span.clone();
    let actor = Actor {
        shared,
        tasks: JoinSet::new(),
        turns: HashMap::new(),
        current_task: None,
        must_resume,
        resumed_start_seq,
        waiters: HashMap::new(),
        idle_waiters: Vec::new(),
        unrecorded_ends: Vec::new(),
    };
    tokio::spawn(actor.run(mailbox, crashed_turn).instrument(span));
    Ok(sender)
}

struct Actor {
    shared: Arc<SessionState>,
    /// The current turn, and any immediate commands that run concurrently with it.
    tasks: JoinSet<Result<(), BoxError>>,
    turns: HashMap<task::Id, Arc<Turn>>,
    current_task: Option<AbortHandle>,
    /// Whether the transcript has an active turn that is waiting for approval, and that no task runs yet.
    must_resume: bool,
    /// The entry that started that turn. Its file changes are recorded under this number, which a rewind selects by.
    resumed_start_seq: u64,
    waiters: HashMap<PromptId, Reply<Result<TurnResult, SessionError>>>,
    idle_waiters: Vec<Reply<()>>,
    /// The `TurnEnd` entries that could not be written, for example on a full disk. The flag is false for an immediate
    /// command.
    unrecorded_ends: Vec<(bool, EntryKind)>,
}

impl Actor {
    async fn run(mut self, mut mailbox: mpsc::Receiver<Request>, crashed_turn: Option<Arc<Turn>>) {
        let turn = Turn::new(self.shared.clone(), vec![(0, crate::PromptOrigin::User)], 0, None);
        for extension in &self.shared.extensions {
            let cx = turn.create_context(extension.name());
            if let Err(error) = extension.start(&cx).await.or_else(|error| cx.warn(error.to_string())) {
                tracing::warn!(extension = extension.name(), %error, "cannot record that an extension failed to start");
            }
        }
        if let Some(turn) = crashed_turn {
            tracing::warn!(parent: &turn.create_span(), "the previous process ended during this turn");
            notify_aborted_end(turn, TurnEndReason::Interrupted { source: InterruptSource::Crash }).await;
        }
        self.shared.has_started.send_replace(true);
        self.start_next_prompt().await;
        loop {
            tokio::select! {
                biased;
                Some(join_result) = self.tasks.join_next_with_id() => {
                    self.finish_turn(join_result, InterruptSource::User, USER_INTERRUPT_MESSAGE).await;
                    self.start_next_prompt().await;
                }
                request = mailbox.recv() => match request {
                    Some(request) => if self.handle_request(request).await.is_break() { return },
                    None => return self.stop("the session was closed", true).await,
                },
            }
            if self.tasks.is_empty() {
                for reply in self.idle_waiters.drain(..) {
                    let _ = reply.send(());
                }
            }
        }
    }

    async fn handle_request(&mut self, request: Request) -> ControlFlow<()> {
        match request {
            Request::Submit(prompt, reply) => _ = reply.send(self.submit_prompt(prompt).await),
            Request::Interrupt(reply) => {
                match &self.current_task {
                    Some(task) => task.abort(),
                    None => self.tasks.abort_all(),
                }
                let _ = reply.send(!self.tasks.is_empty());
            }
            Request::Withdraw(matches, reason, reply) => {
                let queue = self.shared.journal.lock().conversation.state.queue.clone();
                let prompts = queue.iter().filter(|(_, prompt)| matches(prompt)).map(|(id, _)| *id).collect();
                let _ = reply.send(self.withdraw_prompts(prompts, reason).map_err(Into::into));
            }
            Request::RecheckQueue(reply) => {
                if self.current_task.is_none() && self.resolve_model_or_block().await.is_some() {
                    self.set_idle();
                    self.start_next_prompt().await;
                }
                let _ = reply.send(());
            }
            Request::PauseQueue(session, reply) => _ = reply.send(self.pause_queue(session)),
            Request::WaitUntilIdle(reply) => self.idle_waiters.push(reply),
            Request::Stop { reason, keep_pending_approval, reply } => {
                self.stop(&reason, keep_pending_approval).await;
                let _ = reply.send(());
                return ControlFlow::Break(());
            }
        }
        ControlFlow::Continue(())
    }

    async fn submit_prompt(&mut self, prompt: Prompt) -> Result<PromptHandle, SessionError> {
        let command = self.shared.route_prompt(&prompt)?.map(|(_, command)| command);
        let (immediate, background) = command.map_or((false, false), |command| (command.immediate, command.background));
        let queued = self.shared.journal.lock().get_stats().queued_count;
        let (waiter, result) = oneshot::channel();
        let id = if immediate {
            self.spawn_turn(prompt, None, None)?.0
        } else if self.current_task.is_none()
            && !self.must_resume
            && queued == 0
            && let Some(model) = self.resolve_model_or_block().await
            && self.admit_prompt(&prompt) == Admission::Accept
        {
            self.start_turn(prompt, None, model)?
        } else if queued >= MAX_QUEUED_PROMPTS {
            return Err(SessionError::QueueFull);
        } else {
            self.shared.journal.append(EntryKind::Queued(prompt))?
        };
        self.waiters.insert(id, waiter);
        self.start_next_prompt().await;
        Ok(PromptHandle { id, immediate: immediate && !background, result })
    }

    fn pause_queue(&mut self, session: Session) -> Result<QueuePause, SessionError> {
        if !self.tasks.is_empty() || self.must_resume {
            return Err(SessionError::TurnRunning);
        }
        self.flush_turn_ends()?;
        QueuePause::acquire(session)
    }

    /// Starts the next queued prompt, unless a turn is running or the session is blocked.
    async fn start_next_prompt(&mut self) {
        if self.current_task.is_some() {
            return;
        }
        if self.must_resume {
            return self.resume_turn().await;
        }
        if self.shared.journal.lock().get_stats().queued_count == 0 {
            if self.get_status() == Status::Running {
                self.set_idle();
            }
            return;
        }
        let Some(model) = self.resolve_model_or_block().await else { return };
        if let Err(error) = self.start_first_admitted(model) {
            return self.set_blocked(error.to_string());
        }
        self.set_idle();
    }

    async fn resume_turn(&mut self) {
        let Some(model) = self.resolve_model_or_block().await else { return };
        let mut journal = self.shared.journal.lock();
        let prompts = journal.conversation.state.active_prompts.clone();
        let status = journal.get_pending_approval().map(Status::Waiting);
        journal.emit(Event::Status(status.unwrap_or(Status::Running)));
        drop(journal);
        let turn = Turn::new(self.shared.clone(), prompts, self.resumed_start_seq, model);
        let task = self.tasks.spawn(turn.clone().run(None).instrument(turn.create_span()));
        self.turns.insert(task.id(), turn);
        self.current_task = Some(task);
        self.must_resume = false;
    }

    fn start_first_admitted(&mut self, model: Option<Arc<dyn Model>>) -> Result<(), TranscriptError> {
        let mut deferred_count = 0;
        loop {
            let next = self.shared.journal.lock().conversation.state.queue.get(deferred_count).cloned();
            let Some((id, prompt)) = next else { return Ok(()) };
            match self.admit_prompt(&prompt) {
                Admission::Accept => return self.start_turn(prompt, Some(id), model).map(drop),
                Admission::Defer => deferred_count += 1,
                Admission::Reject(reason) => self.withdraw_prompts(vec![id], reason)?,
            }
        }
    }

    fn admit_prompt(&self, prompt: &Prompt) -> Admission {
        if self.shared.is_queue_paused.load(Ordering::Acquire) {
            return Admission::Defer;
        }
        let mut decisions = self.shared.extensions.iter().map(|extension| extension.admit_prompt(prompt));
        decisions.find(|decision| *decision != Admission::Accept).unwrap_or(Admission::Accept)
    }

    /// Returns the optional model for the next turn. If no turn can run, blocks the session and returns the outer
    /// `None`.
    async fn resolve_model_or_block(&mut self) -> Option<Option<Arc<dyn Model>>> {
        let result = match self.flush_turn_ends() {
            Ok(()) => self.shared.models.resolve(&self.shared.workspace()).await,
            Err(error) => Err(error.into()),
        };
        match result {
            Ok(model) => Some(model),
            Err(error) => {
                self.set_blocked(error.to_string());
                None
            }
        }
    }

    fn set_blocked(&mut self, reason: String) {
        tracing::debug!("session blocked");
        let reason: Arc<str> = reason.into();
        let mut journal = self.shared.journal.lock();
        for (id, _) in &journal.conversation.state.queue {
            if let Some(waiter) = self.waiters.remove(id) {
                let _ = waiter.send(Err(SessionError::Blocked(reason.clone())));
            }
        }
        journal.emit(Event::Status(Status::Blocked(reason)));
    }

    fn set_idle(&self) {
        if self.current_task.is_none() {
            self.shared.journal.lock().emit(Event::Status(Status::Idle));
        }
    }

    fn start_turn(
        &mut self,
        prompt: Prompt,
        queued: Option<PromptId>,
        model: Option<Arc<dyn Model>>,
    ) -> Result<PromptId, TranscriptError> {
        let (id, task) = self.spawn_turn(prompt, queued, Some(model))?;
        self.current_task = Some(task);
        Ok(id)
    }

    /// The outer `None` of `model` selects an immediate command, which runs concurrently with the current turn.
    fn spawn_turn(
        &mut self,
        prompt: Prompt,
        queued: Option<PromptId>,
        model: Option<Option<Arc<dyn Model>>>,
    ) -> Result<(PromptId, AbortHandle), TranscriptError> {
        let mut journal = self.shared.journal.lock();
        let seq = journal.append(prompt.to_start_entry(queued))?;
        if model.is_some() {
            journal.emit(Event::Status(Status::Running));
        }
        drop(journal);
        let id = queued.unwrap_or(seq);
        let turn = Turn::new(self.shared.clone(), vec![(id, prompt.origin.clone())], seq, model.clone().flatten());
        let span = turn.create_span();
        tracing::debug!(parent: &span, is_immediate = model.is_none(), "turn started");
        let task = match model {
            Some(_) => self.tasks.spawn(turn.clone().run(Some(prompt)).instrument(span)),
            None => self.tasks.spawn(turn.clone().run_immediate_command(prompt).instrument(span)),
        };
        self.turns.insert(task.id(), turn);
        Ok((id, task))
    }

    /// `source` and `abort_message` describe the ending if the task was aborted.
    async fn finish_turn(
        &mut self,
        join_result: Result<(task::Id, Result<(), BoxError>), JoinError>,
        source: InterruptSource,
        abort_message: &str,
    ) {
        let task = join_result.as_ref().map_or_else(JoinError::id, |(task, _)| *task);
        let Some(turn) = self.turns.remove(&task) else { return };
        let (reason, error) = match &join_result {
            Ok((_, Ok(()))) => (TurnEndReason::Completed, None),
            Ok((_, Err(error))) => (turn.classify_error(error), Some(error.to_string())),
            Err(error) if error.is_cancelled() => (TurnEndReason::Interrupted { source }, Some(abort_message.into())),
            Err(error) => (TurnEndReason::Failed, Some(format!("a bug ended this turn: {error}"))),
        };
        let kind = match &join_result {
            Ok((_, result)) => result.as_ref().err().map(get_error_kind),
            Err(error) => error.is_panic().then_some("Panic"),
        };
        let was_current = self.current_task.take_if(|current_task| current_task.id() == task).is_some();
        if was_current && join_result.is_err() {
            notify_aborted_end(turn.clone(), reason).await;
        }
        let span = turn.create_span();
        let record = turn.record.lock().clone();
        let mut result = TurnResult::new(reason, error, record.replies, record.usage);
        let prompts: Vec<_> = record.prompts.iter().map(|(id, _)| *id).collect();
        tracing::info!(parent: &span, ?reason, kind, tokens = result.usage.total_tokens(), "turn ended");
        if let Err(error) = self.record_turn_end(was_current, &prompts, &result).await {
            tracing::error!(parent: &span, %error, "cannot record the end of the turn");
            result = TurnResult::new(TurnEndReason::Failed, Some(error.to_string()), result.replies, result.usage);
        }
        // The status is updated before the waiters are notified, so that they observe it. An immediate command may have
        // fixed the error that blocked the session.
        let is_drained = was_current && self.shared.journal.lock().get_stats().queued_count == 0;
        if !self.unrecorded_ends.is_empty()
            && self.current_task.is_none()
            && let Some(reason) = result.error.clone()
        {
            self.set_blocked(reason);
        } else if is_drained
            || (!was_current
                && matches!(self.get_status(), Status::Blocked(_))
                && self.resolve_model_or_block().await.is_some())
        {
            self.set_idle();
        }
        for (waiter, first_reply_index) in record
            .prompts
            .iter()
            .filter_map(|(id, first_reply_index)| Some((self.waiters.remove(id)?, *first_reply_index)))
        {
            let _ =
                waiter.send(Ok(TurnResult { replies: result.replies[first_reply_index..].into(), ..result.clone() }));
        }
    }

    async fn record_turn_end(
        &mut self,
        was_current: bool,
        prompts: &[PromptId],
        end: &TurnResult,
    ) -> Result<(), TranscriptError> {
        self.unrecorded_ends
            .push((was_current, EntryKind::from_turn_end(prompts.into(), end.reason, end.error.clone(), end.usage)));
        self.flush_turn_ends()?;
        self.shared.journal.sync().await
    }

    fn flush_turn_ends(&mut self) -> Result<(), TranscriptError> {
        while let Some((was_current, end)) = self.unrecorded_ends.first() {
            let mut journal = self.shared.journal.lock();
            if *was_current {
                close_step(&mut journal)?;
            }
            journal.append(end.clone())?;
            self.unrecorded_ends.remove(0);
        }
        Ok(())
    }

    fn withdraw_prompts(&mut self, prompts: Vec<PromptId>, reason: String) -> Result<(), TranscriptError> {
        if prompts.is_empty() {
            return Ok(());
        }
        let result = TurnResult::new(TurnEndReason::Withdrawn, Some(reason), Vec::new(), Usage::default());
        self.shared.journal.append(EntryKind::from_turn_end(
            prompts.clone(),
            result.reason,
            result.error.clone(),
            result.usage,
        ))?;
        for waiter in prompts.iter().filter_map(|id| self.waiters.remove(id)) {
            let _ = waiter.send(Ok(result.clone()));
        }
        Ok(())
    }

    async fn stop(&mut self, reason: &str, keep_pending_approval: bool) {
        self.tasks.abort_all();
        while let Some(join_result) = self.tasks.join_next_with_id().await {
            let task = join_result.as_ref().map_or_else(JoinError::id, |(task, _)| *task);
            let is_waiting = self.shared.journal.lock().conversation.approval.is_some();
            if !(keep_pending_approval
                && is_waiting
                && self.current_task.as_ref().is_some_and(|current_task| current_task.id() == task))
            {
                self.finish_turn(join_result, InterruptSource::Stop, reason).await;
            }
        }
        if self.must_resume && !keep_pending_approval {
            let closed = close_turn(&mut self.shared.journal.lock(), InterruptSource::Stop, reason);
            if let Err(error) = closed {
                tracing::error!(%error, "cannot close the waiting turn; it resumes when the session next starts");
            }
        }
        for extension in &self.shared.extensions {
            extension.stop().await;
        }
        self.shared.journal.lock().emit(Event::Status(Status::Stopped));
    }

    fn get_status(&self) -> Status {
        self.shared.journal.lock().get_stats().status
    }
}

/// Runs the `on_turn_end` hooks of a turn whose own task cannot. A separate task keeps a panic out of the actor.
async fn notify_aborted_end(turn: Arc<Turn>, reason: TurnEndReason) {
    let hooks =
        async move { tokio::time::timeout(END_HOOK_TIMEOUT, turn.notify_end(TurnEnd { reason, reply: None })).await };
    if !matches!(tokio::spawn(hooks).await, Ok(Ok(()))) {
        tracing::warn!("an `on_turn_end` hook timed out or panicked");
    }
}

/// Ends a turn that no task is running.
fn close_turn(journal: &mut JournalState, source: InterruptSource, message: &str) -> Result<(), TranscriptError> {
    close_step(journal)?;
    let prompts = journal.conversation.list_active_prompt_ids();
    if !prompts.is_empty() {
        let reason = TurnEndReason::Interrupted { source };
        journal.append(EntryKind::from_turn_end(prompts, reason, Some(message.into()), Usage::default()))?;
    }
    Ok(())
}

/// Stores the text of an interrupted reply and a result for every pending call, so that the next request is valid.
pub(super) fn close_step(journal: &mut JournalState) -> Result<(), TranscriptError> {
    let partial = std::mem::take(&mut journal.partial);
    if !partial.trim().is_empty() {
        journal.append(EntryKind::Assistant { content: vec![Part::text(partial)], model: None, usage: None })?;
    }
    let text = if journal.conversation.approval.is_some() { UNSTARTED_CALL_MESSAGE } else { INTERRUPTED_CALL_MESSAGE };
    for call in journal.conversation.pending_calls.clone() {
        let result = call.to_result(text.into(), true);
        journal.append(EntryKind::ToolResult { result, details: serde_json::Value::Null })?;
    }
    Ok(())
}
