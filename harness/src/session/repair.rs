//! Repairs a request that the server rejected, without depending on the wording of its error.
//!
//! The repairs that lose no content stay in every later attempt. Those that lose content are tried alone before they
//! are combined. An attempt that would send the same bytes as an earlier one is skipped.

use std::collections::HashSet;
use std::sync::Arc;

use super::adaptations::{Adaptations, format_tool_key, list_image_keys};
use super::compaction::{self, PendingCompaction};
use super::rejected_messages::{Omission, Scope};
use super::{Turn, send};
use crate::model::{Model, ModelError, Request, Response};
use crate::{BoxError, Message, Step, ToolSpec};

/// The maximum number of small requests that search for a rejected tool.
const MAX_TOOL_PROBES: usize = 24;
const PROBE_OUTPUT_TOKENS: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
enum Repair {
    OmitReasoning,
    MergeRoles,
    OmitRejected(Scope),
    OmitImages,
    OmitTools,
    Compact,
}

/// Each attempt lists its repairs. If it succeeds, its last repair is the one that made the difference.
const ATTEMPTS: [&[Repair]; 9] = {
    use Repair::{Compact, MergeRoles, OmitImages, OmitReasoning, OmitRejected, OmitTools};
    [
        &[OmitReasoning],
        &[OmitReasoning, MergeRoles],
        &[OmitReasoning, MergeRoles, OmitRejected(Scope::Input)],
        &[OmitReasoning, MergeRoles, OmitRejected(Scope::InputAndReply)],
        &[OmitReasoning, MergeRoles, OmitImages],
        &[OmitReasoning, MergeRoles, OmitTools],
        &[OmitReasoning, MergeRoles, OmitImages, OmitTools],
        &[OmitReasoning, MergeRoles, Compact],
        &[OmitReasoning, MergeRoles, OmitImages, OmitTools, Compact],
    ]
};

struct Repairer<'a> {
    turn: &'a Arc<Turn>,
    model: &'a dyn Model,
    step: &'a Step,
    /// The request before any adaptation.
    original: &'a Request,
    adaptations: &'a Adaptations,
    rejection: ModelError,
    /// Found on first use.
    rejected_tools: Option<Vec<Arc<ToolSpec>>>,
    /// Prepared on first use. The inner `None` means that no compaction applies.
    compaction: Option<Option<PendingCompaction>>,
    /// The omission of the current attempt, if it has one.
    omission: Option<Omission>,
}

/// Returns the first result that is not a rejection, or else `rejection`. A repair that succeeds is stored and
/// reported to the user.
pub(super) async fn repair_request(
    turn: &Arc<Turn>,
    model: &dyn Model,
    step: &Step,
    original: &Request,
    adaptations: &Adaptations,
    rejection: ModelError,
) -> Result<Result<Response, ModelError>, BoxError> {
    let first_attempt: Option<&[Repair]> =
        matches!(rejection, ModelError::NoImages(_)).then_some(&[Repair::OmitImages]);
    let mut repairer = Repairer {
        turn,
        model,
        step,
        original,
        adaptations,
        rejection,
        rejected_tools: None,
        compaction: None,
        omission: None,
    };
    let mut sent_requests = HashSet::from([repairer.identify_request(&adaptations.apply(original.clone()))]);
    for repairs in first_attempt.into_iter().chain(ATTEMPTS) {
        let request = repairer.build_attempt(repairs).await?;
        if !sent_requests.insert(repairer.identify_request(&request)) {
            continue;
        }
        turn.shared.journal.lock().partial.clear();
        match send::send_with_retries(turn, model, &request, Some(&step.display)).await? {
            Err(error) if error.is_rejection() => {}
            Err(error) => return Ok(Err(error)),
            Ok(response) => {
                repairer.keep_repair(repairs[repairs.len() - 1])?;
                return Ok(Ok(response));
            }
        }
    }
    Ok(Err(repairer.rejection))
}

pub(super) fn report_repair(turn: &Arc<Turn>, change: &str, rejection: &ModelError) -> Result<(), BoxError> {
    turn.create_context("session").warn(format!("{change}, because of this answer from {rejection}"))
}

impl Repairer<'_> {
    async fn build_attempt(&mut self, repairs: &[Repair]) -> Result<Request, BoxError> {
        let mut request = self.original.clone();
        if repairs.contains(&Repair::OmitTools) && self.rejected_tools.is_none() {
            self.rejected_tools = Some(self.find_rejected_tools().await?);
        }
        if repairs.contains(&Repair::Compact) {
            if self.compaction.is_none() {
                // If the summary's request fails too, the original rejection is the more useful error.
                let prepared = compaction::prepare_after_rejection(self.turn, self.model, &request.tools).await;
                self.compaction = Some(prepared.unwrap_or_default());
            }
            if let Some(Some(pending)) = &self.compaction {
                request.messages = pending.build_messages(&self.turn.shared.journal.lock().conversation.state);
            }
        }
        self.omission = match repairs.last() {
            Some(Repair::OmitRejected(scope)) => Omission::prepare(self.turn, *scope),
            _ => None,
        };
        if let Some(omission) = &self.omission {
            request.messages = omission.build_messages(&self.turn.shared.journal.lock().conversation.state);
        }
        Ok(self.add_repairs(repairs).apply(request))
    }

    fn add_repairs(&self, repairs: &[Repair]) -> Adaptations {
        let mut adaptations = self.adaptations.clone();
        for repair in repairs {
            match repair {
                Repair::OmitReasoning => adaptations.omit_reasoning = true,
                Repair::MergeRoles => adaptations.merge_roles = true,
                Repair::OmitImages => adaptations.rejected_images = list_image_keys(self.original).collect(),
                Repair::OmitTools => {
                    adaptations
                        .rejected_tools
                        .extend(self.rejected_tools.iter().flatten().map(|tool| format_tool_key(tool)));
                }
                Repair::OmitRejected(_) | Repair::Compact => {}
            }
        }
        adaptations
    }

    /// Returns a value that differs for requests that differ on the wire.
    fn identify_request(&self, request: &Request) -> (Option<u64>, usize, u64) {
        match self.model.hash_request(request) {
            Some(hash) => (Some(hash), 0, 0),
            None => (None, request.tools.len(), request.messages.iter().map(|message| message.estimate_tokens()).sum()),
        }
    }

    /// Only the decisive repair is kept. If the attempt needed another one too, the next request finds that.
    fn keep_repair(&mut self, repair: Repair) -> Result<(), BoxError> {
        let change: String = match repair {
            Repair::OmitReasoning => "Earlier reasoning is no longer sent back".into(),
            Repair::MergeRoles => "Adjacent messages of one role are now merged".into(),
            Repair::OmitRejected(scope) => scope.describe_change().into(),
            Repair::OmitImages => "The images so far are left out".into(),
            Repair::OmitTools => {
                let names = self.rejected_tools.iter().flatten().map(|tool| format!("`{}`", tool.name));
                format!("These tools are left out until they change: {}", Vec::from_iter(names).join(", "))
            }
            Repair::Compact => "The conversation was compacted".into(),
        };
        match (self.omission.take(), self.compaction.take().flatten()) {
            (Some(omission), _) => omission.commit(self.turn)?,
            (_, Some(pending)) if repair == Repair::Compact => pending.commit(self.turn)?,
            _ => self.add_repairs(&[repair]).save(self.turn, self.model)?,
        }
        report_repair(self.turn, &change, &self.rejection)
    }

    /// The suspects are the third-party tools that the last accepted request did not have.
    async fn find_rejected_tools(&self) -> Result<Vec<Arc<ToolSpec>>, BoxError> {
        let mut suspects = self.adaptations.apply(self.original.clone()).tools;
        suspects.retain(|tool| self.step.tool_registry.is_third_party(&tool.name));
        if let Some(limits) = self.turn.shared.observed_limits.lock().get(&self.model.info().id) {
            let accepted_keys: HashSet<_> = limits.accepted_tools.iter().map(|tool| format_tool_key(tool)).collect();
            suspects.retain(|tool| !accepted_keys.contains(&format_tool_key(tool)));
        }
        if suspects.len() < 2 {
            return Ok(suspects);
        }
        // The tools are the cause only if a request is rejected with them and accepted without them.
        if !self.is_probe_rejected(&suspects).await? || self.is_probe_rejected(&[]).await? {
            return Ok(Vec::new());
        }
        let mut rejected_tools = Vec::new();
        let mut rejected_groups = vec![&suspects[..]];
        let mut probe_count = 0;
        while let Some(group) = rejected_groups.pop() {
            if group.len() == 1 || probe_count >= MAX_TOOL_PROBES {
                rejected_tools.extend_from_slice(group);
                continue;
            }
            let (first_half, second_half) = group.split_at(group.len() / 2);
            probe_count += 2;
            match (self.is_probe_rejected(first_half).await?, self.is_probe_rejected(second_half).await?) {
                (true, true) => rejected_groups.extend([first_half, second_half]),
                (true, false) => rejected_groups.push(first_half),
                (false, true) => rejected_groups.push(second_half),
                // Only the combination is rejected, for example because it has too many tools.
                (false, false) => rejected_tools.extend_from_slice(second_half),
            }
        }
        Ok(rejected_tools)
    }

    /// Sends a minimal request that offers `tools`.
    async fn is_probe_rejected(&self, tools: &[Arc<ToolSpec>]) -> Result<bool, BoxError> {
        let request = Request {
            system: "This is a connection test.".into(),
            messages: vec![Arc::new(Message::User { text: "Reply with OK.".into() })],
            tools: tools.into(),
            max_output_tokens: Some(PROBE_OUTPUT_TOKENS),
            minimize_reasoning: true,
            ..Request::default()
        };
        match send::send_with_retries(self.turn, self.model, &request, None).await? {
            Ok(response) => self.turn.record_usage(self.model, response.usage).map(|()| false),
            Err(error) if error.is_rejection() => Ok(true),
            Err(error) => Err(error.into()),
        }
    }
}
