//! Stores extension state in the transcript.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Context;
use crate::message::{MAX_NESTING_DEPTH, is_storable};
use crate::{BoxError, EntryKind};

impl Context {
    /// Returns the state that this extension last saved in this conversation.
    pub fn load_state<T: DeserializeOwned>(&self) -> Result<Option<T>, BoxError> {
        let journal = self.turn.shared.journal.lock();
        Ok(journal.conversation.state.states.get(&*self.source).map(T::deserialize).transpose()?)
    }

    /// Returns the state of each source whose name starts with `prefix`, keyed by the rest of the name.
    pub fn load_states_with_prefix(&self, prefix: &str) -> serde_json::Map<String, serde_json::Value> {
        let states = &self.turn.shared.journal.lock().conversation.state.states;
        states.iter().filter_map(|(name, value)| Some((name.strip_prefix(prefix)?.into(), value.clone()))).collect()
    }

    /// Saves this extension's state in the transcript; `None` clears it. The state survives a restart, but not `/new`.
    /// A rewind restores its earlier value, unless [`crate::Extension::keeps_state_on_rewind`] is true.
    pub fn save_state<T: Serialize>(&self, state: Option<&T>) -> Result<(), BoxError> {
        let value = serde_json::to_value(state)?;
        if !is_storable(&value) {
            return Err(format!("state can be nested at most {MAX_NESTING_DEPTH} levels deep").into());
        }
        self.append(EntryKind::State { source: self.source.to_string(), value })
    }
}
