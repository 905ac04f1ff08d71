//! How the tutor scales with a deck and its history.

use agentd_testkit::{Reply, TestEnvironment};
use serde_json::json;

use crate::AGENT;
use crate::measure::{measure_medians, print_row, time_command};

/// Creates a deck of `card_count` due cards, with ten attempts at each.
fn create_deck(card_count: usize) -> TestEnvironment {
    let env = TestEnvironment::with_model(AGENT);
    let build_card = |index: usize| json!({ "id": format!("c{index:05}"), "question": format!("What is {index:05}?"), "answer": "Some ordinary words.", "sources": [] });
    let format_attempt = |index: usize| {
        let id = format!("c{:05}", index % card_count);
        let timestamp = "2020-01-01T09:00:00.000Z";
        format!(
            "{}\n",
            json!({ "concept": id, "correctness": "correct", "assisted": false, "evidence": "Said it.", "reviewedAt": timestamp, "dueAt": timestamp })
        )
    };
    env.write_file("cards.json", json!(Vec::from_iter((0..card_count).map(build_card))).to_string());
    env.write_file("attempts.jsonl", String::from_iter((0..card_count * 10).map(format_attempt)));
    env.run_ok(&["new", "--name", "s"]);
    env
}

pub fn measure_academy() {
    let [small_deck, medium_deck, large_deck] = [20, 1000, 10_000].map(create_deck);
    let measure_request_size = |env: &TestEnvironment| {
        env.model
            .enqueue_replies([Reply::text("Go on."), Reply::text(r#"{"kind":"request","grade":"not_an_answer"}"#)]);
        for text in ["/academy", "An answer."] {
            env.send_and_wait("s", text);
        }
        Some(env.model.wait_for_request(0).body.len() as f64 / 1e3)
    };
    print_row(
        "The tutor's request, 10,000 cards",
        "KB",
        measure_request_size(&large_deck),
        "agentd with 20",
        measure_request_size(&small_deck),
    );
    for (label, arguments) in
        [("`/academy`", &["send", "s", "/academy", "--wait"][..]), ("`agent academy stats`", &["academy", "stats"])]
    {
        let time_command = |env: &TestEnvironment| Some(time_command(&mut env.build_command(arguments)));
        let times = measure_medians(15, &mut [&mut || time_command(&large_deck), &mut || time_command(&medium_deck)]);
        print_row(
            &format!("{label}, 10,000 cards and 100,000 attempts"),
            "ms",
            times[0],
            "agentd with a tenth",
            times[1],
        );
    }
}
