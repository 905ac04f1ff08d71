//! Shows all sessions, jobs and inbox items on one screen. It reloads them only when the daemon reports a change.

mod diff;
mod state;
#[cfg(test)]
mod tests;
mod view;

use std::io::Write;
use std::time::{Duration, Instant};

use agentd_client::{Client, Error as ClientError};
use agentd_proto::v1;
use crossterm::event::{Event as Input, KeyEventKind};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::Error;
use crate::editor::Editor;
use crate::session::ViewExit;
use crate::terminal::{ExitSignals, Size, Terminal};
use diff::DiffView;
use state::{Action, Overview, State};

const PREVIEW_ENTRIES: u32 = 12;
/// An answer within this time after the selected approval request changed is assumed to be for the previous request.
const APPROVAL_DEBOUNCE: Duration = Duration::from_millis(300);

/// Receives the selected session's name and the selected job's id.
type SelectionReceiver = watch::Receiver<(Option<String>, Option<String>)>;

enum Update {
    Overview(Overview),
    Preview(Vec<v1::Entry>),
    Runs(Vec<v1::Run>),
    Diff(DiffView),
    Message(String),
    /// The connection was lost for this reason, and the dashboard is reconnecting.
    Disconnected(&'static str),
    /// Reconnecting failed permanently.
    Failure(ClientError),
    /// The session and text of a reply that could not be sent.
    SendFailed(String, String),
}

/// Shows the dashboard, and each session that is selected in it, until the user quits.
pub async fn run_dashboard(client: Client) -> Result<(), Error> {
    let mut state = State::new();
    let result = run_main_loop(client, &mut state).await;
    if let Some((_, draft)) = state.reply.filter(|(_, draft)| !draft.is_empty()) {
        // The write fails if the terminal is closed, and then there is nowhere to report the error.
        let _ = writeln!(
            std::io::stderr(),
            "not sent: {}",
            agentd_client::text::escape_control_characters(&draft.get_text())
        );
    }
    result
}

async fn run_main_loop(mut client: Client, state: &mut State) -> Result<(), Error> {
    while let Some((current, session)) = select_session(client, state).await? {
        (client, state.message) = match crate::session::run_session_view(current.clone(), session.clone()).await {
            Ok(ViewExit::Detached(client)) => (client, String::new()),
            Ok(ViewExit::Stopped(client)) => (client, format!("{session} was stopped.")),
            Err(Error::Client(error)) => (current, error.to_string()),
            result @ (Ok(ViewExit::Terminated) | Err(_)) => return result.map(drop),
        };
    }
    Ok(())
}

/// Returns the current connection and the session to attach to, or `None` if the user quit.
async fn select_session(client: Client, state: &mut State) -> Result<Option<(Client, String)>, Error> {
    // A send fails only after this function returns and drops the receiver, so the tasks ignore send errors.
    let (update_sender, mut updates) = mpsc::channel(8);
    let (selection_sender, selection) = watch::channel((None, None));
    let (client_sender, client) = watch::channel(client);
    let mut tasks = JoinSet::new();
    tasks.spawn(watch_with_reconnect(client_sender, selection, update_sender.clone()));
    let mut exit_signals = ExitSignals::listen()?;
    let mut terminal = Terminal::open()?;
    let mut screen = terminal.enter_alternate_screen()?;
    let mut replaced_at = None::<Instant>;
    loop {
        selection_sender.send_if_modified(|selection| {
            std::mem::replace(selection, (state.get_selected_session(), state.get_selected_job())) != *selection
        });
        screen.draw(view::render_frame(state, Size::current()), Size::current())?;
        let mut action = None;
        tokio::select! {
            input = screen.read_event() => match input? {
                Input::Key(key) if key.kind != KeyEventKind::Release => action = state.handle_key(key),
                Input::Paste(text) => {
                    if let Some((_, editor)) = &mut state.reply {
                        editor.insert_text(&text);
                    }
                }
                _ => {}
            },
            Some(update) = updates.recv() => match update {
                Update::Overview(overview) => {
                    let previous_approval = state.get_selected_approval().cloned();
                    state.set_overview(overview);
                    if previous_approval.is_some() && state.get_selected_approval() != previous_approval.as_ref() {
                        replaced_at = Some(Instant::now());
                    }
                }
                Update::SendFailed(session, text) => {
                    state.reply.get_or_insert((session, Editor::new())).1.insert_text(&text);
                }
                Update::Preview(entries) => state.preview = entries,
                Update::Runs(runs) => state.runs = runs,
                Update::Diff(diff) => {
                    state.message.clear();
                    state.diff = Some(diff);
                }
                Update::Message(text) => state.message = text,
                Update::Disconnected(reason) => state.disconnect_reason = Some(reason),
                Update::Failure(error) => return Err(error.into()),
            },
            _ = exit_signals.next() => return Ok(None),
        }
        match action {
            None => {}
            Some(Action::Quit) => return Ok(None),
            Some(Action::Attach(session)) => return Ok(Some((client.borrow().clone(), session))),
            Some(Action::Suspend) => screen.suspend()?,
            Some(Action::Answer { .. }) if replaced_at.is_some_and(|time| time.elapsed() < APPROVAL_DEBOUNCE) => {
                state.message = "That is another request; press again to answer it.".into();
            }
            Some(Action::ShowDiff(session)) => {
                let client = client.borrow().clone();
                let update_sender = update_sender.clone();
                tasks.spawn(async move {
                    let diff = DiffView::fetch(&client, session).await;
                    let _ = update_sender
                        .send(diff.map_or_else(|error| Update::Message(error.to_string()), Update::Diff))
                        .await;
                });
            }
            Some(action) => {
                let client = client.borrow().clone();
                let update_sender = update_sender.clone();
                tasks.spawn(async move {
                    let result = execute_action(&client, action.clone()).await;
                    if let (Err(_), Action::Send { session, text }) = (&result, action) {
                        let _ = update_sender.send(Update::SendFailed(session, text)).await;
                    }
                    let _ = update_sender.send(Update::Message(result.unwrap_or_else(|error| error.to_string()))).await;
                });
            }
        }
    }
}

async fn watch_with_reconnect(
    client: watch::Sender<Client>,
    mut selection: SelectionReceiver,
    update_sender: mpsc::Sender<Update>,
) {
    loop {
        let current = client.borrow().clone();
        let was_shut_down =
            watch_changes(&current, &mut selection, &update_sender).await.is_ok() || current.has_ended_cleanly();
        let reason =
            if was_shut_down { "The daemon was shut down; waiting." } else { "Lost the daemon; reconnecting." };
        let _ = update_sender.send(Update::Disconnected(reason)).await;
        match current.reconnect(was_shut_down).await {
            Ok(new_client) => drop(client.send_replace(new_client)),
            Err(error) => return drop(update_sender.send(Update::Failure(error)).await),
        }
    }
}

/// Sends an update after each change. Returns `Ok` only if the daemon shuts down cleanly.
async fn watch_changes(
    client: &Client,
    selection: &mut SelectionReceiver,
    update_sender: &mpsc::Sender<Update>,
) -> Result<(), ClientError> {
    let mut changes = client.daemon().watch(v1::WatchRequest {}).await?.into_inner();
    loop {
        tokio::select! {
            change = changes.message() => {
                let Some(_) = change? else { return Ok(()) };
                let _ = update_sender.send(Update::Overview(fetch_overview(client).await?)).await;
            }
            Ok(()) = selection.changed() => {}
        }
        let (session, job) = selection.borrow_and_update().clone();
        if let Some(job) = job {
            let runs = client.schedule().runs(v1::ListRunsRequest { job, limit: PREVIEW_ENTRIES }).await?;
            let _ = update_sender.send(Update::Runs(runs.into_inner().runs)).await;
            continue;
        }
        let session = session.unwrap_or_default();
        let mut entries = Vec::new();
        // Errors are ignored, because a deleted or corrupt session just has no preview.
        if let Ok(mut pages) =
            client.sessions().log(v1::LogRequest { session, tail: Some(PREVIEW_ENTRIES), ..Default::default() }).await
        {
            while let Ok(Some(page)) = pages.get_mut().message().await {
                entries.extend(page.entries);
            }
        }
        let _ = update_sender.send(Update::Preview(entries)).await;
    }
}

async fn fetch_overview(client: &Client) -> Result<Overview, ClientError> {
    let usage_request = v1::UsageRequest { caller: Some(agentd_client::get_caller()?), session: None, days: Some(1) };
    let (sessions, jobs, inbox, usage) = tokio::try_join!(
        async { client.sessions().list(v1::ListRequest::default()).await },
        async { client.schedule().list(v1::ListJobsRequest::default()).await },
        async { client.inbox().list(v1::ListItemsRequest::default()).await },
        async { client.config().usage(usage_request).await },
    )?;
    let iter_usage = || usage.get_ref().rows.iter().filter_map(|row| row.usage);
    Ok(Overview {
        sessions: sessions.into_inner().sessions,
        jobs: jobs.into_inner().jobs,
        inbox: inbox.into_inner().items,
        tokens: iter_usage().map(|usage| usage.input + usage.output).sum(),
        cost: iter_usage().filter_map(|usage| usage.cost).reduce(|a, b| a + b),
    })
}

async fn execute_action(client: &Client, action: Action) -> Result<String, ClientError> {
    let caller = Some(agentd_client::get_caller()?);
    let build_job_request = |job| v1::JobRequest { job, caller: caller.clone() };
    let result = match action {
        Action::Send { session, text } => {
            client.sessions().send(v1::SendRequest { session, caller, text, follow_up: false }).await.map(|_| "Sent.")
        }
        Action::Answer { id, approve } => client
            .inbox()
            .answer(v1::AnswerRequest { caller, id, approve, ..Default::default() })
            .await
            .map(|_| "Answered."),
        Action::Clear(item) => {
            client.inbox().clear(v1::ClearItemsRequest { caller, item: Some(item) }).await.map(|_| "Cleared.")
        }
        Action::Stop(session) => client
            .sessions()
            .stop(v1::SessionRequest { session })
            .await
            .map(|_| "Stopped; `agent attach NAME` resumes it."),
        Action::Pause(id) => client.schedule().pause(build_job_request(id)).await.map(|_| "Paused."),
        Action::Resume(id) => client.schedule().resume(build_job_request(id)).await.map(|_| "Resumed."),
        Action::Run(id) => client.schedule().run_now(build_job_request(id)).await.map(|_| "Started."),
        Action::Apply(target) => {
            let request = v1::ApplyRequest { caller, target: target.clone(), force: false };
            let response = client.worktrees().apply(request).await?.into_inner();
            let outcome = match response.summary {
                Some(summary) => format!("Applied {summary}; `agent undo {target}` reverts it."),
                None => "Nothing to apply.".into(),
            };
            return Ok(Vec::from_iter([outcome].into_iter().chain(response.warnings)).join(" "));
        }
        Action::Discard(target) => client
            .worktrees()
            .discard(v1::DiscardRequest { caller, target })
            .await
            .map(|_| "Discarded; `agent worktrees` still lists it."),
        Action::Quit | Action::Attach(_) | Action::Suspend | Action::ShowDiff(_) => Ok(""),
    };
    Ok(result?.into())
}
