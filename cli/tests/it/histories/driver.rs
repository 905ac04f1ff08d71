//! Applies a history's operations to a real daemon whose providers are all the strict server.

use std::collections::VecDeque;
use std::fs;
use std::sync::{Arc, Mutex};

use agentd_testkit::{Answer, Output, Provider, StrictMode, TestEnvironment, wait_until};
use serde_json::{Value, json};

use super::operations::{BLOCKING_FILE, CARD_IDS, Disruption, History, MODELS, Operation, Turn};
use crate::AGENT;
use crate::images::PNG;

pub const SESSION: &str = "s";
pub const DEFAULT_REPLY: &str = "Default reply";
const KEY_VARIABLES: [&str; 5] =
    ["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "DEEPSEEK_API_KEY", "MISTRAL_API_KEY"];

pub struct Driver {
    pub env: TestEnvironment,
    strict: StrictMode,
    script: Arc<Mutex<Script>>,
    settings: Value,
    instruction_count: usize,
}

#[derive(Default)]
struct Script {
    answers: VecDeque<Answer>,
    is_hanging: bool,
    default_reply_count: usize,
}

impl Script {
    /// A request with no tools, such as one for a summary, takes a scripted answer only if that is hanging text.
    fn take_answer(&mut self, has_tools: bool) -> Answer {
        let is_applicable =
            |answer: &mut Answer| has_tools || (answer.calls.is_empty() && answer.hang_percent.is_some());
        let answer = self.answers.pop_front_if(is_applicable).unwrap_or_else(|| {
            self.default_reply_count += 1;
            Answer { text: format!("{DEFAULT_REPLY} {}.", self.default_reply_count), ..Answer::default() }
        });
        self.is_hanging = answer.hang_percent.is_some();
        answer
    }
}

impl Driver {
    pub fn start(seed: u64, history: &History) -> Self {
        let mut env = TestEnvironment::new(AGENT);
        env.variables.extend(KEY_VARIABLES.map(|name| (name.into(), "strict-server-key".into())));
        write_project_files(&env);
        let script = Arc::<Mutex<Script>>::default();
        let server_script = script.clone();
        let strict = StrictMode::enable(&env.model, seed, move |tool_names, _| {
            server_script.lock().unwrap().take_answer(!tool_names.is_empty())
        });
        let settings = build_settings(&strict, history);
        env.write_settings(json!({}), settings.clone());
        env.run_ok(&["new", "--name", SESSION]);
        Self { env, strict, script, settings, instruction_count: 0 }
    }

    pub fn apply_operation(&mut self, operation: &Operation) {
        match operation {
            Operation::Send(turn) => drop(self.run_turn(turn)),
            Operation::SetMcpTools(tool_count) => {
                let build_server =
                    |count| ("m", json!({ "command": "python3", "args": ["mcp.py", format!("{count}")] }));
                self.settings["mcpServers"] = tool_count.map(build_server).into_iter().collect();
                self.env.write_settings(json!({}), self.settings.clone());
            }
            Operation::EditInstructions => {
                self.instruction_count += 1;
                self.env.write_file("AGENTS.md", format!("Instruction {}.", self.instruction_count));
            }
            Operation::KillIdleDaemon => self.env.kill_daemon(),
            Operation::Rewind(prompt_count) => {
                let points = self.env.run_json(&["rewind", SESSION]);
                if let Some(point) = points.as_array().unwrap().iter().nth_back(prompt_count - 1) {
                    self.env.run_ok(&["rewind", SESSION, "--to", &point["seq"].to_string(), "--conversation-only"]);
                }
            }
        }
    }

    /// Returns the output of `agent send`. Panics if the server rejected a request, or the turn failed unexpectedly.
    pub fn run_turn(&self, turn: &Turn) -> Output {
        {
            let mut script = self.script.lock().unwrap();
            script.answers = turn.answers.iter().cloned().collect();
            script.is_hanging = false;
        }
        let text = turn.text.clone() + &" word".repeat(turn.padding_word_count);
        let mut client = self.env.build_command(&["send", SESSION, &text, "--wait"]).spawn().unwrap();
        let blocking_path = self.env.project.join(BLOCKING_FILE);
        if let Some(disruption) = &turn.disruption {
            // The turn ends early if the blocking tool is not offered, as in a review.
            let is_blocked = wait_until("the turn to block or end", || {
                let is_blocked = self.script.lock().unwrap().is_hanging || blocking_path.exists();
                (is_blocked || client.try_wait().unwrap().is_some()).then_some(is_blocked)
            });
            if is_blocked {
                match disruption {
                    Disruption::Interrupt => drop(self.env.run_ok(&["interrupt", SESSION])),
                    Disruption::Steer(text) => drop(self.env.run_ok(&["send", SESSION, text])),
                    Disruption::KillDaemon => {
                        // A client that outlived the daemon would start the next one.
                        client.kill().unwrap();
                        self.env.kill_daemon();
                    }
                }
            }
            if blocking_path.exists() {
                fs::remove_file(&blocking_path).unwrap();
            }
            if matches!(disruption, Disruption::Steer(_)) {
                // A steering command may run after the turn.
                self.env.run_ok(&["wait", SESSION]);
            }
        }
        wait_until("the turn to end", || client.try_wait().unwrap());
        let output = Output::from(client.wait_with_output().unwrap());
        if let Some(rejection) = self.strict.take_rejections().first() {
            panic!("{}\nPOST {}\n{}", rejection.violation, rejection.request.path, rejection.request.as_text());
        }
        if !turn.may_fail {
            assert_eq!(output.code, 0, "the turn failed: {output:?}");
        }
        output
    }
}

fn write_project_files(env: &TestEnvironment) {
    let build_card = |id| json!({ "id": id, "question": "Which?", "answer": id, "sources": ["short.txt"] });
    env.write_file("cards.json", json!(CARD_IDS.map(build_card)).to_string());
    env.write_file("mcp.py", include_str!("../../fixtures/mcp_histories.py"));
    env.write_file("dot.png", PNG);
    env.write_file("short.txt", "alpha");
    env.write_file("long.txt", "some text\n".repeat(600));
    env.write_file("empty.txt", "");
}

/// Overrides only the `baseUrl` of each preset, and the context windows if `history` has a small one.
fn build_settings(strict: &StrictMode, history: &History) -> Value {
    let build_provider = |provider: Provider| (provider.name(), json!({ "baseUrl": strict.get_base_url(provider) }));
    let mut providers = Value::from_iter(Provider::ALL.map(build_provider));
    providers["openai-chat"]["api"] = "openai-chat".into();
    providers["openai-chat"]["apiKeyEnv"] = "OPENAI_API_KEY".into();
    if let Some(context_window) = history.context_window {
        for (provider, model) in MODELS.map(|id| id.split_once('/').unwrap()) {
            providers[provider]["models"][model]["contextWindow"] = context_window.into();
        }
    }
    json!({ "model": history.model, "providers": providers, "permissions": "full" })
}
