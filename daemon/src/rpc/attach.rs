//! Streams of a session's entries: the log, and the log followed by live events.

use std::sync::Arc;
use std::time::Duration;

use agentd_harness::transcript::{History, TranscriptError};
use agentd_harness::{Entry, Event, PromptOrigin, SessionSubscription, Status};
use agentd_proto::v1::attach_event::Kind;
use agentd_proto::v1::attach_request::From;
use agentd_proto::v1::{self, AttachEvent, Closed};
use tokio::sync::broadcast::{self, error::TryRecvError};

use super::{Service, Sink, wire};
use crate::services::OpenedSession;
use crate::sessions::{Lease, SessionEntry};
use crate::{Error, Result, inbox};

/// Pages are small, because the daemon buffers several for a client that stops reading.
const PAGE_BYTES: usize = 16 << 10;
/// A client that reads nothing for this long is unsubscribed from live events, and later catches up from the
/// transcript.
const CLIENT_STALL_TIMEOUT: Duration = Duration::from_secs(1);

type Entries = Box<dyn Iterator<Item = Result<Entry, TranscriptError>> + Send>;

/// An attach request that has been accepted and has not started streaming.
pub struct AcceptedAttach {
    session_entry: Arc<SessionEntry>,
    /// `None` for a session that stays stopped.
    opened: Option<OpenedSession>,
    from: From,
    with_json: bool,
}

impl Service {
    pub(super) async fn prepare_attach(&self, request: v1::AttachRequest) -> Result<AcceptedAttach> {
        let session_entry = self.services.sessions.find(&request.session)?;
        let from = request.from.unwrap_or(From::AfterSeq(0));
        // Only a user's initial attach resumes a stopped session. An observer or a reconnection does not.
        let is_user = request.caller.is_some() && self.resolve_origin(request.caller.as_ref()) == PromptOrigin::User;
        let should_resume = is_user && !matches!(request.from, Some(From::AfterSeq(_)));
        let mut opened = None;
        if should_resume || !session_entry.is_stopped() {
            let caller = self.decode_caller(request.caller.as_ref());
            let mut session = self.services.opener.open_session(&session_entry, &caller).await?;
            session.lease.count_as_client();
            opened = Some(session);
        }
        if is_user {
            self.services.inbox.remove_items(|item| {
                item.notification.kind == inbox::NotificationKind::Reply
                    && item.notification.session.as_ref() == Some(&session_entry.id)
            });
        }
        Ok(AcceptedAttach { session_entry, opened, from, with_json: request.json })
    }

    pub(super) async fn send_log(&self, request: v1::LogRequest, sink: Sink<v1::Entries>) -> Result<()> {
        let history = History::open(&self.services.sessions.find(&request.session)?.transcript_path())?;
        let select_requested = move || {
            let history =
                request.before_seq.map_or(Ok(history.clone()), |seq| history.slice_through(seq.saturating_sub(1)))?;
            select_entries(&history, request.tail.map_or(From::AfterSeq(0), From::Tail), request.json)
        };
        let mut pages = PageReader::new(select_requested, request.json).await?;
        while let Some(page) = pages.read_next_page().await? {
            if sink.send(Ok(page)).await.is_err() {
                break;
            }
        }
        Ok(())
    }
}

impl AcceptedAttach {
    pub async fn stream_events(self, service: Service, sink: Sink<AttachEvent>) -> Result<()> {
        let mut streamer = EventStreamer {
            service,
            sink: sink.clone(),
            session_entry: self.session_entry,
            from: self.from,
            with_json: self.with_json,
            events: None,
        };
        tokio::select! {
            result = streamer.run(self.opened) => result,
            () = sink.closed() => Ok(()),
        }
    }
}

struct EventStreamer {
    service: Service,
    sink: Sink<AttachEvent>,
    session_entry: Arc<SessionEntry>,
    /// The position of the first entry that the client has not been sent.
    from: From,
    with_json: bool,
    /// `None` once the client has stalled.
    events: Option<broadcast::Receiver<Event>>,
}

impl EventStreamer {
    async fn run(&mut self, opened: Option<OpenedSession>) -> Result<()> {
        match opened {
            Some(OpenedSession { mut lease, mut paused_jobs, .. }) => loop {
                let SessionSubscription { history, partial_reply: partial, output, queue, status, events } =
                    lease.session.attach();
                lease.changed.mark_unchanged();
                self.events = Some(events);
                let commands = lease
                    .session
                    .list_commands()
                    .into_iter()
                    .filter(|command| command.listed)
                    .map(wire::encode_command)
                    .collect();
                let queue = queue.iter().map(|(id, prompt)| wire::encode_queued_prompt(*id, prompt)).collect();
                let paused_jobs = self.service.encode_jobs(&std::mem::take(&mut paused_jobs))?;
                self.send_history(v1::Snapshot { session: None, commands, queue, paused_jobs }, history, partial)
                    .await?;
                if let Some(output_tail) = output {
                    self.send_event(Kind::Output(output_tail.to_string())).await;
                }
                if status == Status::Stopped || !self.forward_events(&mut lease).await {
                    break;
                }
            },
            None => {
                self.send_history(
                    Default::default(),
                    History::open(&self.session_entry.transcript_path())?,
                    String::new(),
                )
                .await?
            }
        }
        let reason = match (
            self.session_entry.is_removed(),
            self.session_entry.is_stopped() || !self.service.services.closing.is_cancelled(),
        ) {
            (true, _) => Closed::Removed,
            (false, true) => Closed::Stopped,
            (false, false) => Closed::Shutdown,
        };
        self.send_event(Kind::Closed(reason.into())).await;
        Ok(())
    }

    async fn send_history(&mut self, snapshot: v1::Snapshot, history: History, partial: String) -> Result<()> {
        self.send_event(Kind::Snapshot(v1::Snapshot {
            session: Some(self.service.encode_session(&self.session_entry)),
            ..snapshot
        }))
        .await;
        let from = self.from;
        let with_json = self.with_json;
        let last_seq = history.read_last_seq()?;
        let mut pages = PageReader::new(move || select_entries(&history, from, with_json), with_json).await?;
        let mut sent_seq = 0;
        while let Some(page) = pages.read_next_page().await? {
            sent_seq = page.entries.last().map_or(sent_seq, |entry| entry.seq);
            self.send_event(Kind::Entries(page)).await;
        }
        if sent_seq < last_seq {
            // An entry with no content gives the client its cursor.
            self.send_event(Kind::Entries(v1::Entries {
                entries: vec![v1::Entry { seq: last_seq, ..Default::default() }],
            }))
            .await;
        }
        self.from = From::AfterSeq(last_seq);
        self.send_event(Kind::CaughtUp(partial)).await;
        Ok(())
    }

    /// Forwards live events. Returns `true` if the client fell behind, and `false` when the session ends.
    async fn forward_events(&mut self, lease: &mut Lease) -> bool {
        let mut text = String::new();
        loop {
            let Some(events) = &mut self.events else { return true };
            // Text deltas that are already queued are sent as one message.
            let event = match events.try_recv() {
                Err(TryRecvError::Empty) if !text.is_empty() => {
                    self.flush_text(&mut text).await;
                    continue;
                }
                Err(TryRecvError::Empty) => tokio::select! {
                    event = events.recv() => event.ok(),
                    Ok(()) = lease.changed.changed() => Some(Event::Status(Status::Idle)),
                },
                event => event.ok(),
            };
            let kind = match event {
                // The receiver lagged or closed, so the client must catch up from the transcript.
                None => return true,
                Some(Event::Status(Status::Stopped)) => return false,
                Some(Event::Text(delta)) => {
                    text.push_str(&delta);
                    continue;
                }
                Some(Event::Status(_)) => Kind::Session(self.service.encode_session(&self.session_entry)),
                Some(Event::Reasoning(delta)) => Kind::Reasoning(delta.to_string()),
                Some(Event::Output(output_tail)) => Kind::Output(output_tail.to_string()),
                Some(Event::ToolStart(call)) => Kind::ToolStart(wire::encode_tool_call(&call)),
                Some(Event::Retry { wait, reason }) => {
                    Kind::Retry(v1::Retry { wait_ms: wait.as_millis() as u64, reason: reason.to_string() })
                }
                Some(Event::Entry(entry)) => {
                    self.from = From::AfterSeq(entry.seq);
                    Kind::Entries(v1::Entries { entries: vec![wire::encode_entry(&entry, self.with_json)] })
                }
            };
            self.flush_text(&mut text).await;
            self.send_event(kind).await;
        }
    }

    async fn flush_text(&mut self, text: &mut String) {
        if !text.is_empty() {
            self.send_event(Kind::Text(std::mem::take(text))).await;
        }
    }

    async fn send_event(&mut self, kind: Kind) {
        // If the client has disconnected, `AcceptedAttach::stream_events` ends this task, so send errors are ignored.
        let mut sent = std::pin::pin!(self.sink.send(Ok(AttachEvent { kind: Some(kind) })));
        if tokio::time::timeout(CLIENT_STALL_TIMEOUT, &mut sent).await.is_err() {
            self.events = None;
            let _ = sent.await;
        }
    }
}

/// Returns the entries at `from`. Unless `counts_all_entries` is set, a tail counts only displayed entries.
fn select_entries(history: &History, from: From, counts_all_entries: bool) -> Result<Entries, TranscriptError> {
    let count = match from {
        From::AfterSeq(0) => return Ok(Box::new(history.iter_oldest_first())),
        From::AfterSeq(seq) => return Ok(Box::new(history.iter_after(seq)?)),
        From::Tail(count) if counts_all_entries => count as usize,
        From::Tail(mut remaining_count) => {
            let is_needed = |entry: &Result<Entry, _>| {
                let needed = remaining_count > 0;
                remaining_count -= u32::from(needed && entry.as_ref().is_ok_and(wire::is_displayed));
                needed
            };
            history.iter_newest_first().take_while(is_needed).count()
        }
    };
    Ok(Box::new(history.iter_last(count)?))
}

/// Reads entries on a blocking thread, one bounded page at a time. An error is returned after the entries before it.
struct PageReader {
    entries: Option<Entries>,
    error: Option<Error>,
    with_json: bool,
}

impl PageReader {
    async fn new(
        open_entries: impl FnOnce() -> Result<Entries, TranscriptError> + Send + 'static,
        with_json: bool,
    ) -> Result<Self> {
        Ok(Self { entries: Some(tokio::task::spawn_blocking(open_entries).await??), error: None, with_json })
    }

    async fn read_next_page(&mut self) -> Result<Option<v1::Entries>> {
        let Some(mut entries) = self.entries.take() else { return self.error.take().map_or(Ok(None), Err) };
        let with_json = self.with_json;
        let read_page = move || {
            let mut page = Vec::new();
            let mut page_bytes = 0;
            while page_bytes < PAGE_BYTES {
                match entries.next().transpose() {
                    Ok(Some(entry)) => page.push(wire::encode_entry(&entry, with_json)),
                    end => return (page, None, end.err().map(Error::from)),
                }
                page_bytes += page.last().map_or(0, prost::Message::encoded_len);
            }
            (page, Some(entries), None)
        };
        let page;
        (page, self.entries, self.error) = tokio::task::spawn_blocking(read_page).await?;
        Ok(Some(v1::Entries { entries: page }))
    }
}
