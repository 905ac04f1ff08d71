//! The tutor with a model that does not call `record_attempt`, and what the learner is shown.

use std::fs;

use agentd_testkit::{Latch, Reply, TestEnvironment};
use serde_json::{Value, json};

use crate::AGENT;
use crate::academy::{
    PAST, assert_contains, build_attempt, create_deck_session, read_queue, read_recorded_attempts, start_review,
};

const CARD_JSON: &str = r#"{"id":"b","kind":"review","question":"What is b?","answer":"Reference for b."}"#;

pub fn build_grade_reply(grade: &str) -> Reply {
    let kind = if grade == "not_an_answer" { "request" } else { "answer" };
    Reply::text(&json!({ "kind": kind, "grade": grade }).to_string())
}

/// Sends `message`, to which the model gives `reply` and then `grade`. Returns what the learner is shown.
fn send_graded(env: &TestEnvironment, message: &str, reply: &str, grade: &str) -> String {
    env.model.enqueue_replies([Reply::text(reply), build_grade_reply(grade)]);
    env.send_and_wait("s", message)
}

fn get_recorded_field(env: &TestEnvironment, field: &str) -> Vec<Value> {
    read_recorded_attempts(env).iter().map(|attempt| attempt[field].clone()).collect()
}

#[track_caller]
fn assert_lacks(text: &str, part: &str) {
    assert!(!text.contains(part), "unexpected {part:?} in:\n{text}");
}

#[test]
fn an_unrecorded_answer_is_graded_saved_and_followed_by_the_next_question() {
    let env = start_review(&["a", "b", "c"]);
    for (grade, expected_next) in [("correct", "What is b?"), ("partial", "What is c?"), ("incorrect", "ends this")] {
        let output = send_graded(&env, "my words", "I see.", grade);
        assert_contains(&output, &format!("Saved as {grade}."));
        assert_contains(&output, expected_next);
    }
    assert_eq!(get_recorded_field(&env, "concept"), ["a", "b", "c"]);
    assert_eq!(get_recorded_field(&env, "correctness"), ["correct", "partial", "incorrect"]);
    assert_eq!(get_recorded_field(&env, "assisted"), [false; 3]);
    assert_eq!(read_recorded_attempts(&env)[0]["evidence"], "The learner answered: my words");
}

#[test]
fn the_grading_request_contains_one_card_and_the_message() {
    let env = start_review(&["a", "b"]);
    send_graded(&env, "my words", "I see.", "correct");
    let expected = "user: Question: What is a?\nReference answer: Reference for a.\nLearner's message: \"my words\"";
    assert_eq!(env.model.wait_for_request(1).messages(), [expected]);
}

#[test]
fn a_question_that_the_reply_asked_is_not_repeated_and_its_card_is_graded_next() {
    let env = start_review(&["a", "b", "c"]);
    let output = send_graded(&env, "first", "Right. **What is c?**", "correct");
    assert_eq!(output.matches("What is").count(), 1);
    env.kill_daemon();
    assert_contains(&send_graded(&env, "second", "Right.", "correct"), "What is b?");
    assert_eq!(get_recorded_field(&env, "concept"), ["a", "c"]);
}

#[test]
fn skip_drops_the_card_that_was_asked_last() {
    let env = start_review(&["a", "b", "c"]);
    send_graded(&env, "first", "Right. What is c?", "correct");
    env.send_and_wait("s", "skip");
    assert_eq!(read_queue(&env), ["b"]);
}

#[test]
fn a_hint_request_saves_nothing_and_makes_only_that_card_assisted() {
    let env = start_review(&["a", "b"]);
    assert_contains(&send_graded(&env, "a hint?", "Think of letters.", "not_an_answer"), "No attempt was saved");
    assert!(read_recorded_attempts(&env).is_empty());
    env.kill_daemon();
    env.send_and_wait("s", "/academy");
    send_graded(&env, "first", "Right.", "correct");
    send_graded(&env, "second", "Right.", "correct");
    assert_eq!(get_recorded_field(&env, "assisted"), [true, false]);
}

#[test]
fn an_unseen_card_is_explained_after_the_receipt_and_saved_as_assisted() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a", "b"], &[("a", PAST)]);
    env.send_and_wait("s", "/academy");
    env.model.enqueue_replies([
        Reply::text("Right."),
        build_grade_reply("correct"),
        Reply::text("The idea. What is b?"),
    ]);
    let output = env.send_and_wait("s", "first");
    assert_contains(output.split_once("Saved as correct.").unwrap().1, "The idea.");
    assert_contains(&env.model.wait_for_request(2).last_message(), "Explain `b` now");
    send_graded(&env, "second", "Right.", "correct");
    assert_eq!(get_recorded_field(&env, "assisted"), [false, true]);
}

#[test]
fn a_call_to_record_attempt_gets_a_receipt_and_no_grading_request() {
    let env = start_review(&["a", "b"]);
    env.model.enqueue_replies([Reply::tool_call("record_attempt", build_attempt("a")), Reply::text("What is b?")]);
    assert_eq!(env.send_and_wait("s", "first").matches("Saved as correct.").count(), 1);
    assert_eq!(env.model.requests().len(), 2);
}

#[test]
fn a_refused_call_is_followed_by_a_grade() {
    let env = start_review(&["a"]);
    env.model.enqueue_replies([Reply::tool_call("record_attempt", build_attempt("x"))]);
    send_graded(&env, "first", "Right.", "partial");
    assert_eq!(get_recorded_field(&env, "concept"), ["a"]);
}

#[test]
fn failed_grading_is_reported_and_leaves_the_card_open() {
    let env = start_review(&["a", "b"]);
    env.model.enqueue_replies([Reply::text("Right. What is b?"), build_grade_reply("great"), Reply::text("no JSON")]);
    let output = env.send_and_wait("s", "first");
    assert_contains(output.split_once("No attempt was saved: grading failed").unwrap().1, "What is a?");
    assert!(read_recorded_attempts(&env).is_empty());
    send_graded(&env, "again", "Right.", "correct");
    assert_eq!(get_recorded_field(&env, "concept"), ["a"]);
}

#[test]
fn a_message_sent_during_grading_is_not_graded_against_the_next_card() {
    let env = start_review(&["a", "b"]);
    let gate = Latch::default();
    let grade = build_grade_reply("partial").pause_after_events(0, &gate);
    env.model.enqueue_replies([Reply::text("I see."), grade, Reply::text("Yes, that too.")]);
    env.run_ok(&["send", "s", "one half"]);
    env.model.wait_for_request(1);
    env.run_ok(&["send", "s", "and the other half"]);
    gate.open();
    env.run_ok(&["wait", "s"]);
    assert_eq!(read_queue(&env), ["b"]);
    assert_contains(&env.run_ok(&["log", "s"]), "No attempt was saved for your last message");
}

#[test]
fn a_crash_before_a_graded_attempt_is_appended_saves_it_once() {
    let env = start_review(&["a", "b"]);
    let initial_history = env.read_file("attempts.jsonl");
    send_graded(&env, "first", "Right.", "correct");
    let expected_history = env.read_file("attempts.jsonl");
    let path = env.get_transcript_path("s");
    env.kill_daemon();
    let transcript = fs::read_to_string(&path).unwrap();
    let intent_index = transcript.find(r#""recording""#).unwrap();
    fs::write(&path, &transcript[..=intent_index + transcript[intent_index..].find('\n').unwrap()]).unwrap();
    env.write_file("attempts.jsonl", initial_history);

    env.model.enqueue_replies([Reply::text("What is b?")]);
    assert_contains(&env.send_and_wait("s", "first"), "Saved as correct.");
    assert_eq!(env.read_file("attempts.jsonl"), expected_history);
}

#[test]
fn a_graded_attempt_moves_the_reminder_and_counts_for_a_note() {
    let env = start_review(&["a"]);
    env.run_ok(&["note", "add", "Show a worked case."]);
    env.send_and_wait("s", "/academy remind");
    send_graded(&env, "first", "Right.", "correct");
    let due_at = read_recorded_attempts(&env)[0]["dueAt"].as_str().unwrap()[..19].to_owned();
    assert_contains(&env.run_json(&["schedule", "list"]).to_string(), &due_at);
    assert_contains(&env.send_and_wait("s", "/academy stats"), "Show a worked case.");
}

#[test]
fn the_client_shows_no_json_from_an_echo_a_text_call_or_the_tool() {
    let env = start_review(&["a", "b"]);
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("What is a?");
    let text_call = json!({ "name": "record_attempt", "arguments": build_attempt("a") });
    env.model.enqueue_replies([
        Reply::text(&format!("Right. <tool_call>{text_call}</tool_call>")),
        Reply::tool_call("record_attempt", build_attempt("a")),
        Reply::text(&format!("Next:\n```json\n{CARD_JSON}\n```")),
    ]);
    terminal.send_line("first");
    terminal.wait_for_text("What is b?");
    for output in [terminal.read_text(), env.run_ok(&["log", "s"])] {
        assert_contains(&output, "record_attempt a");
        assert_lacks(&output, "{");
        assert_lacks(&output, "Reference for");
        assert_lacks(&output, "void");
    }
}

#[test]
fn the_deck_cannot_be_read_during_a_review_session_but_a_source_can() {
    let env = start_review(&["a"]);
    env.write_file("notes.md", "Some notes.");
    std::os::unix::fs::symlink("cards.json", env.project.join("link.json")).unwrap();
    let paths = ["./cards.json", "link.json", "attempts.jsonl", "notes.md"];
    env.model.enqueue_replies([Reply::tool_calls(paths.map(|path| ("read", json!({ "path": path }))))]);
    send_graded(&env, "a hint?", "See the notes.", "not_an_answer");
    let log = env.run_ok(&["log", "s"]);
    assert_eq!(log.matches("cannot be read during a sitting").count(), 3);
    assert_contains(&log, "Some notes.");
}

#[test]
fn reasoning_is_shown_only_outside_a_review_session() {
    let env = start_review(&["a"]);
    let build_reply = |reasoning: &str, text: &str| {
        let function = json!({ "name": "read", "arguments": r#"{"path":"notes.md"}"# });
        let call = json!({ "tool_calls": [{ "index": 0, "id": text, "type": "function", "function": function }] });
        [Reply::chat([json!({ "reasoning_content": reasoning }), call], "tool_calls"), Reply::text(text)]
    };
    let terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("What is a?");
    env.model.enqueue_replies(build_reply("Secret reasoning.", "Right"));
    env.model.enqueue_replies([build_grade_reply("correct")]);
    env.send_and_wait("s", "first");
    env.model.enqueue_replies(build_reply("Progress note.", "Finished"));
    env.send_and_wait("s", "other work");
    terminal.wait_for_text("Finished");
    assert_contains(&terminal.read_text(), "Progress note.");
    assert_lacks(&terminal.read_text(), "Secret");
}

/// Asserts that the last question in `output` is that of the card `id`.
#[track_caller]
fn assert_last_question(output: &str, id: &str) {
    assert_eq!(output.rsplit_once("What is ").map(|(_, rest)| &rest[..1]), Some(id), "{output}");
}

/// Sends "first", and returns once the model has replied with the next question and the grade is being requested.
fn start_grading(env: &TestEnvironment) {
    env.model.enqueue_replies([Reply::text("Correct! What is b?"), Reply::hanging()]);
    env.run_ok(&["send", "s", "first"]);
    env.model.wait_for_request(1);
}

/// Sends "first", and returns once the client shows an unfinished reply that asks the next question.
fn start_unfinished_reply(env: &TestEnvironment) {
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("What is a?");
    env.model.enqueue_replies([Reply::text("Correct! What is b? More").pause_after_events(4, &Latch::default())]);
    terminal.send_line("first");
    terminal.wait_for_text("What is b?");
}

fn interrupt_and_read_log(env: &TestEnvironment) -> String {
    env.run_ok(&["interrupt", "s"]);
    env.run_command(&["wait", "s"]);
    env.run_ok(&["log", "s"])
}

/// Sends `message`, and asserts that the kept message "first" is saved instead, as an unassisted attempt at `a`.
#[track_caller]
fn assert_kept_message_is_graded(env: &TestEnvironment, message: &str) {
    env.model.enqueue_replies([build_grade_reply("correct")]);
    assert_last_question(&env.send_and_wait("s", message), "b");
    assert_eq!(get_recorded_field(env, "concept"), ["a"]);
    assert_eq!(get_recorded_field(env, "evidence"), ["The learner answered: first"]);
    assert_eq!(get_recorded_field(env, "assisted"), [false]);
}

#[test]
fn an_interrupt_during_grading_is_reported_and_keeps_the_answer() {
    let env = start_review(&["a", "b"]);
    start_grading(&env);
    let log = interrupt_and_read_log(&env);
    assert_contains(&log, "No attempt was saved");
    assert_last_question(&log, "a");
    assert_kept_message_is_graded(&env, "the answer to b");
}

#[test]
fn a_crash_during_grading_keeps_the_answer() {
    let env = start_review(&["a", "b"]);
    start_grading(&env);
    env.kill_daemon();
    assert_kept_message_is_graded(&env, "the answer to b");
}

#[test]
fn a_grader_outage_keeps_the_answer_until_it_is_graded_or_skipped() {
    for next_message in ["again", "/academy", "skip"] {
        let env = start_review(&["a", "b"]);
        env.write_settings(json!({ "maxRetries": 0 }), json!({}));
        env.model.enqueue_replies([Reply::text("Correct! What is b?")]);
        env.model.set_default_reply(|_| Reply::error(500, json!({ "message": "outage" })));
        for message in ["first", "too early"] {
            assert_contains(&env.send_and_wait("s", message), "No attempt was saved yet");
        }
        if next_message == "skip" {
            env.send_and_wait("s", "skip");
            send_graded(&env, "second", "Right.", "correct");
            assert_eq!(get_recorded_field(&env, "evidence"), ["The learner answered: second"]);
        } else {
            assert_kept_message_is_graded(&env, next_message);
        }
    }
}

#[test]
fn an_interrupted_reply_is_followed_by_the_open_question() {
    let env = start_review(&["a", "b"]);
    start_unfinished_reply(&env);
    let log = interrupt_and_read_log(&env);
    assert_contains(&log, "No attempt was saved");
    assert_last_question(&log, "a");
}

#[test]
fn the_first_message_after_a_crash_during_a_reply_is_not_graded() {
    let env = start_review(&["a", "b"]);
    start_unfinished_reply(&env);
    env.kill_daemon();
    let output = env.send_and_wait("s", "the answer to b");
    assert_contains(&output, "No attempt was saved");
    assert_last_question(&output, "a");
    send_graded(&env, "first", "Right.", "correct");
    assert_eq!(get_recorded_field(&env, "concept"), ["a"]);
}

#[test]
fn a_reply_to_a_message_that_is_not_an_answer_cannot_change_the_open_card() {
    let env = start_review(&["a", "b"]);
    for reply in ["Correct! What is b?", "What is a? Right. And how would you define b?"] {
        let output = send_graded(&env, "first", reply, "not_an_answer");
        assert_last_question(output.split_once("No attempt was saved").unwrap().1, "a");
    }
    send_graded(&env, "first", "Right.", "correct");
    assert_eq!(get_recorded_field(&env, "concept"), ["a"]);
}

#[test]
fn a_call_for_a_card_that_was_not_asked_is_refused_and_the_receipt_names_the_card() {
    let env = start_review(&["a", "b"]);
    env.model.enqueue_replies([Reply::tool_call("record_attempt", build_attempt("b"))]);
    assert_contains(&send_graded(&env, "first", "Right.", "correct"), "Saved as correct. The next review of `a`");
    assert_contains(&env.model.wait_for_request(1).last_message(), "was asked `a`, not `b`");
    assert_eq!(get_recorded_field(&env, "concept"), ["a"]);
}

#[test]
fn a_paraphrased_question_is_followed_by_the_open_question() {
    let env = start_review(&["a", "b", "c"]);
    env.model.enqueue_replies([Reply::tool_call("record_attempt", build_attempt("a")), Reply::text("Now define c.")]);
    assert_last_question(&env.send_and_wait("s", "first"), "b");
}

#[test]
fn a_follow_up_that_predates_the_next_question_is_not_recorded() {
    let env = start_review(&["a", "b"]);
    let latch = Latch::default();
    env.model.enqueue_replies([
        Reply::text("Right.").pause_after_events(0, &latch),
        build_grade_reply("correct"),
        Reply::tool_call("record_attempt", build_attempt("b")),
        Reply::text("I see."),
    ]);
    env.run_ok(&["send", "s", "first"]);
    env.run_ok(&["send", "s", "more on a", "--follow-up"]);
    latch.open();
    env.run_ok(&["wait", "s"]);
    assert_eq!(get_recorded_field(&env, "concept"), ["a"]);
    assert_contains(&env.run_ok(&["log", "s"]), "No attempt was saved for your last message");
}
