//! Backups, and compatibility with the state that each release wrote.

use std::fs;
use std::path::Path;

use agentd_testkit::{Reply, TestEnvironment, wait_until};
use serde_json::{Value, json};

use crate::policies::{build_policy, write_policies};
use crate::refine::get_string_field;
use crate::{AGENT, approvals};

const FIXTURES_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state");

/// Creates state of every stored kind. The sessions use `env.project` as their working directory.
fn populate_state(env: &TestEnvironment) {
    write_policies(env, &env.home.join("harness.json").to_string_lossy(), &[build_policy("ask", "risky", "confirm")]);
    env.write_file(env.home.join("prompts/hello.md"), "Say hello.");
    assert_eq!(env.run_with_stdin(&["login", "mock"], b"a-stand-in").code, 0);
    env.run_ok(&["trust"]);
    for name in ["s", "waiting", "stopped"] {
        env.run_ok(&["new", "--name", name]);
    }
    let note = env.run_json(&["note", "add", "--global", "Be brief."]);
    env.run_ok(&["refine", "rollback", get_string_field(&note, "event")]);
    env.run_ok(&["note", "add", "--session", "s", "Be kind."]);
    env.run_ok(&["memory", "add", "Staging runs on port 5433."]);

    let build_bash_reply = |command: &str| Reply::tool_call("bash", json!({ "command": command }));
    env.model.enqueue_replies([build_bash_reply("echo hi"), Reply::text("Done."), Reply::text("A summary.")]);
    env.model.set_default_reply(|_| Reply::text("Hello."));
    for text in ["Say hi.", "/compact", "/new", "/academy --self", "An answer.", "c"] {
        env.send_and_wait("s", text);
    }
    env.run_job(&env.create_job(&["--at", "2999-01-01 09:00", "--to", "stopped", &"A long prompt. ".repeat(400)]));
    env.run_ok(&["stop", "stopped"]);
    for trigger in [["--cron", "0 9 * * mon"], ["--every", "1h"], ["--watch", "*.none"]] {
        env.run_ok(&[
            "schedule",
            "pause",
            &env.create_job(&[trigger[0], trigger[1], "--fresh", "--if", "true", "Look."]),
        ]);
    }
    env.write_file(env.home.join("prompts/dot.png"), crate::images::PNG);
    env.send_and_wait("waiting", &format!("What is {}?", env.home.join("prompts/dot.png").display()));
    create_pruned_session(env);
    env.model.enqueue_replies([build_bash_reply("echo risky"), build_bash_reply("echo risky too")]);
    env.run_ok(&["send", "waiting", "Go."]);
    env.run_ok(&["approve", "--always", &approvals::wait_for_approval_request(env)]);
    approvals::wait_for_approval_request(env);
    env.run_ok(&["send", "waiting", "And then.", "--follow-up"]);
}

/// Creates a session named `pruned`, and runs a job in it until some of its turns are pruned.
fn create_pruned_session(env: &TestEnvironment) {
    let file_path = env.home.join("settings.json");
    let original_settings = fs::read(&file_path).unwrap();
    let mut limited_settings = env.read_file(&file_path).parse::<Value>().unwrap();
    limited_settings["unattendedHistoryBytes"] = 1000.into();
    env.write_file(&file_path, limited_settings.to_string());
    env.run_ok(&["new", "--name", "pruned"]);
    let job = env.create_job(&["--at", "2999-01-01 09:00", "--to", "pruned", "/help"]);
    wait_until("a pruning", || env.run_job(&job).as_object().and(env.read_entries("pruned", "pruned").pop()));
    env.write_file(&file_path, original_settings);
    // Stopping the session ensures that no pruning is in progress.
    env.run_ok(&["stop", "pruned"]);
}

/// Returns all user-visible state, without the fields that depend on the home's path or the current time.
fn capture_visible_state(env: &TestEnvironment) -> Value {
    let views = [
        "list --all",
        "schedule list --all",
        "schedule runs",
        "inbox",
        "usage",
        "note list --all",
        "memory list --all",
        "refine log",
        "harness",
    ];
    let mut state = Value::from_iter(views.map(|view| (view, env.run_json(&Vec::from_iter(view.split(' '))))));
    for session in env.run_json(&["list", "--all"]).as_array().unwrap() {
        let name = get_string_field(session, "name");
        let log = env.run_ok(&["log", name, "--json"]);
        state[name] = log.lines().map(|line| line.parse::<Value>().unwrap()).collect();
    }
    state["practised"] = env.run_json(&["academy", "status"])["unseen"].clone();
    state["key"] = env.run_json(&["models"]).as_array().unwrap().iter().any(|model| model["key"] == "stored").into();
    remove_volatile_fields(&mut state);
    state["list --all"].as_array_mut().unwrap().sort_by_key(|session| session["name"].to_string());
    state
}

fn remove_volatile_fields(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|key, _| !["path", "updatedAt", "lastActivityAt"].contains(&key.as_str()));
            for field_value in fields.values_mut() {
                remove_volatile_fields(field_value);
            }
        }
        Value::Array(items) => {
            for item in items {
                remove_volatile_fields(item);
            }
        }
        _ => {}
    }
}

/// Asserts that `actual` contains `expected`. A later release may add object fields, but may not remove or change any.
#[track_caller]
fn assert_json_contains(actual: &Value, expected: &Value, json_path: &str) {
    match (actual, expected) {
        (_, Value::Object(fields)) => {
            for (key, expected_value) in fields {
                assert_json_contains(&actual[key], expected_value, &format!("{json_path}/{key}"));
            }
        }
        (Value::Array(actual), Value::Array(expected)) if actual.len() == expected.len() => {
            for (actual_item, expected_item) in actual.iter().zip(expected) {
                assert_json_contains(actual_item, expected_item, json_path);
            }
        }
        _ => assert_eq!(actual, expected, "at {json_path}"),
    }
}

fn run_tar(env: &TestEnvironment, arguments: &[&str]) -> String {
    let output = env.build_program_command("tar").current_dir(&env.home).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_backup_of_a_running_daemon_restores_all_state_and_preserves_the_replaced_home() {
    let source_env = TestEnvironment::with_model(AGENT);
    let mut target_env = TestEnvironment::new(AGENT);
    populate_state(&source_env);
    fs::rename(source_env.home.join("settings.json"), source_env.project.join("linked.json")).unwrap();
    std::os::unix::fs::symlink(source_env.project.join("linked.json"), source_env.home.join("settings.json")).unwrap();
    source_env.isolate_local_providers();
    source_env.run_ok(&["backup", "all.tgz"]);
    let expected_state = capture_visible_state(&source_env);
    let file_path = source_env.project.join("all.tgz");
    assert!(source_env.run_expecting_failure(&["backup", "all.tgz"]).contains("exists"));
    assert!(source_env.run_expecting_failure(&["restore", "all.tgz"]).contains("agent shutdown"));
    let members = run_tar(&source_env, &["-tf", file_path.to_str().unwrap()]);
    for name in fs::read_dir(&source_env.home).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()) {
        let is_excluded =
            name.starts_with("agentd.") || ["checkpoints", "start.lock", "store", "watching"].contains(&name.as_str());
        assert!(is_excluded || members.contains(&format!("/{name}")), "{name} is not in the backup");
    }
    assert!(
        run_tar(&source_env, &["-xOf", file_path.to_str().unwrap(), "store.jsonl"]).contains(r#"{"key":"session/"#)
    );

    target_env.project.clone_from(&source_env.project);
    target_env.run_ok(&["new", "--name", "earlier"]);
    target_env.run_ok(&["shutdown"]);
    let archive_bytes = fs::read(&file_path).unwrap();
    let mut corrupted_bytes = archive_bytes.clone();
    corrupted_bytes[archive_bytes.len() / 2] ^= 1;
    for invalid_archive in [&b"not a backup"[..], &corrupted_bytes, &archive_bytes[..archive_bytes.len() - 4]] {
        target_env.write_file("broken.tgz", invalid_archive);
        assert!(target_env.run_expecting_failure(&["restore", "broken.tgz"]).contains("nothing was changed"));
    }
    let moved_to = target_env.run_json(&["restore", "all.tgz"])["movedTo"][0].clone();
    assert_eq!(fs::read_dir(Path::new(moved_to.as_str().unwrap()).join("sessions")).unwrap().count(), 1);
    assert!(!target_env.home.join("settings.json").is_symlink());
    assert_json_contains(&capture_visible_state(&target_env), &expected_state, "");
    target_env.run_ok(&["approve", &approvals::wait_for_approval_request(&target_env)]);
    assert_eq!(target_env.run_ok(&["send", "waiting", "Still there?", "--follow-up", "--wait"]).trim(), "Hello.");
}

#[test]
fn a_store_with_a_newer_format_is_rejected_and_not_modified() {
    let env = TestEnvironment::new(AGENT);
    env.run_ok(&["new"]);
    env.run_ok(&["shutdown"]);
    fs::write(env.home.join("format"), "99").unwrap();
    let original_store = fs::read(env.home.join("store/db")).unwrap();
    assert!(env.run_expecting_failure(&["list"]).contains("format 99"));
    assert_eq!(fs::read(env.home.join("store/db")).unwrap(), original_store);
}

/// Creates an environment whose project directory and variables are valid on any machine.
fn create_portable_env() -> TestEnvironment {
    let mut env = TestEnvironment::new(AGENT);
    env.project = "/usr".into();
    env.variables
        .extend([("HOME", "/nonexistent"), ("PATH", "/usr/bin:/bin")].map(|(name, value)| (name.into(), value.into())));
    env
}

#[test]
fn the_state_that_each_release_wrote_loads_completely() {
    let releases = Vec::from_iter(fs::read_dir(FIXTURES_DIRECTORY).unwrap().map(|entry| entry.unwrap().path()));
    assert!(!releases.is_empty());
    for release in releases {
        let env = create_portable_env();
        run_tar(&env, &["-xzf", release.join("home.tar.gz").to_str().unwrap()]);
        // The project is `/usr`, which is too large for a checkpoint.
        env.write_settings(json!({}), json!({ "permissions": "full", "checkpoints": { "enabled": false } }));
        env.isolate_local_providers();
        assert_json_contains(
            &capture_visible_state(&env),
            &fs::read_to_string(release.join("shown.json")).unwrap().parse().unwrap(),
            "",
        );
        env.model.set_default_reply(|_| Reply::text("Hello."));
        assert!(env.send_and_wait("s", "Another answer.").contains("Reference answer"));
        env.run_ok(&["approve", &approvals::wait_for_approval_request(&env)]);
        assert_eq!(env.run_ok(&["send", "waiting", "Still there?", "--follow-up", "--wait"]).trim(), "Hello.");
    }
}

#[test]
#[ignore = "run once for each release, to add its state to the fixtures"]
fn write_this_releases_state() {
    let env = create_portable_env();
    let fixture_directory = Path::new(FIXTURES_DIRECTORY).join(env!("CARGO_PKG_VERSION"));
    let settings =
        json!({ "permissions": "full", "approvalTimeoutSeconds": 1e10, "checkpoints": { "enabled": false } });
    env.write_settings(json!({}), settings);
    env.isolate_local_providers();
    populate_state(&env);
    fs::create_dir(&fixture_directory).unwrap();
    fs::write(fixture_directory.join("shown.json"), format!("{}\n", capture_visible_state(&env))).unwrap();
    env.run_ok(&["shutdown"]);
    let archive = fixture_directory.join("home.tar.gz");
    run_tar(&env, &["-czf", archive.to_str().unwrap(), "--exclude=agentd.*", "--owner=0", "--group=0", "."]);
}
