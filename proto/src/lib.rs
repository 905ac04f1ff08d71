//! The contract between the daemon and its clients: the `agentd.v1` services, and where to find them.

mod build_info;
mod change_summary;
mod home;
mod sign_in;

pub use home::{Home, HomeError};
pub use sign_in::SignInProvider;

#[expect(clippy::large_enum_variant, reason = "generated")]
pub mod v1 {
    tonic::include_proto!("agentd.v1");
}

/// The `.proto` files in compiled form, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The size limit of a request to the daemon.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The variable that tells a process which session started it.
pub const SESSION_VARIABLE: &str = "AGENTD_SESSION";

/// The variable that tells an `--if` command which job it is for.
pub const JOB_VARIABLE: &str = "AGENTD_JOB";

/// The exit status of a daemon that found another one holding the lock.
pub const EXIT_ALREADY_RUNNING: u8 = 3;

/// The size limit of a prompt. A client can stop reading its input at this size.
pub const MAX_PROMPT_BYTES: usize = 8 << 20;
