//! Phase 1: consolidates the project's memories.

use agentd_harness::BoxError;
use agentd_harness_state::{Scope, Source};
use serde::Deserialize;

use super::Consolidation;
use crate::learning::edits::{Edit, EditableEntries};
use crate::learning::get_project_root;

const MAX_EDITS: usize = 20;

#[derive(Deserialize)]
struct Plan {
    edits: Vec<Edit>,
}

pub async fn run_phase(consolidation: &Consolidation<'_>) -> Result<String, BoxError> {
    let Consolidation { learner, cx, planner, snapshot, .. } = consolidation;
    let editable = EditableEntries::new(
        learner,
        planner,
        Scope::from_project_root(&get_project_root(cx)),
        Source::Consolidate,
        snapshot.build_search_query(),
    )
    .await?;
    if editable.total_count == 0 && snapshot.passages.is_empty() {
        return Ok("Skipped: there is no memory to review, and no conversation.".into());
    }
    let Plan { edits } = planner.request_plan(include_str!("memory.md"), &editable.render(), snapshot).await?;
    let validated = editable.validate_edits(learner, cx, snapshot, &edits, MAX_EDITS);
    let removed_count = validated.changes.iter().filter(|change| change.after.is_none()).count();
    let total_count = editable.total_count;
    if removed_count > 2 && removed_count * 2 > total_count || removed_count > 1 && removed_count == total_count {
        return Err(format!("the plan would delete {removed_count} of {total_count} memories, and mass deletion is refused; `agent memory rm` deletes one").into());
    }
    let expected: Vec<_> =
        validated.changes.iter().map(|change| learner.learning.parse_entry_versions(change)).collect();
    let report = consolidation.apply_plan("memory", validated).await?;

    let scopes = [editable.scope];
    let reader = learner.learning.store.read(&scopes)?;
    if consolidation.dry_run {
        return Ok(report);
    }
    for [before, after] in &expected {
        if let Some(entry) = after.as_ref().or(before.as_ref())
            && reader.get(&entry.id).map(|stored| &stored.text) != after.as_ref().map(|written| &written.text)
        {
            return Err(format!("the memory {} does not read back as it was written\n{report}", entry.id).into());
        }
    }
    Ok(report)
}
