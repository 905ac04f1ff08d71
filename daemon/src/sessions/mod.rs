//! The session registry. Each session has a stored record, and is loaded only while it has a client or work.

mod entry;
mod environment;
pub mod file_listing;
mod index;
mod lifecycle;
mod names;
mod record;
mod registry;
mod search;

pub use entry::{SessionEntry, SessionView};
pub use environment::select_storable_variables;
pub use lifecycle::Lease;
pub use record::{KeyVariable, ModelChoice, SessionRecord};
pub use registry::{DirectoryLease, NewSession, SessionFactory, SessionRegistry};
pub use search::{SearchMatch, SearchQuery};
