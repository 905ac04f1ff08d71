//! The rules of DeepSeek's chat endpoint. No source says that it rejects unknown fields.

use super::rule::{CheckResult, define_rules, get_array, require};
use super::{Request, chat};

define_rules! {
    /// `thinking.type` turns thinking off; `none` is not an effort.
    EFFORT = "deepseek.effort", "https://api-docs.deepseek.com/guides/thinking_mode";
    /// While thinking is on, every assistant message has the field, even if it is empty.
    REASONING_CONTENT = "deepseek.reasoning-content", "litellm llms/deepseek/chat/transformation.py; \
        pi-ai providers/data/deepseek.json";
    /// Only `deepseek-flash` accepts images, and only in user messages.
    IMAGE = "deepseek.image", "litellm llms/deepseek/chat/transformation.py; pi-ai providers/data/deepseek.json";
    RESPONSE_FORMAT = "deepseek.response-format", "presenton/presenton#676";
    /// A call can be forced only while thinking is off.
    FORCED_TOOL = "deepseek.forced-tool", "tickernelz/opencode-mem#253";
}

/// Thinking is on by default.
pub fn is_thinking_enabled(request: &Request) -> bool {
    request.body["thinking"]["type"] != "disabled"
}

pub fn check_request(request: &Request) -> CheckResult {
    let is_thinking = is_thinking_enabled(request);
    EFFORT.check_option(&request.body["reasoning_effort"], request.model.efforts)?;
    RESPONSE_FORMAT.check_option(&request.body["response_format"]["type"], "text json_object")?;
    require!(FORCED_TOOL, !is_thinking || request.find_forced_tool().is_none(), "`tool_choice` forces a call");
    for (index, message) in chat::get_messages(request).iter().enumerate() {
        let lacks_reasoning = message["role"] == "assistant" && !message["reasoning_content"].is_string();
        require!(REASONING_CONTENT, !is_thinking || !lacks_reasoning, "message {index} has no `reasoning_content`");
        let accepts_images = request.model.id == "deepseek-flash" && message["role"] == "user";
        let has_image = get_array(&message["content"]).iter().any(|part| part["type"] == "image_url");
        require!(IMAGE, accepts_images || !has_image, "message {index} has an image");
    }
    chat::check_shared_rules(request)
}
