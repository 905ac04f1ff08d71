//! The background commands `/memory`, `/consolidate` and `/harness`. Each `/memory` menu choice is also a subcommand.

use agentd_harness::tools::resolve_symlinks;
use agentd_harness::{BoxError, Choice, Command, Context, Extension, Flow, Workspace, async_trait};
use agentd_harness_state::agents_md::{Document, Edit};
use agentd_harness_state::{Change, Event, Kind, Scope, files, json_edit};
use serde_json::Value;

use super::state::plan_rewrite;
use super::{Learner, ValidatedPlan, consolidate, format_preview, get_project_root, rules, split_first_word};
use crate::guardrails;

const MAX_LISTED_MEMORIES: usize = 30;

pub struct Commands(pub(super) Learner);

#[async_trait]
impl Extension for Commands {
    fn name(&self) -> &str {
        "learning"
    }

    fn list_commands(&self, _: &Workspace) -> Vec<Command> {
        vec![
            Command::new("memory", "Browse and edit memories and instructions").background().user_only(),
            Command::new(
                "consolidate",
                "Turn this conversation into memories, guardrails and AGENTS.md edits (no-context; --dry-run)",
            )
            .background()
            .user_only(),
            Command::new("harness", "Show the policies in force, or draft one from plain words (--shared; --global)")
                .background()
                .user_only(),
        ]
    }

    async fn run_command(&self, cx: &Context, name: &str, arguments: &str) -> Result<Flow, BoxError> {
        match name {
            "memory" => self.run_memory_command(cx, arguments).await?,
            "consolidate" => cx.reply_to_user(consolidate::run_command(&self.0, cx, arguments).await?)?,
            _ if ["", "list"].contains(&arguments) => {
                cx.reply_to_user(guardrails::format_overview(&self.0.learning.policies, &get_project_root(cx))?)?
            }
            _ => cx.reply_to_user(rules::run_command(&self.0, cx, arguments).await?)?,
        }
        Ok(Flow::Done)
    }
}

impl Commands {
    async fn run_memory_command(&self, cx: &Context, arguments: &str) -> Result<(), BoxError> {
        let learning = &self.0.learning;
        let root = get_project_root(cx);
        let scopes = self.0.get_scopes(cx);
        let (subcommand, rest) = split_first_word(arguments);
        let (id, text) = split_first_word(rest);
        let find_memory = || learning.store.read(&scopes)?.find(Kind::Memory, id);
        let event = match subcommand.to_lowercase().as_str() {
            "" => return self.show_main_menu(cx),
            "list" | "browse" | "search" => return self.list_memories(cx, rest),
            "show" => {
                let entry = find_memory()?;
                let (id, content) = (&entry.id, &entry.content);
                let choices = vec![
                    build_draft_choice("Edit", format!("edit {id} {content}")),
                    build_choice("Delete", format!("rm {id}")),
                    build_choice("Share with the repository", format!("share {id}")),
                ];
                let (scope, source) = (entry.scope.as_str(), entry.source.as_str());
                return cx.reply_with_choices(
                    format!("{scope} memory {id}, version {}, {source}:\n{content}", entry.version),
                    choices,
                );
            }
            "add" => {
                let (flags, text) = super::parse_options(rest, &["--global"])?;
                learning.build_write_event(
                    &if flags.is_empty() { Scope::from_project_root(&root) } else { Scope::Global },
                    Kind::Memory,
                    None,
                    Some(text),
                )?
            }
            "edit" => find_memory()
                .and_then(|entry| learning.build_write_event(&entry.scope, Kind::Memory, Some(&entry), Some(text)))?,
            "rm" | "delete" => find_memory()
                .and_then(|entry| learning.build_write_event(&entry.scope, Kind::Memory, Some(&entry), None))?,
            "share" => learning.build_share_event(&root, &*find_memory()?)?,
            "instructions" => return self.edit_instructions(cx, id, text).await,
            "consolidate" => return cx.reply_to_user(consolidate::run_command(&self.0, cx, rest).await?),
            "model" | "auto" => return self.update_setting(cx, &subcommand.to_lowercase(), rest).await,
            _ => {
                return Err(format!(
                    "unknown subcommand `{subcommand:.40}`: expected list, search, show, add, edit, rm, share, \
                 instructions, model, auto or consolidate; `/memory` alone opens a menu"
                )
                .into());
            }
        };
        let event = self.0.commit_event(cx, event).await?;
        cx.reply_to_user(event.changes.iter().map(|change| learning.format_diff(change)).collect::<String>().trim_end())
    }

    fn show_main_menu(&self, cx: &Context) -> Result<(), BoxError> {
        let settings = self.0.host.load_settings()?;
        let (current_value, toggled_value) = if settings.auto_memory { ("on", "off") } else { ("off", "on") };
        let choices = vec![
            build_choice("Browse memories", "list"),
            build_draft_choice("Add a memory", "add "),
            build_choice("The user's instructions", "instructions user"),
            build_choice("The project's instructions", "instructions project"),
            build_draft_choice("Choose the planner's model", "model "),
            build_choice("Consolidate now", "consolidate"),
            build_choice(format!("Turn auto-memory {toggled_value}"), format!("auto {toggled_value}")),
        ];
        let planner = settings.planner_model.unwrap_or("the session's model".into());
        cx.reply_with_choices(format!("Auto-memory is {current_value}. The planner is {planner}."), choices)
    }

    fn list_memories(&self, cx: &Context, query: &str) -> Result<(), BoxError> {
        let (ranked, total) =
            self.0.learning.store.read(&self.0.get_scopes(cx))?.rank_entries(Kind::Memory, query, MAX_LISTED_MEMORIES);
        let matches = ranked.iter().filter(|(relevance, _)| query.is_empty() || *relevance > 0.0);
        let choices: Vec<_> = matches
            .map(|(_, entry)| build_choice(format_preview(&entry.content), format!("show {}", entry.id)))
            .collect();
        cx.reply_with_choices(
            format!("{} of {total} memories. `/memory search WORDS` finds others.", choices.len()),
            choices,
        )
    }

    async fn edit_instructions(&self, cx: &Context, scope_name: &str, rest: &str) -> Result<(), BoxError> {
        const USAGE: &str = "usage: /memory instructions user|project [add TEXT | set TEXT]";
        let directory = match scope_name {
            "user" => self.0.learning.user_dir.clone(),
            "project" => get_project_root(cx),
            _ => return Err(USAGE.into()),
        };
        let path = crate::resources::find_instruction_file(&directory).unwrap_or(directory.join("AGENTS.md"));
        let path = if scope_name == "user" { resolve_symlinks(&path)? } else { path };
        let change = match split_first_word(rest) {
            ("", _) => {
                let text = files::read_text(&path)?.unwrap_or_default();
                let choices = vec![
                    build_draft_choice("Add a line", format!("instructions {scope_name} add ")),
                    build_draft_choice("Edit it all", format!("instructions {scope_name} set {}", text.trim_end())),
                ];
                return cx.reply_with_choices(
                    format!("{}, {} bytes\n{}", path.display(), text.len(), text.trim_end()).trim_end(),
                    choices,
                );
            }
            ("set", text) if !text.is_empty() => plan_rewrite(path, |_| Ok(format!("{text}\n")))?,
            ("add", text) if !text.is_empty() => plan_rewrite(path, |old_text| {
                Ok(Document::parse(old_text.unwrap_or_default())
                    .apply_edits(&[Edit::Add { after: None, text: text.into() }]))
            })?,
            _ => return Err(USAGE.into()),
        };
        let report = self.apply_change(cx, "/memory instructions", change).await?;
        cx.reload_instructions()?;
        cx.reply_to_user(report)
    }

    /// Writes a user setting, then reports the effective value, because project settings may override it.
    async fn update_setting(&self, cx: &Context, subcommand: &str, value: &str) -> Result<(), BoxError> {
        let setting = match (subcommand, value) {
            ("model", "") => None,
            ("model", "default") => Some(("plannerModel", Value::Null)),
            ("model", name) => Some((
                "plannerModel",
                cx.create_auxiliary_context(Some(name), false).await?.model().map(|model| model.info().id).into(),
            )),
            (_, "on" | "off") => Some(("autoMemory", (value == "on").into())),
            (_, "") => Some(("autoMemory", (!self.0.host.load_settings()?.auto_memory).into())),
            _ => return Err(format!("invalid value `{value:.40}` for `/memory auto`: expected `on` or `off`").into()),
        };
        if let Some((key, value)) = setting {
            let path = resolve_symlinks(&self.0.learning.user_dir.join("settings.json"))?;
            self.apply_change(
                cx,
                &format!("/memory {subcommand}"),
                plan_rewrite(path, |text| json_edit::set_key(text, key, value))?,
            )
            .await?;
        }
        let settings = self.0.host.load_settings()?;
        cx.reply_to_user(match subcommand {
            "model" => format!("The planner is {}.", settings.planner_model.unwrap_or("the session's model".into())),
            _ => format!("Auto-memory is {}.", if settings.auto_memory { "on" } else { "off" }),
        })
    }

    async fn apply_change(&self, cx: &Context, trigger: &str, change: Change) -> Result<String, BoxError> {
        let changes = if change.before == change.after { Vec::new() } else { vec![change] };
        let validated = ValidatedPlan { changes, ..ValidatedPlan::default() };
        self.0.apply_plan(cx, validated, Event { trigger: trigger.into(), ..Event::default() }, false).await
    }
}

fn build_choice(label: impl Into<String>, arguments: impl AsRef<str>) -> Choice {
    Choice { label: label.into(), command: format!("/memory {}", arguments.as_ref()), draft: false }
}

fn build_draft_choice(label: &str, arguments: impl AsRef<str>) -> Choice {
    Choice { draft: true, ..build_choice(label, arguments) }
}
