//! Communication with the daemon. It runs on separate tasks, so that rendering never blocks on it.

use std::time::Duration;

use agentd_client::sign_in::set_unattended_consent;
use agentd_client::{Client, Error, Follower, Update};
use agentd_proto::v1::attach_event::Kind;
use agentd_proto::v1::attach_request::From;
use agentd_proto::v1::{
    AttachRequest, Caller, Closed, FilesRequest, ListRewindPointsRequest, LoginRequest, RewindRequest, SendRequest,
    SessionRequest, Snapshot, UsageRequest, entry,
};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::rewind::{MAX_LISTED_POINTS, RewindOptions};
use super::sign_in::{SignInAction, run_sign_ins};
use super::update::{Event, Request};

/// How many earlier entries are shown on attaching.
const INITIAL_ENTRY_COUNT: u32 = 50;
const FILE_LISTING_TIMEOUT: Duration = Duration::from_secs(1);

pub type Events = mpsc::Sender<Result<Event, Error>>;

pub struct DaemonConnection {
    events: mpsc::Receiver<Result<Event, Error>>,
    /// The channel is unbounded, because only key presses add requests.
    requests: mpsc::UnboundedSender<Request>,
    sign_in_actions: mpsc::UnboundedSender<SignInAction>,
    client: watch::Receiver<Client>,
    _tasks: JoinSet<()>,
}

impl DaemonConnection {
    pub async fn attach(client: Client, session: String) -> Result<(Self, Snapshot), Error> {
        let caller = agentd_client::get_caller()?;
        let request = AttachRequest {
            session,
            caller: Some(caller.clone()),
            from: Some(From::Tail(INITIAL_ENTRY_COUNT)),
            json: false,
        };
        let mut follower = Follower::attach(client, request).await?;
        let snapshot = loop {
            if let Update::Event(Kind::Snapshot(snapshot)) = follower.read_update().await? {
                break snapshot;
            }
        };
        let session_id = snapshot.session.as_ref().map(|session| session.id.clone()).unwrap_or_default();
        let (event_sender, events) = mpsc::channel(64);
        let (requests, request_receiver) = mpsc::unbounded_channel();
        let (client_sender, client) = watch::channel(follower.client().clone());
        let mut tasks = JoinSet::new();
        let (cost_change_sender, cost_changes) = watch::channel(());
        let usage = UsageRequest { caller: Some(caller.clone()), session: Some(session_id.clone()), days: None };
        tasks.spawn(report_cost(cost_changes, client.clone(), usage, event_sender.clone()));
        tasks.spawn(forward_updates(follower, client_sender, cost_change_sender, event_sender.clone()));
        let (sign_in_actions, pending_actions) = mpsc::unbounded_channel();
        tasks.spawn(run_sign_ins(pending_actions, client.clone(), event_sender.clone()));
        tasks.spawn(send_in_order(request_receiver, client.clone(), session_id, caller, event_sender));
        Ok((Self { events, requests, sign_in_actions, client, _tasks: tasks }, snapshot))
    }

    /// Returns the next event. This method is cancel-safe.
    pub async fn next(&mut self) -> Result<Event, Error> {
        self.events.recv().await.unwrap_or(Err(Error::Lost))
    }

    pub fn client(&self) -> Client {
        self.client.borrow().clone()
    }

    /// Lists `directory`, or the whole tree for `None`. The event loop awaits this call, so that a Tab typed ahead has
    /// its candidates. An error or a timeout returns `None`, which only disables completion.
    pub async fn list_files(&self, session: String, directory: Option<String>) -> Option<Vec<String>> {
        let mut sessions = self.client().sessions();
        let request = FilesRequest { session, folder: directory }; // released name
        let response = tokio::time::timeout(FILE_LISTING_TIMEOUT, sessions.files(request)).await;
        Some(response.ok()?.ok()?.into_inner().names)
    }

    pub fn send_request(&self, request: Request) {
        // The receiving task lives as long as `self`.
        let _ = self.requests.send(request);
    }

    pub fn send_sign_in_action(&self, action: SignInAction) {
        // The receiving task lives as long as `self`.
        let _ = self.sign_in_actions.send(action);
    }
}

async fn forward_updates(
    mut follower: Follower,
    client_sender: watch::Sender<Client>,
    cost_change_sender: watch::Sender<()>,
    events: Events,
) {
    loop {
        let update = follower.read_update().await;
        let is_last = match &update {
            Ok(Update::Event(Kind::Snapshot(_))) => {
                client_sender.send_replace(follower.client().clone());
                false
            }
            Ok(Update::Event(Kind::Entries(page))) => {
                let has_price = |kind: &entry::Kind| match kind {
                    entry::Kind::TurnEnd(end) => end.usage.is_some_and(|usage| usage.cost.is_some()),
                    _ => false,
                };
                cost_change_sender
                    .send_if_modified(|()| page.entries.iter().filter_map(|entry| entry.kind.as_ref()).any(has_price));
                false
            }
            Ok(Update::Event(Kind::Closed(reason))) => *reason != Closed::Shutdown as i32,
            update => update.is_err(),
        };
        if events.send(update.map(Event::Daemon)).await.is_err() || is_last {
            return;
        }
    }
}

async fn report_cost(
    mut cost_changes: watch::Receiver<()>,
    client: watch::Receiver<Client>,
    request: UsageRequest,
    events: Events,
) {
    while cost_changes.changed().await.is_ok() {
        let mut config = client.borrow().config();
        // After a failed request the previous cost stays displayed until the next turn ends.
        let Ok(usage) = config.usage(request.clone()).await else { continue };
        let costs = usage.get_ref().rows.iter().filter_map(|row| row.usage?.cost);
        // The send fails only if the view has exited.
        let _ = events.send(Ok(Event::Cost(costs.reduce(|a, b| a + b)))).await;
    }
}

async fn send_in_order(
    mut requests: mpsc::UnboundedReceiver<Request>,
    client: watch::Receiver<Client>,
    session_id: String,
    caller: Caller,
    events: Events,
) {
    while let Some(request) = requests.recv().await {
        let mut sessions = client.borrow().sessions();
        let session = session_id.clone();
        let event = match request {
            Request::Send { text, follow_up } => {
                let request = SendRequest { session, caller: Some(caller.clone()), text: text.clone(), follow_up };
                match sessions.send(request).await {
                    Ok(response) => Event::Accepted(response.into_inner()),
                    Err(status) => Event::Rejected { text, error: status.into() },
                }
            }
            Request::Login { provider, key } => {
                let mut config = client.borrow().config();
                let stored = config.login(LoginRequest { caller: Some(caller.clone()), provider, key }).await;
                let summary = stored.map(|stored| format!("Stored the key for {}.", stored.into_inner().provider));
                Event::LoggedIn(summary.map_err(Error::from))
            }
            Request::SetUnattendedConsent(is_allowed) => {
                let client = client.borrow().clone();
                Event::LoggedIn(set_unattended_consent(&client, is_allowed).await)
            }
            Request::ListRewindPoints => {
                let mut rewinds = client.borrow().rewinds();
                let listed = rewinds.list_points(ListRewindPointsRequest { session, limit: MAX_LISTED_POINTS }).await;
                Event::RewindPointsListed(listed.map(|response| response.into_inner()).map_err(Error::from))
            }
            Request::Rewind(options @ RewindOptions { seq, scope, force }) => {
                let mut rewinds = client.borrow().rewinds();
                let request =
                    RewindRequest { session, caller: Some(caller.clone()), to_seq: seq, scope: scope.into(), force };
                let rewound = rewinds.rewind(request).await;
                Event::Rewound(options, rewound.map(|response| response.into_inner()).map_err(Error::from))
            }
            Request::Interrupt => {
                Event::Interrupted(sessions.interrupt(SessionRequest { session }).await.err().map(Error::from))
            }
        };
        // The send fails only if the view has exited.
        let _ = events.send(Ok(event)).await;
    }
}
