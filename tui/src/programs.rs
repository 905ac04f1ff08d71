//! Runs the user's external editor.

use std::io::{self, IsTerminal, Write};
use std::process::Command;

use crate::terminal::run_ignoring_interrupts;

/// Opens `text` in `$VISUAL` or `$EDITOR`, and returns the edited text.
pub fn edit_in_external_editor(text: &str) -> io::Result<String> {
    let configured_editor = ["VISUAL", "EDITOR"].into_iter().flat_map(std::env::var).find(|name| !name.is_empty());
    let editor = configured_editor.or(io::stdin().is_terminal().then(|| "vi".into()));
    let editor = editor.ok_or_else(|| io::Error::other("there is no editor; set EDITOR"))?;
    let mut file = tempfile::Builder::new().suffix(".md").tempfile()?;
    writeln!(file, "{text}")?;
    // The trap keeps the shell waiting for an editor that survives Ctrl+C.
    let script = format!("trap : INT QUIT; {editor} \"$1\"");
    let status = run_ignoring_interrupts(|| Command::new("sh").args(["-c", &script, "sh"]).arg(file.path()).status())?;
    if !status.success() {
        return Err(io::Error::other("the editor failed, so nothing was changed"));
    }
    Ok(std::fs::read_to_string(file.path())?.trim_end().into())
}
