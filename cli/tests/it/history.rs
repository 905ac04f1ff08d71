//! `fork`, `search` and `export`.

use agentd_testkit::Reply;
use serde_json::json;

use crate::{call_tool, create_env_with_session};

#[test]
fn a_fork_at_any_entry_makes_a_valid_request_and_does_not_modify_the_original() {
    let env = create_env_with_session();
    call_tool(&env, "bash", json!({ "command": "echo x >> ran" }));
    env.model.set_default_reply(|_| Reply::text("ok"));
    env.send_and_wait("s", "afterwards");
    let original_log = env.run_ok(&["log", "s", "--json"]);
    for seq in 1..=original_log.lines().count() {
        let fork_name = env.run_ok(&["fork", "s", "--at", &seq.to_string()]);
        env.send_and_wait(fork_name.trim(), "instead");
        let request = env.model.take_requests().pop().unwrap();
        assert_eq!(request.as_text().contains("tool_calls"), request.as_text().contains("tool_call_id"), "at {seq}");
        assert_eq!(
            request.as_text().contains("afterwards"),
            original_log.lines().take(seq).any(|line| line.contains("afterwards"))
        );
    }
    assert_eq!(env.run_ok(&["log", "s", "--json"]), original_log);
    assert_eq!(env.read_file("ran"), "x\n");
    assert!(env.run_expecting_failure(&["fork", "s", "--at", "999"]).contains("has entries 1 to"));
}

#[test]
fn search_finds_text_in_stopped_sessions_too_and_not_in_the_stored_syntax() {
    let env = create_env_with_session();
    env.model.enqueue_replies([Reply::text("The \"Café\" is closed."), Reply::text("ok")]);
    env.run_ok(&["-p", "hours?", "--name", "old"]);
    env.send_and_wait("s", "which \"CAFÉ\"?");
    let hits = env.run_json(&["search", "\"café\""]);
    let sources: Vec<_> = hits.as_array().unwrap().iter().map(|hit| json!([hit["session"], hit["role"]])).collect();
    assert_eq!(sources, [json!(["s", "user"]), json!(["old", "assistant"])]);
    assert_eq!(env.run_json(&["search", "person"]), json!([]));
}

#[test]
fn every_exported_message_is_escaped() {
    let env = create_env_with_session();
    env.model.enqueue_replies([Reply::text("</pre><script>alert(1)</script>\n```\n![](http://x/y)\x1b[2J")]);
    env.send_and_wait("s", "<img src=x>");
    env.run_ok(&["export", "s", "--output", "s.html"]);
    let html = env.read_file("s.html");
    assert!(html.contains("&lt;script&gt;"));
    for markup in ["<script", "<img", "<link", "\x1b"] {
        assert!(!html.contains(markup), "the export contains {markup:?}");
    }
    assert!(env.run_ok(&["export", "s"]).contains("````text\n</pre><script>"));
}

#[test]
fn export_does_not_overwrite_a_file() {
    let env = create_env_with_session();
    env.send_and_wait("s", "/name");
    env.run_ok(&["export", "s", "--output", "s.html"]);
    assert!(env.run_expecting_failure(&["export", "s", "--output", "s.html"]).contains("choose another name"));
}
