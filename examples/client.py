"""Lists the sessions, or sends one a prompt and follows the reply. docs/grpc.md says how to generate its imports."""

import sys

import grpc
from agentd.v1 import sessions_pb2 as pb
from agentd.v1.sessions_pb2_grpc import SessionsStub


def follow(sessions: SessionsStub, name: str, text: str) -> int:
    # Attached first, so that nothing of the reply is missed.
    events = sessions.Attach(pb.AttachRequest(session=name, tail=0))
    next(event for event in events if event.HasField("caught_up"))
    prompt = sessions.Send(pb.SendRequest(session=name, text=text, follow_up=True)).prompt_id
    has_begun, streamed = False, ""
    for event in events:
        if has_begun:
            print(event.text, end="", flush=True)
            streamed += event.text
        for entry in event.entries.entries:
            has_begun |= entry.prompt.id == prompt
            if has_begun and (whole := entry.reply.text or entry.notice.text):
                print(whole.removeprefix(streamed))
                streamed = ""
            if prompt in entry.turn_end.prompts:
                print(entry.turn_end.error, end="", file=sys.stderr)
                return int(entry.turn_end.outcome != "completed")
    sys.exit("the session is stopped, or the daemon has shut down")


def main(socket: str, name: str = "", text: str = "") -> int:
    with grpc.insecure_channel(f"unix:{socket}", options=[("grpc.default_authority", "localhost")]) as channel:
        sessions = SessionsStub(channel)
        if name:
            return follow(sessions, name, text)
        for session in sessions.List(pb.ListRequest()).sessions:
            print(session.name, session.status, session.messages)
        return 0


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (2, 4) else "usage: client.py SOCKET [SESSION TEXT]")
    except grpc.RpcError as error:
        sys.exit(error.details())
