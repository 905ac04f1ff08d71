//! The usage history of model requests, by day, session and model. Records remain after their session is removed.

use jiff::ToSpan;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use agentd_harness::Usage;
use jiff::civil::Date;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::ids::SessionId;
use crate::sessions::SessionEntry;
use crate::store::{Batch, Store};

const KEY_PREFIX: &str = "usage/";
const RETENTION_DAYS: i32 = 90;
/// The number of removed sessions' records to retain for each day. A job can create and remove a session every minute.
const MAX_REMOVED_SESSION_RECORDS: usize = 100;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UsageRecord {
    /// The date in the session's time zone.
    pub day: Date,
    /// `None` in a record that sums several sessions.
    #[serde(with = "crate::ids::optional_session_id")]
    pub session: Option<SessionId>,
    /// The session's name when the usage was recorded, which is displayed once the session is removed.
    pub name: String,
    pub model: String,
    #[serde(rename = "requests")]
    pub request_count: u64,
    pub usage: Usage,
}

pub struct UsageHistory {
    store: Store,
    /// The records whose writes may still be queued, so that the store's copies may be stale.
    cached_records: Mutex<HashMap<String, UsageRecord>>,
    /// The number of sessions removed since the last aggregation.
    removal_count: AtomicUsize,
    aggregation_lock: tokio::sync::Mutex<()>,
}

impl UsageRecord {
    /// Returns the store key. A day's aggregate has no session, so it sorts before that day's other records.
    fn format_key(&self) -> String {
        format!("{KEY_PREFIX}{}/{}/{}", self.day, self.session.as_deref().unwrap_or_default(), self.model)
    }
}

impl UsageHistory {
    pub fn new(store: Store) -> Self {
        Self {
            store,
            cached_records: Mutex::default(),
            removal_count: AtomicUsize::new(0),
            aggregation_lock: Default::default(),
        }
    }

    /// Returns all records, oldest day first.
    pub async fn list_records(&self) -> Result<Vec<UsageRecord>> {
        self.store.wait_for_writes().await;
        let records = self.store.scan(KEY_PREFIX);
        tokio::task::spawn_blocking(|| records.collect()).await?
    }

    /// Evicts the cached records whose writes have reached the store.
    pub async fn evict_stored_records(&self) {
        let counts: HashMap<_, _> =
            self.cached_records.lock().iter().map(|(key, record)| (key.clone(), record.request_count)).collect();
        if !counts.is_empty() && self.store.wait_for_writes().await {
            let mut cached_records = self.cached_records.lock();
            cached_records.retain(|key, record| counts.get(key) != Some(&record.request_count));
            cached_records.shrink_to_fit();
        }
    }

    pub fn record_session_removal(&self) {
        self.removal_count.fetch_add(1, Ordering::Relaxed);
    }

    pub fn is_aggregation_due(&self) -> bool {
        self.removal_count.load(Ordering::Relaxed) >= MAX_REMOVED_SESSION_RECORDS
    }

    /// Aggregates by day and model the records older than `RETENTION_DAYS`, and all but the largest records of removed
    /// sessions.
    pub async fn aggregate_records(
        self: Arc<Self>,
        today: Date,
        session_exists: impl Fn(&SessionId) -> bool + Send + 'static,
    ) -> Result<()> {
        let _guard = self.aggregation_lock.lock().await;
        let history = self.clone();
        self.removal_count.store(0, Ordering::Relaxed);
        // A cached record is excluded, because the store's copy may be stale.
        let is_removed = move |history: &Self, record: &UsageRecord| {
            !record.session.as_ref().is_some_and(&session_exists)
                && !history.cached_records.lock().contains_key(&record.format_key())
        };
        if !self.store.wait_for_writes().await {
            return Ok(());
        }
        let aggregate_all = move || {
            let mut day_records = Vec::<UsageRecord>::new();
            let mut batch = Batch::default();
            for record in history.store.scan::<UsageRecord>(KEY_PREFIX) {
                let record = record?;
                if day_records.last().is_some_and(|last| last.day != record.day) {
                    aggregate_day(std::mem::take(&mut day_records), today, &mut batch);
                }
                if record.session.is_none()
                    || record.day < today - RETENTION_DAYS.days()
                    || is_removed(&history, &record)
                {
                    day_records.push(record);
                }
            }
            aggregate_day(day_records, today, &mut batch);
            history.store.write_batched(batch);
            Ok(())
        };
        tokio::task::spawn_blocking(aggregate_all).await?
    }

    pub fn record_usage(&self, day: Date, session_entry: &SessionEntry, model: &str, usage: Usage) -> Result<()> {
        let empty_record =
            UsageRecord { day, session: Some(session_entry.id.clone()), model: model.into(), ..UsageRecord::default() };
        let key = empty_record.format_key();
        let name = session_entry.name();
        let mut cached_records = self.cached_records.lock();
        let previous = cached_records.remove(&key).map_or_else(|| self.store.get(&key), |record| Ok(Some(record)))?;
        let mut record = UsageRecord { name, ..previous.unwrap_or(empty_record) };
        record.request_count += 1;
        record.usage += usage;
        let mut batch = Batch::default();
        batch.put(key.clone(), &record);
        self.store.write_batched(batch);
        cached_records.insert(key, record);
        Ok(())
    }
}

/// Adds session records to their day's aggregates. `records` holds one day's aggregates and its eligible session
/// records.
fn aggregate_day(records: Vec<UsageRecord>, today: Date, batch: &mut Batch) {
    let (sums, mut session_records): (Vec<_>, Vec<_>) =
        records.into_iter().partition(|record| record.session.is_none());
    let mut sums: HashMap<_, _> = sums.into_iter().map(|sum| (sum.format_key(), sum)).collect();
    session_records.sort_by_key(|record| std::cmp::Reverse(record.usage.total_tokens()));
    let retained_count = if session_records.first().is_some_and(|record| record.day < today - RETENTION_DAYS.days()) {
        0
    } else {
        MAX_REMOVED_SESSION_RECORDS
    };
    for record in session_records.iter().skip(retained_count) {
        let empty_record = UsageRecord {
            day: record.day,
            model: record.model.clone(),
            name: "(others)".into(),
            ..UsageRecord::default()
        };
        let sum = sums.entry(empty_record.format_key()).or_insert(empty_record);
        sum.request_count += record.request_count;
        sum.usage += record.usage;
        batch.remove(record.format_key()).put(sum.format_key(), sum);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn aggregation_of_old_days_and_removed_sessions_preserves_totals() {
        let directory = tempfile::tempdir().unwrap();
        let history = Arc::new(UsageHistory::new(Store::open(directory.path()).unwrap()));
        let today = jiff::civil::date(2027, 6, 1);
        for round in 1..=2 {
            let mut batch = Batch::default();
            let removed = (1..=MAX_REMOVED_SESSION_RECORDS as u64 + 3).map(|tokens| (90, tokens.to_string(), tokens));
            for (age, session, input) in removed.chain([(91, "live".into(), 0), (90, "live".into(), 0)]) {
                let usage = Usage { input, ..Usage::default() };
                let record = UsageRecord {
                    day: today - age.days(),
                    session: Some(session.into()),
                    request_count: 1,
                    usage,
                    ..UsageRecord::default()
                };
                batch.put(record.format_key(), &record);
            }
            history.store.commit(batch).await.unwrap();
            history.clone().aggregate_records(today, |session| &**session == "live").await.unwrap();
            let records = history.list_records().await.unwrap();
            let sums = Vec::from_iter(records[..2].iter().map(|sum| (sum.request_count, sum.usage.input)));
            assert_eq!(sums, vec![(round, 0), (3 * round, 6 * round)]);
            assert_eq!(records.len(), MAX_REMOVED_SESSION_RECORDS + 3);
        }
    }
}
