//! Tests the scheduler's state with a simulated clock and disk.

use std::collections::{BTreeMap, HashSet};

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::de::DeserializeOwned;

use super::records::{ENDED_RUN_PREFIX, JOB_PREFIX, OPEN_RUN_PREFIX, RunOutcome};
use super::runs::MAX_RETAINED_RUNS;
use super::state::SchedulerState;
use super::{JobSpec, JobStatus, Run, RunStatus, Trigger};
use crate::ids::{JobId, RunId};
use crate::store::Batch;

const MINUTE: SignedDuration = SignedDuration::from_mins(1);

/// Time zones, each with a start time about two days before a daylight saving transition.
const DST_TRANSITIONS: [(&str, &str); 7] = [
    ("America/New_York", "2027-03-12T03:00:00Z"),
    ("America/New_York", "2027-11-05T03:00:00Z"),
    ("Europe/Berlin", "2027-03-26T03:00:00Z"),
    ("Europe/Berlin", "2027-10-29T03:00:00Z"),
    ("Australia/Lord_Howe", "2027-04-01T18:00:00Z"),
    ("Australia/Lord_Howe", "2027-09-30T18:00:00Z"),
    ("America/Santiago", "2027-09-03T03:00:00Z"),
];

#[derive(Default)]
struct Simulation {
    state: SchedulerState,
    disk: BTreeMap<String, Vec<u8>>,
    now: Timestamp,
    delivered: HashSet<RunId>,
}

impl Simulation {
    fn with_job(spec: JobSpec, now: Timestamp, due: Timestamp) -> (Self, JobId) {
        let mut simulation = Self { now, ..Self::default() };
        let id = simulation
            .apply_change(|state, now, batch| state.add_job(Some("s".into()), spec, Some(due), now, batch).id);
        (simulation, id)
    }

    /// Stores the change before delivering its runs, as the scheduler does.
    fn apply_change<T>(&mut self, change: impl FnOnce(&mut SchedulerState, Timestamp, &mut Batch) -> T) -> T {
        let mut batch = Batch::default();
        let result = change(&mut self.state, self.now, &mut batch);
        batch.apply_to(&mut self.disk);
        for run in std::mem::take(&mut self.state.ready_runs) {
            assert!(self.delivered.insert(run.id()), "{run:?} was delivered twice");
        }
        result
    }

    fn read_records<T: DeserializeOwned>(&self, prefix: &str) -> Vec<T> {
        let values = self.disk.iter().filter(|(key, _)| key.starts_with(prefix));
        values.map(|(_, value)| serde_json::from_slice(value).unwrap()).collect()
    }

    fn restart(&mut self) {
        self.state = SchedulerState::new(self.read_records(JOB_PREFIX), self.read_records(OPEN_RUN_PREFIX), self.now);
    }

    fn advance_clock(&mut self, time: SignedDuration) {
        self.now += time;
        self.apply_change(SchedulerState::claim_due_jobs);
    }

    /// Starts the delivered run if it is queued, and otherwise ends it with `status`.
    fn advance_run(&mut self, status: RunStatus) {
        let Some(run) = self.state.list_oldest_open_runs().next().cloned() else { return };
        assert!(self.delivered.contains(&run.id()), "{run:?} was lost");
        self.apply_change(|state, now, batch| match run.status {
            RunStatus::Queued => state.update_run(&run.id(), |run| run.status = RunStatus::Running, batch),
            _ => state.end_run(&run.id(), RunOutcome::new(status, "", now), batch),
        });
    }

    fn list_runs(&self) -> Vec<Run> {
        let mut runs: Vec<Run> = [self.read_records(ENDED_RUN_PREFIX), self.read_records(OPEN_RUN_PREFIX)].concat();
        runs.sort_by_key(|run| run.number);
        runs
    }

    fn summarize_runs(&self) -> Vec<(RunStatus, u64)> {
        self.list_runs().iter().map(|run| (run.status, run.merged_count + 1)).collect()
    }
}

/// Computes a daily schedule without cron: the first instant of each day whose local time is at or after `hour:minute`.
fn compute_daily_times(zone: &TimeZone, hour: i8, minute: i8, from: Timestamp) -> Vec<Timestamp> {
    let target_time = jiff::civil::time(hour, minute, 0, 0);
    let mut seen_dates = HashSet::new();
    let minutes = (-24 * 60..20 * 24 * 60).map(|count| from + MINUTE * count);
    let daily_times = minutes.filter(|time| {
        zone.to_datetime(*time).time() >= target_time && seen_dates.insert(zone.to_datetime(*time).date())
    });
    daily_times.filter(|time| *time > from).collect()
}

#[test]
fn no_due_time_is_lost_or_duplicated_across_clock_changes_suspends_and_crashes() {
    for seed in 0..140 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (zone, start) = DST_TRANSITIONS[seed as usize % DST_TRANSITIONS.len()];
        let start: Timestamp = start.parse().unwrap();
        let hour = random.i8(0..4);
        let minute = random.i8(0..4) * 15;
        let period = MINUTE * random.i32(150..400);
        let (trigger, times) = match random.u8(0..3) {
            0 => (Trigger::Every(period), (1..2000).map(|count| start + period * count).collect()),
            _ => {
                let times = compute_daily_times(&TimeZone::get(zone).unwrap(), hour, minute, start);
                (Trigger::Cron(format!("{minute} {hour} * * *")), times)
            }
        };
        let max_late = random.bool().then_some(MINUTE * 120);
        let spec =
            JobSpec { trigger, zone: Some(zone.into()), skip_missed: random.bool(), max_late, ..JobSpec::default() };
        let (mut simulation, _) = Simulation::with_job(spec, start, times[0]);
        let mut latest = start;
        let is_fault_free = seed % 4 == 0;
        while latest < start + MINUTE * 60 * 24 * 5 {
            match random.u8(0..if is_fault_free { 6 } else { 10 }) {
                0..4 => simulation.advance_run(RunStatus::Completed),
                4..6 => simulation
                    .advance_clock(simulation.state.get_next_due_time().unwrap().duration_since(simulation.now)),
                6 => simulation.advance_clock(MINUTE * random.i32(1..2000)),
                7 => simulation.advance_clock(MINUTE * -random.i32(1..600)),
                fault => {
                    if fault == 8 {
                        // Simulates a crash after the claim and before its batch is stored.
                        simulation.now = simulation.state.get_next_due_time().unwrap();
                        simulation.state.claim_due_jobs(simulation.now, &mut Batch::default());
                    }
                    simulation.now += MINUTE * random.i32(0..900);
                    simulation.restart();
                    simulation.advance_clock(SignedDuration::ZERO);
                }
            }
            latest = latest.max(simulation.now);
            let records = simulation.list_runs();
            let due_count = times.iter().take_while(|time| **time <= latest).count();
            assert_eq!(
                records.iter().map(|run| run.merged_count + 1).sum::<u64>(),
                due_count as u64,
                "seed {seed}: {records:#?}"
            );
            assert_eq!(simulation.state.get_next_due_time(), Some(times[due_count]), "seed {seed}");
            assert!(records.iter().all(|run| times.contains(&run.scheduled_at)), "seed {seed}: {records:#?}");
            assert!(records.is_sorted_by(|a, b| a.scheduled_at < b.scheduled_at), "seed {seed}: {records:#?}");
            assert!(simulation.state.list_open_runs().count() <= 2);
            if is_fault_free {
                assert!(records.iter().all(|run| run.status != RunStatus::Missed), "seed {seed}");
                assert!(records.iter().all(|run| !run.is_late), "seed {seed}");
            }
        }
    }
}

fn create_hourly_simulation(spec: JobSpec) -> (Simulation, JobId) {
    let start = Timestamp::UNIX_EPOCH;
    Simulation::with_job(JobSpec { trigger: Trigger::Every(MINUTE * 60), ..spec }, start, start + MINUTE * 60)
}

#[test]
fn missed_times_are_recorded_and_the_spec_decides_whether_the_last_one_runs() {
    use RunStatus::{Missed, Queued};
    for (skip_missed, max_late, expected) in [
        (false, None, vec![(Missed, 2), (Queued, 1)]),
        (false, Some(MINUTE * 30), vec![(Missed, 2), (Queued, 1)]),
        (false, Some(MINUTE * 10), vec![(Missed, 3)]),
        (true, None, vec![(Missed, 3)]),
    ] {
        let (mut simulation, _) = create_hourly_simulation(JobSpec { skip_missed, max_late, ..JobSpec::default() });
        simulation.advance_clock(MINUTE * 200);
        assert_eq!(simulation.summarize_runs(), expected);
        assert_eq!(simulation.state.get_next_due_time(), Some(Timestamp::UNIX_EPOCH + MINUTE * 240));
    }
}

#[test]
fn history_is_bounded_and_only_five_consecutive_failures_pause_a_job() {
    let (mut simulation, id) = create_hourly_simulation(JobSpec::default());
    let mut execute_run = |status| {
        simulation.advance_clock(MINUTE * 60);
        for _ in 0..2 {
            simulation.advance_run(status);
        }
        (simulation.state.get_job(&id).unwrap().status, simulation.list_runs().len())
    };
    for count in 1..=300 {
        assert_eq!(
            execute_run(if count % 5 == 0 { RunStatus::Completed } else { RunStatus::Failed }).0,
            JobStatus::Active
        );
    }
    let last = [RunStatus::Failed; 5].map(execute_run)[4];
    assert_eq!(last, (JobStatus::Paused, MAX_RETAINED_RUNS as usize));
}
