"""Runs the two tenants and prints their tables. It exits with 1 if a target is missed."""

import argparse
import asyncio
import json
import os
import re
import resource
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import aiohttp
import uvloop

from benchmarks import neighbours
from benchmarks.neighbours.client import Client
from benchmarks.neighbours.container import container
from benchmarks.neighbours.greedy import FAILURES, Greedy
from benchmarks.neighbours.quiet import PATIENCE_SECONDS
from benchmarks.neighbours.report import report
from tests.support.loop_disk import LoopDisk
from tests.support.servers import ROOT, Server, free_port

MEMORY, DISK, DESCRIPTORS = 1500 << 20, 2 << 30, 1024
SET_UP_SECONDS = 120


def start_model(name, folder, stack):
    """Each tenant has its own, so that the greedy one's huge replies do not delay the other's deltas."""
    port = free_port()
    argv = ["setpriv", "--pdeathsig", "KILL", sys.executable, "-m", "tests.support.model_server", port]
    model = Server(argv, port, folder, {"PYTHONPATH": str(ROOT)})
    stack.callback(model.kill)
    known = {"id": name, "provider": "test", "api": "anthropic-messages", "api-key-env": "none"}
    return known | {"base-url": model.url, "context-window": 1_000_000}


def start_server(python, folder, disk, stack):
    """With default settings, but for its models and its data directory."""
    in_container = stack.enter_context(container(MEMORY))
    models = [start_model(name, folder, stack) for name in ("quiet", "greedy")]
    (folder / "delphi.yaml").write_text(json.dumps({"pi": {"models": models}}))
    port = free_port()
    argv = [*in_container, "prlimit", f"--nofile={DESCRIPTORS}", python, "-m", "delphi_agent.cli", "serve"]
    server = Server(argv, port, folder, {"PORT": str(port), "PI_DATA_DIR": str(disk.path / "data")})
    stack.callback(server.kill)
    return server


async def phase(server, disk, seconds, greedy=None):
    """Has the quiet tenant work for this long, or until the server dies, and watches the server meanwhile."""
    argv = sys.executable, "-m", "benchmarks.neighbours.quiet", server.url
    quiet = await asyncio.create_subprocess_exec(*argv, stdin=PIPE, stdout=PIPE, cwd=ROOT)
    load = None
    try:
        await quiet.stdout.readline()
        if greedy:  # it goes on until the quiet tenant's last job has ended
            load = asyncio.create_task(greedy.work(seconds + PATIENCE_SECONDS))
        began, peak, least_free = time.monotonic(), 0, disk.free_bytes()
        while time.monotonic() < began + seconds and server.process.poll() is None:
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            if found := re.search(r"VmHWM:\s*(\d+)", status):  # a dying process has none
                peak = int(found[1]) * 1024
            least_free = min(least_free, disk.free_bytes())
            await asyncio.sleep(0.1)
        lasted = time.monotonic() - began
        quiet.stdin.close()
        seen = json.loads(await quiet.stdout.read())
    finally:
        with suppress(ProcessLookupError):
            quiet.kill()
        await quiet.wait()
        if load:
            load.cancel()
            with suppress(asyncio.CancelledError):
                await load
    return SimpleNamespace(
        **seen, seconds=lasted, peak=peak, least_free=least_free, exit_code=server.process.poll(), hangs=False
    )


async def answers(server):
    with suppress(*FAILURES):
        url, timeout = f"{server.url}/actuator/health/liveness", aiohttp.ClientTimeout(total=10)
        async with aiohttp.request("GET", url, timeout=timeout):
            return True
    return False


async def measure(server, disk, seconds):
    client = Client(server.port)
    async with client.http:
        greedy = Greedy(client)
        alone = await phase(server, disk, min(30, seconds / 3))
        try:
            await asyncio.wait_for(greedy.set_up(), SET_UP_SECONDS)
            problems = []
        except FAILURES as error:
            problems = [f"the greedy tenant's set-up failed: {error!r}"]
        beside = await phase(server, disk, seconds, greedy)
    beside.hangs = not await answers(server)  # now that the load has gone
    return problems + report(alone, beside, greedy)


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench neighbours", description=neighbours.__doc__)
    parser.add_argument("--seconds", type=int, default=300, help="how long both tenants work")
    parser.add_argument("--server", default=sys.executable, help="the Python of another installation")
    parser.add_argument("--log", type=Path, help="where to keep the server's log")
    arguments = parser.parse_args()
    if os.geteuid():
        parser.error("it needs root, to mount a disk and to limit memory")
    if arguments.seconds < 1 or not os.access(arguments.server, os.X_OK):
        parser.error("--seconds must be at least 1, and --server the path of a Python")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    for number in signal.SIGTERM, signal.SIGHUP:  # so that everything is cleaned up
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="neighbours-")))
        disk = stack.enter_context(LoopDisk(folder / "disk", DISK))
        server = start_server(os.path.abspath(arguments.server), folder, disk, stack)
        problems = uvloop.run(measure(server, disk, arguments.seconds))
        if arguments.log:
            arguments.log.write_bytes(server.log.read_bytes())
    print("", *(f"Missed: {problem}" for problem in problems), sep="\n")
    print("FAILED" if problems else "Every target is met.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
