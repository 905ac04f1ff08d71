//! Finds and changes notes and memories for the user. These calls block.

use std::path::Path;
use std::sync::Arc;

use agentd_extensions::learning::Learning;
use agentd_harness_state::{Entry, Event, Kind, Scope};

use crate::sessions::SessionRegistry;
use crate::{ErrorKind, Result};

/// Selects the kind and the scopes of entries.
pub struct EntrySelector {
    pub kind: Kind,
    /// A session's name or id.
    pub session: Option<String>,
    pub is_global: bool,
    pub includes_all_scopes: bool,
}

pub enum EntryChange {
    Write(String),
    Remove,
    Share,
}

pub struct EntryService {
    pub sessions: Arc<SessionRegistry>,
    pub learning: Arc<Learning>,
}

impl EntryService {
    /// Returns the entry with `id`, or else those that match `query`, with warnings about unreadable files.
    pub fn find_entries(
        &self,
        root: &Path,
        selector: &EntrySelector,
        id: Option<&str>,
        query: Option<&str>,
        limit: usize,
    ) -> Result<(Vec<Arc<Entry>>, Vec<String>)> {
        let scopes = self.resolve_scopes(root, selector, id.is_some())?;
        let reader = self.learning.store.read(&scopes)?;
        let entries = match id {
            Some(id) => vec![reader.find(selector.kind, id)?],
            None => {
                let ranked = reader.rank_entries(selector.kind, query.unwrap_or_default(), limit).0.into_iter();
                ranked.filter(|(relevance, _)| query.is_none() || *relevance > 0.0).map(|(_, entry)| entry).collect()
            }
        };
        Ok((entries, reader.iter_problems().cloned().collect()))
    }

    /// Applies `change` to the entry with `id`, or creates an entry. Fails if its content is not `expected_content`.
    pub fn change_entry(
        &self,
        root: &Path,
        selector: &EntrySelector,
        id: Option<&str>,
        change: Option<EntryChange>,
        expected_content: Option<&str>,
    ) -> Result<Event> {
        let learning = &self.learning;
        let kind = selector.kind;
        let scopes = self.resolve_scopes(root, selector, id.is_some())?;
        let old_entry = id.map(|id| learning.store.read(&scopes)?.find(kind, id)).transpose()?;
        if expected_content.is_some_and(|expected| old_entry.as_ref().is_some_and(|entry| entry.content != expected)) {
            return Err(ErrorKind::NotReady.with_message("the entry was changed meanwhile, so this edit was not saved"));
        }
        let event = match (change, old_entry.as_deref()) {
            (Some(EntryChange::Write(content)), old_entry) => {
                learning.build_write_event(&scopes[0], kind, old_entry, Some(&content))?
            }
            (Some(EntryChange::Remove), Some(entry)) => {
                learning.build_write_event(&entry.scope, kind, Some(entry), None)?
            }
            (Some(EntryChange::Share), Some(entry)) => learning.build_share_event(root, entry)?,
            _ => return Err(ErrorKind::Invalid.with_message("give `content`, or an `id` with `remove` or `share`")),
        };
        Ok(learning.commit_event(root, event)?)
    }

    /// A new entry goes to the first scope. An id is searched for in every scope, unless the selector names one.
    fn resolve_scopes(&self, root: &Path, selector: &EntrySelector, has_id: bool) -> Result<Vec<Scope>> {
        let project_scopes = vec![Scope::from_project_root(root), Scope::Shared(root.into())];
        Ok(match &selector.session {
            Some(name) => vec![Scope::Session(self.sessions.find(name)?.id.to_string())],
            None if selector.is_global => vec![Scope::Global],
            None if selector.includes_all_scopes || has_id => {
                [project_scopes, vec![Scope::Global], self.learning.store.list_session_scopes()].concat()
            }
            None => project_scopes,
        })
    }
}
