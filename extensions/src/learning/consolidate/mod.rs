//! `/consolidate`: runs three phases over one snapshot. Each phase commits its own event.

mod guardrails;
mod instructions;
mod memory;

use agentd_harness::{BoxError, Context};
use agentd_harness_state::{Event, Scope, Source};

use super::planner::Planner;
use super::snapshot::Snapshot;
use super::{Learner, Learning, ValidatedPlan, get_project_root, parse_options, require_write_access};

struct Consolidation<'a> {
    learner: &'a Learner,
    cx: &'a Context,
    planner: Planner,
    snapshot: Snapshot,
    dry_run: bool,
}

/// Prevents a second consolidation of `project` until it is dropped.
struct ProjectLock<'a> {
    learning: &'a Learning,
    project: Scope,
}

/// Runs `/consolidate` and returns its report. If a phase fails, the error contains the report.
pub(super) async fn run_command(learner: &Learner, cx: &Context, arguments: &str) -> Result<String, BoxError> {
    let (flags, "") = parse_options(arguments, &["no-context", "--no-context", "--dry-run"])? else {
        return Err("unexpected argument; usage: /consolidate [no-context] [--dry-run]".into());
    };
    let dry_run = flags.contains(&"--dry-run");
    let has_context = flags.iter().all(|flag| !flag.ends_with("no-context"));
    if !dry_run {
        require_write_access(cx)?;
    }
    let _lock = ProjectLock::acquire(&learner.learning, Scope::from_project_root(&get_project_root(cx)))?;
    let snapshot = if has_context { learner.load_snapshot(cx, 0).await? } else { Snapshot::default() };
    let consolidation =
        Consolidation { learner, cx, planner: Planner::new(learner, cx, false).await?, snapshot, dry_run };

    let mut report = Vec::new();
    let mut has_failed = false;
    for (index, name) in
        ["Memory", "Guardrails", "AGENTS.md"].into_iter().enumerate().take(if has_context { 3 } else { 1 })
    {
        cx.report_progress(format!("Consolidating, phase {}: {name}", index + 1))?;
        let result = match index {
            0 => memory::run_phase(&consolidation).await,
            _ if consolidation.snapshot.passages.is_empty() => Ok("Skipped: the conversation is empty.".into()),
            1 => guardrails::run_phase(&consolidation).await,
            _ => instructions::run_phase(&consolidation).await,
        };
        has_failed |= result.is_err();
        report.push(format!("{}. {name}: {}", index + 1, result.unwrap_or_else(|error| format!("Failed: {error}."))));
        if has_failed && index == 0 {
            if has_context {
                report.push("The other phases did not run.".into());
            }
            break;
        }
    }
    if has_failed {
        Err(format!("consolidation did not finish.\n{}", report.join("\n")).into())
    } else {
        Ok(report.join("\n"))
    }
}

impl Consolidation<'_> {
    async fn apply_plan(&self, phase: &str, validated: ValidatedPlan) -> Result<String, BoxError> {
        let event =
            Event { trigger: format!("/consolidate: {phase}"), source: Source::Consolidate, ..Event::default() };
        self.learner.apply_plan(self.cx, validated, event, self.dry_run).await
    }
}

impl<'a> ProjectLock<'a> {
    fn acquire(learning: &'a Learning, project: Scope) -> Result<Self, BoxError> {
        let mut running = learning.consolidating_projects.lock();
        if running.contains(&project) {
            return Err("this project is being consolidated already; wait for that run's receipt".into());
        }
        running.push(project.clone());
        Ok(Self { learning, project })
    }
}

impl Drop for ProjectLock<'_> {
    fn drop(&mut self) {
        self.learning.consolidating_projects.lock().retain(|project| *project != self.project);
    }
}
