"""Counting a tenant's stored bytes needs the store, and a run must not fail while that is away."""

import pytest

from delphi_agent.errors import Unavailable
from delphi_agent.llm.scripted import call
from delphi_agent.runtime.run import growth
from delphi_agent.tenancy import storage
from tests.support.rig import read_all


@pytest.mark.parametrize("total_is_known", [True, False])
async def test_a_run_goes_on_when_the_total_cannot_be_read(rig, monkeypatch, total_is_known):
    monkeypatch.setattr(growth, "UNCHECKED_BYTES", 0)
    monkeypatch.setattr(storage, "FRESH_SECONDS", 0)
    gate, reads = rig.hold(call("write", path="a", content="kept")), []
    stream = await rig.start(prompt="go")
    await gate.reached.wait()

    async def away(tenant):
        reads.append(tenant)
        raise Unavailable("The store is away.")

    monkeypatch.setattr(rig.node.store, "stored_bytes", away)
    totals = rig.node.sessions._storage
    totals.recount("acme") if total_is_known else totals._totals.clear()
    gate.open()
    assert "run_completed" in [name for name, _ in await read_all(stream)]
    assert len(reads) >= 2  # for the snapshot, and before the next model call
    assert (await rig.http.get("/api/sessions/main/files/a")).text == "kept"
