//! Tests of the store against real directories and the real `git`.
#![expect(clippy::unwrap_used, reason = "a failure here is a failed test")]

mod coverage;
mod fixture;
mod git;
mod limits;
mod random_operations;
mod undo;
