//! `Extension::on_turn_end` runs once for every ending.
#![expect(clippy::unwrap_used, reason = "a failure here is a failed test")]

use agentd_harness::model::{Api, Endpoint, HttpModel};
use agentd_harness::{
    BoxError, Context, Extension, InterruptSource, Prompt, Session, TurnEnd, TurnEndReason, Workspace, async_trait,
};
use agentd_testkit::{ModelServer, Reply};
use serde_json::json;
use tokio::sync::mpsc;

struct EndRecorder(mpsc::UnboundedSender<TurnEndReason>);

#[async_trait]
impl Extension for EndRecorder {
    fn name(&self) -> &str {
        "end-recorder"
    }

    async fn on_turn_end(&self, _: &Context, end: TurnEnd<'_>) -> Result<(), BoxError> {
        Ok(self.0.send(end.reason)?)
    }
}

/// Runs one turn that gets `reply`, applies `action` once the request has arrived, and returns the hook's reasons.
async fn collect_reasons(reply: Reply, action: impl AsyncFnOnce(&Session)) -> Vec<TurnEndReason> {
    let server = ModelServer::start();
    server.enqueue_replies([reply]);
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let model = HttpModel::new(Endpoint::new(Api::OpenaiChat, &server.url, "m"));
    let session = Session::builder(model, Workspace::new("/")).extension(EndRecorder(sender)).start().unwrap();
    let handle = session.send(Prompt::person("hi")).await.unwrap();
    tokio::task::block_in_place(|| server.wait_for_request(0));
    action(&session).await;
    handle.finished().await.unwrap();
    std::iter::from_fn(|| receiver.try_recv().ok()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_hook_runs_after_a_completed_turn() {
    assert_eq!(collect_reasons(Reply::text("ok"), async |_| {}).await, [TurnEndReason::Completed]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_hook_runs_after_a_failed_turn() {
    let reply = Reply::error(401, json!({ "message": "invalid key" }));
    assert_eq!(collect_reasons(reply, async |_| {}).await, [TurnEndReason::Failed]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_hook_runs_after_an_interrupt() {
    let reasons = collect_reasons(Reply::hanging(), async |session| _ = session.interrupt().await).await;
    assert_eq!(reasons, [TurnEndReason::Interrupted { source: InterruptSource::User }]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_hook_runs_when_the_session_stops() {
    let reasons = collect_reasons(Reply::hanging(), async |session| _ = session.stop("done").await).await;
    assert_eq!(reasons, [TurnEndReason::Interrupted { source: InterruptSource::Stop }]);
}
