//! State shared by all sessions and commands: the store, and the only code path that changes it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentd_harness_state::policy::{Layer, PolicyFile, PolicyStore};
use agentd_harness_state::{Change, Draft, Entry, Error, Event, Kind, Scope, Store, files, secrets};
use parking_lot::Mutex;

pub struct Learning {
    pub store: Store,
    pub(super) policies: Arc<PolicyStore>,
    pub(super) user_dir: PathBuf,
    /// The projects that are being consolidated.
    pub(super) consolidating_projects: Mutex<Vec<Scope>>,
}

/// Returns the scopes that apply in the project at `root`, including the scope of `session` if it is given.
pub fn list_scopes(root: &Path, session: Option<&str>) -> Vec<Scope> {
    let session_scope = session.map(|id| Scope::Session(id.into()));
    [Scope::Global, Scope::from_project_root(root), Scope::Shared(root.into())]
        .into_iter()
        .chain(session_scope)
        .collect()
}

impl Learning {
    pub fn new(user_dir: PathBuf, state_dir: PathBuf, policies: Arc<PolicyStore>) -> Self {
        Self { store: Store::new(state_dir), policies, user_dir, consolidating_projects: Mutex::default() }
    }

    /// Builds the event for a manual change: an addition if `entry` is `None`, a removal if `content` is `None`,
    /// and otherwise an update.
    pub fn build_write_event(
        &self,
        scope: &Scope,
        kind: Kind,
        entry: Option<&Entry>,
        content: Option<&str>,
    ) -> Result<Event, Error> {
        let draft = Draft { content: content.unwrap_or_default().into(), ..Draft::default() };
        let (verb, change) = match (entry, content) {
            (None, _) => ("add", self.store.plan_addition(scope, kind, &draft)?),
            (Some(entry), Some(_)) => ("edit", self.store.plan_update(entry, &draft)?),
            (Some(entry), None) => ("rm", self.store.plan_removal(entry)?),
        };
        Ok(Event { trigger: format!("{} {verb}", kind.as_str()), changes: vec![change], ..Event::default() })
    }

    /// Builds the event that copies the memory `entry` to the repository at `root`.
    pub fn build_share_event(&self, root: &Path, entry: &Entry) -> Result<Event, Error> {
        Ok(Event { trigger: "memory share".into(), changes: vec![plan_share(root, entry)?], ..Event::default() })
    }

    /// Reverts the event `id`. Fails if a rollback of that event is still in effect.
    pub fn roll_back_event(&self, id: &str) -> Result<Event, Error> {
        if let Some(rollback_id) = self.store.find_event(id)?.rolled_back_by.filter(|rollback_id| {
            self.store.find_event(rollback_id).is_ok_and(|rollback| rollback.rolled_back_by.is_none())
        }) {
            return Err(Error::Invalid(format!("{id} was already rolled back, by {rollback_id}")));
        }
        self.apply_and_trust(self.store.plan_rollback(id)?)
    }

    pub fn remove_session(&self, session: &str, event: Event) -> Result<(), Error> {
        self.store.cases.remove_session_cases(session);
        self.clear_session(session, event)
    }

    /// Removes the entries in the scope of `session`, and records the removals as the changes of `event`.
    pub(super) fn clear_session(&self, session: &str, event: Event) -> Result<(), Error> {
        let changes: Vec<_> = {
            let scopes = [Scope::Session(session.into())];
            let reader = self.store.read(&scopes)?;
            let entries = reader.iter_entries(Kind::Note).chain(reader.iter_entries(Kind::Memory));
            entries.map(|entry| self.store.plan_removal(entry)).collect::<Result<_, _>>()?
        };
        if !changes.is_empty() {
            self.apply_and_trust(Event { session: Some(session.into()), changes, ..event })?;
        }
        self.store.remove_empty_session_directories(session);
        Ok(())
    }

    /// Parses the entry before and after `change`. Both are `None` if the changed file is not an entry.
    pub fn parse_entry_versions(&self, change: &Change) -> [Option<Entry>; 2] {
        [&change.before, &change.after].map(|text| self.store.parse_changed_entry(change, text))
    }

    /// Formats `change` as a heading and a unified diff, without an entry's front matter.
    pub fn format_diff(&self, change: &Change) -> String {
        let versions = self.parse_entry_versions(change);
        let (heading, [before, after]) = match versions.iter().flatten().last() {
            Some(entry) => (
                format!("{} {} {}, version {}", entry.scope.as_str(), entry.kind.as_str(), entry.id, entry.version),
                versions.each_ref().map(|version| version.as_ref().map(|entry| format!("{}\n", entry.content))),
            ),
            None => (change.path.display().to_string(), [change.before.clone(), change.after.clone()]),
        };
        let verb = if before.is_none() {
            "added"
        } else if after.is_none() {
            "removed"
        } else {
            "updated"
        };
        let before = before.unwrap_or_default();
        let after = after.unwrap_or_default();
        let diff = similar::TextDiff::from_lines(&before, &after);
        format!("{verb} {heading}\n{}", diff.unified_diff().context_radius(2).missing_newline_hint(false))
    }

    /// Applies `event`. An unedited shared copy is updated or removed with its memory, so that it cannot restore an
    /// obsolete fact.
    pub fn commit_event(&self, root: &Path, mut event: Event) -> Result<Event, Error> {
        for [before, after] in event.changes.iter().map(|change| self.parse_entry_versions(change)).collect::<Vec<_>>()
        {
            // An entry that cannot be shared has no shared copy.
            let Some(Ok(copy)) = before.map(|entry| plan_share(root, &entry)) else { continue };
            if copy.before == copy.after && event.changes.iter().all(|change| change.path != copy.path) {
                // The copy is removed if the new content may not be shared.
                let after = after.and_then(|entry| plan_share(root, &entry).ok()?.after);
                if copy.before != after {
                    event.changes.push(Change { after, ..copy });
                }
            }
        }
        self.apply_and_trust(event)
    }

    /// Applies `event` and trusts the project policies that it changes, so that the daemon's own writes and their
    /// rollbacks do not require `agent trust`.
    fn apply_and_trust(&self, event: Event) -> Result<Event, Error> {
        let event = self.store.apply_event(event)?;
        for Change { path, before, after } in &event.changes {
            let Some(root) = path.ancestors().nth(2) else { continue };
            let layers = [Layer::Project, Layer::ProjectLocal];
            let Some(layer) = layers.into_iter().find(|layer| self.policies.get_file_path(root, *layer) == *path)
            else {
                continue;
            };
            let [before, after] = [before, after].map(|text| {
                // An invalid file counts as empty here; the policy loader reports its error.
                PolicyFile::parse(path, text.as_deref().unwrap_or_default()).unwrap_or_default().0.policies
            });
            let differing =
                before.iter().chain(&after).filter(|policy| !before.contains(policy) || !after.contains(policy));
            let names = Vec::from_iter(differing.map(|policy| policy.name.clone()).collect::<BTreeSet<_>>());
            self.policies
                .trust_names(root, layer, &names)
                .map_err(|source| Error::Io { path: path.clone(), source })?;
        }
        Ok(event)
    }
}

/// Returns the change that replaces the content of the file at `path` with the result of `edit`.
pub(super) fn plan_rewrite(
    path: PathBuf,
    edit: impl FnOnce(Option<&str>) -> Result<String, Error>,
) -> Result<Change, Error> {
    let before = files::read_text(&path).map_err(|source| Error::Io { path: path.clone(), source })?;
    let after = edit(before.as_deref()).map_err(|error| Error::Invalid(format!("{}: {error}", path.display())))?;
    Ok(Change { after: Some(after), before, path })
}

/// Returns the change that copies `entry` to the repository. The copy has no front matter, because the evidence there
/// quotes a private conversation.
pub(super) fn plan_share(root: &Path, entry: &Entry) -> Result<Change, Error> {
    if entry.kind != Kind::Memory || !matches!(entry.scope, Scope::Project(_)) {
        return Err(Error::Invalid("only a project's private memory can be shared".into()));
    }
    secrets::reject_secrets(&entry.content)?;
    if secrets::is_personal(&entry.content) {
        return Err(Error::Invalid(
            "it reads as a personal preference, and those are never shared; reword it as a fact about the project"
                .into(),
        ));
    }
    plan_rewrite(root.join(format!(".memory/{}.md", entry.id)), |_| Ok(format!("{}\n", entry.content)))
}
