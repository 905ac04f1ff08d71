//! `/refine`, and the automatic refinement that runs every `autoRefine.turnInterval` responses.

use std::collections::BTreeMap;

use agentd_harness::{BoxError, Command, Context, Extension, Flow, Rewind, Workspace, async_trait};
use agentd_harness_state::{Event, Scope, Source};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::task::JoinHandle;

use super::edits::{Edit, EditKind, EditableEntries};
use super::planner::Planner;
use super::snapshot::Snapshot;
use super::{Learner, eval, format_preview, get_project_root, parse_options};

const MAX_EDITS: usize = 5;
/// A provisional memory is removed after this many consecutive passes that do not confirm it.
const MAX_UNCONFIRMED_PASSES: u32 = 3;

pub struct Refiner {
    learner: Learner,
    background_task: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Deserialize)]
struct Plan {
    edits: Vec<Edit>,
    case: Option<eval::ProposedCase>,
}

/// The saved progress of automatic refinement.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct RefinementState {
    /// The session's response count when the last pass started.
    responses: u64,
    #[serde(rename = "read_through")]
    last_read_seq: u64,
    #[serde(rename = "unconfirmed")]
    unconfirmed_counts: BTreeMap<String, u32>,
}

#[async_trait]
impl Extension for Refiner {
    fn name(&self) -> &str {
        "refine"
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![
            Command::new(
                "refine",
                "Learn notes and memories from this conversation (--global; --project; --dry-run; an instruction)",
            )
            .user_only(),
            Command::new("refine-eval", "Measure whether an event helped (ID; --samples N; --rollback-if-worse)")
                .user_only(),
        ]
    }

    async fn run_command(&self, cx: &Context, name: &str, arguments: &str) -> Result<Flow, BoxError> {
        cx.reply_to_user(match name {
            "refine" => run_refine_command(&self.learner, cx, arguments).await?,
            _ => eval::run_command(&self.learner, cx, arguments).await?,
        })?;
        Ok(Flow::Done)
    }

    async fn on_turn_end(&self, cx: &Context, end: agentd_harness::TurnEnd<'_>) -> Result<(), BoxError> {
        if end.reply.is_none() {
            return Ok(());
        }
        let settings = self.learner.host.load_settings()?.auto_refine;
        let mut state = cx.load_state::<RefinementState>()?.unwrap_or_default();
        if !settings.enabled
            || cx.response_count().saturating_sub(state.responses) < settings.turn_interval.get()
            || self.is_busy()
        {
            return Ok(());
        }
        // The count is saved before the pass, so that a failed pass is not retried after every turn.
        state.responses = cx.response_count();
        cx.save_state(Some(&state))?;
        let learner = self.learner.clone();
        let cx = cx.clone();
        *self.background_task.lock() = Some(tokio::spawn(async move {
            if let Err(error) = run_automatic_pass(&learner, &cx, state).await
                && let Err(write_error) = cx.warn(format!("automatic refinement changed nothing: {error}"))
            {
                tracing::warn!(session_id = %learner.session, error = %write_error, "cannot record a refinement failure");
            }
        }));
        Ok(())
    }

    /// Removes the session-scoped entries with the conversation, in an event that can be rolled back.
    async fn before_reset(&self, cx: &Context) -> Result<(), BoxError> {
        self.stop().await;
        let event = Event { trigger: "/new".into(), unattended: cx.origin().job_id().is_some(), ..Event::default() };
        self.learner.run_blocking(|learner| Ok(learner.learning.clear_session(&learner.session, event)?)).await
    }

    /// A running pass would learn from the rewound turns.
    async fn before_rewind(&self, _: &Context, _: &Rewind) -> Result<(), BoxError> {
        self.stop().await;
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.background_task.lock().as_ref().is_some_and(|task| !task.is_finished())
    }

    async fn stop(&self) {
        let Some(task) = self.background_task.lock().take() else { return };
        task.abort();
        // The expected result is a cancellation error, and the panic hook has already reported a panic.
        let _ = task.await;
    }
}

impl Refiner {
    pub(super) fn new(learner: Learner) -> Self {
        Self { learner, background_task: Mutex::default() }
    }
}

async fn run_refine_command(learner: &Learner, cx: &Context, arguments: &str) -> Result<String, BoxError> {
    let (flags, instruction) = parse_options(arguments, &["--global", "--project", "--dry-run"])?;
    let scope = match (flags.contains(&"--global"), flags.contains(&"--project")) {
        (true, true) => return Err("give `--global` or `--project`, not both".into()),
        (true, _) => Scope::Global,
        (_, true) => Scope::from_project_root(&get_project_root(cx)),
        _ => Scope::Session(learner.session.to_string()),
    };
    let snapshot = Snapshot { instruction: instruction.into(), ..learner.load_snapshot(cx, 0).await? };
    if snapshot.passages.is_empty() && instruction.is_empty() {
        return Err("the conversation is empty; say what should change: /refine INSTRUCTION".into());
    }
    let planner = Planner::new(learner, cx, false).await?;
    let (editable, plan) = request_plan(learner, &planner, scope, Source::Manual, &snapshot).await?;
    let mut validated = editable.validate_edits(learner, cx, &snapshot, &plan.edits, MAX_EDITS);
    let dry_run = flags.contains(&"--dry-run");
    let trigger = format!("/refine {}", flags.join(" ")).trim_end().into();
    let mut event = Event { trigger, source: Source::Manual, ..Event::default() };
    if !validated.changes.is_empty()
        && !dry_run
        && let Some(case) = plan.case
    {
        event.case = case.save(learner, cx, &snapshot, cx.origin().job_id().is_some(), &mut validated.warnings).await;
    }
    learner.apply_plan(cx, validated, event, dry_run).await
}

async fn run_automatic_pass(learner: &Learner, cx: &Context, mut state: RefinementState) -> Result<(), BoxError> {
    let planner = Planner::new(learner, cx, true).await?;
    let snapshot = learner.load_snapshot(cx, state.last_read_seq).await?;
    let (editable, plan) =
        request_plan(learner, &planner, Scope::Session(learner.session.to_string()), Source::Auto, &snapshot).await?;
    let mut validated = editable.validate_edits(learner, cx, &snapshot, &plan.edits, MAX_EDITS);
    let previous_counts = std::mem::take(&mut state.unconfirmed_counts);
    for entry in editable.entries.iter().filter(|entry| entry.expires_at.is_some()) {
        let is_kept = plan.edits.iter().any(|edit| edit.op == EditKind::Keep && edit.id.as_ref() == Some(&entry.id));
        match previous_counts.get(&entry.id).unwrap_or(&0) + 1 {
            _ if is_kept || validated.changes.iter().any(|change| change.path == entry.path) => {}
            MAX_UNCONFIRMED_PASSES.. => validated.changes.push(learner.learning.store.plan_removal(entry)?),
            count => _ = state.unconfirmed_counts.insert(entry.id.clone(), count),
        }
    }
    if !validated.changes.is_empty() {
        let mut event = Event {
            trigger: "turn interval".into(),
            source: Source::Auto,
            evidence: validated.evidence,
            changes: validated.changes,
            ..Event::default()
        };
        if let Some(case) = plan.case {
            event.case = case.save(learner, cx, &snapshot, true, &mut validated.warnings).await;
        }
        let Event { id, changes, .. } = learner.commit_event(cx, event).await?;
        let headings: Vec<_> = changes
            .iter()
            .map(|change| format_preview(learner.learning.format_diff(change).lines().next().unwrap_or_default()))
            .collect();
        cx.report_progress(format!("Refined by itself: {}. See `agent refine show {id}`.", headings.join("; ")))?;
    }
    state.last_read_seq = snapshot.passages.last().map_or(state.last_read_seq, |passage| passage.seq);
    cx.save_state(Some(&state))
}

async fn request_plan(
    learner: &Learner,
    planner: &Planner,
    scope: Scope,
    source: Source,
    snapshot: &Snapshot,
) -> Result<(EditableEntries, Plan), BoxError> {
    let editable = EditableEntries::new(learner, planner, scope, source, snapshot.build_search_query()).await?;
    let state = format!("The entries' scope is: {}.\n{}", editable.scope.as_str(), editable.render());
    Ok((editable, planner.request_plan(include_str!("refine.md"), &state, snapshot).await?))
}

impl Learner {
    pub(super) async fn load_snapshot(&self, cx: &Context, after_seq: u64) -> Result<Snapshot, BoxError> {
        let history = cx.get_history();
        self.run_blocking(move |_| Ok(Snapshot::from_history(&history, after_seq)?)).await
    }
}
