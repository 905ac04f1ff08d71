//! `agent status` and `shutdown`, which start no daemon, and `agent restart` and `doctor`.

use agentd_client::service::Service;
use agentd_client::text::format_local_time;
use agentd_client::{Client, Error};
use agentd_proto::v1;
use anyhow::{Result, ensure};
use clap::Args;
use serde_json::json;

use super::Env;
use crate::{json, output};

/// The time that running turns have to finish when the daemon is replaced.
pub const DEFAULT_SHUTDOWN_TIMEOUT: &str = "60s";
pub const OUTDATED_DAEMON_WARNING: &str = "the running daemon is older than this program; `agent restart` upgrades it";

/// Restart the daemon, for example after an upgrade, once running turns have finished
#[derive(Args)]
#[command(after_help = "Example:\n  agent restart --timeout 5m")]
pub struct Restart {
    /// How long to wait for running turns before interrupting them
    #[arg(long, value_name = "LENGTH", default_value = DEFAULT_SHUTDOWN_TIMEOUT)]
    timeout: String,
}

pub async fn show_status(env: &Env) -> Result<()> {
    let status = Client::connect(&env.home).await?.daemon().status(v1::StatusRequest {}).await?.into_inner();
    let v1::StatusResponse { pid, version, socket, started_at_ms, sessions, loaded_sessions, jobs } = status;
    let text = format!(
        "agentd {version} is running as pid {pid}, since {}\nsocket    {socket}\nsessions  {sessions} live, {loaded_sessions} in memory\njobs      {jobs} active",
        format_local_time(started_at_ms)
    );
    let data = json!({
        "pid": pid,
        "version": version,
        "socket": socket,
        "startedAt": json::serialize_time(started_at_ms),
        "sessions": sessions,
        "loadedSessions": loaded_sessions,
        "jobs": jobs,
    });
    if env.home.is_daemon_outdated() {
        output::print_warning(OUTDATED_DAEMON_WARNING);
    }
    env.print_result(data, text)
}

pub async fn shutdown(env: &Env) -> Result<()> {
    let Some(status) = stop_daemon(env, "0s").await? else {
        return env.print_result(json!({ "pid": null }), "The daemon was not running.");
    };
    if status.jobs > 0 {
        output::print_warning(format!(
            "{} cannot run until it starts again",
            output::format_count(status.jobs as usize, "job")
        ));
    }
    env.print_result(json!({ "pid": status.pid }), "The daemon has shut down.")
}

/// Shuts down the daemon and returns its last status, or `None` if it was not running.
pub async fn stop_daemon(env: &Env, timeout: &str) -> Result<Option<v1::StatusResponse>> {
    let grace_ms = agentd_daemon::time_parser::parse_duration(timeout)?.as_millis() as u64;
    let mut daemon = match Client::connect(&env.home).await {
        Err(Error::NotRunning) => return Ok(None),
        client => client?.daemon(),
    };
    let status = daemon.status(v1::StatusRequest {}).await?.into_inner();
    daemon.shutdown(v1::ShutdownRequest { grace_ms }).await?;
    drop(daemon);
    agentd_client::wait_for_exit(&env.home, status.pid).await?;
    Ok(Some(status))
}

impl Restart {
    pub async fn run(self, env: &Env) -> Result<()> {
        stop_daemon(env, &self.timeout).await?;
        let client = env.connect_client().await?;
        let v1::StatusResponse { pid, version, .. } = client.daemon().status(v1::StatusRequest {}).await?.into_inner();
        // The new daemon lacks keys that were only in the old daemon's environment, so sessions with jobs may be blocked.
        let sessions = client.sessions().list(v1::ListRequest::default()).await?.into_inner().sessions;
        for session in sessions.iter().filter(|session| session.next_run_at_ms.is_some()) {
            super::new::print_session_warnings(session);
        }
        env.print_result(
            json!({ "pid": pid, "version": version }),
            format!("agentd {version} is running as pid {pid}."),
        )
    }
}

pub async fn run_doctor(env: &Env) -> Result<()> {
    let request = v1::DoctorRequest { caller: Some(agentd_client::get_caller()?) };
    let mut findings = env.connect_client().await?.daemon().doctor(request).await?.into_inner().findings;
    let (level, detail, fix) = if Service::is_enabled_for(&env.home) {
        ("ok", "installed", None)
    } else {
        (
            "warning",
            "none is installed, so nothing starts the daemon after a reboot",
            Some("run `agent service install`".into()),
        )
    };
    findings.push(v1::Finding { check: "service".into(), level: level.into(), detail: detail.into(), fix });
    let format_finding = |finding: &v1::Finding| {
        let fix = finding.fix.as_ref().map(|fix| format!("\n{:23}fix: {fix}", "")).unwrap_or_default();
        format!("{:8}{:15}{}{fix}", finding.level, finding.check, finding.detail)
    };
    env.print_result(
        json::serialize_list(&findings, json::serialize_finding),
        findings.iter().map(format_finding).collect::<Vec<_>>().join("\n"),
    )?;
    let problem_count = findings.iter().filter(|finding| finding.level == "problem").count();
    ensure!(problem_count == 0, "found {}", output::format_count(problem_count, "problem"));
    Ok(())
}
