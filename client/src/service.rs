//! The daemon as a user service of systemd, or of launchd on macOS.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use agentd_proto::Home;

use crate::Error;
use crate::launch::DAEMON_VARIABLES;

const LABEL: &str = "dev.agentd.daemon";
const UNITS: [&str; 2] = ["agentd.socket", "agentd.service"];

pub struct Service {
    home: Home,
    is_launchd: bool,
    /// The directory in which the service manager looks for the user's services.
    directory: PathBuf,
}

impl Service {
    pub fn for_home(home: &Home) -> Result<Self, Error> {
        let is_launchd = cfg!(target_os = "macos");
        let user_home = std::env::home_dir().ok_or(agentd_proto::HomeError::NoHome)?;
        let config = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|directory| directory.is_absolute());
        let directory = if is_launchd {
            user_home.join("Library/LaunchAgents")
        } else {
            config.unwrap_or_else(|| user_home.join(".config")).join("systemd/user")
        };
        Ok(Self { home: home.clone(), is_launchd, directory })
    }

    /// Returns whether the service manager, not the client, starts the daemon of `home`.
    pub fn is_enabled_for(home: &Home) -> bool {
        get_marker_path(home).exists()
    }

    pub fn list_file_paths(&self) -> Vec<PathBuf> {
        if self.is_launchd {
            vec![self.directory.join(format!("{LABEL}.plist"))]
        } else {
            UNITS.map(|unit| self.directory.join(unit)).into()
        }
    }

    /// Writes the service files. A user has only one service, so this fails if the files belong to another home.
    pub fn write_files(&self) -> Result<(), Error> {
        if !self.is_for_this_home() {
            let path = self.list_file_paths().remove(0);
            return Err(Error::Service(format!(
                "{} is for another home; run `agent service uninstall` with that one first",
                path.display()
            )));
        }
        let program =
            std::env::current_exe().and_then(|path| path.canonicalize()).map_err(map_io_error("this program"))?;
        fs::create_dir_all(&self.directory).map_err(map_io_error(&self.directory))?;
        for (path, text) in self.list_file_paths().into_iter().zip(self.render_files(&program.to_string_lossy())) {
            fs::write(&path, text).map_err(map_io_error(&path))?;
        }
        Ok(())
    }

    /// Makes systemd reload its unit files. Fails without changes if the service manager is unreachable.
    pub fn reload_manager(&self) -> Result<(), Error> {
        if self.is_launchd { Ok(()) } else { self.run_manager(&["daemon-reload"]).map(drop) }
    }

    /// Enables and starts the service. No daemon may be running.
    pub fn enable(&self) -> Result<(), Error> {
        if self.is_launchd {
            // `bootout` fails if the service is not loaded, which is the normal case.
            let _ = self.run_manager(&["bootout", &get_launchd_target()]);
            self.run_manager(&["bootstrap", &get_launchd_domain(), &self.list_file_paths()[0].to_string_lossy()])?;
        } else {
            self.run_manager(&["enable", UNITS[0], UNITS[1]])?;
        }
        self.home.open_private_file(&get_marker_path(&self.home))?;
        self.start()
    }

    /// Stops the daemon and removes the service. Returns whether a service was installed.
    pub fn uninstall(&self) -> Result<bool, Error> {
        let was_installed = self.is_for_this_home() && self.list_file_paths()[0].exists();
        if was_installed {
            // Manager errors are ignored, because without a service manager only the files need to be removed.
            let _ = if self.is_launchd {
                self.run_manager(&["bootout", &get_launchd_target()])
            } else {
                self.run_manager(&["disable", "--now", UNITS[0], UNITS[1]])
            };
            for path in self.list_file_paths().iter().filter(|path| path.exists()) {
                fs::remove_file(path).map_err(map_io_error(path))?;
            }
            let _ = self.reload_manager();
        }
        Ok(fs::remove_file(get_marker_path(&self.home)).is_ok() || was_installed)
    }

    /// Whether the manager is running the daemon now.
    pub fn is_active(&self) -> bool {
        if self.is_launchd {
            self.run_manager(&["print", &get_launchd_target()]).is_ok_and(|text| text.contains("state = running"))
        } else {
            self.run_manager(&["is-active", UNITS[1]]).is_ok()
        }
    }

    /// Returns a message that explains whether jobs run while the user is logged out.
    pub fn describe_lingering(&self) -> &'static str {
        let user = std::env::var("USER").unwrap_or_default();
        if self.is_launchd {
            "Jobs run while you are logged in and the machine is awake."
        } else if !user.is_empty() && Path::new("/var/lib/systemd/linger").join(user).exists() {
            "Lingering is on, so jobs run from boot, whether or not you are logged in."
        } else {
            "systemd ends your services when you log out, and starts them when you log in. To have jobs run from \
             boot and while you are away, turn on lingering: `loginctl enable-linger`."
        }
    }

    pub(crate) fn start(&self) -> Result<(), Error> {
        let started = if self.is_launchd {
            self.run_manager(&["kickstart", &get_launchd_target()])
        } else {
            // The socket file may have been deleted while its unit is still active.
            self.run_manager(&[if self.home.socket_path().exists() { "start" } else { "restart" }, UNITS[0], UNITS[1]])
        };
        let advice = "`agent service uninstall` lets `agent` start the daemon itself again";
        started.map(drop).map_err(|error| Error::Start(format!("{error}; {advice}")))
    }

    fn is_for_this_home(&self) -> bool {
        let text = fs::read_to_string(&self.list_file_paths()[0]);
        let state = self.home.state.to_string_lossy();
        let state = format!("{}/agentd.", if self.is_launchd { escape_xml(&state) } else { state.replace('%', "%%") });
        text.map_or(true, |text| text.contains(&state))
    }

    /// Returns the contents of the service files, in the order of [`Self::list_file_paths`].
    fn render_files(&self, program: &str) -> Vec<String> {
        let inherited = DAEMON_VARIABLES.iter().filter_map(|name| Some((*name, std::env::var(name).ok()?)));
        let home_variable =
            (self.home.config == self.home.state).then(|| ("AGENTD_HOME", self.home.state.display().to_string()));
        let variables = inherited.chain(home_variable);
        if self.is_launchd {
            let pairs: String = variables
                .map(|(name, value)| format!("<key>{name}</key><string>{}</string>", escape_xml(&value)))
                .collect();
            let plist = include_str!("../../systemd/dev.agentd.daemon.plist")
                .replace("/usr/local/bin/agent", &escape_xml(program));
            let plist = plist.replace("<dict></dict>", &format!("<dict>{pairs}</dict>"));
            return vec![plist.replace("/dev/null", &escape_xml(&self.home.log_path().to_string_lossy()))];
        }
        let quote_value = |text: &str| {
            format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n").replace('%', "%%"))
        };
        let lines: String = variables
            .map(|(name, value)| format!("Environment={}\n", quote_value(&format!("{name}={value}"))))
            .collect();
        let service = include_str!("../../systemd/agentd.service").replace("/usr/bin/env agent", &quote_value(program));
        let socket = self.home.socket_path().to_string_lossy().replace('%', "%%");
        vec![
            include_str!("../../systemd/agentd.socket").replace("%h/.local/state/agentd/agentd.sock", &socket),
            service.replace("\n[Install]", &format!("{lines}\n[Install]")),
        ]
    }

    fn run_manager(&self, arguments: &[&str]) -> Result<String, Error> {
        let (program, scope) = if self.is_launchd { ("launchctl", None) } else { ("systemctl", Some("--user")) };
        let output = Command::new(program).args(scope).args(arguments).stdin(Stdio::null()).output();
        let cause = match output {
            Ok(output) if output.status.success() => return Ok(String::from_utf8_lossy_owned(output.stdout)),
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().into(),
            Err(error) => error.to_string(),
        };
        Err(Error::Service(format!("`{program} {}` failed: {cause}", arguments.join(" "))))
    }
}

fn get_marker_path(home: &Home) -> PathBuf {
    home.state.join("service")
}

fn get_launchd_domain() -> String {
    format!("gui/{}", rustix::process::getuid().as_raw())
}

fn get_launchd_target() -> String {
    format!("{}/{LABEL}", get_launchd_domain())
}

fn escape_xml(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

fn map_io_error(path: impl AsRef<Path>) -> impl FnOnce(std::io::Error) -> Error {
    move |error| Error::Service(format!("cannot use {}: {error}", path.as_ref().display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plist_escapes_the_program_home_and_log_paths() {
        let home = Home { config: "/a&b".into(), state: "/a&b".into() };
        let plist = Service { home, is_launchd: true, directory: "/".into() }.render_files("/<bin>/agent").remove(0);
        for value in ["/&lt;bin>/agent", "/a&amp;b", "/a&amp;b/agentd.log"] {
            assert!(plist.contains(&format!("<string>{value}</string>")), "{plist}");
        }
    }
}
