//! Updates run records from one session's events, either live or replayed from the transcript after a crash.

use std::collections::HashMap;
use std::sync::Arc;

use agentd_harness::{PromptId, PromptOrigin, Status, Usage};
use jiff::Timestamp;
use parking_lot::Mutex;

use super::{Run, RunOutcome, RunStatus, Scheduler};
use crate::events::{EndedTurn, SessionEvent, SessionSubscriber};
use crate::ids::{RunId, SessionId};
use crate::store::Batch;

pub struct RunTracker {
    scheduler: Arc<Scheduler>,
    session_id: SessionId,
    state: Mutex<TrackerState>,
}

#[derive(Default)]
struct TrackerState {
    /// The run of each prompt that has been queued or started, and has not ended.
    runs: HashMap<PromptId, RunId>,
    current: Option<CurrentRun>,
    blocked_reason: Option<Arc<str>>,
}

/// The run whose turn is in progress.
#[derive(Clone)]
pub(super) struct CurrentRun {
    prompt_id: PromptId,
    pub id: RunId,
    pub usage: Usage,
    /// Whether the run's next tool call is waiting for approval.
    pub is_awaiting_approval: bool,
}

impl RunTracker {
    pub fn new(scheduler: Arc<Scheduler>, session_id: SessionId) -> Self {
        Self { scheduler, session_id, state: Mutex::default() }
    }

    pub fn set_current_run(&self, prompt_id: PromptId, id: RunId) {
        let mut state = self.state.lock();
        state.runs.insert(prompt_id, id.clone());
        if state.current.as_ref().is_none_or(|current| current.prompt_id != prompt_id) {
            // Only a turn that was waiting for approval starts without a `PromptStarted` event.
            let is_awaiting_approval = state.current.is_none();
            state.current = Some(CurrentRun { prompt_id, id, usage: Usage::default(), is_awaiting_approval });
        }
    }

    /// Returns the runs that have reached the session and have not ended.
    pub(super) fn list_delivered_runs(&self) -> Vec<RunId> {
        self.state.lock().runs.values().cloned().collect()
    }

    pub(super) fn get_current_run(&self) -> Option<CurrentRun> {
        self.state.lock().current.clone()
    }

    /// Applies the part of `event` that the transcript stores. Recovery calls only this.
    pub(super) fn apply_stored_event(&self, event: SessionEvent<'_>) {
        match event {
            SessionEvent::PromptQueued { prompt_id, origin } => {
                self.state.lock().runs.extend(RunId::from_origin(origin).map(|run_id| (prompt_id, run_id)));
            }
            SessionEvent::PromptStarted { prompt_id, origin, time, .. } => self.start_run(prompt_id, origin, time),
            SessionEvent::UsageRecorded { usage, .. } => self.update_current_run(|current| current.usage += usage),
            SessionEvent::ApprovalRequested => self.update_current_run(|current| current.is_awaiting_approval = true),
            SessionEvent::ApprovedCallStarted | SessionEvent::ToolCallFinished { .. } => {
                self.update_current_run(|current| current.is_awaiting_approval = false);
            }
            SessionEvent::TurnEnded(end) => self.end_runs(end),
            _ => {}
        }
    }

    fn update_current_run(&self, update: impl FnOnce(&mut CurrentRun)) {
        if let Some(current) = &mut self.state.lock().current {
            update(current);
        }
    }

    fn start_run(&self, prompt_id: PromptId, origin: &PromptOrigin, time: Timestamp) {
        let Some(id) = RunId::from_origin(origin) else { return };
        {
            let mut state = self.state.lock();
            state.runs.insert(prompt_id, id.clone());
            let run = CurrentRun { prompt_id, id: id.clone(), usage: Usage::default(), is_awaiting_approval: false };
            state.current.get_or_insert(run);
        }
        let mark_started = |run: &mut Run| {
            run.status = RunStatus::Running;
            run.started_at = Some(time.max(run.scheduled_at));
        };
        let mut state = self.scheduler.state.lock();
        let mut batch = Batch::default();
        state.update_run(&id, mark_started, &mut batch);
        // Recovery can rebuild this change from the transcript, so the write needs no sync.
        self.scheduler.store.write_deferred(batch);
    }

    fn end_runs(&self, end: EndedTurn<'_>) {
        let mut state = self.state.lock();
        let ended_current = state.current.take_if(|current| end.prompt_ids.contains(&current.prompt_id));
        let run_ids: Vec<_> = end.prompt_ids.iter().filter_map(|prompt_id| state.runs.remove(prompt_id)).collect();
        drop(state);
        if let Some(current) = ended_current {
            self.scheduler.set_job_writing(&current.id.job, false);
        }
        for run_id in run_ids {
            self.scheduler.end_run(&run_id, RunOutcome::from_turn(end));
            // A run that was cancelled just as it started has acquired a permit after its record ended.
            self.scheduler.limiter.release(&run_id);
        }
    }

    fn set_writing(&self, is_writing: bool) {
        if let Some(current) = self.get_current_run() {
            self.scheduler.set_job_writing(&current.id.job, is_writing);
        }
    }

    fn report_blocked_run(&self) {
        let Some(reason) = self.state.lock().blocked_reason.clone() else { return };
        let run = self
            .scheduler
            .state
            .lock()
            .list_open_runs()
            .find(|run| run.session.as_ref() == Some(&self.session_id))
            .cloned();
        if let Some(run) = run {
            tracing::warn!(run_id = %run.id(), "the run is waiting for a blocked session");
            self.scheduler.listener.on_run_blocked(&run, &reason);
        }
    }

    /// While a run waits for approval, it holds no permit and writes no file.
    fn apply_status(&self, status: &Status) {
        self.state.lock().blocked_reason =
            if let Status::Blocked(reason) = status { Some(reason.clone()) } else { None };
        self.report_blocked_run();
        let Some(current) = self.get_current_run() else { return };
        match status {
            Status::Waiting(_) => {
                self.update_current_run(|current| current.is_awaiting_approval = true);
                self.scheduler.limiter.release(&current.id);
                self.set_writing(false);
            }
            Status::Running if current.is_awaiting_approval => {
                self.scheduler.limiter.force_acquire(&current.id);
                self.set_writing(true);
            }
            _ => {}
        }
    }
}

impl SessionSubscriber for RunTracker {
    fn handle_event(&self, event: SessionEvent<'_>) {
        self.apply_stored_event(event);
        match event {
            SessionEvent::PromptStarted { origin: PromptOrigin::Job { .. }, is_shell_command: true, .. } => {
                self.set_writing(true)
            }
            SessionEvent::PromptQueued { origin: PromptOrigin::Job { .. }, .. } => self.report_blocked_run(),
            SessionEvent::ToolCallStarted => {
                self.set_writing(!self.get_current_run().is_some_and(|current| current.is_awaiting_approval));
            }
            SessionEvent::ToolCallFinished { .. } => self.set_writing(false),
            SessionEvent::StatusChanged(status) => self.apply_status(status),
            _ => {}
        }
    }
}
