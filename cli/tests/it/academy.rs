//! The tutor: card selection, attempt recording and self-graded practice.

use std::fs::{self, File};

use agentd_testkit::{Reply, TestEnvironment, wait_until};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::AGENT;
use crate::grading::build_grade_reply;

const PRACTICE_TOOLS: [&str; 2] = ["read", "record_attempt"];
pub const PAST: &str = "2020-01-02T09:00:00.000Z";
pub const FUTURE: &str = "2999-01-02T09:00:00.000Z";

#[test]
fn due_reviews_come_first_then_unseen_cards_each_in_deck_order() {
    let history = [("e", "2019-01-01T00:00:00Z"), ("b", FUTURE), ("c", PAST), ("b", PAST), ("c", FUTURE), ("x", PAST)];
    let env = create_deck_session(TestEnvironment::new(AGENT), &["a", "b", "c", "d", "e"], &history);
    env.send_and_wait("s", "/academy");
    assert_eq!(read_queue(&env), ["b", "e", "a", "d"]);
}

#[test]
fn a_review_session_is_limited_to_twenty_cards_or_the_configured_count() {
    let ids: Vec<_> = (0..25).map(|index| index.to_string()).collect();
    let env =
        create_deck_session(TestEnvironment::with_model(AGENT), &Vec::from_iter(ids.iter().map(String::as_str)), &[]);
    env.send_and_wait("s", "/academy --self");
    assert_eq!(read_queue(&env), ids[..20]);

    env.write_settings(json!({}), json!({ "academy": { "cardsPerSitting": 2 } }));
    env.send_and_wait("s", "/academy --self");
    assert_eq!(read_queue(&env), ids[..2]);
}

#[test]
fn without_eligible_cards_the_next_review_time_is_shown_and_no_model_is_called() {
    let mut env = TestEnvironment::with_model(AGENT);
    env.variables.insert("TZ".into(), "JST-9".into());
    let env = create_deck_session(env, &["a", "b"], &[("a", "3000-01-01T00:00:00Z"), ("b", FUTURE)]);
    assert_contains(&env.send_and_wait("s", "/academy"), "2999-01-02 18:00 JST");
    assert!(env.model.requests().is_empty());
}

#[test]
fn an_unknown_argument_is_an_error_and_does_not_change_the_queue() {
    let env = start_review(&["a", "b"]);
    assert_contains(&send_expecting_failure(&env, "/academy sotp"), "usage: /academy");
    assert_eq!(read_queue(&env), ["a", "b"]);
}

#[test]
fn skip_and_stop_report_that_no_review_session_is_active() {
    let env = create_deck_session(TestEnvironment::new(AGENT), &["a"], &[]);
    assert_contains(&send_expecting_failure(&env, "/academy skip"), "no card to skip");
    assert_contains(&env.send_and_wait("s", "/academy stop"), "No sitting");
}

#[test]
fn the_built_in_deck_is_the_default_and_stores_its_history_in_the_state_directory() {
    let env = TestEnvironment::new(AGENT);
    env.run_ok(&["new", "--name", "s"]);
    assert_contains(&env.send_and_wait("s", "/academy"), "Action, Brain and Context");
    assert_eq!(read_queue(&env).len(), 8);
    send_messages(&env, &["tools, model, input", "c"]);
    assert_contains(&fs::read_to_string(env.home.join("academy/attempts.jsonl")).unwrap(), "action-brain-context");
    assert!(!env.project.join("attempts.jsonl").exists());
}

#[test]
fn agent_academy_creates_a_session_once_and_then_reuses_it() {
    let env = TestEnvironment::new(AGENT);
    env.write_file("cards.json", format_deck(&["a"]));
    for _ in 0..2 {
        let mut terminal = env.spawn_terminal(&["academy"]);
        terminal.wait_for_text("What is a?");
        terminal.send_keys("\x04");
        assert_eq!(terminal.wait_for_exit_code(), 0);
    }
    assert_eq!(env.run_json(&["list"]).as_array().unwrap().len(), 1);
}

#[test]
fn an_invalid_file_is_reported_with_its_line_and_causes_no_request_or_write() {
    let env = start_review(&["a", "b"]);
    for (file, content, expected) in [
        (
            "attempts.jsonl",
            format!("\n{}", format_attempt_line("a", "2027-02-30T09:00:00Z")),
            "attempts.jsonl:2: invalid date",
        ),
        ("attempts.jsonl", format!("{}\n{{\"con", format_attempt_line("a", PAST)), "attempts.jsonl:2: invalid JSON"),
        ("attempts.jsonl", r#"{"concept": "a"}"#.into(), "attempts.jsonl:1: missing field"),
        ("cards.json", format_deck(&["a", "b", "a"]), "cards.json:4: duplicate card id `a`"),
        ("cards.json", format_deck(&["a"]).replace("answer", "reply"), "cards.json:2: missing field `answer`"),
    ] {
        env.write_file(file, &content);
        assert_contains(&send_expecting_failure(&env, "/academy"), expected);
        assert_eq!(env.read_file(file), content);
    }
    assert_eq!(env.read_entries("s", "state").len(), 1);
    assert_eq!(env.read_entries("s", "standing").len(), 1);
    assert!(env.model.requests().is_empty());
}

#[test]
fn a_history_with_a_bom_crlf_blank_lines_and_no_final_newline_is_only_appended_to() {
    let env = create_deck_session(TestEnvironment::new(AGENT), &["a", "b"], &[]);
    let before = format!("\u{feff}{}\r\n\r\n{}", format_attempt_line("a", FUTURE), format_attempt_line("b", PAST));
    env.write_file("attempts.jsonl", &before);
    send_messages(&env, &["/academy", "an answer", "c"]);
    let added = env.read_file("attempts.jsonl").strip_prefix(&format!("{before}\n")).unwrap().to_owned();
    assert_eq!(serde_json::from_str::<Value>(&added).unwrap()["concept"], "b");
}

#[test]
fn a_scheduled_review_is_posted_without_its_answer_and_costs_no_tokens() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a"], &[("a", PAST)]);
    send_from_job(&env, "/academy");
    let posted = env.read_entries("s", "assistant")[0].to_string();
    assert_contains(&posted, "What is a?");
    assert!(!posted.contains("Reference"), "{posted}");
    assert!(env.model.requests().is_empty());
}

#[test]
fn an_unassisted_correct_review_is_due_in_three_days_and_any_other_in_one() {
    let env = start_review(&["a", "b", "c", "d"]);
    for (id, correctness, assisted) in
        [("a", "correct", false), ("b", "correct", true), ("c", "partial", false), ("d", "incorrect", false)]
    {
        let arguments = json!({ "concept": id, "correctness": correctness, "assisted": assisted, "evidence": "e" });
        send_with_attempt_calls(&env, "an answer", &[arguments]);
    }
    assert_eq!(Vec::from_iter(read_recorded_attempts(&env).iter().map(get_hours_until_due)), [72.0, 24.0, 24.0, 24.0]);
}

#[test]
fn a_record_returns_the_saved_line_and_the_remaining_ids_in_order() {
    let env = start_review(&["a", "b", "c"]);
    let result: Value =
        serde_json::from_str(&send_with_attempt_calls(&env, "an answer", &[build_attempt("a")])[0]).unwrap();
    let saved = &read_recorded_attempts(&env)[0];
    assert_eq!(result, json!({ "saved": saved, "remaining": ["b", "c"] }));
    let keys = Vec::from_iter(saved.as_object().unwrap().keys());
    assert_eq!(keys, ["concept", "correctness", "assisted", "evidence", "reviewedAt", "dueAt"]);
    let mask_digits = |key: &str| saved[key].as_str().unwrap().replace(|c: char| c.is_ascii_digit(), "0");
    assert_eq!(["reviewedAt", "dueAt"].map(mask_digits), ["0000-00-00T00:00:00.000Z"; 2]);
}

#[test]
fn an_unseen_card_is_taught_and_recorded_as_assisted_regardless_of_the_arguments() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a", "later"], &[("later", FUTURE)]);
    env.model.enqueue_replies([Reply::text("Here is the idea. What is a?")]);
    send_from_job(&env, "/academy");
    let request = env.model.wait_for_request(0);
    assert_eq!(request.tool_names(), PRACTICE_TOOLS);
    assert_contains(request.as_text(), "Reference for a.");
    assert!(!request.as_text().contains("Reference for later."));
    send_with_attempt_calls(&env, "an answer", &[build_attempt("a")]);
    let saved = &read_recorded_attempts(&env)[0];
    assert_eq!(saved["assisted"], true);
    assert_eq!(get_hours_until_due(saved), 24.0);
}

#[test]
fn an_attempt_with_invalid_fields_or_an_unqueued_concept_is_rejected() {
    let env = start_review(&["a", "b"]);
    let changes =
        [("dueAt", FUTURE), ("correctness", "great"), ("assisted", "no"), ("evidence", ""), ("evidence", " \n")];
    let mut invalid_attempts = vec![build_attempt("a"); changes.len()];
    for (arguments, (key, value)) in invalid_attempts.iter_mut().zip(changes) {
        arguments[key] = value.into();
    }
    send_with_attempt_calls(
        &env,
        "an answer",
        &[&invalid_attempts[..], &[json!({ "concept": "a" }), build_attempt("x")]].concat(),
    );
    assert!(read_recorded_attempts(&env).is_empty());
}

#[test]
fn a_second_attempt_at_the_same_card_is_rejected() {
    let env = start_review(&["a", "b"]);
    send_with_attempt_calls(&env, "an answer", &[build_attempt("a")]);
    assert_contains(&send_with_attempt_calls(&env, "again", &[build_attempt("a")])[0], "not in the queue");
    assert_eq!(read_recorded_attempts(&env).len(), 1);
}

#[test]
fn each_attempt_requires_a_new_user_message_in_the_review_session() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a", "b"], &[]);
    assert_contains(&send_with_attempt_calls(&env, "hello", &[build_attempt("a")])[0], "No tool named");
    assert_contains(&send_with_attempt_calls(&env, "/academy", &[build_attempt("a")])[0], "has not answered");
    assert_contains(
        &send_with_attempt_calls(&env, "an answer", &[build_attempt("a"), build_attempt("b")])[1],
        "has not answered",
    );
    assert_eq!(read_recorded_attempts(&env).len(), 1);
}

#[test]
fn an_unrelated_job_turn_has_the_default_tools_and_does_not_count_as_an_answer() {
    let env = start_review(&["a"]);
    env.model.enqueue_replies([Reply::tool_call("record_attempt", build_attempt("a")), Reply::text("Done.")]);
    send_from_job(&env, "The answer is a.");
    assert_ne!(env.model.wait_for_request(0).tool_names(), PRACTICE_TOOLS);
    assert!(read_recorded_attempts(&env).is_empty());
    assert_eq!(read_queue(&env), ["a"]);
}

#[test]
fn the_default_tools_are_restored_when_the_queue_is_empty_or_on_stop() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a"], &[("a", PAST)]);
    let build_reply = || Reply::text("Go on.");
    env.model.enqueue_replies([build_reply(), build_reply(), build_grade_reply("not_an_answer"), build_reply()]);
    send_messages(&env, &["hello", "/academy", "a hint?", "/academy stop", "hello", "/academy"]);
    send_with_attempt_calls(&env, "an answer", &[build_attempt("a")]);
    let offered = Vec::from_iter(env.model.requests().iter().map(|request| request.tool_names()));
    let default_tools = offered[0].clone();
    let practice_tools = PRACTICE_TOOLS.map(String::from).to_vec();
    assert_ne!(default_tools, practice_tools);
    assert_eq!(
        offered,
        [
            default_tools.clone(),
            practice_tools.clone(),
            Vec::new(),
            default_tools.clone(),
            practice_tools,
            default_tools
        ]
    );
    assert!(env.read_entries("s", "standing").pop().unwrap()["text"].is_null());
}

#[test]
fn a_skipped_card_is_not_recorded_and_skipping_does_not_count_as_an_answer() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a", "b", "c"], &[("a", PAST), ("b", PAST)]);
    assert_contains(&send_messages(&env, &["/academy", "/academy skip"]), "What is b?");
    let results = send_with_attempt_calls(&env, " SKIP ", &[build_attempt("b"), build_attempt("c")]);
    assert_contains(&results[0], "not in the queue");
    assert_contains(&results[1], "has not answered");
    assert_contains(&env.send_and_wait("s", "skip"), "ends this sitting");
    assert!(read_recorded_attempts(&env).is_empty());
}

#[test]
fn a_review_session_persists_across_a_restart() {
    let env = start_review(&["a", "b"]);
    env.kill_daemon();
    send_with_attempt_calls(&env, "an answer", &[build_attempt("a")]);
    assert_eq!(read_recorded_attempts(&env).len(), 1);
    assert_eq!(read_queue(&env), ["b"]);
}

#[test]
fn an_interrupt_while_saving_does_not_record_the_answer_twice() {
    let env = start_review(&["a", "b"]);
    let history = File::open(env.project.join("attempts.jsonl")).unwrap();
    history.lock().unwrap();
    env.model.enqueue_replies([Reply::tool_call("record_attempt", build_attempt("a"))]);
    env.run_ok(&["send", "s", "an answer"]);
    wait_until("the save to begin", || (env.read_entries("s", "state").len() == 2).then_some(()));
    env.run_ok(&["interrupt", "s"]);
    history.unlock().unwrap();
    assert_contains(&send_with_attempt_calls(&env, "go on", &[build_attempt("a")])[0], "not in the queue");
    assert_eq!(read_recorded_attempts(&env).len(), 1);
}

#[test]
fn a_crash_just_before_or_after_the_append_records_the_answer_once() {
    for appended in [false, true] {
        let env = create_deck_session(TestEnvironment::new(AGENT), &["a", "b"], &[]);
        send_messages(&env, &["/academy", "an answer", "c"]);
        let path = env.get_transcript_path("s");
        let history = env.read_file("attempts.jsonl");
        env.kill_daemon();
        let transcript = fs::read_to_string(&path).unwrap();
        let intent_offset = transcript.find(r#""recording""#).unwrap();
        fs::write(&path, &transcript[..=intent_offset + transcript[intent_offset..].find('\n').unwrap()]).unwrap();
        env.write_file("attempts.jsonl", if appended { &history } else { "" });

        assert_contains(&env.send_and_wait("s", "c"), "What is b?");
        assert_eq!(env.read_file("attempts.jsonl"), history);
    }
}

#[test]
fn an_attempt_that_cannot_be_saved_can_be_graded_again() {
    let env = create_deck_session(TestEnvironment::new(AGENT), &["a"], &[]);
    send_messages(&env, &["/academy", "an answer"]);
    fs::create_dir(env.project.join("attempts.jsonl")).unwrap();
    assert_contains(&send_expecting_failure(&env, "c"), "not a regular file");
    fs::remove_dir(env.project.join("attempts.jsonl")).unwrap();
    env.send_and_wait("s", "p");
    assert_eq!(read_recorded_attempts(&env)[0]["correctness"], "partial");
}

#[test]
fn without_a_model_practice_is_self_graded_and_announced_as_such() {
    let env = create_deck_session(TestEnvironment::new(AGENT), &["a", "b"], &[]);
    let first_reply = env.send_and_wait("s", "/academy");
    assert_contains(&first_reply, "self-graded");
    assert_contains(&first_reply, "What is a?");
    assert!(!first_reply.contains("Reference for"), "{first_reply}");
    assert_contains(&env.send_and_wait("s", &"long ".repeat(5000)), "Reference for a.\nSources: notes.md");
    assert_contains(&env.send_and_wait("s", "I think so"), "not a grade");
    assert_contains(&env.send_and_wait("s", " Correct "), "What is b?");
    assert_contains(&send_messages(&env, &["no idea", "i"]), "ends this sitting");

    let saved = read_recorded_attempts(&env);
    assert_eq!(Vec::from_iter(saved.iter().map(get_hours_until_due)), [72.0, 24.0]);
    assert!(saved[0].to_string().len() < 2000);
    assert_eq!(saved[1]["evidence"], "self-graded; the learner answered: no idea");
    assert_contains(&send_expecting_failure(&env, "hello"), "no model is configured");
}

#[test]
fn a_job_can_neither_answer_nor_grade_nor_skip_in_self_graded_practice() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a"], &[]);
    env.model.set_default_reply(|_| Reply::text("Done."));
    env.send_and_wait("s", "/academy --self");
    send_from_job(&env, "skip");
    assert_contains(&env.send_and_wait("s", "mine"), "Reference for a.");
    send_from_job(&env, "correct");
    env.send_and_wait("s", "p");
    assert_eq!(read_recorded_attempts(&env)[0]["correctness"], "partial");
    assert_eq!(env.model.requests().len(), 2);
}

#[test]
fn an_ungraded_answer_persists_across_a_restart_and_a_repeated_academy_command() {
    let env = create_deck_session(TestEnvironment::new(AGENT), &["a"], &[]);
    send_messages(&env, &["/academy", "first try"]);
    env.kill_daemon();
    assert_contains(&env.send_and_wait("s", "/academy"), "Grade your answer");
    env.send_and_wait("s", "i");
    assert_contains(read_recorded_attempts(&env)[0]["evidence"].as_str().unwrap(), "first try");
}

#[test]
fn a_card_deleted_during_a_review_session_is_skipped() {
    let env = create_deck_session(TestEnvironment::new(AGENT), &["a", "b"], &[]);
    env.send_and_wait("s", "/academy");
    env.write_file("cards.json", format_deck(&["b"]));
    assert_contains(&env.send_and_wait("s", "an answer"), "What is b?");
    assert!(read_recorded_attempts(&env).is_empty());
}

/// Adds a deck with these ids, a history of `(concept, dueAt)`, and the session `s`.
pub fn create_deck_session(env: TestEnvironment, ids: &[&str], history: &[(&str, &str)]) -> TestEnvironment {
    env.write_file("cards.json", format_deck(ids));
    if !history.is_empty() {
        env.write_file(
            "attempts.jsonl",
            String::from_iter(history.iter().map(|(id, due)| format_attempt_line(id, due) + "\n")),
        );
    }
    env.run_ok(&["new", "--name", "s"]);
    env
}

/// Starts a model-graded review session in which every card is due and the first question is posted.
pub fn start_review(ids: &[&str]) -> TestEnvironment {
    let env =
        create_deck_session(TestEnvironment::with_model(AGENT), ids, &Vec::from_iter(ids.iter().map(|id| (*id, PAST))));
    env.send_and_wait("s", "/academy");
    env
}

/// Returns the text of a deck with one card per line, starting at line 2.
fn format_deck(ids: &[&str]) -> String {
    let format_card = |id| {
        let question = format!("What is {id}?");
        let answer = format!("Reference for {id}.");
        json!({ "id": id, "question": question, "answer": answer, "sources": ["notes.md"], "tags": [] }).to_string()
    };
    format!("[\n{}\n]\n", Vec::from_iter(ids.iter().map(format_card)).join(",\n"))
}

fn format_attempt_line(concept: &str, due: &str) -> String {
    json!({
        "concept": concept, "correctness": "correct", "assisted": false, "evidence": "earlier",
        "reviewedAt": "2019-01-01T09:00:00.000Z", "dueAt": due,
    })
    .to_string()
}

pub fn build_attempt(concept: &str) -> Value {
    json!({ "concept": concept, "correctness": "correct", "assisted": false, "evidence": "recalled it" })
}

/// Sends each of `texts` in order, and returns the last reply.
pub fn send_messages(env: &TestEnvironment, texts: &[&str]) -> String {
    Vec::from_iter(texts.iter().map(|text| env.send_and_wait("s", text))).pop().unwrap()
}

/// Sends `text`, scripts one `record_attempt` call for each of `arguments`, and returns the tool results.
pub fn send_with_attempt_calls(env: &TestEnvironment, text: &str, arguments: &[Value]) -> Vec<String> {
    let calls = arguments.iter().map(|arguments| ("record_attempt", arguments.clone()));
    env.model.enqueue_replies([Reply::tool_calls(calls), Reply::text("Noted."), build_grade_reply("not_an_answer")]);
    env.send_and_wait("s", text);
    // The grade is requested only if no call saved an attempt.
    env.model.clear_replies();
    let messages = env.model.requests().iter().rfind(|request| !request.tool_names().is_empty()).unwrap().messages();
    let mut results =
        Vec::from_iter(messages.iter().filter_map(|message| message.strip_prefix("tool: ")).map(String::from));
    results.split_off(results.len() - arguments.len())
}

/// Returns the attempts that the tutor appended to the project's history. A missing file has none.
pub fn read_recorded_attempts(env: &TestEnvironment) -> Vec<Value> {
    let text = fs::read_to_string(env.project.join("attempts.jsonl")).unwrap_or_default();
    text.lines().filter(|line| !line.contains("earlier")).map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn get_hours_until_due(attempt: &Value) -> f64 {
    let [reviewed, due] =
        ["reviewedAt", "dueAt"].map(|key| attempt[key].as_str().unwrap().parse::<Timestamp>().unwrap());
    due.duration_since(reviewed).as_secs_f64() / 3600.0
}

/// Returns the card ids in the review session's last saved state.
pub fn read_queue(env: &TestEnvironment) -> Vec<String> {
    let state = env.read_entries("s", "state").into_iter().rfind(|entry| entry["source"] == "academy");
    let cards = state.unwrap_or_default()["value"]["queue"].as_array().cloned().unwrap_or_default();
    cards.iter().map(|card| card["id"].as_str().unwrap().into()).collect()
}

/// Delivers `text` as a job's prompt, and waits for the run to complete.
fn send_from_job(env: &TestEnvironment, text: &str) {
    let job = env.run_json(&["schedule", "--at", "+1s", "--to", "s", text]);
    env.wait_for_run_status(job["id"].as_str().unwrap(), "completed");
}

#[track_caller]
fn send_expecting_failure(env: &TestEnvironment, text: &str) -> String {
    env.run_expecting_failure(&["send", "s", text, "--wait"])
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "no {expected:?} in:\n{text}");
}

#[test]
fn a_message_sent_before_the_review_session_does_not_count_as_an_answer() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a"], &[("a", PAST)]);
    let before = env.read_file("attempts.jsonl");
    for command in ["/academy", "/academy --self"] {
        let latch = agentd_testkit::Latch::default();
        let attempt = json!({ "concept": "a", "correctness": "correct", "assisted": false, "evidence": "e" });
        env.model.enqueue_replies([
            Reply::text("ok").pause_after_events(0, &latch),
            Reply::tool_call("record_attempt", attempt),
            Reply::text("ok"),
        ]);
        for text in ["busy", command, "unrelated"] {
            env.run_ok(&["send", "s", text, "--follow-up"]);
        }
        latch.open();
        env.run_ok(&["wait", "s"]);
        assert!(env.model.take_requests()[1].tool_names().contains(&"bash".into()));
        assert_eq!(env.read_file("attempts.jsonl"), before);
        env.send_and_wait("s", "/academy stop");
    }
}

#[test]
fn a_taught_card_stays_assisted_after_switching_to_self_grading() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a"], &[]);
    env.model.enqueue_replies([Reply::text("An explanation.")]);
    send_messages(&env, &["/academy", "/academy --self", "my answer", "c"]);
    assert_contains(&env.read_file("attempts.jsonl"), r#""assisted":true"#);
}

#[test]
fn an_attempt_is_not_appended_until_an_invalid_history_is_repaired() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a"], &[]);
    env.model.enqueue_replies([Reply::text("An explanation.")]);
    send_messages(&env, &["/academy", "/academy --self", "my answer"]);
    env.write_file("attempts.jsonl", "junk\n");
    assert_contains(&send_expecting_failure(&env, "c"), "attempts.jsonl:1");
    env.write_file("attempts.jsonl", "");
    env.send_and_wait("s", "c");
    assert_contains(&env.read_file("attempts.jsonl"), r#""assisted":true"#);
}
