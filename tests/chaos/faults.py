"""The faults. Those of nodes and those of Redis strike independently, so they also overlap."""

import signal
import time
from concurrent.futures import wait

from tests.support.api import pool
from tests.support.cluster import freeze, thaw

LEASE_SECONDS = 2
NODE_ENV = {"PI_CLUSTER_LEASE_TTL_MS": str(LEASE_SECONDS * 1000)}


class Faults:
    def __init__(self, cluster, random, count):
        self.cluster, self.redis = cluster, cluster.redis
        self.nodes = cluster.join_many(3, **NODE_ENV)
        self.stopped, self._striking = False, []
        self.history = []  # [start, end, kind]; the end is None while the fault lasts
        of_nodes = [self.kill_node, self.freeze_node, self.kill_node, self.freeze_node, self.drain_node]
        of_redis = [self.restart_redis, self.empty_redis, self.rewind_redis]
        kinds = [*of_nodes[:2], *of_redis[:2], *of_nodes[2:], *of_redis[2:]]
        kinds = (kinds * count)[:count]
        random.shuffle(kinds)
        plan = [(random.uniform(0, 0.9), kind, random.randrange(3), random.random()) for kind in kinds]
        plan.sort(key=lambda fault: fault[0])
        self._plans = [[fault for fault in plan if fault[1] in group] for group in (of_nodes, of_redis)]

    def strike(self, progress):
        """Starts each fault once the share of the runs that `progress` gives has reached it."""

        def follow(plan):
            for due, kind, index, severity in plan:
                time.sleep(0.5 + severity)
                while progress() < due and not self.stopped:
                    time.sleep(0.05)
                if self.stopped:
                    return
                self.history.append(entry := [time.time(), None, kind.__name__.replace("_", " ")])
                kind(index, severity)
                entry[1] = time.time()

        self._striking = [pool.submit(follow, plan) for plan in self._plans]
        return self._striking

    def calm(self):
        """Whether every lease that a fault may have left behind has run out."""
        return all(end and end < time.time() - 2 * LEASE_SECONDS for _, end, _ in self.history)

    def lost_redis_between(self, first, last):
        return any("redis" in kind and start <= last and first <= end for start, end, kind in self.history)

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
        assert self.nodes[index].process.wait(120) == 0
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
        """Tries again as a supervisor would, since a node does not start while Redis is away."""
        for attempts_left in reversed(range(10)):
            try:
                self.nodes[index] = self.cluster.join(PORT=str(self.nodes[index].port), **NODE_ENV)
                return
            except RuntimeError:
                if not attempts_left:
                    raise
