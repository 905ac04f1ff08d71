use std::fs;

use super::*;
use crate::conversation::Conversation;
use crate::{Level, Outcome, Prompt, PromptOrigin, Section};

fn create_notice(text: String) -> EntryKind {
    EntryKind::Notice { level: Level::Info, text, choices: Vec::new() }
}

fn write_transcript(path: &Path, bodies: impl IntoIterator<Item = EntryKind>) -> Vec<Entry> {
    let (mut transcript, _) = Transcript::open(path).unwrap();
    let bodies = [EntryKind::Session { version: VERSION }].into_iter().chain(bodies);
    bodies.map(|body| transcript.append(body).unwrap()).collect()
}

#[test]
fn a_file_truncated_at_any_byte_keeps_complete_lines_and_quarantines_the_remainder() {
    let directory = tempfile::tempdir().unwrap();
    let complete_path = directory.path().join("whole.jsonl");
    let entries = write_transcript(&complete_path, ["é\n", "two"].map(|text| create_notice(text.into())));
    let bytes = fs::read(&complete_path).unwrap();
    for truncated_len in 0..bytes.len() {
        let path = directory.path().join(format!("{truncated_len}.jsonl"));
        fs::write(&path, &bytes[..truncated_len]).unwrap();
        let (_, loaded) = Transcript::open(&path).unwrap();
        assert_eq!(loaded, entries[..memchr::memchr_iter(b'\n', &bytes[..truncated_len]).count()]);
        let mut retained = fs::read(&path).unwrap();
        retained
            .extend(fs::read(path.with_added_extension("torn")).unwrap_or_default().strip_suffix(b"\n").unwrap_or(&[]));
        assert_eq!(retained, bytes[..truncated_len]);
    }
}

#[test]
fn forward_and_backward_iteration_agree_for_any_line_length() {
    let mut random = fastrand::Rng::with_seed(7);
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("t.jsonl");
    let entries = write_transcript(&path, (0..60).map(|_| create_notice("x".repeat(1 << random.usize(0..19)))));
    let history = History::open(&path).unwrap();
    assert_eq!(history.iter_oldest_first().map(Result::unwrap).collect::<Vec<_>>(), entries);
    assert!(history.iter_newest_first().map(Result::unwrap).eq(entries.iter().rev().cloned()));
    assert_eq!(
        history.slice_through(40).unwrap().iter_last(5).unwrap().map(Result::unwrap).collect::<Vec<_>>(),
        entries[35..40]
    );
}

#[test]
fn loading_starts_at_the_last_checkpoint() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("t.jsonl");
    let entries = write_transcript(
        &path,
        [create_notice("a".into()), EntryKind::Reset { checkpoint: Box::default() }, create_notice("b".into())],
    );
    assert_eq!(Transcript::open(&path).unwrap().1, entries[2..]);
}

#[test]
fn corruption_a_missing_line_or_a_newer_format_is_rejected_without_modifying_the_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("t.jsonl");
    write_transcript(&path, ["a", "b", "c"].map(|text| create_notice(text.into())));
    let valid_text = fs::read_to_string(&path).unwrap();
    let second_line = valid_text.split_inclusive('\n').nth(1).unwrap();
    for (invalid_text, expected_message) in [
        (valid_text.replace(second_line, "oops\n") + "{\"torn", "damaged at line 2"),
        (valid_text.replace(second_line, ""), "entry 1 is followed by entry 3"),
        (valid_text.replace("\"version\":1", "\"version\":2"), "format 2"),
    ] {
        fs::write(&path, &invalid_text).unwrap();
        let error = Transcript::open(&path).err().unwrap().to_string();
        assert!(error.contains(expected_message), "{error}");
        assert_eq!(fs::read_to_string(&path).unwrap(), invalid_text);
    }
}

/// Appends one turn from a job or the user, with random entries of other kinds.
fn append_random_turn(transcript: &mut Transcript, all_entries: &mut Vec<Entry>, random: &mut fastrand::Rng) {
    let job = PromptOrigin::Job { job: "j".into(), run: "r".into(), granted: None, scope: None };
    let origin = if random.u8(..8) == 0 { PromptOrigin::User } else { job };
    let prompt = Prompt { origin, ..Prompt::person(if random.bool() { "/command" } else { "prompt" }) };
    let mut append_entry = |body| {
        all_entries.push(transcript.append(body).unwrap());
        all_entries.clone()
    };
    let queued_seq =
        if random.bool() { Some(append_entry(EntryKind::Queued(prompt.clone())).len() as u64) } else { None };
    let mut current_entries = append_entry(prompt.to_start_entry(queued_seq));
    for _ in 0..random.u8(..4) {
        let text = random.u8(..3).to_string();
        current_entries = append_entry(match random.u8(..12) {
            0 => Prompt::person("steering").to_start_entry(None),
            1 => EntryKind::Reset {
                checkpoint: Box::new(Conversation::from_entries(&current_entries).to_reset_snapshot()),
            },
            2..5 => EntryKind::System { sections: vec![Section { source: "base".into(), text }] },
            5 => EntryKind::State { source: text, value: random.u8(..).into() },
            _ => create_notice("x".repeat(random.usize(..3000))),
        });
    }
    let prompts = Conversation::from_entries(&current_entries).list_active_prompt_ids();
    append_entry(EntryKind::TurnEnd {
        prompts,
        outcome: Outcome::Completed,
        reason: None,
        error: None,
        usage: Default::default(),
    });
}

#[test]
fn pruning_preserves_user_entries_and_the_context_of_every_retained_entry() {
    for seed in 0..8 {
        let directory = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(seed);
        let path = directory.path().join("t.jsonl");
        let mut all_entries = write_transcript(&path, []);
        let (mut transcript, _) = Transcript::open(&path).unwrap();
        for _ in 0..4 {
            for _ in 0..15 {
                append_random_turn(&mut transcript, &mut all_entries, &mut random);
            }
            let copy = transcript.history().create_pruned_copy(random.u64(1..4000), u64::MAX, |_| false).unwrap();
            append_random_turn(&mut transcript, &mut all_entries, &mut random);
            if let Some(copy) = copy {
                transcript.replace_with(copy).unwrap();
            }
        }
        let history = History::open(&path).unwrap();
        history.check_integrity().unwrap();
        let retained = Vec::from_iter(history.iter_oldest_first().map(Result::unwrap));
        assert!(retained.len() < all_entries.len());
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
        let is_user_prompt = |entry: &&Entry| matches!(entry.get_started_prompt(), Some((_, PromptOrigin::User)));
        assert!(all_entries.iter().filter(is_user_prompt).all(|entry| retained.contains(entry)));
        for entry in &retained {
            let original = &all_entries[..entry.seq as usize];
            if !matches!(entry.kind, EntryKind::Pruned { .. }) {
                assert_eq!(original.last(), Some(entry));
            }
            assert_eq!(entry.is_reset(), original[entry.first_seq() as usize - 1..].iter().any(Entry::is_reset));
            let loaded = history.slice_through(entry.seq).unwrap().load_since_checkpoint().unwrap().1;
            assert_eq!(
                Conversation::from_entries(&loaded).to_pruned_entry(0, false),
                Conversation::from_entries(original).to_pruned_entry(0, false),
                "seed {seed}"
            );
            assert_eq!(history.iter_after(entry.first_seq() - 1).unwrap().next().unwrap().unwrap(), *entry);
        }
    }
}

#[test]
fn a_pruned_copy_never_replaces_a_file_that_was_changed_or_removed_meanwhile() {
    let directory = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let path = directory.path().join("t.jsonl");
    let mut all_entries = write_transcript(&path, []);
    let (mut transcript, _) = Transcript::open(&path).unwrap();
    for _ in 0..30 {
        append_random_turn(&mut transcript, &mut all_entries, &mut random);
    }
    assert!(transcript.history().create_pruned_copy(1, 1, |_| false).unwrap().is_none());
    let copy = transcript.history().create_pruned_copy(1, u64::MAX, |_| false).unwrap().unwrap();
    fs::remove_file(&path).unwrap();
    assert!(transcript.replace_with(copy).is_err());
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

#[test]
fn the_number_of_retained_user_requested_turns_is_limited() {
    let directory = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let path = directory.path().join("t.jsonl");
    let origin = PromptOrigin::Agent { session: "other".into(), job: Some("chat".into()), scope: Default::default() };
    let create_turn = |index: u64| {
        let prompts = vec![2 + 2 * index];
        let end = EntryKind::TurnEnd {
            prompts,
            outcome: Outcome::Completed,
            reason: None,
            error: None,
            usage: Default::default(),
        };
        [Prompt { origin: origin.clone(), ..Prompt::person("/chat") }.to_start_entry(None), end]
    };
    let mut all_entries = write_transcript(&path, (0..300).flat_map(create_turn));
    let (mut transcript, _) = Transcript::open(&path).unwrap();
    for _ in 0..3 {
        append_random_turn(&mut transcript, &mut all_entries, &mut random);
    }
    let copy = transcript.history().create_pruned_copy(1, 601, |sender| *sender == origin).unwrap().unwrap();
    transcript.replace_with(copy).unwrap();
    let mut retained = transcript.history().iter_oldest_first().map(Result::unwrap);
    assert_eq!(retained.find(|entry| entry.first_seq() != entry.seq).unwrap().first_seq(), 202);
}
