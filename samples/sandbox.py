"""Sandbox isolation: what a command can see, and what it cannot."""

import os
from argparse import Namespace
from tempfile import NamedTemporaryFile

from delphi_agent import call
from samples.common import parser, quote_result, runtime, script, show, start

PROMPT = "Run `sh look.sh` and give me its output as it is."
LOOK = """\
say() { label=$1; shift; if "$@" >/dev/null 2>&1; then echo "$label: yes"; else echo "$label: no"; fi; }
say "Runs as root" test "$(id -u)" = 0
say "Can write to the workspace" touch /workspace/made-here
say "Can write to the system" test -w /usr
say "Sees the server's files" test -e "$(cat server-file.txt)"
say "Sees the server's variables" test -n "$SAMPLE_SECRET"
say "Has a network" sh -c 'tail -n +2 /proc/net/route | grep .'
say "Sees another session's files" test -e /workspace/private.txt
"""


async def main(args: Namespace) -> None:
    os.environ["SAMPLE_SECRET"] = "for the server alone"
    with NamedTemporaryFile() as server_file:
        async with runtime(OFFLINE if args.offline else None) as delphi:
            print("Sandbox:", (await delphi.info())["backends"]["sandbox"])
            other = await delphi.create_session("acme", user="user-1")
            await other.files.write("private.txt", "for that session alone")
            session = await delphi.create_session("acme", user="user-1")
            await session.files.write("look.sh", LOOK)
            await session.files.write("server-file.txt", server_file.name)
            await show(session.stream(PROMPT))
            print("Kept afterwards:", *(file.path for file in await session.files.list()))


OFFLINE = script({PROMPT: [call("bash", command="sh look.sh"), lambda results: "\n" + quote_result(results)]})

if __name__ == "__main__":
    start(main, parser(__doc__))
