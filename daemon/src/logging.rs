//! The daemon's log: `tracing` events on standard error, which the client redirects to the log file.

use std::path::Path;
use std::sync::OnceLock;

use schemars::JsonSchema;
use serde::Deserialize;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{EnvFilter, Registry, reload};

const FILTER_VARIABLE: &str = "AGENTD_LOG";
const MAX_LOG_BYTES: u64 = 1 << 20;

/// Unset if `AGENTD_LOG` overrides the setting.
static FILTER_HANDLE: OnceLock<reload::Handle<EnvFilter, Registry>> = OnceLock::new();

/// The `logLevel` setting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum LogLevel {
    Off,
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

/// Installs the process's subscriber.
pub fn initialize_logging(level: LogLevel) {
    // An unset, invalid or empty `AGENTD_LOG` leaves `level` in effect.
    let override_filter = EnvFilter::try_from_env(FILTER_VARIABLE).ok().filter(|filter| !filter.to_string().is_empty());
    let is_overridden = override_filter.is_some();
    let (filter, handle) = reload::Layer::new(override_filter.unwrap_or_else(|| build_filter(level)));
    // Reporting a failed write, as on a full disk, would panic on the same stream.
    let output =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    if tracing_subscriber::registry().with(filter).with(output).try_init().is_ok() && !is_overridden {
        FILTER_HANDLE.get_or_init(|| handle);
    }
}

/// Applies a changed `logLevel`, unless `AGENTD_LOG` overrides it.
pub fn set_log_level(level: LogLevel) {
    if let Some(handle) = FILTER_HANDLE.get()
        && let Err(error) = handle.reload(build_filter(level))
    {
        tracing::warn!(%error, "cannot change the log level");
    }
}

/// The level applies only to this program's crates, because a library's events can hold request bodies.
fn build_filter(level: LogLevel) -> EnvFilter {
    EnvFilter::new(format!("agentd={level}"))
}

/// Moves a log larger than `MAX_LOG_BYTES` to `PATH.1`. The file is copied and truncated, because it is open as
/// standard error.
pub fn rotate_log(path: &Path) {
    if !path.metadata().is_ok_and(|metadata| metadata.len() > MAX_LOG_BYTES) {
        return;
    }
    let copy_result = std::fs::copy(path, path.with_added_extension("1"));
    if let Err(error) = std::fs::File::create(path).and(copy_result) {
        tracing::warn!(%error, "cannot rotate the log");
    }
}
