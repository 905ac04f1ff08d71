//! The arguments of `/academy`.

use agentd_harness::{BoxError, Context, Flow, PromptOrigin, time};

use super::review_session::{Mode, ReviewSession};
use super::{Academy, Source, compute_stats, draft, file, get_status, reminder, stop_review_session, truncate_text};

const USAGE: &str =
    "usage: /academy [DECK] [--self], or skip, stop, status, stats, remind [--at TIME | off], draft NOTES, accept";

impl Academy {
    pub(super) async fn dispatch_command(&self, cx: &Context, arguments: &str) -> Result<Flow, BoxError> {
        let mut words: Vec<_> = arguments.split(' ').collect();
        let mut take_option = |word: &str, count: usize| {
            let index = words.iter().position(|argument| argument.eq_ignore_ascii_case(word))?;
            words.drain(index..(index + count).min(words.len())).next_back()
        };
        let is_self_graded = take_option("--self", 1).is_some();
        let time_of_day = take_option("--at", 2);
        let is_off = take_option("off", 1).is_some();
        let subcommands = ["skip", "stop", "status", "stats", "remind", "due", "draft", "accept"];
        words.retain(|word| !word.is_empty());
        let subcommand = subcommands
            .into_iter()
            .find(|subcommand| words.first().is_some_and(|word| word.eq_ignore_ascii_case(subcommand)));
        let operand = words[usize::from(subcommand.is_some())..].join(" ");
        let workspace = cx.workspace();
        let operand = operand.trim_matches(['"', '\'']);
        let path = if operand.is_empty() { None } else { Some(workspace.resolve_path(operand)) };
        let resolve_source = || {
            let resolved = Source::resolve(path.as_deref(), &workspace.cwd, &self.state_dir);
            // `remind off` and `due` accept a missing deck, because its reminder may still exist.
            let is_acceptable = is_off || subcommand == Some("due") || path.as_ref().is_none_or(|path| path.exists());
            match resolved {
                Ok(source) if is_acceptable => Ok(source),
                _ => Err(format!("there is no deck `{}`; {USAGE}", truncate_text(operand, 200))),
            }
        };
        let mode = if is_self_graded || cx.model().is_none() { Mode::SelfGraded } else { Mode::ModelLed };
        let now = time::now().to_zoned_datetime(workspace.time_zone());
        let reply = match subcommand {
            _ if subcommand != Some("remind") && (time_of_day.is_some() || is_off) => return Err(USAGE.into()),
            Some("remind" | "draft" | "accept") if cx.origin() != PromptOrigin::User => {
                return Err("only a person can do that".into());
            }
            None => return self.start_review_session(cx, mode, resolve_source()?).await,
            Some("skip") => {
                return ReviewSession::load(cx)?
                    .ok_or("there is no card to skip; `/academy` starts a sitting")?
                    .skip_card(cx)
                    .await;
            }
            Some("stop") => return stop_review_session(cx).await,
            // `due` without a path means the built-in deck, even if the working directory now has a `cards.json`.
            Some("due") if operand.is_empty() => {
                return self.run_reminder(cx, mode, Source::built_in(&self.state_dir)).await;
            }
            Some("due") => return self.run_reminder(cx, mode, resolve_source()?).await,
            Some("draft") => draft::propose_cards(cx, operand).await?,
            Some("accept") => draft::accept_cards(cx, operand).await?,
            Some("remind") => {
                let reminders = self.reminders.as_deref().ok_or("reminders need the daemon's scheduler")?;
                let source = resolve_source()?;
                let deck = source.format_argument();
                if is_off {
                    reminders.cancel_job(&source.key()).await?;
                    "Reminders are off for this deck.".into()
                } else {
                    let prompt = format!("/academy due{deck}{}", if is_self_graded { " --self" } else { "" });
                    reminder::enable_reminders(cx, reminders, &source, time_of_day, prompt).await?
                }
            }
            Some(report) => {
                let source = resolve_source()?;
                let state_dir = self.state_dir.clone();
                file::run_blocking(move || {
                    if report == "status" {
                        get_status(&source, &now).map(|output| output.to_string())
                    } else {
                        compute_stats(&source, &state_dir, &now).map(|output| output.to_string())
                    }
                })
                .await?
            }
        };
        cx.reply_to_user(reply).map(|()| Flow::Done)
    }
}
