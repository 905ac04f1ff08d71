//! Replacing a file preserves its metadata, and a crash leaves no temporary file.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use agentd_testkit::{FaultInjector, Reply, TestEnvironment, check_prerequisite};
use rustix::fs::XattrFlags;
use serde_json::json;

use crate::{AGENT, call_tool, create_env_with_session};

const ACCESS_ACL: &str = "system.posix_acl_access";

/// Changes `old` to `middle` with `edit`, and then to `new` with `write`.
fn edit_and_write_file(env: &TestEnvironment, path: &str) {
    call_tool(env, "read", json!({ "path": path }));
    call_tool(env, "edit", json!({ "path": path, "edits": [{ "oldText": "old", "newText": "middle" }] }));
    assert_eq!(env.read_file(path), "middle");
    call_tool(env, "write", json!({ "path": path, "content": "new" }));
    assert_eq!(env.read_file(path), "new");
}

fn read_attribute(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 256];
    let length = rustix::fs::getxattr(path, name, &mut value[..]).ok()?;
    Some(value[..length].to_vec())
}

#[test]
fn an_atomic_replacement_keeps_the_mode_the_owner_and_extended_attributes() {
    let env = create_env_with_session();
    let path = env.project.join("f");
    env.write_file("f", "old");
    let set_attribute = |name, value| rustix::fs::setxattr(&path, name, value, XattrFlags::empty()).is_ok();
    if !check_prerequisite("extended attributes", set_attribute("user.tag", b"red") && set_attribute("user.empty", b""))
    {
        return;
    }
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(&path, Some(1234), Some(5678)).unwrap();
    }
    fs::set_permissions(&path, Permissions::from_mode(0o4751)).unwrap();
    let old_file = fs::File::open(&path).unwrap();
    let old_metadata = old_file.metadata().unwrap();
    edit_and_write_file(&env, "f");
    let metadata = path.metadata().unwrap();
    assert_eq!(std::io::read_to_string(old_file).unwrap(), "old");
    assert_eq!(metadata.mode(), old_metadata.mode());
    assert_eq!((metadata.uid(), metadata.gid()), (old_metadata.uid(), old_metadata.gid()));
    assert_eq!(read_attribute(&path, "user.tag").unwrap(), b"red");
    assert_eq!(read_attribute(&path, "user.empty").unwrap(), b"");
}

#[test]
fn a_replacement_keeps_its_own_acl_and_does_not_inherit_the_default_acl() {
    // The kernel's format: a version, then the tag, permissions and id of each entry.
    let encode_acl = |user_id: u32| {
        let entries = [(1_u16, 6_u16, !0), (2, 4, user_id), (4, 4, !0), (16, 4, !0), (32, 0, !0)];
        let mut acl = 2_u32.to_le_bytes().to_vec();
        for (tag, permissions, id) in entries {
            acl.extend([&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat());
        }
        acl
    };
    let env = create_env_with_session();
    env.write_file("with-acl", "old");
    env.write_file("without-acl", "old");
    let set_acl =
        |path: &Path, name, user_id| rustix::fs::setxattr(path, name, &encode_acl(user_id), XattrFlags::empty());
    if !check_prerequisite("POSIX ACLs", set_acl(&env.project, "system.posix_acl_default", 1234).is_ok()) {
        return;
    }
    set_acl(&env.project.join("with-acl"), ACCESS_ACL, 5678).unwrap();
    for (path, expected_acl) in [("with-acl", Some(encode_acl(5678))), ("without-acl", None)] {
        edit_and_write_file(&env, path);
        assert_eq!(read_attribute(&env.project.join(path), ACCESS_ACL), expected_acl);
    }
}

#[test]
fn hard_links_stay_linked() {
    let env = create_env_with_session();
    env.write_file("f", "old");
    fs::hard_link(env.project.join("f"), env.project.join("link")).unwrap();
    edit_and_write_file(&env, "f");
    assert_eq!(env.read_file("link"), "new");
}

#[test]
fn a_kill_at_any_sync_leaves_complete_files_and_no_temporary_file() {
    for sync_count in 1.. {
        let env = TestEnvironment::with_model(AGENT);
        let mut injector = FaultInjector::new(&env);
        injector.restart_daemon();
        env.run_ok(&["new", "--name", "s"]);
        env.write_file("files/edited", "old");
        let calls = [
            ("write", json!({ "path": "files/created", "content": "new" })),
            ("edit", json!({ "path": "files/edited", "edits": [{ "oldText": "old", "newText": "new" }] })),
        ];
        env.model.enqueue_replies([Reply::tool_calls(calls), Reply::text("done")]);
        injector.kill_at_sync(sync_count);
        env.run_command(&["send", "s", "go", "--wait"]);
        for entry in env.project.join("files").read_dir().unwrap() {
            let path = entry.unwrap().path();
            let file = (path.file_name().unwrap().to_str().unwrap(), &*env.read_file(&path));
            assert!(matches!(file, ("created", "new") | ("edited", "old" | "new")), "sync {sync_count}: {file:?}");
        }
        if env.read_file("files/edited") == "new" {
            // The syncs of the created file, its directory and the edited file precede the rename.
            assert!(sync_count > 3);
            break;
        }
        assert!(sync_count < 100, "the edit never applied");
    }
}
