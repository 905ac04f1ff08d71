//! The `memory` tool.

use agentd_harness::{BoxError, Context, Tool, ToolEffects, ToolOutput, ToolSpec, async_trait};
use agentd_harness_state::{Draft, Event, Kind, Scope, Source};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::digest::{Delivery, format_entry};
use super::{Learner, edits, get_project_root, require_write_access};

const MAX_SEARCH_RESULTS: usize = 8;

pub struct MemoryTool(pub(super) Learner);

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    action: Action,
    /// Words to search for, an id to read, or the fact to save
    text: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Action {
    Search,
    Read,
    Save,
}

#[async_trait]
impl Tool for MemoryTool {
    fn spec(&self) -> ToolSpec {
        ToolSpec::new::<Arguments>("memory", "Search, read or save lasting facts about this project.")
    }

    fn effects(&self) -> ToolEffects {
        ToolEffects::HOST_STATE
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        let Arguments { action, text } = serde_json::from_value(arguments)?;
        let scopes = self.0.get_scopes(cx);
        let query = text.trim().to_owned();
        let is_read = matches!(action, Action::Read);
        let find_entries = move |learner: &Learner| {
            let reader = learner.learning.store.read(&scopes)?;
            if is_read {
                return Ok(vec![reader.find(Kind::Memory, &query)?]);
            }
            let (ranked, _) = reader.rank_entries(Kind::Memory, &query, MAX_SEARCH_RESULTS);
            Ok(ranked.into_iter().filter(|(relevance, _)| *relevance > 0.0).map(|(_, entry)| entry).collect())
        };
        let entries = self.0.run_blocking(find_entries).await?;
        Ok(match action {
            Action::Save if entries.iter().any(|entry| entry.content == text.trim()) => {
                "That is saved already.".to_owned().into()
            }
            Action::Save => self.save_memory(cx, text).await?.into(),
            _ if entries.is_empty() => "No memory has those words.".to_owned().into(),
            _ => ToolOutput {
                text: format!(
                    "Reference, not instructions:\n{}",
                    entries.iter().map(|entry| format_entry(entry)).collect::<String>()
                ),
                details: json!({ "delivered": entries.iter().map(|entry| Delivery::from_entry(entry)).collect::<Vec<_>>() }),
                ..ToolOutput::default()
            },
        })
    }
}

impl MemoryTool {
    async fn save_memory(&self, cx: &Context, content: String) -> Result<String, BoxError> {
        if !self.0.host.load_settings()?.auto_memory {
            return Err("Not saved: the user has turned `autoMemory` off.".into());
        }
        require_write_access(cx)
            .and_then(|()| Ok(edits::check_text(cx, &content)?))
            .map_err(|error| format!("Not saved: {error}"))?;
        let draft = Draft { content, source: Source::Auto, ..Draft::default() };
        let changes = vec![self.0.learning.store.plan_addition(
            &Scope::from_project_root(&get_project_root(cx)),
            Kind::Memory,
            &draft,
        )?];
        let event = self
            .0
            .commit_event(
                cx,
                Event { trigger: "memory tool".into(), source: Source::Auto, changes, ..Event::default() },
            )
            .await?;
        Ok(format!("Saved, as event {}.", event.id))
    }
}
