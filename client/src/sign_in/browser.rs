//! Opens a URL in the user's browser.

use std::process::Stdio;

/// A shell line that opens the URL in `$1`.
pub struct Browser(String);

impl Browser {
    /// Returns `$BROWSER`, else the system opener. Returns `None` over SSH or without a display.
    pub fn detect() -> Option<Self> {
        let get_variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        if let Some(commands) = get_variable("BROWSER") {
            // By convention `$BROWSER` is a colon-separated list of commands to try, with an optional `%s` for the URL.
            let add_url = |command: &str| {
                if command.contains("%s") {
                    command.replace("'%s'", "%s").replace("\"%s\"", "%s").replace("%s", "\"$1\"")
                } else {
                    format!("{command} \"$1\"")
                }
            };
            let lines: Vec<_> = commands.split(':').filter(|command| !command.is_empty()).map(add_url).collect();
            return Some(Self(lines.join(" || ")));
        }
        if get_variable("SSH_CONNECTION").is_some() {
            return None;
        }
        if cfg!(target_os = "macos") {
            return Some(Self("open \"$1\"".into()));
        }
        get_variable("DISPLAY").or_else(|| get_variable("WAYLAND_DISPLAY")).map(|_| Self("xdg-open \"$1\"".into()))
    }

    /// A failure is ignored, because the URL is always printed too.
    pub fn open_url(&self, url: &str) {
        let mut command = tokio::process::Command::new("/bin/sh");
        command.args(["-c", &self.0, "sh", url]).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        // Its own process group keeps Ctrl+C in the terminal from ending the browser.
        let _ = command.process_group(0).spawn();
    }
}
