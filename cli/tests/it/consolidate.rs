//! `/consolidate`, `/harness REQUEST` and `/memory`.

use std::fs;

use agentd_testkit::{Latch, Reply, TestEnvironment};
use serde_json::{Value, json};

use crate::refine::{
    build_plan_reply, get_string_field, list_entry_contents, list_refine_events, send_and_get_messages,
};
use crate::{call_tool, create_env_with_session, get_entry_text};

const FIRST_CORRECTION: &str = "No: this project uses pnpm.";
const SECOND_CORRECTION: &str = "Again: never use npm here.";
const AGENTS_MD: &str =
    "# Rules\r\n\r\n* Keep it simple.  \r\n* Deploy only from main.\r\n* Staging has three replicas.\r\n";

fn build_bash_call(command: &str) -> Value {
    json!({ "tool": "bash", "arguments": { "command": command } })
}

fn build_policy_draft(name: &str, pattern: &str) -> Value {
    let definition = json!({ "name": name, "tools": ["bash"], "paths": ["command"], "pattern": pattern, "reason": "Use pnpm instead." });
    json!({ "policy": definition, "mustMatch": [build_bash_call("echo npm install")], "mustNotMatch": [build_bash_call("pnpm install")], "evidence": [FIRST_CORRECTION, SECOND_CORRECTION] })
}

fn enqueue_phase_plans(env: &TestEnvironment, edits: Value, policies: Value, operations: Value) {
    env.model.enqueue_replies(
        [json!({ "edits": edits }), json!({ "policies": policies }), json!({ "operations": operations })]
            .map(build_plan_reply),
    );
}

/// Creates a session in which the user has corrected the same mistake twice.
fn create_env_with_corrections() -> TestEnvironment {
    let env = create_env_with_session();
    env.write_file("AGENTS.md", AGENTS_MD);
    for (mistake, correction) in
        [("echo npm install", FIRST_CORRECTION), ("echo npm install left-pad", SECOND_CORRECTION)]
    {
        call_tool(&env, "bash", json!({ "command": mistake }));
        send_and_get_messages(&env, correction);
    }
    env
}

fn enqueue_pnpm_plans(env: &TestEnvironment) {
    let memory = json!([{ "op": "add", "content": "Packages are managed with pnpm.", "evidence": [FIRST_CORRECTION], "share": true }]);
    let unit =
        json!([{ "op": "add", "after": "u2", "text": "Use pnpm.", "evidence": [FIRST_CORRECTION, SECOND_CORRECTION] }]);
    enqueue_phase_plans(env, memory, json!([build_policy_draft("no-npm", r"\bnpm install")]), unit);
}

fn check_npm_install(env: &TestEnvironment) -> String {
    get_string_field(&env.run_json(&["harness", "check", "bash", r#"{"command": "echo npm install"}"#]), "action")
        .into()
}

#[test]
fn a_repeated_correction_becomes_a_memory_a_policy_and_an_instruction_and_rollback_undoes_all() {
    let env = create_env_with_corrections();
    enqueue_pnpm_plans(&env);
    assert!(env.run_ok(&["consolidate", "--dry-run"]).contains("+* Use pnpm."));
    assert!(list_refine_events(&env).is_empty());
    enqueue_pnpm_plans(&env);
    let report = env.send_and_wait("s", "/consolidate");
    assert_eq!(env.read_file("AGENTS.md"), AGENTS_MD.replace("* Deploy", "* Use pnpm.\r\n* Deploy"), "{report}");
    assert_eq!(list_entry_contents(&env, "memory"), ["Packages are managed with pnpm."]);
    assert_eq!(fs::read_dir(env.project.join(".memory")).unwrap().count(), 1);

    env.run_ok(&["rm", "s"]);
    env.run_ok(&["new", "--name", "s"]);
    let result = call_tool(&env, "bash", json!({ "command": "echo npm install x" }));
    assert!(get_entry_text(&result).contains("blocked"), "{result}");
    assert!(get_entry_text(&result).contains("Use pnpm instead."), "{result}");

    for event in &list_refine_events(&env) {
        env.run_ok(&["refine", "rollback", get_string_field(event, "id")]);
    }
    assert_eq!(env.read_file("AGENTS.md"), AGENTS_MD);
    assert_eq!(check_npm_install(&env), "allow");
    assert!(list_entry_contents(&env, "memory").is_empty());
    assert!(
        [".agent", ".memory"].iter().all(|directory| fs::read_dir(env.project.join(directory)).unwrap().count() == 0)
    );
}

#[test]
fn a_kill_in_any_phase_keeps_the_earlier_phases_and_a_concurrent_run_is_rejected() {
    for phase in 0..3 {
        let env = create_env_with_corrections();
        let latch = Latch::default();
        let plans = [
            json!({ "edits": [{ "op": "add", "content": "Pnpm.", "evidence": [FIRST_CORRECTION] }] }),
            json!({ "policies": [build_policy_draft("no-npm", r"\bnpm install")] }),
        ];
        env.model.enqueue_replies(
            plans
                .into_iter()
                .take(phase)
                .map(build_plan_reply)
                .chain([Reply::text("held").pause_after_events(0, &latch)]),
        );
        env.run_ok(&["send", "s", "/consolidate"]);
        env.model.wait_for_request(phase);
        assert!(env.run_expecting_failure(&["consolidate"]).contains("already"));
        send_and_get_messages(&env, "the conversation goes on");
        env.kill_daemon();
        assert_eq!(list_refine_events(&env).len(), phase);
        assert_eq!(check_npm_install(&env) == "block", phase == 2);
        assert_eq!(env.read_file("AGENTS.md"), AGENTS_MD);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_kill_at_any_sync_leaves_each_phase_fully_applied_or_absent() {
    let env = create_env_with_corrections();
    let mut injector = agentd_testkit::FaultInjector::new(&env);
    let mut observed_phase_counts = std::collections::BTreeSet::new();
    for sync_count in 1.. {
        injector.restart_daemon();
        env.model.clear_replies();
        enqueue_pnpm_plans(&env);
        injector.kill_at_sync(sync_count);
        let has_finished = env.run_command(&["send", "s", "/consolidate", "--wait"]).code == 0;
        injector.restart_daemon();

        let is_applied = |event: &Value| event["rollbackOf"].is_null() && event["rolledBackBy"].is_null();
        let applied_events = Vec::from_iter(list_refine_events(&env).into_iter().filter(is_applied));
        let is_markdown_file = |file: &fs::DirEntry| file.path().extension().is_some_and(|extension| extension == "md");
        let shared_files =
            fs::read_dir(env.project.join(".memory")).into_iter().flatten().flatten().filter(is_markdown_file);
        let phase_count = applied_events.len();
        let updated_agents_md = AGENTS_MD.replace("* Deploy", "* Use pnpm.\r\n* Deploy");
        assert_eq!(list_entry_contents(&env, "memory").len(), phase_count.min(1), "killed at sync {sync_count}");
        assert_eq!(shared_files.count(), phase_count.min(1), "killed at sync {sync_count}");
        assert_eq!(check_npm_install(&env) == "block", phase_count > 1, "killed at sync {sync_count}");
        assert_eq!(
            env.read_file("AGENTS.md"),
            if phase_count > 2 { &updated_agents_md } else { AGENTS_MD },
            "killed at sync {sync_count}"
        );
        observed_phase_counts.insert(phase_count);
        if has_finished {
            break;
        }
        for event in &applied_events {
            env.run_ok(&["refine", "rollback", get_string_field(event, "id")]);
        }
    }
    assert_eq!(Vec::from_iter(observed_phase_counts), [0, 1, 2, 3]);
}

#[test]
fn shared_memory_files_are_retrieved_and_symlinks_and_large_files_are_reported() {
    let env = create_env_with_session();
    env.write_file(".memory/ports.md", "---\nowner: ops\n---\nStaging listens on 5433.");
    env.write_file(".memory/large.md", "Staging ".repeat(10_000));
    env.write_file("private.md", "Staging hides a thing.");
    std::os::unix::fs::symlink("../private.md", env.project.join(".memory/link.md")).unwrap();
    let sent_text = send_and_get_messages(&env, "Where does staging listen?").concat();
    assert!(sent_text.contains("5433"), "{sent_text}");
    assert!(!sent_text.contains("hides"), "{sent_text}");
    assert!(!sent_text.contains("Staging Staging"), "{sent_text}");
    let log = env.run_ok(&["log", "s"]);
    assert!(log.contains("symbolic link"), "{log}");
    assert!(log.contains("over 64 KiB"), "{log}");
}

#[test]
fn memory_is_checked_against_the_repository_and_mass_deletion_and_private_facts_are_refused() {
    let env = create_env_with_corrections();
    env.write_file("Makefile", "test: cargo nextest run");
    env.write_file("../user/outside", "test: cargo nextest run");
    let ids: Vec<_> = (0..4)
        .map(|index| env.run_json(&["memory", "add", &format!("Fact {index}, in gone or Makefile.")])["id"].clone())
        .collect();
    let build_removal =
        |id: &Value, file: &str| json!({ "op": "remove", "id": id, "version": 1, "evidence": [{ "file": file }] });
    env.model.enqueue_replies([build_plan_reply(
        json!({ "edits": ids[..3].iter().map(|id| build_removal(id, "gone")).collect::<Vec<_>>() }),
    )]);
    let stderr = env.run_expecting_failure(&["consolidate"]);
    assert!(stderr.contains("mass deletion"), "{stderr}");
    assert!(stderr.contains("did not run"), "{stderr}");

    let build_addition = |content: &str, file: &str| json!({ "op": "add", "content": content, "share": true, "evidence": [{ "file": file, "quote": "cargo nextest run" }] });
    let edits = [
        build_removal(&ids[0], "gone"),
        build_removal(&ids[1], "Makefile"),
        build_removal(&ids[2], "never/named"),
        build_addition("The user prefers nextest.", "Makefile"),
        build_addition("From outside.", "../user/outside"),
    ];
    env.model.take_requests();
    env.model.enqueue_replies([build_plan_reply(json!({ "edits": edits }))]);
    assert!(env.run_ok(&["consolidate", "no-context"]).contains("personal preference"));
    assert_eq!(
        Vec::from_iter(list_entry_contents(&env, "memory").iter().map(|content| &content[..6])),
        ["Fact 1", "Fact 2", "Fact 3", "The us"]
    );
    assert!(!env.project.join(".memory").exists());
    assert!(matches!(&env.model.requests()[..], [request] if !request.as_text().contains(FIRST_CORRECTION)));
}

#[test]
fn a_learned_policy_that_fails_validation_is_discarded() {
    let env = create_env_with_corrections();
    call_tool(&env, "bash", json!({ "command": "echo fine" }));
    env.write_file(".agent/harness.json", r#"{"disabled": ["off"]}"#);
    let build_draft_with = |key: &str, value: Value| {
        let mut draft = build_policy_draft("p", r"\bnpm install");
        draft[key] = value;
        draft
    };
    for (draft, expected_cause) in [
        (build_policy_draft("interactive-package-login", r"\bnpm install"), "override"),
        (build_policy_draft("off", r"\bnpm install"), "override"),
        (build_policy_draft("p", "yarn"), "misses its own example"),
        (build_policy_draft("p", "npm install"), "wrongly matches"),
        (build_policy_draft("p", "^echo"), "1 of 3 past calls"),
        (build_policy_draft("p", "^[^p]"), "such as bash"),
        (build_policy_draft("p", "("), "invalid"),
        (build_draft_with("mustNotMatch", json!([])), "one that it must not"),
        (build_draft_with("evidence", json!(["nobody said this"])), "word for word"),
    ] {
        enqueue_phase_plans(&env, json!([]), json!([draft]), json!([]));
        let report = env.send_and_wait("s", "/consolidate");
        assert!(report.contains(expected_cause), "{report}");
        assert!(list_refine_events(&env).is_empty(), "{report}");
    }
}

#[test]
fn an_instruction_edit_that_fails_validation_is_discarded() {
    let env = create_env_with_corrections();
    env.write_settings(json!({}), json!({ "agentsMd": { "budgetBytes": AGENTS_MD.len() + 20 } }));
    let build_addition = |text: &str, evidence: Value| json!({ "op": "add", "text": text, "evidence": evidence });
    for (operations, expected_cause) in [
        (json!([build_addition("New.", json!(["nobody said this"]))]), "word for word"),
        (
            json!([build_addition("New.", json!([FIRST_CORRECTION, "this project uses", "echo npm install"]))]),
            "two distinct",
        ),
        (json!([build_addition(&"long ".repeat(9), json!([FIRST_CORRECTION, SECOND_CORRECTION]))]), "budget"),
        (json!([{ "op": "rewrite", "unit": "u2", "text": "- a\n- b", "evidence": [FIRST_CORRECTION] }]), "one bullet"),
        (json!([{ "op": "remove", "unit": "u9", "evidence": [FIRST_CORRECTION] }]), "no unit"),
        (json!([{ "op": "extract", "unit": "u3", "skill": "absent", "evidence": [FIRST_CORRECTION] }]), "no skill"),
        (json!(vec![build_addition("New.", json!([FIRST_CORRECTION, SECOND_CORRECTION])); 6]), "limit of 5"),
    ] {
        enqueue_phase_plans(&env, json!([]), json!([]), operations);
        let output = env.run_command(&["consolidate"]);
        assert!(format!("{output:?}").contains(expected_cause), "{output:?}");
        assert_eq!(env.read_file("AGENTS.md"), AGENTS_MD, "{output:?}");
    }
}

#[test]
fn agents_md_is_not_edited_when_the_setting_disables_it() {
    let env = create_env_with_corrections();
    env.write_settings(json!({}), json!({ "agentsMd": { "disabled": true } }));
    enqueue_phase_plans(
        &env,
        json!([]),
        json!([]),
        json!([{ "op": "add", "text": "New.", "evidence": [FIRST_CORRECTION, SECOND_CORRECTION] }]),
    );
    assert!(env.run_ok(&["consolidate"]).contains("agentsMd.disabled"));
    assert!(list_refine_events(&env).is_empty());
}

#[test]
fn units_are_extracted_to_skills_and_memory_unless_the_file_changed_concurrently() {
    let env = create_env_with_corrections();
    let latch = Latch::default();
    env.write_file(".agent/skills/deploy/SKILL.md", "---\nname: deploy\ndescription: Deploys.\n---\nShip it.");
    let operations = json!([{ "op": "extract", "unit": "u3", "skill": "deploy", "evidence": [FIRST_CORRECTION] }, { "op": "extract", "unit": "u4", "evidence": [FIRST_CORRECTION] }]);
    env.model.enqueue_replies([
        build_plan_reply(json!({ "edits": [] })),
        build_plan_reply(json!({ "policies": [] })),
        build_plan_reply(json!({ "operations": operations })).pause_after_events(0, &latch),
    ]);
    let consolidation = env.build_command(&["consolidate"]).spawn().unwrap();
    env.model.wait_for_request(2);
    env.write_file("AGENTS.md", format!("{AGENTS_MD}* Mine.\r\n"));
    latch.open();
    assert!(String::from_utf8_lossy(&consolidation.wait_with_output().unwrap().stderr).contains("has changed since"));
    assert!(list_refine_events(&env).is_empty());

    enqueue_phase_plans(&env, json!([]), json!([]), operations);
    env.run_ok(&["consolidate"]);
    assert_eq!(env.read_file("AGENTS.md"), "# Rules\r\n\r\n* Keep it simple.  \r\n* Mine.\r\n");
    assert!(env.read_file(".agent/harness.local.json").contains("Deploy only from main."));
    assert_eq!(list_entry_contents(&env, "memory"), ["Staging has three replicas."]);
}

#[test]
fn a_scheduled_run_reads_a_long_conversation_in_parts() {
    let env = create_env_with_session();
    for index in 0..6 {
        send_and_get_messages(&env, &format!("marker-{index} {}", "word ".repeat(600)));
    }
    env.write_settings(json!({ "contextWindow": 4000 }), json!({}));
    let combined_plan = json!({ "edits": [{ "op": "add", "content": "From the start.", "evidence": ["marker-0 word"] }], "policies": [], "operations": [] });
    env.model.set_default_reply(move |request| {
        build_plan_reply(combined_plan.clone()).with_usage(request.as_text().len() as u64 / 4, 10)
    });
    let job = env.run_json(&["schedule", "--at", "+1h", "--to", "s", "/consolidate"]);
    env.run_ok(&["schedule", "run", get_string_field(&job, "id")]);
    env.wait_for_run_status(get_string_field(&job, "id"), "completed");
    let parts: Vec<_> = env
        .model
        .requests()
        .iter()
        .filter(|request| request.as_text().contains("You keep a project's"))
        .map(|request| request.last_message())
        .collect();
    assert!(parts.len() > 2);
    assert!(parts.iter().all(|part| part.len() < 8000));
    assert!(parts[1].contains("From the start."));
    assert!((0..6).all(|index| parts.concat().contains(&format!("marker-{index}"))));
    assert_eq!(list_entry_contents(&env, "memory"), ["From the start."]);
}

#[test]
fn a_natural_language_request_becomes_a_policy_in_the_selected_layer_only() {
    let env = create_env_with_corrections();
    env.write_file(".agent/harness.json", "// ours\n{\"policies\": [{\"name\": \"no-npm\", \"pattern\": \"zzz\"}]}");
    let files = [
        env.project.join(".agent/harness.local.json"),
        env.project.join(".agent/harness.json"),
        env.home.join("harness.local.json"),
    ];
    for (layer, option) in ["", "--repo", "--user"].into_iter().enumerate() {
        let original_contents = files.clone().map(|file| fs::read(file).ok());
        env.model.enqueue_replies([build_plan_reply(build_policy_draft("no-npm", r"\bnpm install"))]);
        let report = env.send_and_wait("s", &format!("/harness {option} stop me using npm"));
        assert!(report.contains("matches 2 of this project's 2 past calls"), "{report}");
        assert!((0..3).all(|index| (fs::read(&files[index]).ok() != original_contents[index]) == (index == layer)));
    }
    assert!(env.read_file(".agent/harness.json").starts_with("// ours"));
    assert!(env.read_file(".agent/harness.json").contains("zzz"));
    assert_eq!(check_npm_install(&env), "block");
}

#[test]
fn a_harness_request_that_the_model_refuses_fails_with_the_reason() {
    let env = create_env_with_corrections();
    env.model.enqueue_replies([build_plan_reply(json!({ "refusal": "It depends on taste." }))]);
    assert!(
        env.run_expecting_failure(&["send", "s", "/harness no ugly code", "--wait"]).contains("It depends on taste.")
    );
}

#[test]
fn every_choice_of_the_memory_menu_works_as_an_argument_and_from_the_keyboard() {
    let env = create_env_with_session();
    env.send_and_wait("s", "/memory add Staging is on 5433.");
    let id = get_string_field(&env.run_json(&["memory", "list"])[0], "id").to_owned();
    env.send_and_wait("s", &format!("/memory share {id}"));
    env.send_and_wait("s", &format!("/memory edit {id} Staging is on 5434."));
    assert_eq!(env.read_file(format!(".memory/{id}.md")), "Staging is on 5434.\n");
    env.send_and_wait("s", "/memory instructions project add - Be kind.");
    env.send_and_wait("s", "/memory instructions user set Be brief.");
    assert_eq!(env.read_file("AGENTS.md"), "- Be kind.\n");
    assert_eq!(env.read_file("../home/AGENTS.md"), "Be brief.\n");
    env.send_and_wait("s", "/memory model mock/planner");
    env.model.enqueue_replies([build_plan_reply(json!({ "edits": [] }))]);
    env.send_and_wait("s", "/memory consolidate no-context");
    assert_eq!(env.model.wait_for_request(0).to_json()["model"], "planner");

    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("mock/m");
    for (keys, expected_text) in [
        ("/memory\r", "› Browse memories"),
        ("\r", "› Staging is on 5434."),
        ("\r", "› Edit"),
        ("\x1b[B\r", "removed project memory"),
    ] {
        terminal.send_keys(keys);
        terminal.wait_for_text(expected_text);
    }
    assert!(list_entry_contents(&env, "memory").is_empty());
}

#[test]
fn a_merge_whose_update_is_invalid_removes_nothing() {
    let env = create_env_with_corrections();
    let [removed_id, updated_id] = ["Staging is on port 5433.", "Staging has three replicas."]
        .map(|content| env.run_json(&["memory", "add", content])["id"].clone());
    env.model.enqueue_replies([build_plan_reply(json!({ "edits": [
        { "op": "remove", "id": removed_id, "version": 1, "evidence": ["three replicas"] },
        { "op": "update", "id": updated_id, "version": 7, "content": "Staging has three replicas, on 5433.", "evidence": ["on port 5433"] },
    ] }))]);
    assert!(env.run_ok(&["consolidate", "no-context"]).contains("merge"));
    assert_eq!(list_entry_contents(&env, "memory").len(), 2);
}
