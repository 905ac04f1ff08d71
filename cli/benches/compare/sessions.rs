//! The time and memory cost of many sessions.

use agentd_proto::v1;
use serde_json::json;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use agentd_testkit::{Reply, TestEnvironment, wait_until};

use crate::measure::{
    ChildGuard, build_runtime, evict_from_page_cache, find_peer, measure_medians, print_memory_rows, print_row,
    read_pss_mib, read_rollup_field, time_command,
};
use crate::{AGENT, homes, turns};

/// Starts a daemon with `count` sessions that have each completed one turn.
pub fn create_env_with_sessions(count: usize) -> TestEnvironment {
    let env = TestEnvironment::with_model(AGENT);
    env.model.set_default_reply(|_| Reply::text("Hello to you too."));
    for _ in 0..count {
        let name = env.run_ok(&["new", "hello"]);
        env.run_ok(&["wait", name.trim()]);
    }
    env
}

pub fn bench_list() {
    let env = create_env_with_sessions(100);
    let pueue = find_peer("pueue").zip(find_peer("pueued")).map(|(pueue, pueued)| {
        let daemon =
            ChildGuard(env.build_program_command(pueued).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        wait_until("pueued", || {
            env.build_program_command(&pueue).arg("status").output().unwrap().status.success().then_some(())
        });
        for _ in 0..100 {
            time_command(env.build_program_command(&pueue).args(["add", "--stashed", "true"]));
        }
        (pueue, daemon)
    });
    let mut time_agentd = || Some(time_command(&mut env.build_command(&["list"])));
    let mut time_pueue =
        || pueue.as_ref().map(|(pueue, _)| time_command(env.build_program_command(pueue).arg("status")));
    let mut time_startup = || Some(time_command(&mut env.build_command(&["--version"])));
    let times = measure_medians(300, &mut [&mut time_agentd, &mut time_pueue, &mut time_startup]);
    print_row("`agent list`, 100 sessions", "ms", times[0], "`pueue status`, 100 tasks", times[1]);
    print_row("Of that, starting the process (`agent --version`)", "ms", times[2], "", None);
}

pub fn bench_memory() {
    // Only one agentd daemon runs during each measurement, because a second one would share pages and lower the PSS.
    let restart_daemon = |env: &TestEnvironment| {
        env.run_ok(&["restart"]);
        std::thread::sleep(Duration::from_secs(3));
        env.read_daemon_pid()
    };
    evict_from_page_cache(AGENT.as_ref());
    let env = create_env_with_sessions(1);
    homes::add_jobs(&env, 100);
    let zeroclaw_pss = turns::configure_zeroclaw(&env).and_then(|zeroclaw| {
        evict_from_page_cache(&zeroclaw);
        for _ in 0..100 {
            time_command(env.build_program_command(&zeroclaw).args(["cron", "add", "0 3 1 1 *", "true"]));
        }
        let mut daemon = env.build_program_command(zeroclaw);
        let daemon = ChildGuard(daemon.args(["daemon", "--host", "127.0.0.1", "--port", "0"]).spawn().unwrap());
        std::thread::sleep(Duration::from_secs(3));
        read_pss_mib(daemon.0.id() as i32)
    });
    print_memory_rows("Idle daemon with 100 jobs, PSS", restart_daemon(&env), "ZeroClaw", zeroclaw_pss);
    drop(env);

    let env = create_env_with_sessions(1000);
    print_row("PSS with 1,000 idle sessions, just made", "MiB", env.read_daemon_pid().and_then(read_pss_mib), "", None);
    homes::add_jobs(&env, 10_000);
    std::thread::sleep(crate::load::IDLE_UNLOAD_DELAY);
    print_memory_rows("PSS with those and 10,000 jobs, a minute after they were made", env.read_daemon_pid(), "", None);
    print_row("PSS with the same after a restart", "MiB", restart_daemon(&env).and_then(read_pss_mib), "", None);
}

/// Measures the heap of a session that uses no extension, MCP server, Python or child session.
/// `BASELINE` is the path of the `agent` binary of another build.
pub fn bench_plain_session() {
    const SESSION_COUNT: usize = 200;
    let measure_session_heap = |agent: &Path| {
        let env = TestEnvironment::with_model(agent);
        let runtime = build_runtime();
        env.write_file("notes.txt", "Some notes.");
        env.model.set_default_reply(|request| match request.last_message().as_str() {
            "user: hi" => Reply::tool_call("read", json!({ "path": "notes.txt" })),
            _ => Reply::text("Hello."),
        });
        env.run_ok(&["-p", "hi"]);
        let client = homes::connect(&env, &runtime);
        let pid = env.read_daemon_pid().unwrap();
        let read_heap_kib = || read_rollup_field(pid, "Pss_Anon:").unwrap() * 1024.0;
        let initial_heap_kib = read_heap_kib();
        let create_attached_session = |_| {
            let session = env.run_ok(&["new"]).trim().to_owned();
            env.send_and_wait(&session, "hi");
            runtime.block_on(client.sessions().attach(v1::AttachRequest { session, ..Default::default() })).unwrap()
        };
        let _subscriptions = Vec::from_iter((0..SESSION_COUNT).map(create_attached_session));
        assert!(!env.has_daemon_spawned_process());
        (read_heap_kib() - initial_heap_kib) / SESSION_COUNT as f64
    };
    let baseline = std::env::var_os("BASELINE");
    let sizes = measure_medians(
        3,
        &mut [&mut || Some(measure_session_heap(AGENT.as_ref())), &mut || {
            Some(measure_session_heap(baseline.as_ref()?.as_ref()))
        }],
    );
    print_row(
        "Heap of an attached session that uses no extension; it starts no process",
        "KiB",
        sizes[0],
        "baseline",
        sizes[1],
    );
}

pub fn bench_scale() {
    let large_env = create_env_with_sessions(10_000);
    let empty_env = create_env_with_sessions(0);
    let time_cold_start = |env: &TestEnvironment| {
        env.run_ok(&["shutdown"]);
        Some(time_command(&mut env.build_command(&["-p", "hi"])))
    };
    let times = measure_medians(15, &mut [&mut || time_cold_start(&large_env), &mut || time_cold_start(&empty_env)]);
    print_row("Start-up to a first answer, 10,000 sessions stored", "ms", times[0], "agentd with none", times[1]);

    let create_load_benchmark = |message_count: usize| {
        let env = &empty_env;
        let name = homes::create_compacted_session(&empty_env, message_count);
        move || {
            env.run_ok(&["stop", &name]);
            Some(time_command(&mut env.build_command(&["send", &name, "hi", "--wait"])))
        }
    };
    let times = measure_medians(
        15,
        &mut [&mut create_load_benchmark(homes::MESSAGES_PER_100_MB), &mut create_load_benchmark(10)],
    );
    print_row("Waking a compacted 100 MB session, to its answer", "ms", times[0], "agentd with a small one", times[1]);
}
