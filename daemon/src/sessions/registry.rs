//! Creates, finds, renames and removes sessions.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use agentd_harness::transcript::{History, PrunedCopy};
use agentd_harness::{Builder, Environment, Prompt, PromptOrigin, Workspace, async_trait};
use agentd_proto::Home;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::index::Index;
use super::record::format_name_key;
use super::{Lease, SessionEntry, SessionRecord, environment};
use crate::config::Settings;
use crate::ids::{Account, SessionId};
use crate::store::{Batch, Store};
use crate::{Error, ErrorKind, Result, files};

/// Keeps a session's directory on disk until it is dropped.
pub type DirectoryLease = Box<dyn Send + Sync>;

/// Chooses the features of a session that is being loaded.
#[async_trait]
pub trait SessionFactory: Send + Sync {
    /// Prepares the session's directory. The result is held until the session is unloaded.
    async fn acquire_directory(&self, session_entry: &SessionEntry) -> Result<Option<DirectoryLease>>;

    fn build_session(&self, session_entry: &Arc<SessionEntry>, workspace: Workspace) -> Builder;
}

pub struct SessionRegistry {
    pub(super) index: Mutex<Index>,
    pub(super) factory: OnceLock<Box<dyn SessionFactory>>,
    pub(super) closing: CancellationToken,
    /// Cancelled when no more turns may begin.
    pub(super) draining: CancellationToken,
    /// Set once every transcript has been compared with its record.
    pub(super) recovery_done: tokio::sync::OnceCell<()>,
    pub(super) store: Store,
    /// While this lock is held, transcripts are only appended to.
    pub rewrite_lock: tokio::sync::Mutex<()>,
}

/// The parameters of a new session. `create` sets the record's id, its activity time and, if empty, its name.
pub struct NewSession<'a> {
    /// An id from [`SessionRegistry::generate_unused_id`], if the caller needs the id in advance.
    pub id: Option<SessionId>,
    pub record: SessionRecord,
    pub env: Environment,
    pub settings: &'a Settings,
    /// If the session would reject this prompt, no session is created.
    pub first_prompt: Option<&'a Prompt>,
    /// The entries to copy into the new transcript.
    pub history: Option<History>,
}

impl SessionRegistry {
    pub fn open(home: &Home, store: Store, closing: CancellationToken) -> Result<Self> {
        let directory: Arc<Path> = home.state.join("sessions").into();
        files::create_private_dir(&directory)?;
        let index = Mutex::new(Index::new(directory, store.clone()));
        Ok(Self {
            index,
            factory: OnceLock::new(),
            draining: closing.child_token(),
            closing,
            recovery_done: Default::default(),
            store,
            rewrite_lock: Default::default(),
        })
    }

    /// Must be called once, before any session is loaded. `open` cannot take `factory`, because the factory uses the
    /// registry.
    pub fn set_factory(&self, factory: Box<dyn SessionFactory>) {
        self.factory.get_or_init(|| factory);
    }

    /// Gives a session's process the variables of its session in place of its own. Variables select the server that
    /// receives a key, and the environment of unsandboxed key commands and notifiers.
    pub fn restrict_environment(&self, mut workspace: Workspace, origin: &PromptOrigin) -> Result<Workspace> {
        if let PromptOrigin::Agent { session, .. } = origin {
            let session_workspace = self
                .find_by_id(&session.as_str().into())
                .map(|session_entry| session_entry.load_workspace())
                .transpose()?;
            workspace.env = session_workspace.map(|workspace| workspace.env).unwrap_or_default();
        }
        Ok(workspace)
    }

    pub fn list_all(&self) -> Vec<Arc<SessionEntry>> {
        self.index.lock().load_all().values().cloned().collect()
    }

    pub fn find_by_id(&self, id: &SessionId) -> Option<Arc<SessionEntry>> {
        self.index.lock().find_by_id(id)
    }

    pub fn generate_unused_id(&self) -> SessionId {
        self.index.lock().generate_unused_id()
    }

    /// Returns the sessions of the project at `root` that have at least one message.
    pub fn list_in_project(&self, root: &Path) -> Vec<Arc<SessionEntry>> {
        let is_in_project =
            |record: &SessionRecord| record.message_count > 0 && record.project.as_ref().unwrap_or(&record.cwd) == root;
        self.list_all().into_iter().filter(|session_entry| is_in_project(&session_entry.state.lock().record)).collect()
    }

    pub fn list_children(&self, parent: &SessionEntry) -> Vec<Arc<SessionEntry>> {
        let has_children = parent.state.lock().record.has_children;
        let all = if has_children { self.list_all() } else { Vec::new() };
        all.into_iter().filter(|session_entry| session_entry.parent().as_ref() == Some(&parent.id)).collect()
    }

    /// Returns the session and its descendants, in post-order.
    pub fn collect_subtree(&self, session_entry: Arc<SessionEntry>) -> Vec<Arc<SessionEntry>> {
        self.list_children(&session_entry)
            .into_iter()
            .flat_map(|child| self.collect_subtree(child))
            .chain([session_entry])
            .collect()
    }

    /// Returns the sessions of each subtree whose members all satisfy `is_removable`, skipping the `retained_count`
    /// most recently used `roots`. Subtrees are evaluated lazily.
    pub fn find_oldest_subtrees(
        &self,
        mut roots: Vec<Arc<SessionEntry>>,
        retained_count: usize,
        is_removable: impl Fn(&Arc<SessionEntry>) -> bool,
    ) -> impl Iterator<Item = Arc<SessionEntry>> {
        roots.sort_by_cached_key(|session_entry| std::cmp::Reverse(session_entry.record().last_activity_at));
        let subtrees = roots.into_iter().skip(retained_count).map(|root| self.collect_subtree(root));
        subtrees.filter(move |subtree| subtree.iter().all(&is_removable)).flatten()
    }

    /// Returns the sessions created for the runs of `job`, without their children.
    pub fn list_run_sessions(&self, job: &Account) -> Vec<Arc<SessionEntry>> {
        self.list_job_roots(job, |record| record.label.is_some())
    }

    /// Returns the sessions that the runs of `job` created with the `agent` command, without their children.
    pub fn list_command_sessions(&self, job: &Account) -> Vec<Arc<SessionEntry>> {
        self.list_job_roots(job, |record| record.label.is_none())
    }

    fn list_job_roots(&self, job: &Account, predicate: fn(&SessionRecord) -> bool) -> Vec<Arc<SessionEntry>> {
        let is_job_root =
            |record: &SessionRecord| record.job.as_ref() == Some(job) && record.parent.is_none() && predicate(record);
        self.list_all().into_iter().filter(|session_entry| is_job_root(&session_entry.state.lock().record)).collect()
    }

    /// Finds a session by name, id or unique id prefix.
    pub fn find(&self, query: &str) -> Result<Arc<SessionEntry>> {
        let mut index = self.index.lock();
        if let Some(session_entry) = index.find_by_id_or_name(query) {
            return Ok(session_entry);
        }
        let matches: Vec<_> = crate::store::find_by_prefix(index.load_all(), query).take(2).cloned().collect();
        match (matches.first(), matches.get(1)) {
            (Some(session_entry), None) if !query.is_empty() => Ok(session_entry.clone()),
            (Some(_), Some(_)) if !query.is_empty() => Err(ErrorKind::Invalid.with_message(format_args!(
                "more than one session's id starts with `{query}`; give more of it, or the name"
            ))),
            _ => {
                let nearest = index.find_nearest_name(query);
                let hint = nearest.map(|name| format!("did you mean `{name}`? ")).unwrap_or_default();
                Err(ErrorKind::NotFound.with_message(format_args!(
                    "no session named `{query}`; {hint}`agent list --all` shows the ones that exist"
                )))
            }
        }
    }

    /// Returns the most recently used session in `cwd` that satisfies `predicate`.
    pub fn find_latest_in_directory(
        &self,
        cwd: &Path,
        predicate: impl Fn(&SessionRecord) -> bool,
    ) -> Option<Arc<SessionEntry>> {
        let get_activity_time = |session_entry: &SessionEntry| {
            let record = &session_entry.state.lock().record;
            (record.cwd == cwd && predicate(record)).then_some(record.last_activity_at)
        };
        self.list_all()
            .into_iter()
            .filter_map(|session_entry| Some((get_activity_time(&session_entry)?, session_entry)))
            .max_by_key(|(time, _)| *time)
            .map(|(_, session_entry)| session_entry)
    }

    /// Gives `record` the name that [`Self::create`] would give it now.
    pub fn assign_name(&self, record: &mut SessionRecord) -> Result<()> {
        self.index.lock().assign_name(record)
    }

    pub async fn create(self: &Arc<Self>, request: NewSession<'_>) -> Result<Lease> {
        let NewSession { id, mut record, env, settings, first_prompt, history } = request;
        let storable = environment::select_storable_variables(&env, settings);
        record.environment =
            agentd_harness_state::files::compute_digest(serde_json::json!(storable).to_string().as_bytes());
        let session_entry = {
            let mut index = self.index.lock();
            index.assign_name(&mut record)?;
            record.id = id.unwrap_or_else(|| index.generate_unused_id());
            record.last_activity_at = jiff::Timestamp::now();
            index.insert(record, Some(environment::intern_environment(env)))
        };
        let stored = async {
            if let Some(history) = history {
                let path = session_entry.transcript_path();
                let _lifecycle_guard = session_entry.lifecycle_lock.lock().await;
                tokio::task::spawn_blocking(move || history.fork_to_file(&path)).await??;
            }
            let lease = self.acquire_lease(&session_entry).await?;
            if let Some(prompt) = first_prompt {
                lease.session.validate_prompt(prompt)?;
            }
            let record = session_entry.record();
            let mut batch = Batch::default();
            batch
                .put(record.environment_key(), &storable)
                .put(format_name_key(&record.name), &record.id)
                .put(record.key(), &record);
            self.store.commit(batch).await.map(|()| lease)
        };
        let result = stored.await;
        if result.is_ok() {
            tracing::debug!(session_id = %session_entry.id, "session created");
        } else if let Err(error) = self.remove(&session_entry).await {
            tracing::warn!(session_id = %session_entry.id, %error, "cannot remove a session whose creation failed");
        }
        result
    }

    pub async fn rename(&self, session_entry: &Arc<SessionEntry>, name: &str) -> Result<()> {
        let stored = {
            let mut index = self.index.lock();
            let old_name = session_entry.name();
            let mut batch = Batch::default();
            if old_name == name || session_entry.is_removed() {
                return Ok(());
            }
            index.check_name_available(name)?;
            index.rename(session_entry, name);
            batch.remove(format_name_key(&old_name)).put(format_name_key(name), &session_entry.id);
            session_entry.update_with(batch, |record| {
                record.name = name.into();
                record.job = None;
            })
        };
        stored.await
    }

    /// Deletes the session and its files.
    pub async fn remove(&self, session_entry: &Arc<SessionEntry>) -> Result<()> {
        let _lifecycle_guard = session_entry.lifecycle_lock.lock().await;
        if std::mem::replace(&mut session_entry.state.lock().removed, true) {
            return Ok(());
        }
        self.unload(session_entry, "the session was removed").await;
        let stored = {
            let mut index = self.index.lock();
            self.store.commit(index.remove(&session_entry.record()))
        };
        stored.await?;
        let transcript = session_entry.transcript_path();
        let results = [
            std::fs::remove_file(transcript.with_added_extension("torn")),
            std::fs::remove_file(PrunedCopy::get_path(&transcript)),
            std::fs::remove_dir_all(session_entry.output_directory()),
        ];
        for result in results {
            if let Err(error) = result
                && error.kind() != std::io::ErrorKind::NotFound
            {
                tracing::warn!(session_id = %session_entry.id, %error, "cannot remove an auxiliary file of the session");
            }
        }
        match std::fs::remove_file(&transcript) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                Err(Error::from_file_error(&transcript, error))
            }
            _ => Ok(()),
        }
    }

    /// Copies the provider credentials that `offered` has and the session lacks. No other variable is copied.
    pub fn supply_keys(&self, session_entry: &SessionEntry, offered: &Environment, settings: &Settings) -> Result<()> {
        let mut workspace = session_entry.load_workspace()?;
        let keys = environment::select_missing_credentials(
            &workspace,
            &session_entry.record().model,
            offered,
            &settings.build_catalog(),
        );
        if !keys.is_empty() {
            workspace.env =
                environment::intern_environment(workspace.env.as_ref().clone().into_iter().chain(keys).collect());
            session_entry.state.lock().env = Some(workspace.env.clone());
            if let Some(session) = session_entry.session() {
                session.set_workspace(workspace);
            }
        }
        Ok(())
    }
}
