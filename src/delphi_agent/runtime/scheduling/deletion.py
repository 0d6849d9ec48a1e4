"""Removing a session that is marked as deleted. Any node can finish what another began."""

from delphi_agent.runtime.node import Node
from delphi_agent.runtime.sessions.lease import SessionLease, lock_lease
from delphi_agent.store.records import Session


async def purge(node: Node, session: Session) -> bool:
    """Removes all that a deleted session owned. False if somebody else holds it."""
    owner = await SessionLease.claim(node, session, session.user_id, lock_lease(node, session))
    if not isinstance(owner, SessionLease):
        return False
    try:
        await remove_contents(node, session)
    finally:
        await owner.release()
    return True


async def remove_contents(node: Node, session: Session) -> None:
    node.branches.forget(session.key)
    await node.coordinator.drop(session.key)
    await node.workspaces.delete(session.key)
    await node.store.purge(session)
    node.readers.look_again(session.key)
