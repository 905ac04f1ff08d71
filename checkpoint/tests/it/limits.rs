//! Size, retention and deduplication.

use std::time::Duration;

use agentd_checkpoint::Error;

use crate::fixture::Fixture;

const REWRITE: &str = "head -c 100000 /dev/urandom > data";

fn create_small_store() -> Fixture {
    let mut fixture = Fixture::new(REWRITE);
    fixture.limits.max_bytes = 1_000_000;
    fixture
}

#[test]
fn a_small_edit_of_a_large_file_stores_little() {
    let fixture = Fixture::new("head -c 2000000 /dev/urandom > data");
    fixture.run_turn("echo first >> data");
    let initial_bytes = fixture.store.get_used_bytes();
    fixture.run_turn("{ echo inserted; cat data; } > copy; mv copy data");
    assert!(fixture.store.get_used_bytes() - initial_bytes < 140_000);
}

#[test]
fn old_records_are_evicted_but_an_unseen_one_can_still_be_undone() {
    let fixture = create_small_store();
    fixture.run("echo precious > notes");
    fixture.run_call("rm notes");
    let unseen = fixture.end_turn(false).unwrap();
    for _ in 0..30 {
        let record = fixture.run_turn(REWRITE);
        assert_eq!(record.summary.file_count, 1);
        assert!(fixture.store.get_used_bytes() < 1_150_000);
    }
    assert!(fixture.store.list_records(|_| true).unwrap().len() < 12);
    fixture.revert(&unseen, false).unwrap();
    assert_eq!(fixture.run("cat notes"), "precious\n");
}

#[test]
fn a_store_full_of_unseen_records_refuses_checkpoints_until_they_are_seen() {
    let fixture = create_small_store();
    let error = (0..30).find_map(|_| {
        let error = fixture.begin_call().err();
        fixture.run(REWRITE);
        fixture.end_turn(false);
        error
    });
    std::assert_matches!(error, Some(Error::StoreFull { .. }));
    fixture.store.mark_seen(|_| true).unwrap();
    fixture.assert_undo_restores(REWRITE);
}

#[test]
fn a_call_that_creates_more_than_fits_can_still_be_undone() {
    let fixture = create_small_store();
    fixture.run("echo precious > notes");
    let record = fixture.run_turn("rm notes; for n in $(seq 20); do head -c 100000 /dev/urandom > big$n; done");
    assert!(record.summary.uncovered_count > 0);
    fixture.revert(&record, false).unwrap();
    assert_eq!(fixture.run("cat notes"), "precious\n");
}

#[test]
fn a_project_over_the_limit_is_refused() {
    let fixture = create_small_store();
    fixture.run("for n in $(seq 20); do cp data copy$n; done");
    std::assert_matches!(fixture.begin_call(), Err(Error::TooLarge { .. }));
}

#[test]
fn a_file_over_a_quarter_of_the_limit_is_reported_as_omitted() {
    let fixture = create_small_store();
    fixture.run("head -c 300000 /dev/zero > large");
    fixture.begin_call().unwrap();
    assert_eq!(fixture.store.list_omitted_files(&fixture.project).unwrap(), ["large"]);
}

#[test]
fn everything_that_was_seen_goes_after_the_retention_period() {
    let mut fixture = create_small_store();
    fixture.run_turn(REWRITE);
    fixture.limits.retention = Duration::ZERO;
    fixture.store.enforce_limits(fixture.limits).unwrap();
    assert!(fixture.store.get_used_bytes() < 100);
    fixture.assert_undo_restores(REWRITE);
}
