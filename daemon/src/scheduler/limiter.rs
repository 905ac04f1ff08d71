//! Limits the number of concurrent runs. A user's turn needs no permit.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroUsize;
use std::sync::Arc;

use tokio::sync::{Semaphore, SemaphorePermit, watch};

use crate::ids::{RunId, SessionId};
use crate::sessions::SessionEntry;

const DEFAULT_CONCURRENT_RUNS: usize = 8;
/// The maximum number of deliveries in progress. Delivery also pauses while this many sessions wait for a run permit.
const MAX_PENDING_DELIVERIES: usize = 16;

pub struct RunLimiter {
    state: watch::Sender<LimiterState>,
    delivery_permits: Semaphore,
}

struct LimiterState {
    limit: usize,
    /// The runs that hold a permit.
    active_runs: HashSet<RunId>,
    /// The sessions to wake when a permit becomes available.
    waiting_sessions: HashMap<SessionId, Arc<SessionEntry>>,
}

impl Default for RunLimiter {
    fn default() -> Self {
        let state = LimiterState {
            limit: DEFAULT_CONCURRENT_RUNS,
            active_runs: HashSet::new(),
            waiting_sessions: HashMap::new(),
        };
        Self { state: watch::Sender::new(state), delivery_permits: Semaphore::new(MAX_PENDING_DELIVERIES) }
    }
}

impl RunLimiter {
    pub fn resize(&self, limit: Option<NonZeroUsize>) {
        self.state.send_modify(|state| {
            let previous_limit = state.limit;
            state.limit = limit.map_or(DEFAULT_CONCURRENT_RUNS, NonZeroUsize::get);
            if previous_limit < state.limit {
                state.wake_waiting_sessions();
            }
        });
    }

    /// Waits until a run may be delivered. Runs that are due together wait here, before their sessions are loaded.
    pub async fn acquire_delivery_permit(&self) -> Option<SemaphorePermit<'_>> {
        // Neither wait can fail: the semaphore is never closed, and `self` owns the channel's sender.
        let permit = self.delivery_permits.acquire().await.ok();
        let _ = self.state.subscribe().wait_for(|state| state.waiting_sessions.len() < MAX_PENDING_DELIVERIES).await;
        permit
    }

    /// Returns whether `run` holds a permit. If not, its session is woken when it should retry.
    pub fn try_acquire(&self, run: &RunId, session_entry: &Arc<SessionEntry>) -> bool {
        let mut is_acquired = true;
        self.state.send_modify(|state| {
            if state.active_runs.len() < state.limit || state.active_runs.contains(run) {
                state.active_runs.insert(run.clone());
            } else {
                state.waiting_sessions.insert(session_entry.id.clone(), session_entry.clone());
                is_acquired = false;
            }
        });
        is_acquired
    }

    /// Acquires a permit even above the limit, for a run that released its permit while it waited for approval.
    pub fn force_acquire(&self, run: &RunId) {
        self.state.send_modify(|state| _ = state.active_runs.insert(run.clone()));
    }

    pub fn release(&self, run: &RunId) {
        self.state.send_modify(|state| {
            if state.active_runs.remove(run) {
                state.wake_waiting_sessions();
            }
        });
    }
}

impl LimiterState {
    /// Wakes every waiting session, because any one of them may have become busy or stopped.
    fn wake_waiting_sessions(&mut self) {
        for (_, session_entry) in self.waiting_sessions.drain() {
            tokio::spawn(session_entry.recheck_queue());
        }
    }
}
