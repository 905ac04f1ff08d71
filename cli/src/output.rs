//! Terminal output. Data goes to stdout and diagnostics to stderr, with control characters escaped.

use std::io::{self, IsTerminal, Write};

use agentd_client::text::{escape_control_characters, to_timestamp};
use jiff::Timestamp;
use serde_json::Value;
use unicode_width::UnicodeWidthStr;

/// Prints a line of data to stdout, with control characters escaped.
pub fn print_line(text: impl AsRef<str>) -> io::Result<()> {
    print_raw(escape_control_characters(text.as_ref()).into_owned())
}

/// Prints a model's reply. Control characters are escaped only if stdout is a terminal.
pub fn print_reply(text: &str) -> io::Result<()> {
    let text = text.trim_suffix('\n');
    if io::stdout().is_terminal() { print_line(text) } else { print_raw(text.into()) }
}

/// Prints a diagnostic line to stderr.
pub fn print_diagnostic(text: impl AsRef<str>) {
    // A failed write to stderr cannot be reported anywhere.
    let _ = io::stderr().write_all(format!("{}\n", escape_control_characters(text.as_ref())).as_bytes());
}

pub fn print_warning(text: impl AsRef<str>) {
    print_diagnostic(format!("warning: {}", text.as_ref()));
}

pub fn print_warnings(warnings: &[String]) {
    for warning in warnings {
        print_warning(warning);
    }
}

pub fn print_json(value: &Value) -> io::Result<()> {
    print_raw(serde_json::to_string(value)?)
}

/// Prints `text` and a newline to stdout in one write, without escaping.
pub fn print_raw(mut text: String) -> io::Result<()> {
    text.push('\n');
    io::stdout().write_all(text.as_bytes())
}

/// Prints aligned columns under `header`. If `rows` is empty, prints `empty_message` to stderr instead.
pub fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    empty_message: &str,
) -> io::Result<()> {
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    if rows.len() == 1 {
        print_diagnostic(empty_message);
        return Ok(());
    }
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let mut text = String::new();
    for row in &rows {
        for (cell, width) in row.iter().zip(widths) {
            text.push_str(cell);
            text.extend(std::iter::repeat_n(' ', width - cell.width() + 2));
        }
        text.truncate(text.trim_end().len());
        text.push('\n');
    }
    print_line(text.trim_end())
}

/// Formats a Unix time in milliseconds relative to now, such as `5m ago` or `in 2h`.
pub fn format_relative_time(time_ms: i64) -> String {
    let seconds = to_timestamp(time_ms).duration_since(Timestamp::now()).as_secs_f64().round() as i64;
    let duration = match seconds.abs() {
        0 => return "now".into(),
        duration @ ..100 => format!("{duration}s"),
        duration @ ..6000 => format!("{}m", (duration + 30) / 60),
        duration @ ..172_800 => format!("{}h", (duration + 1800) / 3600),
        duration => format!("{}d", (duration + 43_200) / 86_400),
    };
    if seconds < 0 { format!("{duration} ago") } else { format!("in {duration}") }
}

/// Returns the text of `cell`, or `-` if it has none.
pub fn format_optional_cell(cell: Option<String>) -> String {
    cell.unwrap_or_else(|| "-".into())
}

/// Formats `number` with the singular or plural of `noun`, such as `1 job` or `2 jobs`.
pub fn format_count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Wraps `text` in a Markdown fence that is longer than any run of backticks in it.
pub fn format_code_block(text: &str) -> String {
    let fence = "`".repeat(text.split(|c| c != '`').map(str::len).max().unwrap_or(0).max(2) + 1);
    format!("{fence}text\n{text}\n{fence}")
}
