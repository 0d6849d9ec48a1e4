"""The faults of the disk and of the store. Each lasts the seconds that it is given."""

import itertools
import sqlite3
import time
from contextlib import closing

# Against the lease of 2 s and the store's timeout of 5 s: under both, between them, and over both.
SHORT, MEDIUM, LONG = (0.5, 1.5), (2.5, 4.5), (6, 9)


class StoreFaults:
    """`disk` holds the data directory and the workspaces of all nodes."""

    def __init__(self, cluster, disk):
        self._cluster, self._disk, self._data = cluster, disk, disk.path / "data"
        cluster.env["PI_DATA_DIR"] = str(self._data)

    def choose(self, random, count):
        """That many faults, each with its seconds. The first four already hold a pause of each length."""
        if "MONGODB_URI" in self._cluster.env:
            pause, other = self.pause_mongodb, self.freeze_disk
        else:
            pause, other = self.freeze_disk, self.lock_sqlite
        kinds = [
            *((self.fill_disk, MEDIUM), (pause, LONG), (other, MEDIUM), (pause, SHORT)),
            *((self.keep_disk_full, LONG), (other, LONG), (pause, MEDIUM), (other, SHORT)),
        ]
        chosen = itertools.islice(itertools.cycle(kinds), count)
        return [(kind, random.uniform(*length)) for kind, length in chosen]

    def fill_disk(self, seconds):
        """Once, so that the nodes can use whatever they free."""
        self._disk.fill()
        time.sleep(seconds)
        self._disk.free()

    def keep_disk_full(self, seconds):
        """As a runaway log does, it also takes whatever the nodes free."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._disk.fill()
            time.sleep(0.05)
        self._disk.free()

    def freeze_disk(self, seconds):
        self._disk.freeze(seconds)

    def lock_sqlite(self, seconds):
        with closing(sqlite3.connect(self._data / "delphi.db", timeout=60, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            time.sleep(seconds)

    def pause_mongodb(self, seconds):
        """It pauses the cluster's own relay, since others may be using the server behind it."""
        self._cluster.mongodb.pause()
        time.sleep(seconds)
        self._cluster.mongodb.restore()
