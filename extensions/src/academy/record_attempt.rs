//! `record_attempt`: the tool, and the code that saves a model's assessment of an answer.

use agentd_harness::{BoxError, Context, Tool, ToolEffects, ToolOutput, ToolSpec, async_trait};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Academy;
use super::history::{Attempt, Correctness};
use super::review_session::{self, Mode, ReviewSession};

pub const NAME: &str = "record_attempt";

pub struct RecordAttempt(pub Academy);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Assessment {
    /// The card's id
    pub concept: String,
    pub correctness: Correctness,
    /// Whether the learner had an explanation or a hint before answering
    pub assisted: bool,
    /// What the learner said that supports the grade
    #[schemars(length(min = 1))]
    pub evidence: String,
}

#[async_trait]
impl Tool for RecordAttempt {
    fn spec(&self) -> ToolSpec {
        ToolSpec::new::<Assessment>(
            NAME,
            "Record the learner's answer to the card that was asked, after they have given it.",
        )
    }

    fn effects(&self) -> ToolEffects {
        ToolEffects::HOST_STATE
    }

    fn is_active_by_default(&self) -> bool {
        false
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        let assessment: Assessment = serde_json::from_value(arguments)?;
        let mut review_session = ReviewSession::load(cx)?
            .filter(|review_session| review_session.mode == Mode::ModelLed)
            .ok_or("Not recorded: you are not leading a sitting. The learner starts one with /academy.")?;
        if assessment.evidence.trim().is_empty() {
            return Err("Not recorded: `evidence` is empty. Say what the learner answered.".into());
        }
        if review_session.finish_recording().await?.is_some() {
            review_session.save_or_end(cx)?;
        }
        // `ReviewSession::record_attempt` refuses a card that is not queued.
        if review_session.list_remaining_ids().contains(&assessment.concept.as_str()) {
            if self.0.turn.lock().has_advanced {
                return Err(review_session::NOT_ANSWERED_ERROR.into());
            }
            if let Some(open) = review_session.get_open_card().filter(|open| open.id != assessment.concept) {
                return Err(format!(
                    "Not recorded: the learner was asked `{}`, not `{}`.",
                    open.id, assessment.concept
                )
                .into());
            }
        }
        let saved = self.0.save_attempt(cx, &mut review_session, assessment).await?;
        if saved.is_from_other_session {
            return Err(format!(
                "Not recorded: another session has recorded this review. {}",
                review_session.format_remaining_cards()
            )
            .into());
        }
        let result = json!({ "saved": saved, "remaining": review_session.list_remaining_ids() });
        Ok(ToolOutput { text: result.to_string(), details: result, ..ToolOutput::default() })
    }
}

impl Academy {
    /// Records a model's `assessment`, saves the sitting, tells the learner, and updates the reminder and the notes.
    pub(super) async fn save_attempt(
        &self,
        cx: &Context,
        review_session: &mut ReviewSession,
        assessment: Assessment,
    ) -> Result<Attempt, BoxError> {
        let Assessment { concept, correctness, assisted, evidence } = assessment;
        let saved = review_session.record_attempt(cx, &concept, correctness, assisted, &evidence).await?;
        self.turn.lock().advance();
        review_session.save_or_end(cx)?;
        cx.reply_to_user(review_session::format_confirmation(cx, &saved))?;
        self.update_reminder(cx, review_session).await?;
        let notes = (self.notes)(cx);
        if !saved.is_from_other_session && !notes.is_empty() {
            super::progress::record_active_notes(&review_session.source, &self.state_dir, &saved, notes)
                .or_else(|cause| cx.warn(cause.to_string()))?;
        }
        Ok(saved)
    }
}
