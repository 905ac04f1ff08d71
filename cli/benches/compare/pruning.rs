//! The cost of pruning a job's transcript at the default size limit.

use std::time::Instant;

use agentd_testkit::{Reply, TestEnvironment};
use serde_json::json;

use crate::homes::generate_sentence;
use crate::measure::{compute_quantile, measure_medians, print_row, read_rollup_field, time_command};
use crate::turns::append_lines;

const TURN_COUNT: usize = 100_000;

pub fn bench_pruning() {
    let env = TestEnvironment::with_model(crate::AGENT);
    env.model.set_default_reply(|_| Reply::text("Hello."));
    env.run_ok(&["new", "--name", "s"]);
    env.run_ok(&["stop", "s"]);
    let path = env.get_transcript_path("s");
    let mut seq = 1;
    let build_turn = |number: usize| {
        let job_origin = json!({ "kind": "job", "job": "j", "run": number.to_string() });
        let origin = if number.is_multiple_of(5000) { json!({ "kind": "person" }) } else { job_origin };
        let mut entries = vec![
            json!({ "type": "user", "text": generate_sentence(number), "origin": origin }),
            json!({ "type": "assistant", "content": [{ "type": "text", "text": generate_sentence(number).repeat(9) }] }),
            json!({ "type": "turnEnd", "prompts": [seq + 1], "outcome": "completed", "usage": {} }),
        ];
        if number % 200 == 199 {
            entries.push(json!({ "type": "reset", "checkpoint": {} }));
        }
        for entry in &mut entries {
            seq += 1;
            entry["seq"] = seq.into();
            entry["time"] = "2027-01-01T00:00:00.000Z".into();
        }
        entries
    };
    append_lines(path.clone(), (0..TURN_COUNT).flat_map(build_turn));
    let mut time_prompt = || Some(time_command(&mut env.build_command(&["send", "s", "hi", "--wait"])));
    let baseline_median = measure_medians(15, &mut [&mut time_prompt])[0];
    let pid = env.read_daemon_pid().unwrap();
    let get_transcript_size = || path.metadata().unwrap().len();
    let read_heap_mib = || read_rollup_field(pid, "Pss_Anon:").unwrap();
    let initial_size = get_transcript_size();
    let initial_heap = read_heap_mib();
    assert!(initial_size > 128 << 20);

    env.run_job(&env.create_job(&["--every", "24h", "--to", "s", "hi"]));
    let started_at = Instant::now();
    let mut times = Vec::new();
    let mut peak_heap = 0.0_f64;
    while get_transcript_size() >= initial_size {
        assert!(started_at.elapsed().as_secs() < 60);
        times.extend(time_prompt());
        peak_heap = peak_heap.max(read_heap_mib());
    }
    let label =
        format!("Pruning a job's transcript from {} to {} MiB", initial_size >> 20, get_transcript_size() >> 20);
    print_row(&label, "ms", Some(started_at.elapsed().as_secs_f64() * 1e3), "", None);
    print_row(
        "The slowest prompt to that session meanwhile",
        "ms",
        compute_quantile(times, 0.9999),
        "agentd before, median",
        baseline_median,
    );
    print_row("The daemon's heap meanwhile, peak", "MiB", Some(peak_heap), "agentd before", Some(initial_heap));
}
