//! `read`, `write`, `edit`, `grep` and `find`.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::json;

use crate::{call_tool, create_env_with_session, get_entry_text};

#[test]
fn edit_keeps_line_endings_bom_mode_and_symlinks() {
    let env = create_env_with_session();
    let target_path = env.project.join("real.sh");
    let link_path = env.project.join("link.sh");
    env.write_file("real.sh", "\u{feff}one\r\ntwo\r\nthree");
    fs::set_permissions(&target_path, Permissions::from_mode(0o751)).unwrap();
    symlink("real.sh", &link_path).unwrap();
    let edits = json!([{ "oldText": "three", "newText": "3" }, { "oldText": "one\ntwo", "newText": "1\n2" }]);
    let result = call_tool(&env, "edit", json!({ "path": "link.sh", "edits": edits }));
    assert!(result["details"]["diff"].as_str().unwrap().contains("+3"), "{result}");
    assert_eq!(env.read_file("real.sh"), "\u{feff}1\r\n2\r\n3");
    assert!(link_path.is_symlink());
    assert_eq!(target_path.metadata().unwrap().permissions().mode() & 0o777, 0o751);
}

#[test]
fn edit_applies_all_or_none() {
    let env = create_env_with_session();
    env.write_file("f", "a b b");
    for (old_text, expected_cause) in [("b", "more than once"), ("c", "not in the file")] {
        let edits = json!([{ "oldText": "a", "newText": "x" }, { "oldText": old_text, "newText": "y" }]);
        assert!(
            get_entry_text(&call_tool(&env, "edit", json!({ "path": "f", "edits": edits }))).contains(expected_cause)
        );
        assert_eq!(env.read_file("f"), "a b b");
    }
}

#[test]
fn write_creates_directories_and_read_paginates() {
    let env = create_env_with_session();
    let content: String = (1..=5000).map(|line| format!("{line}\n")).collect();
    call_tool(&env, "write", json!({ "path": "deep/er/n.txt", "content": content }));
    assert_eq!(env.read_file("deep/er/n.txt"), content);
    assert!(get_entry_text(&call_tool(&env, "read", json!({ "path": "deep/er/n.txt" }))).ends_with("offset=2001.]"));
    assert_eq!(get_entry_text(&call_tool(&env, "read", json!({ "path": "deep/er/n.txt", "offset": 5000 }))), "5000\n");
}

#[test]
fn write_shows_a_diff_in_its_details_and_in_the_client() {
    let env = create_env_with_session();
    let created = call_tool(&env, "write", json!({ "path": "f", "content": "kept\nold\n" }));
    assert_eq!(created["details"]["diff"], "@@ -0,0 +1,2 @@\n+kept\n+old\n");
    let replaced = call_tool(&env, "write", json!({ "path": "f", "content": "kept\nnew\n" }));
    assert_eq!(replaced["details"]["diff"], "@@ -1,2 +1,2 @@\n kept\n-old\n+new\n");
    env.spawn_terminal(&["attach", "s"]).wait_for_text("   kept\n  -old\n  +new\n");
}

#[cfg(target_os = "linux")]
#[test]
fn editing_a_large_file_of_short_lines_takes_a_small_multiple_of_its_size() {
    const FILE_BYTES: usize = 60_000_000;
    let env = create_env_with_session();
    let status_path = format!("/proc/{}/status", env.read_daemon_pid().unwrap());
    let read_peak_bytes = || {
        let status = fs::read_to_string(&status_path).unwrap();
        let value = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        value.parse::<usize>().unwrap() * 1024
    };
    let baseline_bytes = read_peak_bytes();
    // CRLF needs a normalized copy, and an edit at each end leaves no common prefix or suffix.
    let line_count = FILE_BYTES / 10;
    env.write_file("large", format!("first\r\n{}last\r\n", "12345678\r\n".repeat(line_count)));
    let edits = json!([{ "oldText": "first", "newText": "1" }, { "oldText": "last", "newText": "2" }]);
    let result = call_tool(&env, "edit", json!({ "path": "large", "edits": edits }));
    let expected_hunk = format!("@@ -{line_count},3 +{line_count},3 @@\n 12345678\r\n 12345678\r\n-last\r\n+2\r\n");
    assert!(result["details"]["diff"].as_str().unwrap().ends_with(&expected_hunk), "{result}");
    let growth_bytes = read_peak_bytes() - baseline_bytes;
    println!("peak memory grew by {growth_bytes} bytes from {baseline_bytes}");
    assert!(growth_bytes < FILE_BYTES * 3);
}

#[test]
fn read_rejects_a_device_file() {
    let env = create_env_with_session();
    assert!(get_entry_text(&call_tool(&env, "read", json!({ "path": "/dev/zero" }))).contains("not a regular file"));
}

#[test]
fn grep_and_find_skip_what_git_ignores() {
    let env = create_env_with_session();
    for (path, content) in [
        (".git/HEAD", "needle"),
        (".gitignore", "built/"),
        ("built/a.rs", "needle"),
        ("src/a.rs", "hay\nneedle"),
        ("b.md", "hay"),
    ] {
        env.write_file(path, content);
    }
    assert_eq!(get_entry_text(&call_tool(&env, "grep", json!({ "pattern": "ne+dle" }))).trim(), "src/a.rs:2:needle");
    assert_eq!(get_entry_text(&call_tool(&env, "find", json!({ "pattern": "*.rs" }))).trim(), "src/a.rs");
    assert_eq!(call_tool(&env, "grep", json!({ "pattern": "(" }))["isError"], true);
}

#[test]
fn a_session_whose_directory_was_deleted_is_blocked_until_cd() {
    let env = create_env_with_session();
    env.model.set_default_reply(|_| agentd_testkit::Reply::text("ok"));
    env.write_file("sub/f", "");
    env.send_and_wait("s", "/cd sub");
    fs::remove_dir_all(env.project.join("sub")).unwrap();
    assert!(env.run_expecting_failure(&["send", "s", "work", "--wait"]).contains("has gone"));
    assert_eq!(env.get_session("s")["status"], "parked");
    env.send_and_wait("s", &format!("/cd {}", env.project.display()));
    assert_eq!(env.model.wait_for_request(0).last_message(), "user: work");
}
