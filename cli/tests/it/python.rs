//! The `python` tool. These tests require `python3`.

use agentd_testkit::{Reply, TestEnvironment, can_confine, check_prerequisite, wait_until};
use serde_json::json;

use crate::{AGENT, call_tool, create_env_with_session, get_entry_text};

pub fn check_python() -> bool {
    check_prerequisite("python3", std::process::Command::new("python3").arg("--version").output().is_ok())
}

pub fn run_cell(env: &TestEnvironment, code: &str) -> String {
    get_entry_text(&call_tool(env, "python", json!({ "code": code }))).into()
}

#[test]
fn variables_persist_and_a_cell_returns_its_output_value_and_traceback() {
    if !check_python() {
        return;
    }
    let env = create_env_with_session();
    env.write_file("ast.py", "raise SystemExit");
    assert_eq!(
        run_cell(&env, "import asyncio, os\nx = await asyncio.sleep(0, 20)\nprint('a')\nos.system('echo b')\nx + 1"),
        "a\nb\n21\n"
    );
    let traceback = run_cell(&env, "def f():\n    return x / 0\nf()");
    assert!(traceback.contains("return x / 0"), "{traceback}");
    assert!(traceback.contains("ZeroDivisionError"), "{traceback}");
    assert!(!traceback.contains("evaluate"), "{traceback}");
    assert!(run_cell(&env, "print('y' * 5_000_000)").len() < 30_000);
    assert_eq!(run_cell(&env, "await asyncio.sleep(0, x)"), "20\n");
}

#[test]
fn cells_are_sandboxed_and_a_permission_change_restarts_the_interpreter() {
    if !check_python() || !check_prerequisite("kernel sandbox", can_confine()) {
        return;
    }
    let env = create_env_with_session();
    run_cell(&env, "import os");
    assert!(run_cell(&env, "open(os.path.expanduser('~/out'), 'w')").contains("PermissionError"));
    env.send_and_wait("s", "/permissions read-only");
    assert!(run_cell(&env, "open('in', 'w')").contains("variables are gone"));
    assert!(!env.project.join("in").exists());
}

#[test]
fn an_interrupt_keeps_the_variables() {
    if !check_python() {
        return;
    }
    let env = create_env_with_session();
    env.model.enqueue_replies([Reply::tool_call(
        "python",
        json!({ "code": "x = 1\nopen('began', 'w')\nwhile True: pass" }),
    )]);
    env.run_ok(&["send", "s", "go"]);
    wait_until("the cell", || env.project.join("began").exists().then_some(()));
    env.run_ok(&["interrupt", "s"]);
    env.run_ok(&["wait", "s"]);
    assert_eq!(run_cell(&env, "x"), "1\n");
}

#[test]
fn a_timeout_keeps_the_variables() {
    if !check_python() {
        return;
    }
    let env = create_env_with_session();
    run_cell(&env, "x = 1");
    assert!(
        get_entry_text(&call_tool(&env, "python", json!({ "code": "while True: pass", "timeout": 0.2 })))
            .contains("Timed out")
    );
    assert_eq!(run_cell(&env, "x"), "1\n");
}

#[test]
fn the_loss_of_variables_is_reported_after_a_daemon_or_interpreter_exit() {
    if !check_python() {
        return;
    }
    let env = create_env_with_session();
    run_cell(&env, "x = 1");
    env.kill_daemon();
    assert!(run_cell(&env, "x").contains("NameError"));
    assert!(env.model.take_requests().pop().unwrap().as_text().contains("variables are gone"));
    assert!(run_cell(&env, "import os; os._exit(1)").contains("variables are gone"));
}

#[test]
fn the_projects_virtual_environment_is_used_and_figures_are_returned_as_images() {
    let venv_path = std::env::var_os("INTEROP_VENV");
    if !check_prerequisite("INTEROP_VENV", venv_path.is_some()) {
        return;
    }
    let env = create_env_with_session();
    std::os::unix::fs::symlink(venv_path.unwrap(), env.project.join(".venv")).unwrap();
    let result = call_tool(&env, "python", json!({ "code": "import matplotlib.pyplot as plt\nplt.plot([1, 2]);" }));
    assert!(result["images"][0]["data"].as_str().is_some_and(|png| png.starts_with("iVBOR")), "{result}");
}

#[test]
fn the_tool_is_not_offered_without_python() {
    let mut env = TestEnvironment::with_model(AGENT);
    env.variables.insert("PATH".into(), "/nowhere".into());
    env.run_ok(&["new", "--name", "s"]);
    assert!(!env.send_and_wait("s", "/tools").contains("python"));
}
