//! A temporary home and project, with the daemon that the real `agent` binary starts for them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{ModelServer, Terminal, wait_until};

pub struct TestEnvironment {
    pub home: PathBuf,
    pub project: PathBuf,
    pub model: ModelServer,
    /// The complete set of environment variables of every command.
    pub variables: BTreeMap<String, String>,
    agent_path: PathBuf,
    _root_directory: TempDir,
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl TestEnvironment {
    /// Creates an environment with no model configured. `agent_path` is the `agent` binary.
    pub fn new(agent_path: impl Into<PathBuf>) -> Self {
        let root = tempfile::tempdir().unwrap();
        let [home, project, user] = ["home", "project", "user"].map(|name| {
            let directory = root.path().canonicalize().unwrap().join(name);
            fs::create_dir(&directory).unwrap();
            directory
        });
        let agent_path: PathBuf = agent_path.into();
        let path = format!("{}:{}", agent_path.parent().unwrap().display(), std::env::var("PATH").unwrap());
        let variables =
            [("AGENTD_HOME", home.to_str().unwrap()), ("HOME", user.to_str().unwrap()), ("PATH", &path), ("TZ", "UTC")];
        let variables = variables.map(|(name, value)| (name.into(), value.into())).into();
        Self { home, project, variables, model: ModelServer::start(), agent_path, _root_directory: root }
    }

    /// Creates an environment whose model is the mock server, named `mock/m`.
    pub fn with_model(agent_path: impl Into<PathBuf>) -> Self {
        let env = Self::new(agent_path);
        env.write_settings(json!({}), json!({}));
        env
    }

    /// Writes `settings` with the mock server added as the provider `mock`, which also gets the keys in `provider`.
    pub fn write_settings(&self, mut provider: Value, mut settings: Value) {
        provider["baseUrl"] = self.model.url.as_str().into();
        settings["providers"]["mock"] = provider;
        settings.as_object_mut().unwrap().entry("model").or_insert("mock/m".into());
        // A background refinement would consume scripted replies.
        settings.as_object_mut().unwrap().entry("autoRefine").or_insert(json!({ "enabled": false }));
        if !crate::can_confine() {
            // Without a kernel sandbox, every command would wait for approval.
            settings.as_object_mut().unwrap().entry("permissions").or_insert("full".into());
        }
        fs::write(self.home.join("settings.json"), format!("{settings:#}")).unwrap();
    }

    /// Adds `fields` to a provider in the settings, and keeps the rest of the file.
    pub fn update_provider(&self, name: &str, fields: Value) {
        let path = self.home.join("settings.json");
        let mut settings = fs::read(&path).map_or(json!({}), |bytes| serde_json::from_slice(&bytes).unwrap());
        for (field, value) in fields.as_object().unwrap() {
            settings["providers"][name][field] = value.clone();
        }
        fs::write(path, format!("{settings:#}")).unwrap();
    }

    /// Points the local presets at a server that lists nothing, so that `agent models` and `/model` do not contact
    /// the developer's own servers. Call it after [`Self::configure`], which replaces the settings.
    pub fn isolate_local_providers(&self) {
        static EMPTY_SERVER: LazyLock<ModelServer> = LazyLock::new(ModelServer::start);
        for name in ["ollama", "llama.cpp", "lmstudio", "vllm"] {
            self.update_provider(name, json!({ "baseUrl": EMPTY_SERVER.url }));
        }
    }

    /// Writes the file at `path`, relative to the project, and creates its parent directories.
    pub fn write_file(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.project.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    #[track_caller]
    pub fn read_file(&self, path: impl AsRef<Path>) -> String {
        fs::read_to_string(self.project.join(path)).unwrap()
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.build_program_command(&self.agent_path);
        command.args(arguments);
        command
    }

    /// Builds a command that runs `program` in the project, with only this environment's variables.
    pub fn build_program_command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.project).env_clear().envs(&self.variables);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn run_command(&self, arguments: &[&str]) -> Output {
        self.build_command(arguments).output().unwrap().into()
    }

    pub fn run_with_stdin(&self, arguments: &[&str], input: &[u8]) -> Output {
        let mut child = self.build_command(arguments).stdin(Stdio::piped()).spawn().unwrap();
        // The command may exit before it reads all of `input`, which breaks the pipe.
        let _ = child.stdin.take().unwrap().write_all(input);
        child.wait_with_output().unwrap().into()
    }

    /// Runs a command that must succeed, and returns its stdout.
    #[track_caller]
    pub fn run_ok(&self, arguments: &[&str]) -> String {
        let output = self.run_command(arguments);
        assert_eq!(output.code, 0, "agent {arguments:?}: {output:?}");
        output.stdout
    }

    /// Runs a command that must exit with 1, and returns its stderr.
    #[track_caller]
    pub fn run_expecting_failure(&self, arguments: &[&str]) -> String {
        let output = self.run_command(arguments);
        assert_eq!(output.code, 1, "agent {arguments:?}: {output:?}");
        output.stderr
    }

    #[track_caller]
    pub fn run_json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.run_ok(&[arguments, &["--json"]].concat())).unwrap()
    }

    /// Sends the prompt `text`, asserts that its turn completes, and returns the reply.
    #[track_caller]
    pub fn send_and_wait(&self, session: &str, text: &str) -> String {
        self.run_ok(&["send", session, text, "--wait"])
    }

    /// Returns the session `name` from `list --all`, or null if there is no such session.
    #[track_caller]
    pub fn get_session(&self, name: &str) -> Value {
        let sessions = self.run_json(&["list", "--all"]);
        sessions.as_array().unwrap().iter().find(|session| session["name"] == name).unwrap_or(&Value::Null).clone()
    }

    /// Returns the transcript entries of `session` whose type is `entry_type`.
    #[track_caller]
    pub fn read_entries(&self, session: &str, entry_type: &str) -> Vec<Value> {
        let log = self.run_ok(&["log", session, "--json"]);
        log.lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .filter(|entry| entry["type"] == entry_type)
            .collect()
    }

    pub fn get_transcript_path(&self, session: &str) -> PathBuf {
        self.home.join(format!("sessions/{}.jsonl", self.get_session(session)["id"].as_str().unwrap()))
    }

    /// Waits until the newest run of `job_id` has `status`, and returns that run.
    #[track_caller]
    pub fn wait_for_run_status(&self, job_id: &str, status: &str) -> Value {
        let get_newest_run = || self.run_json(&["schedule", "runs", job_id])[0].clone();
        wait_until(&format!("a {status} run"), || Some(get_newest_run()).filter(|run| run["status"] == status))
    }

    /// Creates a job, and returns its id.
    #[track_caller]
    pub fn create_job(&self, arguments: &[&str]) -> String {
        self.run_json(&[&["schedule"], arguments].concat())["id"].as_str().unwrap().into()
    }

    /// Runs a job now, and returns the run once it has ended.
    #[track_caller]
    pub fn run_job(&self, job_id: &str) -> Value {
        self.run_ok(&["schedule", "run", job_id]);
        wait_until("the run to end", || {
            Some(self.run_json(&["schedule", "runs", job_id])[0].clone()).filter(|run| run["finishedAt"].is_string())
        })
    }

    /// Waits for an inbox item whose text contains `text`, and returns that item.
    #[track_caller]
    pub fn wait_for_inbox_item(&self, text: &str) -> Value {
        let find_item = || {
            self.run_json(&["inbox"])
                .as_array()?
                .iter()
                .find(|item| item["text"].as_str().unwrap().contains(text))
                .cloned()
        };
        wait_until(&format!("an item with {text:?}"), find_item)
    }

    /// Runs `agent` in a virtual terminal of 100 columns and 30 rows.
    pub fn spawn_terminal(&self, arguments: &[&str]) -> Terminal {
        Terminal::spawn(&self.build_command(arguments), 100, 30)
    }

    /// Returns the pid of this home's daemon, or `None` if no daemon holds the lock file.
    pub fn read_daemon_pid(&self) -> Option<i32> {
        let lock_path = self.home.join("agentd.lock");
        File::open(&lock_path).ok()?.try_lock_shared().err()?;
        fs::read_to_string(lock_path).ok()?.trim().parse().ok()
    }

    /// Returns whether the daemon has, or has had, a child process. Linux only.
    pub fn has_daemon_spawned_process(&self) -> bool {
        let process_directory = PathBuf::from(format!("/proc/{}", self.read_daemon_pid().unwrap()));
        let has_child =
            |thread: fs::DirEntry| fs::read(thread.path().join("children")).is_ok_and(|pids| !pids.is_empty());
        let has_live_child = process_directory.join("task").read_dir().unwrap().flatten().any(has_child);
        // The ninth field after the name is `cminflt`, the minor page faults of the children that have exited.
        let stat = fs::read_to_string(process_directory.join("stat")).unwrap();
        has_live_child || stat.rsplit(") ").next().unwrap().split(' ').nth(8) != Some("0")
    }

    /// Sends SIGKILL, and waits until the daemon has exited.
    pub fn kill_daemon(&self) {
        self.signal_daemon(Signal::KILL);
    }

    /// Sends SIGTERM, and waits until the daemon has exited.
    pub fn terminate_daemon(&self) {
        self.signal_daemon(Signal::TERM);
    }

    fn signal_daemon(&self, signal: Signal) {
        if let Some(pid) = self.read_daemon_pid() {
            // The daemon may have exited since its pid was read.
            let _ = kill_process(Pid::from_raw(pid).unwrap(), signal);
            wait_until("the daemon to end", || (self.read_daemon_pid() != Some(pid)).then_some(()));
        }
    }
}

impl Drop for TestEnvironment {
    fn drop(&mut self) {
        self.kill_daemon();
        if std::thread::panicking() {
            // There is no log if no daemon has started.
            eprintln!("daemon log:\n{}", fs::read_to_string(self.home.join("agentd.log")).unwrap_or_default());
        }
    }
}

impl From<std::process::Output> for Output {
    fn from(output: std::process::Output) -> Self {
        let decode_utf8 = |bytes| String::from_utf8(bytes).unwrap();
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: decode_utf8(output.stdout),
            stderr: decode_utf8(output.stderr),
        }
    }
}
