"""Several namespaces: each tenant has its own sessions, skills, rules and usage."""

from argparse import Namespace
from pathlib import Path

from delphi_agent import RateLimited, call
from samples.common import parser, runtime, script, show, start

PROMPT = "Greet me the way the greeting skill says."
QUOTAS = {"overrides": {"globex": {"rpm": 1}}}


async def main(args: Namespace) -> None:
    settings = {"skills_dirs": [Path(__file__).parent / "catalog"], "pi": {"quota": QUOTAS}}
    async with runtime(OFFLINE if args.offline else None, **settings) as delphi:
        for name in ("acme", "globex"):
            tenant = delphi.tenant(name, user="user-1")
            print(f"{name} has the skills:", *(skill.name for skill in await tenant.skills()))
            session = tenant.session("main")  # the same id, and yet another session
            try:
                for _ in range(2):
                    await show(session.stream(PROMPT))
            except RateLimited as refusal:
                print(f"{name} was refused: {refusal}")
            usage = await tenant.usage_today()
            print(f"{name} today: runs {usage.total_requests}, input tokens {usage.total_input_tokens}\n")


OFFLINE = script(
    {
        PROMPT: [
            call("skill", name="greeting"),
            lambda results: results[0].text.partition("Greet with: ")[2].splitlines()[0],
        ]
    }
)

if __name__ == "__main__":
    start(main, parser(__doc__))
