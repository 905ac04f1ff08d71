//! The `SignIn` service.

use agentd_proto::SignInProvider;
use agentd_proto::v1::{self, sign_in_server};
use tonic::{Request, Response};

use super::{Reply, Service, decode_workspace, require_user};
use crate::models::{ATTEMPT_TIMEOUT, SignInOptions};
use crate::{ErrorKind, Result};

#[tonic::async_trait]
impl sign_in_server::SignIn for Service {
    async fn begin(&self, request: Request<v1::BeginSignInRequest>) -> Reply<v1::BeginSignInResponse> {
        let request = request.into_inner();
        require_user(request.caller.as_ref(), "sign in")?;
        let workspace = decode_workspace(request.caller.as_ref())?;
        let catalog = self.services.settings.load(&workspace)?.build_catalog();
        let started =
            self.services.models.sign_in_attempts.begin_attempt(&parse_options(&request)?, &catalog, workspace)?;
        Ok(Response::new(v1::BeginSignInResponse {
            attempt_id: started.attempt_id,
            authorization_url: started.authorization_url,
            timeout_seconds: ATTEMPT_TIMEOUT.as_secs(),
        }))
    }

    async fn finish(&self, request: Request<v1::FinishSignInRequest>) -> Reply<v1::FinishSignInResponse> {
        let v1::FinishSignInRequest { caller, attempt_id, input } = request.into_inner();
        require_user(caller.as_ref(), "sign in")?;
        self.spawn_uncancellable(|service| async move {
            let completed = service.services.models.sign_in_attempts.finish_attempt(&attempt_id, &input).await?;
            service.services.opener.resume_sessions_after_login(completed.provider).await?;
            Ok(v1::FinishSignInResponse {
                provider: completed.provider.into(),
                email: completed.email,
                summary: completed.summary,
                needs_consent_answer: completed.needs_consent_answer,
            })
        })
        .await
    }

    async fn set_unattended_consent(
        &self,
        request: Request<v1::SetUnattendedConsentRequest>,
    ) -> Reply<v1::SetUnattendedConsentResponse> {
        let v1::SetUnattendedConsentRequest { caller, is_allowed } = request.into_inner();
        require_user(caller.as_ref(), "allow or deny unattended use of a plan")?;
        let summary = self.services.models.accounts.set_unattended_consent(is_allowed)?;
        Ok(Response::new(v1::SetUnattendedConsentResponse { summary }))
    }
}

fn parse_options(request: &v1::BeginSignInRequest) -> Result<SignInOptions> {
    // The value is not quoted, since it may be a key that was typed in the provider's position.
    let provider = SignInProvider::from_name(&request.provider)
        .ok_or_else(|| ErrorKind::Invalid.with_message("invalid `provider`: expected `chatgpt` or `openrouter`"))?;
    let parse_port = |port: u32| {
        u16::try_from(port).ok().filter(|port| *port > 0).ok_or_else(|| {
            ErrorKind::Invalid.with_message(format_args!("invalid `callback_port`: expected 1 to 65535, got {port}"))
        })
    };
    let callback_port = request.callback_port.map(parse_port).transpose()?;
    Ok(SignInOptions { provider, callback_port, is_new_account: request.new_account })
}
