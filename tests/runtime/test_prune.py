"""A prune that is cut short, or that outlives its lock, loses nothing."""

import asyncio
import os

import pytest

from delphi_agent.errors import Unavailable
from delphi_agent.llm.scripted import call
from tests.support.rig import Gate

FILES = "/api/sessions/main/files"


@pytest.fixture
async def kept(rig):
    """The content of a file that shares its pack with an old version of another."""
    rig.replies.append(call("bash", command="head -c 200K /dev/urandom >kept; head -c 1M /dev/urandom >a"))
    await rig.send(prompt="go")
    await rig.http.put(f"{FILES}/a", content=os.urandom(1 << 20))
    await rig.http.put(f"{FILES}/a", content=b"new")
    return (await rig.http.get(f"{FILES}/kept")).content


@pytest.mark.parametrize("step", ["objects_of", "delete_unneeded", "repack", "stored_bytes"])
@pytest.mark.parametrize("calls_before", [0, 1])
async def test_a_prune_that_fails_at_any_step_is_finished_by_the_next(rig, kept, step, calls_before):
    workspaces, calls = rig.node.workspaces, []
    real = getattr(workspaces, step)

    async def failing(*args):
        calls.append(await real(*args))
        if len(calls) > calls_before or step == "repack":
            raise Unavailable("It failed.")
        return calls[-1]

    setattr(workspaces, step, failing)
    with pytest.raises(Unavailable):
        await rig.command("prune")
    setattr(workspaces, step, real)
    assert (await rig.http.get(f"{FILES}/kept")).content == kept
    await rig.command("prune")
    assert (await rig.http.get(f"{FILES}/kept")).content == kept
    assert (await rig.get("/api/sessions/main"))["storedBytes"] < 230_000


@pytest.mark.parametrize("step", ["objects_of", "delete_unneeded", "repack"])
async def test_a_prune_that_has_lost_its_lock_spares_what_the_next_holder_stored(rig, kept, step):
    workspaces, gate = rig.node.workspaces, Gate()
    real = getattr(workspaces, step)

    async def paused(*args):
        await gate.then()
        return await real(*args)

    setattr(workspaces, step, paused)
    prune = asyncio.create_task(rig.command("prune"))
    await gate.reached.wait()
    [lease] = rig.node.leases.held.values()
    await lease.release()  # as when its node has been frozen for longer than the lock lasts
    (await rig.http.put(f"{FILES}/later", content=(later := os.urandom(1000)))).raise_for_status()
    gate.open()
    with pytest.raises(Unavailable):
        await prune
    assert (await rig.http.get(f"{FILES}/later")).content == later
    assert (await rig.http.get(f"{FILES}/kept")).content == kept
