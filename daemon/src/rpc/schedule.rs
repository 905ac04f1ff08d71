//! The `Schedule` service.

use agentd_proto::v1::{self, schedule_server};
use tonic::{Request, Response};

use super::{Reply, Service, decode_workspace, wire};
use crate::checkpoints::to_wire_summary;
use crate::features::session_commands::parse_permissions;
use crate::scheduler::{JobAction, JobRequest};
use crate::services::JobDestination;
use crate::{ErrorKind, Result};

#[tonic::async_trait]
impl schedule_server::Schedule for Service {
    async fn add(&self, request: Request<v1::AddJobRequest>) -> Reply<v1::AddJobResponse> {
        self.with_peer(&request)
            .spawn_uncancellable(|service| async move { service.add_job(request.into_inner()).await })
            .await
    }

    async fn list(&self, request: Request<v1::ListJobsRequest>) -> Reply<v1::ListJobsResponse> {
        let v1::ListJobsRequest { all, prefix } = request.into_inner();
        let jobs = self.services.scheduler.list_jobs(&prefix, all || !prefix.is_empty());
        if jobs.is_empty() && !prefix.is_empty() {
            self.services.scheduler.find_job(&prefix)?;
        }
        self.services.store.wait_for_writes().await;
        Ok(Response::new(v1::ListJobsResponse { jobs: self.encode_jobs(&jobs)? }))
    }

    async fn show(&self, request: Request<v1::JobRequest>) -> Reply<v1::Job> {
        Ok(Response::new(self.encode_job_details(&self.services.scheduler.find_job(&request.get_ref().job)?)?))
    }

    async fn runs(&self, request: Request<v1::ListRunsRequest>) -> Reply<v1::ListRunsResponse> {
        let v1::ListRunsRequest { job, limit } = request.into_inner();
        let job = if job.is_empty() { None } else { Some(self.services.scheduler.find_job(&job)?) };
        let runs = self
            .services
            .scheduler
            .list_runs(job.as_ref(), if limit == 0 { usize::MAX } else { limit as usize })
            .await?;
        let summaries = self.services.changes.checkpoints.summarize_runs(None).await.unwrap_or_else(|error| {
            tracing::warn!(%error, "cannot list the changes of runs");
            Default::default()
        });
        let encode_run = |run| {
            let run = self.encode_run(run);
            v1::Run { changes: summaries.get(&run.id).copied().map(to_wire_summary), ..run }
        };
        Ok(Response::new(v1::ListRunsResponse { runs: runs.into_iter().map(encode_run).collect() }))
    }

    async fn cancel(&self, request: Request<v1::JobRequest>) -> Reply<v1::Job> {
        self.with_peer(&request).apply_job_action(JobAction::Cancel, request.into_inner()).await
    }

    async fn pause(&self, request: Request<v1::JobRequest>) -> Reply<v1::Job> {
        self.with_peer(&request).apply_job_action(JobAction::Pause, request.into_inner()).await
    }

    async fn resume(&self, request: Request<v1::JobRequest>) -> Reply<v1::Job> {
        self.with_peer(&request).apply_job_action(JobAction::Resume, request.into_inner()).await
    }

    async fn run_now(&self, request: Request<v1::JobRequest>) -> Reply<v1::Job> {
        self.with_peer(&request).apply_job_action(JobAction::Run, request.into_inner()).await
    }
}

impl Service {
    async fn apply_job_action(&self, action: JobAction, request: v1::JobRequest) -> Reply<v1::Job> {
        self.spawn_uncancellable(|service| async move {
            let sender = service.resolve_origin(request.caller.as_ref());
            let (job, queued_run) = service.services.scheduler.apply_job_action(action, &request.job, &sender).await?;
            Ok(v1::Job { queued_run: queued_run.map(|id| id.to_string()), ..service.encode_job_details(&job)? })
        })
        .await
    }

    async fn add_job(&self, request: v1::AddJobRequest) -> Result<v1::AddJobResponse> {
        let caller = request.caller.as_ref();
        let decode_optional = |text: &str| if text.is_empty() { None } else { Some(text.to_owned()) };
        let limits = request.limits.map(wire::decode_limits).unwrap_or_default();
        let job_request = JobRequest {
            at: decode_optional(&request.at),
            cron: decode_optional(&request.cron),
            every: decode_optional(&request.every),
            watch: decode_optional(&request.watch),
            tz: decode_optional(&request.time_zone),
            condition: decode_optional(&request.condition),
            missed: decode_optional(&request.missed),
            max_late: decode_optional(&request.max_late),
            prompt: request.prompt.clone(),
            permissions: request.permissions.as_deref().map(parse_permissions).transpose()?,
            limits,
            ..JobRequest::default()
        };
        let destination = match (request.fresh || request.worktree, decode_optional(&request.session)) {
            (true, None) => JobDestination::SessionPerRun {
                retained_session_count: request.keep.map(|count| count as usize),
                has_worktree: request.worktree,
            },
            (true, Some(_)) => return Err(ErrorKind::Invalid.with_message("give a session or `fresh`, not both")),
            (false, None) => JobDestination::Default,
            (false, Some(name)) => JobDestination::Session(name),
        };
        let scheduled = self
            .services
            .jobs
            .schedule_job(
                job_request,
                destination,
                request.model.clone(),
                &self.decode_caller(caller),
                decode_workspace(caller),
            )
            .await?;
        let unstored_key = scheduled.unstored_key.map(|(variable, warning)| v1::UnstoredKey {
            warning,
            provider: variable.provider,
            variable: variable.name,
        });
        Ok(v1::AddJobResponse {
            job: Some(self.encode_job_details(&scheduled.job)?),
            created_session: scheduled.has_created_session,
            warnings: scheduled.warnings,
            unstored_key,
        })
    }
}
