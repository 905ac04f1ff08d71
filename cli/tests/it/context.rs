//! Instruction files, skills, templates and the tracer.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use agentd_testkit::{ReceivedRequest, Reply, TestEnvironment};
use serde_json::json;

use crate::{AGENT, call_tool, create_env_with_session};

fn get_system_prompt(request: &ReceivedRequest) -> String {
    request.to_json()["messages"][0]["content"].as_str().unwrap().into()
}

#[test]
fn instructions_load_from_the_home_and_then_from_each_directory_top_down() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    fs::write(env.home.join("AGENTS.md"), "rule-user").unwrap();
    env.write_file("AGENTS.md", "\u{feff}rule-top\r\n");
    env.write_file("CLAUDE.md", "rule-shadowed");
    env.write_file("sub/CLAUDE.md", "rule-inner");
    env.send_and_wait("s", "/cd sub");
    let context = env.run_json(&["context", "s"]);
    env.send_and_wait("s", "hi");
    let system_prompt = get_system_prompt(&env.model.wait_for_request(0));
    assert_eq!(
        system_prompt.lines().filter(|line| line.starts_with("rule-")).collect::<Vec<_>>(),
        ["rule-user", "rule-top", "rule-inner"]
    );
    let sections = context["sections"].as_array().unwrap();
    assert!(sections[4]["source"].as_str().unwrap().ends_with("sub/CLAUDE.md"));
    let section_sizes =
        sections.iter().filter(|item| item["kind"] == "system").map(|item| item["bytes"].as_u64().unwrap() + 2);
    assert_eq!(section_sizes.sum::<u64>() - 2, system_prompt.len() as u64);
}

#[test]
fn reload_appends_changed_instructions_and_preserves_the_request_prefix() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    env.write_file("AGENTS.md", "old rule");
    env.send_and_wait("s", "one");
    env.write_file("AGENTS.md", "new rule");
    assert!(env.send_and_wait("s", "/reload").contains("AGENTS.md"));
    env.kill_daemon();
    env.send_and_wait("s", "two");
    let first_request = env.model.wait_for_request(0);
    let second_request = env.model.wait_for_request(1);
    assert!(second_request.body.starts_with(&first_request.body[..first_request.body.len() - 2]));
    assert!(second_request.messages()[2].contains("new rule"));
}

#[test]
fn a_skill_is_listed_by_description_and_expanded_on_request() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    env.write_file(
        ".agents/skills/deploy/SKILL.md",
        "---\nname: deploy\ndescription: >\n  Ships the\n  site\n---\nStep one.",
    );
    env.write_file(".agent/skills/broken/SKILL.md", "no front matter");
    let output = env.run_command(&["send", "s", "/skill:deploy to staging", "--wait"]);
    assert!(output.stderr.contains("broken/SKILL.md is left out"), "{output:?}");
    let request = env.model.wait_for_request(0);
    assert!(get_system_prompt(&request).contains("- deploy: Ships the site"));
    assert!(!get_system_prompt(&request).contains("Step one"));
    assert!(request.last_message().ends_with("Step one.\n</skill>\n\nto staging"));
    assert!(env.run_expecting_failure(&["send", "s", "/skill:deplyo"]).contains("did you mean `/skill:deploy`"));
}

#[test]
fn a_template_is_a_command_but_cannot_replace_a_built_in_one() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    env.write_file(".agent/prompts/review.md", "---\ndescription: Look closely\n---\nReview $1 for $2.");
    env.write_file(".agent/prompts/name.md", "Do something else.");
    assert!(env.send_and_wait("s", "/help").contains("Look closely"));
    assert_eq!(env.send_and_wait("s", "/name"), "This session is named s.\n");
    env.send_and_wait("s", "/review main.rs \"data races\"");
    assert_eq!(env.model.wait_for_request(0).messages(), ["user: Review main.rs for data races."]);
}

#[test]
fn the_tracer_writes_the_exact_bodies_and_the_steps_in_order_and_changes_nothing() {
    let env = TestEnvironment::with_model(AGENT);
    env.run_ok(&["new", "--name", "s", "--trace"]);
    call_tool(&env, "bash", json!({ "command": "echo hi" }));
    let log = env.read_file("trace/latest/trace.log");
    let steps: Vec<_> = log.lines().map(|line| line.split_once(' ').unwrap().1.split(':').next().unwrap()).collect();
    assert_eq!(steps, ["prompt", "model request", "tool request", "tool result", "model request", "turn end"]);
    assert_eq!(env.read_file("trace/latest/request-2.json"), env.model.wait_for_request(1).as_text());
    assert_eq!(env.read_file("trace/latest/system-prompt-1.txt"), get_system_prompt(&env.model.wait_for_request(0)));
    let latest_link = env.project.join("trace/latest");
    assert_eq!(latest_link.metadata().unwrap().permissions().mode() & 0o077, 0);
    assert_eq!(env.read_file("trace/latest/.gitignore"), "*\n");

    env.model.set_default_reply(|_| Reply::text("ok"));
    env.run_ok(&["-p", "go"]);
    assert_eq!(env.model.wait_for_request(2).body, env.model.wait_for_request(0).body);

    let first_trace_directory = fs::read_link(&latest_link).unwrap();
    env.kill_daemon();
    env.send_and_wait("s", "again");
    assert_ne!(fs::read_link(&latest_link).unwrap(), first_trace_directory);
    env.send_and_wait("s", "/trace off");
    env.send_and_wait("s", "unseen");
    assert!(!env.read_file("trace/latest/trace.log").contains("unseen"));
}

#[test]
fn cd_loads_the_new_directorys_instructions_and_skills_despite_invalid_utf8_or_yaml() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("ok"));
    env.write_file("sub/AGENTS.md", b"caf\xe9 rule");
    env.write_file("sub/.agent/skills/x/SKILL.md", "---\nname: x\ndescription: Use when: asked\n---\nBody");
    for text in ["one", "/cd sub", "two"] {
        env.send_and_wait("s", text);
    }
    let sent_text = env.model.wait_for_request(1).messages().concat();
    assert!(
        ["project/sub.", " rule", "- x: Use when: asked"].iter().all(|text| sent_text.contains(text)),
        "{sent_text}"
    );
}
