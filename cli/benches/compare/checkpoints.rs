//! Checkpoints of a large real tree, beside git with a separate git directory.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use agentd_checkpoint::{Author, Limits, Progress, Project, Store};
use agentd_testkit::TestEnvironment;

use crate::AGENT;
use crate::measure::{measure_medians, print_row, read_rollup_field, time_command, time_operation};

const TREE_VARIABLE: &str = "CHECKPOINT_TREE";
const TURN_COUNT: usize = 1000;
const MIB: f64 = (1 << 20) as f64;

pub fn bench_checkpoints() {
    let Some(source) = std::env::var_os(TREE_VARIABLE) else {
        return eprintln!("{TREE_VARIABLE} does not name a source tree, so checkpoints are not measured");
    };
    let env = TestEnvironment::with_model(AGENT);
    time_command(env.build_program_command("cp").arg("-a").arg(Path::new(&source).join(".")).arg("."));
    let listing = env.build_program_command("find").args([".", "-type", "f"]).output().unwrap().stdout;
    let files: Vec<PathBuf> = String::from_utf8_lossy(&listing).lines().map(|path| env.project.join(path)).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut select_file = || &files[random.usize(..files.len())];
    let flush_disk = || time_command(&mut env.build_program_command("sync"));
    let run_turn = |command: &str| time_command(&mut env.build_command(&["send", "s", command, "--wait"]));
    let time_git = || {
        let mut command = env.build_program_command("sh");
        command.env("GIT_DIR", env.project.with_file_name("git")).env("GIT_WORK_TREE", &env.project);
        time_command(command.args(["-c", "[ -d $GIT_DIR ] || git init -q; git add -A && git write-tree"]))
    };
    let peer = "`git add -A && git write-tree`";

    env.run_ok(&["new", "--name", "s"]);
    flush_disk();
    let git_time = time_git();
    flush_disk();
    let label = format!("A turn with the first checkpoint of {} files", files.len());
    print_row(&label, "ms", Some(run_turn("!true")), peer, Some(git_time));
    let pid = env.read_daemon_pid().unwrap();
    let read_heap = |pid| read_rollup_field(pid, "Pss_Anon:");
    let measure_store = || Store::new(env.home.join("checkpoints"), Vec::new()).get_used_bytes() as f64 / MIB;
    let initial_size = measure_store();
    print_row("The store after it", "MiB", Some(initial_size), "", None);

    // The store is also used directly, to time a checkpoint apart from the rest of a turn.
    let store = Store::new(env.project.with_file_name("store"), Vec::new());
    let limits = Limits { max_bytes: 2 << 30, retention: Duration::MAX };
    let project = Project::new(&env.project);
    let take_checkpoint =
        || store.begin_call(&project, &Author::default(), None, limits, &Progress::default()).unwrap();
    take_checkpoint();
    flush_disk();
    let times = measure_medians(
        20,
        &mut [
            &mut || {
                writeln!(fs::File::options().append(true).open(select_file()).unwrap(), "// edit").unwrap();
                Some(time_operation(take_checkpoint))
            },
            &mut || Some(run_turn("!true")),
            &mut || Some(time_git()),
        ],
    );
    print_row("A checkpoint after one file changed", "ms", times[0], peer, times[2]);
    print_row(
        "A whole `agent send --wait` turn with that checkpoint and the closing one",
        "ms",
        times[1],
        peer,
        times[2],
    );

    for turn in 0..TURN_COUNT {
        run_turn(&format!("!echo '// turn {turn}' >> '{}'", select_file().display()));
    }
    print_row(
        "The store's growth in 1,000 turns that each change one file",
        "MiB",
        Some(measure_store() - initial_size),
        "",
        None,
    );
    print_row(
        "`agent diff` of those turns",
        "ms",
        Some(time_command(&mut env.build_command(&["diff", "s"]))),
        "",
        None,
    );
    print_row("`agent undo` of one", "ms", Some(time_command(&mut env.build_command(&["undo", "s"]))), "", None);
    let loaded_heap = read_heap(pid);
    // The daemon unloads a project after five idle minutes.
    std::thread::sleep(Duration::from_secs(330));
    print_row("The daemon's heap once the project is idle", "MiB", read_heap(pid), "while it is in use", loaded_heap);
    print_row("The first turn after that, which checks every file", "ms", Some(run_turn("!true")), peer, times[2]);
}
