//! The calls that create a session or send a prompt.

use agentd_harness::{EntryKind, Event, Level, Prompt, PromptHandle, SessionError, Status};
use agentd_proto::v1::ask_event::Kind;
use agentd_proto::v1::ask_request::Target;
use agentd_proto::v1::{self, AskEvent};
use tokio::sync::broadcast;

use super::{Service, Sink, wire};
use crate::services::{OpenedSession, SessionOptions};
use crate::sessions::Lease;
use crate::{Error, ErrorKind, Result};

impl Service {
    /// Creates or reuses a session. `first_prompt` is validated but not sent.
    async fn open_new_session(
        &self,
        request: v1::CreateRequest,
        first_prompt: Option<&Prompt>,
        is_single_use: bool,
    ) -> Result<OpenedSession> {
        let caller = request.caller.as_ref();
        let options = SessionOptions {
            name: request.name,
            model: request.model,
            reasoning: request.reasoning,
            permissions: request.permissions,
            tools: request.tools.map(|tools| tools.names),
            extension_paths: request.extensions,
            is_traced: request.trace,
            can_reuse: request.reuse.is_some(),
            label: request.reuse.map(|reuse| reuse.label).filter(|label| !label.is_empty()),
            is_single_use,
            has_worktree: request.worktree,
            is_for_job: false,
        };
        let workspace = self.resolve_trusted_workspace(caller)?;
        self.services.opener.create_session(options, workspace, &self.decode_caller(caller), first_prompt).await
    }

    pub(super) async fn create_and_prompt(&self, mut request: v1::CreateRequest) -> Result<v1::Session> {
        let prompt = self.take_first_prompt(&mut request);
        let OpenedSession { lease, mut warnings, paused_jobs, .. } =
            self.open_new_session(request, prompt.as_ref(), false).await?;
        if let Some(prompt) = prompt {
            lease.session.send(prompt).await?;
        }
        let paused_job_ids: Vec<_> = paused_jobs.iter().map(|job| &*job.id).collect();
        if !paused_job_ids.is_empty() {
            warnings.push(format!(
                "jobs still paused: {}; `agent schedule resume JOB` restarts one",
                paused_job_ids.join(", ")
            ));
        }
        Ok(v1::Session { warnings, ..self.encode_session(&lease.session_entry) })
    }

    pub(super) async fn send_prompt(&self, request: v1::SendRequest) -> Result<v1::SendResponse> {
        let (opened, prompt) = self.open_target_session(request).await?;
        let handle = opened.lease.session.send(prompt).await?;
        let id = handle.id;
        if handle.immediate {
            // The response must show the command's effect, such as a new session name.
            handle.finished().await?;
        }
        self.build_send_response(&opened, id)
    }

    pub(super) async fn ask_and_report(&self, request: v1::AskRequest, sink: &Sink<AskEvent>) -> Result<()> {
        let is_single_use = matches!(request.target, Some(Target::Once(_)));
        let (opened, prompt) = match request.target {
            Some(Target::Send(request)) => self.open_target_session(request).await?,
            Some(Target::Once(mut request)) => {
                let prompt = self.take_first_prompt(&mut request).ok_or(SessionError::EmptyPrompt)?;
                (self.open_new_session(request, Some(&prompt), true).await?, prompt)
            }
            None => return Err(ErrorKind::Invalid.with_message("missing `target`: give `send` or `once`")),
        };
        let mut waiter = opened.lease.register_waiter(is_single_use && !request.can_ask);
        let Lease { session_entry: slot, session, .. } = &opened.lease;
        let should_close = is_single_use && !opened.was_live;
        let result = match slot.to_view().status {
            // A single-use session is closed after this call, so no client would receive a later result.
            Status::Blocked(reason) if should_close => {
                Err(ErrorKind::NotReady.with_message(format_args!("the session cannot run: {reason}")))
            }
            _ => {
                let events = session.subscribe();
                let sent = session.send(prompt).await;
                if let Ok(handle) = &sent {
                    waiter.set_prompt_id(handle.id);
                }
                async { self.report_turn(&opened, sent?, events, sink).await }.await
            }
        };
        if should_close {
            self.services.opener.close_single_use_session(slot).await?;
        }
        if let Some(result) = result? {
            // The send fails only if the client has disconnected.
            let _ = sink.send(Ok(AskEvent { kind: Some(Kind::Result(result)) })).await;
        }
        Ok(())
    }

    /// Forwards warnings, progress and approval requests until the turn ends. Returns `None` if the caller disconnects.
    async fn report_turn(
        &self,
        opened: &OpenedSession,
        handle: PromptHandle,
        mut events: broadcast::Receiver<Event>,
        sink: &Sink<AskEvent>,
    ) -> Result<Option<v1::TurnResult>> {
        // A failed send means a disconnect, which `sink.closed()` handles below.
        let send_event = async |kind| _ = sink.send(Ok(AskEvent { kind: Some(kind) })).await;
        send_event(Kind::Accepted(self.build_send_response(opened, handle.id)?)).await;
        let mut finished = std::pin::pin!(handle.finished());
        loop {
            tokio::select! {
                biased;
                event = events.recv() => {
                    // A lagging receiver misses only notices; the result comes from `finished`.
                    if let Some(kind) = event.ok().as_ref().and_then(encode_ask_event) {
                        send_event(kind).await;
                    }
                }
                result = &mut finished => return match result {
                    Ok(result) => Ok(Some(wire::encode_turn_result(result))),
                    Err(SessionError::Stopped) if self.services.closing.is_cancelled() => Err(ErrorKind::Closing
                        .with_message("the daemon was shut down first; the prompt is kept, and runs when it next starts")),
                    Err(SessionError::Stopped) => Err(ErrorKind::NotReady
                        .with_message("the session was stopped first; the prompt is kept, and runs when it is resumed")),
                    Err(error) => Err(Error::from(error)),
                },
                () = sink.closed() => return Ok(None),
            }
        }
    }

    async fn open_target_session(&self, request: v1::SendRequest) -> Result<(OpenedSession, Prompt)> {
        let caller = request.caller.as_ref();
        let opened = self
            .services
            .opener
            .open_session(&self.services.sessions.find(&request.session)?, &self.decode_caller(caller))
            .await?;
        Ok((opened, Prompt { origin: self.resolve_origin(caller), text: request.text, follow_up: request.follow_up }))
    }

    fn build_send_response(&self, opened: &OpenedSession, prompt_id: u64) -> Result<v1::SendResponse> {
        let session =
            v1::Session { warnings: opened.warnings.clone(), ..self.encode_session(&opened.lease.session_entry) };
        Ok(v1::SendResponse { session: Some(session), prompt_id, paused_jobs: self.encode_jobs(&opened.paused_jobs)? })
    }

    fn take_first_prompt(&self, request: &mut v1::CreateRequest) -> Option<Prompt> {
        Some(Prompt {
            text: request.prompt.take()?,
            origin: self.resolve_origin(request.caller.as_ref()),
            follow_up: true,
        })
    }
}

fn encode_ask_event(event: &Event) -> Option<Kind> {
    match event {
        Event::Status(Status::Waiting(approval)) => Some(Kind::Approval(wire::encode_approval(approval))),
        Event::Retry { wait, reason } => {
            Some(Kind::Warning(format!("{reason}; trying again in {:.1} s", wait.as_secs_f64())))
        }
        Event::Entry(entry) => match &entry.kind {
            EntryKind::Notice { level: Level::Warning, text, .. } => Some(Kind::Warning(text.clone())),
            EntryKind::Notice { level: Level::Progress, text, .. } => Some(Kind::Progress(text.clone())),
            _ => None,
        },
        _ => None,
    }
}
