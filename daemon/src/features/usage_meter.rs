//! Records a session's usage, and adds `/usage`.

use std::sync::Arc;

use agentd_harness::{BoxError, Command, Context, Extension, Flow, Usage, Workspace, async_trait};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::events::{SessionEvent, SessionSubscriber};
use crate::sessions::SessionEntry;
use crate::usage::{UsageHistory, UsageRecord};

#[derive(Clone)]
pub struct UsageMeter {
    pub ledger: Arc<UsageHistory>,
    pub session_entry: Arc<SessionEntry>,
    pub zone: TimeZone,
}

#[async_trait]
impl Extension for UsageMeter {
    fn name(&self) -> &str {
        "usage"
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![
            Command::new("usage", "Show tokens and cost, for this session by day and for all sessions today")
                .immediate(),
        ]
    }

    async fn run_command(&self, cx: &Context, _: &str, _: &str) -> Result<Flow, BoxError> {
        let records = self.ledger.list_records().await?;
        let today = self.zone.to_datetime(Timestamp::now()).date();
        let session_records: Vec<_> =
            records.iter().filter(|record| record.session.as_ref() == Some(&self.session_entry.id)).collect();
        let days = session_records
            .chunk_by(|a, b| a.day == b.day)
            .map(|day| format_total(&day[0].day.to_string(), day.iter().copied()));
        let totals = [
            format_total("This session", session_records.iter().copied()),
            format_total("Today, all sessions", records.iter().filter(|record| record.day == today)),
        ];
        cx.reply_to_user(days.chain(totals).collect::<Vec<_>>().join("\n"))?;
        Ok(Flow::Done)
    }
}

impl SessionSubscriber for UsageMeter {
    fn handle_event(&self, event: SessionEvent<'_>) {
        if let SessionEvent::UsageRecorded { model, usage, time } = event
            && let Err(error) =
                self.ledger.record_usage(self.zone.to_datetime(time).date(), &self.session_entry, model, usage)
        {
            tracing::error!(%error, "cannot record the usage of a request");
        }
    }
}

fn format_total<'a>(label: &str, records: impl Iterator<Item = &'a UsageRecord>) -> String {
    let mut total = Usage::default();
    for record in records {
        total += record.usage;
    }
    let cost = total.cost.map(|cost| format!(", ${cost:.4}")).unwrap_or_default();
    format!("{label}: {} tokens in ({} cached), {} out{cost}", total.input, total.cached, total.output)
}
