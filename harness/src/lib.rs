//! An embeddable agent harness: model access, the turn loop, transcripts, tools and extensions.
//!
//! It needs no daemon. Build a [`Session`], send it prompts and subscribe to its [`Event`]s:
//!
//! ```no_run
//! use agentd_harness::model::{Api, Endpoint, HttpModel};
//! use agentd_harness::{Prompt, Session, Workspace, tools};
//!
//! # async fn run() -> Result<(), agentd_harness::BoxError> {
//! let model = HttpModel::new(Endpoint::new(Api::OpenaiChat, "http://127.0.0.1:8080/v1", "smollm2"));
//! let session = Session::builder(model, Workspace::of_this_process()?).tool(tools::Read).start()?;
//! let turn = session.send(Prompt::person("What does Cargo.toml declare?")).await?.finished().await?;
//! println!("{}", turn.replies.join("\n"));
//! # Ok(()) }
//! ```
#![warn(missing_docs)]

mod approval;
pub mod confine;
mod context;
mod conversation;
mod entry;
mod error_kind;
mod event;
mod extension;
mod file_view;
mod journal;
mod message;
pub mod model;
mod schema;
mod session;
mod text;
pub mod time;
mod tool;
pub mod tools;
pub mod transcript;
mod turn_end;
mod workspace;

pub use approval::{Answer, Approval, ApprovalRequirement};
pub use async_trait::async_trait;
pub use context::Context;
pub use entry::{
    Choice, ConversationSnapshot, Entry, EntryKind, Level, Outcome, Prompt, PromptId, PromptOrigin, Section,
};
pub use error_kind::TypedError;
pub(crate) use error_kind::get_error_kind;
pub use event::{Event, Status};
pub use extension::{Admission, Command, Extension, Flow, Step, Verdict};
pub use journal::{SessionStats, SessionSubscription};
pub use message::{Image, ImageAttachment, Message, Part, ToolCall, ToolResult, Usage};
pub use schema::Schema;
pub use session::{
    Builder, ContextItem, ConversationCommands, MAX_PROMPT_BYTES, MAX_QUEUED_PROMPTS, PromptHandle, Rewind, Session,
    SessionError, ToolInfo, TurnResult,
};
pub use text::{find_closest_match, is_portable_identifier, truncate_middle};
pub use tool::{Tool, ToolEffects, ToolOutput, ToolSpec};
pub use turn_end::{BudgetLimit, InterruptSource, TurnEnd, TurnEndReason, TurnError};
pub use workspace::{Environment, Workspace, WorktreePaths};

/// The error of a tool, command or hook. Its text is shown, so it should name the cause and the next step.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
