//! Random histories against the strict model server: no request is rejected, and no session gets stuck.
//!
//! `HISTORIES` is the number of histories, and `SEED` is the seed of the first. Each later one has the next seed.

mod driver;
mod operations;

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::thread;

use driver::{DEFAULT_REPLY, Driver, SESSION};
use operations::{MODELS, Turn, generate_history};
use serde_json::Value;

const WORKER_COUNT: u64 = 2;

/// Counts of requests and transcript entries, which show what a run exercised.
type Coverage = BTreeMap<String, usize>;

#[test]
fn no_random_history_is_rejected_or_stuck() {
    let first_seed = read_integer_variable("SEED", 0);
    let history_count = read_integer_variable("HISTORIES", MODELS.len() as u64);
    let coverage = Mutex::default();
    let run_worker = |offset| {
        let seeds = (first_seed + offset..first_seed + history_count).step_by(WORKER_COUNT as usize);
        Vec::from_iter(seeds.filter(|seed| !run_history(*seed, &coverage)))
    };
    let failed_seeds = thread::scope(|scope| {
        let workers = Vec::from_iter((0..WORKER_COUNT).map(|offset| scope.spawn(move || run_worker(offset))));
        Vec::from_iter(workers.into_iter().flat_map(|worker| worker.join().unwrap()))
    });
    eprintln!("{history_count} histories from seed {first_seed}: {:#?}", coverage.lock().unwrap());
    assert!(failed_seeds.is_empty(), "failed seeds: {failed_seeds:?}; repeat one with SEED=<seed> HISTORIES=1");
}

fn read_integer_variable(name: &str, default: u64) -> u64 {
    let Ok(value) = std::env::var(name) else { return default };
    value.parse().unwrap_or_else(|_| panic!("invalid `{name}`: expected an integer, got `{value}`"))
}

/// Returns whether the history passed. A failure prints the seed and the operations up to the failing one.
fn run_history(seed: u64, coverage: &Mutex<Coverage>) -> bool {
    let history = generate_history(seed);
    let mut report = format!("seed {seed} failed on {}, window {:?}, after:", history.model, history.context_window);
    let result = panic::catch_unwind(AssertUnwindSafe(|| {
        let mut driver = Driver::start(seed, &history);
        for operation in &history.operations {
            report += &format!("\n  {operation:?}");
            driver.apply_operation(operation);
        }
        report += "\n  the last prompt";
        driver.run_turn(&Turn::new("/academy stop"));
        let output = driver.run_turn(&Turn::new("Are you there?"));
        assert!(output.stdout.contains(DEFAULT_REPLY), "the last prompt was not answered: {output:?}");
        record_coverage(&driver, coverage);
    }));
    if result.is_err() {
        eprintln!("{report}\n");
    }
    result.is_ok()
}

fn record_coverage(driver: &Driver, coverage: &Mutex<Coverage>) {
    let mut keys = Vec::new();
    for request in driver.env.model.requests() {
        keys.push(format!("requests to {}", request.path.split('/').nth(1).unwrap()));
    }
    for line in driver.env.run_ok(&["log", SESSION, "--json"]).lines() {
        let entry: Value = serde_json::from_str(line).unwrap();
        keys.push(format!("{} entries", entry["type"].as_str().unwrap()));
    }
    let mut coverage = coverage.lock().unwrap();
    for key in keys {
        *coverage.entry(key).or_default() += 1;
    }
}
