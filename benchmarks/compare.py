"""Puts the same work through Delphi, its peers and a bare relay, one after the other.

Needs Linux, two idle cores, and redis-server for delphi-redis. The model and the load share core 0.
"""

import argparse
import os
import resource
import statistics
import tempfile
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.chart import chart
from benchmarks.targets import TARGETS
from benchmarks.workloads import WORKLOADS, Load
from tests.support.servers import start_model


async def measure(name, work):
    start, ask = TARGETS[name]
    with tempfile.TemporaryDirectory() as cwd:
        model, servers = start_model(cwd, cpu=0), []
        try:
            servers = start(cwd, model)
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
            async with aiohttp.ClientSession(connector=connector) as http:
                return await getattr(Load(http, servers, ask), work)()
        finally:
            for server in [*servers, model]:
                server.kill()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{work:9}{text}" for work, text in WORKLOADS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("targets", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--work", default=",".join(WORKLOADS))
    parser.add_argument(
        "--repeat", type=int, default=1, help="take the median of this many, except for streams"
    )
    parser.add_argument("--chart", type=Path, help="write an SVG here")
    arguments = parser.parse_args()
    works = arguments.work.split(",")
    if unknown := (set(arguments.targets) - set(TARGETS)) | (set(works) - set(WORKLOADS)):
        parser.error(f"unknown: {', '.join(unknown)}")
    os.sched_setaffinity(0, {0})
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print(f"| target | {' | '.join(works)} |\n|---|{'---|' * len(works)}")
    results = {}
    for name in arguments.targets:
        results[name] = row = {}
        for work in works:
            times = 1 if work == "streams" else arguments.repeat
            row[work] = round(statistics.median(uvloop.run(measure(name, work)) for _ in range(times)), 1)
        print(f"| {name} | {' | '.join(map(str, row.values()))} |", flush=True)
    if arguments.chart:
        arguments.chart.write_text(chart(results))


if __name__ == "__main__":
    main()
