//! Job triggers and the calculation of their due times.

use std::path::PathBuf;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Cron, JobSpec};

/// Cron times are counted by iteration, so this limit bounds the work after a long downtime.
const MAX_COUNTED_CRON_TIMES: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Trigger {
    #[default]
    Once,
    Cron(String),
    Every(SignedDuration),
    Watch {
        #[serde(rename = "folder")]
        directory: PathBuf,
        glob: String,
    },
}

/// The due times from a job's first unclaimed one up to now.
#[derive(Debug)]
pub struct ElapsedTimes {
    pub count: u64,
    pub last: Timestamp,
    /// The first due time in the future.
    pub next: Option<Timestamp>,
}

impl JobSpec {
    /// Returns the due times from `due` to `now`. `due` must be one of the job's due times, and not after `now`.
    pub fn compute_elapsed_times(&self, due: Timestamp, now: Timestamp) -> ElapsedTimes {
        match (&self.trigger, self.parse_cron()) {
            (Trigger::Every(period), _) => {
                let period_count = now.duration_since(due).as_millis() / period.as_millis();
                let last = due + SignedDuration::from_millis((period_count * period.as_millis()) as i64);
                ElapsedTimes { count: period_count as u64 + 1, last, next: last.checked_add(*period).ok() }
            }
            (_, Some(cron)) => {
                let passed_times: Vec<_> = cron
                    .list_times_after(due)
                    .take_while(|time| *time <= now)
                    .take(MAX_COUNTED_CRON_TIMES - 1)
                    .collect();
                let count = passed_times.len() + 1;
                let last = if count == MAX_COUNTED_CRON_TIMES {
                    cron.find_time_at_or_before(now)
                } else {
                    passed_times.last().copied()
                };
                ElapsedTimes { count: count as u64, last: last.unwrap_or(due), next: cron.list_times_after(now).next() }
            }
            _ => ElapsedTimes { count: 1, last: due, next: None },
        }
    }

    /// Returns `first` and the due times that follow it.
    pub fn list_times_from(&self, first: Option<Timestamp>) -> impl Iterator<Item = Timestamp> {
        std::iter::successors(first, |time| self.compute_elapsed_times(*time, *time).next)
    }

    pub fn describe_trigger(&self) -> String {
        match &self.trigger {
            Trigger::Once => "Once".into(),
            Trigger::Cron(expression) => self.parse_cron().map_or_else(|| expression.clone(), |cron| cron.describe()),
            Trigger::Every(period) => format!("Every {period:#}"),
            Trigger::Watch { directory, glob } => format!("When {} changes", directory.join(glob).display()),
        }
    }

    /// Returns `None` for other triggers, and if the stored time zone is missing from this machine's database.
    fn parse_cron(&self) -> Option<Cron> {
        let Trigger::Cron(expression) = &self.trigger else { return None };
        Cron::parse(expression, TimeZone::get(self.zone.as_ref()?).ok()?).ok()
    }
}
