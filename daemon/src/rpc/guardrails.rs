//! The `Guardrails` service.

use std::path::PathBuf;
use std::sync::Arc;

use agentd_extensions::guardrails::backtest::Backtest;
use agentd_extensions::guardrails::{find_policy_matches, list_problems};
use agentd_harness::ToolCall;
use agentd_harness_state::policy::{Engine, Grant, PolicyFile};
use agentd_proto::v1::{self, guardrails_server};
use tonic::Request;

use super::{Reply, Service, decode_workspace, wire};
use crate::services::Services;
use crate::{ErrorKind, Result};

#[tonic::async_trait]
impl guardrails_server::Guardrails for Service {
    async fn list(&self, request: Request<v1::ListPoliciesRequest>) -> Reply<v1::ListPoliciesResponse> {
        let caller = request.into_inner().caller;
        let settings = self.services.settings.load(&decode_workspace(caller.as_ref())?);
        self.run_in_project(caller, move |services, root| {
            let rules = services.policies.get_policy_set(&root)?;
            let hit_counts = services.policies.get_hit_counts(&root)?;
            let policies = rules.policies.iter().map(|(layer, policy)| v1::Policy {
                name: policy.name.clone(),
                layer: layer.as_str().into(),
                action: policy.action.as_str().into(),
                tools: policy.tools.clone().unwrap_or_default(),
                reason: policy.reason.clone(),
                hits: hit_counts.get(&policy.name).copied().unwrap_or(0),
            });
            let mut diagnostics = list_problems(&rules);
            diagnostics.extend(
                settings.map_or_else(|error| Some(error.to_string()), |settings| settings.trust_warning.clone()),
            );
            Ok(v1::ListPoliciesResponse {
                policies: policies.collect(),
                skill_prompts: rules.skill_prompts.keys().cloned().collect(),
                grants: services.policies.list_grants(&root)?.into_iter().map(encode_grant).collect(),
                diagnostics,
            })
        })
        .await
    }

    async fn check(&self, request: Request<v1::CheckRequest>) -> Reply<v1::CheckResponse> {
        let v1::CheckRequest { caller, tool, arguments_json } = request.into_inner();
        let call = ToolCall::parse(String::new(), tool, arguments_json);
        if !call.arguments.is_object() {
            return Err(ErrorKind::Invalid
                .with_message(r#"give the arguments as a JSON object, such as '{"command": "ls"}'"#)
                .into());
        }
        self.run_in_project(caller, move |services, root| {
            let rules = services.policies.get_policy_set(&root)?;
            let strictest = find_policy_matches(&rules, &call).into_iter().next();
            Ok(v1::CheckResponse {
                action: strictest.as_ref().map_or("allow", |policy_match| policy_match.action.as_str()).into(),
                policy: strictest.as_ref().map(|policy_match| policy_match.policy.clone()),
                reason: strictest.map(|policy_match| policy_match.reason),
                diagnostics: list_problems(&rules),
            })
        })
        .await
    }

    async fn backtest(&self, request: Request<v1::BacktestRequest>) -> Reply<v1::BacktestResponse> {
        let v1::BacktestRequest { caller, candidate, candidate_name } = request.into_inner();
        self.run_in_project(caller, move |services, root| {
            let (engine, mut warnings) = match candidate {
                Some(text) => {
                    let (file, problems) = PolicyFile::parse(candidate_name.as_ref(), &text)
                        .map_err(|error| ErrorKind::Invalid.with_message(error))?;
                    (Arc::new(Engine::new(file.policies)), problems.iter().map(ToString::to_string).collect())
                }
                None => services
                    .policies
                    .get_policy_set(&root)
                    .map(|rules| (rules.engine.clone(), list_problems(&rules)))?,
            };
            let mut backtest = Backtest::default();
            let slots = services.sessions.list_in_project(&root);
            for session_entry in &slots {
                if let Err(error) =
                    backtest.add_transcript(&engine, &session_entry.name(), &session_entry.transcript_path())
                {
                    warnings.push(error.to_string());
                }
            }
            let policies = backtest.matches_by_policy.into_iter().map(|(policy, matched)| v1::BacktestedPolicy {
                policy,
                action: matched.action.as_str().into(),
                count: matched.count,
                examples: Vec::from_iter(matched.examples.into_iter().map(|(session, seq, call)| v1::PastCall {
                    session,
                    seq,
                    call: Some(wire::encode_tool_call(&call)),
                })),
            });
            Ok(v1::BacktestResponse {
                sessions: slots.len() as u32,
                calls: backtest.call_count,
                policies: policies.collect(),
                warnings,
            })
        })
        .await
    }

    async fn revoke(&self, request: Request<v1::RevokeRequest>) -> Reply<v1::Grant> {
        let v1::RevokeRequest { caller, id } = request.into_inner();
        self.run_in_project(caller, move |services, root| {
            let build_not_found_error = || {
                ErrorKind::NotFound
                    .with_message(format_args!("this project has no grant `{id}`; `agent harness` lists them"))
            };
            services.policies.revoke_grant(&root, &id)?.pop().map(encode_grant).ok_or_else(build_not_found_error)
        })
        .await
    }
}

impl Service {
    /// Runs `handler` on a blocking thread, with the root of the caller's project.
    pub(super) async fn run_in_project<T: Send + 'static>(
        &self,
        caller: Option<v1::Caller>,
        handler: impl FnOnce(&Services, PathBuf) -> Result<T> + Send + 'static,
    ) -> Reply<T> {
        let root = decode_workspace(caller.as_ref())?.project_root().to_owned();
        self.run_blocking(move |service| handler(&service.services, root)).await
    }
}

fn encode_grant(Grant { id, call_key: covers }: Grant) -> v1::Grant {
    v1::Grant { id, covers }
}
