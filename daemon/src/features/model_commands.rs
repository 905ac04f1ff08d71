//! `/model`, `/reasoning` and `/logout`.

use std::sync::Arc;

use agentd_harness::model::{Endpoint, Reasoning};
use agentd_harness::{BoxError, Choice, Command, Context, Extension, Flow, PromptOrigin, Workspace, async_trait};

use crate::models::{ListOptions, ListedModel, Models, PLACEHOLDER_MODEL};
use crate::sessions::SessionEntry;
use crate::{ErrorKind, Result};

/// A menu is stored in the transcript, so it is truncated. The terminal client requests the remainder itself.
const MAX_MENU_CHOICES: usize = 24;

pub struct ModelCommands {
    models: Arc<Models>,
    session_entry: Arc<SessionEntry>,
}

/// Returns `None` for `default`, which selects the level in the settings.
pub fn parse_reasoning_level(name: &str) -> Result<Option<Reasoning>> {
    match name.to_lowercase() {
        name if name == "default" => Ok(None),
        name => Reasoning::ALL.into_iter().find(|level| level.as_str() == name).map(Some).ok_or_else(|| {
            let levels = format_levels(&Reasoning::ALL);
            ErrorKind::Invalid
                .with_message(format_args!("invalid reasoning level `{name}`: expected {levels} or default"))
        }),
    }
}

impl ModelCommands {
    pub fn new(models: Arc<Models>, session_entry: Arc<SessionEntry>) -> Self {
        Self { models, session_entry }
    }

    async fn logout(&self, cx: &Context, provider: &str) -> Result<(), BoxError> {
        if cx.origin() != PromptOrigin::User {
            return Err("only a person can remove a key".into());
        }
        let logout = self.models.log_out(Some(provider), &cx.workspace()).await?;
        let provider = logout.providers.first().ok_or("name a provider whose key is stored, as in `/logout openai`")?;
        let note = logout.revocation_note.map(|note| format!(" {note}")).unwrap_or_default();
        cx.reply_to_user(format!("Removed the key for {provider}.{note}"))
    }
}

#[async_trait]
impl Extension for ModelCommands {
    fn name(&self) -> &str {
        "models"
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![
            Command::new("model", "Pick the model, or change it from the next turn (PROVIDER/MODEL; default)")
                .immediate()
                .user_only(),
            Command::new("logout", "Remove a provider's stored key (PROVIDER)").immediate().user_only(),
            Command::new(
                "reasoning",
                "Show or set how hard the model thinks (off; minimal; low; medium; high; xhigh; max; default)",
            )
            .immediate()
            .user_only(),
        ]
    }

    async fn run_command(&self, cx: &Context, name: &str, arguments: &str) -> Result<Flow, BoxError> {
        if name == "logout" {
            return self.logout(cx, arguments).await.map(|()| Flow::Done);
        }
        let workspace = cx.workspace();
        let settings = self.models.settings.load(&workspace)?;
        let endpoint = self.session_entry.choose_model(|choice| {
            match (name, arguments) {
                (_, "") => {}
                ("model", "default") => {
                    choice.chosen = None;
                    choice.detected = None;
                }
                ("model", model) => choice.chosen = Some(model.into()),
                (_, level) => choice.reasoning = parse_reasoning_level(level)?,
            }
            self.models.resolve_endpoint(choice, &settings, &workspace)
        })?;
        self.session_entry.update(|_| {}).await?;
        let mut text = endpoint.as_ref().map_or("No model is configured.".into(), describe_model);
        if name == "reasoning"
            && let Some(levels) = endpoint.as_ref().and_then(|endpoint| endpoint.reasoning_levels.as_deref())
            && !levels.is_empty()
        {
            text += &format!(" Its levels are {}.", format_levels(levels));
        }
        let mut choices = Vec::new();
        if (name, arguments) == ("model", "") {
            let current_model = endpoint.map(|endpoint| endpoint.id());
            let current_model = current_model.as_deref();
            let options = ListOptions { current_model, usable_only: true, query_local_servers: true };
            let list = self.models.list_models(&settings, &workspace, options).await?;
            for warning in list.warnings {
                cx.warn(warning)?;
            }
            choices = build_menu(list.models, current_model);
            text += "\n`/model NAME` changes it.";
        }
        cx.reply_with_choices(text, choices)?;
        Ok(Flow::Done)
    }
}

fn format_levels(levels: &[Reasoning]) -> String {
    levels.iter().map(|level| level.as_str()).collect::<Vec<_>>().join(", ")
}

/// Names the model and the reasoning level that is actually sent.
fn describe_model(endpoint: &Endpoint) -> String {
    let level = match (endpoint.reasoning, endpoint.resolve_reasoning()) {
        (None, _) => "its default".into(),
        (Some(requested), None) => format!("its default (it takes no level, so {} is not sent)", requested.as_str()),
        (Some(requested), Some(used)) if requested != used => {
            format!("{} (it does not support {})", used.as_str(), requested.as_str())
        }
        (_, Some(used)) => used.as_str().into(),
    };
    format!("The model is {}, with reasoning at {level}.", endpoint.id())
}

/// Orders the current model first, then the featured ones. A final draft of the bare command marks truncation.
fn build_menu(mut models: Vec<ListedModel>, current_model: Option<&str>) -> Vec<Choice> {
    models.sort_by_cached_key(|model| (Some(model.endpoint.id().as_str()) != current_model, !model.is_featured));
    let to_choice = |ListedModel { endpoint, .. }: &ListedModel| {
        let draft = endpoint.model == PLACEHOLDER_MODEL;
        let model = if draft { "" } else { &endpoint.model };
        Choice { label: endpoint.id(), command: format!("/model {}/{model}", endpoint.provider), draft }
    };
    let mut choices: Vec<_> = models.iter().take(MAX_MENU_CHOICES).map(to_choice).collect();
    if models.len() > choices.len() {
        let label = format!("{} more, which `agent models` lists", models.len() - choices.len());
        choices.push(Choice { label, command: "/model ".into(), draft: true });
    }
    choices
}
