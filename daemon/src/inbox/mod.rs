//! The items that need the user's attention. Repeated notifications merge into one item, which remains until it is seen
//! or cleared.

mod notifier;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use agentd_harness::truncate_middle;
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::ids::{Account, SessionId};
use crate::sessions::SessionRegistry;
use crate::store::{self, Batch, Store};
use crate::{ErrorKind, Result};

const KEY_PREFIX: &str = "inbox/";
const MAX_ITEMS: usize = 2000;
const MAX_TEXT_BYTES: usize = 2000;
/// A repeated notification with the same text is announced again only after this interval.
const REANNOUNCE_INTERVAL: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "lowercase")]
pub enum NotificationKind {
    /// An approval request. The subject and the item's id are both the request's id.
    Approval,
    /// An extension's question. The subject is also the item's id.
    Question,
    Reply,
    Failure,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Notification {
    pub kind: NotificationKind,
    /// The deduplication key: notifications with the same subject merge into one item.
    pub subject: String,
    /// `None` if a job had not created its session.
    #[serde(with = "crate::ids::optional_session_id")]
    pub session: Option<SessionId>,
    pub job: Option<Account>,
    pub text: String,
    /// What the turn changed in files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<agentd_checkpoint::Summary>,
}

/// A stored inbox entry. Changing its fields changes the stored format.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InboxItem {
    pub id: String,
    /// The latest notification with this subject.
    #[serde(flatten)]
    pub notification: Notification,
    pub count: u64,
    pub time: Timestamp,
    /// `None` while the announcement is pending.
    announced_at: Option<Timestamp>,
}

pub struct Inbox {
    items: Mutex<BTreeMap<String, InboxItem>>,
    announcement_signal: Notify,
    store: Store,
    sessions: Arc<SessionRegistry>,
}

impl Notification {
    pub fn failure(session: Option<SessionId>, job: Option<Account>, topic: &str, text: String) -> Self {
        let subject = format!(
            "{topic}/{}",
            job.as_ref().map_or_else(|| session.as_deref().unwrap_or_default().into(), Account::to_string)
        );
        Self { kind: NotificationKind::Failure, subject, session, job, text, changes: None }
    }
}

impl InboxItem {
    fn format_key(&self) -> String {
        format!("{KEY_PREFIX}{}", self.id)
    }
}

impl Inbox {
    pub fn open(store: Store, sessions: Arc<SessionRegistry>) -> Result<Self> {
        let items = store.scan::<InboxItem>(KEY_PREFIX).map(|item| item.map(|item| (item.id.clone(), item)));
        let inbox = Self {
            items: Mutex::new(items.collect::<Result<_>>()?),
            announcement_signal: Notify::new(),
            store,
            sessions,
        };
        inbox.remove_items(|item| item.notification.kind == NotificationKind::Question);
        Ok(inbox)
    }

    pub fn add_notification(&self, mut notification: Notification) {
        notification.text = truncate_middle(notification.text.trim(), MAX_TEXT_BYTES).into();
        let mut items = self.items.lock();
        let mut batch = Batch::default();
        let time = agentd_harness::time::now();
        let item = match items.values().find(|item| item.notification.subject == notification.subject) {
            Some(_) if notification.kind == NotificationKind::Approval => return,
            None if matches!(notification.kind, NotificationKind::Approval | NotificationKind::Question) => {
                InboxItem { id: notification.subject.clone(), notification, count: 1, time, announced_at: None }
            }
            Some(existing) => {
                let announced_at = existing.announced_at.filter(|announced_at| {
                    existing.notification.text == notification.text
                        && time.duration_since(*announced_at) < REANNOUNCE_INTERVAL
                });
                InboxItem { id: existing.id.clone(), notification, count: existing.count + 1, time, announced_at }
            }
            None => {
                InboxItem { id: store::generate_unique_id(&items), notification, count: 1, time, announced_at: None }
            }
        };
        batch.put(item.format_key(), &item);
        items.insert(item.id.clone(), item);
        if items.len() > MAX_ITEMS
            && let Some(oldest) = items
                .values()
                .filter(|item| item.notification.kind != NotificationKind::Approval)
                .min_by_key(|item| item.time)
                .cloned()
        {
            batch.remove(oldest.format_key());
            items.remove(&oldest.id);
        }
        self.store.commit(batch);
        self.announcement_signal.notify_one();
    }

    /// Returns all items, newest first.
    pub fn list_items(&self) -> Vec<InboxItem> {
        let mut items: Vec<_> = self.items.lock().values().cloned().collect();
        items.sort_by_key(|item| std::cmp::Reverse(item.time));
        items
    }

    /// Returns the number of items of each session.
    pub fn count_items_by_session(&self) -> HashMap<SessionId, u32> {
        let mut counts = HashMap::new();
        for session_id in self.items.lock().values().filter_map(|item| item.notification.session.clone()) {
            *counts.entry(session_id).or_default() += 1;
        }
        counts
    }

    /// Removes the items that match `predicate`, and returns their count.
    pub fn remove_items(&self, predicate: impl Fn(&InboxItem) -> bool) -> usize {
        let mut items = self.items.lock();
        let mut batch = Batch::default();
        let mut count = 0;
        for (_, item) in items.extract_if(.., |_, item| predicate(item)) {
            batch.remove(item.format_key());
            count += 1;
        }
        if count > 0 {
            self.store.commit(batch);
        }
        count
    }

    pub fn find_item(&self, prefix: &str) -> Result<InboxItem> {
        let items = self.items.lock();
        match &store::find_by_prefix(&items, prefix).take(2).collect::<Vec<_>>()[..] {
            [item] if !prefix.is_empty() => Ok((*item).clone()),
            _ => Err(ErrorKind::NotFound
                .with_message(format_args!("`{prefix}` is not the id of one item; `agent inbox` shows them"))),
        }
    }
}
