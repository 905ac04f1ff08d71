//! Generates ids and signatures, and records those that a later request must send back unchanged.

use std::collections::{HashMap, HashSet};

use fastrand::Rng;

use super::anthropic_thinking::ThinkingRecord;

#[derive(Default)]
pub struct Issuer {
    pub rng: Rng,
    /// Anthropic's thinking blocks, by signature.
    pub thinking_blocks: HashMap<String, ThinkingRecord>,
    /// OpenAI's `encrypted_content` values.
    pub encrypted_contents: HashSet<String>,
    /// For each OpenAI function call item id, the id of the reasoning item before it.
    pub reasoning_ids: HashMap<String, String>,
    /// The `phase` of each OpenAI message, by its text.
    pub phases: HashMap<String, &'static str>,
    /// Gemini's `thoughtSignature` values.
    pub thought_signatures: HashSet<String>,
}

impl Issuer {
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), ..Self::default() }
    }

    /// Returns `prefix` and `length` random letters and digits.
    pub fn generate_id(&mut self, prefix: &str, length: usize) -> String {
        prefix.chars().chain((0..length).map(|_| self.rng.alphanumeric())).collect()
    }

    /// Returns valid base64.
    pub fn generate_signature(&mut self) -> String {
        self.generate_id("E+/", 41)
    }
}
