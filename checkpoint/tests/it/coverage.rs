//! Which changes a checkpoint sees, and to whom it attributes them.

use agentd_checkpoint::{Author, PatchDetail, Progress};

use crate::fixture::Fixture;

#[test]
fn a_call_that_changes_nothing_leaves_no_record() {
    let fixture = Fixture::new("git init -q; echo a > a; git add a; git commit -qm a");
    fixture.run_call("touch a; git status; git log");
    assert!(fixture.end_turn(true).is_none());
}

#[test]
fn a_small_ignored_file_is_covered_and_an_ignored_directory_is_reported() {
    let fixture =
        Fixture::new("printf '.env\\nbuild/\\n' > .gitignore; echo KEY=1 > .env; mkdir build; echo x > build/x");
    let record = fixture.run_turn("rm -r .env build");
    let diff = fixture.store.build_diff(std::slice::from_ref(&record), PatchDetail::None).unwrap();
    assert_eq!(diff.uncovered_paths, ["build"]);
    assert_eq!(fixture.revert(&record, false).unwrap().warnings.len(), 1);
    assert_eq!(fixture.run("cat .env"), "KEY=1\n");
}

#[test]
fn a_tracked_file_in_an_ignored_directory_is_covered() {
    let fixture = Fixture::new(
        "git init -q; echo vendor > .gitignore; mkdir vendor; echo a > vendor/a; echo b > vendor/b; git add -f vendor/a",
    );
    let record = fixture.assert_undo_restores("echo changed > vendor/a");
    assert_eq!(fixture.list_changed_paths(&record), ["vendor/a"]);
}

#[test]
fn a_turn_cannot_hide_a_deletion_by_ignoring_it() {
    let fixture = Fixture::new("mkdir data; echo a > data/a; echo b > data/b");
    fixture.run_call("echo data > .gitignore");
    fixture.run_call("rm data/a");
    fixture.revert(&fixture.end_turn(true).unwrap(), false).unwrap();
    assert_eq!(fixture.run("ls -A . data; cat data/a"), ".:\ndata\n\ndata:\na\nb\na\n");
}

#[test]
fn files_that_stop_being_ignored_are_not_treated_as_created() {
    let fixture = Fixture::new("echo modules > .gitignore; mkdir -p modules/a; echo a > modules/a/index");
    let record = fixture.assert_undo_restores("rm .gitignore");
    assert_eq!(fixture.list_changed_paths(&record), [".gitignore"]);
}

#[test]
fn a_named_file_is_covered_inside_an_ignored_directory() {
    let fixture = Fixture::new("echo build > .gitignore; mkdir build; echo old > build/a");
    let file = fixture.project.root.join("build/a");
    fixture
        .store
        .begin_call(&fixture.project, &fixture.author, Some(&file), fixture.limits, &Progress::default())
        .unwrap();
    fixture.run("echo new > build/a; echo user > other");
    fixture.revert(&fixture.end_turn(true).unwrap(), false).unwrap();
    assert_eq!(fixture.run("cat build/a other"), "old\nuser\n");
}

#[test]
fn a_file_that_another_session_writes_by_name_is_not_attributed_to_a_running_command() {
    let fixture = Fixture::new("");
    fixture.begin_call().unwrap();
    let other = Author { session_id: "other".into(), ..Author::default() };
    let file = fixture.project.root.join("theirs");
    fixture.store.begin_call(&fixture.project, &other, Some(&file), fixture.limits, &Progress::default()).unwrap();
    fixture.run("echo a > theirs; echo b > ours");
    fixture.store.end_call(&fixture.project, "other", fixture.limits).unwrap();
    assert_eq!(fixture.list_changed_paths(&fixture.end_turn(true).unwrap()), ["ours"]);
}

#[test]
fn a_rewrite_with_the_same_size_and_modification_time_is_seen() {
    let mut fixture = Fixture::new("echo one > a; touch -t 202001010000 a");
    fixture.begin_call().unwrap();
    fixture.run("echo two > a; touch -t 202001010000 a");
    fixture.reopen();
    assert_eq!(fixture.list_changed_paths(&fixture.end_turn(true).unwrap()), ["a"]);
}

#[test]
fn a_write_through_a_hard_link_outside_the_project_is_seen() {
    let fixture = Fixture::new("echo one > a; ln a ../outside");
    fixture.assert_undo_restores("echo two >> ../outside");
}

#[test]
fn changes_are_seen_after_the_event_queue_overflows() {
    let fixture = Fixture::new("touch a b; mkdir later; echo old > later/c");
    fixture.begin_call().unwrap();
    let queue_length = std::fs::read_to_string("/proc/sys/fs/inotify/max_queued_events")
        .map_or(0, |text| text.trim().parse().unwrap());
    for index in 0..=queue_length {
        std::fs::File::options().write(true).open(fixture.project.root.join(["a", "b"][index % 2])).unwrap();
    }
    fixture.run("echo new > later/c");
    assert_eq!(fixture.list_changed_paths(&fixture.end_turn(true).unwrap()), ["later/c"]);
}

#[test]
fn a_deleted_project_is_restored() {
    let fixture = Fixture::new("git init -q; mkdir src; echo a > src/a; git add .; git commit -qm a");
    fixture.assert_undo_restores("rm -rf \"$PWD\"");
}

#[test]
fn a_torn_end_of_each_store_file_loses_nothing() {
    let mut fixture = Fixture::new("echo one > a");
    let record = fixture.run_turn("echo two > a");
    fixture.run("for file in $(find ../store -type f); do printf 'torn' >> $file; done");
    fixture.reopen();
    fixture.revert(&record, false).unwrap();
    assert_eq!(fixture.run("cat a"), "one\n");
}
