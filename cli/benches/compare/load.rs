//! The daemon under load: 100 concurrent streams, and a 20-minute soak test with misbehaving clients.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::{Duration, Instant};

use agentd_proto::v1;
use agentd_testkit::{Reply, TestEnvironment};
use serde_json::json;

use crate::homes::connect;
use crate::measure::{
    ChildGuard, build_runtime, compute_quantile, print_row, read_pss_mib, read_rollup_field, time_command,
};
use crate::sessions::create_env_with_sessions;

/// The time after which idle sessions have been unloaded.
pub const IDLE_UNLOAD_DELAY: Duration = Duration::from_secs(60);
const STREAMING_DURATION: Duration = Duration::from_secs(10);

pub fn bench_streaming() {
    let env = create_env_with_sessions(100);
    let runtime = build_runtime();
    let read_pss = || env.read_daemon_pid().and_then(read_pss_mib);
    let sample_list_latency = |duration: Duration| {
        let started_at = Instant::now();
        let mut times = Vec::new();
        let mut peak_pss = 0.0_f64;
        while started_at.elapsed() < duration {
            times.extend((0..20).map(|_| time_command(&mut env.build_command(&["list"]))));
            peak_pss = peak_pss.max(read_pss().unwrap_or_default());
        }
        (times, peak_pss)
    };
    let (idle_times, initial_pss) = sample_list_latency(Duration::from_secs(2));
    let reply = Reply::text(&"word ".repeat(600)).with_event_delay(Duration::from_millis(20));
    env.model.set_default_reply(move |_| reply.clone());
    let client = connect(&env, &runtime);
    let sessions = env.run_json(&["list"]);
    let stream_reply = |session: &serde_json::Value| {
        let mut sessions = client.sessions();
        let session = session["id"].as_str().unwrap().to_owned();
        async move {
            let attach_request = v1::AttachRequest { session: session.clone(), ..Default::default() };
            let mut events = sessions.attach(attach_request).await.unwrap().into_inner();
            sessions.send(v1::SendRequest { session, text: "Go on.".into(), ..Default::default() }).await.unwrap();
            let is_complete_reply = |entry: &v1::Entry| matches!(&entry.kind, Some(v1::entry::Kind::Reply(reply)) if reply.text.len() > 2000);
            while !matches!(events.message().await.unwrap().unwrap().kind, Some(v1::attach_event::Kind::Entries(batch)) if batch.entries.iter().any(is_complete_reply))
            {
            }
        }
    };
    let (busy_times, peak_pss) = std::thread::scope(|scope| {
        let all_streams = async {
            tokio::task::JoinSet::from_iter(sessions.as_array().unwrap().iter().map(stream_reply)).join_all().await
        };
        scope.spawn(|| runtime.block_on(all_streams));
        env.model.wait_for_request(199);
        sample_list_latency(STREAMING_DURATION)
    });
    drop((client, runtime));
    print_row("100 sessions streaming 50 deltas a second to a client each, peak PSS", "MiB", Some(peak_pss), "", None);
    print_row(
        "`agent list` meanwhile, p99",
        "ms",
        compute_quantile(busy_times, 0.99),
        "agentd when idle, median",
        compute_quantile(idle_times, 0.5),
    );
    std::thread::sleep(IDLE_UNLOAD_DELAY);
    print_row("PSS a minute afterwards", "MiB", read_pss(), "agentd before", Some(initial_pss));
}

pub fn run_soak_test() {
    let env = TestEnvironment::new(crate::AGENT);
    let mut rng = fastrand::Rng::with_seed(1);
    let settings = json!({ "budget": { "dailyTokens": 1_u64 << 40 }, "unattendedHistoryBytes": 256 << 10 });
    env.write_settings(json!({ "contextWindow": 32_000 }), settings);
    env.model.set_default_reply(|request| match request.last_message().as_str() {
        "user: work" => Reply::tool_call("bash", json!({ "command": "seq 500" })),
        _ => Reply::text(&"Some words. ".repeat(100)).with_usage(request.body.len() as u64 / 4, 300),
    });
    let sessions = Vec::from_iter((0..20).map(|_| env.run_ok(&["new"]).trim().to_owned()));
    // Each transcript exceeds the pipe and socket buffers, so a client that does not read stalls in the first minute.
    for session in sessions.iter().cycle().take(20 * 300) {
        env.send_and_wait(session, "work");
        env.model.take_requests();
    }
    env.create_job(&["--every", "1s", "--fresh", "work"]);
    env.create_job(&["--every", "1s", "--to", &sessions[0], "hi"]);
    env.run_ok(&["new", "--name", "unattended"]);
    env.create_job(&["--every", "1s", "--to", "unattended", "work"]);
    let unattended_transcript = env.get_transcript_path("unattended");
    let pid = env.read_daemon_pid().unwrap();
    let started_at = Instant::now();
    let mut stalled_clients = VecDeque::new();
    let mut idle_connections = VecDeque::new();
    let mut client_count = 0;
    println!(
        "| Minute | Clients so far | PSS, MiB | Of that, heap and stacks | Threads | Descriptors | Store, MiB | A job's transcript, KiB |\n|---|---|---|---|---|---|---|---|"
    );
    for minute in 1..=20 {
        while started_at.elapsed().as_secs() < minute * 60 {
            let session = &sessions[rng.usize(..sessions.len())];
            match rng.u8(..10) {
                // The client's stdout is never read, so the client soon stops reading from the daemon.
                0 => stalled_clients
                    .push_back(ChildGuard(env.build_command(&["log", session, "--follow"]).spawn().unwrap())),
                // The client connects and never sends a request.
                1 => idle_connections.push_back(UnixStream::connect(env.home.join("agentd.sock")).unwrap()),
                2 => drop(ChildGuard(
                    env.build_command(&["send", session, "work", "--wait"]).stdout(Stdio::null()).spawn().unwrap(),
                )),
                3 => drop(env.run_ok(&["rm", env.run_json(&["-p", "work"])["session"].as_str().unwrap()])),
                4 => env.spawn_terminal(&["attach", session]).wait_for_screen_text("mock/m"),
                5 => drop(env.run_ok(&["list"])),
                6 => drop(env.send_and_wait(session, "work")),
                _ => drop(env.send_and_wait(session, "hi")),
            }
            stalled_clients.retain_back(20);
            idle_connections.retain_back(20);
            env.model.take_requests();
            client_count += 1;
            std::thread::sleep(Duration::from_millis(50));
        }
        let count_proc_entries = |directory| std::fs::read_dir(format!("/proc/{pid}/{directory}")).unwrap().count();
        let store_mib = env.home.join("store/db").metadata().unwrap().len() >> 20;
        let transcript_kib = unattended_transcript.metadata().unwrap().len() >> 10;
        let total_pss = read_pss_mib(pid).unwrap();
        let anonymous_pss = read_rollup_field(pid, "Pss_Anon:").unwrap();
        println!(
            "| {minute} | {client_count} | {total_pss:.1} | {anonymous_pss:.1} | {} | {} | {store_mib} | {transcript_kib} |",
            count_proc_entries("task"),
            count_proc_entries("fd")
        );
    }
}
