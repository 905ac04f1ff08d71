//! Streams one session's events from a cursor, across daemon restarts, with no entry lost or duplicated.

use agentd_proto::v1::attach_event::Kind;
use agentd_proto::v1::attach_request::From;
use agentd_proto::v1::{AttachEvent, AttachRequest, Closed};
use tonic::Streaming;

use crate::{Client, Error};

/// An item of the stream that [`Follower`] yields.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every update is an event")]
pub enum Update {
    Event(Kind),
    /// The daemon died. The next call reconnects, and yields a snapshot.
    Lost,
}

pub struct Follower {
    client: Client,
    request: AttachRequest,
    stream: Option<Streaming<AttachEvent>>,
    was_shut_down: bool,
}

impl Follower {
    pub async fn attach(client: Client, request: AttachRequest) -> Result<Self, Error> {
        let stream = client.sessions().attach(request.clone()).await?.into_inner();
        Ok(Self { client, request, stream: Some(stream), was_shut_down: false })
    }

    /// Returns the current connection, which changes after a reconnection.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// Returns the next update. This method is cancel-safe, but cancelling abandons a reconnection in progress.
    /// After a `closed` event, call it again only to wait for the next daemon after a shutdown.
    pub async fn read_update(&mut self) -> Result<Update, Error> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            None => {
                let stream = self.reconnect().await?;
                self.stream.insert(stream)
            }
        };
        loop {
            match stream.message().await.map_err(Error::from) {
                Ok(Some(AttachEvent { kind: None })) => {}
                Ok(Some(AttachEvent { kind: Some(kind) })) => {
                    self.track_event(&kind);
                    return Ok(Update::Event(kind));
                }
                Ok(None) | Err(Error::Lost) => {
                    self.stream = None;
                    return Ok(Update::Lost);
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn track_event(&mut self, kind: &Kind) {
        match kind {
            Kind::Snapshot(snapshot) => {
                // Later requests use the session's id, because its name may change.
                if let Some(session) = &snapshot.session {
                    self.request.session.clone_from(&session.id);
                }
                self.was_shut_down = false;
            }
            Kind::Entries(page) => {
                if let Some(entry) = page.entries.last() {
                    self.request.from = Some(From::AfterSeq(entry.seq));
                }
            }
            Kind::Closed(reason) => {
                self.stream = None;
                self.was_shut_down = *reason == Closed::Shutdown as i32;
            }
            _ => {}
        }
    }

    async fn reconnect(&mut self) -> Result<Streaming<AttachEvent>, Error> {
        loop {
            self.client = self.client.reconnect(self.was_shut_down).await?;
            match self.client.sessions().attach(self.request.clone()).await.map_err(Error::from) {
                Err(error) if error.is_transient() => {}
                result => return Ok(result?.into_inner()),
            }
        }
    }
}
