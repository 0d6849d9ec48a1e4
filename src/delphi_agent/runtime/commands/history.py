"""The commands that change an idle session's tree: compact, fork and navigate."""

from collections.abc import Sequence
from contextlib import AsyncExitStack

from delphi_agent.agent import compaction, turn
from delphi_agent.coordination.base import Event
from delphi_agent.data import digest, now_ms
from delphi_agent.errors import NotFound, Unavailable
from delphi_agent.llm.errors import ModelError
from delphi_agent.runtime.commands.context import CommandContext, Outcome
from delphi_agent.runtime.events.publisher import Channel
from delphi_agent.runtime.events.streams import DirectStream, Stream
from delphi_agent.runtime.run import agents as profiles
from delphi_agent.runtime.run.recorder import RecordingHost
from delphi_agent.runtime.sessions import repository as sessions
from delphi_agent.runtime.sessions.entries import find_entry, size_of, walk
from delphi_agent.runtime.sessions.lease import SessionLease
from delphi_agent.store.records import Entry, Session

COPIED_AT_ONCE = 1 << 20  # bytes of entries


async def compact(call: CommandContext) -> Stream:
    node, tenant = call.node, call.caller.tenant
    async with AsyncExitStack() as held:
        owner = await held.enter_async_context(sessions.locked(node, call.caller, call.session_id))
        if again := call.answer_again(owner.session):
            return again
        profile = profiles.resolve(node.settings, node.models, tenant, owner.session.options)
        if refusal := await call.over_quota():
            return refusal
        agent = turn.Agent(
            profile.model, node.providers, fallback=profile.fallback, cache_scope=digest(tenant)
        )
        # A summary takes a while, so the stream starts now and the lock goes along with the work.
        return DirectStream(node.background.spawn(_compact(call, owner, agent, held.pop_all())))


async def _compact(
    call: CommandContext, owner: SessionLease, agent: turn.Agent, held: AsyncExitStack
) -> Sequence[Event]:
    node, session = call.node, owner.session
    try:
        async with held:
            branch = await node.branches.take(session.key, session.head)
            host = RecordingHost(owner, call.caller, Channel(owner.writer, owner.envelope), branch)
            kept = compaction.keep_by_count(branch.context.messages, call.request.command_args.keep)
            applied = await turn.compact(agent, host, kept)
            node.branches.give_back(session.key, branch)
            detail = {"entryId": branch.head} if applied else {"message": "There is nothing to summarise."}
            outcome: Outcome = {"applied": applied, **detail}
            await _remember(call, owner, outcome)
    except (ModelError, turn.Stop, Unavailable) as error:
        outcome = {"applied": False, "error": "compaction_failed", "message": str(error)}
    call.audit("command", command="compact", applied=outcome["applied"])
    return [call.ack(outcome)]


async def _remember(call: CommandContext, owner: SessionLease, outcome: Outcome) -> None:
    if call.keyed:
        await owner.commit(lambda session: call.remember(session, outcome))


async def navigate(call: CommandContext) -> Stream:
    async with sessions.locked(call.node, call.caller, call.session_id) as owner:
        if again := call.answer_again(owner.session):
            return again
        target = await _target(call, owner.session)
        assert target
        outcome = {"applied": True, "headEntryId": target.id}

        def move(session: Session) -> None:
            session.head, session.snapshot, session.updated_at = target.id, target.snapshot, now_ms()
            call.remember(session, outcome)

        await owner.commit(move)
    call.audit("command", command="navigate", entryId=target.id)
    return call.answer(owner.session, outcome)


async def fork(call: CommandContext) -> Stream:
    node = call.node
    fork_id = "session" + call.id.removeprefix("run")  # a retry arrives at the same one
    async with sessions.locked(node, call.caller, call.session_id) as source:
        target = await _target(call, source.session)
        async with sessions.locked(node, call.caller, fork_id, create=True) as copy:
            if copy.session.deleted:
                await _copy(call, source.session, target, copy)
        outcome = {"applied": True, "forkSessionId": fork_id, "headEntryId": copy.session.head}
        await _remember(call, source, outcome)
    call.audit("command", command="fork", forkSessionId=fork_id)
    return call.answer(source.session, outcome)


async def _copy(call: CommandContext, source: Session, target: Entry | None, copy: SessionLease) -> None:
    snapshot = target.snapshot if target else source.snapshot
    snapshots = {snapshot}
    page: list[Entry] = []
    size = 0
    async for entry in walk(call.node.store, source.key, target.id if target else None):
        entry.previous_id = entry.parent_id
        snapshots.add(entry.snapshot)
        page.append(entry)
        size += size_of(entry.message)
        if size > COPIED_AT_ONCE:
            await copy.commit(lambda session: page)
            page.clear()
            size = 0
    await call.node.workspaces.copy(source.key, copy.session.key, filter(None, snapshots))

    def finish(session: Session) -> list[Entry]:
        session.head = session.newest = target.id if target else None
        session.snapshot, session.options, session.project_key = snapshot, source.options, source.project_key
        if call.request.name:
            session.options = source.options.model_copy(update={"name": call.request.name})
        session.forked_from, session.deleted = source.id, False
        return page

    await copy.commit(finish)


async def _target(call: CommandContext, session: Session) -> Entry | None:
    entry_id = call.request.command_args.entry_id or session.head
    entry = await find_entry(call.node.store, session, entry_id) if entry_id else None
    if entry and entry.subagent_id:
        raise NotFound("That entry belongs to a subagent, not to the session's own tree.")
    return entry
