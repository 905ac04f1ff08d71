//! Refs, the index and objects.

use agentd_checkpoint::{ExternalGit, Project};

use crate::fixture::{Fixture, read_git_state, read_tree};

const REPOSITORY: &str = "git init -qb main; echo 1 > a; git add a; git commit -qm one; echo 2 > a; git commit -qam two
    git branch side; echo staged > b; git add b; echo dirty >> a; echo untracked > c";
const PRUNE: &str = "git reflog expire --expire=now --all; git gc -q --prune=now";

#[test]
fn a_hard_reset_and_clean_are_undone() {
    let record = Fixture::new(REPOSITORY).assert_undo_restores("git reset -q --hard HEAD~; git clean -qfd");
    assert_eq!(record.summary.file_count, 3);
    assert!(record.summary.has_git_changes);
}

#[test]
fn a_deleted_git_directory_is_restored_with_its_packed_refs() {
    Fixture::new(&format!("{REPOSITORY}; git tag -am t t; git gc -q")).assert_undo_restores("rm -rf .git");
}

#[test]
fn a_new_repository_is_removed() {
    Fixture::new("echo a > a").assert_undo_restores("git init -q; git add a; git commit -qm a; git gc -q");
}

#[test]
fn a_packed_new_branch_is_removed() {
    Fixture::new(REPOSITORY).assert_undo_restores("git checkout -qb topic/x; git commit -qam three; git gc -q");
}

#[test]
fn commits_that_were_pruned_after_the_turn_are_restored() {
    let fixture = Fixture::new(REPOSITORY);
    let expected = read_git_state(&fixture.project.root);
    let record = fixture.run_turn("git branch -qD side; git reset -q --hard HEAD~");
    fixture.run(PRUNE);
    fixture.revert(&record, false).unwrap();
    assert_eq!(read_git_state(&fixture.project.root), expected);
}

#[test]
fn a_branch_with_later_commits_stays_even_with_force() {
    let fixture = Fixture::new(REPOSITORY);
    let record = fixture.run_turn("echo agent > d; git add d; git commit -qm agent");
    fixture.run("git commit -qam user");
    let outcome = fixture.revert(&record, true).unwrap();
    assert!(outcome.warnings[0].contains("refs/heads/main"), "{outcome:?}");
    assert_eq!(fixture.run("git log -1 --format=%s; git status -s d"), "user\n D d\n");
}

#[test]
fn entries_that_the_user_staged_later_stay_in_the_index() {
    let fixture = Fixture::new(REPOSITORY);
    let record = fixture.run_turn("git add a");
    fixture.run("git add c");
    fixture.revert(&record, false).unwrap();
    assert_eq!(fixture.run("git status -s"), " M a\nA  b\nA  c\n");
}

#[test]
fn a_checkpoint_alters_nothing_in_the_repository_and_runs_no_filter() {
    let fixture = Fixture::new(REPOSITORY);
    fixture.run("git config filter.x.clean 'touch ../ran'; git config core.fsmonitor 'touch ../ran'; echo '* filter=x' > .gitattributes");
    let git_directory = fixture.project.root.join(".git/.");
    let expected = read_tree(&git_directory);
    fixture.run_turn("echo more >> a");
    assert_eq!(read_tree(&git_directory), expected);
    assert!(!fixture.directory.path().join("ran").exists());
}

#[test]
fn a_linked_worktree_reverts_its_own_branch_and_no_other() {
    let mut fixture = Fixture::new(&format!("{REPOSITORY}; git worktree add -qb agentd/w ../linked"));
    let common_directory = fixture.project.root.join(".git");
    let git = ExternalGit { private_directory: common_directory.join("worktrees/linked"), common_directory };
    fixture.project = Project { root: fixture.project.root.with_file_name("linked"), external_git: Some(git) };
    let record = fixture.run_turn("echo 3 > a; git commit -qam agent; git -C ../project commit -qm user");
    fixture.revert(&record, false).unwrap();
    assert_eq!(fixture.run("git status -s; git log -1 --format=%s; git log -1 --format=%s main"), "two\nuser\n");
}
