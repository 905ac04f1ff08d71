//! Indexes sessions by id and by name. A record is read from the store on first use, so start-up reads none.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;

use agentd_harness::Environment;

use super::record::{self, RECORD_PREFIX};
use super::{SessionEntry, SessionRecord, names};
use crate::ids::SessionId;
use crate::store::{Batch, Store};
use crate::{Error, ErrorKind, Result};

pub(super) struct Index {
    by_id: BTreeMap<SessionId, Arc<SessionEntry>>,
    by_name: HashMap<String, Arc<SessionEntry>>,
    /// True once every session record is cached. While false, a cache miss reads the store. `rename` and `remove` load
    /// all records first, because store writes are asynchronous and a later miss could reload a stale record.
    all_loaded: bool,
    pub loaded: HashMap<SessionId, Arc<SessionEntry>>,
    directory: Arc<Path>,
    store: Store,
}

impl Index {
    pub fn new(directory: Arc<Path>, store: Store) -> Self {
        Self {
            by_id: BTreeMap::new(),
            by_name: HashMap::new(),
            all_loaded: false,
            loaded: HashMap::new(),
            directory,
            store,
        }
    }

    pub fn load_all(&mut self) -> &BTreeMap<SessionId, Arc<SessionEntry>> {
        if !self.all_loaded {
            self.all_loaded = true;
            for result in self.store.scan(RECORD_PREFIX) {
                match result {
                    Ok(record) => {
                        self.cache_record(record);
                    }
                    Err(error) => log_unreadable_record(error),
                }
            }
        }
        &self.by_id
    }

    /// Returns the cached entries, without reading the store.
    pub fn list_cached(&self) -> Vec<Arc<SessionEntry>> {
        self.by_id.values().cloned().collect()
    }

    pub fn find_by_id(&mut self, id: &SessionId) -> Option<Arc<SessionEntry>> {
        self.by_id
            .get(id)
            .cloned()
            .or_else(|| self.read_uncached(&record::format_record_key(id)).map(|record| self.cache_record(record)))
    }

    pub fn find_by_id_or_name(&mut self, text: &str) -> Option<Arc<SessionEntry>> {
        let cached = self.find_by_id(&text.into()).or_else(|| self.by_name.get(text).cloned());
        cached.or_else(|| self.find_by_id(&self.read_uncached::<SessionId>(&record::format_name_key(text))?))
    }

    pub fn find_nearest_name(&self, text: &str) -> Option<&str> {
        agentd_harness::find_closest_match(text, self.by_name.keys().map(String::as_str))
    }

    pub fn generate_unused_id(&mut self) -> SessionId {
        loop {
            let id: SessionId = crate::store::generate_unique_id(&self.by_id);
            if self.find_by_id_or_name(&id).is_none() {
                return id;
            }
        }
    }

    pub fn check_name_available(&mut self, name: &str) -> Result<()> {
        names::validate_name(name)?;
        if self.find_by_id_or_name(name).is_some() {
            return Err(ErrorKind::AlreadyExists.with_message(format_args!(
                "the name `{name}` is already in use; choose another, or go to that session with `agent attach {name}`"
            )));
        }
        Ok(())
    }

    /// Generates a name for `record` if it has none, and checks that its name is available.
    pub fn assign_name(&mut self, record: &mut SessionRecord) -> Result<()> {
        if record.name.is_empty() {
            record.name = names::generate_name(record.label.as_deref(), |name| self.find_by_id_or_name(name).is_some());
        }
        self.check_name_available(&record.name)
    }

    pub fn insert(&mut self, record: SessionRecord, env: Option<Arc<Environment>>) -> Arc<SessionEntry> {
        let session_entry = SessionEntry::new(record, env, self.directory.clone(), self.store.clone());
        self.by_id.insert(session_entry.id.clone(), session_entry.clone());
        self.by_name.insert(session_entry.name(), session_entry.clone());
        session_entry
    }

    pub fn rename(&mut self, session_entry: &Arc<SessionEntry>, name: &str) {
        self.load_all();
        self.by_name.remove(&session_entry.name());
        self.by_name.insert(name.into(), session_entry.clone());
    }

    /// Returns the batch that deletes the session from the store.
    pub fn remove(&mut self, record: &SessionRecord) -> Batch {
        self.load_all();
        self.by_id.remove(&record.id);
        self.by_name.remove(&record.name);
        let mut batch = Batch::default();
        batch.remove(record.key()).remove(record::format_name_key(&record.name));
        if self.by_id.values().all(|other| other.state.lock().record.environment != record.environment) {
            batch.remove(record.environment_key());
        }
        batch
    }

    fn read_uncached<T: serde::de::DeserializeOwned>(&self, key: &str) -> Option<T> {
        if self.all_loaded { None } else { self.store.get(key).map_err(log_unreadable_record).ok()? }
    }

    fn cache_record(&mut self, record: SessionRecord) -> Arc<SessionEntry> {
        let cached = self.by_id.get(&record.id).cloned();
        cached.unwrap_or_else(|| {
            self.insert(SessionRecord { stopped: record.stopped || record.is_single_prompt, ..record }, None)
        })
    }
}

fn log_unreadable_record(error: Error) {
    tracing::error!(%error, "cannot read a session's record");
}
