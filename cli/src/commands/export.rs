//! `agent export`. Every message is escaped, so that it cannot become markup, a link or a script.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use agentd_client::text::{escape_control_characters, format_local_time};
use agentd_proto::v1;
use anyhow::{Result, anyhow};
use clap::{Args, ValueEnum};

use super::{Env, log};
use crate::output;

/// Write a session's transcript as Markdown or as one self-contained HTML page
#[derive(Args)]
#[command(after_help = "Example:\n  agent export review --output review.html")]
pub struct Export {
    /// A name, an id or a unique id prefix
    session: String,
    /// The output format [default: html if the output file ends in .html, else markdown]
    #[arg(short, long)]
    format: Option<Format>,
    /// A file that does not exist yet [default: standard output]
    #[arg(short, long, visible_alias = "out", value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    #[value(alias = "md")]
    Markdown,
    Html,
}

impl Export {
    pub async fn run(self, env: &Env) -> Result<()> {
        let request = v1::LogRequest { session: self.session.clone(), ..Default::default() };
        let mut pages = env.connect_client().await?.sessions().log(request).await?.into_inner();
        // The first page is read before the file is created, so that an unknown session leaves no empty file.
        let first_page = pages.message().await?;
        let is_html = |path: &PathBuf| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("html"));
        let format = self.format.unwrap_or(if self.output.as_ref().is_some_and(is_html) {
            Format::Html
        } else {
            Format::Markdown
        });
        let Some(path) = &self.output else {
            return format.write(&self.session, first_page, pages, io::stdout()).await;
        };
        let file = File::create_new(path)
            .map_err(|cause| anyhow!("cannot create {}: {cause}; choose another name", path.display()))?;
        if let Err(error) = format.write(&self.session, first_page, pages, file).await {
            // A partial file could be mistaken for a complete export, and would block a retry.
            // A failure to remove it is ignored, so that the write error is the one reported.
            let _ = std::fs::remove_file(path);
            return Err(error);
        }
        output::print_diagnostic(format!("Wrote {}.", path.display()));
        Ok(())
    }
}

impl Format {
    async fn write(
        self,
        title: &str,
        mut next_page: Option<v1::Entries>,
        mut pages: tonic::Streaming<v1::Entries>,
        writer: impl Write,
    ) -> Result<()> {
        let mut writer = BufWriter::new(writer);
        writer.write_all(self.format_header(title).as_bytes())?;
        while let Some(page) = next_page {
            for entry in page.entries.iter().filter(|entry| !matches!(entry.kind, Some(v1::entry::Kind::Queued(_)))) {
                if let Some((author, text)) =
                    log::get_author_and_text(entry, |call| format!("{} {}", call.name, call.arguments_json))
                {
                    let heading = format!("{} · #{} · {}", author, entry.seq, format_local_time(entry.time_ms));
                    writer.write_all(
                        self.format_message(
                            &escape_control_characters(&heading),
                            &escape_control_characters(text.trim_matches('\n')),
                        )
                        .as_bytes(),
                    )?;
                }
            }
            next_page = pages.message().await?;
        }
        Ok(writer.flush()?)
    }

    fn format_header(self, title: &str) -> String {
        match self {
            Self::Markdown => format!("# {}\n", sanitize_markdown_line(title)),
            Self::Html => include_str!("export.html").replace("{title}", &escape_html(title)),
        }
    }

    fn format_message(self, heading: &str, text: &str) -> String {
        match self {
            Self::Markdown => {
                format!("\n## {}\n\n{}\n", sanitize_markdown_line(heading), output::format_code_block(text))
            }
            Self::Html => {
                format!("<section><h2>{}</h2><pre>{}</pre></section>\n", escape_html(heading), escape_html(text))
            }
        }
    }
}

fn sanitize_markdown_line(text: &str) -> String {
    text.replace(['\n', '<', '[', '`', '\\', '*'], " ")
}

fn escape_html(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
