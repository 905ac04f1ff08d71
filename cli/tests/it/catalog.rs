//! The model catalog: listing, prices, refresh and the picker.

use std::collections::BTreeSet;
use std::fs;

use agentd_testkit::{ModelServer, Reply, TestEnvironment};
use serde_json::{Value, json};

use crate::{AGENT, call_tool, create_env_with_session, get_entry_text};

const KEY: &str = "sk-test-0123456789abcdef";

fn create_sandbox() -> TestEnvironment {
    let env = TestEnvironment::with_model(AGENT);
    env.isolate_local_providers();
    env
}

fn list_models(env: &TestEnvironment, flags: &[&str]) -> Vec<Value> {
    serde_json::from_value(env.run_json(&[&["models"], flags].concat())).unwrap()
}

/// Returns null if the catalog lacks the model.
fn find_model(env: &TestEnvironment, id: &str) -> Value {
    list_models(env, &["--all"]).into_iter().find(|model| model["id"] == id).unwrap_or_default()
}

/// Publishes a source package with one OpenAI model, `gpt-next`, on a registry that the sandbox then uses.
fn start_registry(env: &mut TestEnvironment, version: &str) -> ModelServer {
    let model = json!({
        "id": "gpt-next", "type": "chat", "api": "openai-responses", "baseUrl": "http://ignored.invalid",
        "reasoning": false, "input": ["text"], "cost": { "input": 7, "output": 9 }, "contextWindow": 1234, "maxTokens": 99,
    });
    let data = json!({ "openai-responses": { "chat:gpt-next": model, "chat:incomplete": { "id": "incomplete" } } });
    env.write_file("package/dist/providers/data/openai.json", data.to_string());
    let tarball = env.build_program_command("tar").args(["-czf", "-", "package"]).output().unwrap().stdout;
    let storage_url = serve_bytes_once(tarball);
    let registry = ModelServer::start();
    let versions = json!({ version: { "dist": { "tarball": format!("{}/package.tgz", registry.url) } } });
    registry.enqueue_replies([
        Reply::from_json(json!({ "dist-tags": { "latest": version }, "versions": versions })),
        Reply::error(302, json!({})).header("location", &storage_url),
    ]);
    env.variables.insert("npm_config_registry".into(), registry.url.clone());
    registry
}

/// Returns the URL of a server that answers one request with `body`.
fn serve_bytes_once(body: Vec<u8>) -> String {
    use std::io::{BufRead, BufReader, Write};
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        BufReader::new(&stream).lines().map(Result::unwrap).find(String::is_empty);
        write!(stream, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
        stream.write_all(&body).unwrap();
    });
    url
}

#[test]
fn the_catalog_has_twenty_providers_and_three_hundred_priced_models() {
    let mut models = list_models(&create_sandbox(), &["--all"]);
    models.retain(|model| model["inputPrice"].as_f64() > Some(0.0));
    let providers: BTreeSet<_> = models.iter().map(|model| model["provider"].as_str().unwrap()).collect();
    assert!(providers.len() >= 20, "{providers:?}");
    assert!(models.len() >= 300, "{}", models.len());
}

#[test]
fn only_providers_with_a_key_are_listed_by_default() {
    let mut env = create_sandbox();
    env.variables.insert("GROQ_API_KEY".into(), KEY.into());
    let models = list_models(&env, &[]);
    let providers: BTreeSet<_> = models.iter().map(|model| model["provider"].as_str().unwrap()).collect();
    assert_eq!(Vec::from_iter(providers), ["groq", "llama.cpp", "lmstudio", "mock", "ollama", "vllm"]);
}

#[test]
fn a_key_variable_selects_a_current_default_model() {
    for (variable, expected) in [
        ("ANTHROPIC_API_KEY", "anthropic/claude-sonnet-5-6"),
        ("GOOGLE_API_KEY", "gemini/gemini-4-argon"),
        ("DEEPSEEK_API_KEY", "deepseek/deepseek-v4-pro"),
    ] {
        let mut env = TestEnvironment::new(AGENT);
        env.variables.insert(variable.into(), KEY.into());
        let session = env.run_json(&["new"]);
        assert_eq!(session["model"], expected);
        assert_eq!(session["status"], "idle");
    }
}

#[test]
fn sending_with_the_fallback_key_variable_unblocks_a_session() {
    let mut env = TestEnvironment::new(AGENT);
    env.run_ok(&["new", "--name", "s", "--model", "gemini"]);
    env.variables.insert("GOOGLE_API_KEY".into(), KEY.into());
    assert_eq!(env.send_and_wait("s", "!echo ok"), "ok\n");
}

#[test]
fn a_request_above_a_catalog_tier_costs_the_tiers_price() {
    let env = create_sandbox();
    env.update_provider("anthropic", json!({ "baseUrl": env.model.url, "api": "openai-chat" }));
    let model = "anthropic/claude-haiku-5-5";
    assert_eq!(find_model(&env, model)["priceTiers"][0]["aboveInputTokens"], 100_000);
    env.model.enqueue_replies([Reply::text("ok").with_usage(200_000, 1)]);
    env.run_ok(&["-p", "hi", "--model", model]);
    let cost = env.run_json(&["usage"])[0]["cost"].as_f64().unwrap();
    let output_cost = find_model(&env, model)["priceTiers"][0]["outputPrice"].as_f64().unwrap() / 1e6;
    let expected = (120_000.0 * 0.5 + 80_000.0 * 0.05) / 1e6 + output_cost;
    assert!((cost - expected).abs() < 1e-9, "{cost}");
}

#[test]
fn a_refresh_adds_models_and_changes_no_url() {
    let mut env = create_sandbox();
    let registry = start_registry(&mut env, "999.0.0");
    env.run_ok(&["models", "--refresh"]);
    assert_eq!(registry.wait_for_request(0).path, "/v1/@earendil-works%2fpi-ai");
    env.terminate_daemon();
    assert_eq!(find_model(&env, "openai/gpt-next")["inputPrice"], 7.0);
    assert_eq!(find_model(&env, "openai/gpt-6.2-sol")["inputPrice"], 2.0);
    assert_eq!(find_model(&env, "openai/incomplete"), Value::Null);
    assert!(!env.read_file(env.home.join("models.tsv")).contains("ignored.invalid"));
}

#[test]
fn a_corrupt_or_outdated_table_is_ignored() {
    let mut env = create_sandbox();
    let _registry = start_registry(&mut env, "999.0.0");
    env.run_ok(&["models", "--refresh"]);
    let path = env.home.join("models.tsv");
    let table = fs::read_to_string(&path).unwrap();
    for content in [table.replace("1234", "1235"), table.replace("999.0.0", "1.2.0"), String::new()] {
        fs::write(&path, content).unwrap();
        assert_eq!(find_model(&env, "openai/gpt-next"), Value::Null);
    }
}

#[test]
fn a_failed_refresh_names_the_cause_and_writes_nothing() {
    let mut env = create_sandbox();
    let _registry = start_registry(&mut env, "0.1.0");
    for expected in ["older than the built-in", "HTTP 400"] {
        let error = env.run_expecting_failure(&["models", "--refresh"]);
        assert!(error.contains(expected), "{error}");
    }
    assert!(!env.home.join("models.tsv").exists());
}

#[test]
fn a_sessions_process_cannot_refresh() {
    let mut env = create_sandbox();
    let _registry = start_registry(&mut env, "999.0.0");
    env.run_ok(&["new", "--name", "s"]);
    let result = call_tool(&env, "bash", json!({ "command": "agent models --refresh" }));
    assert!(get_entry_text(&result).contains("only a person can"), "{result}");
}

#[test]
fn a_local_server_lists_its_models_at_no_cost_and_only_on_request() {
    let env = create_sandbox();
    let server = ModelServer::start();
    server.set_default_reply(|_| Reply::from_json(json!({ "data": [{ "id": "qwen3:8b" }] })));
    env.update_provider("ollama", json!({ "baseUrl": server.url }));
    env.update_provider("vllm", json!({ "baseUrl": env.model.url }));
    env.model.set_default_reply(|_| Reply::hanging());
    env.run_ok(&["new", "--name", "s"]);
    assert_eq!(server.requests().len(), 0);
    assert_eq!(find_model(&env, "ollama/qwen3:8b")["inputPrice"], 0.0);
    assert!(env.send_and_wait("s", "/model").contains("/model ollama/qwen3:8b"));
}

#[test]
fn the_picker_searches_models_that_the_transcript_does_not_store() {
    let mut env = create_sandbox();
    env.variables.insert("OPENROUTER_API_KEY".into(), KEY.into());
    env.run_ok(&["new", "--name", "s"]);
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("mock/m");
    terminal.send_line("/model");
    terminal.wait_for_screen_text("type to filter");
    terminal.send_keys("zzz");
    terminal.wait_for_screen_text("No match");
    terminal.send_keys("\x15Z-AI/ glm-5.3");
    terminal.wait_for_screen_text("› openrouter/z-ai/glm-5.3");
    terminal.send_keys("\r");
    terminal.wait_for_text("The model is openrouter/z-ai/glm-5.3");
    assert_eq!(env.read_entries("s", "notice")[0]["choices"].as_array().unwrap().len(), 25);
}

#[test]
fn the_reasoning_command_names_the_level_that_is_used() {
    let env = create_sandbox();
    env.run_ok(&["new", "--name", "s", "--model", "mock/claude-sonnet-5-6", "--reasoning", "max"]);
    assert!(env.send_and_wait("s", "/reasoning").contains("reasoning at max."));
    assert!(env.send_and_wait("s", "/reasoning off").contains("at low (it does not support off)"));
    env.model.enqueue_replies([Reply::text("ok")]);
    env.send_and_wait("s", "hi");
    assert_eq!(env.model.wait_for_request(0).to_json()["reasoning_effort"], "low");
}

#[test]
fn a_job_with_a_cost_limit_is_refused_until_its_model_has_a_price() {
    let env = create_sandbox();
    let arguments = ["schedule", "--every", "1h", "--max-cost", "0.10", "work"];
    let error = env.run_expecting_failure(&arguments);
    assert!(error.contains("mock/m has no price, so `--max-cost` cannot be enforced"), "{error}");
    assert_eq!(env.run_json(&["list", "--all"]), json!([]));

    let suggestion = &error[error.find("\"providers\"").unwrap()..];
    let suggested_settings: Value = format!("{{{suggestion}}}").parse().unwrap();
    env.update_provider("mock", suggested_settings["providers"]["mock"].clone());
    env.run_ok(&arguments);
}

#[test]
fn a_later_cost_limit_refuses_unattended_requests_only() {
    let env = create_env_with_session();
    let job = env.create_job(&["--every", "1h", "work"]);
    env.write_settings(json!({}), json!({ "budget": { "dailyCost": 1 } }));
    env.model.set_default_reply(|_| Reply::text("ok"));
    let run = env.run_job(&job);
    assert!(run["error"].as_str().unwrap().contains("`budget.dailyCost` cannot be enforced"), "{run}");
    assert_eq!(env.model.requests().len(), 0);
    assert_eq!(env.send_and_wait("s", "hi"), "ok\n");
    let report = env.run_command(&["doctor"]).stdout;
    assert!(report.contains(&format!("the model requests of job {job} are refused")), "{report}");
}

/// Starts a server for the local preset `provider` that answers every request with `reply`.
fn start_local_server(env: &TestEnvironment, provider: &str, reply: Reply) -> ModelServer {
    let server = ModelServer::start();
    server.set_default_reply(move |_| reply.clone());
    env.update_provider(provider, json!({ "baseUrl": server.url }));
    server
}

#[test]
fn a_negative_price_is_rejected() {
    let env = create_sandbox();
    for price in [json!({ "input": -1, "output": 1 }), json!({ "input": 1, "output": 1, "cached": -1 })] {
        env.update_provider("mock", json!({ "models": { "m": { "price": price } } }));
        let error = env.run_expecting_failure(&["models"]);
        assert!(error.contains("expected a number of at least 0, got -1"), "{error}");
    }
}

#[test]
fn a_listed_window_applies_unless_the_settings_give_one() {
    let env = create_sandbox();
    let list = json!({ "data": [{ "id": "q", "max_model_len": 8192 }] });
    let server = start_local_server(&env, "vllm", Reply::from_json(list));
    assert_eq!(find_model(&env, "vllm/q")["contextWindow"], 8192);
    env.run_ok(&["new", "--name", "s", "--model", "vllm/q"]);
    assert_eq!(env.run_json(&["context", "s"])["contextWindow"], 8192);
    env.update_provider("vllm", json!({ "baseUrl": server.url, "contextWindow": 4096 }));
    assert_eq!(find_model(&env, "vllm/q")["contextWindow"], 4096);
}

#[test]
fn a_local_server_that_refuses_the_credentials_is_reported() {
    let env = create_sandbox();
    let _server = start_local_server(&env, "vllm", Reply::error(401, json!({ "message": "no key" })));
    env.run_ok(&["new", "--name", "s"]);
    for arguments in [&["models"][..], &["send", "s", "/model", "--wait"]] {
        let output = env.run_command(arguments);
        assert!(output.stderr.contains("Cannot list the models of vllm: HTTP 401"), "{output:?}");
    }
}

#[test]
fn a_local_presets_default_model_is_listed_only_if_its_server_lists_none() {
    let env = create_sandbox();
    assert!(find_model(&env, "llama.cpp/default").is_object());
    let _server = start_local_server(&env, "llama.cpp", Reply::from_json(json!({ "data": [{ "id": "real" }] })));
    assert!(find_model(&env, "llama.cpp/real").is_object());
    assert_eq!(find_model(&env, "llama.cpp/default"), Value::Null);
}
