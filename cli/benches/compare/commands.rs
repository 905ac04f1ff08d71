//! Every CLI command, on a small and a large home. Uppercase words are placeholders for `Home::resolve_placeholder`.

use crate::homes::{Home, MESSAGES_PER_100_MB};
use crate::measure::{format_time_pair, sample_median, time_command, time_operation};

const COMMANDS: &str = "status; list; inbox; usage; models; doctor; trust; logout; service status; completions bash; \
    man pages; -p hi; new; send long hi; wait long; interrupt long; log long --tail 50; log long; context long; search absent; \
    export long --output FILE; fork long; rename SPARE NEW; stop SPARE; rm SPARE; approve REQUEST; deny REQUEST; \
    schedule --at +1d --to long hi; schedule list; schedule show JOB; schedule runs JOB; schedule runs -n 20; schedule runs; \
    schedule run JOB; schedule pause JOB; schedule resume JOB; schedule cancel SPARE-JOB; schedule preview --cron @daily; \
    harness list; harness check bash {}; harness backtest; harness revoke GRANT; \
    memory list; memory search word7; memory show MEMORY; memory add NEW; memory edit MEMORY NEW; memory share MEMORY; \
    memory rm MEMORY; note list; note search absent; note show NOTE; note add NEW; note edit NOTE NEW; note rm NOTE; \
    refine log; refine show EVENT; refine rollback EVENT; refine eval CASE --samples 2; consolidate --session long; \
    academy status; academy stats; academy remind; academy import words.csv --out FILE; inbox clear; backup FILE; restart";

pub fn bench_commands() {
    let homes = [Home::new(10, 100), Home::new(10_000, MESSAGES_PER_100_MB)];
    for (home, count) in homes.iter().zip([10, 10_000]) {
        home.env.isolate_local_providers();
        home.env.write_file(
            "words.csv",
            String::from_iter((0..count).map(|index| format!("Question {index}?,An answer.\n"))),
        );
    }
    println!("\n| `agent` | Small / large, ms |\n|---|---|");
    let bench_row = |label: &str, take_sample: &dyn Fn(&Home) -> f64| {
        println!(
            "| `{label}` | {} |",
            format_time_pair(homes.each_ref().map(|home| sample_median(|| take_sample(home))))
        );
        for home in &homes {
            home.env.model.take_requests();
        }
    };
    for line in COMMANDS.split("; ") {
        bench_row(line, &|home| {
            let milliseconds = time_command(
                home.env.build_command(&[]).args(line.split(' ').map(|word| home.resolve_placeholder(word))),
            );
            if line.starts_with("fork") {
                home.env.run_ok(&["rm", home.env.run_json(&["list"])[0]["name"].as_str().unwrap()]);
            }
            milliseconds
        });
    }
    bench_row("login mock", &|home| {
        time_operation(|| assert_eq!(home.env.run_with_stdin(&["login", "mock"], b"key").code, 0))
    });
    bench_row("shutdown", &|home| {
        home.env.run_ok(&["inbox"]);
        time_command(&mut home.env.build_command(&["shutdown"]))
    });
    bench_row("service install", &|home| time_install_and_uninstall(home)[0]);
    bench_row("service uninstall", &|home| time_install_and_uninstall(home)[1]);
    bench_row("restore FILE", &|home| {
        home.env.run_ok(&["backup", &home.resolve_placeholder("FILE")]);
        home.env.run_ok(&["shutdown"]);
        time_command(&mut home.env.build_command(&["restore", "file"]))
    });
    bench_row("attach long", &|home| {
        home.env.send_and_wait("long", "/name");
        crate::screen::open_terminal(&home.env.build_command(&["attach", "long"]), "named long").1.unwrap()
    });
    bench_row("attach", &|home| crate::screen::open_terminal(&home.env.build_command(&["attach"]), "idle").1.unwrap());
    crate::calls::bench_calls(&homes);
    crate::slash::bench_slash_commands(&homes);
}

/// Times `agent service install` and `agent service uninstall` with a no-op stub as the service manager.
fn time_install_and_uninstall(home: &Home) -> [f64; 2] {
    let stub_directory = tempfile::tempdir().unwrap();
    for manager in ["systemctl", "launchctl"] {
        std::os::unix::fs::symlink("/usr/bin/true", stub_directory.path().join(manager)).unwrap();
    }
    home.env.run_ok(&["inbox"]);
    ["install", "uninstall"]
        .map(|action| time_command(home.env.build_command(&["service", action]).env("PATH", stub_directory.path())))
}
