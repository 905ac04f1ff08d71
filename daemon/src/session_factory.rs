//! Builds a daemon's session. This is the only list of the features.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use agentd_extensions::academy::Academy;
use agentd_extensions::external::ExternalExtensions;
use agentd_extensions::guardrails::Guardrails;
use agentd_extensions::images::ImageAttacher;
use agentd_extensions::learning::{self, Learning};
use agentd_extensions::mcp::Mcp;
use agentd_extensions::permissions::{Permits, ProtectedPaths};
use agentd_extensions::python::Python;
use agentd_extensions::resources::Resources;
use agentd_extensions::trace::Tracer;
use agentd_harness::tools::{Files, Shell};
use agentd_harness::{BoxError, Builder, Context, ConversationCommands, Session, Workspace};
use agentd_harness_state::Kind;
use agentd_harness_state::policy::PolicyStore;
use agentd_proto::SESSION_VARIABLE;

use crate::Result;
use crate::config::{Settings, SettingsSource};
use crate::events::{self, SessionSubscriber};
use crate::features::approvals::{ApprovalResolver, Approvals};
use crate::features::budget::{BudgetEnforcer, Budgets};
use crate::features::change_commands::{ChangeCommands, Reverter};
use crate::features::children::{ChildReports, Children};
use crate::features::credential_guard::CredentialGuard;
use crate::features::extension_host::ExtensionHost;
use crate::features::goal::Goals;
use crate::features::job_creator::JobCreator;
use crate::features::model_commands::ModelCommands;
use crate::features::policy_edits::{PolicyEdits, PolicyWatcher};
use crate::features::questions::Questions;
use crate::features::reminders::ScheduledReminders;
use crate::features::retention::Retention;
use crate::features::run_hooks::RunHooks;
use crate::features::schedule_commands::ScheduleCommands;
use crate::features::session_commands::SessionCommands;
use crate::features::turn_checkpoints::TurnCheckpoints;
use crate::features::turn_notices::TurnResultNotifier;
use crate::features::usage_meter::UsageMeter;
use crate::inbox::Inbox;
use crate::models::{Models, SessionModels};
use crate::scheduler::{RunTracker, Scheduler};
use crate::services::SessionRemover;
use crate::sessions::{SessionEntry, SessionFactory, SessionRegistry};
use crate::usage::UsageHistory;

/// The shared services that a session's features use.
pub struct DaemonSessionFactory {
    pub settings: SettingsSource,
    pub sessions: Arc<SessionRegistry>,
    pub scheduler: Arc<Scheduler>,
    pub inbox: Arc<Inbox>,
    pub models: Arc<Models>,
    pub usage: Arc<UsageHistory>,
    pub policies: Arc<PolicyStore>,
    pub policy_watcher: Arc<PolicyWatcher>,
    pub learning: Arc<Learning>,
    pub own_files: Arc<ProtectedPaths>,
    pub reverter: Reverter,
    pub budgets: Budgets,
    pub job_creator: JobCreator,
    pub approvals: ApprovalResolver,
    pub questions: Arc<Questions>,
    pub child_reports: Arc<ChildReports>,
    pub remover: Arc<SessionRemover>,
}

impl SessionFactory for DaemonSessionFactory {
    fn build_session(&self, session_entry: &Arc<SessionEntry>, workspace: Workspace) -> Builder {
        let Self { settings, sessions, scheduler, inbox, models, policies, .. } = self;
        let session_settings = SessionSettings { source: settings.clone(), session_entry: session_entry.clone() };
        let shell = Shell::new(session_entry.output_directory()).variable(SESSION_VARIABLE, &session_entry.id);
        let python = Python::new(&workspace, session_entry.output_directory());
        let approvals = Approvals {
            settings: settings.clone(),
            resolver: self.approvals.clone(),
            questions: self.questions.clone(),
            session_entry: session_entry.clone(),
        };
        let children =
            Children::new(settings.clone(), self.child_reports.clone(), self.remover.clone(), session_entry.clone());
        let goals = Goals::new(self.child_reports.clone(), inbox.clone(), session_entry.clone(), shell.clone());
        let tracker = Arc::new(RunTracker::new(scheduler.clone(), session_entry.id.clone()));
        let budget = BudgetEnforcer::new(self.budgets.clone());
        let notifier = TurnResultNotifier::new(inbox.clone(), session_entry.clone());
        let checkpoints = TurnCheckpoints::new(
            self.reverter.checkpoints.clone(),
            settings.clone(),
            notifier.clone(),
            session_entry.clone(),
        );
        let meter = UsageMeter {
            ledger: self.usage.clone(),
            session_entry: session_entry.clone(),
            zone: workspace.time_zone(),
        };
        let retention = Retention {
            settings: settings.clone(),
            sessions: sessions.clone(),
            scheduler: scheduler.clone(),
            session_entry: session_entry.clone(),
        };
        let subscribers: Vec<Arc<dyn SessionSubscriber>> = vec![
            Arc::new(approvals.clone()),
            Arc::new(children.clone()),
            Arc::new(goals.clone()),
            tracker.clone(),
            Arc::new(budget.clone()),
            Arc::new(notifier.clone()),
            Arc::new(meter.clone()),
            Arc::new(retention),
        ];
        let builder = Session::builder(SessionModels::new(models.clone(), session_entry.clone()), workspace)
            .extension(Tracer::new(session_entry.record().trace))
            .extension(CredentialGuard(models.clone()))
            .extension(Guardrails::new(policies.clone()))
            .extension(PolicyEdits::new(
                settings.home().config.clone(),
                policies.clone(),
                self.policy_watcher.clone(),
                session_entry.clone(),
            ))
            .extension(self.build_permission_enforcer(session_settings.clone()))
            .extension(approvals)
            .extension(checkpoints)
            .extension(Files)
            .extension(shell)
            .extension(python)
            .extension(children)
            .extension(goals)
            .extension(RunHooks { budgets: self.budgets.clone(), tracker, session_entry: session_entry.clone() })
            .extension(budget)
            .extension(ScheduleCommands { creator: self.job_creator.clone(), session_entry: session_entry.clone() })
            .extension(notifier)
            .extension(SessionCommands::new(settings.clone(), sessions.clone(), session_entry.clone()))
            .extension(ModelCommands::new(models.clone(), session_entry.clone()))
            .extension(meter)
            .extension(ChangeCommands { reverter: self.reverter.clone(), session_entry: session_entry.clone() })
            .extension(ConversationCommands)
            .extension(self.build_academy(session_settings.clone()));
        let learning_host = LearningHost { settings: session_settings.clone(), sessions: sessions.clone() };
        let extension_host = ExtensionHost {
            settings: settings.clone(),
            sessions: sessions.clone(),
            questions: self.questions.clone(),
            session_entry: session_entry.clone(),
        };
        let builder = learning::register_extensions(builder, self.learning.clone(), &session_entry.id, learning_host)
            .extension(Mcp::new(move || Ok(session_settings.load()?.mcp_servers.clone())))
            .extension(ExternalExtensions::new(extension_host))
            // Images are loaded after every extension that may answer instead of the model.
            .extension(ImageAttacher)
            // Templates come last, so that a repository cannot replace a built-in command.
            .extension(Resources::new(&settings.home().config));
        events::subscribe_all(builder, subscribers)
    }
}

impl DaemonSessionFactory {
    fn build_permission_enforcer(&self, settings: SessionSettings) -> Permits {
        let session_id = settings.session_entry.id.clone();
        let load_permissions = move || {
            let snapshot = settings.load()?;
            Ok((settings.session_entry.resolve_permissions(&snapshot), snapshot.confinement.clone()))
        };
        Permits::new(&session_id, self.own_files.clone(), self.policies.clone(), load_permissions)
    }

    fn build_academy(&self, settings: SessionSettings) -> Academy {
        let learning = self.learning.clone();
        let session_id = settings.session_entry.id.clone();
        let list_notes = move |cx: &Context| {
            let scopes = learning::list_scopes(cx.workspace().project_root(), Some(&session_id));
            match learning.store.read(&scopes) {
                Ok(reader) => {
                    reader.iter_entries(Kind::Note).map(|note| (note.id.clone(), note.content.clone())).collect()
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot read the notes that apply to an attempt");
                    Default::default()
                }
            }
        };
        Academy::new(self.settings.home().academy_directory())
            .reminders(ScheduledReminders {
                creator: self.job_creator.clone(),
                session_entry: settings.session_entry.clone(),
            })
            .notes(list_notes)
            .settings(move || Ok(settings.load()?.academy.clone()))
    }
}

/// The settings of one session's current directory.
#[derive(Clone)]
struct SessionSettings {
    source: SettingsSource,
    session_entry: Arc<SessionEntry>,
}

impl SessionSettings {
    fn load(&self) -> Result<Arc<Settings>> {
        self.source.load(&self.session_entry.load_workspace()?)
    }
}

struct LearningHost {
    settings: SessionSettings,
    sessions: Arc<SessionRegistry>,
}

impl learning::Host for LearningHost {
    fn load_settings(&self) -> Result<learning::Settings, BoxError> {
        Ok(self.settings.load()?.build_learning_settings())
    }

    fn list_transcripts(&self, root: &Path) -> Vec<(String, PathBuf)> {
        self.sessions
            .list_in_project(root)
            .iter()
            .map(|session_entry| (session_entry.name(), session_entry.transcript_path()))
            .collect()
    }
}
