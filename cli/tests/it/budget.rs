//! The limits on unattended work.

use agentd_testkit::{Reply, TestEnvironment, wait_until};
use serde_json::{Value, json};

use crate::create_env_with_session;

fn build_looping_reply() -> Reply {
    Reply::tool_call("find", json!({ "pattern": "x" }))
}

fn get_error(run: &Value) -> &str {
    run["error"].as_str().unwrap()
}

#[test]
fn a_run_stops_at_fifty_requests_or_at_its_own_limit_on_requests_or_cost() {
    let env = create_env_with_session();
    env.write_settings(json!({ "models": { "m": { "price": { "input": 1000, "output": 0 } } } }), json!({}));
    env.model.set_default_reply(|_| build_looping_reply());
    for (limit, request_count) in
        [(["--missed", "once"], 50), (["--max-requests", "3"], 3), (["--max-cost", "0.15"], 2)]
    {
        let run = env.run_job(&env.create_job(&["--every", "1h", limit[0], limit[1], "loop"]));
        assert_eq!(run["status"], "failed", "{run}");
        assert!(get_error(&run).contains("limit"), "{run}");
        assert_eq!(env.model.take_requests().len(), request_count);
        assert_eq!(run["usage"]["output"], request_count * 10);
    }
}

#[test]
fn the_time_limit_ends_a_command_that_is_still_running() {
    let env = create_env_with_session();
    env.model.enqueue_replies([Reply::tool_call("bash", json!({ "command": "sleep 600" }))]);
    let run = env.run_job(&env.create_job(&["--every", "1h", "--max-time", "1s", "wait"]));
    assert_eq!(run["status"], "failed", "{run}");
    assert!(get_error(&run).contains("time limit"), "{run}");
    assert!(run["durationMs"].as_u64() >= Some(999), "{run}");
}

#[test]
fn an_exhausted_daily_budget_skips_runs_after_a_crash_but_allows_user_prompts() {
    let (env, job) = exhaust_daily_budget();
    env.kill_daemon();
    for _ in 0..6 {
        let run = env.run_job(&job);
        assert_eq!(run["status"], "skipped", "{run}");
        assert!(get_error(&run).contains("budget.dailyTokens"), "{run}");
    }
    assert_eq!(env.model.requests().len(), 5);
    assert_eq!(env.send_and_wait("s", "me"), "ok\n");
    assert_eq!(env.wait_for_inbox_item("budget is spent")["count"], 6);
    assert_eq!(env.run_json(&["schedule", "show", &job])["status"], "active");
}

#[test]
fn a_daily_limit_on_the_job_overrides_the_exhausted_shared_budget() {
    let (env, _) = exhaust_daily_budget();
    let job = env.create_job(&["--every", "1h", "--daily-tokens", "500", "work"]);
    env.model.set_default_reply(|_| build_looping_reply());
    let run = env.run_job(&job);
    assert_eq!(run["status"], "skipped", "{run}");
    assert_eq!(run["usage"]["input"], 300, "{run}");
}

/// Sends three user prompts, then runs a job until `budget.dailyTokens` is exhausted. Also returns the job's id.
fn exhaust_daily_budget() -> (TestEnvironment, String) {
    let env = create_env_with_session();
    env.write_settings(json!({}), json!({ "budget": { "dailyTokens": 200 } }));
    env.model.set_default_reply(|_| Reply::text("ok"));
    for _ in 0..3 {
        env.send_and_wait("s", "a person's tokens do not count");
    }
    let job = env.create_job(&["--every", "1h", "work"]);
    for _ in 0..2 {
        assert_eq!(env.run_job(&job)["status"], "completed");
    }
    (env, job)
}

#[test]
fn work_that_a_run_delegates_to_another_session_is_charged_to_its_job() {
    let env = create_env_with_session();
    env.model.enqueue_replies([Reply::tool_call("bash", json!({ "command": "agent -p 'go on for ever'" }))]);
    env.model.set_default_reply(|request| {
        if request.as_text().contains("bash\",\"arguments") { Reply::text("ok") } else { build_looping_reply() }
    });
    let job = env.create_job(&["--every", "1h", "--max-requests", "4", "delegate"]);
    env.run_job(&job);
    assert_eq!(env.run_json(&["schedule", "show", &job])["spentToday"]["output"], 40);
}

#[test]
fn requests_without_reported_usage_still_count_against_the_budget() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok").with_usage(0, 0));
    let job = env.create_job(&["--every", "1h", "--daily-tokens", "100", "work"]);
    assert_eq!(env.run_job(&job)["status"], "completed");
    assert_eq!(env.run_job(&job)["status"], "skipped");
}

#[test]
fn five_consecutive_failures_pause_a_job_and_post_an_inbox_item() {
    let env = create_env_with_session();
    let job = env.create_job(&["--every", "1h", "work"]);
    for _ in 0..5 {
        assert_eq!(env.run_job(&job)["status"], "failed");
    }
    let get_job = || env.run_json(&["schedule", "show", &job]);
    wait_until("the pause", || (get_job()["status"] == "paused").then_some(()));
    assert_eq!(env.wait_for_inbox_item("paused after 5 failures")["count"], 5);
    assert!(get_job()["reason"].is_string());
    assert!(env.run_json(&["schedule", "resume", &job])["nextRunAt"].is_string());
}

#[test]
fn a_provider_error_that_resembles_an_exhausted_budget_fails_the_run() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::error(400, json!({ "message": "the day's budget is spent" })));
    let run = env.run_job(&env.create_job(&["--every", "1h", "work"]));
    assert_eq!(run["status"], "failed", "{run}");
}
