//! The removal of checkouts and refs.

use std::fs;

use agentd_testkit::{Reply, wait_until};

use super::{
    create_repository_env, create_worktree_session, list_worktrees, run_bash, run_in_project, run_script,
    set_default_command, wait_for_removal,
};

#[test]
fn an_unchanged_worktree_is_removed_when_its_session_stops_and_restored_when_it_resumes() {
    let env = create_repository_env();
    let root = create_worktree_session(&env, "s");
    run_bash(&env, "mkdir -p build/cache && touch build/cache/product && chmod 500 build/cache");
    env.run_ok(&["stop", "s"]);
    wait_for_removal(&root);
    assert_eq!(run_in_project(&env, "git branch; git worktree list | wc -l"), "* main\n1");
    assert_eq!(run_bash(&env, "git branch --show-current; git status --short").trim(), "agentd/s");
    env.run_ok(&["rm", "s"]);
    wait_until("the record's removal", || list_worktrees(&env).is_empty().then_some(()));
    assert_eq!(run_in_project(&env, "git for-each-ref --format='%(refname)'"), "refs/heads/main");
}

#[test]
fn the_worktree_of_a_run_without_changes_is_removed() {
    let env = create_repository_env();
    set_default_command(&env, "true");
    let job_id = env.create_job(&["--every", "1h", "--fresh", "--worktree", "go"]);
    assert_eq!(env.run_job(&job_id)["status"], "completed");
    wait_for_removal(&env.home.join(format!("worktrees/job-{job_id}-1")));
}

#[test]
fn a_worktree_with_changes_stays_until_its_session_is_removed_and_its_work_stays_after() {
    let env = create_repository_env();
    let root = create_worktree_session(&env, "s");
    let unchanged_root = create_worktree_session(&env, "unchanged");
    run_bash(&env, "echo agent > added");
    env.run_ok(&["stop", "s"]);
    // Requests are handled in order, so this removal shows that the first worktree has been inspected.
    env.run_ok(&["stop", "unchanged"]);
    wait_for_removal(&unchanged_root);
    assert!(root.join("added").exists());
    env.run_ok(&["rm", "s"]);
    wait_for_removal(&root);
    env.run_ok(&["apply", "s"]);
    assert_eq!(env.read_file("added"), "agent\n");
}

#[test]
fn a_checkout_stays_while_another_session_runs_in_it() {
    let env = create_repository_env();
    let root = create_worktree_session(&env, "s");
    let unchanged_root = create_worktree_session(&env, "unchanged");
    env.run_ok(&["fork", "s", "--name", "fork"]);
    env.model.enqueue_replies([Reply::hanging()]);
    env.run_ok(&["send", "fork", "go"]);
    env.model.wait_for_request(0);
    env.run_ok(&["rm", "s"]);
    env.run_ok(&["stop", "unchanged"]);
    wait_for_removal(&unchanged_root);
    assert!(root.join("old").exists());
    env.run_ok(&["stop", "fork"]);
    wait_for_removal(&root);
}

#[test]
fn a_checkout_with_a_nested_repository_is_not_removed() {
    let env = create_repository_env();
    let root = create_worktree_session(&env, "s");
    run_bash(&env, "git init -q nested && touch nested/work added");
    assert!(env.run_command(&["apply", "s"]).stderr.contains("nested/ is another git repository"));
    assert!(env.run_expecting_failure(&["discard", "s"]).contains("another git repository"));
    assert!(root.join("nested/work").exists());
}

#[test]
fn the_least_recently_used_checkout_is_removed_beyond_the_limit() {
    let env = create_repository_env();
    let root = create_worktree_session(&env, "s");
    run_bash(&env, "echo agent > added");
    let roots = Vec::from_iter((0..20).map(|index| create_worktree_session(&env, &format!("s{index}"))));
    wait_for_removal(&root);
    assert!(roots.iter().all(|root| root.exists()));
    assert_eq!(run_bash(&env, "cat added").trim(), "agent");
}

#[test]
fn a_checkout_that_the_user_deleted_is_restored_from_its_branch() {
    let env = create_repository_env();
    let root = create_worktree_session(&env, "s");
    run_bash(&env, "echo agent > old && git commit -qam edit");
    env.terminate_daemon();
    fs::remove_dir_all(&root).unwrap();
    assert_eq!(run_bash(&env, "cat old; git status --short").trim(), "agent");
}

#[test]
fn undo_restores_a_removed_checkout_before_it_reverts_a_turn() {
    let env = create_repository_env();
    create_worktree_session(&env, "s");
    run_bash(&env, "echo first > added");
    run_bash(&env, "echo second > added");
    env.run_ok(&["discard", "s"]);
    env.run_ok(&["undo", "s"]);
    env.run_ok(&["apply", "s"]);
    assert_eq!(env.read_file("added"), "first\n");
}

#[cfg(target_os = "linux")]
#[test]
fn old_refs_expire_only_if_their_work_is_applied_or_discarded() {
    let env = create_repository_env();
    let mut faults = agentd_testkit::FaultInjector::new(&env);
    faults.restart_daemon();
    for name in ["applied", "discarded", "unapplied"] {
        let root = create_worktree_session(&env, name);
        run_script(&env, &root, &format!("touch {name}; git add -A; git commit -qm work"));
        env.run_ok(&["rm", name]);
        wait_for_removal(&root);
    }
    env.run_ok(&["apply", "applied"]);
    env.run_ok(&["discard", "discarded"]);
    env.terminate_daemon();
    faults.set_clock(jiff::Timestamp::now().as_second() + 15 * 24 * 3600);
    faults.restart_daemon();
    wait_until("the expiry", || (list_worktrees(&env).len() == 1).then_some(()));
    assert_eq!(
        run_in_project(&env, "git for-each-ref --format='%(refname)'"),
        "refs/agentd/worktrees/unapplied\nrefs/heads/agentd/unapplied\nrefs/heads/main"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn work_survives_a_kill_at_every_sync_of_creation_discard_restoration_and_apply() {
    let env = create_repository_env();
    let mut faults = agentd_testkit::FaultInjector::new(&env);
    for operation in ["new", "discard", "send", "apply"] {
        for sync_count in 1.. {
            let name = &format!("{operation}{sync_count}");
            let root = env.home.join("worktrees").join(name);
            let write_work = format!("echo work > {name}; echo work > {name}-copy");
            faults.restart_daemon();
            let pid = env.read_daemon_pid();
            if operation != "new" {
                create_worktree_session(&env, name);
                run_script(&env, &root, &write_work);
            }
            if operation == "send" {
                env.run_ok(&["discard", name]);
            }
            faults.kill_at_sync(sync_count);
            let output = env.run_command(&match operation {
                "new" => vec!["new", "--worktree", "--name", name],
                "send" => vec!["send", name, "/name"],
                _ => vec![operation, name],
            });
            faults.kill_at_sync(0);
            let has_survived = output.code == 0 && env.read_daemon_pid() == pid;

            faults.restart_daemon();
            if !env.get_session(name).is_null() {
                env.send_and_wait(name, "/name");
                if operation == "new" {
                    run_script(&env, &root, &write_work);
                }
                assert_eq!(run_script(&env, &root, "git status --short"), format!("?? {name}\n?? {name}-copy"));
                assert_eq!(env.project.join(name).exists(), env.project.join(format!("{name}-copy")).exists());
                env.run_ok(&["apply", name]);
                assert_eq!(run_in_project(&env, &format!("cat {name} {name}-copy")), "work\nwork");
                env.run_ok(&["rm", name]);
            }
            wait_for_removal(&root);
            if has_survived {
                assert!(sync_count > 1, "{operation} made no sync call");
                break;
            }
        }
    }
    assert_eq!(run_in_project(&env, "git fsck --no-dangling; git branch; git worktree list | wc -l"), "* main\n1");
}
