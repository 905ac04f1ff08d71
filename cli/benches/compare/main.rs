//! Compares the release binaries with the peer programs on `PATH`, and prints the tables of docs/performance.md.
//! `cargo bench --bench compare [-- GROUP...]`
#![expect(clippy::unwrap_used, reason = "a failure here is a failed benchmark")]

mod academy;
mod calls;
mod checkpoints;
mod commands;
mod homes;
mod images;
mod jobs;
mod load;
mod measure;
mod pruning;
mod screen;
mod sessions;
mod slash;
mod turns;

const AGENT: &str = env!("CARGO_BIN_EXE_agent");

fn main() {
    let groups: &[(&str, fn())] = &[
        ("list", sessions::bench_list),
        ("memory", sessions::bench_memory),
        ("prompt", turns::bench_prompt),
        ("pictures", images::bench_images),
        ("steps", turns::bench_steps),
        ("jobs", jobs::bench_jobs),
        ("guardrails", turns::bench_guardrails),
        ("learning", turns::bench_learning),
        ("extensions", turns::bench_extensions),
        ("plain", sessions::bench_plain_session),
        ("academy", academy::measure_academy),
        ("screen", screen::bench_screen),
        ("scale", sessions::bench_scale),
        ("pruning", pruning::bench_pruning),
        ("checkpoints", checkpoints::bench_checkpoints),
        ("streaming", load::bench_streaming),
        ("commands", commands::bench_commands),
    ];
    let filters: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if filters == ["soak"] {
        return load::run_soak_test();
    }
    println!("| Measure | agentd | Peer | Ratio |\n|---|---|---|---|");
    for (name, run_group) in groups {
        if filters.is_empty() || filters.iter().any(|filter| filter == name) {
            run_group();
        }
    }
}
