"""The faults. Those of nodes, of Redis and of the store strike independently, so they also overlap."""

import signal
import time
from concurrent.futures import wait

from tests.chaos.history import LEASE_SECONDS, RECOVERY_SECONDS, History
from tests.support.api import pool
from tests.support.cluster import freeze, thaw

NODE_ENV = {
    "PI_CLUSTER_LEASE_TTL_MS": str(LEASE_SECONDS * 1000),
    "PI_CLUSTER_LOCK_DEFAULT_TTL_MS": str(LEASE_SECONDS * 1000),
}
RESTART_SECONDS = 60


class Faults:
    def __init__(self, cluster, random, count, of_store):
        """`count` is for nodes and Redis. `of_store` has the others, each with its seconds."""
        self.cluster, self.redis = cluster, cluster.redis
        self.nodes = cluster.join_many(3, **NODE_ENV)
        self.stopped, self._striking = False, []
        self.history = History()
        self.exits = []  # (the signal that a node was sent, if any, and its exit code)
        of_nodes = [self.kill_node, self.freeze_node, self.kill_node, self.freeze_node, self.drain_node]
        of_redis = [self.restart_redis, self.empty_redis, self.rewind_redis]
        kinds = [*of_nodes[:2], *of_redis[:2], *of_nodes[2:], *of_redis[2:]]
        kinds = (kinds * count)[:count]
        random.shuffle(kinds)
        plan = [(random.uniform(0, 0.9), kind, random.randrange(3), random.random()) for kind in kinds]
        plan.sort(key=lambda fault: fault[0])
        self._plans = [[fault for fault in plan if fault[1] in group] for group in (of_nodes, of_redis)]
        self._of_nodes = of_nodes
        self._store_plan = sorted(((random.uniform(0, 0.9), *each) for each in of_store), key=lambda f: f[0])

    def strike(self, progress):
        """Starts each fault once the share of the runs that `progress` gives has reached it."""

        def wait_until(due, pause):
            time.sleep(pause)
            while progress() < due and not self.stopped:
                time.sleep(0.05)
            return not self.stopped

        def follow(plan):
            for due, kind, index, severity in plan:
                if not wait_until(due, 0.5 + severity):
                    return
                if of_node := kind in self._of_nodes:
                    self.revive(index)
                with self.history.record(_name(kind), index if of_node else None):
                    kind(index, severity)

        def follow_store():
            # Runs get time to recover in between, or most would use up their takeovers.
            for due, kind, seconds in self._store_plan:
                if not wait_until(due, RECOVERY_SECONDS):
                    return
                with self.history.record(_name(kind)):
                    kind(seconds)

        self._striking = [*(pool.submit(follow, plan) for plan in self._plans), pool.submit(follow_store)]
        return self._striking

    def revive(self, index):
        """Notes a node that has died by itself, and starts it again."""
        if (code := self.nodes[index].process.poll()) is not None:
            self.exits.append((None, code))
            self._restart(index)

    def stop(self):
        """Lets the faults under way end, so that none starts a process after the trial."""
        self.stopped = True
        wait(self._striking)

    def over(self):
        return all(each.done() for each in self._striking)

    def kill_node(self, index, severity):
        self.nodes[index].kill()
        time.sleep(2 * severity)
        self._restart(index)

    def drain_node(self, index, _):
        self.nodes[index].send(signal.SIGTERM)
        self.exits.append(("SIGTERM", self.nodes[index].process.wait(120)))
        self._restart(index)

    def freeze_node(self, index, severity):
        """Mostly for longer than its leases last."""
        freeze(self.nodes[index])
        time.sleep(LEASE_SECONDS * (1 + 2 * severity))
        thaw(self.nodes[index])

    def restart_redis(self, _, severity):
        self.redis.kill()
        time.sleep(3 * severity)
        self.redis.start()

    def empty_redis(self, *_):
        self.redis.admin.flushall()

    def rewind_redis(self, _, severity):
        """It comes back with older data, as after a failover or from its last dump."""
        self.redis.admin.save()
        time.sleep(0.2 + 2 * severity)
        self.restart_redis(_, 0)
        (self.cluster.directory / "dump.rdb").unlink()

    def _restart(self, index):
        """Tries again as a supervisor would, since a node does not start while a back end is away."""
        deadline = time.monotonic() + RESTART_SECONDS
        while True:
            try:
                self.nodes[index] = self.cluster.join(PORT=str(self.nodes[index].port), **NODE_ENV)
                return
            except RuntimeError:
                if time.monotonic() > deadline:
                    raise


def _name(kind):
    return kind.__name__.replace("_", " ")
