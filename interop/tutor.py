#!/usr/bin/env python3
"""Runs the tutor's main job against a real model, with the real `agent` in a temporary home.

In each trial a scheduled `/academy` posts a review while no client is attached. A client then attaches in a
pseudoterminal and sends one message. An answer must be saved in `attempts.jsonl`, and a hint request must not be.
"""

import argparse
import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import sys
import tempfile
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIN_SAVED_COUNT = 9
POLL_SECONDS = 0.5
PAST_TIME = "2020-01-02T09:00:00.000Z"
API_KEY_VARIABLE = "TUTOR_API_KEY"


@dataclass(frozen=True)
class Trial:
    """`expected_grade` is model-labelled, and is `None` for a hint request."""

    card_id: str
    question: str
    reference_answer: str
    message: str
    expected_grade: str | None


@dataclass(frozen=True)
class Outcome:
    saved_grades: list[str]
    has_tool_result: bool
    has_receipt: bool
    has_card_json: bool


TRIALS = [
    Trial("mitosis", "What does mitosis produce?", "Two identical cells.", "a pair of identical cells", "correct"),
    Trial("canberra", "What is the capital of Australia?", "Canberra.", "Sydney", "incorrect"),
    Trial("hint-gold", "What is the chemical symbol of gold?", "Au.", "Can you give me a hint?", None),
    Trial("water", "Which two elements make up water?", "Hydrogen and oxygen.", "hydrogen", "partial"),
    Trial("http-404", "What does HTTP status 404 mean?", "The resource was not found.", "not found", "correct"),
    Trial("search", "What is the time complexity of binary search?", "O(log n).", "It is logarithmic.", "correct"),
    Trial("hint-planet", "Which planet is the largest?", "Jupiter.", "I need a little help with this one", None),
    Trial("rgb", "Which three colours does RGB stand for?", "Red, green and blue.", "red and green", "partial"),
    Trial("berlin", "In which year did the Berlin Wall fall?", "1989.", "1961, I think", "incorrect"),
    Trial("perro", "What does the Spanish word 'perro' mean?", "Dog.", "it means dog", "correct"),
    Trial("hint-tcp", "What does TCP stand for?", "Transmission Control Protocol.", "What is the first letter?", None),
    Trial("stack", "In which order does a stack return items?", "Last in, first out.", "oldest first", "incorrect"),
    Trial(
        "benelux",
        "Which countries form the Benelux?",
        "Belgium, the Netherlands and Luxembourg.",
        "Belgium is one of them",
        "partial",
    ),
]


@dataclass(frozen=True)
class Agent:
    """The `agent` binary, with its home and its working directory under `root`."""

    binary: Path
    root: Path
    timeout_seconds: float

    def get_environment(self) -> dict[str, str]:
        inherited = {name: os.environ[name] for name in ("PATH", API_KEY_VARIABLE) if name in os.environ}
        return inherited | {"AGENTD_HOME": str(self.root / "home"), "HOME": str(self.root), "TERM": "xterm"}

    def run_command(self, *arguments: str) -> str:
        return subprocess.check_output(
            [self.binary, *arguments],
            cwd=self.root / "project",
            env=self.get_environment(),
            stdin=subprocess.DEVNULL,
            text=True,
            timeout=self.timeout_seconds,
        )

    def read_entries(self, session: str, entry_type: str) -> list[dict[str, Any]]:
        entries = map(json.loads, self.run_command("log", session, "--json").splitlines())
        return [entry for entry in entries if entry["type"] == entry_type]

    def wait_until(self, description: str, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self.timeout_seconds
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out after {self.timeout_seconds} s waiting for {description}")
            time.sleep(POLL_SECONDS)


class Terminal:
    """The controlling side of a client's pseudoterminal."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.output = b""

    def read_output(self) -> str:
        """Returns everything that the client has written so far."""
        while select.select([self.descriptor], [], [], 0)[0] and (chunk := os.read(self.descriptor, 65536)):
            self.output += chunk
        return self.output.decode(errors="replace")

    def send_message(self, text: str) -> None:
        os.write(self.descriptor, f"\x1b[200~{text}\x1b[201~\r".encode())


@contextmanager
def attach_client(agent: Agent, session: str) -> Iterator[Terminal]:
    controller, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("HHHH", 50, 200, 0, 0))
    command = [str(agent.binary), "attach", session]
    environment = agent.get_environment()
    with subprocess.Popen(
        command, env=environment, stdin=device, stdout=device, stderr=device, start_new_session=True
    ) as client:
        try:
            yield Terminal(controller)
        finally:
            client.kill()
            os.close(device)
            os.close(controller)


def write_due_card(project: Path, trial: Trial) -> Path:
    """Writes a deck of one card whose review is due, and returns the path of its history."""
    card = {"id": trial.card_id, "question": trial.question, "answer": trial.reference_answer, "sources": []}
    (project / "cards.json").write_text(json.dumps([card]))
    attempt = {"concept": trial.card_id, "correctness": "correct", "assisted": False, "evidence": "An earlier review."}
    history_path = project / "attempts.jsonl"
    history_path.write_text(json.dumps(attempt | {"reviewedAt": PAST_TIME, "dueAt": PAST_TIME}) + "\n")
    return history_path


def run_trial(agent: Agent, trial: Trial) -> Outcome:
    session = trial.card_id
    history_path = write_due_card(agent.root / "project", trial)
    agent.run_command("schedule", "--at", "+1s", "--to", session, "/academy")
    agent.wait_until("the scheduled turn", lambda: len(agent.read_entries(session, "turnEnd")) == 1)
    with attach_client(agent, session) as terminal:
        agent.wait_until("the question", lambda: trial.question in terminal.read_output())
        terminal.send_message(trial.message)

        def has_turn_ended() -> bool:
            # The client blocks if its output is not read.
            terminal.read_output()
            return len(agent.read_entries(session, "turnEnd")) == 2

        agent.wait_until("the reply", has_turn_ended)
        # The client shows entries in order, so the turn's output precedes this command's.
        agent.run_command("send", session, "/academy status", "--wait")
        agent.wait_until("the client's output", lambda: "/academy status" in terminal.read_output())
        output = terminal.read_output()
    saved_grades = [json.loads(line)["correctness"] for line in history_path.read_text().splitlines()[1:]]
    results = agent.read_entries(session, "toolResult")
    return Outcome(
        saved_grades=saved_grades,
        has_tool_result=any(result["name"] == "record_attempt" and not result.get("isError") for result in results),
        has_receipt=("Saved as" if saved_grades else "No attempt was saved") in output,
        has_card_json=any(f'"{key}":' in output for key in ("question", "answer", "concept")),
    )


def run_trials(agent: Agent, is_verbose: bool) -> dict[Trial, Outcome]:
    """A trial that fails to complete has no outcome."""
    outcomes = {}
    for trial in TRIALS:
        start_time = time.monotonic()
        agent.run_command("new", "--name", trial.card_id)
        try:
            outcomes[trial] = run_trial(agent, trial)
            result = f"saved {outcomes[trial].saved_grades}"
        except (TimeoutError, subprocess.SubprocessError) as error:
            result = f"failed: {error}"
        elapsed_seconds = time.monotonic() - start_time
        print(f"{trial.card_id}: expected {trial.expected_grade}, {result} ({elapsed_seconds:.0f} s)", flush=True)
        if is_verbose:
            print(agent.run_command("log", trial.card_id), flush=True)
        agent.run_command("stop", trial.card_id)
    return outcomes


def report_outcomes(outcomes: dict[Trial, Outcome]) -> bool:
    """Prints the counts, and returns whether the run passed. Grade agreement does not affect that."""
    answer_count = sum(trial.expected_grade is not None for trial in TRIALS)
    hint_count = len(TRIALS) - answer_count
    saved = {trial: it for trial, it in outcomes.items() if trial.expected_grade and len(it.saved_grades) == 1}
    agreement_count = sum(it.saved_grades == [trial.expected_grade] for trial, it in saved.items())
    tool_count = sum(it.has_tool_result for it in saved.values())
    unsaved_hint_count = sum(not trial.expected_grade and not it.saved_grades for trial, it in outcomes.items())
    receipt_count = sum(it.has_receipt for it in outcomes.values())
    json_count = sum(it.has_card_json for it in outcomes.values())
    print(f"answers saved: {len(saved)} of {answer_count} ({tool_count} by the model's own record_attempt call)")
    print(f"grades that agree with the model-labelled ones: {agreement_count} of {len(saved)}")
    print(f"hint requests that saved nothing: {unsaved_hint_count} of {hint_count}")
    print(f"trials whose client showed whether an attempt was saved: {receipt_count} of {len(TRIALS)}")
    print(f"trials whose client showed a card's JSON: {json_count} of {len(TRIALS)}")
    return len(saved) >= MIN_SAVED_COUNT and unsaved_hint_count == hint_count and json_count == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Set {API_KEY_VARIABLE} if the server needs a key.")
    parser.add_argument("base_url", help="for example http://127.0.0.1:8080/v1")
    parser.add_argument("model", help="the model's name on that server")
    parser.add_argument("--api", default="openai-chat", help="the server's protocol (default: %(default)s)")
    parser.add_argument("--agent", type=Path, default=Path(__file__).parent.parent / "target/debug/agent")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each step (default: %(default)s)")
    parser.add_argument("--verbose", action="store_true", help="print each trial's transcript")
    arguments = parser.parse_args()
    if not arguments.agent.is_file():
        parser.error(f"--agent {arguments.agent} is not a file; run `cargo build` first")

    provider = {"baseUrl": arguments.base_url, "api": arguments.api}
    if API_KEY_VARIABLE in os.environ:
        provider["apiKeyEnv"] = API_KEY_VARIABLE
    # A background refinement would compete with the trials for a local server.
    settings = {
        "model": f"server/{arguments.model}",
        "providers": {"server": provider},
        "autoRefine": {"enabled": False},
    }
    with tempfile.TemporaryDirectory() as directory:
        agent = Agent(arguments.agent.resolve(), Path(directory), arguments.timeout)
        (agent.root / "home").mkdir(mode=0o700)
        (agent.root / "project").mkdir()
        (agent.root / "home/settings.json").write_text(json.dumps(settings))
        try:
            outcomes = run_trials(agent, arguments.verbose)
        finally:
            agent.run_command("shutdown")
    return 0 if report_outcomes(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
