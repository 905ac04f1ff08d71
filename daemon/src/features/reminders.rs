//! Implements the tutor's reminders as keyed jobs.

use std::sync::Arc;

use agentd_extensions::academy::{Preference, Reminders};
use agentd_harness::{BoxError, Prompt, async_trait};
use jiff::Timestamp;

use super::job_creator::JobCreator;
use crate::scheduler::{JobSpec, ValidatedJobRequest};
use crate::sessions::SessionEntry;

pub struct ScheduledReminders {
    pub creator: JobCreator,
    pub session_entry: Arc<SessionEntry>,
}

#[async_trait]
impl Reminders for ScheduledReminders {
    fn find_preference(&self, key: &str) -> Option<Preference> {
        serde_json::from_value(self.creator.scheduler.find_keyed_job(key)?.spec.keyed_data.as_ref()?.1.clone()).ok()
    }

    async fn create_job(
        &self,
        key: &str,
        preference: Preference,
        prompt: String,
        due: Option<Timestamp>,
    ) -> Result<String, BoxError> {
        self.creator.scheduler.cancel_keyed_job(key).await?;
        let rules =
            JobSpec { keyed_data: Some(Box::new((key.into(), serde_json::json!(preference)))), ..JobSpec::default() };
        let draft = ValidatedJobRequest { spec: rules, due, prompt: Prompt::person(prompt) };
        Ok(self.creator.create_job(draft, &self.session_entry, &mut Vec::new()).await?.id.into())
    }

    async fn set_due_time(&self, key: &str, due: Option<Timestamp>) -> Result<(), BoxError> {
        Ok(self.creator.scheduler.set_due_time(key, due).await?)
    }

    async fn cancel_job(&self, key: &str) -> Result<(), BoxError> {
        Ok(self.creator.scheduler.cancel_keyed_job(key).await?)
    }
}
