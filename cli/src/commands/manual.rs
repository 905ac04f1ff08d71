//! Shell completions and man pages, generated from the clap definition.

use std::path::Path;

use anyhow::Result;
use clap::CommandFactory;

use super::Cli;
use crate::output;

pub fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "agent", &mut script);
    Ok(output::print_raw(String::from_utf8(script)?)?)
}

pub fn write_man_pages(directory: &Path) -> Result<()> {
    std::fs::create_dir_all(directory)?;
    Ok(clap_mangen::generate_to(Cli::command(), directory)?)
}
