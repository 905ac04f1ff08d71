//! Due counts and recall statistics. Self-graded and model-graded attempts are counted separately.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::{self, Display};
use std::io::Write;
use std::path::{Path, PathBuf};

use agentd_harness::BoxError;
use agentd_harness_state::files;
use jiff::civil::Date;
use jiff::{Timestamp, ToSpan, ZonedDateTime};
use serde::{Deserialize, Serialize};

use super::deck::Source;
use super::history::{self, Attempt, Correctness};
use super::{file, format_card_count};

const FORECAST_DAYS: i32 = 7;
const MAX_HARDEST_CARDS: usize = 5;
const MAX_ROWS: usize = 20;
/// The minimum number of attempts, both with and without a note, for a meaningful comparison.
const MIN_SAMPLE_SIZE: u32 = 20;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    deck: Option<PathBuf>,
    cards: usize,
    pub(super) due: usize,
    unseen: usize,
    /// The earliest review that is not due yet.
    next_due_at: Option<String>,
    #[serde(skip)]
    next: Option<ZonedDateTime>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Stats {
    total: RecallByMode,
    by_card: BTreeMap<String, RecallByMode>,
    /// Keyed by the Monday of each week.
    by_week: BTreeMap<Date, RecallByMode>,
    hardest: Vec<String>,
    /// The number of reviews due on each day. Overdue reviews count as due today.
    upcoming: BTreeMap<Date, u32>,
    notes: Vec<NoteEffect>,
}

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct RecallByMode {
    model_graded: RecallCount,
    self_graded: RecallCount,
}

#[derive(Clone, Copy, Default, Serialize)]
struct RecallCount {
    recalled: u32,
    attempts: u32,
}

/// Recall at a card's next attempt, split by whether the note was in effect at the preceding attempt.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NoteEffect {
    id: String,
    text: String,
    #[serde(rename = "with")]
    with_note: RecallCount,
    #[serde(rename = "without")]
    without_note: RecallCount,
    #[serde(rename = "tooFew")]
    is_sample_too_small: bool,
}

/// The notes in effect at one attempt, keyed by id. A separate file stores them, so the history format is unchanged.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NotesRecord {
    concept: String,
    reviewed_at: Timestamp,
    notes: BTreeMap<String, String>,
}

pub fn get_status(source: &Source, now: &ZonedDateTime) -> Result<Status, BoxError> {
    let deck = source.read_deck()?;
    let due = history::read_due_dates(&source.history)?;
    let review_dates: Vec<_> = deck.cards().iter().filter_map(|card| due.get(&card.id).copied()).collect();
    let next = review_dates.iter().filter(|due| **due > now.timestamp()).min();
    Ok(Status {
        deck: source.deck.clone(),
        cards: deck.cards().len(),
        due: review_dates.iter().filter(|due| **due <= now.timestamp()).count(),
        unseen: deck.cards().len() - review_dates.len(),
        next_due_at: next.map(|time| format!("{time:.3}")),
        next: next.map(|time| time.to_zoned_datetime(now.time_zone().clone())),
    })
}

pub fn compute_stats(source: &Source, state_dir: &Path, now: &ZonedDateTime) -> Result<Stats, BoxError> {
    let deck = source.read_deck()?;
    let to_local_date = |time| now.time_zone().to_datetime(time).date();
    // The notes file is optional and may have partial lines, so read and parse errors only omit notes.
    let lines = std::fs::read_to_string(get_notes_path(source, state_dir)).unwrap_or_default();
    let records = lines.lines().filter_map(|line| serde_json::from_str::<NotesRecord>(line).ok());
    let notes_by_attempt: HashMap<_, _> =
        records.map(|record| ((record.concept, record.reviewed_at), record.notes)).collect();
    let mut stats = Stats::default();
    let mut latest_attempts = HashMap::<String, Attempt>::new();
    let mut recall_samples = Vec::new();
    history::visit_attempts(&source.history, |attempt| {
        let is_recalled = attempt.correctness == Correctness::Correct && !attempt.assisted;
        let previous_attempt = latest_attempts.get(&attempt.concept);
        // An assisted first attempt does not measure recall, so it is excluded.
        if deck.card(&attempt.concept).is_some() && (previous_attempt.is_some() || !attempt.assisted) {
            let day = to_local_date(attempt.reviewed_at);
            let monday = day.saturating_sub(i32::from(day.weekday().to_monday_zero_offset()).days());
            for recall in [
                &mut stats.total,
                stats.by_week.entry(monday).or_default(),
                stats.by_card.entry(attempt.concept.clone()).or_default(),
            ] {
                let count = if attempt.is_self_graded() { &mut recall.self_graded } else { &mut recall.model_graded };
                count.add(is_recalled);
            }
            let previous_model_graded = previous_attempt
                .filter(|previous_attempt| !previous_attempt.is_self_graded() && !attempt.is_self_graded());
            recall_samples.extend(previous_model_graded.map(|previous_attempt| {
                (notes_by_attempt.get(&(previous_attempt.concept.clone(), previous_attempt.reviewed_at)), is_recalled)
            }));
        }
        latest_attempts.insert(attempt.concept.clone(), attempt);
    })?;

    stats.upcoming = now.date().series(1.day()).take(FORECAST_DAYS as usize).map(|day| (day, 0)).collect();
    for attempt in deck.cards().iter().filter_map(|card| latest_attempts.get(&card.id)) {
        stats.upcoming.entry(to_local_date(attempt.due_at).max(now.date())).and_modify(|count| *count += 1);
    }
    let count_misses = |recall: &RecallByMode| {
        [recall.model_graded, recall.self_graded].map(|count| count.attempts - count.recalled).into_iter().max()
    };
    let mut missed_cards: Vec<_> = stats.by_card.iter().filter(|(_, recall)| count_misses(recall) > Some(0)).collect();
    missed_cards.sort_by_key(|(_, recall)| std::cmp::Reverse(count_misses(recall)));
    stats.hardest = missed_cards.into_iter().take(MAX_HARDEST_CARDS).map(|(id, _)| id.clone()).collect();
    for (id, text) in notes_by_attempt.values().flatten().collect::<BTreeMap<_, _>>() {
        let [mut with_note, mut without_note] = [RecallCount::default(); 2];
        for (notes, is_recalled) in &recall_samples {
            let count =
                if notes.is_some_and(|notes| notes.contains_key(id)) { &mut with_note } else { &mut without_note };
            count.add(*is_recalled);
        }
        stats.notes.push(NoteEffect {
            id: id.clone(),
            text: text.clone(),
            with_note,
            without_note,
            is_sample_too_small: with_note.attempts.min(without_note.attempts) < MIN_SAMPLE_SIZE,
        });
    }
    Ok(stats)
}

pub(super) fn record_active_notes(
    source: &Source,
    state_dir: &Path,
    attempt: &Attempt,
    notes: BTreeMap<String, String>,
) -> Result<(), BoxError> {
    let notes = notes.into_iter().map(|(id, text)| (id, file::format_excerpt(&text))).collect();
    let line = serde_json::to_string(&NotesRecord {
        concept: attempt.concept.clone(),
        reviewed_at: attempt.reviewed_at,
        notes,
    })?;
    files::create_private_dir(state_dir)?;
    // The leading newline terminates any partial line left by a crash.
    Ok(std::fs::File::options()
        .append(true)
        .create(true)
        .open(get_notes_path(source, state_dir))?
        .write_all(format!("\n{line}").as_bytes())?)
}

fn get_notes_path(source: &Source, state_dir: &Path) -> PathBuf {
    state_dir.join(format!("{}.notes.jsonl", files::compute_project_key(&source.history)))
}

impl RecallCount {
    fn add(&mut self, is_recalled: bool) {
        self.recalled += u32::from(is_recalled);
        self.attempts += 1;
    }
}

impl Display for RecallCount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = (self.recalled * 100 + self.attempts / 2).checked_div(self.attempts);
        f.pad(&percent.map_or("-".into(), |percent| format!("{}/{} ({percent}%)", self.recalled, self.attempts)))
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let deck = self.deck.as_ref().map_or("The built-in deck".into(), |path| path.display().to_string());
        write!(f, "{deck}: {}, {} due, {} unseen.", format_card_count(self.cards), self.due, self.unseen)?;
        if let Some(next) = &self.next {
            write!(f, "\nThe next review is {}.", next.strftime(super::review_session::TIME_FORMAT))?;
        }
        Ok(())
    }
}

impl Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hardest_ids: HashSet<_> = self.hardest.iter().collect();
        let other_ids: Vec<_> = self.by_card.keys().filter(|id| !hardest_ids.contains(id)).collect();
        let build_card_rows =
            |ids: &mut dyn Iterator<Item = &String>| ids.map(|id| (id.clone(), self.by_card[id])).collect::<Vec<_>>();
        for (heading, rows) in [
            ("Unassisted recall", vec![("in all".into(), self.total)]),
            (
                "By week",
                self.by_week
                    .iter()
                    .rev()
                    .take(MAX_ROWS)
                    .rev()
                    .map(|(monday, recall)| (monday.to_string(), *recall))
                    .collect(),
            ),
            ("Hardest cards", build_card_rows(&mut self.hardest.iter())),
            ("Other cards", build_card_rows(&mut other_ids.iter().copied().take(MAX_ROWS))),
        ] {
            if !rows.is_empty() {
                writeln!(f, "{heading:<42}{:<18}self-graded", "model-graded")?;
                for (name, recall) in &rows {
                    writeln!(f, "  {name:<39.39} {:<18}{}", recall.model_graded, recall.self_graded)?;
                }
            }
        }
        if other_ids.len() > MAX_ROWS {
            writeln!(f, "  and {} more, which `--json` lists", other_ids.len() - MAX_ROWS)?;
        }
        write!(f, "\nComing reviews")?;
        let max_count = self.upcoming.values().copied().max().unwrap_or(0).max(30);
        for (day, count) in &self.upcoming {
            write!(
                f,
                "\n  {} {} {count}",
                day.strftime("%a %m-%d"),
                "█".repeat((count * 30).div_ceil(max_count) as usize)
            )?;
        }
        for NoteEffect { id, text, with_note, without_note, is_sample_too_small } in &self.notes {
            let caveat = if *is_sample_too_small {
                "That is too few to tell."
            } else {
                "The two were not assigned at random, so other things differ too."
            };
            write!(
                f,
                "\n\nNote {id}: {text}\n  Later unassisted recall was {with_note} with it and {without_note} without. {caveat}"
            )?;
        }
        Ok(())
    }
}
