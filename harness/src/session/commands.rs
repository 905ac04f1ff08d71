//! The slash commands that act on the conversation itself.

use async_trait::async_trait;

use super::compaction;
use crate::{BoxError, Command, Context, Extension, Flow, Workspace};

/// Adds `/new`, `/compact`, `/reload`, `/tools` and `/help`.
pub struct ConversationCommands;

#[async_trait]
impl Extension for ConversationCommands {
    fn name(&self) -> &str {
        "conversation"
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![
            Command::new("new", "Start an empty conversation in this session").user_only(),
            Command::new("compact", "Replace the earlier conversation with a summary; add what it should dwell on"),
            Command::new("reload", "Read the instruction files again, and restart extensions"),
            Command::new("tools", "List the tools, who added each, and which are active").immediate(),
            Command::new("help", "List the commands").immediate(),
        ]
    }

    async fn run_command(&self, cx: &Context, name: &str, arguments: &str) -> Result<Flow, BoxError> {
        match name {
            "help" => cx.reply_to_user(format_help(cx))?,
            "compact" => {
                let (before, after) = compaction::compact_on_command(&cx.turn, arguments).await?;
                cx.reply_to_user(format!("The context went from about {before} tokens to about {after}."))?;
            }
            _ if !arguments.is_empty() => return Err(format!("`/{name}` takes no text; send that afterwards").into()),
            "tools" => cx.reply_to_user(format_tool_list(cx).await?)?,
            "reload" => {
                for extension in &cx.turn.shared.extensions {
                    extension
                        .reload(&cx.with_source(extension.name()))
                        .await
                        .or_else(|error| cx.warn(error.to_string()))?;
                }
                cx.reply_to_user(match cx.reload_instructions()?.join(", ") {
                    changed if changed.is_empty() => "Reloaded. No instructions changed.".into(),
                    changed => format!("Reloaded. Changed: {changed}."),
                })?
            }
            _ => {
                cx.reset_conversation().await?;
                cx.reply_to_user("Started an empty conversation. The earlier messages stay in the transcript.")?;
            }
        }
        Ok(Flow::Done)
    }
}

fn format_help(cx: &Context) -> String {
    let format_name = |name: &str| if name == "!" { "!COMMAND".into() } else { format!("/{name}") };
    let mut lines: Vec<_> = cx
        .turn
        .shared
        .list_commands()
        .filter(|(_, command)| command.listed)
        .map(|(_, command)| (format_name(&command.name), command.description))
        .collect();
    lines.sort();
    lines.iter().map(|(name, description)| format!("{name:<12} {description}")).collect::<Vec<_>>().join("\n")
}

async fn format_tool_list(cx: &Context) -> Result<String, BoxError> {
    for extension in &cx.turn.shared.extensions {
        extension.prepare_tools(&cx.with_source(extension.name())).await?;
    }
    let step = super::preview::plan_next_step(&cx.turn.shared).await?;
    let format_line = |tool: crate::ToolInfo| {
        let state = if step.active_tools().any(|name| name == tool.spec.name) { "active" } else { "inactive" };
        format!("{:<16} {state:<9} {}", tool.spec.name, tool.source)
    };
    Ok(cx.list_tools().into_iter().map(format_line).collect::<Vec<_>>().join("\n"))
}
