//! Attaches the images whose paths appear in a user's prompt.

mod mentions;

use std::collections::HashSet;

use agentd_harness::{BoxError, Context, Extension, Flow, Image, ImageAttachment, ToolCall, async_trait};
use serde_json::json;

use mentions::Mention;

/// A prompt that mentions more images than this is treated as a file listing, and only the paths marked with `@` are
/// attached.
const MAX_UNMARKED_IMAGES: usize = 5;
const MAX_IMAGES_PER_PROMPT: usize = 20;

/// Attaches images through the `read` tool, so that policies and permissions apply.
pub struct ImageAttacher;

#[async_trait]
impl Extension for ImageAttacher {
    fn name(&self) -> &str {
        "pictures"
    }

    async fn on_message(&self, cx: &Context, text: &str) -> Result<Flow, BoxError> {
        attach_images(cx, text).await.map(|()| Flow::AskModel)
    }

    async fn after_expansion(&self, cx: &Context, _: &str, arguments: &str) -> Result<(), BoxError> {
        attach_images(cx, arguments).await
    }
}

async fn attach_images(cx: &Context, text: &str) -> Result<(), BoxError> {
    // A prompt from a model may mention an image incidentally, and the recipient can call `read` itself.
    if cx.model().is_none() || cx.origin().scope().is_some() {
        return Ok(());
    }
    let workspace = cx.workspace();
    let mut seen_paths = HashSet::new();
    let mut mentions = mentions::find_mentions(text, |path| workspace.resolve_path(path).is_file());
    if mentions.len() > MAX_UNMARKED_IMAGES && mentions.extract_if(.., |mention| !mention.is_marked).count() > 0 {
        cx.report_progress(format!(
            "Over {MAX_UNMARKED_IMAGES} images are named, so only those written as @path are attached."
        ))?;
    }
    mentions.retain(|mention| seen_paths.insert(workspace.resolve_path(&mention.path)));
    let mut total_bytes = 0;
    for (index, mention) in mentions.iter().enumerate() {
        let Some(attachment) = read_image(cx, mention).await? else { continue };
        total_bytes += attachment.image.data.len();
        if index >= MAX_IMAGES_PER_PROMPT || total_bytes > Image::MAX_BYTES_PER_REQUEST {
            return cx
                .warn(format!("the prompt has no room for {} and the images after it; send those next", mention.path));
        }
        cx.report_progress(format!("Attached {}", attachment.caption))?;
        cx.add_image(attachment)?;
    }
    Ok(())
}

/// Reads the image of `mention`. If that fails, reports the cause to the user and returns `None`.
async fn read_image(cx: &Context, mention: &Mention) -> Result<Option<ImageAttachment>, BoxError> {
    let path = &mention.path;
    if !mention.is_marked && !mention.exists {
        // The prompt may ask the model to create this file.
        return cx.report_progress(format!("There is no {path} to attach.")).map(|()| None);
    }
    let call = ToolCall { id: String::new(), name: "read".into(), arguments: json!({ "path": path }) };
    let mut result = cx.run_tool(&["read"], &call).await;
    let cause = match result.images.pop() {
        Some(image) if !result.is_error => {
            return Ok(Some(ImageAttachment { caption: format!("{path}. {}", result.text), image }));
        }
        _ if result.is_error && (mention.has_supported_format() || !mention.exists) => &result.text,
        _ => "Convert it to PNG, JPEG, GIF or WebP.",
    };
    cx.warn(format!("{path} is not attached. {cause}")).map(|()| None)
}
