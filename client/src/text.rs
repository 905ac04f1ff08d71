//! Text formatting that the command line and the terminal client share.

use std::borrow::Cow;

use agentd_proto::v1::{Approval, Job, Prompt, Rewind, RewindPoint, ToolCall, ToolResult};
use jiff::Timestamp;
use jiff::tz::TimeZone;

/// The tutor's tool. Its arguments and its result can quote a card, so neither is shown as JSON.
const RECORD_ATTEMPT: &str = "record_attempt";

/// Makes control characters visible, so that text from a model, a tool or a file cannot drive the terminal.
/// Line feeds and tabs stay, and CRLF becomes a line feed.
pub fn escape_control_characters(text: &str) -> Cow<'_, str> {
    // The two ranges are Unicode bidirectional controls, which reorder the surrounding text.
    let is_unsafe = |c: char| {
        (c.is_control() && c != '\n' && c != '\t') || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let escape_character = |c: char| match c {
        '\0'..='\x1f' if is_unsafe(c) => char::from_u32(0x2400 + c as u32).unwrap_or(char::REPLACEMENT_CHARACTER),
        c if is_unsafe(c) => char::REPLACEMENT_CHARACTER,
        c => c,
    };
    text.replace("\r\n", "\n").chars().map(escape_character).collect::<String>().into()
}

/// Collapses `text` to one line and truncates it to `max_chars` characters.
pub fn truncate_to_line(text: &str, max_chars: usize) -> String {
    let mut chars = text.split_whitespace().flat_map(|word| [' '].into_iter().chain(word.chars())).skip(1);
    let mut line: String = chars.by_ref().take(max_chars).collect();
    if chars.next().is_some() {
        line.pop();
        line.push('…');
    }
    escape_control_characters(&line).into_owned()
}

/// Converts a protocol time in milliseconds. An out-of-range value becomes the Unix epoch.
pub fn to_timestamp(epoch_ms: i64) -> Timestamp {
    Timestamp::from_millisecond(epoch_ms).unwrap_or_default()
}

/// Formats `epoch_ms` in the system time zone, such as `2027-01-02 09:00:00 CET`.
pub fn format_local_time(epoch_ms: i64) -> String {
    to_timestamp(epoch_ms).to_zoned_datetime(TimeZone::system()).strftime("%F %T %Z").to_string()
}

/// Formats `point` as one line, such as `#12 Fix the tests`. It names the sender, unless that is the user.
pub fn format_rewind_point(point: &RewindPoint) -> String {
    let prompt = point.prompt.clone().unwrap_or_default();
    let sender = if prompt.origin == "person" { String::new() } else { format!("({}) ", format_sender(&prompt)) };
    format!("#{} {sender}{}", point.seq, truncate_to_line(&prompt.text, 200))
}

/// Formats the target of `rewind`, such as `to before #12: Fix the tests`.
pub fn format_rewind_target(rewind: &Rewind) -> String {
    format!("to before #{}: {}", rewind.to_seq, truncate_to_line(&rewind.excerpt, 60))
}

/// Formats the sender of `prompt`: `you`, `job 1a2b3c4d` or `agent 1a2b3c4d`.
pub fn format_sender(prompt: &Prompt) -> String {
    if prompt.origin == "person" { "you".into() } else { format!("{} {}", prompt.origin, prompt.sender) }
}

/// Formats `call` on one line. Arguments that are not valid JSON are shown as raw text.
pub fn format_tool_call(call: &ToolCall, max_chars: usize) -> String {
    let arguments: serde_json::Value = serde_json::from_str(&call.arguments_json).unwrap_or_default();
    if call.name == RECORD_ATTEMPT {
        return truncate_to_line(
            &format!("{} {}", call.name, arguments["concept"].as_str().unwrap_or_default()),
            max_chars,
        );
    }
    let subject = ["command", "code", "pattern", "path"].iter().find_map(|key| arguments[key].as_str());
    truncate_to_line(
        &format!("{} {}", call.name, subject.unwrap_or(&call.arguments_json).trim().replace('\n', " ↵ ")),
        max_chars,
    )
}

/// Returns the text of `result` that is displayed to the user.
pub fn get_result_text(result: &ToolResult) -> &str {
    if result.name == RECORD_ATTEMPT && !result.is_error { "attempt saved" } else { &result.text }
}

/// Formats an approval request with all arguments of its call. Each argument line is prefixed, so that it cannot be
/// mistaken for the client's own output. Arguments that are not a JSON object are omitted.
pub fn format_approval(approval: &Approval) -> String {
    let call = approval.call.clone().unwrap_or_default();
    let arguments: serde_json::Map<_, _> = serde_json::from_str(&call.arguments_json).unwrap_or_default();
    let format_argument = |(name, value): (&String, &serde_json::Value)| {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        // Every non-printing character is escaped, so that the user sees exactly what is approved.
        let escape_character = |c: char| {
            if c == '\n' || c == '\t' || c.is_ascii_graphic() { c.into() } else { c.escape_debug().to_string() }
        };
        format!(
            "\n  {}: {}",
            name.escape_debug(),
            text.chars().map(escape_character).collect::<String>().replace('\n', "\n  │ ")
        )
    };
    let lines: String = arguments.iter().map(format_argument).collect();
    escape_control_characters(&format!(
        "`{}` needs your approval ({}). {}{lines}",
        call.name, approval.id, approval.reason
    ))
    .into_owned()
}

/// Formats `jobs` with the command that resumes one. Returns `None` if `jobs` is empty.
pub fn format_paused_jobs(jobs: &[Job]) -> Option<String> {
    if jobs.is_empty() {
        return None;
    }
    let lines: String =
        jobs.iter().map(|job| format!("\n  {}  {}", job.id, truncate_to_line(&job.prompt, 60))).collect();
    Some(format!("These jobs are paused (`agent schedule resume JOB` restarts one):{lines}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped_and_whitespace_is_preserved() {
        assert_eq!(escape_control_characters("a\x1b[2J\x07\u{9b}b\r\n\tc\rd"), "a␛[2J␇\u{fffd}b\n\tc␍d");
        assert_eq!(truncate_to_line(" two\n words  and more", 10), "two words…");
    }
}
