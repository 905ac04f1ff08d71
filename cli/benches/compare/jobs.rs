//! Scheduler latency and CPU use with many stored jobs.

use std::io::Write;
use std::time::{Duration, Instant, SystemTime};

use agentd_testkit::{Reply, TestEnvironment};
use jiff::Timestamp;

use crate::AGENT;
use crate::measure::{compute_quantile, print_row, read_cpu_seconds};

const STORED_JOB_COUNT: usize = 10_000;
const SAMPLE_COUNT: usize = 300;
const SIMULTANEOUS_JOB_COUNT: usize = 1000;

fn compute_delay_ms(due_at: Timestamp, actual_time: SystemTime) -> f64 {
    actual_time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs_f64() * 1e3
        - due_at.as_microsecond() as f64 / 1e3
}

pub fn bench_jobs() {
    let env = TestEnvironment::with_model(AGENT);
    env.model.set_default_reply(|_| Reply::text("ok"));
    let sessions: Vec<_> = (0..100).map(|_| env.run_ok(&["new"]).trim().to_owned()).collect();
    for number in 0..STORED_JOB_COUNT {
        env.create_job(&["--cron", &format!("{} 3 29 2 *", number % 60), "--to", &sessions[number % 100], "stored"]);
    }

    // The sessions are used round-robin, so each one is unloaded before its next job is due.
    let mut agentd_delays = Vec::new();
    let mut baseline_delays = Vec::new();
    let mut file = std::fs::File::create(env.project.join("synced")).unwrap();
    let timer_runtime = crate::measure::build_runtime();
    for sample in 0..SAMPLE_COUNT {
        let job = env.run_json(&["schedule", "--at", "+40ms", "--to", &sessions[sample % 100], "now"]);
        let due_at: Timestamp = job["nextRunAt"].as_str().unwrap().parse().unwrap();
        agentd_delays.push(compute_delay_ms(due_at, env.model.wait_for_request(sample).received_at));

        let delay = Duration::from_millis(40);
        let due_at = Timestamp::now() + delay;
        timer_runtime.block_on(async { tokio::time::sleep(delay).await });
        file.write_all(&[b'x'; 300]).and_then(|()| file.sync_data()).unwrap();
        baseline_delays.push(compute_delay_ms(due_at, SystemTime::now()));
    }
    for (name, fraction) in [("median", 0.5), ("p99", 0.99)] {
        let label = format!("Due time to the model's request, 10,000 jobs stored, {name}");
        print_row(
            &label,
            "ms",
            compute_quantile(agentd_delays.clone(), fraction),
            "a timer and a synced write",
            compute_quantile(baseline_delays.clone(), fraction),
        );
    }

    env.run_ok(&["restart"]);
    let pid = env.read_daemon_pid().unwrap();
    let initial_cpu_seconds = read_cpu_seconds(pid);
    let started_at = Instant::now();
    std::thread::sleep(Duration::from_secs(30));
    let cpu_percent = read_cpu_seconds(pid).zip(initial_cpu_seconds).map(|(final_cpu_seconds, initial_cpu_seconds)| {
        (final_cpu_seconds - initial_cpu_seconds) / started_at.elapsed().as_secs_f64() * 1e2
    });
    print_row("Idle CPU, 10,000 jobs stored", "% of a core", cpu_percent, "", None);

    env.model.take_requests();
    let due_at = Timestamp::from_second(Timestamp::now().as_second() + 20).unwrap();
    for _ in 0..SIMULTANEOUS_JOB_COUNT {
        env.create_job(&["--at", &due_at.to_string(), "--fresh", "together"]);
    }
    let last_request_delay =
        compute_delay_ms(due_at, env.model.wait_for_request(SIMULTANEOUS_JOB_COUNT - 1).received_at);
    print_row(
        "1,000 jobs due together, each in a new session, to the last request",
        "ms",
        Some(last_request_delay),
        "",
        None,
    );
}
