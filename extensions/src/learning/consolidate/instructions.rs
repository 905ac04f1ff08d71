//! Phase 3: edits the `AGENTS.md` in the repository root. Other instruction files are not changed.

use std::collections::BTreeMap;

use agentd_harness::BoxError;
use agentd_harness_state::agents_md::{Document, Edit};
use agentd_harness_state::policy::{Layer, PolicySet};
use agentd_harness_state::{Change, Draft, Kind, Scope, Source, files, secrets};
use serde::Deserialize;

use super::Consolidation;
use crate::learning::edits::{NO_EVIDENCE, NO_USER_EVIDENCE, check_text};
use crate::learning::planner::format_block;
use crate::learning::{ValidatedPlan, get_project_root, rules};

const MAX_OPERATIONS: usize = 5;

#[derive(Deserialize)]
struct Plan {
    operations: Vec<Operation>,
}

#[derive(Deserialize)]
struct Operation {
    op: OperationKind,
    /// The id of the target unit. For `add`, the new unit is inserted after it.
    #[serde(alias = "after")]
    unit: Option<String>,
    #[serde(default)]
    text: String,
    /// For `extract`, the skill whose prompt receives the unit. If `None`, the unit becomes a memory.
    skill: Option<String>,
    #[serde(default)]
    evidence: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum OperationKind {
    Add,
    Rewrite,
    Remove,
    Extract,
}

/// An operation that passed validation, with its index in the plan.
struct ValidOperation<'a> {
    index: usize,
    edit: Edit,
    quotes: Vec<String>,
    destination: Option<Destination<'a>>,
}

/// Where an extracted unit is moved.
enum Destination<'a> {
    Memory(Change),
    Skill(&'a str, &'a str),
}

pub async fn run_phase(consolidation: &Consolidation<'_>) -> Result<String, BoxError> {
    let root = get_project_root(consolidation.cx);
    let settings = consolidation.learner.host.load_settings()?.agents_md;
    let path = root.join("AGENTS.md");
    let other_file = crate::resources::find_instruction_file(&root).filter(|file| *file != path);
    let other_file = other_file.as_ref().and_then(|file| file.file_name()?.to_str());
    if settings.disabled {
        return Ok("Skipped: `agentsMd.disabled` is set.".into());
    }
    if path.is_symlink() {
        return Ok("Skipped: it is a link to another file.".into());
    }
    if !root.join(".git").exists() && !path.exists() && consolidation.cx.workspace().resolve_path("~") == root {
        return Ok("Skipped: this is the home directory.".into());
    }
    if consolidation.learner.learning.user_dir.canonicalize().is_ok_and(|user_directory| user_directory == root) {
        return Ok("Skipped: it is the user's own.".into());
    }
    if let Some(name) = other_file {
        return Ok(format!("Skipped: a new AGENTS.md would be read in place of {name}."));
    }
    let before = files::read_text(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let text = before.as_deref().unwrap_or_default();
    let budget = settings.budget_bytes;
    let document = Document::parse(text);
    let units: String =
        (0..document.units.len()).map(|unit| format!("[u{}] {}\n", unit + 1, document.get_unit_text(unit))).collect();
    let state =
        format!("The file has {} bytes of a budget of {budget}.\n{}", text.len(), format_block("units", &units));
    let Plan { operations } =
        consolidation.planner.request_plan(include_str!("instructions.md"), &state, &consolidation.snapshot).await?;
    if operations.len() > MAX_OPERATIONS {
        return Err(format!(
            "the plan has {} operations, over the limit of {MAX_OPERATIONS}, so none was applied",
            operations.len()
        )
        .into());
    }

    let rules = consolidation.learner.learning.policies.get_policy_set(&root)?;
    let mut validated = ValidatedPlan::default();
    let mut accepted = Vec::<ValidOperation>::new();
    let mut reject_operation = |index: usize, reason: String| {
        validated.warnings.push(format!("Dropped operation {} ({:?}): {reason}.", index + 1, operations[index].op))
    };
    for (index, operation) in operations.iter().enumerate() {
        let is_same_unit = |earlier: &ValidOperation| {
            operations[earlier.index].op != OperationKind::Add && operations[earlier.index].unit == operation.unit
        };
        match validate_operation(consolidation, &rules, &document, index, operation) {
            Ok(_) if operation.op != OperationKind::Add && accepted.iter().any(is_same_unit) => {
                reject_operation(index, "an earlier one changes that unit".into())
            }
            Ok(valid) => accepted.push(valid),
            Err(error) => reject_operation(index, error.to_string()),
        }
    }
    let render_document = |accepted: &[ValidOperation]| {
        document.apply_edits(&accepted.iter().map(|valid| valid.edit.clone()).collect::<Vec<_>>())
    };
    while render_document(&accepted).len() > budget.max(text.len()) {
        let Some(last_index) = accepted
            .iter()
            .rposition(|valid| render_document(std::slice::from_ref(valid)).len() > text.len())
            .or(accepted.len().checked_sub(1))
        else {
            break;
        };
        reject_operation(
            accepted.remove(last_index).index,
            format!("the file would be over its budget of {budget} bytes"),
        );
    }

    // Destinations precede `AGENTS.md` in the event, so a unit is removed only after its copy is written.
    let after = render_document(&accepted);
    let mut prompts = BTreeMap::<String, String>::new();
    for ValidOperation { quotes, destination, .. } in accepted {
        validated.evidence.extend(quotes);
        match destination {
            Some(Destination::Memory(change)) => validated.changes.push(change),
            Some(Destination::Skill(skill, text)) => {
                prompts.entry(skill.into()).and_modify(|prompt| *prompt += &format!("\n{text}")).or_insert(text.into());
            }
            None => {}
        }
    }
    validated.changes.extend(consolidation.learner.plan_rule_additions(
        &root,
        Layer::ProjectLocal,
        &[],
        &Vec::from_iter(prompts),
    )?);
    if after != text {
        validated.changes.push(Change { path, before, after: Some(after) });
    }
    consolidation.apply_plan("AGENTS.md", validated).await
}

fn validate_operation<'a>(
    consolidation: &Consolidation,
    rules: &PolicySet,
    document: &Document<'a>,
    index: usize,
    operation: &'a Operation,
) -> Result<ValidOperation<'a>, BoxError> {
    let Operation { op, unit, text, skill, evidence } = operation;
    let verified = consolidation.snapshot.verify_quotes(evidence.iter().map(String::as_str));
    if !verified.has_user_quote {
        return Err(if verified.quotes.is_empty() { NO_EVIDENCE } else { NO_USER_EVIDENCE }.into());
    }
    let parse_unit_index = |id: &String| {
        id.strip_prefix('u')?.parse::<usize>().ok()?.checked_sub(1).filter(|unit| *unit < document.units.len())
    };
    let unit = unit
        .as_ref()
        .map(|id| parse_unit_index(id).ok_or_else(|| format!("there is no unit `{id:.20}`")))
        .transpose()?;
    if matches!(op, OperationKind::Add | OperationKind::Rewrite) {
        check_text(consolidation.cx, text)?;
        if secrets::is_personal(text) {
            return Err("it reads as a personal preference, and this file is shared".into());
        }
        let new_document = Document::parse(text.trim());
        // Without this check, a rewrite could add units with only one occurrence as evidence.
        if new_document.units.len() != 1 || new_document.units[0].is_heading || text.matches("```").count() % 2 == 1 {
            return Err("its text must be one bullet or paragraph".into());
        }
        if (0..document.units.len()).any(|unit| document.get_unit_content(unit) == new_document.get_unit_content(0)) {
            return Err("the file says that already".into());
        }
    }
    let (edit, destination) = match (op, unit) {
        (OperationKind::Add, _) if verified.occurrences.len() < 2 => {
            return Err("a new unit needs two distinct occurrences, and its quotes show one".into());
        }
        (OperationKind::Add, after) => (Edit::Add { after, text: text.clone() }, None),
        (_, None) => return Err("it names no unit".into()),
        (_, Some(unit)) if document.units[unit].is_heading => return Err("headings stay as they are".into()),
        (OperationKind::Rewrite, Some(unit)) => (Edit::Rewrite { unit, text: text.clone() }, None),
        (OperationKind::Remove, Some(unit)) => (Edit::Remove { unit }, None),
        (OperationKind::Extract, Some(unit)) => {
            let content = document.get_unit_content(unit);
            let destination = match skill {
                Some(skill) => rules::check_skill_prompt(consolidation.cx, rules, skill, content)
                    .map(|()| Destination::Skill(skill, content))?,
                None => {
                    let draft = Draft {
                        content: content.into(),
                        source: Source::Consolidate,
                        evidence: verified.quotes.clone(),
                        expires_at: None,
                    };
                    Destination::Memory(consolidation.learner.learning.store.plan_addition(
                        &Scope::from_project_root(&get_project_root(consolidation.cx)),
                        Kind::Memory,
                        &draft,
                    )?)
                }
            };
            (Edit::Remove { unit }, Some(destination))
        }
    };
    Ok(ValidOperation { index, edit, quotes: verified.quotes, destination })
}
