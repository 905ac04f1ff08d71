//! Help, completions and man pages.

use agentd_testkit::{TestEnvironment, check_prerequisite};

use crate::AGENT;

#[test]
fn every_command_has_an_example_a_completion_and_a_man_page() {
    let env = TestEnvironment::new(AGENT);
    env.run_ok(&["man", "man"]);
    let completions = env.run_ok(&["completions", "fish"]);
    let mut commands = vec![Vec::<String>::new()];
    let mut command_count = 0;
    while let Some(words) = commands.pop() {
        let help = env.run_ok(&Vec::from_iter(words.iter().map(String::as_str).chain(["--help"])));
        assert!(help.contains("\nExample"), "{help}");
        assert!(words.iter().all(|word| completions.contains(word)), "{help}");
        let page_name = [&["agent".into()], &words[..]].concat().join("-").replace("agent-daemon", "agentd");
        assert!(env.read_file(format!("man/{page_name}.1")).contains("Example"));
        let subcommands = help
            .lines()
            .skip_while(|line| *line != "Commands:")
            .skip(1)
            .map_while(|line| line.split_whitespace().next());
        commands.extend(subcommands.filter(|name| *name != "help").map(|name| [&words[..], &[name.into()]].concat()));
        command_count += 1;
    }
    assert!(command_count > 60, "{command_count}");
    assert!(env.read_daemon_pid().is_none(), "{command_count}");
}

#[test]
fn the_python_client_lists_sends_and_follows() {
    let virtual_environment = std::env::var("INTEROP_VENV");
    if !check_prerequisite("INTEROP_VENV", virtual_environment.is_ok()) {
        return;
    }
    let python_path = format!("{}/bin/python", virtual_environment.unwrap());
    let env = crate::create_env_with_session();
    let repository_root = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    env.model.enqueue_replies([agentd_testkit::Reply::text("Hello to you.")]);
    let script = r#"set -e; export PYTHONPATH=.
        "$0" -m grpc_tools.protoc -I "$1/proto" --python_out=. --grpc_python_out=. "$1"/proto/agentd/v1/*.proto
        "$0" "$1/examples/client.py" "$AGENTD_HOME/agentd.sock"
        "$0" "$1/examples/client.py" "$AGENTD_HOME/agentd.sock" s Hello"#;
    let output = env.build_program_command("sh").args(["-c", script, &python_path, repository_root]).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "s idle 0\nHello to you.\n", "{output:?}");
}
