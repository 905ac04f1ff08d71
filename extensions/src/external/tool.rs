//! A tool that an extension's process runs.

use std::sync::Arc;
use std::time::Duration;

use agentd_harness::tools::MAX_OUTPUT_BYTES;
use agentd_harness::{BoxError, Context, Image, Tool, ToolOutput, ToolSpec, async_trait, truncate_middle};
use serde::Deserialize;
use serde_json::{Value, json};

use super::PeerManager;
use super::peer::Peer;

const TOOL_TIMEOUT: Duration = Duration::from_mins(10);

pub struct ExternalTool {
    pub manager: Arc<PeerManager>,
    pub peer: Arc<Peer>,
    pub spec: ToolSpec,
}

/// The output of a tool, or a hook's changes to it. An absent field leaves the output's field unchanged.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct OutputPatch {
    text: Option<String>,
    images: Option<Vec<Image>>,
    details: Option<Value>,
    is_error: Option<bool>,
}

#[async_trait]
impl Tool for ExternalTool {
    fn spec(&self) -> ToolSpec {
        self.spec.clone()
    }

    fn overrides_existing_tool(&self) -> bool {
        true
    }

    fn provider(&self) -> Option<&str> {
        Some(&self.peer.name)
    }

    async fn call(&self, cx: &Context, arguments: Value) -> Result<ToolOutput, BoxError> {
        if cx.is_read_only()? {
            return Err("This work has read-only permissions, and an extension's tool could change anything.".into());
        }
        let params = json!({ "name": self.spec.name, "arguments": arguments });
        let mut output = ToolOutput::default();
        OutputPatch::apply_response(
            self.manager.send_request(cx, &self.peer, "tool", params, TOOL_TIMEOUT).await?,
            &mut output,
        )?;
        Ok(output)
    }
}

impl OutputPatch {
    pub fn apply_response(response: Value, output: &mut ToolOutput) -> Result<(), BoxError> {
        let Self { text, images, details, is_error } = match response {
            Value::String(text) => Self { text: Some(text), ..Self::default() },
            response => Option::deserialize(response)
                .map_err(|cause| format!("an extension's result is malformed: {cause}"))?
                .unwrap_or_default(),
        };
        if let Some(text) = text {
            output.text = truncate_middle(&text, MAX_OUTPUT_BYTES).into();
        }
        if let Some(images) = images {
            output.images = images;
        }
        if let Some(details) = details {
            output.details = details;
        }
        output.is_error = is_error.unwrap_or(output.is_error);
        Ok(())
    }
}
