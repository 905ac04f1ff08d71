//! SIGKILL at random times under mixed load. For a long run: `KILLS=500 SEED=2 cargo test crashes -- --nocapture`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use agentd_testkit::{ReceivedRequest, Reply, TestEnvironment, wait_until};
use serde_json::{Value, json};

use crate::policies::{build_policy, write_policies};
use crate::refine::{build_plan_reply, get_string_field, list_entry_contents};
use crate::{AGENT, get_entry_text};

const SESSION_NAMES: [&str; 4] = ["s0", "s1", "s2", "s3"];

/// The operations whose command exited with 0, each as its kind and its identifying text.
type AcknowledgedOperations = Vec<(&'static str, String)>;

#[test]
fn no_acknowledged_operation_is_lost_no_run_is_duplicated_and_no_process_leaks() {
    let kill_count = read_integer_variable("KILLS", 20);
    let seed = read_integer_variable("SEED", 1);
    let env = TestEnvironment::new(AGENT);
    env.write_settings(json!({ "contextWindow": 100_000_000 }), json!({ "budget": { "dailyTokens": 1_u64 << 40 } }));
    write_policies(&env, ".agent/harness.json", &[build_policy("ask", "risky", "confirm")]);
    env.model.set_default_reply(build_reply);
    for name in SESSION_NAMES {
        env.run_ok(&["new", "--name", name]);
    }
    let recurring_job = env.create_job(&["--every", "1s", "--to", "s0", "tick"]);

    let should_stop = AtomicBool::new(false);
    let mut random = fastrand::Rng::with_seed(seed);
    let mut child_pids = BTreeSet::new();
    let acknowledged = std::thread::scope(|scope| {
        let env = &env;
        let should_stop = &should_stop;
        let workers =
            [0, 1].map(|worker| scope.spawn(move || run_random_operations(env, seed * 10 + worker, should_stop)));
        let _stop_guard = SetFlagOnDrop(should_stop);
        for _ in 0..kill_count {
            let pid = wait_until("a daemon", || env.read_daemon_pid());
            // A short delay makes the kill happen during the daemon's recovery.
            std::thread::sleep(Duration::from_millis(random.u64(..500)));
            child_pids.extend(list_child_pids(pid));
            env.kill_daemon();
            for request in &env.model.take_requests() {
                assert_tool_calls_paired(request);
            }
        }
        should_stop.store(true, Ordering::SeqCst);
        workers.map(|worker| worker.join().unwrap()).concat()
    });

    env.run_ok(&["schedule", "cancel", &recurring_job]);
    let read_list = |arguments: &[&str]| env.run_json(arguments).as_array().unwrap().clone();
    wait_until("everything to end", || {
        approve_pending_requests(&env);
        let is_idle = read_list(&["list"]).iter().all(|session| session["status"] == "idle");
        let have_jobs_finished = read_list(&["schedule", "list"]).is_empty();
        (have_jobs_finished
            && is_idle
            && read_list(&["schedule", "runs"]).iter().all(|run| run["finishedAt"].is_string()))
        .then_some(())
    });
    for name in SESSION_NAMES {
        assert_eq!(env.send_and_wait(name, "last").trim(), "ok");
    }
    for request in &env.model.take_requests() {
        assert_tool_calls_paired(request);
    }

    let collect_entries = |kind| SESSION_NAMES.map(|name| env.read_entries(name, kind)).concat();
    let prompts = collect_entries("user");
    let answers = collect_entries("answer");
    let executed_commands = fs::read_to_string(env.project.join("ran")).unwrap_or_default();
    let memories = list_entry_contents(&env, "memory");
    let runs = read_list(&["schedule", "runs"]);
    let started_prompts =
        assert_distinct("prompt", prompts.iter().map(get_entry_text).filter(|text| !["tick", "last"].contains(text)));
    assert_distinct("run", prompts.iter().filter_map(|prompt| prompt["origin"]["run"].as_str()));
    assert_distinct(
        "due time",
        runs.iter().map(|run| (get_string_field(run, "job"), get_string_field(run, "scheduledAt"))),
    );
    assert_distinct("command", executed_commands.lines());
    let answered_ids = assert_distinct("answer", answers.iter().map(|entry| get_string_field(entry, "id")));
    let memories = assert_distinct("memory", memories.iter().map(String::as_str));
    assert!(executed_commands.matches("risky").count() <= answered_ids.len());
    let mut counts = BTreeMap::<_, usize>::new();
    for (kind, identifier) in &acknowledged {
        let persisted = match *kind {
            "approval" => &answered_ids,
            "memory" | "refinement" => &memories,
            _ => &started_prompts,
        };
        assert!(persisted.contains(identifier.as_str()), "the {kind} `{identifier}` was lost");
        *counts.entry(kind).or_default() += 1;
    }
    assert!(counts.len() >= 4, "expected at least 4 kinds of operation, got: {counts:?}");

    child_pids.extend(list_child_pids(env.read_daemon_pid().unwrap()));
    env.kill_daemon();
    let is_running = |pid: &String| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
    let is_in_project =
        |process: fs::DirEntry| process.path().join("cwd").read_link().is_ok_and(|directory| directory == env.project);
    wait_until("every process to end", || {
        (!child_pids.iter().any(is_running) && !fs::read_dir("/proc").unwrap().flatten().any(is_in_project))
            .then_some(())
    });
    println!(
        "{kill_count} kills, {} runs, {} commands; acknowledged and kept: {counts:?}",
        runs.len(),
        executed_commands.lines().count()
    );
}

#[test]
fn kills_during_pruning_lose_no_prompt_and_duplicate_no_run() {
    let kill_count = read_integer_variable("KILLS", 10);
    let env = TestEnvironment::new(AGENT);
    let settings = json!({ "budget": { "dailyTokens": 1_u64 << 40 }, "unattendedHistoryBytes": 2000 });
    env.write_settings(json!({}), settings);
    env.model.set_default_reply(|_| Reply::text("ok"));
    env.run_ok(&["new", "--name", "s"]);
    let should_stop = AtomicBool::new(false);
    let mut random = fastrand::Rng::with_seed(read_integer_variable("SEED", 1));
    let send_prompts = || {
        let mut acknowledged_prompts = Vec::new();
        for index in (0..).take_while(|_| !should_stop.load(Ordering::SeqCst)) {
            let user_prompt = format!("mine-{index}");
            let command = format!("!echo {index} >> ran");
            let step = index % 12;
            if step == 0 {
                if env.run_command(&["send", "s", &user_prompt, "--wait"]).code == 0 {
                    acknowledged_prompts.push(user_prompt);
                }
            } else {
                // `/new` empties the context, so that even a few turns are enough to trigger pruning.
                let job_prompt = if step == 9 { "/new" } else { &command };
                env.run_command(&["schedule", "--at", "+1ms", "--to", "s", job_prompt]);
            }
        }
        acknowledged_prompts
    };
    let acknowledged_prompts = std::thread::scope(|scope| {
        let worker = scope.spawn(send_prompts);
        let stop_guard = SetFlagOnDrop(&should_stop);
        for _ in 0..kill_count {
            wait_until("a daemon", || env.read_daemon_pid());
            std::thread::sleep(Duration::from_millis(random.u64(..500)));
            env.kill_daemon();
        }
        drop(stop_guard);
        worker.join().unwrap()
    });
    let job = env.create_job(&["--every", "24h", "--to", "s", "/new"]);
    wait_until("a pruning", || env.run_job(&job).as_object().and(env.read_entries("s", "pruned").pop()));
    assert_eq!(env.send_and_wait("s", "last").trim(), "ok");
    let prompts = env.read_entries("s", "user");
    let executed_commands = env.read_file("ran");
    let persisted = assert_distinct("prompt", prompts.iter().map(get_entry_text));
    let commands = assert_distinct("command", executed_commands.lines());
    assert!(acknowledged_prompts.iter().all(|prompt| persisted.contains(prompt.as_str())));
    let pruned_range_count = env.read_entries("s", "pruned").len();
    println!(
        "{kill_count} kills, {} commands, {pruned_range_count} pruned ranges; acknowledged and kept: {} prompts",
        commands.len(),
        acknowledged_prompts.len()
    );
}

fn read_integer_variable(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().unwrap())
}

/// Sets the flag when dropped, so that the workers also stop if the test panics.
struct SetFlagOnDrop<'a>(&'a AtomicBool);

impl Drop for SetFlagOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

fn run_random_operations(env: &TestEnvironment, seed: u64, should_stop: &AtomicBool) -> AcknowledgedOperations {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut acknowledged = Vec::new();
    for index in (0..).take_while(|_| !should_stop.load(Ordering::SeqCst)) {
        let session = SESSION_NAMES[random.usize(..SESSION_NAMES.len())];
        let kind =
            ["prompt", "tool", "risky", "job", "memory", "refinement", "approval", "approval"][random.usize(..8)];
        let text = format!("{kind}-{seed}-{index}");
        let due_time = format!("+{}ms", random.u8(..));
        let arguments = match kind {
            "approval" => {
                acknowledged.extend(approve_pending_requests(env).into_iter().map(|id| (kind, id)));
                continue;
            }
            "job" => vec!["schedule", "--at", &due_time, "--to", session, &text],
            "memory" => vec!["memory", "add", &text],
            "refinement" => vec!["-p", "-"],
            _ => vec!["send", session, &text, "--follow-up"],
        };
        let input = if kind == "refinement" { format!("/refine --project remember <{text}>") } else { String::new() };
        if env.run_with_stdin(&arguments, input.as_bytes()).code == 0 {
            acknowledged.push((kind, text));
        }
    }
    acknowledged
}

/// Approves every pending request, and returns the ids whose approval was acknowledged.
fn approve_pending_requests(env: &TestEnvironment) -> Vec<String> {
    // The output is not JSON if the daemon was killed during the command.
    let items: Vec<Value> = serde_json::from_str(&env.run_command(&["inbox", "--json"]).stdout).unwrap_or_default();
    let requests =
        items.iter().filter(|item| item["kind"] == "approval").map(|item| get_string_field(item, "id").to_owned());
    requests.filter(|id| env.run_command(&["approve", id]).code == 0).collect()
}

fn build_reply(request: &ReceivedRequest) -> Reply {
    let last_message = request.last_message();
    if let Some((memory_text, _)) = last_message.split_once("remember <").and_then(|(_, rest)| rest.split_once('>')) {
        return build_plan_reply(
            json!({ "edits": [{ "op": "add", "kind": "memory", "content": memory_text, "evidence": ["instruction"] }] }),
        );
    }
    match last_message.strip_prefix("user: ").filter(|text| text.starts_with("tool") || text.starts_with("risky")) {
        Some(text) => Reply::tool_call("bash", json!({ "command": format!("echo {text} >> ran; setsid sleep 600 &") })),
        None => Reply::text("ok"),
    }
}

/// Asserts that each tool call in `request` is followed by its result, and that each result has a call.
fn assert_tool_calls_paired(request: &ReceivedRequest) {
    let mut pending_call_ids = Vec::new();
    for message in request.to_json()["messages"].as_array().unwrap() {
        if message["role"] == "tool" {
            assert_eq!(pending_call_ids.pop().as_ref(), Some(&message["tool_call_id"]), "{}", request.as_text());
        } else {
            assert!(pending_call_ids.is_empty(), "{}", request.as_text());
        }
        pending_call_ids.extend(message["tool_calls"].as_array().into_iter().flatten().map(|call| call["id"].clone()));
    }
    assert!(pending_call_ids.is_empty(), "{}", request.as_text());
}

fn assert_distinct<T: Ord + Copy + std::fmt::Debug>(description: &str, items: impl Iterator<Item = T>) -> BTreeSet<T> {
    let mut seen = BTreeSet::new();
    for item in items {
        assert!(seen.insert(item), "the {description} {item:?} is duplicated");
    }
    seen
}

fn list_child_pids(pid: i32) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists.flat_map(|list| Vec::from_iter(list.split_whitespace().map(String::from))).collect()
}
