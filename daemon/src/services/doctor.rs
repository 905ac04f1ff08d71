//! `agent doctor`: checks, from inside the daemon, the prerequisites of unattended jobs.

use std::collections::BTreeSet;
use std::sync::Arc;

use agentd_extensions::learning::Learning;
use agentd_harness::model::HttpModel;
use agentd_harness::{Status, Workspace};

use crate::config::{Limits, SettingsSource};
use crate::features::pricing::check_price;
use crate::files;
use crate::models::Models;
use crate::scheduler::{JobStatus, MAX_CONSECUTIVE_FAILURES, Scheduler};
use crate::sessions::{ModelChoice, SessionRecord, SessionRegistry};
use crate::usage::BudgetTracker;

const LOW_DISK_MIB: u64 = 200;

pub struct Finding {
    pub check: &'static str,
    pub level: FindingLevel,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum FindingLevel {
    Ok,
    Warning,
    Problem,
}

#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    fn add_ok(&mut self, check: &'static str, detail: impl ToString) {
        self.0.push(Finding { check, level: FindingLevel::Ok, detail: detail.to_string(), fix: None });
    }

    fn add_warning(&mut self, check: &'static str, detail: impl ToString, fix: impl ToString) {
        self.0.push(Finding {
            check,
            level: FindingLevel::Warning,
            detail: detail.to_string(),
            fix: Some(fix.to_string()),
        });
    }

    fn add_problem(&mut self, check: &'static str, detail: impl ToString, fix: impl ToString) {
        self.0.push(Finding {
            check,
            level: FindingLevel::Problem,
            detail: detail.to_string(),
            fix: Some(fix.to_string()),
        });
    }

    fn add_ok_if_no_finding(&mut self, check: &'static str, detail: &str) {
        if self.0.iter().all(|finding| finding.check != check) {
            self.add_ok(check, detail);
        }
    }
}

pub struct Doctor {
    pub settings: SettingsSource,
    pub sessions: Arc<SessionRegistry>,
    pub scheduler: Arc<Scheduler>,
    pub models: Arc<Models>,
    pub spending: Arc<BudgetTracker>,
    pub learning: Arc<Learning>,
}

impl Doctor {
    pub async fn run_checks(&self, workspace: &Workspace) -> Vec<Finding> {
        self.sessions.recover_all().await;
        let mut report = Report::default();
        let mut models = Vec::new();
        match self.settings.load(workspace) {
            Err(error) => report.add_problem("configuration", error, "correct that file; it applies at once"),
            Ok(settings) if let Some(note) = settings.trust_warning.clone() => {
                report.add_warning("configuration", note, "run `agent trust`")
            }
            Ok(_) => report.add_ok("configuration", "the settings are valid"),
        }
        if let Ok(Err(reason)) = self
            .settings
            .load(workspace)
            .map(|settings| self.spending.check_daily_limits(None, &Limits::default(), &settings.budget))
        {
            report.add_warning("budget", reason, "runs are skipped until then");
        }
        if let Err(fix) =
            check_price(&self.settings, &self.models, &ModelChoice::default(), workspace, &Default::default())
        {
            report.add_problem("budget", "unattended work with the default model is refused", fix);
        }
        models.push((ModelChoice::default(), workspace.clone()));
        models.extend(self.check_jobs(&mut report));
        self.check_models(models, &mut report).await;
        if let Err(error) = self.learning.store.recover() {
            report.add_problem("ledger", error, "notes and memories cannot be used until then");
        }
        self.check_disk(&mut report);
        report.0
    }

    /// Returns the models that active jobs will use, each with its session's workspace.
    fn check_jobs(&self, report: &mut Report) -> Vec<(ModelChoice, Workspace)> {
        let jobs = self.scheduler.list_jobs("", false);
        let mut seen = BTreeSet::new();
        let mut models = Vec::new();
        let stored_keys = self.models.keys.read_stored_keys().unwrap_or_else(|error| {
            report.add_problem("keys", error, "then run `agent login` again");
            Default::default()
        });
        for job in &jobs {
            if job.consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES {
                let fix = format!("read `agent schedule runs {0}`, then `agent schedule resume {0}`", job.id);
                report.add_problem("scheduler", format!("job {} is paused after repeated failures", job.id), fix);
            }
            let session_entry = job.session.as_ref().and_then(|id| self.sessions.find_by_id(id));
            let record = session_entry.as_ref().map(|session_entry| session_entry.record()).or(job
                .spec
                .session_per_run
                .as_ref()
                .map(|session_per_run| session_per_run.template.clone()));
            let Some(SessionRecord { cwd, model, worktree, .. }) = record else { continue };
            if job.status != JobStatus::Active {
                continue;
            }
            // A worktree is restored when its session is loaded.
            if !cwd.is_dir() && worktree.is_none() && seen.insert(cwd.display().to_string()) {
                let fix = if session_entry.is_some() {
                    "restore it, or move the session with `/cd DIR`"
                } else {
                    "restore it, or cancel the job and make it again"
                };
                report.add_problem(
                    "directories",
                    format!("job {} works in {}, which has gone", job.id, cwd.display()),
                    fix,
                );
            }
            if let Some(key) = model
                .key_variable
                .as_ref()
                .filter(|key| !stored_keys.contains_key(&key.provider) && seen.insert(key.name.clone()))
            {
                let detail = format!("job {} has no stored key, and a restart loses one in {}", job.id, key.name);
                report.add_warning("keys", detail, format!("run `agent login {}`", key.provider));
            }
            if let Some(warning) = self.models.accounts.get_job_warning(&model) {
                report.add_problem(
                    "consent",
                    format!("job {}: {warning}", job.id),
                    "give it, or change the job's model",
                );
            }
            let workspace = session_entry
                .as_ref()
                .and_then(|session_entry| session_entry.load_workspace().ok())
                .unwrap_or_else(|| Workspace::new(&cwd));
            let limits = job.spec.limits.as_deref().copied().unwrap_or_default();
            if let Err(fix) = check_price(&self.settings, &self.models, &model, &workspace, &limits) {
                report.add_problem("budget", format!("the model requests of job {} are refused", job.id), fix);
            }
            if model.current.clone().is_some_and(|id| seen.insert(id)) {
                models.extend(
                    session_entry
                        .and_then(|session_entry| session_entry.load_workspace().ok())
                        .map(|workspace| (model, workspace)),
                );
            }
        }
        for view in self.sessions.list_all().iter().map(|session_entry| session_entry.to_view()) {
            if let Status::Blocked(reason) = view.status {
                let fix = format!("do as it says, or `agent stop {}`", view.record.name);
                report.add_problem("sessions", format!("{} is parked: {reason}", view.record.name), fix);
            }
        }
        if self.scheduler.wake_if_due() {
            report.add_ok("scheduler", format!("alive, with {} active", self.scheduler.count_active_jobs()));
        } else {
            report.add_problem("scheduler", "a job is overdue and has not been claimed", "run `agent restart`");
        }
        report.add_ok_if_no_finding("directories", "every job's directory exists");
        report.add_ok_if_no_finding("keys", "no job depends on a key that a restart loses");
        models
    }

    async fn check_models(&self, models: Vec<(ModelChoice, Workspace)>, report: &mut Report) {
        let mut seen = BTreeSet::new();
        for (mut choice, workspace) in models {
            let Ok(settings) = self.settings.load(&workspace) else { continue };
            let endpoint = match self.models.resolve_endpoint(&mut choice, &settings, &workspace) {
                Ok(Some(endpoint)) if !seen.insert(endpoint.id()) => continue,
                Ok(Some(endpoint)) => {
                    self.models.attach_credentials(endpoint, choice.key_variable, &settings, &workspace).await
                }
                Ok(None) => {
                    report.add_warning(
                        "model",
                        "none is configured",
                        "run `agent login`, or set `model` in the settings",
                    );
                    continue;
                }
                Err(error) => Err(error),
            };
            if let Ok(endpoint) = &endpoint
                && self.models.accounts.check_unattended_use(&endpoint.id()).is_err()
                && report.0.iter().all(|finding| finding.check != "consent")
            {
                let detail =
                    format!("jobs, goals, child agents and background refinement cannot use {}", endpoint.id());
                report.add_warning("consent", detail, "to allow that, run `agent login chatgpt --allow-unattended`");
            }
            match endpoint {
                Err(error) => report.add_problem("model", error, "`agent models` shows the models and their keys"),
                Ok(endpoint) => match HttpModel::new(endpoint.clone()).probe().await {
                    Ok(()) => report.add_ok("model", format!("{} answers at {}", endpoint.id(), endpoint.format_url())),
                    Err(error) => {
                        report.add_problem("model", error, "check the server, the provider's `baseUrl` and the key")
                    }
                },
            }
        }
    }

    fn check_disk(&self, report: &mut Report) {
        let directory = self.settings.home().state.display();
        let probe_path = self.settings.home().state.join("doctor");
        let written = files::replace_file(&probe_path, b"ok").and_then(|()| std::fs::remove_file(&probe_path));
        let disk_stats = written.and_then(|()| Ok(rustix::fs::statvfs(&self.settings.home().state)?));
        match disk_stats.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) >> 20) {
            Err(error) => report.add_problem(
                "disk",
                format!("cannot write in {directory}: {error}"),
                "free space, or fix its mode",
            ),
            Ok(mib @ ..LOW_DISK_MIB) => {
                report.add_problem(
                    "disk",
                    format!("only {mib} MiB are free in {directory}"),
                    "free space, or `agent rm` old sessions",
                );
            }
            Ok(mib) => report.add_ok("disk", format!("{mib} MiB are free in {directory}")),
        }
    }
}
