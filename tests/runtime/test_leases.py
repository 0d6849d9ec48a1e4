"""A session's lock is given up, whenever its holder is cancelled or fails."""

import asyncio

import pytest

from delphi_agent.errors import BadRequest
from tests.support.rig import CALLER, Gate


def hold_first(monkeypatch, owner, method, after=False):
    """The next call of this method waits at the gate, before or after it has taken effect."""
    gate, real = Gate(), getattr(owner, method)

    async def held(*args):
        if gate.reached.is_set():
            return await real(*args)
        if after:
            return await gate.then(await real(*args))
        await gate.then()
        return await real(*args)

    monkeypatch.setattr(owner, method, held)
    return gate


async def refused(key, snapshot, limit):
    raise BadRequest("not an archive")


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    ("part", "method"),
    [
        ("coordinator", "acquire"),
        ("store", "commit"),
        ("coordinator", "drop"),
        ("workspaces", "delete"),
        ("store", "purge"),
        ("coordinator", "release"),
    ],
)
async def test_an_upload_cancelled_at_any_point_frees_its_session(rig, monkeypatch, part, method, after):
    node = rig.node
    gate = hold_first(monkeypatch, getattr(node, part), method, after)
    upload = asyncio.create_task(node.changes.change_files(CALLER, "main", "upload", refused, create=True))
    await gate.reached.wait()
    for _ in range(3):  # a web framework may cancel a task again and again
        upload.cancel()
        await asyncio.sleep(0)
    gate.open()
    await asyncio.wait([upload])
    assert upload.cancelled()
    assert (node.leases.held, await node.coordinator.owners(["acme:main"])) == ({}, [None])
    assert (await rig.send(prompt="hi"))[-1][0] == "run_completed"


async def test_a_clean_up_that_breaks_still_frees_the_session(rig, monkeypatch):
    async def broken(key):
        raise OSError("the disk is gone")

    with monkeypatch.context() as patch:
        patch.setattr(rig.node.workspaces, "delete", broken)
        with pytest.raises(OSError, match="disk"):
            await rig.node.changes.change_files(CALLER, "main", "upload", refused, create=True)
    assert await rig.node.coordinator.owners(["acme:main"]) == [None]
    assert (await rig.send(prompt="hi"))[-1][0] == "run_completed"


async def test_a_holder_whose_token_was_replaced_stores_nothing_more(rig):
    gate = rig.hold("too late")
    run = await rig.start(prompt="go")
    await gate.reached.wait()
    [lease] = rig.node.leases.held.values()

    def take_over(update):
        update.session.token += 1

    await rig.node.sessions.update(await rig.node.sessions.find(CALLER, "main"), take_over)
    gate.open()
    assert (await rig.get(f"/api/runs/{run.run_id}", wait=30))["resumes"] == 1
    assert lease.fenced
    assert await rig.texts() == ["go", "ok"]
