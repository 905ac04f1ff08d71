//! Interleaves random operations of an agent and a user. After an undo the project must equal a twin directory that
//! received only the user's operations. `CASES=500 SEED=0` runs more cases, or others.

use std::path::Path;

use fastrand::Rng;

use crate::fixture::{Fixture, read_git_state, read_tree, run_shell};

/// Both sides edit `.env`, on lines that are apart.
const SETUP: &str = "git init -qb main; git config gc.auto 0; echo .env > .gitignore; seq 40 > .env; mkdir -p src/deep
    seq 9 > a; seq 5000 > src/b; echo c > src/deep/c; git add -A; git commit -qm one; git tag base
    echo d > d; git add d; git commit -qm two; git branch side";

const AGENT_GIT_COMMANDS: [&str; 14] = [
    "git add -A",
    "git add -A; git commit -qm agent",
    "git reset -q --hard",
    "git reset -q --hard HEAD~",
    "git clean -qfd",
    "git stash -q",
    "git stash -qu",
    "git stash pop -q",
    "git checkout -qb topic/x",
    "git checkout -q --detach base",
    "git branch -qD side",
    "git tag agent",
    "git reflog expire --expire=now --all; git gc -q --prune=now",
    "rm -rf .git",
];

/// Returns a command on one of `paths`, or on a new path in `directory`. It may fail.
fn generate_file_command(rng: &mut Rng, directory: &str, paths: &[String]) -> String {
    let new_path = format!("{directory}/{}", ["x", "y", "z z", "é", "sub"][rng.usize(..5)]);
    let path = rng.choice(paths).unwrap_or(&new_path);
    let number = rng.u32(..);
    let command = match rng.usize(..10) {
        0 => format!("[ -L '{new_path}' ] || echo {number} > '{new_path}'"),
        1 => format!("[ -L '{path}' ] || echo {number} >> '{path}'"),
        2 => format!("[ -L '{path}' ] || printf '\\0{number}' > '{path}'"),
        3 => format!("rm -rf '{path}'"),
        4 => format!("rm -rf '{new_path}'; mv '{path}' '{new_path}'"),
        5 => format!("[ -L '{path}' ] || chmod {} '{path}'", ["700", "755", "750"][rng.usize(..3)]),
        6 => format!("rm -rf '{path}'; ln -s target{number} '{path}'"),
        7 => format!("rm -rf '{path}'; mkdir '{path}'; echo {number} > '{path}/inner'"),
        8 => format!("rm -rf '{path}'; echo {number} > '{path}'"),
        _ => format!("mkdir '{new_path}'"),
    };
    format!("mkdir -p '{directory}'; {command}")
}

fn list_paths(root: &Path) -> Vec<String> {
    let paths = read_tree(root).into_keys().map(|path| path.display().to_string());
    paths.filter(|path| !path.starts_with('.')).collect()
}

fn generate_line_edit(rng: &mut Rng, lines: std::ops::Range<usize>) -> String {
    format!("sed '{}s/.*/{}/' .env > ../line; cat ../line > .env", rng.usize(lines), rng.u32(..))
}

fn run_case(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let mut fixture = Fixture::new(SETUP);
    let root = fixture.project.root.clone();
    let twin = root.with_file_name("twin");
    let mut log = Vec::new();
    let mut tolerate_failure = |actor: &str, command: String| {
        log.push(format!("{actor}: {command}"));
        format!("(set +e; {command}) 2>/dev/null || true")
    };
    for _ in 0..4 {
        let command = generate_file_command(&mut rng, "early", &list_paths(&root));
        fixture.run(&tolerate_failure("user", command + ["", "; git add -A", "; git stash -q"][rng.usize(..3)]));
    }
    fixture.run("cp -a . ../twin");

    for call_index in 0..rng.usize(1..5) {
        fixture.begin_call().unwrap();
        for _ in 0..rng.usize(1..4) {
            let command = match rng.usize(..6) {
                0 | 1 => AGENT_GIT_COMMANDS[rng.usize(..AGENT_GIT_COMMANDS.len())].into(),
                2 => generate_line_edit(&mut rng, 1..15),
                _ => generate_file_command(&mut rng, "agent", &list_paths(&root)),
            };
            fixture.run(&tolerate_failure("agent", command));
        }
        if rng.usize(..5) == 0 {
            fixture.reopen();
        }
        fixture.store.end_call(&fixture.project, "s", fixture.limits).unwrap();

        let directory = format!("user{call_index}");
        let own_paths = [format!("{directory}/x"), format!("{directory}/y")];
        let mut commands: Vec<_> = (0..3).map(|_| generate_file_command(&mut rng, &directory, &own_paths)).collect();
        commands.push(generate_line_edit(&mut rng, 25..40));
        if root.join(".git").exists() {
            commands.push(
                ["git status".into(), "git gc -q".into(), format!("git tag {directory} base")][rng.usize(..3)].clone(),
            );
        }
        let script = tolerate_failure("user", commands.join("; "));
        fixture.run(&script);
        run_shell(&twin, &script);
    }

    let context = format!("seed {seed}:\n{}", log.join("\n"));
    let state_before_undo = (read_tree(&root), read_git_state(&root));
    let undo = fixture.end_turn(true).map(|record| fixture.revert(&record, false).expect(&context));
    assert_eq!(read_tree(&root), read_tree(&twin), "{context}");
    assert_eq!(read_git_state(&root), read_git_state(&twin), "{context}");
    if let Some(undo) = undo {
        fixture.revert(&undo.record, false).expect(&context);
        assert_eq!((read_tree(&root), read_git_state(&root)), state_before_undo, "after the redo, {context}");
    }
}

#[test]
fn undo_reverts_the_agent_and_keeps_the_user_and_redo_reverses_it() {
    let read_number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first_seed: u64 = read_number("SEED", 0);
    for seed in first_seed..first_seed + read_number("CASES", 20) {
        run_case(seed);
    }
}
