//! Tools from MCP servers, over stdio or streamable HTTP.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use agentd_harness::confine::Sandbox;
use agentd_harness::tools::{MAX_OUTPUT_BYTES, PipedProcess, Process, Processes, Program};
use agentd_harness::{BoxError, Context, Extension, Image, Tool, ToolOutput, ToolSpec, async_trait, truncate_middle};
use parking_lot::Mutex;
use rmcp::service::RunningService;
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{RoleClient, ServiceExt};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::stderr::StderrTail;

/// How long the first model request waits for servers. A slower server's tools are offered in a later request.
const FIRST_REQUEST_WAIT_TIMEOUT: Duration = Duration::from_secs(5);
const START_TIMEOUT: Duration = Duration::from_secs(120);
const CALL_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_IMAGE_BYTES: usize = 5 << 20;
const MAX_IMAGES: usize = 8;

pub type Servers = BTreeMap<String, Settings>;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct Settings {
    /// Accepted for compatibility with other clients. `command` or `url` determines the transport.
    r#type: Option<String>,
    command: Option<String>,
    args: Vec<String>,
    env: BTreeMap<String, String>,
    cwd: Option<String>,
    url: Option<String>,
    headers: BTreeMap<String, String>,
    timeout_seconds: Option<f64>,
    disabled: bool,
}

pub struct Mcp {
    load_settings: Box<dyn Fn() -> Result<Servers, BoxError> + Send + Sync>,
    processes: Arc<Processes>,
    /// `None` until tools are first needed.
    servers: Mutex<Option<Vec<StartedServer>>>,
}

/// A server, and the task that lists its tools.
type StartedServer = (Arc<Server>, AbortOnDropHandle<()>);

struct Server {
    name: String,
    label: String,
    settings: Settings,
    processes: Arc<Processes>,
    connection: tokio::sync::Mutex<Option<Connection>>,
    /// The tool definitions as JSON, or `None` while the server is starting.
    tools: watch::Sender<Option<Vec<Value>>>,
}

struct Connection {
    service: RunningService<RoleClient, ()>,
    process: Option<(Process, StderrTail)>,
}

/// A tool of an MCP server. It declares no effects, because the server's annotations are not verified.
struct McpTool {
    server: Arc<Server>,
    definition: Value,
}

impl Mcp {
    pub fn new(load_settings: impl Fn() -> Result<Servers, BoxError> + Send + Sync + 'static) -> Self {
        Self { load_settings: Box::new(load_settings), processes: Processes::new(), servers: Mutex::default() }
    }
}

#[async_trait]
impl Extension for Mcp {
    fn name(&self) -> &str {
        "mcp"
    }

    fn list_tools(&self) -> Vec<Arc<dyn Tool>> {
        let list_server_tools = |(server, _): &(Arc<Server>, _)| {
            let definition = server.tools.borrow().clone().unwrap_or_default();
            Vec::from_iter(
                definition.into_iter().map(|definition| Arc::new(McpTool { server: server.clone(), definition }) as _),
            )
        };
        self.servers.lock().iter().flatten().flat_map(list_server_tools).collect()
    }

    fn adds_tools_later(&self) -> bool {
        (self.load_settings)().is_ok_and(|servers| !servers.is_empty())
    }

    /// Edited settings apply from the next turn.
    async fn before_turn(&self, cx: &Context) -> Result<(), BoxError> {
        let Some(running_settings) = self.servers.lock().as_ref().map(|servers| {
            Servers::from_iter(servers.iter().map(|(server, _)| (server.name.clone(), server.settings.clone())))
        }) else {
            return Ok(());
        };
        if (self.load_settings)().is_ok_and(|configured_settings| configured_settings != running_settings) {
            self.reload(cx).await
        } else {
            Ok(())
        }
    }

    async fn prepare_tools(&self, cx: &Context) -> Result<(), BoxError> {
        let starting_servers: Vec<_> = {
            let mut servers = self.servers.lock();
            if servers.is_some() {
                return Ok(());
            }
            let start_server = |(name, settings): (String, Settings)| {
                let label = format!("MCP server {name}");
                let processes = self.processes.clone();
                let server = Arc::new(Server {
                    name,
                    label,
                    settings,
                    processes,
                    connection: Default::default(),
                    tools: Default::default(),
                });
                (server.clone(), AbortOnDropHandle::new(tokio::spawn(server.list_tools(cx.clone()))))
            };
            servers
                .insert((self.load_settings)()?.into_iter().map(start_server).collect())
                .iter()
                .map(|(server, _)| server.clone())
                .collect()
        };
        let deadline = tokio::time::Instant::now() + FIRST_REQUEST_WAIT_TIMEOUT;
        for server in &starting_servers {
            if tokio::time::timeout_at(deadline, server.tools.subscribe().wait_for(Option::is_some)).await.is_err() {
                cx.warn(format!("the {} is still starting; its tools will be offered once it has", server.label))?;
            }
        }
        if starting_servers.is_empty() { Ok(()) } else { Ok(cx.refresh_tools()?) }
    }

    async fn reload(&self, cx: &Context) -> Result<(), BoxError> {
        self.stop().await;
        Ok(cx.refresh_tools()?)
    }

    async fn stop(&self) {
        self.servers.lock().take();
        self.processes.kill_all().await;
    }
}

impl Server {
    async fn list_tools(self: Arc<Self>, cx: Context) {
        let list_request = async { Ok(self.get_peer(&cx).await?.list_all_tools().await?) };
        let list_result: Result<_, BoxError> = if self.settings.disabled {
            Ok(Vec::new())
        } else {
            tokio::time::timeout(START_TIMEOUT, list_request).await.unwrap_or_else(|_| Err("it did not answer".into()))
        };
        let tools = list_result.unwrap_or_else(|cause| {
            let warning = format!("the {} is left out until `/reload`: {cause}", self.label);
            if let Err(error) = cx.warn(cx.get_secrets().redact(&warning)) {
                tracing::warn!(server = %self.name, %error, "cannot record that an MCP server failed to start");
            }
            Vec::new()
        });
        self.tools.send_replace(Some(tools.iter().map(|tool| json!(tool)).collect()));
        if let Err(error) = cx.refresh_tools() {
            tracing::warn!(server = %self.name, %error, "cannot register the tools of an MCP server");
        }
    }

    /// Returns the peer of the live connection, and connects first if there is none.
    async fn get_peer(&self, cx: &Context) -> Result<rmcp::Peer<RoleClient>, BoxError> {
        let mut connection_guard = self.connection.lock().await;
        let connection = match connection_guard.take().filter(|connection| !connection.service.is_transport_closed()) {
            Some(connection) => connection,
            None => self.connect(cx).await?,
        };
        Ok(connection_guard.insert(connection).service.peer().clone())
    }

    async fn connect(&self, cx: &Context) -> Result<Connection, BoxError> {
        let Settings { command, args, env, cwd, url, headers, r#type, .. } = &self.settings;
        let workspace = cx.workspace();
        match (command, url) {
            _ if r#type.as_deref() == Some("sse") => {
                Err("the SSE transport is not supported; give its streamable HTTP `url`".into())
            }
            (Some(command), None) => {
                let path = workspace
                    .find_executable(command)
                    .ok_or_else(|| format!("`{command}` was not found; install it, or give its path"))?;
                let mut program = Program::new(path, args.clone(), &workspace, &cx.get_secrets());
                program.env.extend(env.clone());
                program.cwd = workspace.resolve_path(cwd.as_deref().unwrap_or("."));
                let sandbox = cx.get_sandbox()?.map(|sandbox| Sandbox { policy: None, ..sandbox });
                let PipedProcess { process, stdin, stdout, stderr } =
                    self.processes.spawn_piped(program, sandbox).await?;
                let stderr = StderrTail::from_pipe(stderr);
                match ().serve((stdout, stdin)).await {
                    Ok(service) => Ok(Connection { service, process: Some((process, stderr)) }),
                    Err(rmcp::service::ClientInitializeError::TransportError { .. }) => {
                        Err(format!("it ended at once{}", stderr.format_error_suffix().await).into())
                    }
                    Err(cause) => Err(format!("{cause}{}", stderr.format_error_suffix().await).into()),
                }
            }
            (None, Some(url)) => {
                let client = agentd_harness::model::http_client(&workspace, url)?;
                let config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
                let headers = headers
                    .iter()
                    .map(|(name, value)| Ok((name.parse()?, value.parse()?)))
                    .collect::<Result<_, BoxError>>()?;
                Ok(Connection {
                    service:
                        ().serve(StreamableHttpClientTransport::with_client(client, config.custom_headers(headers)))
                            .await?,
                    process: None,
                })
            }
            _ => Err("give it a `command` or a `url`".into()),
        }
    }
}

#[async_trait]
impl Tool for McpTool {
    fn spec(&self) -> ToolSpec {
        let get_field = |key: &str| self.definition[key].as_str().unwrap_or_default();
        // Providers accept at most 64 characters, from letters, digits, `-` and `_`.
        let full_name = format!("mcp__{}__{}", self.server.name, get_field("name"));
        let name = full_name.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_");
        // The digest distinguishes `a.b` from `a_b`.
        let name = if name.len() > 64 || name != full_name {
            format!("{name:.55}_{:.8}", agentd_harness_state::files::compute_digest(full_name.as_bytes()))
        } else {
            name
        };
        ToolSpec {
            name,
            description: truncate_middle(get_field("description"), 4000).into(),
            parameters: self.definition["inputSchema"].clone().into(),
        }
    }

    fn overrides_existing_tool(&self) -> bool {
        true
    }

    fn provider(&self) -> Option<&str> {
        Some(&self.server.label)
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        if cx.is_read_only()? && self.definition["annotations"]["readOnlyHint"] != true {
            return Err(
                "This work has read-only permissions, and the server does not mark this tool as read-only.".into()
            );
        }
        let server = &self.server;
        let request = serde_json::from_value(json!({ "name": self.definition["name"], "arguments": arguments }))?;
        // A negative or non-finite timeout falls back to the default.
        let timeout = server
            .settings
            .timeout_seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .unwrap_or(CALL_TIMEOUT);
        let call = async { Ok::<_, BoxError>(server.get_peer(cx).await?.call_tool(request).await?) };
        let result = match tokio::time::timeout(timeout, call).await {
            Ok(Ok(result)) => json!(result),
            Ok(Err(cause)) => {
                let stderr = server
                    .connection
                    .lock()
                    .await
                    .as_ref()
                    .and_then(|connection| Some(connection.process.as_ref()?.1.clone()));
                let stderr_suffix =
                    if let Some(stderr) = stderr { stderr.format_error_suffix().await } else { String::new() };
                return Err(format!(
                    "The {} failed: {}{stderr_suffix}",
                    server.label,
                    truncate_middle(&cause.to_string(), 4000)
                )
                .into());
            }
            Err(_) => {
                return Err(format!(
                    "The {} did not answer in {timeout:?}; `timeoutSeconds` raises that.",
                    server.label
                )
                .into());
            }
        };
        let mut texts = Vec::new();
        let mut images = Vec::new();
        for part in result["content"].as_array().into_iter().flatten() {
            match (
                part["text"].as_str().or(part["resource"]["text"].as_str()),
                part["data"].as_str(),
                part["mimeType"].as_str(),
            ) {
                (Some(text), ..) => texts.push(text.to_owned()),
                (_, Some(data), Some(media_type))
                    if part["type"] == "image" && data.len() <= MAX_IMAGE_BYTES && images.len() < MAX_IMAGES =>
                {
                    images.push(Image { media_type: media_type.into(), data: data.into() });
                }
                _ => texts.push(truncate_middle(&part.to_string(), 400).into()),
            }
        }
        if texts.is_empty() {
            texts.extend(result.get("structuredContent").map(Value::to_string));
        }
        let text = truncate_middle(&texts.join("\n"), MAX_OUTPUT_BYTES).into();
        Ok(ToolOutput { text, images, is_error: result["isError"] == true, details: json!({ "server": server.name }) })
    }
}
