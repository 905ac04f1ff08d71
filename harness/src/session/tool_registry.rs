//! A session's tools. A call runs only if its tool is active, its arguments are valid and the gates allow it.

use std::sync::Arc;

use serde_json::Value;

use super::{SessionError, Turn};
use crate::file_view::FileView;
use crate::message::MAX_NESTING_DEPTH;
use crate::{BoxError, Context, Extension, Tool, ToolCall, ToolEffects, ToolOutput, ToolSpec};

pub(crate) struct ToolRegistry {
    tools: Vec<RegisteredTool>,
    /// The tools that are offered unless an extension selects others.
    pub default_active_indices: Vec<usize>,
    /// The tools that were added to the builder, and not by an extension.
    builder_tools: Vec<Arc<dyn Tool>>,
    configured_names: Option<Vec<String>>,
}

struct RegisteredTool {
    tool: Arc<dyn Tool>,
    spec: Arc<ToolSpec>,
    /// The declared effects, combined with those of every tool that this tool overrides.
    effects: ToolEffects,
    /// The name of the extension that added the tool.
    source: Arc<str>,
}

impl ToolRegistry {
    pub fn new(
        builder_tools: Vec<Arc<dyn Tool>>,
        extensions: &[Arc<dyn Extension>],
        active: Option<&[String]>,
    ) -> Result<Self, SessionError> {
        let mut tool_registry = Self {
            tools: Vec::new(),
            default_active_indices: Vec::new(),
            builder_tools: builder_tools.clone(),
            configured_names: active.map(Into::into),
        };
        let extension_tools = extensions
            .iter()
            .flat_map(|extension| extension.list_tools().into_iter().map(|tool| (extension.name(), tool)));
        for (source, tool) in builder_tools.into_iter().map(|tool| ("tools", tool)).chain(extension_tools) {
            let new =
                RegisteredTool { spec: Arc::new(tool.spec()), effects: tool.effects(), tool, source: source.into() };
            match tool_registry.tools.iter_mut().find(|other| other.spec.name == new.spec.name) {
                None => tool_registry.tools.push(new),
                Some(other) if new.tool.overrides_existing_tool() => {
                    *other = RegisteredTool { effects: new.effects | other.effects, ..new }
                }
                Some(other) if other.tool.overrides_existing_tool() => other.effects = other.effects | new.effects,
                Some(_) => return Err(SessionError::DuplicateTool(new.spec.name.clone())),
            }
        }
        tool_registry.default_active_indices = match active {
            Some(names) if extensions.iter().any(|extension| extension.adds_tools_later()) => {
                tool_registry.find_indices(|_, name| names.iter().any(|configured| configured == name))
            }
            Some(names) => tool_registry.select(names)?,
            None => tool_registry.find_indices(|index, _| tool_registry.tools[index].tool.is_active_by_default()),
        };
        Ok(tool_registry)
    }

    /// Creates a registry from the same builder tools and the current tools of `extensions`.
    pub fn rebuild(&self, extensions: &[Arc<dyn Extension>]) -> Result<Self, SessionError> {
        Self::new(self.builder_tools.clone(), extensions, self.configured_names.as_deref())
    }

    pub fn list_tools(&self) -> Vec<ToolInfo> {
        let to_info = |(index, registered): (usize, &RegisteredTool)| ToolInfo {
            spec: registered.spec.clone(),
            source: registered.tool.provider().unwrap_or(&registered.source).into(),
            is_active_by_default: self.default_active_indices.contains(&index),
        };
        self.tools.iter().enumerate().map(to_info).collect()
    }

    pub fn get_effects(&self, tool_name: &str) -> ToolEffects {
        let registered = self.tools.iter().find(|registered| registered.spec.name == tool_name);
        registered.map_or(ToolEffects::UNDECLARED, |registered| registered.effects)
    }

    pub fn get_name(&self, index: usize) -> &str {
        &self.tools[index].spec.name
    }

    pub fn get_specs(&self, active: &[usize]) -> Vec<Arc<ToolSpec>> {
        active.iter().map(|&index| self.tools[index].spec.clone()).collect()
    }

    /// Whether the tool comes from outside this program, such as from an MCP server.
    pub fn is_third_party(&self, name: &str) -> bool {
        self.tools.iter().any(|registered| registered.spec.name == name && registered.tool.provider().is_some())
    }

    pub fn find_indices(&self, predicate: impl Fn(usize, &str) -> bool) -> Vec<usize> {
        (0..self.tools.len()).filter(|&index| predicate(index, self.get_name(index))).collect()
    }

    /// Returns the indices of the tools in `names`. They are in registration order, so that the request's prefix is
    /// stable.
    pub fn select(&self, names: &[impl AsRef<str>]) -> Result<Vec<usize>, SessionError> {
        let indices = 0..self.tools.len();
        if let Some(unknown) =
            names.iter().find(|name| !indices.clone().any(|index| self.get_name(index) == name.as_ref()))
        {
            return Err(SessionError::UnknownTool { name: unknown.as_ref().into(), known: self.format_names(indices) });
        }
        Ok(indices.filter(|&index| names.iter().any(|name| name.as_ref() == self.get_name(index))).collect())
    }

    /// Runs `call`. The text of an error becomes the call's result. `authorization` is awaited only for a valid call,
    /// and yields whether the call runs outside the sandbox.
    pub async fn run(
        &self,
        turn: &Arc<Turn>,
        active: &[usize],
        call: &ToolCall,
        authorization: impl Future<Output = Result<bool, BoxError>>,
    ) -> Result<ToolOutput, BoxError> {
        let Some(registered) =
            active.iter().map(|&index| &self.tools[index]).find(|registered| registered.spec.name == call.name)
        else {
            let available = self.format_names(active.iter().copied());
            return Err(format!("No tool named `{}` is available now. Available: {available}.", call.name).into());
        };
        registered.validate(&call.arguments)?;
        let cx = Context { unconfined: authorization.await?, ..turn.create_context(&registered.source) };
        cx.announce_call(call).await?;
        let output = registered.tool.call(&cx, call.arguments.clone()).await;
        let mut output = output.unwrap_or_else(Into::into);
        let is_file_page = registered.effects.is_read_only() && FileView::from_details(&output.details).is_some();
        let file_page = if is_file_page { Some(output.text.clone()) } else { None };
        for extension in &turn.shared.extensions {
            let cx = turn.create_context(extension.name());
            extension.after_tool(&cx, call, &mut output).await.or_else(|error| cx.warn(error.to_string()))?;
        }
        // If a hook hid part of the page, the model has not seen that part.
        if file_page.is_some_and(|page| !output.text.contains(&page)) {
            FileView::remove_from_details(&mut output.details);
        }
        Ok(output)
    }

    fn format_names(&self, indices: impl Iterator<Item = usize>) -> String {
        let names: Vec<_> = indices.map(|index| self.get_name(index)).collect();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    }
}

/// A description of a registered tool.
#[derive(Clone, Debug)]
pub struct ToolInfo {
    /// The definition that the model receives.
    pub spec: Arc<ToolSpec>,
    /// The name of the extension or provider that added the tool.
    pub source: String,
    /// Whether the tool is offered unless an extension selects others.
    pub is_active_by_default: bool,
}

impl RegisteredTool {
    fn validate(&self, arguments: &Value) -> Result<(), String> {
        let name = &self.spec.name;
        if !arguments.is_object() {
            return Err(format!(
                "`{name}` did not run: its arguments are not a complete JSON object of at most {MAX_NESTING_DEPTH} levels. Call it again."
            ));
        }
        let problems = self.spec.parameters.list_violations(arguments);
        let problems =
            problems.map_err(|error| format!("`{name}` cannot run, because its own schema is invalid: {error}"))?;
        if problems.is_empty() { Ok(()) } else { Err(format!("`{name}` did not run. {}", problems.join("; "))) }
    }
}
