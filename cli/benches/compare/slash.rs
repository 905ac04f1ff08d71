//! Every slash command and a prompt, in the long session, through each interface that has it.

use std::time::{Duration, Instant};

use agentd_harness::model::{Api, Endpoint, HttpModel};
use agentd_harness::{ConversationCommands, Outcome, Prompt, Session, Workspace, tools};
use agentd_proto::v1::{self, ask_event::Kind, ask_request::Target};

use crate::homes::Home;
use crate::measure::{format_time_pair, sample_median, time_command, time_operation};

/// `/new` is last, because it clears the conversation that the other commands use.
const INPUT_LINES: &str = "hi; !true; /help; /tools; /name; /cd; /model; /reasoning; /permissions; /usage; /trace off; /resources; \
    /reload; /schedule; /heartbeat; /goal; /harness; /memory; /approve REQUEST; /deny REQUEST; /answer QUESTION yes; \
    /logout PROVIDER; /academy status; /academy stop; /refine; /refine-eval CASE --samples 2; /consolidate; /compact; /new";
const QUIET_PERIOD: Duration = Duration::from_millis(60);

pub fn bench_slash_commands(homes: &[Home; 2]) {
    println!("\n| Sent, small / large, ms | CLI | gRPC | Terminal | SDK |\n|---|---|---|---|---|");
    for home in homes {
        home.env.isolate_local_providers();
    }
    let embedded_sessions = homes.each_ref().map(start_embedded_session);
    for line in INPUT_LINES.split("; ") {
        let measure_cell = |take_sample: &dyn Fn(usize, String) -> f64| {
            format_time_pair([0, 1].map(|home_index| {
                let home = &homes[home_index];
                sample_median(|| {
                    if line == "/compact" {
                        home.env.send_and_wait("long", "hi");
                    }
                    home.env.model.take_requests();
                    take_sample(
                        home_index,
                        Vec::from_iter(line.split(' ').map(|word| home.resolve_placeholder(word))).join(" "),
                    )
                })
            }))
        };
        let cli = measure_cell(&|home_index, text| {
            time_command(&mut homes[home_index].env.build_command(&["send", "long", &text, "--wait"]))
        });
        let grpc = measure_cell(&|home_index, text| time_grpc_ask(&homes[home_index], text));
        let terminal = measure_cell(&|home_index, text| time_terminal_input(&homes[home_index], &text));
        let sdk = embedded_sessions[0].validate_prompt(&Prompt::person(line)).map(|()| {
            measure_cell(&|home_index, text| {
                let send_prompt = async |text| {
                    embedded_sessions[home_index].send(Prompt::person(text)).await.unwrap().finished().await.unwrap()
                };
                homes[home_index].runtime.block_on(send_prompt("hi".into()));
                time_operation(|| {
                    assert_eq!(homes[home_index].runtime.block_on(send_prompt(text)).outcome, Outcome::Completed)
                })
            })
        });
        println!("| `{line}` | {cli} | {grpc} | {terminal} | {} |", sdk.unwrap_or_default());
    }
    for line in ["/login mock", "/quit"] {
        println!(
            "| `{line}` |  |  | {} |  |",
            format_time_pair(homes.each_ref().map(|home| sample_median(|| time_terminal_input(home, line))))
        );
    }
}

fn time_grpc_ask(home: &Home, text: String) -> f64 {
    let request = v1::SendRequest { session: "long".into(), caller: home.build_caller(), text, follow_up: false };
    let request = v1::AskRequest { target: Some(Target::Send(request)), can_ask: false };
    let mut sessions = home.connect_client().sessions();
    let wait_for_result = async {
        let mut events = sessions.ask(request).await.unwrap().into_inner();
        while !matches!(events.message().await.unwrap().unwrap().kind, Some(Kind::Result(_))) {}
    };
    time_operation(|| home.runtime.block_on(wait_for_result))
}

/// Returns the milliseconds from pressing Enter to the last change on the screen.
fn time_terminal_input(home: &Home, text: &str) -> f64 {
    let mut terminal = home.env.spawn_terminal(&["attach", "long"]);
    terminal.wait_for_screen_text("mock/m");
    terminal.send_keys(text);
    while !terminal.is_silent_for(QUIET_PERIOD) {}
    let started_at = Instant::now();
    terminal.send_keys("\r");
    while !terminal.is_silent_for(QUIET_PERIOD) {}
    home.env.run_ok(&["wait", "long"]);
    while !terminal.is_silent_for(QUIET_PERIOD) {}
    (terminal.changed_at() - started_at).as_secs_f64() * 1e3
}

/// Starts an embedded SDK session on a copy of the long session's transcript.
fn start_embedded_session(home: &Home) -> Session {
    let env = &home.env;
    let _runtime_guard = home.runtime.enter();
    let transcript_copy = env.project.join("embedded.jsonl");
    std::fs::copy(env.get_transcript_path("long"), &transcript_copy).unwrap();
    let model = HttpModel::new(Endpoint::new(Api::OpenaiChat, &env.model.url, "m"));
    let builder = Session::builder(model, Workspace::new(&env.project))
        .transcript(transcript_copy)
        .extension(ConversationCommands);
    builder.extension(tools::Files).extension(tools::Shell::new(env.project.join("output"))).start().unwrap()
}
