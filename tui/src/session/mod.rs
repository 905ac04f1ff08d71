//! The view of one session. `update` and `view` are pure; this module is the loop that drives them.

mod blocks;
mod completion;
mod feed;
mod files;
mod keys;
mod link;
mod login;
mod menu;
mod pager;
mod picker;
mod rewind;
mod scrollback;
mod sign_in;
mod state;
#[cfg(test)]
mod tests;
mod update;
mod view;

use std::time::{Duration, Instant};

use agentd_client::{Client, Update};
use agentd_proto::v1::attach_event::Kind;
use crossterm::event::{Event as Input, KeyEventKind};

use crate::terminal::{ExitSignal, ExitSignals, Frame, Size, Terminal};
use crate::{Error, programs};
use blocks::Block;
use link::DaemonConnection;
use state::{Connection, State};
use update::{Effect, Event, apply_event};

/// The minimum interval between frames. Events within one interval share a frame.
const FRAME_INTERVAL: Duration = Duration::from_millis(1);
const STREAMING_FRAME_INTERVAL: Duration = Duration::from_millis(10);

/// Attaches to `session`, and returns when the user detaches or the session ends.
pub async fn run(client: Client, session: String) -> Result<(), Error> {
    run_session_view(client, session).await.map(drop)
}

/// Why the session view exited, with the client that was connected at that time.
pub(crate) enum ViewExit {
    Detached(Client),
    Stopped(Client),
    /// A signal asked the process to end.
    Terminated,
}

pub(crate) async fn run_session_view(client: Client, session: String) -> Result<ViewExit, Error> {
    let (mut link, snapshot) = DaemonConnection::attach(client, session).await?;
    let mut state = State::new(snapshot, Size::current(), std::env::home_dir());
    let mut signals = ExitSignals::listen()?;
    let mut terminal = Terminal::open()?;
    let mut needs_redraw = true;
    let mut next_frame = Instant::now();
    loop {
        let now = Instant::now();
        if needs_redraw && now >= next_frame {
            // The size is polled, because the resize event can arrive after the terminal has been resized.
            state.resize(Size::current(), now);
            let finished = state.scrollback.take_finished_rows();
            terminal.draw(&finished, view::render_live_region(&state, now), state.size)?;
            let interval = if state.scrollback.has_reply() { STREAMING_FRAME_INTERVAL } else { FRAME_INTERVAL };
            needs_redraw = false;
            next_frame = Instant::now() + interval;
        }
        let event = tokio::select! {
            input = terminal.read_event() => match input? {
                Input::Key(key) if key.kind != KeyEventKind::Release => Event::Key(key),
                Input::Paste(text) => Event::Paste(text),
                _ => Event::Tick,
            },
            event = link.next() => event?,
            () = sleep_until(if needs_redraw { Some(next_frame) } else { state.get_next_tick(now) }) => Event::Tick,
            ending = signals.next() => match ending {
                ExitSignal::Requested => Event::Signal,
                ExitSignal::Hangup => return Ok(ViewExit::Terminated),
            },
        };
        needs_redraw = true;
        // This is awaited before the key is handled, so that a filter that is typed ahead searches every model.
        if matches!(event, Event::Key(_) | Event::Paste(_))
            && let Some(menu) = state.menu.as_mut().filter(|menu| menu.is_truncated())
        {
            menu.extend_choices(picker::fetch_model_choices(link.client(), state.session.id.clone()).await);
        }
        let is_signal = matches!(event, Event::Signal);
        let mut effect = apply_event(&mut state, event, Instant::now());
        if effect == Some(Effect::Page) {
            effect = tokio::select! {
                effect = run_pager(&mut terminal, &mut link, &mut state) => effect?,
                _ = signals.next() => return Ok(ViewExit::Terminated),
            };
        }
        let list_files =
            async |directory| link.list_files(state.session.id.clone(), directory).await.unwrap_or_default();
        let typed_path = if state.connection == Connection::Up { state.editor.get_path_prefix() } else { None };
        state.files.update_candidates(typed_path, list_files).await;
        match effect {
            None | Some(Effect::Page) => {}
            Some(Effect::Request(request)) => link.send_request(request),
            Some(Effect::SignIn(action)) => link.send_sign_in_action(action),
            Some(Effect::Suspend) => terminal.suspend()?,
            Some(Effect::Edit) => {
                match terminal.run_in_cooked_mode(|| programs::edit_in_external_editor(&state.editor.get_text()))? {
                    Ok(text) => state.editor.set_text(&text),
                    Err(error) => state.scrollback.add(Block::Error(&error.to_string())),
                }
            }
            Some(Effect::Exit) => {
                terminal.draw(&state.scrollback.take_finished_rows(), Frame::default(), Size::current())?;
                return Ok(match state.connection {
                    _ if is_signal => ViewExit::Terminated,
                    Connection::Closed => ViewExit::Stopped(link.client()),
                    _ => ViewExit::Detached(link.client()),
                });
            }
        }
    }
}

/// Runs the pager while applying session events. Closes the pager if the connection or the session ends.
async fn run_pager(
    terminal: &mut Terminal,
    link: &mut DaemonConnection,
    state: &mut State,
) -> Result<Option<Effect>, Error> {
    let (notification_sender, notifications) = tokio::sync::watch::channel("");
    let mut pager_future = std::pin::pin!(pager::run(terminal, link.client(), state.session.id.clone(), notifications));
    while state.connection == Connection::Up {
        let event = tokio::select! {
            result = &mut pager_future => {
                if let Err(error) = result {
                    state.scrollback.add(Block::Error(&error.to_string()));
                }
                break;
            }
            event = link.next() => event?,
        };
        let is_entry = matches!(event, Event::Daemon(Update::Event(Kind::Entries(_))));
        if let Some(effect) = apply_event(state, event, Instant::now()) {
            return Ok(Some(effect));
        }
        // A send fails only if the pager has exited.
        match state.session.approval {
            Some(_) => _ = notification_sender.send("A call waits for you.  "),
            None if is_entry => _ = notification_sender.send("G shows what is new.  "),
            None => {}
        }
    }
    Ok(None)
}

async fn sleep_until(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time.into()).await,
        None => std::future::pending().await,
    }
}
