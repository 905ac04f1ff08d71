//! `agent rewind` and `/rewind`.

use agentd_harness::model::{Api, Endpoint, HttpModel};
use agentd_harness::{Prompt, Session, SessionError, Workspace};
use agentd_testkit::{Latch, ModelServer, Reply, TestEnvironment, wait_until};
use serde_json::{Value, json};

use crate::academy::{assert_contains, create_deck_session, read_recorded_attempts, send_messages};
use crate::extensions::{PROBE_SOURCE, create_env_with_extension, evaluate_in_probe};
use crate::python::{check_python, run_cell};
use crate::refine::build_plan_reply;
use crate::retention::{create_session_with_history_limit, run_until_pruned};
use crate::{AGENT, call_tool, create_env_with_session, get_entry_text};

const ESC: &str = "\x1b";
const DOWN: &str = "\x1b[B";

/// Creates session `s`, whose model answers `ok`, and sends each of `prompts`.
fn create_conversation(prompts: &[&str]) -> TestEnvironment {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    for prompt in prompts {
        env.send_and_wait("s", prompt);
    }
    env
}

fn list_points(env: &TestEnvironment) -> Vec<Value> {
    env.run_json(&["rewind", "s"]).as_array().unwrap().clone()
}

fn list_prompts(env: &TestEnvironment) -> Vec<String> {
    list_points(env).iter().map(|point| get_entry_text(point).into()).collect()
}

/// Returns the sequence number of the latest rewind point whose text is `prompt`.
#[track_caller]
fn find_seq(env: &TestEnvironment, prompt: &str) -> String {
    list_points(env).iter().rfind(|point| point["text"] == prompt).unwrap()["seq"].to_string()
}

#[track_caller]
fn rewind_to(env: &TestEnvironment, prompt: &str, flags: &[&str]) -> Value {
    env.run_json(&[&["rewind", "s", "--to", &find_seq(env, prompt)], flags].concat())
}

/// Sends the prompt `next` to `session`, and returns the messages that precede it in the request.
fn read_context(env: &TestEnvironment, session: &str) -> Vec<String> {
    env.model.enqueue_replies([Reply::text("ok")]);
    env.send_and_wait(session, "next");
    let mut messages = env.model.requests().pop().unwrap().messages();
    assert_eq!(messages.pop().unwrap(), "user: next");
    messages
}

/// Sends `prompt`, for which the model runs `command`.
fn run_turn_with_command(env: &TestEnvironment, prompt: &str, command: &str) {
    env.model.enqueue_replies([Reply::tool_call("bash", json!({ "command": command })), Reply::text("done")]);
    env.send_and_wait("s", prompt);
}

#[test]
fn the_context_is_restored_and_the_transcript_is_only_appended_to() {
    let env = create_conversation(&["one", "two", "three"]);
    let original = std::fs::read(env.get_transcript_path("s")).unwrap();
    assert_eq!(rewind_to(&env, "two", &[])["text"], "two");
    assert_eq!(read_context(&env, "s"), ["user: one", "assistant: ok"]);
    assert!(std::fs::read(env.get_transcript_path("s")).unwrap().starts_with(&original));
    assert_eq!(env.get_session("s")["messages"], 8);
}

#[test]
fn resending_the_prompt_repeats_the_request_byte_for_byte() {
    let env = create_conversation(&["one", "two"]);
    rewind_to(&env, "two", &[]);
    env.send_and_wait("s", "two");
    let requests = env.model.requests();
    assert_eq!(requests[2].as_text(), requests[1].as_text());
}

#[test]
fn a_rewind_survives_a_crash_and_is_copied_by_a_fork() {
    let env = create_conversation(&["one", "two"]);
    let last_seq = env.read_entries("s", "turnEnd").pop().unwrap()["seq"].to_string();
    rewind_to(&env, "two", &[]);
    env.kill_daemon();
    env.run_ok(&["fork", "s", "--name", "after"]);
    env.run_ok(&["fork", "s", "--name", "before", "--at", &last_seq]);
    assert_eq!(read_context(&env, "s"), ["user: one", "assistant: ok"]);
    assert_eq!(read_context(&env, "after"), ["user: one", "assistant: ok"]);
    assert_eq!(read_context(&env, "before"), ["user: one", "assistant: ok", "user: two", "assistant: ok"]);
}

#[test]
fn a_second_rewind_follows_the_current_branch() {
    let env = create_conversation(&["one", "two", "three"]);
    let discarded_seq = find_seq(&env, "three");
    rewind_to(&env, "two", &[]);
    send_messages(&env, &["four", "five"]);
    assert_eq!(list_prompts(&env), ["one", "four", "five"]);
    assert_contains(&env.run_expecting_failure(&["rewind", "s", "--to", &discarded_seq]), "already been rewound");
    rewind_to(&env, "five", &[]);
    assert_eq!(read_context(&env, "s"), ["user: one", "assistant: ok", "user: four", "assistant: ok"]);
    rewind_to(&env, "one", &[]);
    assert_eq!(read_context(&env, "s"), [""; 0]);
}

#[test]
fn a_rewind_crosses_a_reset_and_a_compaction() {
    let env = create_conversation(&["one", "two", "/compact", "three", "/new", "four"]);
    let compacted_request = env.model.requests().into_iter().find(|request| request.last_message() == "user: three");
    let mut compacted_context = compacted_request.unwrap().messages();
    compacted_context.pop();
    assert_eq!(list_prompts(&env), ["one", "two", "/compact", "three", "/new", "four"]);
    rewind_to(&env, "three", &[]);
    assert_eq!(read_context(&env, "s"), compacted_context);
    rewind_to(&env, "/compact", &[]);
    assert_eq!(read_context(&env, "s"), ["user: one", "assistant: ok", "user: two", "assistant: ok"]);
}

#[test]
fn a_rewind_crosses_pruned_turns_and_is_not_pruned() {
    let env = create_session_with_history_limit();
    env.send_and_wait("s", "one");
    run_until_pruned(&env);
    env.send_and_wait("s", "two");
    run_until_pruned(&env);
    rewind_to(&env, "two", &[]);
    run_until_pruned(&env);
    run_until_pruned(&env);
    env.kill_daemon();
    assert_eq!(list_prompts(&env), ["one"]);
    assert_eq!(read_context(&env, "s"), ["user: one", "assistant: Hello."]);
}

#[test]
fn a_running_turn_prevents_a_rewind_and_only_prompts_that_started_a_turn_are_points() {
    let env = create_conversation(&["one", "/help", "!echo hi"]);
    let latch = Latch::default();
    env.model.enqueue_replies([Reply::text("Busy now.").pause_after_events(1, &latch)]);
    env.run_ok(&["send", "s", "two"]);
    env.model.wait_for_request(1);
    env.run_ok(&["send", "s", "steering"]);
    env.run_ok(&["send", "s", "/name"]);
    env.run_ok(&["send", "s", "follow-up", "--follow-up"]);
    assert_contains(&env.run_expecting_failure(&["rewind", "s", "--to", &find_seq(&env, "one")]), "a turn is running");
    latch.open();
    env.run_ok(&["wait", "s"]);
    assert_eq!(list_prompts(&env), ["one", "!echo hi", "two", "follow-up"]);

    let [steering_id, follow_up_id] = [0, 1].map(|index| env.read_entries("s", "queued")[index]["seq"].to_string());
    for seq in [&*steering_id, "0", "1", "9999"] {
        assert_contains(&env.run_expecting_failure(&["rewind", "s", "--to", seq]), "not a prompt that started a turn");
    }
    assert_eq!(env.run_json(&["rewind", "s", "--to", &follow_up_id])["text"], "follow-up");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_prompt_that_arrives_during_a_rewind_runs_after_it() {
    let server = ModelServer::start();
    server.set_default_reply(|_| Reply::text("ok"));
    let model = HttpModel::new(Endpoint::new(Api::OpenaiChat, &server.url, "m"));
    let session = Session::builder(model, Workspace::new("/")).start().unwrap();
    let first_prompt = session.send(Prompt::person("one")).await.unwrap();
    let seq = first_prompt.id;
    first_prompt.finished().await.unwrap();

    let rewind = session.begin_rewind(seq).await.unwrap();
    assert!(matches!(session.begin_rewind(seq).await, Err(SessionError::RewindInProgress)));
    let second_prompt = session.send(Prompt::person("two")).await.unwrap();
    assert_eq!(session.get_stats().queued_count, 1);
    rewind.restore_conversation(None).await.unwrap();
    drop(rewind);
    second_prompt.finished().await.unwrap();
    assert_eq!(server.requests()[1].messages(), ["user: two"]);
}

#[test]
fn a_stopped_session_stays_stopped_and_keeps_its_queue() {
    let env = create_conversation(&["one"]);
    env.model.enqueue_replies([Reply::hanging()]);
    env.run_ok(&["send", "s", "two"]);
    env.model.wait_for_request(1);
    env.run_ok(&["send", "s", "queued", "--follow-up"]);
    env.run_ok(&["stop", "s"]);
    rewind_to(&env, "two", &[]);
    assert_eq!(env.get_session("s")["status"], "stopped");
    assert_eq!(env.model.requests().len(), 2);
    env.run_ok(&["send", "s", "last", "--follow-up", "--wait"]);
    assert_eq!(env.model.wait_for_request(2).messages(), ["user: one", "assistant: ok", "user: queued"]);
}

#[test]
fn a_models_process_cannot_rewind() {
    let env = create_conversation(&["one"]);
    env.run_ok(&["new", "--name", "other"]);
    let rewind_command = format!("agent rewind s --to {}", find_seq(&env, "one"));
    env.model.enqueue_replies([Reply::tool_call("bash", json!({ "command": rewind_command }))]);
    env.send_and_wait("other", "go");
    assert_contains(get_entry_text(&env.read_entries("other", "toolResult")[0]), "only a person");
    assert!(env.read_entries("s", "rewind").is_empty());
}

#[test]
fn conflicting_flags_are_usage_errors() {
    let env = TestEnvironment::new(AGENT);
    for flags in [&["--files-only"][..], &["--to", "2", "--files-only", "--conversation-only"], &["--to", "x"]] {
        assert_eq!(env.run_command(&[&["rewind", "s"], flags].concat()).code, 2, "{flags:?}");
    }
}

#[test]
fn the_list_the_log_and_an_export_are_readable() {
    let env = create_conversation(&["one", "two", "three"]);
    let listing = env.run_command(&["rewind", "s", "--limit", "2"]);
    assert_eq!(listing.stdout.lines().count(), 3, "{listing:?}");
    assert_contains(&listing.stderr, "raise `--limit`");
    let target = format!("to before #{}: two", find_seq(&env, "two"));
    rewind_to(&env, "two", &[]);
    assert_contains(&env.run_ok(&["log", "s"]), &format!("rewound: {target}"));
    assert_contains(&env.run_ok(&["export", "s"]), &target);
}

#[test]
fn instructions_that_changed_after_the_prompt_still_apply() {
    let env = create_conversation(&["one", "two"]);
    env.write_file("AGENTS.md", "Use tabs.");
    env.send_and_wait("s", "/reload");
    rewind_to(&env, "two", &[]);
    assert_contains(&read_context(&env, "s").pop().unwrap(), "Use tabs.");
}

#[test]
fn a_note_that_was_delivered_in_a_rewound_turn_is_delivered_again() {
    let env = create_conversation(&["one"]);
    env.run_ok(&["note", "add", "--global", "Answer in French."]);
    env.send_and_wait("s", "two");
    rewind_to(&env, "two", &[]);
    assert_eq!(env.run_json(&["context", "s"])["delivered"], json!([]));
    assert_eq!(read_context(&env, "s").concat().matches("Answer in French.").count(), 1);
}

#[test]
fn a_planner_does_not_receive_rewound_turns() {
    let env = create_conversation(&["Always use tabs.", "/new", "Always use spaces."]);
    rewind_to(&env, "/new", &[]);
    env.model.enqueue_replies([build_plan_reply(json!({ "edits": [] }))]);
    env.send_and_wait("s", "/refine anything");
    let request = env.model.requests().pop().unwrap();
    assert_contains(request.as_text(), "Always use tabs.");
    assert!(!request.as_text().contains("Always use spaces."));
}

#[test]
fn a_goal_that_has_ended_is_not_revived() {
    let env = create_conversation(&[]);
    env.send_and_wait("s", "/goal Do it --until false");
    env.wait_for_inbox_item("given up");
    env.run_ok(&["wait", "s"]);
    let round_seq = list_points(&env).pop().unwrap()["seq"].to_string();
    env.run_ok(&["rewind", "s", "--to", &round_seq]);
    assert_contains(&env.send_and_wait("s", "/goal"), "There is no goal.");
}

#[test]
fn a_review_session_ends_and_its_attempts_are_kept() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a", "b"], &[]);
    send_messages(&env, &["/academy --self", "my answer", "correct"]);
    rewind_to(&env, "correct", &["--conversation-only"]);
    assert_eq!(read_recorded_attempts(&env).len(), 1);
    assert_contains(&env.send_and_wait("s", "/academy --self"), "What is b?");
}

#[test]
fn the_tutors_instructions_end_with_a_rewound_review_session() {
    let env = crate::academy::start_review(&["a", "b"]);
    send_messages(&env, &["skip"]);
    rewind_to(&env, "skip", &[]);
    assert_contains(&read_context(&env, "s").pop().unwrap(), "The instructions from academy no longer apply.");
}

#[test]
fn an_external_extension_restarts_with_its_earlier_state() {
    if !check_python() {
        return;
    }
    let env = create_env_with_extension("probe.py", PROBE_SOURCE);
    evaluate_in_probe(&env, "call('save', key='n', value=1)");
    evaluate_in_probe(&env, "call('save', key='n', value=2)");
    rewind_to(&env, "go", &[]);
    assert_eq!(evaluate_in_probe(&env, "state"), "{'n': 1}");
}

#[test]
fn the_python_interpreter_ends_only_if_a_rewound_turn_ran_a_cell() {
    if !check_python() {
        return;
    }
    let env = create_conversation(&[]);
    run_cell(&env, "x = 1");
    env.send_and_wait("s", "no cell");
    rewind_to(&env, "no cell", &[]);
    assert_eq!(run_cell(&env, "x += 1; x"), "2\n");
    rewind_to(&env, "go", &[]);
    assert_contains(&run_cell(&env, "x"), "NameError");
    assert_contains(env.model.requests().pop().unwrap().as_text(), "its variables are gone");
}

/// Creates a session whose turns `one` and `two` have each written their name to `a.txt`.
fn create_file_history() -> TestEnvironment {
    let env = create_conversation(&[]);
    env.write_file("a.txt", "original\n");
    run_turn_with_command(&env, "one", "echo one > a.txt");
    run_turn_with_command(&env, "two", "echo two > a.txt; echo new > b.txt");
    env
}

#[test]
fn files_and_conversation_are_restored_together_and_the_users_edits_stay() {
    let env = create_file_history();
    env.write_file("mine.txt", "mine\n");
    assert_eq!(rewind_to(&env, "one", &[])["restoredFiles"], json!(["a.txt", "b.txt"]));
    assert_eq!(env.read_file("a.txt"), "original\n");
    assert!(!env.project.join("b.txt").exists());
    assert_eq!(env.read_file("mine.txt"), "mine\n");
    assert_eq!(read_context(&env, "s"), [""; 0]);
}

#[test]
fn a_conflict_changes_nothing_unless_the_rewind_is_forced() {
    let env = create_file_history();
    env.write_file("a.txt", "mine\n");
    assert_contains(&env.run_expecting_failure(&["rewind", "s", "--to", &find_seq(&env, "two")]), "a.txt");
    assert_eq!(env.read_file("b.txt"), "new\n");
    assert!(env.read_entries("s", "rewind").is_empty());
    rewind_to(&env, "two", &["--force"]);
    assert_eq!(env.read_file("a.txt"), "one\n");
}

#[test]
fn the_model_is_told_of_kept_changes_which_can_still_be_restored() {
    let env = create_file_history();
    let seq = find_seq(&env, "two");
    rewind_to(&env, "two", &["--conversation-only"]);
    assert_eq!(env.read_file("a.txt"), "two\n");
    let note = read_context(&env, "s").pop().unwrap();
    assert_contains(&note, "kept their changes");
    assert_contains(&note, "b.txt");
    env.run_expecting_failure(&["rewind", "s", "--to", &seq]);
    assert_eq!(env.read_file("a.txt"), "two\n");
    env.run_ok(&["rewind", "s", "--to", &seq, "--files-only"]);
    assert_eq!(env.read_file("a.txt"), "one\n");
    assert_contains(&read_context(&env, "s").pop().unwrap(), "b.txt");
}

#[test]
fn the_model_is_told_of_restored_files_even_after_that_note_is_rewound() {
    let env = create_file_history();
    env.send_and_wait("s", "three");
    rewind_to(&env, "two", &["--files-only"]);
    assert_eq!(env.read_file("a.txt"), "one\n");
    let context = read_context(&env, "s");
    assert_contains(&context.concat(), "user: three");
    let note = context.last().unwrap();
    assert_contains(note, "b.txt");
    rewind_to(&env, "three", &[]);
    let note = read_context(&env, "s").pop().unwrap();
    assert_contains(&note, "The user undid changes");
    assert_contains(&note, "b.txt");
}

#[test]
fn a_read_in_a_rewound_turn_does_not_allow_a_write() {
    let env = create_conversation(&[]);
    env.write_file("a.txt", "original\n");
    call_tool(&env, "read", json!({ "path": "a.txt" }));
    rewind_to(&env, "go", &[]);
    let result = call_tool(&env, "write", json!({ "path": "a.txt", "content": "new" }));
    assert_contains(get_entry_text(&result), "you have not read it");
}

#[test]
fn a_turn_that_resumed_after_a_restart_has_its_files_restored() {
    let env = create_conversation(&[]);
    let policies = json!({ "policies": [{ "name": "ask", "pattern": "risky", "action": "confirm" }] });
    env.write_file(".agent/harness.json", policies.to_string());
    env.model.enqueue_replies([Reply::tool_call("bash", json!({ "command": "touch risky" }))]);
    env.run_ok(&["send", "s", "go"]);
    let approval = wait_until("an approval request", || env.read_entries("s", "approval").pop());
    env.kill_daemon();
    env.run_ok(&["approve", approval["id"].as_str().unwrap()]);
    env.run_ok(&["wait", "s"]);
    assert_eq!(rewind_to(&env, "go", &[])["restoredFiles"], json!(["risky"]));
}

#[test]
fn escape_twice_rewinds_and_puts_the_prompt_in_the_editor() {
    let env = create_file_history();
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("110 context");
    // The kitty encoding makes each Esc a separate key, however the bytes are batched.
    terminal.send_keys(&format!("{ESC}[27u").repeat(2));
    terminal.wait_for_screen_text("Rewind to before which prompt?");
    terminal.send_line("");
    terminal.wait_for_screen_text("Restore only the files");
    terminal.send_line("");
    terminal.wait_for_text("rewound the conversation to before #");
    terminal.wait_for_screen_text("> two\ns · ");
    assert_eq!(env.read_file("a.txt"), "one\n");
    terminal.send_line(" again");
    assert_eq!(env.model.wait_for_request(4).messages()[4..], ["user: two again"]);
}

#[test]
fn the_rewind_command_can_restore_only_the_files() {
    let env = create_file_history();
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("110 context");
    terminal.send_line("/rewind 3 --everything");
    terminal.wait_for_text("invalid arguments");
    terminal.send_line("/rewind");
    terminal.wait_for_screen_text("Rewind to before which prompt?");
    terminal.send_line(&format!("{DOWN}\r{DOWN}{DOWN}"));
    terminal.wait_for_text("Restored the files to before");
    assert_eq!(env.read_file("a.txt"), "original\n");
    assert!(env.read_entries("s", "rewind").is_empty());
}
