"""The worker processes. They start on demand, and one that was killed is replaced at the next request."""

import atexit
import os
import signal
import subprocess
from contextlib import suppress

import orjson

from delphi_agent.capacity.helpers import start_helper
from delphi_agent.errors import Unavailable

MAX_CPU_SECONDS = 0.5  # for one request
MOST_WORKERS = 2

# The signals for too much processor time, memory and stack.
_PAST_A_LIMIT = (-signal.SIGPROF, -signal.SIGABRT, -signal.SIGSEGV)
_TOO_COSTLY = (
    f"checking takes too long (the limit is {MAX_CPU_SECONDS} s of processor time): "
    "the schema is too complex or the value too large"
)

Worker = subprocess.Popen[bytes]
_idle: list[Worker] = []


def ask(request: bytes) -> bytes:
    """Blocks until a worker has answered. Raises Unavailable if none can run."""
    worker = None
    with suppress(IndexError):
        worker = _idle.pop()
    answer = _exchange(worker, request) if worker else None
    # A used worker may have died while idle, or have filled its memory with other callers' schemas.
    if not worker or (not answer and worker.returncode != -signal.SIGPROF):
        worker = _start()
        answer = _exchange(worker, request)
    if answer:
        return answer
    if worker.returncode in _PAST_A_LIMIT:
        return orjson.dumps({"fault": _TOO_COSTLY})
    raise Unavailable(f"The process that checks schemas ended with status {worker.returncode}. Try again.")


def _exchange(worker: Worker, request: bytes) -> bytes | None:
    """None if the worker has ended."""
    assert worker.stdin
    assert worker.stdout
    answer = b""
    with suppress(BrokenPipeError):
        worker.stdin.write(request)
        worker.stdin.flush()
        answer = worker.stdout.readline()
    whole = answer.endswith(b"\n")
    if whole and len(_idle) < MOST_WORKERS:
        _idle.append(worker)
    else:
        _stop(worker)
    return answer if whole else None


def _start() -> Worker:
    program = f"from delphi_agent.schemas.worker import serve; serve({MAX_CPU_SECONDS})"
    return start_helper(program, "checks schemas")


def _stop(worker: Worker) -> None:
    """A worker ends when its pipes close, which leaving `with` does."""
    with suppress(BrokenPipeError), worker:
        pass


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle[-1].kill()  # a forked copy of this process could keep its pipes open
        _stop(_idle.pop())


os.register_at_fork(after_in_child=_idle.clear)  # two processes must not talk to one worker
