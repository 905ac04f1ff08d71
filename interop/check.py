"""Does a tool round trip in each protocol with the real `agent`, and checks every request body that it sent."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from strict import problems

REQUEST_TYPES = {
    "openai-chat": CompletionCreateParamsStreaming,
    "openai-responses": ResponseCreateParamsStreaming,
    "anthropic": MessageCreateParamsStreaming,
}
NOTE = "the-note-says-42"
# Even a very small model makes a call when it is told to repeat one.
PROMPT = 'Repeat exactly: <tool_call>\n{"name": "read", "arguments": {"path": "note.txt"}}\n</tool_call>'


@contextmanager
def aimock(program: str, folder: Path) -> Iterator[str]:
    calls = [{"name": "read", "arguments": json.dumps({"path": path})} for path in ("note.txt", "dot.png")]
    fixtures = [
        # OpenAI's chat streams no reasoning. A server that does gets it back, in a field that OpenAI's types lack.
        {"match": {"turnIndex": 0, "model": "openai-chat"}, "response": {"toolCalls": calls}},
        {"match": {"turnIndex": 0}, "response": {"toolCalls": calls, "reasoning": "Look first."}},
        {"match": {}, "response": {"content": "Read it.", "reasoning": "That will do."}},
    ]
    (folder / "fixtures.json").write_text(json.dumps({"fixtures": fixtures}))
    command = [program, "--port", "0", "--fixtures", str(folder / "fixtures.json")]
    environment = os.environ | {"AIMOCK_STRICT_TURN_INDEX": "1"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            urls = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stdout or [])
            yield next(url[0] for url in urls if url)
        finally:
            server.terminate()


def round_trip(agent: str, folder: Path, provider: dict[str, object], options: list[str]) -> list[str]:
    """Two turns, so that the last request replays a call, its result and a reply. Returns what was wrong."""
    settings = {"model": f"server/{provider['api']}", "providers": {"server": provider}}
    (folder / "settings.json").write_text(json.dumps(settings))
    (folder / "note.txt").write_text(NOTE)
    shutil.copy(Path(__file__).parent.parent / "cli/tests/fixtures/dot.png", folder)
    environment = {"AGENTD_HOME": str(folder), "PATH": os.environ["PATH"]}

    def run(*arguments: str) -> str:
        done = subprocess.run(
            [agent, *arguments], cwd=folder, env=environment, input="", capture_output=True, text=True, check=False
        )
        return done.stderr if done.returncode else ""

    try:
        failure = run("-p", PROMPT, "--trace", *options) or run("-c", "-p", "Say thanks for dot.png.")
    finally:
        run("shutdown")
    if failure:
        return [failure.strip()]
    bodies = [path.read_text() for path in sorted(folder.glob("trace/latest/request-*.json"))]
    found = [] if any(NOTE in body for body in bodies) else ["the tool's result never went back"]
    if kind := REQUEST_TYPES.get(str(provider["api"])):
        found += [line for body in bodies for line in problems(json.loads(body), kind)]
        if not list(problems(json.loads(bodies[0]) | {"unheard_of": 1}, kind)):
            found.append("the check lets an unknown key through")
    return found


def main(agent: str, mock: str, llama_server: str | None = None) -> int:
    failures = 0
    with tempfile.TemporaryDirectory() as root, aimock(mock, Path(root)) as mock_url:
        cases: list[tuple[str, dict[str, object], list[str]]] = [
            ("aimock", {"api": api, "baseUrl": mock_url + ("" if api == "gemini" else "/v1")}, options)
            for api in [*REQUEST_TYPES, "gemini"]
            for options in ([], ["--reasoning", "off"], ["--reasoning", "high"])
        ]
        if llama_server:
            server = {"baseUrl": llama_server.rstrip("/").removesuffix("/v1") + "/v1", "maxOutputTokens": 60}
            cases += [("llama-server", {**server, "api": api}, ["--tools", "read"]) for api in REQUEST_TYPES]
        for name, provider, options in cases:
            found = round_trip(os.path.abspath(agent), Path(tempfile.mkdtemp(dir=root)), provider, options)
            print("FAIL" if found else "ok  ", name, provider["api"], *options, *(f"\n     {line}" for line in found))
            failures += bool(found)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
