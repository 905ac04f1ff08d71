//! Runs the browser sign-in of `/login` on its own task, so that the session stays live meanwhile.

use agentd_client::sign_in::{SignInAttempt, SignInOptions};
use agentd_client::{Client, Error};
use agentd_proto::SignInProvider;
use agentd_proto::v1::FinishSignInResponse;
use tokio::sync::{mpsc, watch};

use super::link::Events;
use super::update::Event;

#[derive(Debug, PartialEq)]
pub enum SignInAction {
    Begin(SignInProvider),
    Submit(String),
    Cancel,
}

pub enum SignInEvent {
    Started {
        heading: String,
        url: String,
        paste_hint: &'static str,
    },
    /// The attempt is still pending.
    InvalidInput(Error),
    Finished(Result<FinishSignInResponse, Error>),
}

pub async fn run_sign_ins(
    mut actions: mpsc::UnboundedReceiver<SignInAction>,
    client: watch::Receiver<Client>,
    events: Events,
) {
    while let Some(action) = actions.recv().await {
        let SignInAction::Begin(provider) = action else { continue };
        let (line_sender, lines) = mpsc::unbounded_channel();
        let forward_until_cancelled = async {
            while let Some(SignInAction::Submit(line)) = actions.recv().await {
                // The receiver is dropped only when the attempt has finished.
                let _ = line_sender.send(line);
            }
        };
        let client = client.borrow().clone();
        tokio::select! {
            result = run_attempt(client, provider, lines, &events) => {
                // The send fails only if the view has exited.
                let _ = events.send(Ok(Event::SignIn(SignInEvent::Finished(result)))).await;
            }
            () = forward_until_cancelled => {}
        }
    }
}

async fn run_attempt(
    client: Client,
    provider: SignInProvider,
    mut lines: mpsc::UnboundedReceiver<String>,
    events: &Events,
) -> Result<FinishSignInResponse, Error> {
    let attempt = SignInAttempt::begin(client, provider, SignInOptions::default()).await?;
    let started = SignInEvent::Started {
        heading: attempt.get_heading(),
        url: attempt.authorization_url().into(),
        paste_hint: attempt.get_paste_hint(),
    };
    // The send fails only if the view has exited.
    let _ = events.send(Ok(Event::SignIn(started))).await;
    let report_invalid_input = |error| {
        // This callback cannot wait, so the report is dropped if the channel is full. The attempt stays pending.
        let _ = events.try_send(Ok(Event::SignIn(SignInEvent::InvalidInput(error))));
        Ok(())
    };
    attempt.wait_for_completion(&mut lines, report_invalid_input).await
}
