//! Timing, memory and printing.

use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Instant;

/// Returns the path of the peer program `name`, if it is on `PATH`.
pub fn find_peer(name: &str) -> Option<PathBuf> {
    let program_path = std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|directory| directory.join(name))
        .find(|path| path.is_file());
    if program_path.is_none() {
        eprintln!("{name} is not on PATH, so its measurements are skipped");
    }
    program_path
}

/// Runs `command`, asserts that it succeeds, and returns its duration in milliseconds.
pub fn time_command(command: &mut Command) -> f64 {
    let started_at = Instant::now();
    let output = command.output().unwrap();
    let elapsed = started_at.elapsed();
    assert!(output.status.success(), "{command:?}: {output:?}");
    elapsed.as_secs_f64() * 1e3
}

/// Returns the median of each benchmark. The benchmarks are interleaved, so that load changes affect them equally.
pub fn measure_medians(round_count: usize, benchmarks: &mut [&mut dyn FnMut() -> Option<f64>]) -> Vec<Option<f64>> {
    let mut samples = vec![Vec::new(); benchmarks.len()];
    for round in 0..=round_count {
        for (benchmark, samples) in benchmarks.iter_mut().zip(&mut samples) {
            let sample = benchmark();
            // The first round warms the caches.
            if round > 0 {
                samples.extend(sample);
            }
        }
    }
    samples.into_iter().map(|samples| compute_quantile(samples, 0.5)).collect()
}

pub fn compute_quantile(mut samples: Vec<f64>, fraction: f64) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    samples.get((samples.len() as f64 * fraction) as usize).copied()
}

/// Returns the proportional set size of process `pid` in MiB. Linux only.
pub fn read_pss_mib(pid: i32) -> Option<f64> {
    read_rollup_field(pid, "Pss:")
}

/// Evicts `program` from the page cache, as a reboot would. A newly written file is cached in larger folios, which
/// adds several MiB to the program's PSS. Requires GNU dd.
pub fn evict_from_page_cache(program: &Path) {
    std::fs::File::open(program).unwrap().sync_all().unwrap();
    // Without GNU dd the file stays cached, which only increases the measured PSS.
    let _ = Command::new("dd").arg(format!("if={}", program.display())).args(["iflag=nocache", "count=0"]).output();
}

/// Prints the PSS of process `pid`, and a second row with its file-backed part.
pub fn print_memory_rows(label: &str, pid: Option<i32>, peer_name: &str, peer_value: Option<f64>) {
    print_row(label, "MiB", pid.and_then(read_pss_mib), peer_name, peer_value);
    print_row(
        "Of that, pages of the program and its libraries",
        "MiB",
        pid.and_then(|pid| read_rollup_field(pid, "Pss_File:")),
        "",
        None,
    );
}

/// Returns the field `name` of `/proc/<pid>/smaps_rollup` in MiB, or `None` if it cannot be read.
pub fn read_rollup_field(pid: i32, name: &str) -> Option<f64> {
    let rollup = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    let kib: f64 = rollup.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()?;
    Some(kib / 1024.0)
}

/// Returns the total CPU time of all threads of process `pid`. Linux only.
pub fn read_cpu_seconds(pid: i32) -> Option<f64> {
    let read_nanoseconds = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    };
    Some(std::fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten().filter_map(read_nanoseconds).sum::<f64>() / 1e9)
}

pub fn print_row(label: &str, unit: &str, agentd_value: Option<f64>, peer_name: &str, peer_value: Option<f64>) {
    let format_value = |value: f64| format!("{value:.*} {unit}", if value < 10.0 { 2 } else { 1 });
    let ratio = agentd_value
        .zip(peer_value)
        .map(|(agentd_value, peer_value)| format!("{:.3}", agentd_value / peer_value))
        .unwrap_or_default();
    let peer_cell =
        peer_value.map(|peer_value| format!("{peer_name}: {}", format_value(peer_value))).unwrap_or_default();
    println!("| {label} | {} | {peer_cell} | {ratio} |", agentd_value.map(format_value).unwrap_or_default());
}

/// A child process that is killed on drop.
pub struct ChildGuard(pub Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        // Errors are ignored, because the process may have exited already and `drop` cannot report them.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Returns the median of up to 15 samples. Sampling stops after 0.7 s. `take_sample` returns milliseconds.
pub fn sample_median(mut take_sample: impl FnMut() -> f64) -> f64 {
    let started_at = Instant::now();
    let mut samples = vec![take_sample()];
    while samples.len() < 15 && started_at.elapsed().as_secs_f64() < 0.7 {
        samples.push(take_sample());
    }
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) / 2]
}

/// Returns the duration of `operation` in milliseconds.
pub fn time_operation<T>(operation: impl FnOnce() -> T) -> f64 {
    let started_at = Instant::now();
    operation();
    started_at.elapsed().as_secs_f64() * 1e3
}

/// Formats a table cell from the milliseconds of the small home and the large home.
pub fn format_time_pair(times: [f64; 2]) -> String {
    times.map(|time| format!("{time:.*}", usize::from(time < 100.0))).join(" / ")
}

pub fn build_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}
