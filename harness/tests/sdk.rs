//! Tests of the harness as an embedding program uses it, with no daemon.
#![expect(clippy::unwrap_used, reason = "a failure here is a failed test")]

use agentd_harness::model::{Api, Endpoint, HttpModel, Request};
use agentd_harness::{
    BoxError, Builder, Context, Event, Extension, Outcome, Prompt, Session, SessionError, ToolCall, TurnResult,
    Verdict, Workspace, async_trait, tools,
};
use agentd_testkit::{ModelServer, Reply};
use serde_json::json;
use tempfile::TempDir;

fn create_builder(server: &ModelServer, directory: &TempDir) -> Builder {
    Session::builder(HttpModel::new(Endpoint::new(Api::OpenaiChat, &server.url, "m")), Workspace::new(directory.path()))
}

async fn send_and_wait(session: &Session, text: &str) -> TurnResult {
    session.send(Prompt::person(text)).await.unwrap().finished().await.unwrap()
}

#[tokio::test]
async fn a_session_uses_only_its_configured_prompt_and_tools_and_streams_its_reply() {
    let server = ModelServer::start();
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("AGENTS.md"), "not discovered").unwrap();
    server.enqueue_replies([Reply::text("one two")]);
    let session = create_builder(&server, &directory).system_prompt("Mine.").start().unwrap();
    let mut events = session.subscribe();
    assert_eq!(send_and_wait(&session, "hi").await.replies, ["one two"]);
    let texts = std::iter::from_fn(|| events.try_recv().ok()).filter_map(|event| match event {
        Event::Text(text) => Some(text.to_string()),
        _ => None,
    });
    assert_eq!(texts.collect::<Vec<_>>(), ["one ", "two"]);
    assert_eq!(server.wait_for_request(0).to_json()["messages"][0]["content"], "Mine.");
    assert!(server.wait_for_request(0).tool_names().is_empty());
    assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 1);
}

#[tokio::test]
async fn a_file_transcript_resumes() {
    let server = ModelServer::start();
    let directory = tempfile::tempdir().unwrap();
    server.set_default_reply(|_| Reply::text("ok"));
    for text in ["one", "two"] {
        let session = create_builder(&server, &directory).transcript(directory.path().join("t.jsonl")).start().unwrap();
        send_and_wait(&session, text).await;
        session.stop("done").await;
    }
    assert_eq!(server.wait_for_request(1).messages(), ["user: one", "assistant: ok", "user: two"]);
}

#[tokio::test]
async fn activating_a_tool_that_does_not_exist_is_an_error() {
    let server = ModelServer::start();
    let directory = tempfile::tempdir().unwrap();
    let start_result = create_builder(&server, &directory).tool(tools::Read).active_tools(["raed"]).start();
    std::assert_matches!(start_result.err(), Some(SessionError::UnknownTool { .. }));
}

/// An extension whose failure mode is selected by the prompt text or by the `path` argument of a tool call.
struct FaultyExtension;

#[async_trait]
impl Extension for FaultyExtension {
    fn name(&self) -> &str {
        "faulty"
    }

    async fn on_message(&self, _: &Context, text: &str) -> Result<agentd_harness::Flow, BoxError> {
        assert_ne!(text, "panic");
        Ok(agentd_harness::Flow::AskModel)
    }

    async fn gate(&self, _: &Context, call: &ToolCall) -> Result<Verdict, BoxError> {
        match call.arguments["path"].as_str().unwrap() {
            "block" => Ok(Verdict::Block("Not there.".into())),
            "error" => Err("broken".into()),
            "panic" => panic!("in a gate"),
            _ => Ok(Verdict::Allow),
        }
    }

    fn observe_event(&self, event: &Event) {
        assert!(!matches!(event, Event::ToolStart(_)), "in an observer");
    }
}

#[tokio::test]
async fn gates_fail_closed_and_a_panic_ends_at_most_one_turn() {
    let server = ModelServer::start();
    let directory = tempfile::tempdir().unwrap();
    let paths = ["block", "error", "panic", "allow"];
    server.enqueue_replies([
        Reply::tool_calls(paths.map(|path| ("write", json!({ "path": path, "content": "" })))),
        Reply::text("ok"),
    ]);
    let session = create_builder(&server, &directory).tool(tools::Write).extension(FaultyExtension).start().unwrap();
    assert_eq!(send_and_wait(&session, "panic").await.outcome, Outcome::Failed);
    assert_eq!(send_and_wait(&session, "go").await.outcome, Outcome::Completed);
    assert_eq!(paths.map(|path| directory.path().join(path).exists()), [false, false, false, true]);
    assert!(server.wait_for_request(1).messages().contains(&"tool: Not there.".into()));
}

#[derive(Debug, serde::Deserialize, schemars::JsonSchema)]
struct Count {
    #[schemars(range(min = 1))]
    count: u32,
}

/// An extension that answers every message with the [`Count`] that the model returns.
struct CountExtension;

#[async_trait]
impl Extension for CountExtension {
    fn name(&self) -> &str {
        "counter"
    }

    async fn on_message(&self, cx: &Context, text: &str) -> Result<agentd_harness::Flow, BoxError> {
        let messages = vec![agentd_harness::Message::User { text: text.into() }.into()];
        let Count { count } = cx.request_structured("count", Request { messages, ..Request::default() }).await?;
        cx.reply_to_user(count.to_string())?;
        Ok(agentd_harness::Flow::Done)
    }
}

#[tokio::test]
async fn structured_output_falls_back_to_a_forced_call_and_then_to_the_prompt_and_remembers_that() {
    let server = ModelServer::start();
    let directory = tempfile::tempdir().unwrap();
    let rejection = Reply::error(400, json!({ "message": "unknown field" }));
    server.enqueue_replies([rejection.clone(), rejection]);
    server.set_default_reply(|_| Reply::text("Here:\n```json\n{\"count\": 3}\n```"));
    let session = create_builder(&server, &directory).extension(CountExtension).start().unwrap();
    assert_eq!(send_and_wait(&session, "one").await.replies, ["3"]);
    assert_eq!(send_and_wait(&session, "two").await.replies, ["3"]);
    let list_constraints = |request: &agentd_testkit::ReceivedRequest| {
        ["response_format", "tool_choice"].map(|field| request.to_json().get(field).is_some())
    };
    let constraints: Vec<_> = server.requests().iter().map(list_constraints).collect();
    assert_eq!(constraints, [[true, false], [false, true], [false, false], [false, false]]);
}

#[tokio::test]
async fn a_reply_that_violates_the_schema_gets_one_retry_with_the_cause() {
    let server = ModelServer::start();
    let directory = tempfile::tempdir().unwrap();
    server.set_default_reply(|_| Reply::text(r#"{"count": 0}"#));
    let session = create_builder(&server, &directory).extension(CountExtension).start().unwrap();
    assert!(send_and_wait(&session, "one").await.error.unwrap().contains("invalid `count` twice"));
    assert_eq!(server.requests().len(), 2);
    assert!(server.wait_for_request(1).last_message().contains("minimum"));
}

/// An extension that removes the word `hidden` from every tool result.
struct FilterExtension;

#[async_trait]
impl Extension for FilterExtension {
    fn name(&self) -> &str {
        "filter"
    }

    async fn after_tool(
        &self,
        _: &Context,
        _: &ToolCall,
        output: &mut agentd_harness::ToolOutput,
    ) -> Result<(), BoxError> {
        output.text = output.text.replace("hidden", "");
        Ok(())
    }
}

#[tokio::test]
async fn a_read_whose_text_a_hook_removed_does_not_authorize_a_write() {
    let server = ModelServer::start();
    let directory = tempfile::tempdir().unwrap();
    let paths = ["hidden", "visible"];
    for path in paths {
        std::fs::write(directory.path().join(path), format!("{path} text")).unwrap();
    }
    server.enqueue_replies([
        Reply::tool_calls(paths.map(|path| ("read", json!({ "path": path })))),
        Reply::tool_calls(paths.map(|path| ("write", json!({ "path": path, "content": "new" })))),
        Reply::text("ok"),
    ]);
    let builder = create_builder(&server, &directory).extension(tools::Files).extension(FilterExtension);
    send_and_wait(&builder.start().unwrap(), "go").await;
    assert_eq!(paths.map(|path| std::fs::read_to_string(directory.path().join(path)).unwrap()), ["hidden text", "new"]);
}
