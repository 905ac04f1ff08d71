//! Academy decks: imports, multiple decks, reminders and statistics.

use agentd_testkit::{Reply, TestEnvironment};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::academy::{
    FUTURE, PAST, build_attempt, create_deck_session, read_recorded_attempts, send_messages, send_with_attempt_calls,
};
use crate::refine::{build_plan_reply, get_string_field};
use crate::{AGENT, create_env_with_session};

fn read_cards(env: &TestEnvironment, deck: &str) -> Vec<Value> {
    serde_json::from_str(&env.read_file(deck)).unwrap()
}

#[test]
fn an_imported_deck_has_its_own_history_and_a_reimport_preserves_its_cards() {
    let env = create_env_with_session();
    env.write_file("words.csv", "Front,Back\nperro,dog\ngato,cat\n");
    env.run_ok(&["academy", "import", "words.csv", "--out", "my words.json"]);
    let original_cards = read_cards(&env, "my words.json");
    let last_reply = send_messages(&env, &["/academy my words.json --self", "dog", "c", "skip"]);
    assert!(last_reply.contains("/academy remind"), "{last_reply}");
    assert!(
        env.read_file("my words.attempts.jsonl").contains(get_string_field(&original_cards[0], "id")),
        "{last_reply}"
    );

    env.write_file("words.csv", "Front,Back\npez,fish\nperro,hound\nlonely,\n");
    let report = env.run_ok(&["academy", "import", "words.csv", "--out", "my words.json"]);
    for expected in ["Added 1 card", "--update", "kept", "line 4"] {
        assert!(report.contains(expected), "{expected}: {report}");
    }
    assert_eq!(read_cards(&env, "my words.json")[..2], original_cards);
    env.run_ok(&["academy", "import", "words.csv", "--out", "my words.json", "--update"]);
    let first_card = &read_cards(&env, "my words.json")[0];
    assert_eq!(first_card["id"], original_cards[0]["id"]);
    assert_eq!(get_string_field(first_card, "answer"), "hound");
    let status = env.run_json(&["academy", "status", "--deck", "my words.json"]);
    assert_eq!([&status["cards"], &status["due"], &status["unseen"]], [3, 0, 2]);
}

#[test]
fn one_reminder_posts_the_question_without_a_model_and_is_rescheduled_by_each_attempt() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a", "b"], &[("a", PAST), ("b", FUTURE)]);
    env.run_ok(&["academy", "remind", "--self"]);
    let item = env.wait_for_inbox_item("What is a?");
    let session_name = get_string_field(&item, "session");
    let get_job = || env.run_json(&["schedule", "list"])[0].clone();
    let job_id = get_job()["id"].clone();
    let count_questions = || env.read_entries(session_name, "assistant").len();
    assert!(env.model.requests().is_empty());
    assert!(get_job()["nextRunAt"].is_null());
    env.kill_daemon();
    env.send_and_wait(session_name, "/academy due cards.json");
    assert_eq!(count_questions(), 1);

    env.send_and_wait(session_name, "it");
    env.send_and_wait(session_name, "c");
    assert_eq!(get_job()["id"], job_id);
    assert_eq!(get_job()["nextRunAt"], read_recorded_attempts(&env)[0]["dueAt"]);
    env.send_and_wait("s", "/academy remind --at 9am");
    let [next_run_at, due_at] = [&get_job()["nextRunAt"], &read_recorded_attempts(&env)[0]["dueAt"]]
        .map(|time| time.as_str().unwrap().parse::<Timestamp>().unwrap());
    assert!(next_run_at.to_string().ends_with("T09:00:00Z"));
    assert!((due_at..due_at + SignedDuration::from_hours(24)).contains(&next_run_at));
    assert_eq!(env.run_json(&["schedule", "list"]).as_array().unwrap().len(), 1);
    env.run_ok(&["academy", "remind", "off"]);
    assert!(get_job().is_null());
}

#[test]
fn a_reminder_during_another_review_reports_the_due_count_and_is_rescheduled() {
    let env = create_deck_session(TestEnvironment::new(AGENT), &["a", "b"], &[("a", FUTURE)]);
    env.send_and_wait("s", "/academy");
    env.write_file("attempts.jsonl", env.read_file("attempts.jsonl").replace(FUTURE, PAST));
    let job_id = env.send_and_wait("s", "/academy remind").split([' ', ',']).nth(6).unwrap().to_owned();
    env.wait_for_run_status(&job_id, "completed");
    assert!(env.run_ok(&["log", "s"]).contains("Due for review: 1 card"));
    assert!(env.run_json(&["schedule", "show", &job_id])["nextRunAt"].is_string());
    assert!(env.send_and_wait("s", "my answer").contains("Reference for b"));
}

#[test]
fn two_sessions_cannot_record_one_review_twice() {
    let env = create_deck_session(TestEnvironment::new(AGENT), &["a"], &[("a", PAST)]);
    env.run_ok(&["new", "--name", "t"]);
    // The answers differ, because identical attempt lines written in one millisecond count as saved for both sessions.
    for name in ["s", "t"] {
        env.send_and_wait(name, "/academy");
        env.send_and_wait(name, name);
    }
    let grading_processes = ["s", "t"].map(|name| env.build_command(&["send", name, "c", "--wait"]).spawn().unwrap());
    let replies =
        grading_processes.map(|child| String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap()).concat();
    assert_eq!(read_recorded_attempts(&env).len(), 1);
    assert_eq!(replies.matches("another session").count(), 1);
}

#[test]
fn stats_separate_the_graders_and_flag_a_note_comparison_with_too_few_attempts() {
    let env = create_deck_session(TestEnvironment::with_model(AGENT), &["a", "b"], &[("a", PAST), ("b", PAST)]);
    let note = env.run_json(&["note", "add", "Show a worked case."]);
    env.send_and_wait("s", "/academy");
    send_with_attempt_calls(&env, "it", &[build_attempt("a")]);
    send_messages(&env, &["/academy --self", "no idea", "i"]);
    env.write_file(
        "attempts.jsonl",
        env.read_file("attempts.jsonl")
            + &format!("{}\n", read_recorded_attempts(&env)[0]).replace(":\"correct\"", ":\"partial\""),
    );
    let stats = env.run_json(&["academy", "stats"]);
    let build_counts = |recalled, attempts| json!({ "recalled": recalled, "attempts": attempts });
    assert_eq!(stats["total"], json!({ "modelGraded": build_counts(3, 4), "selfGraded": build_counts(0, 1) }));
    assert_eq!(
        stats["notes"],
        json!([{ "id": note["id"], "text": "Show a worked case.", "with": build_counts(0, 1), "without": build_counts(1, 1), "tooFew": true }])
    );
    assert!(env.send_and_wait("s", "/academy stats").contains("too few to tell"));
}

#[test]
fn drafted_cards_must_quote_the_notes_and_are_saved_only_when_accepted() {
    let env = create_env_with_session();
    env.write_file("notes.md", "Mitosis makes two\r\nidentical cells. Meiosis makes four.");
    let build_card = |question, quote| json!({ "question": question, "answer": "So.", "quote": quote });
    let drafted_cards = [
        build_card("Invented?", "Cells are immortal"),
        build_card("Mitosis?", "two identical cells"),
        build_card("Meiosis?", "Meiosis makes four"),
    ];
    env.model.enqueue_replies([Reply::text("Sure."), build_plan_reply(json!({ "cards": drafted_cards }))]);
    assert!(env.send_and_wait("s", "/academy draft notes.md").contains("Dropped 1 card"));
    assert!(!env.project.join("cards.json").exists());
    env.send_and_wait("s", "/academy accept 1");
    let cards = read_cards(&env, "cards.json");
    assert_eq!(cards.len(), 1);
    assert_eq!(cards[0]["question"], "Mitosis?");
    assert_eq!(cards[0]["sources"][0], "notes.md");
}

/// The period includes the start of daylight saving time in Berlin, on 28 March.
#[test]
#[cfg(target_os = "linux")]
fn each_reminder_runs_once_at_its_due_time_over_two_weeks_of_restarts() {
    let mut env = TestEnvironment::new(AGENT);
    env.variables.insert("TZ".into(), "Europe/Berlin".into());
    let env = create_deck_session(env, &["a"], &[]);
    let mut injector = agentd_testkit::FaultInjector::new(&env);
    let zone = jiff::tz::TimeZone::get("Europe/Berlin").unwrap();
    let to_unix_seconds = |day: i32, hour, minute| {
        let date = jiff::civil::date(2027, 3, 20) + jiff::Span::new().days(day);
        zone.to_timestamp(date.at(hour, minute, 0, 0)).unwrap().as_second()
    };
    injector.set_clock(to_unix_seconds(0, 18, 0));
    injector.restart_daemon();
    send_messages(&env, &["/academy", "no idea", "i", "/academy remind --at 09:00"]);
    let count_questions =
        || env.read_entries("s", "assistant").iter().filter(|entry| entry.to_string().contains("What is a?")).count();
    let list_runs = || Vec::from_iter(env.run_json(&["schedule", "runs"]).as_array().unwrap().iter().rev().cloned());

    // Each tuple is (reminder day, answer day, grade). The second reminder is answered two days late.
    let reviews = [(2, 2, "c"), (6, 8, "p"), (10, 10, "i"), (12, 12, "i"), (14, 14, "c")];
    for day in 1..=14 {
        let expected_reminder_count = reviews.iter().filter(|(reminder_day, ..)| *reminder_day <= day).count();
        injector.set_clock(to_unix_seconds(day, 8, 58));
        injector.restart_daemon();
        // On day 10 the daemon is down at the due time. On the other days it is running.
        if day == 10 {
            injector.kill_daemon();
            injector.set_clock(to_unix_seconds(day, 13, 0));
            injector.restart_daemon();
        } else {
            injector.set_clock(to_unix_seconds(day, 9, 0));
        }
        let count_completed_runs = || list_runs().iter().filter(|run| run["status"] == "completed").count();
        agentd_testkit::wait_until("the reminder", || {
            (count_completed_runs() == expected_reminder_count).then_some(())
        });
        injector.set_clock(to_unix_seconds(day, 18, 0));
        injector.restart_daemon();
        assert_eq!(count_questions(), 1 + expected_reminder_count, "day {day}");
        if let Some((.., grade)) = reviews.iter().find(|(_, answer_day, _)| *answer_day == day) {
            send_messages(&env, &["it", grade]);
        }
    }
    let parse_start_time =
        |run: &Value| get_string_field(run, "startedAt").parse::<Timestamp>().unwrap().to_zoned_datetime(zone.clone());
    let start_times =
        Vec::from_iter(list_runs().iter().map(|run| parse_start_time(run).strftime("%m-%d %H:%M").to_string()));
    assert_eq!(start_times, ["03-22 09:00", "03-26 09:00", "03-30 13:00", "04-01 09:00", "04-03 09:00"]);
}

#[test]
fn a_reminder_is_retried_when_the_deck_file_is_missing() {
    let env = create_deck_session(TestEnvironment::new(AGENT), &["a"], &[("a", FUTURE)]);
    env.send_and_wait("s", "/academy remind");
    std::fs::remove_file(env.project.join("cards.json")).unwrap();
    let job_id = get_string_field(&env.run_json(&["schedule", "list"])[0], "id").to_owned();
    assert!(env.run_job(&job_id)["error"].to_string().contains("tries again in a day"));
}
