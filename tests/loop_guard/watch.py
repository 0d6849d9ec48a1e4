"""Watches each event loop on which a node serves, and notices when the product computes on it for long.

It counts the processor time of the loop's own thread, which a busy machine does not stretch.
"""

import asyncio
import gc
import os
import sys
import threading
import time
from contextlib import contextmanager

from tests.loop_guard import faults

LIMIT_VARIABLE = "DELPHI_TESTS_LOOP_SECONDS"
LIMIT_SECONDS = float(os.environ.get(LIMIT_VARIABLE, 0.25))
SAMPLE_SECONDS = 0.01

_watches = {}  # by loop


def is_watched(running_loop=asyncio._get_running_loop, watches=_watches):
    """The defaults keep it working while the interpreter shuts down and flushes its files."""
    return running_loop() in watches


@contextmanager
def serving():
    """Guards the running loop for as long as any such block is open on it."""
    loop = asyncio.get_running_loop()
    watch = _watches.get(loop) or _Watch(loop)
    _watches[loop] = watch
    watch.users += 1
    try:
        yield
    finally:
        watch.users -= 1
        if not watch.users:
            del _watches[loop]
            watch.stop()


def install():
    from delphi_agent.runtime.node import Node

    start, stop = Node.start, Node.stop

    async def start_and_watch(node):
        await start(node)
        node.guard = serving()
        node.guard.__enter__()

    async def stop_watching(node):
        if guard := vars(node).pop("guard", None):
            guard.__exit__(None, None, None)
        await stop(node)

    Node.start, Node.stop = start_and_watch, stop_watching
    gc.callbacks.append(_skip_collection)


def _skip_collection(phase, info):
    """A full collection takes as long as the test process is large, whoever happens to set it off."""
    if info["generation"] == 2 and (watch := _watches.get(asyncio._get_running_loop())):
        watch.counted_until = time.thread_time() if phase == "stop" else float("inf")


class _Watch:
    """The loop marks each of its turns, and a thread samples the loop's stack in between."""

    def __init__(self, loop):
        self.users = 0
        self.counted_until = time.thread_time()
        self._loop, self._thread = loop, threading.get_ident()
        self._clock = time.pthread_getcpuclockid(self._thread)
        self._samples = []  # seconds and stack, since the loop's last turn
        self._stopped = False
        self._turn()
        threading.Thread(target=self._sample, name="loop guard", daemon=True).start()

    def stop(self):
        self._stopped = True
        self._timer.cancel()

    def _turn(self):
        self._samples, self.counted_until = [], time.thread_time()
        self._timer = self._loop.call_later(SAMPLE_SECONDS / 2, self._turn)

    def _sample(self):
        while not self._stopped and (frame := sys._current_frames().get(self._thread)):
            samples, now = self._samples, time.clock_gettime(self._clock)
            if (seconds := now - self.counted_until) > 0:
                self.counted_until = now
                if faults.culprit(frame):
                    samples.append((seconds, faults.stack_of(frame)))
            if (total := sum(seconds for seconds, _ in samples)) > LIMIT_SECONDS:
                _, stack = max(samples, key=lambda sample: sample[0])
                faults.report(f"{total:.2f} s or more of computing without a pause", stack)
                samples.clear()
            del frame  # or its variables would outlive their function
            time.sleep(SAMPLE_SECONDS)
