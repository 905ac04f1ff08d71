//! Authorizes a tool call: runs every extension's gate, and requests the user's approval if a gate requires it.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;

use super::Turn;
use crate::{Answer, Approval, ApprovalRequirement, BoxError, EntryKind, Event, Status, ToolCall, Verdict};

const GATE_TIMEOUT: Duration = Duration::from_secs(60);
const APPROVAL_TIMEOUT: Duration = Duration::from_hours(1);
/// Timers pause while the machine sleeps, so the wall clock is read again at this interval.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(15);

/// Returns whether the call runs outside the sandbox. The text of an error becomes the call's result.
pub async fn authorize_call(turn: &Arc<Turn>, call: &ToolCall) -> Result<bool, BoxError> {
    let mut approved = Vec::new();
    let mut unconfined = false;
    // Rules and symbolic links can change while the user decides, so the gates run again after each approval.
    loop {
        let requirements = run_gates(turn, call, &mut unconfined).await?;
        let has_pending_approval = turn.shared.journal.lock().conversation.approval.is_some();
        if !has_pending_approval && requirements.iter().all(|requirement| approved.contains(requirement)) {
            return Ok(unconfined);
        }
        approved = request_approval(turn, call, requirements).await?;
    }
}

/// Like [`authorize_call`], for a call that is not in the transcript and so cannot wait for approval.
pub async fn authorize_call_without_approval(turn: &Arc<Turn>, call: &ToolCall) -> Result<bool, BoxError> {
    let mut unconfined = false;
    match run_gates(turn, call, &mut unconfined).await?.first() {
        Some(requirement) => {
            Err(format!("this needs a person's approval, so only a tool call can do it. {}", requirement.reason).into())
        }
        None => Ok(unconfined),
    }
}

async fn run_gates(
    turn: &Arc<Turn>,
    call: &ToolCall,
    unconfined: &mut bool,
) -> Result<Vec<ApprovalRequirement>, BoxError> {
    let mut requirements = Vec::new();
    *unconfined = false;
    for extension in &turn.shared.extensions {
        let cx = turn.create_context(extension.name());
        let verdict = tokio::select! {
            biased;
            verdict = AssertUnwindSafe(extension.gate(&cx, call)).catch_unwind() => verdict.unwrap_or_else(|_| Err("it crashed".into())),
            () = cx.sleep_active_time(GATE_TIMEOUT) => Err("it timed out".into()),
        };
        match verdict
            .map_err(|cause| format!("The call was refused because the `{}` check failed: {cause}", extension.name()))?
        {
            Verdict::Allow => {}
            Verdict::AllowUnconfined => *unconfined = true,
            Verdict::Block(reason) => return Err(reason.into()),
            Verdict::Confirm(requirement) => {
                *unconfined |= requirement.bypasses_sandbox;
                requirements.push(requirement);
            }
        }
    }
    Ok(requirements)
}

/// Returns the approved requirements. An approval request from before a restart is awaited, and not repeated.
async fn request_approval(
    turn: &Arc<Turn>,
    call: &ToolCall,
    requirements: Vec<ApprovalRequirement>,
) -> Result<Vec<ApprovalRequirement>, BoxError> {
    let journal = &turn.shared.journal;
    let existing = journal.lock().conversation.approval.clone();
    let approval = match existing {
        Some((approval, _)) => approval,
        None => {
            let approval = create_approval(turn, call, requirements)?;
            journal.append(EntryKind::Approval(approval.clone()))?;
            journal.sync().await?;
            Arc::new(approval)
        }
    };
    turn.is_waiting.send_replace(true);
    let answer = wait_for_answer(turn, &approval).await;
    turn.is_waiting.send_replace(false);
    journal.lock().emit(Event::Status(Status::Running));
    match answer? {
        Answer::Denied { reason } => Err(format!("The call did not run: {reason}").into()),
        Answer::Approved => {
            // This entry prevents the call from running again after a crash.
            journal.append(EntryKind::ApprovedCallStarted)?;
            journal.sync().await?;
            Ok(approval.requirements.clone())
        }
    }
}

fn create_approval(
    turn: &Arc<Turn>,
    call: &ToolCall,
    requirements: Vec<ApprovalRequirement>,
) -> Result<Approval, BoxError> {
    let timeouts = turn
        .shared
        .extensions
        .iter()
        .filter_map(|extension| extension.get_approval_timeout(&turn.create_context(extension.name())));
    let timeout = timeouts.min().unwrap_or(APPROVAL_TIMEOUT);
    let expires_at = Timestamp::now().checked_add(timeout).unwrap_or(Timestamp::MAX);
    let approval = Approval { id: format!("{:08x}", fastrand::u32(..)), call: call.clone(), requirements, expires_at };
    if timeout.is_zero() {
        let denial = format!(
            "needs a person's approval, and there is nobody to ask, so it was denied. {}",
            approval.format_reasons()
        );
        turn.create_context("").warn(format!("`{}` {denial}", call.name))?;
        return Err(format!("The call did not run: it {denial}").into());
    }
    Ok(approval)
}

async fn wait_for_answer(turn: &Turn, approval: &Arc<Approval>) -> Result<Answer, BoxError> {
    let mut events = turn.shared.journal.lock().subscribe();
    loop {
        let remaining = Duration::try_from(approval.expires_at.duration_since(Timestamp::now())).unwrap_or_default();
        {
            let mut journal = turn.shared.journal.lock();
            match &journal.conversation.approval {
                Some((_, Some(answer))) => return Ok(answer.clone()),
                _ if remaining.is_zero() => {
                    let reason = format!(
                        "it needed approval, and the request timed out with no answer. {}",
                        approval.format_reasons()
                    );
                    journal.append(EntryKind::Answer { id: approval.id.clone(), answer: Answer::Denied { reason } })?;
                }
                _ => journal.emit(Event::Status(Status::Waiting(approval.clone()))),
            }
        }
        // An event and a timeout both lead to another check, so the result is not needed.
        let _ = tokio::time::timeout(remaining.min(CLOCK_CHECK_INTERVAL), events.recv()).await;
    }
}
