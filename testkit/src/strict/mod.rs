//! The strict mode of the model server: it enforces each provider's request rules and answers in its wire format.
//!
//! No rule comes from a hosted service. Each cites a URL, a GitHub thread or a file in one of these:
//!
//! | Name | Source |
//! |---|---|
//! | `guide` | github.com/anthropics/skills at 719bc4d7, `skills/claude-api/` |
//! | `pi-ai` | `@earendil-works/pi-ai` 1.12.0 on npm, `dist/` |
//! | `anthropic`, `openai`, `google-genai`, `mistralai`, `litellm` | 2.25.0, 3.80.0, 3.12.0, 3.14.0 and 1.117.1 on PyPI |
//! | `mistral-common` | github.com/mistralai/mistral-common at 06a90b1b, `src/mistral_common/protocol/instruct/` |

mod anthropic;
mod anthropic_thinking;
mod chat;
mod deepseek;
mod gemini;
mod issuer;
mod mistral;
mod models;
mod openai;
mod request;
mod responses;
mod rule;
mod schema;
mod streams;

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{ModelServer, ReceivedRequest, Reply};
use issuer::Issuer;
pub use request::Provider;
use request::Request;
pub use rule::{Rule, Violation};

/// A handle to the rejections of a server in strict mode.
pub struct StrictMode {
    origin: String,
    rejections: Arc<Mutex<Vec<Rejection>>>,
}

pub struct Rejection {
    pub violation: Violation,
    pub request: ReceivedRequest,
}

/// A protocol-neutral reply. The server replaces `text` and `calls` if the request is schema-constrained.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub text: String,
    pub calls: Vec<(String, Value)>,
    /// Omits the reasoning, as a model may for a simple request.
    pub skips_reasoning: bool,
    /// Sends this percentage of the content events, then nothing more.
    pub hang_percent: Option<usize>,
}

impl StrictMode {
    /// Enforces the rules on every unscripted request to `server`.
    ///
    /// `choose_answer` receives the names of the tools that an accepted request offers, and the request.
    /// `seed` determines the ids, the signatures and the schema-constrained values.
    pub fn enable(
        server: &ModelServer,
        seed: u64,
        mut choose_answer: impl FnMut(&[&str], &ReceivedRequest) -> Answer + Send + 'static,
    ) -> Self {
        let rejections = Arc::<Mutex<Vec<Rejection>>>::default();
        let recorded_rejections = rejections.clone();
        let mut issuer = Issuer::new(seed);
        server.set_default_reply(move |received| {
            let request = match Request::parse(received).and_then(|request| check_request(request, &issuer)) {
                Ok(request) => request,
                Err(violation) => {
                    let reply = build_error_reply(Provider::from_path(&received.path), &violation);
                    recorded_rejections.lock().push(Rejection { violation, request: received.clone() });
                    return reply;
                }
            };
            let tool_names = Vec::from_iter(request.list_tools().iter().map(|tool| tool.name));
            let mut answer = choose_answer(&tool_names, received);
            apply_output_constraint(&request, &mut answer, &mut issuer.rng);
            streams::build_reply(&request, &answer, &mut issuer)
        });
        Self { origin: server.url.trim_end_matches("/v1").into(), rejections }
    }

    pub fn get_base_url(&self, provider: Provider) -> String {
        self.origin.clone() + &provider.format_base_path()
    }

    pub fn take_rejections(&self) -> Vec<Rejection> {
        std::mem::take(&mut self.rejections.lock())
    }

    pub fn list_rules() -> Vec<Rule> {
        let groups = [
            request::RULES,
            anthropic::RULES,
            anthropic_thinking::RULES,
            openai::RULES,
            responses::RULES,
            chat::RULES,
            gemini::RULES,
            deepseek::RULES,
            mistral::RULES,
        ];
        groups.concat()
    }
}

fn check_request(request: Request, issuer: &Issuer) -> Result<Request, Violation> {
    match request.provider {
        Provider::Anthropic => anthropic::check_request(&request, issuer),
        Provider::OpenAiResponses => responses::check_request(&request, issuer),
        Provider::OpenAiChat => chat::check_openai_request(&request),
        Provider::Gemini => gemini::check_request(&request, issuer),
        Provider::DeepSeek => deepseek::check_request(&request),
        Provider::Mistral => mistral::check_request(&request),
    }?;
    Ok(request)
}

fn apply_output_constraint(request: &Request, answer: &mut Answer, rng: &mut fastrand::Rng) {
    if let Some(tool) = request.find_forced_tool() {
        answer.text.clear();
        answer.calls = vec![(tool.name.into(), schema::generate_value(tool.schema, rng))];
    } else if let Some(schema) = request.find_output_schema() {
        answer.text = schema::generate_value(schema, rng).to_string();
        answer.calls.clear();
    }
}

/// The message is the server's own, so a client that depends on a provider's wording does not recognise it.
fn build_error_reply(provider: Option<Provider>, violation: &Violation) -> Reply {
    let message = format!("{}: {}", violation.rule.name, violation.detail);
    let mut error = json!({ "type": "invalid_request_error", "message": message });
    match provider {
        Some(Provider::Anthropic) => Reply::from_json(json!({ "type": "error", "error": error })).with_status(400),
        Some(Provider::Gemini) => {
            Reply::error(400, json!({ "code": 400, "message": message, "status": "INVALID_ARGUMENT" }))
        }
        Some(Provider::Mistral) => {
            error["object"] = "error".into();
            Reply::from_json(error).with_status(if violation.rule == mistral::UNKNOWN_FIELD { 422 } else { 400 })
        }
        _ => Reply::error(400, error),
    }
}
