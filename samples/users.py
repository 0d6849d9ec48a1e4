"""Several users of one tenant: they work side by side, and each sees only their own sessions."""

import asyncio
from argparse import Namespace

from delphi_agent import NotFound, ToolContext, call, tool
from samples.common import parser, quote_result, runtime, script, start

PROMPT = "Which tickets are mine?"
TICKETS = {"user-1": ["T-1", "T-3"], "user-2": ["T-2"]}


@tool(category="READONLY")
def my_tickets(context: ToolContext) -> list[str]:
    """The tickets of the user who is asking."""
    return TICKETS[context.user]  # the runtime says who that is, so the model cannot ask as another


async def main(args: Namespace) -> None:
    async with runtime(OFFLINE if args.offline else None, tools=[my_tickets]) as delphi:
        sessions = [await delphi.create_session("acme", user=user, name=f"{user}'s day") for user in TICKETS]
        results = await asyncio.gather(*(session.prompt(PROMPT) for session in sessions))
        for user, result in zip(TICKETS, results, strict=True):
            print(f"{user} is told: {result.text}")
            print(
                f"{user} sees:", [found.name for found in await delphi.tenant("acme", user=user).sessions()]
            )
        try:
            await delphi.tenant("acme", user="user-2").session(sessions[0].id).entries()
        except NotFound as refusal:
            print(f"user-2 opens user-1's session: {refusal.status}")
        for row in await delphi.tenant("acme").usage(by="user"):
            print(f"Usage of {row.user_id}: runs {row.total_requests}, tool calls {row.total_tool_calls}")


OFFLINE = script({PROMPT: [call("my_tickets"), quote_result]})

if __name__ == "__main__":
    start(main, parser(__doc__))
