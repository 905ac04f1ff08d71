"""An agentd extension with one tool, one command and one gate. Try it: agent -e examples/word_count.py"""

import json
import sys
from typing import Any

TOOL = {
    "name": "count_words",
    "description": "Count the words in a text.",
    "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
}
COMMAND = {"name": "count", "description": "Count the words that follow"}


def send(**message: Any) -> None:
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def answer(method: str, params: Any) -> Any:
    if method == "initialize":
        return {"version": 1, "tools": [TOOL], "commands": [COMMAND], "hooks": ["gate"]}
    if method == "tool":
        return {"text": str(len(params["arguments"]["text"].split()))}
    if method == "command":
        send(method="notice", params={"text": f"{len(params['arguments'].split())} words"})
    if method == "gate" and params["call"]["arguments"].get("command", "").startswith("wc -w"):
        return {"block": "Use the count_words tool."}
    return None


for line in sys.stdin:
    request = json.loads(line)
    if "id" in request and "method" in request:
        send(id=request["id"], result=answer(request["method"], request["params"]))
