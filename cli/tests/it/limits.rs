//! Input that exceeds a limit is rejected and has no other effect.

use std::os::unix::net::UnixStream;

use agentd_testkit::{check_prerequisite, wait_until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;

use crate::{call_tool, create_env_with_session, get_entry_text};

#[test]
fn a_client_over_the_connection_limit_is_rejected_and_status_still_responds() {
    let limit = getrlimit(Resource::Nofile);
    if !check_prerequisite("a hard limit of 4096 open files", limit.maximum.is_none_or(|maximum| maximum >= 4096)) {
        return;
    }
    let env = create_env_with_session();
    setrlimit(Resource::Nofile, Rlimit { current: Some(limit.maximum.unwrap_or(u64::MAX).min(10_240)), ..limit })
        .unwrap();
    let open_connection = |_| wait_until("a connection", || UnixStream::connect(env.home.join("agentd.sock")).ok());
    let connections = Vec::from_iter((0..2000).map(open_connection));
    let stderr = wait_until("a refusal", || Some(env.run_command(&["list"])).filter(|output| output.code == 1)).stderr;
    assert!(stderr.contains("2000 clients"), "{stderr}");
    assert!(env.run_ok(&["status"]).contains("running"), "{stderr}");
    drop(connections);
    wait_until("a free connection slot", || (env.run_command(&["list"]).code == 0).then_some(()));
}

#[test]
fn arguments_that_are_nested_too_deep_do_not_run_or_damage_the_transcript() {
    let env = create_env_with_session();
    let nested_value = (0..125).fold(json!(1), |inner, _| json!([inner]));
    assert!(get_entry_text(&call_tool(&env, "bash", json!({ "command": nested_value }))).contains("100 levels"));
    env.kill_daemon();
    assert!(env.send_and_wait("s", "/name").contains("named s"));
}
