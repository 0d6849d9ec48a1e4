"""Runs that wait for a slot, in a tenant that may have one session at work."""

from tests.support.api import Session, Stream, call, eventually, slow
from tests.support.scenes import queue

ONE_SLOT = {"quota": {"defaults": {"max-concurrent-sessions": 1, "daily-token-limit": 10**12}}}


class Waiter:
    """A session whose run waits for a client tool. Once the run has a slot, it streams until aborted."""

    def __init__(self, node, tenant):
        self.session = Session(node, tenant)
        run = self.session.run(call("locate"), slow(100), tools=[{"name": "locate"}])
        self.run_id, [self._request] = run.run_id, run.data("input_required")[0]["requests"]

    def answer(self):
        responses = [{"toolCallId": self._request["toolCallId"], "result": "Oslo"}]
        Stream(self.session.post(command="respond", commandArgs={"responses": responses}))

    def give_way_to_a_follow_up(self):
        """Leaves the session with a queued run that lacks only a slot."""
        follow_up = queue(self.session, slow(100))
        self.abort()
        self.run_id = follow_up.run_id

    def status(self):
        return self.session.get(f"/api/runs/{self.run_id}")["status"]

    def abort(self):
        assert self.session.command("abort", runId=self.run_id).last["applied"] is True
        eventually(lambda: self.status() == "ABORTED")


def starting_order(waiters):
    """Aborts each run once it has the slot. Returns their indexes in the order in which they got it."""
    order = []
    for _ in waiters:
        [index] = eventually(lambda: [n for n, each in enumerate(waiters) if each.status() == "RUNNING"])
        waiters[index].abort()
        order.append(index)
    return order
