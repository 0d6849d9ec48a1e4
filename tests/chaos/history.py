"""When each fault struck. The checks ask it whether a fault explains what a client saw."""

import math
import time
from contextlib import contextmanager
from dataclasses import dataclass

LEASE_SECONDS = 2
RECOVERY_SECONDS = 2 * LEASE_SECONDS  # by then, every lease that a fault left behind has run out
NOTICE_SECONDS = 2  # that a node may take to notice that its disk has room again
FULL_DISK = "fill disk", "keep disk full"


@dataclass
class Fault:
    kind: str
    start: float
    end: float = math.inf
    node: int | None = None  # the index of the node, if it struck only one


class History(list):
    """Each question is about the time from `first` to `last`."""

    @contextmanager
    def record(self, kind, node=None):
        self.append(fault := Fault(kind, time.time(), node=node))
        yield
        fault.end = time.time()

    def calm(self):
        return not self.disturbed(time.time(), math.inf)

    def disturbed(self, first, last):
        return bool(self._between(first - RECOVERY_SECONDS, last))

    def disk_was_full(self, first, last):
        return any(fault.kind in FULL_DISK for fault in self._between(first - NOTICE_SECONDS, last))

    def lost_redis(self, first, last):
        return any("redis" in fault.kind for fault in self._between(first, last))

    def struck_node(self, node, first, last):
        return any(fault.node == node for fault in self._between(first, last))

    def _between(self, first, last):
        return [fault for fault in self if fault.start <= last and first <= fault.end]
