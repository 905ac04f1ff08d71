//! A terminal tutor with no daemon: `cargo run --example tutor [-- BASE_URL MODEL]`.
//!
//! It practises the `cards.json` here, or the built-in deck. The model is the chat server given, else that of the first
//! provider whose key variable is set. With neither, practice is self-graded.

use std::io::Write;

use agentd_extensions::academy::Academy;
use agentd_harness::model::{Api, Catalog, Endpoint, HttpModel};
use agentd_harness::{BoxError, Event, Prompt, Session, Workspace, tools};
use tokio::io::{AsyncBufReadExt, BufReader};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let workspace = Workspace::of_this_process()?;
    let academy = Academy::new(&workspace.cwd);
    let builder = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => Session::builder(Catalog::default(), workspace),
        [url, model] => Session::builder(HttpModel::new(Endpoint::new(Api::OpenaiChat, url, model)), workspace),
        _ => return Err("usage: tutor [BASE_URL MODEL]".into()),
    };
    let session = builder.system_prompt("You are a patient tutor.").tool(tools::Read).extension(academy).start()?;

    let (mut input, mut practising) = (BufReader::new(tokio::io::stdin()).lines(), false);
    let mut line = String::from("/academy");
    loop {
        if let Err(error) = say(&session, &line, &mut practising).await {
            eprintln!("{error}");
        }
        if !practising {
            return Ok(());
        }
        print!("\n> ");
        std::io::stdout().flush()?;
        match input.next_line().await? {
            Some(typed) if typed.trim() != "/quit" => line = typed,
            _ => return Ok(()),
        }
    }
}

/// Runs one turn and prints its replies, noting whether the sitting goes on.
async fn say(session: &Session, line: &str, practising: &mut bool) -> Result<(), BoxError> {
    let mut events = session.subscribe();
    let mut finished = std::pin::pin!(session.send(Prompt::person(line)).await?.finished());
    let turn = loop {
        tokio::select! {
            biased;
            event = events.recv() => match event {
                Ok(Event::Retry { wait, reason }) => eprintln!("{reason}; trying again in {wait:.1?}"),
                Ok(event) => *practising = Academy::sitting_active(&event).unwrap_or(*practising),
                Err(_) => {}
            },
            turn = &mut finished => break turn?,
        }
    };
    for reply in turn.replies {
        println!("{}", reply.replace(|c: char| c.is_control() && c != '\n', " "));
    }
    turn.error.map_or(Ok(()), |error| Err(error.into()))
}
