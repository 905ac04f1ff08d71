//! Images that a prompt names by path.

use agentd_testkit::{Reply, TestEnvironment};
use serde_json::json;

use crate::{create_env_with_session, get_entry_text};

pub const PNG: &[u8] = include_bytes!("../fixtures/dot.png");
/// The Base64 encoding of the PNG signature.
pub const PNG_IN_BASE64: &str = "iVBORw0KGgo";

fn create_session_with_images(names: &[&str]) -> TestEnvironment {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| Reply::text("Seen."));
    for name in names {
        env.write_file(name, PNG);
    }
    env
}

/// Returns the number of PNG images in the last model request, and clears the recorded requests.
fn count_sent_images(env: &TestEnvironment) -> usize {
    env.model.take_requests().pop().unwrap().as_text().matches(PNG_IN_BASE64).count()
}

#[test]
fn an_image_dragged_into_the_terminal_is_sent_and_survives_its_deletion_and_a_restart() {
    let env = create_session_with_images(&["my shot.png"]);
    let mut terminal = env.spawn_terminal(&["attach", "s"]);
    terminal.wait_for_text("mock/m");
    terminal.send_line(&format!(r"{}/my\ shot.png is what?", env.project.display()));
    terminal.wait_for_text("Attached ");
    terminal.wait_for_text("Seen.");
    assert_eq!(count_sent_images(&env), 1);
    drop(terminal);
    std::fs::remove_file(env.project.join("my shot.png")).unwrap();
    env.kill_daemon();
    env.send_and_wait("s", "And now?");
    assert_eq!(count_sent_images(&env), 1);
}

#[test]
fn attachment_failures_report_their_cause_and_read_policies_apply() {
    let env = create_session_with_images(&["private.png"]);
    env.write_file("cut.png", &PNG[..20]);
    env.write_file("words.png", "secret words");
    env.write_file(".agent/harness.json", r#"{"policies": [{"name": "no", "tools": ["read"], "pattern": "private"}]}"#);
    let output = env.run_command(&["-p", "private.png cut.png words.png @absent.png new.png /no/such.png"]);
    let causes = ["policy `no`", "damaged", "Convert it", "Cannot read absent.png", "no /no/such.png"];
    for cause in causes {
        assert!(output.stderr.contains(cause), "{cause}: {output:?}");
    }
    assert!(!output.stderr.contains("new.png"), "{output:?}");
    assert!(!env.model.wait_for_request(0).as_text().contains("secret words"));
    assert_eq!(count_sent_images(&env), 0);
}

#[test]
fn a_long_list_of_paths_attaches_only_those_with_an_at_sign() {
    let env = create_session_with_images(&["1.png", "2.png", "3.png", "4.png", "5.png", "6.png"]);
    env.run_ok(&["-p", "1.png 2.png 3.png 4.png 5.png @6.png"]);
    assert_eq!(count_sent_images(&env), 1);
}

#[test]
fn a_repeated_path_is_attached_once_and_piped_text_attaches_nothing() {
    let env = create_session_with_images(&["1.png", "2.png"]);
    env.run_with_stdin(&["-p", "1.png ./1.png"], b"```\n@2.png");
    assert_eq!(count_sent_images(&env), 1);
}

#[test]
fn image_paths_in_template_arguments_are_attached() {
    let env = create_session_with_images(&["1.png", "2.png"]);
    env.write_file(".agent/prompts/compare.md", "Compare $1 with $2.");
    env.send_and_wait("s", "/compare 1.png 2.png");
    assert_eq!(count_sent_images(&env), 2);
}

#[test]
fn a_request_is_retried_without_an_image_that_the_model_rejects() {
    let env = create_session_with_images(&["a.png"]);
    env.model.enqueue_replies([Reply::error(400, json!({ "message": "image input is not supported" }))]);
    assert_eq!(env.send_and_wait("s", "a.png"), "Seen.\n");
    assert_eq!(count_sent_images(&env), 0);
    assert!(get_entry_text(&env.read_entries("s", "notice")[1]).contains("left out"));
}

#[test]
fn a_compaction_triggered_by_an_image_keeps_the_image() {
    let env = create_session_with_images(&["a.png"]);
    env.write_settings(json!({ "contextWindow": 8000 }), json!({}));
    env.send_and_wait("s", &"word ".repeat(3000));
    env.send_and_wait("s", "And a.png?");
    assert_eq!(env.read_entries("s", "compaction").len(), 1);
    assert_eq!(count_sent_images(&env), 1);
}
