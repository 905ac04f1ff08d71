//! The `checkpoints` setting.

use std::num::NonZeroU64;
use std::time::Duration;

use agentd_checkpoint::Limits;
use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, deny_unknown_fields)]
pub struct CheckpointSettings {
    pub enabled: bool,
    max_bytes: NonZeroU64,
    retention_days: u32,
}

impl Default for CheckpointSettings {
    fn default() -> Self {
        Self { enabled: true, max_bytes: const { NonZeroU64::new(2 << 30).unwrap() }, retention_days: 30 }
    }
}

impl CheckpointSettings {
    pub fn to_limits(self) -> Limits {
        Limits { max_bytes: self.max_bytes.get(), retention: Duration::from_hours(24 * u64::from(self.retention_days)) }
    }
}
