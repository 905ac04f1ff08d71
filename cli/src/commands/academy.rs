//! `agent academy`. Subcommands that only read or write a deck's files do not start the daemon.

use std::path::{Path, PathBuf};

use agentd_daemon::academy::{self, ImportOptions, Source};
use agentd_proto::v1::ask_request::Target;
use anyhow::{Result, anyhow};
use clap::{Args, Subcommand};
use serde_json::json;

use super::{Env, attach, new, send};

/// Practise this directory's cards, or the built-in deck, with the tutor
#[derive(Args)]
#[command(after_help = "Example:\n  agent academy --self")]
pub struct Academy {
    #[command(subcommand)]
    action: Option<Action>,
    /// The file or directory of another deck
    #[arg(long, global = true, value_name = "PATH")]
    deck: Option<PathBuf>,
    /// Grade your own answers, with no model
    #[arg(long = "self", global = true)]
    self_graded: bool,
    #[command(flatten)]
    options: new::Options,
}

#[derive(Subcommand)]
enum Action {
    /// Show the due cards, the unseen cards and the next review
    #[command(after_help = "Example:\n  agent academy status")]
    Status,
    /// Show unassisted recall by card and by week, the hardest cards, and the upcoming reviews
    #[command(after_help = "Example:\n  agent academy stats --deck spanish.json")]
    Stats,
    /// Post each review's question and send a notification when the review is due
    #[command(after_help = "Example:\n  agent academy remind --at 09:00")]
    Remind {
        #[arg(value_parser = ["off"], conflicts_with = "at")]
        off: Option<String>,
        /// Delay reminders until this time of day
        #[arg(long, value_name = "TIME")]
        at: Option<String>,
    },
    Import(Import),
}

/// Add cards from CSV, TSV or Anki's plain-text export to a deck
#[derive(Args)]
#[command(after_help = "Example:\n  agent academy import words.csv --out spanish.json")]
struct Import {
    file: PathBuf,
    /// The deck to create or extend [default: cards.json]
    #[arg(long, value_name = "DECK")]
    out: Option<PathBuf>,
    /// Overwrite cards whose text differs; they keep their ids and history
    #[arg(long)]
    update: bool,
    /// The field separator: one character, or tab
    #[arg(long)]
    separator: Option<String>,
    /// The first row names the columns
    #[arg(long, conflicts_with = "no_header")]
    header: bool,
    /// The first row is a card
    #[arg(long)]
    no_header: bool,
    /// The question column: its 1-based index or its name
    #[arg(long, value_name = "COLUMN")]
    question: Option<String>,
    /// The answer column: its 1-based index or its name
    #[arg(long, value_name = "COLUMN")]
    answer: Option<String>,
    /// The encoding of a file that is not Unicode, such as windows-1252
    #[arg(long)]
    encoding: Option<String>,
    /// Parse the fields as HTML, even if the file does not declare it
    #[arg(long)]
    html: bool,
}

impl Academy {
    pub fn has_subcommand(&self) -> bool {
        self.action.is_some()
    }

    pub async fn run(self, env: &Env) -> Result<()> {
        let cwd = PathBuf::from(agentd_client::get_caller()?.cwd);
        let state_directory = env.home.academy_directory();
        let resolve_source = || Source::resolve(self.deck.as_deref(), &cwd, &state_directory);
        let now = jiff::ZonedDateTime::now();
        let deck = self.deck.iter().map(|deck| format!(" {}", cwd.join(deck).display())).collect::<String>();
        let arguments = deck + if self.self_graded { " --self" } else { "" };
        let build_request = |prompt: String| {
            anyhow::Ok(agentd_proto::v1::CreateRequest {
                prompt: Some(prompt),
                ..self.options.into_request(Some("academy"))?
            })
        };
        match self.action {
            None => attach::create_and_attach(env, build_request(format!("/academy{arguments}"))?).await,
            Some(Action::Status) => {
                let status = academy::get_status(&resolve_source()?, &now).map_err(|cause| anyhow!(cause))?;
                env.print_result(json!(status), status.to_string())
            }
            Some(Action::Stats) => {
                let stats = academy::compute_stats(&resolve_source()?, &state_directory, &now)
                    .map_err(|cause| anyhow!(cause))?;
                env.print_result(json!(stats), stats.to_string())
            }
            Some(Action::Remind { off, at }) => {
                let reminder_argument =
                    off.or(at.map(|time| format!("--at {}", time.replace(' ', "")))).unwrap_or_default();
                send::send_and_print(
                    env,
                    Target::Once(build_request(format!("/academy remind {reminder_argument}{arguments}"))?),
                    |replies| replies.join("\n"),
                )
                .await
            }
            Some(Action::Import(import)) => import.run(env, &cwd, self.deck),
        }
    }
}

impl Import {
    fn run(self, env: &Env, cwd: &Path, deck: Option<PathBuf>) -> Result<()> {
        let Self { file, out, update, separator, header, no_header, question, answer, encoding, html } = self;
        let options = ImportOptions {
            separator,
            header: (header || no_header).then_some(header),
            question,
            answer,
            encoding,
            html,
        };
        let merged =
            academy::import_cards(&file, &cwd.join(out.or(deck).unwrap_or("cards.json".into())), &options, update)
                .map_err(|cause| anyhow!(cause))?;
        env.print_result(json!(merged), merged.to_string())
    }
}
