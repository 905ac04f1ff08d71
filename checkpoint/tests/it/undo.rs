//! Conflicts, redo, apply and patches.

use agentd_checkpoint::{Author, Error, FileUpdate, FileVersion, PatchDetail, Progress};

use crate::fixture::{Fixture, read_tree};

fn build_version(text: &str) -> FileVersion {
    FileVersion::File { bytes: text.into(), is_executable: false }
}

#[test]
fn a_conflict_changes_nothing_and_names_the_file() {
    let fixture = Fixture::new("echo one > a; echo one > b");
    let record = fixture.run_turn("echo agent > a; echo agent > b");
    fixture.run("echo user > b");
    std::assert_matches!(fixture.revert(&record, false), Err(Error::Conflict(paths)) if paths == ["b"]);
    assert_eq!(fixture.run("cat a b"), "agent\nuser\n");
}

#[test]
fn a_redo_restores_the_edit_that_force_overwrote() {
    let fixture = Fixture::new("echo one > a");
    let record = fixture.run_turn("echo agent > a");
    fixture.run("echo user > a");
    let undo = fixture.revert(&record, true).unwrap();
    assert_eq!(fixture.run("cat a"), "one\n");
    fixture.revert(&undo.record, false).unwrap();
    assert_eq!(fixture.run("cat a"), "user\n");
}

#[test]
fn a_created_directory_stays_if_the_user_has_added_to_it() {
    let fixture = Fixture::new("");
    let record = fixture.run_turn("mkdir new; echo a > new/agent");
    fixture.run("echo b > new/user");
    fixture.revert(&record, false).unwrap();
    assert_eq!(fixture.run("ls new"), "user\n");
}

#[test]
fn an_undo_does_not_write_through_a_directory_that_became_a_symbolic_link() {
    let fixture = Fixture::new("mkdir sub ../outside; echo a > sub/a");
    let record = fixture.run_turn("rm sub/a");
    fixture.run("rmdir sub; ln -s ../outside sub");
    std::assert_matches!(fixture.revert(&record, false), Err(Error::Conflict(_)));
    fixture.revert(&record, true).unwrap();
    assert_eq!(fixture.run("ls ../outside; cat sub/a"), "a\n");
}

#[test]
fn an_apply_merges_with_local_edits_and_can_be_undone() {
    let fixture = Fixture::new("printf 'user\\n2\\n3\\n' > a; mkdir old; echo x > old/x");
    let expected = read_tree(&fixture.project.root);
    let updates = vec![
        FileUpdate { path: "a".into(), base: build_version("1\n2\n3\n"), result: build_version("1\n2\nagent\n") },
        FileUpdate { path: "old/x".into(), base: build_version("x\n"), result: FileVersion::Absent },
        FileUpdate { path: "new/y".into(), base: FileVersion::Absent, result: build_version("y\n") },
    ];
    let outcome =
        fixture.store.apply(&fixture.project, updates, "label".into(), &fixture.author, false, fixture.limits);
    assert_eq!(fixture.run("cat a new/y; ls"), "user\n2\nagent\ny\na\nnew\n");
    fixture.revert(&outcome.unwrap().record, false).unwrap();
    assert_eq!(read_tree(&fixture.project.root), expected);
}

#[test]
fn an_apply_refuses_a_path_outside_the_project_or_inside_git() {
    let fixture = Fixture::new("");
    for path in ["../x", "/x", ".git/hooks/pre-commit"] {
        let updates = vec![FileUpdate { path: path.into(), base: FileVersion::Absent, result: build_version("x") }];
        let result =
            fixture.store.apply(&fixture.project, updates, String::new(), &fixture.author, true, fixture.limits);
        std::assert_matches!(result, Err(Error::Io { .. }), "{path}");
    }
}

#[test]
fn git_applies_the_patch_of_every_kind_of_change() {
    let fixture = Fixture::new(
        r"git init -q; seq 100 > text; printf 'a\rb\r\nc' > endings; printf '\0old' > binary; echo x > 'with space'
        echo x > gone; echo x > script; echo x > retyped; ln -s text link; printf 'caf\351\n' > latin; cp -a . ../copy",
    );
    let record = fixture.run_turn(
        r#"seq 2 101 | grep -v 50 > text; printf 'a\rB\r\nd' > endings; head -c 300 /dev/urandom >> binary; echo y > 'with space'
        rm gone retyped link; chmod +x script; ln -s text retyped; ln -s binary link; printf 'th\351\n' > latin
        touch empty; mkdir new; printf '\0' > new/binary; echo x > "$(printf 'tab\tand"é')""#,
    );
    let diff = fixture.store.build_diff(&[record], PatchDetail::Complete).unwrap();
    let patch: Vec<u8> = diff.files.into_iter().flat_map(|file| file.patch).collect();
    std::fs::write(fixture.directory.path().join("patch"), patch).unwrap();
    fixture.run("cd ../copy; git apply ../patch");
    assert_eq!(read_tree(&fixture.directory.path().join("copy")), read_tree(&fixture.project.root));
}

#[test]
fn the_diff_omits_a_user_edit_between_two_calls_on_one_file() {
    let fixture = Fixture::new("seq 9 > a");
    fixture.run_call("echo first >> a");
    fixture.run("{ echo user; cat a; } > b; mv b a");
    fixture.run_call("echo second >> a");
    let summary = fixture.end_turn(true).unwrap().summary;
    assert_eq!((summary.file_count, summary.additions, summary.deletions), (1, 2, 0));
}

#[test]
fn an_undo_restores_the_edit_that_a_forced_redo_overwrote() {
    let fixture = Fixture::new("echo one > a");
    let record = fixture.run_turn("echo agent > a");
    let undo = fixture.revert(&record, false).unwrap();
    fixture.run("echo user > a");
    fixture.revert(&undo.record, true).unwrap();
    fixture.revert(&record, false).unwrap();
    assert_eq!(fixture.run("cat a"), "user\n");
}

#[test]
fn an_undo_keeps_files_that_were_moved_in_from_uncovered_paths() {
    // The files must be older than one tick of the file system's clock.
    let fixture = Fixture::new(
        "echo build > .gitignore; mkdir build; echo 1 > build/k; echo 2 > ../outside; echo 3 > a; sleep 0.05",
    );
    let record = fixture.run_turn("mv build out; mv ../outside inside; mv a b; echo edit >> b; echo 4 > new");
    let warnings = fixture.revert(&record, false).unwrap().warnings;
    assert!(warnings.iter().any(|warning| warning.ends_with("inside, out/k")), "{warnings:?}");
    assert_eq!(fixture.run("ls; cat out/k inside a"), "a\ninside\nout\n1\n2\n3\n");
}

#[test]
fn an_undo_works_in_a_read_only_directory() {
    let fixture = Fixture::new("mkdir sub; echo old > sub/a; chmod 555 sub");
    fixture.assert_undo_restores("chmod u+w sub; echo new >> sub/a; echo b > sub/b; chmod 555 sub");
    fixture.run("chmod u+w sub");
}

#[test]
fn an_undo_restores_removed_read_permissions() {
    Fixture::new("mkdir sub; echo c > sub/c; echo a > a; echo b > b")
        .assert_undo_restores("chmod 000 sub b; echo x >> a");
}

#[test]
fn an_undo_warns_of_a_change_that_a_concurrent_command_may_have_made() {
    let fixture = Fixture::new("");
    fixture.begin_call().unwrap();
    let other = Author { session_id: "other".into(), ..Author::default() };
    fixture.store.begin_call(&fixture.project, &other, None, fixture.limits, &Progress::default()).unwrap();
    fixture.run("echo a > shared");
    fixture.store.end_call(&fixture.project, "other", fixture.limits).unwrap();
    fixture.run("echo b > own");
    let warnings = fixture.revert(&fixture.end_turn(true).unwrap(), false).unwrap().warnings;
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].ends_with("someone else's: shared"), "{warnings:?}");
}
