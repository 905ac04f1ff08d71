//! Home directories populated with many sessions, jobs and memories.

use std::path::PathBuf;

use agentd_client::Client;
use agentd_proto::v1;
use agentd_testkit::{Reply, TestEnvironment, wait_until};
use serde_json::{Value, json};

use crate::measure::{build_runtime, time_command};
use crate::turns::{CONTEXT_WINDOW, append_lines, create_session_with_history};

/// The number of messages in a transcript of 100 MB.
pub const MESSAGES_PER_100_MB: usize = 250_000;

/// A populated home directory. The session with the long transcript is named `long`.
pub struct Home {
    pub env: TestEnvironment,
    pub runtime: tokio::runtime::Runtime,
    pub job: String,
}

impl Home {
    /// Creates `count` sessions, jobs and memories, ten runs per job, and one session with `message_count` messages.
    pub fn new(count: usize, message_count: usize) -> Self {
        let env = crate::sessions::create_env_with_sessions(count);
        env.write_settings(json!({ "contextWindow": CONTEXT_WINDOW }), json!({}));
        env.model.set_default_reply(|request| {
            if request.as_text().contains(r#""content":"risky"}]"#) {
                Reply::tool_call("bash", json!({ "command": "echo risky" }))
            } else {
                Reply::text(r#"{"edits": [], "policies": [], "operations": []}"#)
            }
        });
        env.write_file(
            ".agent/harness.json",
            r#"{"policies": [{"name": "ask", "pattern": "risky", "action": "confirm"}]}"#,
        );
        add_memories(&env, count);
        add_jobs(&env, count);
        add_runs(&env);
        env.run_ok(&["rename", &create_compacted_session(&env, message_count), "long"]);
        let job = env.create_job(&["--every", "100d", "--to", "long", "/name"]);
        Self { env, runtime: build_runtime(), job }
    }

    pub fn connect_client(&self) -> Client {
        connect(&self.env, &self.runtime)
    }

    pub fn build_caller(&self) -> Option<v1::Caller> {
        Some(v1::Caller { cwd: self.env.project.display().to_string(), env: self.env.variables.clone() })
    }

    /// Creates the resource that the placeholder `word` names, and returns its id. Returns any other word unchanged.
    pub fn resolve_placeholder(&self, word: &str) -> String {
        let env = &self.env;
        let get_string = |value: Value, key: &str| value[key].as_str().unwrap().to_owned();
        let wait_for_inbox_item = |kind: &str| {
            let find_item = || env.run_json(&["inbox"]).as_array()?.iter().find(|item| item["kind"] == kind).cloned();
            get_string(wait_until(kind, find_item), "id")
        };
        match word {
            "NEW" => format!("new-{}", fastrand::u64(..)),
            "SPARE" => env.run_ok(&["new"]).trim().into(),
            "JOB" => {
                env.run_ok(&["schedule", "resume", &self.job]);
                self.job.clone()
            }
            "SPARE-JOB" => env.create_job(&["--at", "+1d", "--to", "long", "hi"]),
            "MEMORY" | "NOTE" => get_string(env.run_json(&[&word.to_lowercase(), "add", "Something."]), "id"),
            "EVENT" => get_string(env.run_json(&["memory", "add", "Something."]), "event"),
            "CASE" => {
                let name = self.resolve_placeholder("SPARE");
                env.send_and_wait(&name, "A question.");
                let case =
                    json!({ "entry": env.read_entries(&name, "assistant")[0]["seq"], "check": { "matches": "edits" } });
                let edit = json!({ "op": "add", "kind": "note", "content": self.resolve_placeholder("NEW"), "evidence": ["instruction"] });
                env.model.enqueue_replies([Reply::text(&json!({ "edits": [edit], "case": case }).to_string())]);
                env.send_and_wait(&name, "/refine do better");
                get_string(env.run_json(&["refine", "log", "-n", "1"])[0].clone(), "id")
            }
            "REQUEST" => {
                env.run_ok(&["send", "long", "risky", "--follow-up"]);
                wait_for_inbox_item("approval")
            }
            "QUESTION" => {
                if env.run_command(&["wait", "asker"]).code != 0 {
                    env.write_file("probe.py", include_str!("../../tests/fixtures/probe.py"));
                    env.run_ok(&["new", "--name", "asker", "-e", "probe.py"]);
                }
                env.model.enqueue_replies([Reply::tool_call("probe", json!({ "code": "call('ask', text='Which?')" }))]);
                env.run_ok(&["send", "asker", "Ask me."]);
                wait_for_inbox_item("question")
            }
            "PROVIDER" => {
                assert_eq!(env.run_with_stdin(&["login", "mock"], b"key").code, 0);
                "mock".into()
            }
            "GRANT" => {
                env.run_ok(&["approve", "--always", &self.resolve_placeholder("REQUEST")]);
                env.run_ok(&["wait", "long"]);
                get_string(env.run_json(&["harness"])["grants"][0].clone(), "id")
            }
            "FILE" => {
                // The file does not exist on first use.
                let _ = std::fs::remove_file(env.project.join("file"));
                env.project.join("file").display().to_string()
            }
            word => word.into(),
        }
    }
}

pub fn connect(env: &TestEnvironment, runtime: &tokio::runtime::Runtime) -> Client {
    let home = agentd_proto::Home { config: env.home.clone(), state: env.home.clone() };
    runtime.block_on(Client::connect(&home)).unwrap()
}

/// Word frequencies follow a power law, as in real text, so that a prompt's words match many memories.
pub fn generate_sentence(seed: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(seed as u64);
    (0..14).map(|_| format!("word{} ", 5000_f64.powf(rng.f64()) as u32)).collect()
}

pub fn add_memories(env: &TestEnvironment, count: usize) {
    let first_path =
        PathBuf::from(env.run_json(&["memory", "add", &generate_sentence(count)])["path"].as_str().unwrap());
    for index in 1..count {
        std::fs::write(first_path.with_file_name(format!("{index}.md")), generate_sentence(index)).unwrap();
    }
}

/// Adds `count` jobs, distributed over the sessions and due only on 29 February.
pub fn add_jobs(env: &TestEnvironment, count: usize) {
    let sessions = env.run_json(&["list"]);
    let runtime = build_runtime();
    let mut schedule = connect(env, &runtime).schedule();
    for (number, session) in (0..count).zip(sessions.as_array().unwrap().iter().cycle()) {
        let cron = format!("{} 3 29 2 *", number % 60);
        let session = session["id"].as_str().unwrap().into();
        let request = v1::AddJobRequest { cron, session, prompt: generate_sentence(number), ..Default::default() };
        runtime.block_on(schedule.add(request)).unwrap();
    }
}

/// Adds ten past runs to each job, by editing a backup and restoring it.
fn add_runs(env: &TestEnvironment) {
    let run_shell = |line: &str| time_command(env.build_program_command("sh").args(["-c", line]));
    run_shell("agent backup home.tar.gz && agent shutdown && gunzip home.tar.gz && tar -xf home.tar store.jsonl");
    let records = env.read_file("store.jsonl");
    let mut new_records = Vec::new();
    for mut record in
        records.lines().filter(|line| line.starts_with(r#"{"key":"job/"#)).map(|line| line.parse::<Value>().unwrap())
    {
        let job = &mut record["value"];
        for number in 1..=10 {
            let time = json!(
                jiff::Timestamp::from_second(1_700_000_000 + number * 86_400 + fastrand::i64(0..86_400)).unwrap()
            );
            let run = json!({
                "job": job["id"], "number": number, "session": job["session"], "status": "completed", "scheduledAt": time,
                "startedAt": time, "finishedAt": time, "usage": { "input": 1200, "output": 80 },
            });
            new_records
                .push(json!({ "key": format!("run/{}/{number:012}", job["id"].as_str().unwrap()), "value": run }));
            job["runs"] = number.into();
            job["lastDue"] = time;
        }
        new_records.push(record);
    }
    append_lines(env.project.join("store.jsonl"), new_records.into_iter());
    run_shell(
        "tar -rf home.tar store.jsonl && gzip -1 home.tar && agent restore home.tar.gz && rm -r home.* store.jsonl \"$AGENTD_HOME\"/before-*",
    );
}

/// Creates a session of `message_count` messages that ends with a compaction, and returns its name.
pub fn create_compacted_session(env: &TestEnvironment, message_count: usize) -> String {
    let name = create_session_with_history(env, message_count);
    let checkpoint = json!({ "messages": [{ "role": "user", "text": "A summary." }], "messageCount": message_count });
    let entry = json!({
        "seq": message_count / 2 * 3 + 2, "time": "2027-01-01T00:00:00.000Z", "type": "compaction", "summary": "A summary.",
        "tokensBefore": 0, "checkpoint": checkpoint,
    });
    append_lines(env.get_transcript_path(&name), [entry].into_iter());
    env.send_and_wait(&name, "/name");
    name
}
