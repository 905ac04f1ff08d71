//! The daemon process: acquires the home lock, recovers state, serves the socket, and shuts down cleanly.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use agentd_extensions::learning::Learning;
use agentd_extensions::permissions::ProtectedPaths;
use agentd_harness::tools::resolve_symlinks;
use agentd_harness_state::policy::PolicyStore;
use agentd_proto::Home;
use jiff::Timestamp;
use rustix::process::{Resource, Rlimit};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::checkpoints::Checkpoints;
use crate::config::{self, SettingsSource};
use crate::features::approvals::ApprovalResolver;
use crate::features::budget::Budgets;
use crate::features::change_commands::Reverter;
use crate::features::children::ChildReports;
use crate::features::job_creator::JobCreator;
use crate::features::job_notices::JobNotices;
use crate::features::questions::Questions;
use crate::home_lock::{StartError, lock_home};
use crate::inbox::Inbox;
use crate::models::Models;
use crate::scheduler::Scheduler;
use crate::services::{
    BackupService, ChangeService, ConditionSandboxes, Doctor, EntryService, JobService, Maintenance, RewindService,
    RunDispatcher, Services, SessionOpener, SessionRemover, TrustService, WorktreeService,
};
use crate::session_factory::DaemonSessionFactory;
use crate::sessions::SessionRegistry;
use crate::store::{Store, format};
use crate::usage::{BudgetTracker, UsageHistory};
use crate::worktrees::Worktrees;
use crate::{Error, logging, rpc, supervisor};

/// How long clients may take to read their last messages. A client that has stopped reading must not block the exit.
const SHUTDOWN_DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
/// Tokio rotates work among idle blocking threads, so with a longer keep-alive a steady load retains the peak count.
const BLOCKING_THREAD_KEEP_ALIVE: Duration = Duration::from_millis(50);

/// Runs the daemon until a signal or a `Shutdown` call.
pub fn run(home: Home) -> Result<(), StartError> {
    // The lock is never released, because sled's threads write until the process exits.
    std::mem::forget(lock_home(&home)?);
    logging::initialize_logging(config::read_log_level(&home));
    format::ensure_version(&home.state)?;
    raise_open_file_limit();
    crate::allocator::limit_arenas();
    // The socket is taken before any thread starts, because taking it modifies the environment.
    let inherited_listener = supervisor::take_inherited_socket()?;
    home.record_build()?;
    let worker_count = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4));
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime =
        runtime.worker_threads(worker_count).thread_keep_alive(BLOCKING_THREAD_KEEP_ALIVE).enable_all().build()?;
    let result = runtime.block_on(serve(home, inherited_listener));
    runtime.shutdown_background();
    result
}

async fn serve(home: Home, inherited_listener: Option<std::os::unix::net::UnixListener>) -> Result<(), StartError> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let Components { services, dispatcher, child_reports, maintenance } = open_components(&home)?;
    if let Err(error) = services.learning.store.recover() {
        tracing::error!(%error, "cannot recover the ledger of notes and memories");
    }
    if let Err(error) = services.changes.checkpoints.recover() {
        tracing::error!(%error, "cannot complete an interrupted undo");
    }
    services.scheduler.recover_runs();
    services.sessions.recover().await?;
    tokio::spawn(services.scheduler.clone().run(dispatcher, services.closing.clone()));
    services.scheduler.resume_watchers().await;
    let scheduler = services.scheduler.clone();
    // Without the job's workspace, the notifier uses the daemon's.
    let find_job_workspace = move |id: &_| scheduler.load_template_workspace(&scheduler.get_job(id)?).ok()?;
    tokio::spawn(services.inbox.clone().run_notifier(services.settings.clone(), find_job_workspace));
    tokio::spawn(child_reports.resume_reports());
    tokio::spawn(maintenance.start());
    tokio::spawn(services.worktrees.clone().run_cleanup());

    let owns_socket = inherited_listener.is_none();
    let listener = match inherited_listener {
        Some(listener) => listener.set_nonblocking(true).and_then(|()| UnixListener::from_std(listener))?,
        None => bind_socket(&home)?,
    };
    let routes = rpc::build_routes(&services).await?;
    tracing::info!("agentd {} is listening on {}", env!("CARGO_PKG_VERSION"), home.socket_path().display());
    let server = tokio::spawn(rpc::serve(listener, routes, services.closing.clone()));
    supervisor::notify_ready();

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        () = services.closing.cancelled() => {}
    }
    supervisor::notify_stopping();
    if owns_socket {
        // If the removal fails, the next start removes the stale socket.
        let _ = std::fs::remove_file(home.socket_path());
    }
    services.closing.cancel();
    services.sessions.close_all().await;
    services.models.accounts.finish_refreshes().await;
    // The shutdown proceeds even if clients are still connected at the timeout.
    let _ = tokio::time::timeout(SHUTDOWN_DRAIN_TIMEOUT, server).await;
    services.store.commit(services.sessions.build_shutdown_record()).await?;
    tracing::info!("shut down");
    Ok(())
}

/// The daemon's components, connected and not yet started.
struct Components {
    services: Arc<Services>,
    dispatcher: Arc<RunDispatcher>,
    child_reports: Arc<ChildReports>,
    maintenance: Maintenance,
}

/// Reads the stored state, and passes each component its dependencies.
fn open_components(home: &Home) -> Result<Components, Error> {
    let settings = SettingsSource::new(home.clone());
    let store = Store::open(&home.state.join("store"))?;
    let closing = CancellationToken::new();
    let sessions = Arc::new(SessionRegistry::open(home, store.clone(), closing.clone())?);
    let models = Arc::new(Models::new(settings.clone()));
    let usage = Arc::new(UsageHistory::new(store.clone()));
    let spending = Arc::new(BudgetTracker::open(store.clone())?);
    let inbox = Arc::new(Inbox::open(store.clone(), sessions.clone())?);
    let listener = Box::new(JobNotices(inbox.clone()));
    let scheduler = Arc::new(Scheduler::open(home.state.clone(), store.clone(), sessions.clone(), listener)?);
    let policies = Arc::new(PolicyStore::new(&home.config, home.state.join("guardrails")));
    let learning = Arc::new(Learning::new(home.config.clone(), home.state.join("harness"), policies.clone()));
    let own_files = Arc::new(ProtectedPaths {
        directories: vec![resolve_symlinks(&home.config)?, resolve_symlinks(&home.state)?],
        credentials_file: resolve_symlinks(models.keys.file())?,
        socket: home.socket_path(),
    });
    let worktree_directory = resolve_symlinks(&home.state)?.join("worktrees");
    let worktrees = Arc::new(Worktrees::new(worktree_directory, store.clone(), sessions.clone()));
    let checkpoints =
        Arc::new(Checkpoints::new(home, settings.clone(), own_files.directories.clone(), worktrees.clone()));
    let reverter = Reverter { checkpoints: checkpoints.clone(), sessions: sessions.clone() };

    let budgets = Budgets { settings: settings.clone(), scheduler: scheduler.clone(), spending: spending.clone() };
    let job_creator = JobCreator {
        settings: settings.clone(),
        sessions: sessions.clone(),
        scheduler: scheduler.clone(),
        models: models.clone(),
    };
    let approvals = ApprovalResolver { sessions: sessions.clone(), inbox: inbox.clone(), policies: policies.clone() };
    let questions = Arc::new(Questions::new(settings.clone(), inbox.clone()));
    let child_reports = Arc::new(ChildReports::new(store.clone(), sessions.clone()));

    let remover = Arc::new(SessionRemover {
        sessions: sessions.clone(),
        scheduler: scheduler.clone(),
        inbox: inbox.clone(),
        checkpoints: checkpoints.clone(),
        usage: usage.clone(),
        learning: learning.clone(),
        child_reports: child_reports.clone(),
        worktrees: worktrees.clone(),
    });
    let opener = SessionOpener {
        settings: settings.clone(),
        sessions: sessions.clone(),
        scheduler: scheduler.clone(),
        models: models.clone(),
        remover: remover.clone(),
        worktrees: worktrees.clone(),
    };
    let dispatcher = Arc::new(RunDispatcher {
        settings: settings.clone(),
        sessions: sessions.clone(),
        scheduler: scheduler.clone(),
        models: models.clone(),
        budgets: budgets.clone(),
        remover: remover.clone(),
        worktrees: worktrees.clone(),
        condition_sandboxes: ConditionSandboxes { policies: policies.clone(), own_files: own_files.clone() },
    });
    let maintenance = Maintenance {
        home: home.clone(),
        sessions: sessions.clone(),
        scheduler: scheduler.clone(),
        checkpoints: checkpoints.clone(),
        usage: usage.clone(),
        spending: spending.clone(),
    };
    sessions.set_factory(Box::new(DaemonSessionFactory {
        settings: settings.clone(),
        sessions: sessions.clone(),
        scheduler: scheduler.clone(),
        inbox: inbox.clone(),
        models: models.clone(),
        usage: usage.clone(),
        policies: policies.clone(),
        policy_watcher: Arc::default(),
        learning: learning.clone(),
        own_files,
        reverter: reverter.clone(),
        budgets,
        job_creator: job_creator.clone(),
        approvals: approvals.clone(),
        questions: questions.clone(),
        child_reports: child_reports.clone(),
        remover: remover.clone(),
        worktrees: worktrees.clone(),
    }));
    let services = Arc::new(Services {
        started_at: Timestamp::now(),
        jobs: JobService { creator: job_creator, opener: opener.clone() },
        rewinds: RewindService { sessions: sessions.clone(), checkpoints: checkpoints.clone() },
        changes: ChangeService {
            sessions: sessions.clone(),
            scheduler: scheduler.clone(),
            checkpoints: checkpoints.clone(),
            reverter,
        },
        entries: EntryService { sessions: sessions.clone(), learning: learning.clone() },
        trust: TrustService { home: home.clone(), policies: policies.clone() },
        worktrees: Arc::new(WorktreeService {
            worktrees,
            checkpoints,
            sessions: sessions.clone(),
            scheduler: scheduler.clone(),
            remover: remover.clone(),
        }),
        doctor: Doctor {
            settings: settings.clone(),
            sessions: sessions.clone(),
            scheduler: scheduler.clone(),
            models: models.clone(),
            spending: spending.clone(),
            learning: learning.clone(),
        },
        backup: BackupService {
            home: home.clone(),
            store: store.clone(),
            sessions: sessions.clone(),
            learning: learning.clone(),
        },
        closing,
        settings,
        store,
        sessions,
        scheduler,
        inbox,
        models,
        usage,
        spending,
        policies,
        learning,
        approvals,
        questions,
        opener,
        remover,
    });
    Ok(Components { services, dispatcher, child_reports, maintenance })
}

/// The daemon holds the home lock, so an existing socket file is stale.
fn bind_socket(home: &Home) -> Result<UnixListener, Error> {
    let socket = home.socket_path();
    // The file usually does not exist. If it cannot be removed, `bind` reports the error.
    let _ = std::fs::remove_file(&socket);
    let listener = UnixListener::bind(&socket).map_err(|error| Error::from_file_error(&socket, error))?;
    std::fs::set_permissions(&socket, Permissions::from_mode(0o600))
        .map_err(|error| Error::from_file_error(&socket, error))?;
    Ok(listener)
}

/// Each client and each loaded session uses a file descriptor, and the usual soft limit is 1,024 or less.
fn raise_open_file_limit() {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let target_limit = limit.maximum.unwrap_or(u64::MAX).min(10_240);
    if limit.current.is_some_and(|current| current < target_limit)
        && let Err(error) =
            rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(target_limit), ..limit })
    {
        tracing::warn!(%error, target_limit, "cannot raise the open file limit");
    }
}
