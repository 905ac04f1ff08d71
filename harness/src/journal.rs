//! The only writer of a session's transcript. It writes an entry, applies it and emits its event under one lock.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::broadcast;

use crate::conversation::Conversation;
use crate::transcript::{History, Transcript, TranscriptError};
use crate::{Approval, Entry, EntryKind, Event, Extension, Prompt, PromptId, Status};

/// A receiver that falls behind by more events than this gets a lag error.
const EVENT_CHANNEL_CAPACITY: usize = 1024;

/// A session's history and an event receiver, taken atomically so that no event is missed or duplicated.
pub struct SessionSubscription {
    /// Every entry so far.
    pub history: History,
    /// The text of the reply that is being streamed.
    pub partial_reply: String,
    /// The tail of the running command's output.
    pub output: Option<Arc<str>>,
    /// The queued prompts.
    pub queue: Vec<(PromptId, Prompt)>,
    /// The session's status.
    pub status: Status,
    /// Receives every later event.
    pub events: broadcast::Receiver<Event>,
}

/// A session's counts and status.
#[derive(Clone, Debug)]
pub struct SessionStats {
    /// The session's status.
    pub status: Status,
    /// The number of prompts, replies and tool results in the whole transcript.
    pub message_count: u64,
    /// The number of queued prompts.
    pub queued_count: usize,
    /// The number of prompts that have started and not ended.
    pub active_count: usize,
}

impl SessionStats {
    /// Whether nothing is running or queued.
    pub fn is_idle(&self) -> bool {
        self.queued_count + self.active_count == 0 && self.status != Status::Running
    }
}

pub(crate) struct Journal {
    inner: Mutex<JournalState>,
    synced_seq: AtomicU64,
    dispatcher: Option<Arc<Dispatcher>>,
}

pub(crate) type Subscriber = Box<dyn Fn(&Event) + Send + Sync>;

/// Delivers events to the subscriber after the journal's lock has been released.
struct Dispatcher {
    /// Filled under the journal's lock, which fixes the order.
    queue: Mutex<VecDeque<Event>>,
    /// Locked during delivery, so that a writer returns only after its own events have been delivered.
    subscriber: Mutex<Subscriber>,
}

/// The journal's lock. Dropping it releases the lock, and then delivers the events that were emitted under it.
pub(crate) struct JournalGuard<'a> {
    inner: MutexGuard<'a, JournalState>,
    /// Declared after `inner`, so that it is dropped later.
    delivery: DeliveryOnDrop<'a>,
}

struct DeliveryOnDrop<'a>(Option<&'a Dispatcher>);

impl Deref for JournalGuard<'_> {
    type Target = JournalState;

    fn deref(&self) -> &JournalState {
        &self.inner
    }
}

impl DerefMut for JournalGuard<'_> {
    fn deref_mut(&mut self) -> &mut JournalState {
        &mut self.inner
    }
}

impl Drop for JournalGuard<'_> {
    fn drop(&mut self) {
        // A reader must not wait for the subscriber, which may itself be that reader.
        if !std::mem::take(&mut self.inner.has_queued_events) {
            self.delivery.0 = None;
        }
    }
}

impl Drop for DeliveryOnDrop<'_> {
    fn drop(&mut self) {
        let Some(dispatcher) = self.0 else { return };
        let subscriber = dispatcher.subscriber.lock();
        for event in std::iter::from_fn(|| dispatcher.queue.lock().pop_front()) {
            // The panic hook has logged the panic, and a subscriber must not be able to end a session.
            let _ = catch_unwind(AssertUnwindSafe(|| subscriber(&event)));
        }
    }
}

pub(crate) struct JournalState {
    pub transcript: Transcript,
    pub conversation: Conversation,
    pub partial: String,
    output: Option<Arc<str>>,
    status: Status,
    events: broadcast::Sender<Event>,
    observers: Vec<Arc<dyn Extension>>,
    dispatcher: Option<Arc<Dispatcher>>,
    /// Whether the current holder of the lock has queued an event for `dispatcher`.
    has_queued_events: bool,
}

impl Journal {
    pub fn new(
        transcript: Transcript,
        entries: &[Entry],
        observers: Vec<Arc<dyn Extension>>,
        subscriber: Option<Subscriber>,
    ) -> Self {
        let dispatcher = subscriber
            .map(|subscriber| Arc::new(Dispatcher { queue: Mutex::default(), subscriber: Mutex::new(subscriber) }));
        let conversation = Conversation::from_entries(entries);
        let events = broadcast::Sender::new(EVENT_CHANNEL_CAPACITY);
        let inner = JournalState {
            transcript,
            conversation,
            partial: String::new(),
            output: None,
            status: Status::Idle,
            events,
            observers,
            dispatcher: dispatcher.clone(),
            has_queued_events: false,
        };
        Self { inner: Mutex::new(inner), synced_seq: AtomicU64::new(0), dispatcher }
    }

    pub fn lock(&self) -> JournalGuard<'_> {
        JournalGuard { inner: self.inner.lock(), delivery: DeliveryOnDrop(self.dispatcher.as_deref()) }
    }

    pub fn append(&self, body: EntryKind) -> Result<u64, TranscriptError> {
        self.lock().append(body)
    }

    /// Returns once every entry appended so far is on disk.
    pub async fn sync(&self) -> Result<(), TranscriptError> {
        let (history, last_seq) = {
            let transcript = &self.lock().transcript;
            (transcript.history().clone(), transcript.last_seq())
        };
        if self.synced_seq.load(Ordering::Acquire) < last_seq {
            let medium = history.storage().clone();
            let synced = tokio::task::spawn_blocking(move || medium.sync()).await;
            synced.unwrap_or_else(|error| Err(error.into())).map_err(|error| history.storage().wrap_error(error))?;
            self.synced_seq.fetch_max(last_seq, Ordering::Release);
        }
        Ok(())
    }
}

impl JournalState {
    /// Returns the new entry's sequence number.
    pub fn append(&mut self, body: EntryKind) -> Result<u64, TranscriptError> {
        let entry = self.transcript.append(body)?;
        self.conversation.apply(&entry);
        if matches!(entry.kind, EntryKind::Assistant { .. }) {
            self.partial.clear();
        }
        let is_idle = self.conversation.state.active_prompts.is_empty();
        if is_idle || matches!(entry.kind, EntryKind::ToolResult { .. } | EntryKind::User { .. }) {
            self.output = None;
        }
        let seq = entry.seq;
        self.emit(Event::Entry(Arc::new(entry)));
        Ok(seq)
    }

    pub fn emit(&mut self, event: Event) {
        match &event {
            Event::Text(text) => self.partial.push_str(text),
            Event::Output(tail) => self.output = Some(tail.clone()),
            Event::Retry { .. } => self.partial.clear(),
            Event::Status(status) if *status == self.status => return,
            Event::Status(status) => self.status = status.clone(),
            Event::Entry(_) | Event::Reasoning(_) | Event::ToolStart(_) => {}
        }
        for observer in &self.observers {
            // The panic hook has logged the panic, and an observer must not be able to end a session.
            let _ = catch_unwind(AssertUnwindSafe(|| observer.observe_event(&event)));
        }
        if let Some(dispatcher) = &self.dispatcher
            && matches!(event, Event::Entry(_) | Event::Status(_) | Event::ToolStart(_))
        {
            dispatcher.queue.lock().push_back(event.clone());
            self.has_queued_events = true;
        }
        // Sending fails only when there is no receiver.
        let _ = self.events.send(event);
    }

    pub fn get_pending_approval(&self) -> Option<Arc<Approval>> {
        let (approval, answer) = self.conversation.approval.as_ref()?;
        let is_open =
            answer.is_none() && approval.expires_at > jiff::Timestamp::now() && self.status != Status::Stopped;
        is_open.then(|| approval.clone())
    }

    pub fn attach(&self) -> SessionSubscription {
        SessionSubscription {
            history: self.transcript.history().clone(),
            partial_reply: self.partial.clone(),
            output: self.output.clone(),
            queue: self.conversation.state.queue.clone(),
            status: self.status.clone(),
            events: self.subscribe(),
        }
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    pub fn get_stats(&self) -> SessionStats {
        let state = &self.conversation.state;
        SessionStats {
            status: self.status.clone(),
            message_count: state.message_count,
            queued_count: state.queue.len(),
            active_count: state.active_prompts.len(),
        }
    }
}
