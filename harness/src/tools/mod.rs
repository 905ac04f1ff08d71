//! The built-in tools.

mod bash;
mod capture;
mod diff;
mod edit;
mod encoding;
mod image_file;
mod masks;
mod processes;
mod read;
mod replace;
mod search;
mod seen_content;
mod staged_file;
mod write;

use std::sync::Arc;

pub use bash::Shell;
pub use capture::Capture;
pub use edit::Edit;
pub use processes::{PipedProcess, Process, Processes, Program};
pub use read::Read;
pub use search::{Find, Grep};
pub use write::{Write, resolve_symlinks};

use crate::{Extension, Tool};

/// The maximum size of the text that one call returns to the model.
pub const MAX_OUTPUT_BYTES: usize = 48 << 10;

/// Adds `read`, `write`, `edit`, `grep` and `find`.
pub struct Files;

impl Extension for Files {
    fn name(&self) -> &str {
        "files"
    }

    fn list_tools(&self) -> Vec<Arc<dyn Tool>> {
        vec![Arc::new(Read), Arc::new(Write), Arc::new(Edit), Arc::new(Grep), Arc::new(Find)]
    }
}
