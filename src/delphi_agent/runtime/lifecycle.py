"""Starting a node's background work, judging its health, and draining it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from functools import partial

from delphi_agent.agent.turn import Stop
from delphi_agent.catalog.documents import Problem
from delphi_agent.errors import Unavailable
from delphi_agent.runtime.node import Node
from delphi_agent.runtime.scheduling import sweep
from delphi_agent.runtime.sessions import lease as owner
from delphi_agent.telemetry import metrics

log = logging.getLogger(__name__)

PROBE_SECONDS = 3
SANDBOX_SWEEP_SECONDS = 10


class _Listener:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.on_events = node.readers.on_events

    def on_signal(self, topic: str, subject: str) -> None:
        node = self._node
        if topic == "watching":
            node.readers.look_again(subject)
        elif topic == "session" and subject in node.owners:
            node.background.spawn(node.owners[subject].refresh())
        elif topic == "catalog" and subject != node.id:
            node.background.spawn(node.catalog.reload())


async def start(node: Node) -> None:
    await node.coordinator.open(_Listener(node), node.store.id)
    await node.catalog.reload()
    repeat = node.background.repeat
    repeat("publisher", node.publisher.append_ready)
    repeat("readers", node.readers.tick)
    repeat("heartbeat", partial(owner.heartbeat, node))
    repeat("sweep", sweep.Sweep(node).once)
    repeat("queue", partial(sweep.take_offers, node))
    repeat("ledger", node.ledger.tick)
    repeat("sandboxes", partial(_sweep_sandboxes, node))


async def _sweep_sandboxes(node: Node) -> None:
    await asyncio.sleep(SANDBOX_SWEEP_SECONDS)
    if node.sandbox:
        await node.sandbox.sweep()


async def reload_catalog(node: Node) -> Sequence[Problem]:
    await node.coordinator.signal(None, "catalog", node.id)
    return await node.catalog.reload()


async def health(node: Node) -> dict[str, str | None]:
    """What is wrong with each part, or None."""

    async def probe(ping: Awaitable[None]) -> str | None:
        try:
            await asyncio.wait_for(ping, PROBE_SECONDS)
        except (Unavailable, TimeoutError) as error:
            return str(error) or "It does not answer."
        return None

    pings = {"store": node.store.ping, "coordinator": node.coordinator.ping, "objects": node.workspaces.ping}
    faults = await asyncio.gather(*(probe(ping()) for ping in pings.values()))
    for name, fault in zip(pings, faults, strict=True):
        if fault and fault != node.last_faults.get(name):
            log.warning("The %s is down: %s", name, fault)
        node.last_faults[name] = fault
    draining = "This node is shutting down." if node.draining else None
    return {"drain": draining, **dict(zip(pings, faults, strict=True)), **node.background.faults}


def update_gauges(node: Node) -> None:
    metrics.ACTIVE_RUNS.set(len(node.readers.local_runs))
    metrics.QUEUE_DEPTH.set(sum(len(held.session.queue) for held in node.owners.values()))
    metrics.OPEN_STREAMS.set(len(node.readers.all()))


async def drain(node: Node, timeout: float) -> None:
    """Takes no more work, and returns when the runs here have ended. At the timeout it stops them."""
    node.draining = True
    if not await _idle(node, timeout):
        for held in list(node.owners.values()):
            held.stop(Stop("SHUTDOWN_TIMEOUT", "The node shut down before the run was done."))
        await _idle(node, node.settings.abort_grace_seconds)
    node.readers.close()


async def _idle(node: Node, timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while node.admitting or node.owners or node.background.jobs:
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(0.01)
    return True


async def stop(node: Node) -> None:
    """Whatever still runs is left as after a crash, for another node to resume."""
    node.draining = True
    for held in list(node.owners.values()):
        held.fence()
    await node.background.close()
    with suppress(Unavailable):
        await node.ledger.flush()
    await node.tool_registry.close()
    await node.coordinator.close()
