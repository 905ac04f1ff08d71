//! The source of the model picker's choices, beyond the few that the transcript stores.

use std::time::Duration;

use agentd_client::Client;
use agentd_proto::v1::{Choice, Model, ModelsRequest};

const LISTING_TIMEOUT: Duration = Duration::from_secs(3);

/// The prefix of every command in the model picker.
pub const MODEL_COMMAND: &str = "/model ";

/// Returns a choice for each model that `session` can use, or nothing if the daemon does not answer.
pub async fn fetch_model_choices(client: Client, session: String) -> Vec<Choice> {
    let request = ModelsRequest { session: Some(session), usable_only: true, query_local_servers: true, caller: None };
    let Ok(Ok(response)) = tokio::time::timeout(LISTING_TIMEOUT, client.config().models(request)).await else {
        return Vec::new();
    };
    let to_choice = |Model { id, .. }| Choice { command: format!("{MODEL_COMMAND}{id}"), label: id, draft: false };
    // The stored choices already have the placeholders, as drafts.
    response.into_inner().models.into_iter().filter(|model| !model.id.ends_with("/MODEL")).map(to_choice).collect()
}
