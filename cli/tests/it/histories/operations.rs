//! Generates the operations of a random history, without I/O.

use agentd_testkit::Answer;
use fastrand::Rng;
use serde_json::{Value, json};

pub const MODELS: [&str; 12] = [
    "anthropic/claude-sonnet-5-6",
    "openai/gpt-6.2-sol",
    "openai-chat/gpt-6-sol",
    "gemini/gemini-4-argon",
    "deepseek/deepseek-v4-pro",
    "mistral/mistral-large-latest",
    "anthropic/claude-haiku-4-5",
    "openai/gpt-6-sol",
    "openai-chat/gpt-5.5",
    "gemini/gemini-2.5-pro",
    "deepseek/deepseek-flash",
    "mistral/mistral-medium-latest",
];
const REASONING_LEVELS: [&str; 7] = ["off", "minimal", "low", "medium", "high", "xhigh", "max"];
pub const CARD_IDS: [&str; 3] = ["a", "b", "c"];
/// A blocking call creates this file in the project, and returns when the test deletes it.
pub const BLOCKING_FILE: &str = "blocking";
/// The context window, in tokens, of the histories that compact automatically.
const SMALL_WINDOW: u64 = 16_000;

#[derive(Debug)]
pub struct History {
    pub model: &'static str,
    pub context_window: Option<u64>,
    pub operations: Vec<Operation>,
}

#[derive(Debug)]
pub enum Operation {
    /// Sends a prompt or a slash command, and waits for its turn to end.
    Send(Turn),
    /// Configures the MCP server with this number of additional tools. `None` removes the server.
    SetMcpTools(Option<usize>),
    /// Rewrites `AGENTS.md`, which changes the system prompt at the next `/reload`.
    EditInstructions,
    KillIdleDaemon,
    /// Rewinds the conversation by this number of prompts, if it has that many.
    Rewind(usize),
}

#[derive(Debug, Default)]
pub struct Turn {
    pub text: String,
    /// The number of filler words to append to `text`.
    pub padding_word_count: usize,
    /// The model's replies, in order. Later requests get plain text.
    pub answers: Vec<Answer>,
    /// Applies once a reply hangs or a call blocks.
    pub disruption: Option<Disruption>,
    pub may_fail: bool,
}

#[derive(Debug)]
pub enum Disruption {
    Interrupt,
    KillDaemon,
    /// Sends this text while a call blocks, then lets the call return.
    Steer(String),
}

struct Generator {
    rng: Rng,
    text_count: usize,
    has_small_window: bool,
}

/// Consecutive seeds start on consecutive `MODELS`.
pub fn generate_history(seed: u64) -> History {
    let mut rng = Rng::with_seed(seed);
    let has_small_window = rng.u8(..3) == 0;
    let mut generator = Generator { rng, text_count: 0, has_small_window };
    let mut operations = Vec::new();
    if generator.rng.bool() {
        operations.push(generator.generate_reasoning_command());
    }
    if generator.rng.u8(..3) == 0 {
        operations.push(Operation::SetMcpTools(Some(0)));
    }
    for _ in 0..generator.rng.usize(6..14) {
        operations.extend(generator.generate_operations());
    }
    let model = MODELS[seed as usize % MODELS.len()];
    History { model, context_window: has_small_window.then_some(SMALL_WINDOW), operations }
}

impl Turn {
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    fn allow_failure(self) -> Self {
        Self { may_fail: true, ..self }
    }
}

impl Generator {
    fn choose<T, const N: usize>(&mut self, options: [T; N]) -> T {
        self.rng.choice(options).unwrap()
    }

    fn generate_operations(&mut self) -> Vec<Operation> {
        use Operation::Send;
        match self.rng.u8(..100) {
            0..28 => vec![Send(self.generate_prompt())],
            28..36 => vec![Operation::Rewind(self.rng.usize(1..4))],
            36..54 => vec![Send(self.generate_disrupted_prompt())],
            54..66 => vec![Send(Turn::new(self.generate_model_command()))],
            66..73 => vec![self.generate_reasoning_command()],
            73..81 => vec![Send(self.generate_compaction())],
            81..88 => vec![Operation::SetMcpTools(self.choose([None, Some(0), Some(0), Some(130)]))],
            88..91 => vec![Operation::EditInstructions, Send(Turn::new("/reload"))],
            91..93 => vec![Operation::KillIdleDaemon],
            _ => self.generate_review().into_iter().map(Send).collect(),
        }
    }

    fn generate_model_command(&mut self) -> String {
        format!("/model {}", self.choose(MODELS))
    }

    fn generate_reasoning_command(&mut self) -> Operation {
        Operation::Send(Turn::new(format!("/reasoning {}", self.choose(REASONING_LEVELS))))
    }

    /// `/compact` fails if there is nothing to compact.
    fn generate_compaction(&mut self) -> Turn {
        let mut turn = Turn::new("/compact").allow_failure();
        if self.rng.u8(..5) == 0 {
            turn.answers.push(Answer { hang_percent: Some(100), ..self.generate_text_answer() });
            turn.disruption = Some(self.choose([Disruption::Interrupt, Disruption::KillDaemon]));
        }
        turn
    }

    /// The review may be left running, so that the later operations happen inside it.
    fn generate_review(&mut self) -> Vec<Turn> {
        let mut turns = vec![Turn::new("/academy")];
        for card_id in &CARD_IDS[..self.rng.usize(..=CARD_IDS.len())] {
            let mut turn = Turn::new("My answer.");
            if self.rng.bool() {
                let calls = vec![("record_attempt".into(), crate::academy::build_attempt(card_id))];
                turn.answers.push(Answer { calls, ..self.generate_text_answer() });
            }
            turns.push(turn);
        }
        if self.rng.u8(..4) > 0 {
            turns.push(Turn::new("/academy stop"));
        }
        turns
    }

    fn generate_prompt(&mut self) -> Turn {
        let mut turn = self.generate_tool_loop();
        let blank_answer = Answer { text: self.choose(["", "\n"]).into(), ..self.generate_text_answer() };
        match self.rng.u8(..12) {
            // An empty reply is retried once, and a second one fails the turn.
            0 => turn.answers.push(blank_answer),
            1 => {
                turn.answers.extend([blank_answer.clone(), blank_answer]);
                turn.may_fail = true;
            }
            _ => turn.answers.push(self.generate_text_answer()),
        }
        turn
    }

    fn generate_disrupted_prompt(&mut self) -> Turn {
        let mut turn = self.generate_tool_loop();
        let mut answer = self.generate_call_answer();
        let mut disruption = self.choose([Disruption::Interrupt, Disruption::KillDaemon]);
        if self.rng.bool() {
            answer.hang_percent = Some(self.rng.usize(..=100));
        } else {
            let command = format!("touch {BLOCKING_FILE}; while [ -e {BLOCKING_FILE} ]; do sleep 0.01; done");
            answer.calls.insert(self.rng.usize(..=answer.calls.len()), ("bash".into(), json!({ "command": command })));
            let model_command = self.generate_model_command();
            let steering_text = self.choose(["Also this.".into(), "Also dot.png".into(), model_command]);
            if self.rng.bool() {
                disruption = Disruption::Steer(steering_text);
            }
        }
        turn.answers.push(answer);
        turn.may_fail = !matches!(disruption, Disruption::Steer(_));
        turn.disruption = Some(disruption);
        turn
    }

    fn generate_tool_loop(&mut self) -> Turn {
        let mut turn = Turn::new(self.choose(["Continue.", "Continue.", "Describe dot.png"]));
        if self.has_small_window {
            turn.padding_word_count = self.choose([0, 1500, 3000]);
        }
        turn.answers = (0..self.rng.usize(..4)).map(|_| self.generate_call_answer()).collect();
        turn
    }

    /// Every paragraph is unique, because the strict server identifies a message by its text.
    fn generate_text_answer(&mut self) -> Answer {
        self.text_count += 1;
        let mut text = format!("Reply {}.", self.text_count);
        if self.rng.u8(..4) == 0 {
            text = format!("Note {}.\n\n{text}", self.text_count);
        }
        Answer { text, skips_reasoning: self.rng.u8(..4) == 0, ..Answer::default() }
    }

    fn generate_call_answer(&mut self) -> Answer {
        let mut answer = self.generate_text_answer();
        if self.rng.bool() {
            answer.text = self.choose(["", "", "\n\n"]).into();
        }
        answer.calls = (0..self.rng.usize(1..4)).map(|_| self.generate_call()).collect();
        answer
    }

    /// A call to an MCP tool is a call to an unknown tool while no MCP server is configured.
    fn generate_call(&mut self) -> (String, Value) {
        let (name, arguments) = self.choose([
            ("read", json!({ "path": "short.txt" })),
            ("read", json!({ "path": "long.txt" })),
            ("read", json!({ "path": "empty.txt" })),
            ("read", json!({ "path": "missing.txt" })),
            ("read", json!({ "path": "dot.png" })),
            ("read", json!({})),
            ("bash", json!({ "command": "echo" })),
            ("bash", json!({ "command": "exit 3" })),
            ("mcp__m__respond", json!({})),
            ("mcp__m__respond", json!({ "text": "" })),
            ("mcp__m__respond", json!({ "text": " ", "error": true })),
            ("mcp__m__respond", json!({ "images": 2 })),
            ("mcp__m__respond", json!({ "images": 1, "error": true })),
            ("mcp__m__respond", json!({ "text": "failed", "images": 1, "error": true })),
            ("mcp__m__any_of", json!({ "a": "x" })),
        ]);
        (name.into(), arguments)
    }
}
