//! Parses one `harness.json`. An invalid policy is skipped and reported with its line and cause; the other policies
//! still apply.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use jsonc_parser::ast;
use jsonc_parser::common::Ranged;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Pattern, Policy};

const MAX_POLICIES: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PolicyFile {
    pub policies: Vec<Policy>,
    pub disabled: Vec<String>,
    pub skill_prompts: BTreeMap<String, SkillPrompt>,
}

/// A prompt that is added when a skill is expanded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SkillPrompt {
    pub prompt: String,
    #[serde(default)]
    pub target: Target,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_message_pattern: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    #[default]
    System,
    User,
}

/// An error or warning about a policy file, for display to the user.
#[derive(Clone, Debug, PartialEq)]
pub struct Diagnostic {
    pub file: PathBuf,
    pub line: Option<usize>,
    pub message: String,
}

impl std::fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        write!(f, "{}{line}: {}", self.file.display(), self.message)
    }
}

/// A byte offset in the file's text, and an error message.
type Problem = (usize, String);

impl PolicyFile {
    /// Returns the valid parts of `text`, and a diagnostic for each invalid part. Fails if the whole file is unusable.
    pub fn parse(path: &Path, text: &str) -> Result<(Self, Vec<Diagnostic>), Diagnostic> {
        let build_diagnostic = |line, message| Diagnostic { file: path.into(), line: Some(line), message };
        let locate_problem =
            |(offset, message): Problem| build_diagnostic(text[..offset].matches('\n').count() + 1, message);
        let root = jsonc_parser::parse_to_ast(text, &Default::default(), &Default::default());
        let root = root.map_err(|error| build_diagnostic(error.line_display(), error.kind().to_string()))?.value;
        let mut file = Self::default();
        let mut problems = Vec::new();
        let keys = match &root {
            None => &[][..],
            Some(ast::Value::Object(object)) => &object.properties[..],
            Some(_) => {
                return Err(build_diagnostic(1, "the file must hold one object, such as {\"policies\": []}".into()));
            }
        };
        for key in keys {
            match (key.name.as_str(), &key.value) {
                ("policies", ast::Value::Array(list)) if list.elements.len() <= MAX_POLICIES => {
                    for element in &list.elements {
                        match parse_policy(element, &file.policies) {
                            Ok(policy) => file.policies.push(policy),
                            Err(problem) => problems.push(problem),
                        }
                    }
                }
                ("skillPrompts", ast::Value::Object(prompts)) => {
                    for entry in &prompts.properties {
                        let name = entry.name.as_str();
                        match parse_skill_prompt(&entry.value) {
                            Ok(prompt) => _ = file.skill_prompts.insert(name.to_lowercase(), prompt),
                            Err((offset, cause)) => {
                                problems.push((offset, format!("the skill prompt `{name}` is skipped: {cause}")))
                            }
                        }
                    }
                }
                ("disabled", value) => match serde_json::from_value::<Vec<String>>(value.clone().into()) {
                    Ok(names) => file.disabled.extend(names),
                    Err(_) => problems.push((key.start(), "`disabled` is ignored: it must be a list of names".into())),
                },
                ("$schema", _) => {}
                ("skillPrompts", _) => {
                    problems.push((key.start(), "`skillPrompts` is ignored: it must be an object".into()))
                }
                ("policies", _) => {
                    return Err(locate_problem((
                        key.start(),
                        format!("`policies` must be a list of at most {MAX_POLICIES}"),
                    )));
                }
                // Ignoring a misspelling of `policies` would disable every policy in the file.
                (name, _) if strsim::jaro_winkler(&name.to_lowercase(), "policies") > 0.85 => {
                    return Err(locate_problem((
                        key.start(),
                        format!("unknown key `{name}`; did you mean `policies`?"),
                    )));
                }
                (name, _) => problems.push((
                    key.start(),
                    format!("unknown key `{name}` is ignored; the keys are policies, disabled and skillPrompts"),
                )),
            }
        }
        Ok((file, problems.into_iter().map(locate_problem).collect()))
    }
}

impl Policy {
    /// Validates the policy. The error holds the name of the invalid field and the cause.
    pub fn validate(&self) -> Result<(), (&'static str, String)> {
        let field = if self.pattern.is_some() { "pattern" } else { "patterns" };
        let is_empty = |list: &Option<Vec<String>>| list.as_ref().is_some_and(Vec::is_empty);
        if self.name.trim().is_empty() {
            return Err(("name", "its `name` is empty".into()));
        }
        if self.pattern.is_some() && self.patterns.is_some() {
            return Err((field, "give `pattern` or `patterns`, never both".into()));
        }
        if self.iter_patterns().next().is_none() {
            return Err((field, "it needs a `pattern`, or `patterns`".into()));
        }
        if is_empty(&self.tools) {
            return Err(("tools", "`tools` is empty; leave it out to mean every tool".into()));
        }
        if is_empty(&self.paths) {
            return Err(("paths", "`paths` is empty; leave it out to mean all arguments".into()));
        }
        let required = self.require.iter().map(|require| ("require", &require.pattern));
        for (field, source) in self.iter_patterns().map(|pattern| (field, pattern)).chain(required) {
            Pattern::new(source).map_err(|cause| (field, format!("the pattern `{source:.80}` is invalid: {cause}")))?;
        }
        Ok(())
    }
}

fn parse_policy(value: &ast::Value, earlier_policies: &[Policy]) -> Result<Policy, Problem> {
    let checked = deserialize_object::<Policy>(value, "name").and_then(|policy| match policy.validate() {
        Err((field, cause)) => Err((find_field_offset(value, field), cause)),
        Ok(()) if earlier_policies.iter().any(|other| other.name == policy.name) => {
            Err((find_field_offset(value, "name"), "an earlier policy in this file has that name".into()))
        }
        Ok(()) => Ok(policy),
    });
    let name = value
        .as_object()
        .and_then(|object| object.get_string("name"))
        .map(|name| format!("the policy `{}`", name.value));
    checked
        .map_err(|(offset, cause)| (offset, format!("{} is rejected: {cause}", name.as_deref().unwrap_or("a policy"))))
}

fn parse_skill_prompt(value: &ast::Value) -> Result<SkillPrompt, Problem> {
    let prompt: SkillPrompt = deserialize_object(value, "prompt")?;
    let build_problem = |cause| {
        (find_field_offset(value, "userMessagePattern"), format!("its `userMessagePattern` is invalid: {cause}"))
    };
    prompt.user_message_pattern.as_deref().map(Pattern::new).transpose().map_err(build_problem)?;
    Ok(prompt)
}

/// Deserializes `value`. On failure, deserializes each field together with only the `required` field, to locate the
/// error.
fn deserialize_object<T: DeserializeOwned>(value: &ast::Value, required: &str) -> Result<T, Problem> {
    let object = value.as_object().ok_or((value.start(), "it must be an object".into()))?;
    serde_json::from_value(value.clone().into()).map_err(|object_error| {
        let field_problem = object.properties.iter().find_map(|field| {
            let fields = [(required, Value::from("x")), (field.name.as_str(), field.value.clone().into())];
            let error = serde_json::from_value::<T>(Value::from_iter(fields)).err()?;
            Some((field.start(), format!("`{}`: {error}", field.name.as_str())))
        });
        field_problem.unwrap_or((value.start(), object_error.to_string()))
    })
}

fn find_field_offset(value: &ast::Value, field: &str) -> usize {
    value.as_object().and_then(|object| object.get(field)).map_or(value.start(), Ranged::start)
}
