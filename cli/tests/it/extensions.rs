//! External extensions and MCP. These tests need `python3`, and those of Pi's extensions need `node`.

use std::process::Command;

use agentd_testkit::{Reply, TestEnvironment, check_prerequisite, wait_until};
use serde_json::{Value, json};

use crate::refine::get_string_field;
use crate::{AGENT, call_tool, create_env_with_session, get_entry_text};

pub const PROBE_SOURCE: &str = include_str!("../fixtures/probe.py");

/// Returns from the calling test if `$program` is not installed.
macro_rules! require_program {
    ($program:literal) => {
        let is_installed = std::process::Command::new($program).arg("--version").output().is_ok();
        if !agentd_testkit::check_prerequisite($program, is_installed) {
            return;
        }
    };
}

pub fn create_env_with_extension(name: &str, source: &str) -> TestEnvironment {
    let env = TestEnvironment::with_model(AGENT);
    env.write_file(name, source);
    env.run_ok(&["new", "--name", "s", "-e", name]);
    env
}

fn get_tool_output(env: &TestEnvironment, tool: &str, arguments: Value) -> String {
    get_entry_text(&call_tool(env, tool, arguments)).into()
}

pub fn evaluate_in_probe(env: &TestEnvironment, code: &str) -> String {
    get_tool_output(env, "probe", json!({ "code": code }))
}

fn collect_notices(env: &TestEnvironment) -> String {
    env.read_entries("s", "notice").iter().map(|notice| format!("{}\n", get_entry_text(notice))).collect()
}

/// Returns `path` inside the `node_modules` directory in which `.ci/run` installs Pi and the reference MCP server.
/// Returns `None`, and reports the missing prerequisite, if `INTEROP_NODE_MODULES` is not set.
fn find_node_module(path: &str) -> Option<String> {
    let modules_directory = std::env::var("INTEROP_NODE_MODULES");
    if !check_prerequisite("INTEROP_NODE_MODULES", modules_directory.is_ok()) {
        return None;
    }
    Some(format!("{}/{path}", modules_directory.unwrap()))
}

#[test]
fn the_example_adds_a_tool_a_command_and_a_gate() {
    require_program!("python3");
    let env = create_env_with_extension("word_count.py", include_str!("../../../examples/word_count.py"));
    assert_eq!(get_tool_output(&env, "count_words", json!({ "text": "a b c" })), "3");
    assert_eq!(env.send_and_wait("s", "/count one two"), "2 words\n");
    assert_eq!(get_tool_output(&env, "bash", json!({ "command": "wc -w x" })), "Use the count_words tool.");
    assert!(env.send_and_wait("s", "/tools").lines().any(|line| line.split_whitespace().eq([
        "count_words",
        "active",
        "word_count.py"
    ])));
}

#[test]
fn an_extension_keeps_its_state_after_a_kill_and_an_edit_applies_only_after_reload() {
    require_program!("python3");
    let env = create_env_with_extension("probe.py", PROBE_SOURCE);
    evaluate_in_probe(&env, "call('save', key='n', value=7)");
    env.kill_daemon();
    assert_eq!(evaluate_in_probe(&env, "state"), "{'n': 7}");
    assert_eq!(collect_notices(&env), "The extension probe.py replaces /academy.\n");

    env.write_file("probe.py", format!("EDITED = 1\n{PROBE_SOURCE}"));
    env.kill_daemon();
    assert!(get_tool_output(&env, "bash", json!({ "command": "true" })).contains("`/reload` accepts that"));
    env.send_and_wait("s", "/reload");
    assert_eq!(evaluate_in_probe(&env, "EDITED"), "1");
}

#[test]
fn a_session_cannot_load_an_extension() {
    require_program!("python3");
    let env = create_env_with_extension("probe.py", PROBE_SOURCE);
    assert!(get_tool_output(&env, "bash", json!({ "command": "agent new -e probe.py" })).contains("only a person"));
}

#[test]
fn a_crash_a_hang_and_a_stray_print_are_reported_and_a_failed_gate_refuses() {
    require_program!("python3");
    let env = create_env_with_extension("probe.py", PROBE_SOURCE);
    env.write_settings(json!({}), json!({ "extensionTimeoutSeconds": 3 }));
    assert_eq!(evaluate_in_probe(&env, "print('stray') or 1"), "1");
    let crash_output = evaluate_in_probe(&env, "1 / 0");
    assert!(crash_output.contains("probe.py"), "{crash_output}");
    assert!(crash_output.contains("ZeroDivisionError"), "{crash_output}");
    for gate_code in ["1 / 0", "sys.stdin.read()", "'yes'"] {
        assert!(
            get_tool_output(&env, "bash", json!({ "command": format!("touch ran #{gate_code}") }))
                .contains("was refused")
        );
    }
    assert!(!env.project.join("ran").exists());
    assert!(collect_notices(&env).contains("printed `stray`"));
    assert!(collect_notices(&env).contains("did not answer `gate`"));
    assert_eq!(evaluate_in_probe(&env, "2"), "2");
}

#[test]
fn an_extension_tool_is_refused_under_read_only_permissions() {
    require_program!("python3");
    let env = create_env_with_extension("probe.py", PROBE_SOURCE);
    env.send_and_wait("s", "/permissions read-only");
    assert!(evaluate_in_probe(&env, "2").contains("read-only"));
}

#[test]
fn a_command_can_select_tools_add_context_and_send_a_prompt() {
    require_program!("python3");
    let env = create_env_with_extension("probe.py", PROBE_SOURCE);
    env.model.enqueue_replies([Reply::text("Answered.")]);
    let code = "[call('setActiveTools', names=['read']), call('context', text='Hidden.'), call('send', text='Go.')]";
    assert_eq!(env.send_and_wait("s", &format!("/academy {code}")), "Answered.\n");
    assert_eq!(env.model.wait_for_request(0).tool_names(), ["read"]);
    assert_eq!(env.model.wait_for_request(0).messages(), ["user: Hidden.", "user: Go."]);
}

#[test]
fn a_command_can_ask_a_question_through_the_inbox() {
    require_program!("python3");
    let env = create_env_with_extension("probe.py", PROBE_SOURCE);
    env.run_ok(&[
        "send",
        "s",
        "/academy call('notice', text='Got ' + call('ask', text='Which?', choices=['Red', 'Blue']))",
    ]);
    let item = env.wait_for_inbox_item(" asks: ");
    assert!(
        env.run_expecting_failure(&[
            "send",
            "s",
            &format!("/answer {} green", get_string_field(&item, "id")),
            "--wait"
        ])
        .contains("Red | Blue")
    );
    env.send_and_wait("s", &format!("/answer {} 2", get_string_field(&item, "id")));
    wait_until("the answer", || collect_notices(&env).contains("Got Blue").then_some(()));
}

#[test]
fn a_projects_extensions_load_only_while_they_match_the_trusted_content() {
    require_program!("python3");
    let env = TestEnvironment::with_model(AGENT);
    env.write_file(".agent/extensions/probe.py", PROBE_SOURCE);
    assert!(env.run_command(&["new", "--name", "s"]).stderr.contains("agent trust"));
    let is_loaded = || {
        env.send_and_wait("s", "/reload");
        env.send_and_wait("s", "/tools").contains("probe")
    };
    assert!(!is_loaded());
    assert!(env.run_ok(&["trust"]).contains("probe.py"));
    assert!(is_loaded());
    env.write_file(".agent/extensions/_helper.py", "");
    assert!(!is_loaded());
}

#[test]
fn a_pi_extension_runs_unchanged_and_an_unsupported_api_is_named_in_the_error() {
    require_program!("node");
    let env = create_env_with_extension("drill.mjs", include_str!("../fixtures/drill.mjs"));
    env.model.enqueue_replies([Reply::tool_call("grade", json!({})), Reply::text("Graded.")]);
    let report = env.send_and_wait("s", "/drill Question one.");
    let step_events = "turn_start before_provider_request";
    assert!(
        report.contains(&format!("1: agent_start {step_events} tool_call turn_end {step_events} turn_end agent_end")),
        "{report}"
    );
    assert!(report.contains("Graded."), "{report}");
    assert_eq!(env.model.wait_for_request(1).tool_names(), ["python", "grade"]);
    assert_eq!(env.model.wait_for_request(1).last_message(), "tool: changed");
    assert!(
        env.run_expecting_failure(&["send", "s", "/paint", "--wait"]).contains("ctx.ui.setWidget is not supported")
    );
    env.kill_daemon();
    env.model.enqueue_replies([Reply::text("Again.")]);
    assert!(env.send_and_wait("s", "/drill Two.").contains("2: agent_start"));
}

#[test]
fn a_missing_npm_package_is_reported_with_its_install_command() {
    require_program!("node");
    let env = TestEnvironment::with_model(AGENT);
    env.write_file("needs.mjs", "import 'absent-package';");
    assert!(env.run_command(&["new", "-e", "needs.mjs"]).stderr.contains("npm install absent-package"));
}

#[test]
fn a_pi_extension_that_guards_tool_calls_and_fails_to_load_blocks_them() {
    require_program!("node");
    let env = TestEnvironment::with_model(AGENT);
    env.write_file("guard.mjs", "import 'absent-package'; export default (pi) => pi.on('tool_call', () => {});");
    env.model.enqueue_replies([Reply::tool_call("write", json!({ "path": "x", "content": "" })), Reply::text("done")]);
    env.run_ok(&["-e", "guard.mjs", "-p", "go"]);
    assert!(!env.project.join("x").exists());
}

#[test]
fn pis_own_examples_work() {
    let Some(examples_directory) = find_node_module("@earendil-works/pi-coding-agent/examples/extensions") else {
        return;
    };
    let names = ["hello", "permission-gate", "protected-paths", "pirate", "send-user-message", "input-transform"];
    let env = TestEnvironment::with_model(AGENT);
    let output = env
        .build_command(&["new", "--name", "s"])
        .args(names.map(|name| format!("--extension={examples_directory}/{name}.ts")))
        .output()
        .unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert_eq!(get_tool_output(&env, "hello", json!({ "name": "you" })), "Hello, you!");
    assert!(get_tool_output(&env, "write", json!({ "path": ".env", "content": "x" })).contains("protected"));

    env.model.enqueue_replies([Reply::tool_call("bash", json!({ "command": "sudo true" })), Reply::text("done")]);
    env.run_ok(&["send", "s", "go"]);
    env.run_ok(&["deny", get_string_field(&env.wait_for_inbox_item(" asks: "), "id")]);
    env.run_ok(&["wait", "s"]);
    assert_eq!(env.model.take_requests().pop().unwrap().last_message(), "tool: Blocked by user");

    env.model.set_default_reply(|_| Reply::text("Aye."));
    assert_eq!(
        ["ping", "/pirate", "/ask Why?", "?quick How?"].map(|prompt| env.send_and_wait("s", prompt).len() > 1),
        [true; 4]
    );
    let last_request = env.model.wait_for_request(1);
    assert!(last_request.as_text().contains("PIRATE"));
    assert!(last_request.as_text().contains("Why?"));
    assert!(!last_request.as_text().contains("?quick"));
    assert!(!last_request.messages().contains(&"user: ping".into()));
    assert!(last_request.last_message().ends_with("sentences: How?"));
}

#[test]
fn mcp_tools_are_guarded_and_bounded_and_a_dead_or_slow_server_affects_only_its_own() {
    require_program!("python3");
    let env = create_env_with_session();
    env.write_file("server.py", include_str!("../fixtures/mcp_server.py"));
    env.write_file(
        "../home/harness.json",
        r#"{"policies": [{"name": "no", "tools": ["mcp__t__repeat"], "pattern": "secret"}]}"#,
    );
    let servers = json!({ "t": { "command": "python3", "args": ["server.py"], "timeoutSeconds": 3 }, "broken": { "command": "sh", "args": ["-c", "echo oops >&2"] } });
    env.write_settings(json!({}), json!({ "mcpServers": servers }));
    let call_repeat =
        |text: &str, times: u32| get_tool_output(&env, "mcp__t__repeat", json!({ "text": text, "times": times }));
    assert_eq!(call_repeat("ab", 2), "abab");
    assert!(collect_notices(&env).contains("oops"));
    assert!(call_repeat("x", 1 << 20).len() < 50_000);
    assert!(call_repeat("secret", 1).contains("blocked"));
    assert!(call_repeat("hang", 1).contains("did not answer"));
    assert!(call_repeat("exit", 1).contains("told to exit"));
    assert_eq!(call_repeat("back", 1), "back");
    env.send_and_wait("s", "/permissions read-only");
    assert!(call_repeat("a", 1).contains("read-only"));
}

#[test]
fn the_reference_mcp_server_works_over_stdio_and_http() {
    let Some(server) = find_node_module("@modelcontextprotocol/server-everything/dist/index.js") else { return };
    let env = create_env_with_session();
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    // The server has no option for its address and would listen on all interfaces, so this module patches `listen`.
    let loopback_patch = "data:text/javascript,import{Server as S}from'node:net';const l=S.prototype.listen;S.prototype.listen=function(p,f){return l.call(this,p,'127.0.0.1',f)};setTimeout(process.exit,60000)";
    let mut http_server = Command::new("node")
        .args(["--import", loopback_patch, &server, "streamableHttp"])
        .env("PORT", port.to_string())
        .stdout(std::process::Stdio::null())
        .spawn()
        .unwrap();
    wait_until("the server", || std::net::TcpStream::connect(("127.0.0.1", port)).ok());
    let servers = json!({ "a": { "command": "node", "args": [server, "stdio"] }, "b": { "type": "http", "url": format!("http://127.0.0.1:{port}/mcp") } });
    env.write_settings(json!({}), json!({ "mcpServers": servers }));
    wait_until("the tools of both servers", || {
        Some(env.send_and_wait("s", "/tools")).filter(|tools| tools.contains("mcp__a__") && tools.contains("mcp__b__"))
    });
    let echo_outputs =
        ["a", "b"].map(|name| get_tool_output(&env, &format!("mcp__{name}__echo"), json!({ "message": "hi" })));
    let image = call_tool(&env, "mcp__a__get-tiny-image", json!({}));
    http_server.kill().and_then(|()| http_server.wait()).unwrap();
    assert_eq!(echo_outputs, ["Echo: hi", "Echo: hi"]);
    assert_eq!(image["images"][0]["mediaType"], "image/png");
}

#[test]
fn line_separators_and_lone_surrogates_pass_through_the_host() {
    require_program!("node");
    let env = TestEnvironment::with_model(AGENT);
    let tool = r#"{ name: "cut", description: "", parameters: { type: "object" },
        execute: (_, { text }) => ({ content: [{ type: "text", text: text.slice(0, 3) }] }) }"#;
    env.write_file("cut.mjs", format!("export default (pi) => pi.registerTool({tool});"));
    env.run_ok(&["new", "--name", "s", "-e", "cut.mjs"]);
    assert_eq!(get_entry_text(&call_tool(&env, "cut", json!({ "text": "a\u{2028}😀" }))), "a\u{2028}\u{fffd}");
}

#[test]
fn a_syntax_error_in_an_extension_names_its_line() {
    require_program!("node");
    let env = TestEnvironment::with_model(AGENT);
    env.model.set_default_reply(|_| Reply::text("Hello."));
    for name in ["typo.mjs", "typo.ts"] {
        env.write_file(name, "export default () => {\n\n  const x = ;\n};\n");
        let warnings = env.build_command(&["-e", name, "-p", "hi"]).output().unwrap().stderr;
        let warnings = String::from_utf8_lossy_owned(warnings);
        assert!(warnings.contains(&format!("{name}:3: ")), "{warnings}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_session_starts_no_process_until_it_uses_one() {
    require_program!("python3");
    let env = create_env_with_session();
    env.write_file("a.txt", "text");
    assert_eq!(get_tool_output(&env, "read", json!({ "path": "a.txt" })), "text");
    assert!(env.send_and_wait("s", "/tools").contains("python"));
    assert!(!env.has_daemon_spawned_process());
    get_tool_output(&env, "python", json!({ "code": "1" }));
    assert!(env.has_daemon_spawned_process());
}

#[test]
fn an_interrupt_withdraws_a_question() {
    require_program!("python3");
    let env = create_env_with_extension("probe.py", PROBE_SOURCE);
    env.model.enqueue_replies([Reply::tool_call("probe", json!({ "code": "call('ask', text='Which?')" }))]);
    env.run_ok(&["send", "s", "go"]);
    env.wait_for_inbox_item(" asks: ");
    env.run_ok(&["interrupt", "s"]);
    wait_until("no question", || (env.run_json(&["inbox"]) == json!([])).then_some(()));
}

#[test]
fn a_deleted_gate_extension_refuses_calls_until_the_user_reloads() {
    require_program!("python3");
    let env = create_env_with_extension("probe.py", PROBE_SOURCE);
    evaluate_in_probe(&env, "1");
    std::fs::remove_file(env.project.join("probe.py")).unwrap();
    env.kill_daemon();
    assert!(get_tool_output(&env, "bash", json!({ "command": "echo hi" })).contains("it has gone"));
    env.send_and_wait("s", "/reload");
    assert_eq!(get_tool_output(&env, "bash", json!({ "command": "echo hi" })).trim(), "hi");
    assert!(collect_notices(&env).contains("goes on without it"));
}
