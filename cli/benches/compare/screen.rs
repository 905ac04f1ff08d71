//! Terminal client latency, measured in a virtual terminal of 100 columns and 30 rows.

use std::process::Command;
use std::time::{Duration, Instant};

use agentd_testkit::{Reply, Terminal};

use crate::measure::{find_peer, measure_medians, print_row};
use crate::turns::{build_interactive_pi_command, create_env, create_session_with_history};

const DELTA_COUNT: usize = 20_000;
/// The footers of agentd and Pi both show the working directory.
const FOOTER: &str = "/project";

/// Starts `command`, and returns its terminal and the milliseconds until `expected_text` is on the screen.
pub fn open_terminal(command: &Command, expected_text: &str) -> (Terminal, Option<f64>) {
    let started_at = Instant::now();
    let terminal = Terminal::spawn(command, 100, 30);
    terminal.wait_for_screen_text(expected_text);
    (terminal, Some(started_at.elapsed().as_secs_f64() * 1e3))
}

pub fn bench_screen() {
    let env = create_env();
    let pi = find_peer("pi");
    let build_agentd_command = || env.build_command(&[]);
    let build_pi_command = || Some(build_interactive_pi_command(&env, pi.clone()?, 0));
    let create_attach_benchmark = |message_count: usize| {
        let command = env.build_command(&["attach", &create_session_with_history(&env, message_count)]);
        move || open_terminal(&command, &format!("Message {}.", message_count - 1)).1
    };
    let mut time_short_attach = create_attach_benchmark(10);
    let mut time_long_attach = create_attach_benchmark(100_000);
    let times = measure_medians(
        9,
        &mut [&mut || open_terminal(&build_agentd_command(), FOOTER).1, &mut || {
            open_terminal(&build_pi_command()?, FOOTER).1
        }],
    );
    print_row("First paint of a new session", "ms", times[0], "Pi", times[1]);
    let times = measure_medians(15, &mut [&mut time_long_attach, &mut time_short_attach]);
    print_row("Attaching to a loaded session, 100,000 messages", "ms", times[0], "agentd with ten", times[1]);

    let time_stream = |command: Command| {
        env.model.enqueue_replies([Reply::text(&("some more words then\n ".repeat(DELTA_COUNT / 4) + "THE-END"))]);
        let (mut terminal, _) = open_terminal(&command, FOOTER);
        while !terminal.is_silent_for(Duration::from_millis(500)) {}
        let started_at = Instant::now();
        terminal.send_line("go");
        terminal.wait_for_screen_text("THE-END");
        Some(started_at.elapsed().as_secs_f64() * 1e3)
    };
    let times = measure_medians(
        3,
        &mut [&mut || time_stream(build_agentd_command()), &mut || time_stream(build_pi_command()?)],
    );
    print_row("A reply of 20,000 deltas on the screen", "ms", times[0], "Pi", times[1]);

    for _ in 0..1000 {
        env.run_ok(&["new"]);
    }
    let dashboard_command = env.build_command(&["attach"]);
    print_row(
        "First paint of the dashboard, 1,000 sessions",
        "ms",
        measure_medians(9, &mut [&mut || open_terminal(&dashboard_command, "idle").1])[0],
        "",
        None,
    );
    for (terminal, _) in [open_terminal(&build_agentd_command(), FOOTER), open_terminal(&dashboard_command, "idle")] {
        terminal.is_silent_for(Duration::from_millis(300));
        assert!((0..5).any(|_| terminal.is_silent_for(Duration::from_secs(3))), "the client redraws while idle");
    }
}
