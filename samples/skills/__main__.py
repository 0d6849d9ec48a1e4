"""Skills: one that instructs the agent, and one that it runs in the sandbox."""

from argparse import Namespace
from pathlib import Path

from delphi_agent import call
from samples.common import parser, quote_result, runtime, script, show, start

PROMPT = "Write release notes for faster search and dark mode in our house style, then count their words."


async def main(args: Namespace) -> None:
    async with runtime(
        OFFLINE if args.offline else None, skills_dirs=[Path(__file__).parent / "catalog"]
    ) as delphi:
        for skill in await delphi.tenant("acme").skills():
            print(f"Skill {skill.name} ({'executable' if skill.entrypoint else 'instructional'})")
        session = await delphi.create_session("acme", user="user-1")
        await show(session.stream(PROMPT))
        print((await session.files.read("NOTES.md")).decode())


OFFLINE = script(
    {
        PROMPT: [
            call("skill", name="release-notes"),
            lambda results: call(
                "write",
                path="NOTES.md",
                content="- Faster search\n- Dark mode\n\n"
                + results[0].text.partition("this line: ")[2].splitlines()[0],
            ),
            call("skill_word-count", path="NOTES.md"),
            quote_result,
        ]
    }
)

if __name__ == "__main__":
    start(main, parser(__doc__))
