//! The latency of a prompt and of a tool step, with a mock model that replies immediately.

use std::path::PathBuf;
use std::process::Command;

use agentd_testkit::{ReceivedRequest, Reply, TestEnvironment};
use serde_json::{Value, json};

use crate::measure::{compute_quantile, find_peer, measure_medians, print_row, time_command};
use crate::{AGENT, homes};

const CALL_COUNT: usize = 50;
const HISTORY_MESSAGE_COUNT: usize = 10_000;
/// A context window large enough that neither agentd nor a peer compacts.
pub const CONTEXT_WINDOW: u64 = 100_000_000;

pub fn create_env() -> TestEnvironment {
    let env = TestEnvironment::new(AGENT);
    env.write_settings(json!({ "contextWindow": CONTEXT_WINDOW }), json!({}));
    env
}

/// Builds the reply `Hello.` in the Responses protocol, the only protocol that Codex supports.
fn build_hello_reply() -> Reply {
    let text = json!({ "type": "output_text", "text": "Hello.", "annotations": [] });
    let item = json!({ "type": "message", "id": "msg_1", "role": "assistant", "content": [text] });
    let usage = json!({ "input_tokens": 100, "output_tokens": 2, "total_tokens": 102 });
    Reply::from_events([
        json!({ "type": "response.created", "response": { "id": "resp_1" } }),
        json!({ "type": "response.output_item.added", "item": item }),
        json!({ "type": "response.output_text.delta", "item_id": "msg_1", "delta": "Hello." }),
        json!({ "type": "response.output_item.done", "item": item }),
        json!({ "type": "response.completed", "response": { "id": "resp_1", "usage": usage } }),
    ])
}

/// Configures ZeroClaw to use the mock model of `env`, and returns ZeroClaw's path if it is installed.
pub fn configure_zeroclaw(env: &TestEnvironment) -> Option<PathBuf> {
    let config = format!(
        "api_key = 'none'\ndefault_provider = 'custom:{}'\ndefault_model = 'm'\ndefault_temperature = 0.7\n",
        env.model.url
    );
    env.write_file("../user/.zeroclaw/config.toml", config);
    find_peer("zeroclaw")
}

pub fn bench_prompt() {
    let zeroclaw_env = create_env();
    zeroclaw_env
        .model
        .set_default_reply(|_| Reply::from_json(json!({ "choices": [{ "message": { "content": "Hello." } }] })));
    let zeroclaw = configure_zeroclaw(&zeroclaw_env);
    let mut time_zeroclaw =
        || Some(time_command(zeroclaw_env.build_program_command(zeroclaw.as_ref()?).args(["agent", "-m", "hi"])));
    let warm_env = create_env();
    let cold_env = create_env();
    for env in [&warm_env, &cold_env] {
        env.write_settings(json!({ "api": "openai-responses" }), json!({}));
        env.model.set_default_reply(|_| build_hello_reply());
    }
    let config = format!(
        "model = 'm'\nmodel_provider = 'mock'\ncheck_for_update_on_startup = false\n[analytics]\nenabled = false\n\
         [features]\nplugins = false\n[model_providers.mock]\nname = 'mock'\nbase_url = '{}'\nwire_api = 'responses'\n",
        warm_env.model.url
    );
    warm_env.write_file("../user/.codex/config.toml", config);
    let codex = find_peer("codex");
    let mut time_codex = || {
        Some(time_command(warm_env.build_program_command(codex.as_ref()?).args([
            "exec",
            "--skip-git-repo-check",
            "hi",
        ])))
    };
    let mut time_warm_start = || Some(time_command(&mut warm_env.build_command(&["-p", "hi"])));
    let mut time_cold_start = || {
        cold_env.run_ok(&["shutdown"]);
        Some(time_command(&mut cold_env.build_command(&["-p", "hi"])))
    };
    let times =
        measure_medians(30, &mut [&mut time_warm_start, &mut time_cold_start, &mut time_codex, &mut time_zeroclaw]);
    print_row("`agent -p hi`, daemon running", "ms", times[0], "`zeroclaw agent -m hi`", times[3]);
    print_row("The same", "ms", times[0], "`codex exec`", times[2]);
    print_row("`agent -p hi`, starting the daemon", "ms", times[1], "`codex exec`", times[2]);
    let sizes: Vec<_> = warm_env.model.requests().iter().map(|request| request.body.len() as f64 / 1e3).collect();
    print_row("First request, default tools", "KB", Some(sizes[0]), "Codex", codex.map(|_| sizes[1]));
}

pub fn bench_steps() {
    for (history_length, round_count) in [(0, 7), (HISTORY_MESSAGE_COUNT, 3)] {
        let env = create_env();
        let pi = find_peer("pi");
        let mut time_agentd = || {
            Some(time_step(
                &env,
                build_agent_command(&env, history_length),
                history_length,
                &build_bash_call("echo hi"),
            ))
        };
        let mut time_pi = || {
            Some(time_step(
                &env,
                build_pi_print_command(&env, pi.clone()?, history_length),
                history_length,
                &build_bash_call("echo hi"),
            ))
        };
        let times = measure_medians(round_count, &mut [&mut time_agentd, &mut time_pi]);
        print_row(
            &format!("A step of a {CALL_COUNT}-call `bash` loop, after {history_length} messages"),
            "ms",
            times[0],
            "Pi",
            times[1],
        );
    }
    let env = create_env();
    let shell = find_peer("bash");
    let mut time_shell = || Some(time_command(env.build_program_command(shell.as_ref()?).args(["-c", "echo hi"])));
    print_row(
        "Of each step, `bash -c 'echo hi'` itself",
        "ms",
        measure_medians(200, &mut [&mut time_shell])[0],
        "",
        None,
    );
}

pub fn bench_guardrails() {
    let guarded_env = create_env();
    let unguarded_env = create_env();
    unguarded_env.write_settings(json!({ "contextWindow": CONTEXT_WINDOW }), json!({ "permissions": "full" }));
    unguarded_env.write_file(
        "../home/harness.json",
        r#"{"disabled": ["interactive-package-login", "one-time-password-relay"]}"#,
    );
    let build_policy = |number: usize| {
        let patterns = [
            format!(r"\bforbidden_{number}\("),
            format!(r"git\s+push\s+(?!--dry-run).*branch{number}"),
            format!(r"(?<![\w-])[a-z]+{number}\s*[:=]\s*\d{{3,}}px"),
            format!(r"(curl|wget)\b[^|]*\|\s*sh{number}"),
        ];
        json!({ "name": format!("p{number}"), "pattern": patterns[number % 4], "reason": "No." })
    };
    guarded_env.write_file(
        ".agent/harness.json",
        json!({ "policies": Vec::from_iter((0..200).map(build_policy)) }).to_string(),
    );
    let command = format!("echo hi # {}", "git status, width: 10px, then curl the page; ".repeat(90));
    let measure_step =
        |env: &TestEnvironment| Some(time_step(env, build_agent_command(env, 0), 0, &build_bash_call(&command)));
    let times = measure_medians(15, &mut [&mut || measure_step(&guarded_env), &mut || measure_step(&unguarded_env)]);
    print_row(
        "A step with a 4 KB `bash` call, 200 policies and confinement",
        "ms",
        times[0],
        "agentd with neither",
        times[1],
    );
}

pub fn bench_learning() {
    let [small_env, large_env] = [10, 10_000].map(|count| {
        let env = create_env();
        env.model.set_default_reply(|_| Reply::text("Hello."));
        homes::add_memories(&env, count);
        env
    });
    let prompt = homes::generate_sentence(0);
    for (label, arguments) in
        [("Starting a conversation (`agent -p`)", &["-p"][..]), ("`agent memory search`", &["memory", "search"])]
    {
        let time_query = |env: &TestEnvironment| Some(time_command(env.build_command(arguments).arg(&prompt)));
        let times = measure_medians(40, &mut [&mut || time_query(&large_env), &mut || time_query(&small_env)]);
        print_row(&format!("{label}, 10,000 memories"), "ms", times[0], "agentd with ten", times[1]);
    }
    let time_cold_start = |env: &TestEnvironment| {
        env.run_ok(&["shutdown"]);
        Some(time_command(&mut env.build_command(&["-p", &prompt])))
    };
    let times = measure_medians(5, &mut [&mut || time_cold_start(&large_env), &mut || time_cold_start(&small_env)]);
    print_row("The first conversation of a new daemon, 10,000 memories", "ms", times[0], "agentd with ten", times[1]);
}

pub fn bench_extensions() {
    let env = create_env();
    let pi = find_peer("pi");
    let tool = r#"{ name: "hi", description: "", parameters: { type: "object" }, execute: async () => ({ content: [{ type: "text", text: "hi" }] }) }"#;
    for directory in ["../home", "../user/.pi/agent"] {
        env.write_file(
            format!("{directory}/extensions/hi.js"),
            format!("export default (pi) => pi.registerTool({tool});"),
        );
    }
    let python_call = ("python", json!({ "code": "print('hi')" }));
    let extension_call = ("hi", json!({}));
    let bash_call = build_bash_call("echo hi");
    let time_agentd = |call| Some(time_step(&env, build_agent_command(&env, 0), 0, call));
    let time_pi = |call| Some(time_step(&env, build_pi_print_command(&env, pi.clone()?, 0), 0, call));
    let times = measure_medians(
        5,
        &mut [
            &mut || time_agentd(&python_call),
            &mut || time_pi(&bash_call),
            &mut || time_agentd(&extension_call),
            &mut || time_pi(&extension_call),
        ],
    );
    print_row("A step with a trivial `python` call", "ms", times[0], "Pi, `bash`", times[1]);
    print_row("A step with a call of a JavaScript extension's tool", "ms", times[2], "Pi, `bash`", times[1]);
    print_row("The same", "ms", times[2], "Pi, that tool", times[3]);
}

fn build_bash_call(command: &str) -> (&'static str, Value) {
    ("bash", json!({ "command": command }))
}

/// Returns the median interval between consecutive model requests, in milliseconds.
fn time_step(
    env: &TestEnvironment,
    mut command: Command,
    history_length: usize,
    (tool, arguments): &(&str, Value),
) -> f64 {
    env.model.enqueue_replies((0..CALL_COUNT).map(|_| Reply::tool_call(tool, arguments.clone())));
    env.model.enqueue_replies([Reply::text("Done.")]);
    time_command(&mut command);
    let requests = env.model.take_requests();
    assert_eq!(requests[CALL_COUNT].messages().len(), history_length + 1 + 2 * CALL_COUNT);
    assert_eq!(requests[CALL_COUNT].last_message().trim(), "tool: hi");
    let compute_interval_ms =
        |pair: &[ReceivedRequest]| pair[1].received_at.duration_since(pair[0].received_at).unwrap().as_secs_f64() * 1e3;
    compute_quantile(requests.windows(2).map(compute_interval_ms).collect(), 0.5).unwrap()
}

fn generate_message(index: usize) -> String {
    format!("Message {index}. {}", "Some ordinary words about the work at hand. ".repeat(5))
}

pub fn append_lines(path: PathBuf, lines: impl Iterator<Item = Value>) {
    // The file may not exist yet.
    let existing_content = std::fs::read_to_string(&path).unwrap_or_default();
    std::fs::write(path, existing_content + &lines.map(|line| format!("{line}\n")).collect::<String>()).unwrap();
}

fn build_agent_command(env: &TestEnvironment, message_count: usize) -> Command {
    env.build_command(&["send", &create_session_with_history(env, message_count), "go", "--wait"])
}

/// Creates a stopped session with `message_count` messages, and returns its name.
pub fn create_session_with_history(env: &TestEnvironment, message_count: usize) -> String {
    let name = env.run_ok(&["new"]).trim().to_owned();
    env.run_ok(&["stop", &name]);
    let build_entry = |line: usize| {
        let mut entry = json!({ "seq": line + 2, "time": "2027-01-01T00:00:00.000Z" });
        let index = line / 3 * 2 + line % 3;
        let body = match line % 3 {
            0 => json!({ "type": "user", "text": generate_message(index), "origin": { "kind": "person" } }),
            1 => json!({ "type": "assistant", "content": [{ "type": "text", "text": generate_message(index) }] }),
            _ => json!({ "type": "turnEnd", "prompts": [line], "outcome": "completed", "usage": {} }),
        };
        entry.as_object_mut().unwrap().extend(body.as_object().unwrap().clone());
        entry
    };
    append_lines(env.get_transcript_path(&name), (0..message_count / 2 * 3).map(build_entry));
    name
}

fn build_pi_print_command(env: &TestEnvironment, pi: PathBuf, message_count: usize) -> Command {
    let mut command = build_interactive_pi_command(env, pi, message_count);
    command.args(["-p", "go"]);
    command
}

pub fn build_interactive_pi_command(env: &TestEnvironment, pi: PathBuf, message_count: usize) -> Command {
    let models = json!([{ "id": "m", "contextWindow": CONTEXT_WINDOW, "input": ["text", "image"] }]);
    let provider = json!({ "baseUrl": env.model.url, "api": "openai-completions", "apiKey": "none", "models": models });
    env.write_file("../user/.pi/agent/models.json", json!({ "providers": { "mock": provider } }).to_string());
    let file = env.project.join(format!("{}.jsonl", fastrand::u64(..)));
    let timestamp = "2027-01-01T00:00:00.000Z";
    let header = json!({ "type": "session", "version": 3, "id": "bench", "timestamp": timestamp, "cwd": env.project });
    let build_entry = |index: usize| {
        let role = ["user", "assistant"][index % 2];
        let format_id = |index: usize| format!("{index:08x}");
        let usage = json!({ "input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0, "totalTokens": 0, "cost": { "total": 0 } });
        let message = json!({
            "role": role, "content": [{ "type": "text", "text": generate_message(index) }], "timestamp": 0,
            "api": "openai-completions", "provider": "mock", "model": "m", "stopReason": "stop", "usage": usage,
        });
        json!({ "type": "message", "id": format_id(index), "parentId": index.checked_sub(1).map(format_id), "timestamp": timestamp, "message": message })
    };
    append_lines(file.clone(), [header].into_iter().chain((0..message_count).map(build_entry)));
    let mut command = env.build_program_command(pi);
    command.env("PI_TELEMETRY", "0").args(["--offline", "--model", "mock/m", "--session"]).arg(file);
    command
}
