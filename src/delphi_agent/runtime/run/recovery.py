"""What a run has to make good when it resumes after its owner died."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

import orjson

from delphi_agent.agent.tools import Tool
from delphi_agent.llm.messages import ToolCall
from delphi_agent.runtime.events.frames import resync
from delphi_agent.runtime.events.publisher import Channel
from delphi_agent.runtime.run.recorder import SUBAGENT_EVENTS, announce
from delphi_agent.runtime.sessions.entries import walk
from delphi_agent.runtime.sessions.lease import SessionLease

MOST_RESUMES = 3
_ABOUT_ENTRIES = {"message_end", "tool_completed", "compacted", *SUBAGENT_EVENTS.values()}


async def complete_log(owner: SessionLease, channel: Channel) -> None:
    """Says what the old owner had committed but not yet said, or else that events are missing."""
    node, session, run_id = owner.node, owner.session, owner.lease.holder
    started, said, cursor = False, set(), 0
    while page := await node.coordinator.read(session.key, cursor + 1, 1000):
        cursor = page[-1].id
        for event in page:
            started |= event.run_id == run_id and event.name == "run_started"
            if started and event.name in _ABOUT_ENTRIES:
                said.add(orjson.loads(event.data)["entryId"])
    if not started:
        return owner.writer.add(resync(channel.envelope))
    unsaid = []
    async for entry in walk(node.store, session.key, session.newest, all_branches=True):
        if entry.run_id != run_id or entry.id in said:
            break
        unsaid.append(entry)
    if any(entry.message for entry in unsaid):  # its last deltas, or its tool_started, died with the node
        owner.writer.add(resync(channel.envelope))
    for entry in reversed(unsaid):
        announce(channel.of_subagent(entry.subagent_id) if entry.subagent_id else channel, entry)


def calls_in_doubt(open_calls: Sequence[ToolCall], tools: Mapping[str, Tool[Any]]) -> set[str]:
    """Results are committed in order, so only the first open call, and those beside it, can have begun."""
    together = takewhile(lambda call: call.name in tools and tools[call.name].parallel, open_calls)
    return {call.id for call in list(together) or open_calls[:1]}
