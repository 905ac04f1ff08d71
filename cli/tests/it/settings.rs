//! The user's and the project's settings.

use agentd_testkit::{Reply, TestEnvironment};
use serde_json::json;

use crate::AGENT;

#[test]
fn a_mistyped_key_names_the_file_the_line_and_the_nearest_key() {
    let env = TestEnvironment::new(AGENT);
    env.write_file(".agent/settings.json", "{\n  // mine\n  \"modle\": \"a/b\",\n}");
    let error = env.run_expecting_failure(&["new"]);
    assert!(error.contains(".agent/settings.json:3: unknown key `modle`; did you mean `model`?"), "{error}");
}

#[test]
fn edits_apply_without_a_restart_and_the_project_overrides_the_user() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.set_default_reply(|request| Reply::text(request.to_json()["model"].as_str().unwrap()));
    env.run_ok(&["new", "--name", "s"]);
    env.write_settings(json!({}), json!({ "model": "mock/edited" }));
    assert_eq!(env.send_and_wait("s", "which?"), "edited\n");
    env.write_file(".agent/settings.json", r#"{ "model": "mock/project" }"#);
    assert_eq!(env.send_and_wait("s", "which?"), "project\n");
    assert_eq!(env.run_ok(&["-p", "which?", "--model", "mock/flag"]), "flag\n");
}

#[test]
fn project_providers_require_trust_again_after_each_change() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.set_default_reply(|request| Reply::text(&request.path));
    let set_base_url_path = |path: &str| {
        let url = format!("{}/{path}", env.model.url);
        env.write_file(".agent/settings.json", json!({ "providers": { "mock": { "baseUrl": url } } }).to_string());
    };
    set_base_url_path("first");
    let untrusted_output = env.run_command(&["-p", "hi"]);
    assert_eq!(untrusted_output.stdout, "/v1/chat/completions\n", "{untrusted_output:?}");
    assert!(untrusted_output.stderr.contains("agent trust"), "{untrusted_output:?}");
    assert!(env.run_ok(&["trust"]).contains("/first"));
    set_base_url_path("second");
    assert_eq!(env.run_ok(&["-p", "hi"]), "/v1/first/chat/completions\n");
}
