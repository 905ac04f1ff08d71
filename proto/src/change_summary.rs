//! The text form of a change's size, such as `3 files, +12 −4`.

use std::fmt;

use crate::v1::ChangeSummary;

impl fmt::Display for ChangeSummary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { files, additions, deletions, git, uncovered } = *self;
        match files {
            0 => write!(formatter, "0 files")?,
            1 => write!(formatter, "1 file, +{additions} −{deletions}")?,
            _ => write!(formatter, "{files} files, +{additions} −{deletions}")?,
        }
        if git {
            write!(formatter, "; git state changed")?;
        }
        if uncovered > 0 {
            write!(formatter, "; {uncovered} not covered")?;
        }
        Ok(())
    }
}
