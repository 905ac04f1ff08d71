//! Reminders: one job for each deck, scheduled for the deck's next review.

use agentd_harness::{BoxError, Context, Flow, async_trait, time};
use jiff::civil::Time;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::deck::Source;
use super::review_session::{Mode, ReviewSession, format_local_time};
use super::{Academy, file, format_card_count, get_status, history};

/// The delay before the next reminder when the learner leaves due reviews unfinished, or the deck is unreadable.
const SNOOZE_DURATION: SignedDuration = SignedDuration::from_hours(24);

/// The scheduler operations that the tutor uses. A key identifies each deck's job.
#[async_trait]
pub trait Reminders: Send + Sync + 'static {
    /// Returns the preference that was passed to [`Self::create_job`] for `key`.
    fn find_preference(&self, key: &str) -> Option<Preference>;

    /// Creates a job for this session, replacing any job with the same `key`. Returns the job's id.
    async fn create_job(
        &self,
        key: &str,
        preference: Preference,
        prompt: String,
        due: Option<Timestamp>,
    ) -> Result<String, BoxError>;

    async fn set_due_time(&self, key: &str, due: Option<Timestamp>) -> Result<(), BoxError>;

    async fn cancel_job(&self, key: &str) -> Result<(), BoxError>;
}

/// The learner's preferred time of day for reminders.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Preference {
    pub at: Option<Time>,
    pub zone: Option<String>,
}

impl Preference {
    /// Returns the reminder time for the review that is due at `earliest`. An unknown time zone falls back to the
    /// system's.
    fn compute_reminder_time(
        &self,
        earliest: Timestamp,
        now: Timestamp,
        has_just_practised: bool,
    ) -> Option<Timestamp> {
        let Some(at) = self.at else {
            return if earliest <= now && has_just_practised {
                now.checked_add(SNOOZE_DURATION).ok()
            } else {
                Some(earliest.max(now))
            };
        };
        let start_time = earliest.max(now);
        let zone = self.zone.as_deref().and_then(|name| TimeZone::get(name).ok()).unwrap_or_else(TimeZone::system);
        let days = std::iter::successors(Some(zone.to_datetime(start_time).date()), |day| day.tomorrow().ok());
        days.take(3).filter_map(|day| zone.to_timestamp(day.to_datetime(at)).ok()).find(|time| *time >= start_time)
    }
}

pub async fn enable_reminders(
    cx: &Context,
    reminders: &dyn Reminders,
    source: &Source,
    at: Option<&str>,
    prompt: String,
) -> Result<String, BoxError> {
    let parse = |text: &str| {
        let time = ["%H:%M", "%I%p", "%I:%M%p"].iter().find_map(|format| Time::strptime(format, text).ok());
        time.ok_or_else(|| format!("`{text:.20}` is not a time of day; write it as 09:00 or 9am"))
    };
    let preference = Preference {
        at: at.map(parse).transpose()?.or_else(|| reminders.find_preference(&source.key())?.at),
        zone: cx.workspace().time_zone().iana_name().map(Into::into),
    };
    let due = find_earliest_due_time(source)
        .await?
        .and_then(|earliest| preference.compute_reminder_time(earliest, Timestamp::now(), false));
    let job = reminders.create_job(&source.key(), preference, prompt, due).await?;
    let next = due.map_or("once you have practised a card".into(), |time| format_local_time(cx, time));
    Ok(format!("Reminders are on, as job {job}, for {}. The next is {next}. `remind off` ends them.", source.name()))
}

/// Reschedules the deck's reminder, if any, after the learner has practised.
async fn reschedule_reminder(reminders: &dyn Reminders, source: &Source) -> Result<(), BoxError> {
    let Some(preference) = reminders.find_preference(&source.key()) else { return Ok(()) };
    let due = find_earliest_due_time(source)
        .await?
        .and_then(|earliest| preference.compute_reminder_time(earliest, Timestamp::now(), true));
    reminders.set_due_time(&source.key(), due).await
}

async fn find_earliest_due_time(source: &Source) -> Result<Option<Timestamp>, BoxError> {
    let source = source.clone();
    file::run_blocking(move || {
        let deck = source.read_deck()?;
        let due = history::read_due_dates(&source.history)?;
        Ok::<_, BoxError>(deck.cards().iter().filter_map(|card| due.get(&card.id)).min().copied())
    })
    .await
}

impl Academy {
    /// Runs `step`, and updates the reminder if `step` changed the deck or the queue length.
    pub(super) async fn run_practice_step(
        &self,
        cx: &Context,
        step: impl Future<Output = Result<Flow, BoxError>>,
    ) -> Result<Flow, BoxError> {
        let before = ReviewSession::load(cx)?;
        let flow = step.await;
        let remaining =
            ReviewSession::load(cx)?.map(|review_session| (review_session.source.key(), review_session.queue.len()));
        if let Some(before) = before.filter(|before| Some((before.source.key(), before.queue.len())) != remaining) {
            self.update_reminder(cx, &before).await?;
        }
        flow
    }

    /// Reschedules the deck's reminder. At the end of a first review session, also suggests enabling reminders.
    pub(super) async fn update_reminder(&self, cx: &Context, review_session: &ReviewSession) -> Result<(), BoxError> {
        let Some(reminders) = &self.reminders else { return Ok(()) };
        if review_session.is_first
            && ReviewSession::load(cx)?.is_none()
            && reminders.find_preference(&review_session.source.key()).is_none()
        {
            let is_default_deck = review_session.source.deck == Some(cx.workspace().cwd.join("cards.json"));
            let deck = if is_default_deck { String::new() } else { review_session.source.format_argument() };
            cx.reply_to_user(format!(
                "`/academy remind{deck}` brings each review to you when it is due, even with the terminal closed."
            ))?;
        }
        reschedule_reminder(&**reminders, &review_session.source)
            .await
            .or_else(|cause| cx.warn(format!("the reminder was not moved: {cause}")))
    }

    /// Runs a reminder. It starts a review session only if a review is due, which needs no model request, and never
    /// replaces an unanswered question.
    pub(super) async fn run_reminder(&self, cx: &Context, mode: Mode, source: Source) -> Result<Flow, BoxError> {
        let active_session = ReviewSession::load(cx)?;
        let deck_source = source.clone();
        let due = match (
            file::run_blocking(move || get_status(&deck_source, &jiff::ZonedDateTime::now())).await,
            &self.reminders,
        ) {
            (Err(cause), Some(reminders)) => {
                reminders.set_due_time(&source.key(), time::now().checked_add(SNOOZE_DURATION).ok()).await?;
                return Err(format!("{cause}; the reminder tries again in a day").into());
            }
            (status, _) => status?.due,
        };
        match active_session {
            _ if due == 0 => {}
            None => return self.start_review_session(cx, mode, source).await,
            Some(open) if open.source.key() == source.key() && open.queue.first().is_some_and(|card| !card.unseen) => {
                return Ok(Flow::Done);
            }
            // The learner may be typing an answer, so the active review session is kept.
            Some(_) => {
                let deck = source.format_argument();
                cx.append_assistant_message(format!(
                    "Due for review: {}. `/academy{deck}` turns to that; until then, the question above stands.",
                    format_card_count(due)
                ))?;
            }
        }
        if let Some(reminders) = &self.reminders {
            reschedule_reminder(&**reminders, &source).await?;
        }
        Ok(Flow::Done)
    }
}
