"""One scrape for all workers of a host.

Each worker has a socket to the supervisor. The worker that is scraped asks the supervisor, which asks every
worker for its figures and adds them up. The supervisor keeps the last figures of each worker, also after its
death, and all scrapes pass through it. So no counter ever goes backwards.

A message is a line of JSON: a kind, and its content.
"""

import asyncio
import math
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import orjson
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from delphi_agent.errors import Unavailable
from delphi_agent.telemetry import metrics

REPORT_SECONDS = 5  # a worker that is killed loses at most what it counted in this time
WORKER_SECONDS = 1  # after this a scrape uses the worker's last figures
SUPERVISOR_SECONDS = 4
MAX_MESSAGE_BYTES = 16 << 20

# A metric's name, help and type, and its samples, each with a name, labels and a value.
Family = tuple[str, str, str, list[tuple[str, dict[str, str], float]]]
Labels = tuple[tuple[str, str], ...]


def own_figures() -> list[Family]:
    return _figures(metrics.REGISTRY.collect())


def _figures(found: Iterable[Metric]) -> list[Family]:
    return [(m.name, m.documentation, m.type, [sample[:3] for sample in m.samples]) for m in found]


class Sum(Collector):
    """The figures of several workers together."""

    def __init__(self, reports: Iterable[list[Family]]) -> None:
        self._families: dict[tuple[str, str, str], dict[tuple[str, Labels], list[float]]] = {}
        for report in reports:
            for family, help, type, samples in report:
                totals = self._families.setdefault((family, help, type), {})
                for name, labels, value in samples:
                    key = name, tuple(labels.items())
                    totals.setdefault(key, []).append(value)

    def collect(self) -> Iterator[Metric]:
        for family, totals in self._families.items():
            metric = Metric(*family)
            for (name, labels), values in totals.items():
                metric.add_sample(name, dict(labels), _combined(name, dict(labels), values))
            yield metric


def _combined(name: str, labels: dict[str, str], values: list[float]) -> float:
    if name.endswith("_created") or name == "process_start_time_seconds":
        return min(values)
    if metrics.is_host_wide(name, labels.get("budget", "")):
        return values[0]  # the reports come newest first
    return math.fsum(values)  # a plain sum could round down when the order changes


def _send(writer: asyncio.StreamWriter, kind: str, content: Any = None) -> None:
    if not writer.is_closing():
        writer.write(orjson.dumps([kind, content], option=orjson.OPT_APPEND_NEWLINE))


async def _receive(reader: asyncio.StreamReader) -> tuple[str, Any]:
    """The kind is "closed" once the other process has gone."""
    try:
        kind, content = orjson.loads(await reader.readuntil())
    except (asyncio.IncompleteReadError, OSError):
        return "closed", None
    return kind, content


class SupervisorLink:
    """A worker's end. `refresh` sets the gauges that are only read for a scrape."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, refresh: Callable[[], None]
    ) -> None:
        self._reader, self._writer, self._refresh = reader, writer, refresh
        self._scrapes: deque[asyncio.Future[bytes]] = deque()

    @classmethod
    async def open(cls, channel: socket.socket, refresh: Callable[[], None]) -> "SupervisorLink":
        return cls(*await asyncio.open_connection(sock=channel, limit=MAX_MESSAGE_BYTES), refresh)

    async def serve(self) -> None:
        """Returns when the supervisor has died."""
        while (message := await _receive(self._reader))[0] != "closed":
            if message[0] == "report":
                self.report()
            elif not (scrape := self._scrapes.popleft()).done():
                scrape.set_result(message[1].encode())

    def report(self) -> None:
        self._refresh()
        _send(self._writer, "figures", own_figures())

    async def scrape(self) -> bytes:
        # Its own figures alone would look like a reset of every counter.
        failure = Unavailable("The workers' supervisor does not answer.")
        if self._scrapes and self._scrapes[0].cancelled():
            raise failure
        answer: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._scrapes.append(answer)
        _send(self._writer, "scrape")
        try:
            return await asyncio.wait_for(answer, SUPERVISOR_SECONDS)
        except TimeoutError:
            raise failure from None

    async def close(self) -> None:
        self.report()
        self._writer.close()
        with suppress(OSError, TimeoutError):
            await asyncio.wait_for(self._writer.wait_closed(), WORKER_SECONDS)


class _Worker:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self.writer = writer
        self.figures: list[Family] = []
        self.reported_at = 0.0
        self.asked: asyncio.Future[None] | None = None  # done once it has answered, or is late

    def ask(self) -> asyncio.Future[None]:
        """A worker that is stuck is asked, and waited for, only once."""
        if not self.asked:
            self.asked = asked = asyncio.get_running_loop().create_future()
            asked.get_loop().call_later(WORKER_SECONDS, _settle, asked)
            _send(self.writer, "report")
        return self.asked

    def take(self, figures: list[Family]) -> None:
        self.figures, self.reported_at = figures, asyncio.get_running_loop().time()
        if self.asked:
            _settle(self.asked)
        self.asked = None


def _settle(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class HostMetrics:
    """The supervisor's end."""

    def __init__(self) -> None:
        self._workers: list[_Worker] = []
        self._of_the_dead: list[Family] = []

    async def serve(self, channel: socket.socket) -> None:
        """Serves one worker, until it dies."""
        reader, writer = await asyncio.open_connection(sock=channel, limit=MAX_MESSAGE_BYTES)
        worker, scrapes = _Worker(writer), asyncio.Queue[None]()
        self._workers.append(worker)
        answering = asyncio.create_task(self._answer(worker, scrapes))
        try:
            while (message := await _receive(reader))[0] != "closed":
                if message[0] == "figures":
                    worker.take(message[1])
                else:
                    scrapes.put_nowait(None)
        finally:
            answering.cancel()
            writer.close()
            self._workers.remove(worker)
            counted = [family for family in worker.figures if family[2] != "gauge"]
            self._of_the_dead = _figures(Sum([self._of_the_dead, counted]).collect())
            worker.take([])

    async def _answer(self, worker: _Worker, scrapes: asyncio.Queue[None]) -> None:
        while True:
            try:
                await asyncio.wait_for(scrapes.get(), REPORT_SECONDS)
            except TimeoutError:
                worker.ask()
                continue
            count = 1 + scrapes.qsize()  # one round serves all scrapes that have come so far
            for _ in range(count - 1):
                scrapes.get_nowait()
            await asyncio.wait([each.ask() for each in self._workers])
            newest_first = sorted(self._workers, key=lambda each: -each.reported_at)
            text = generate_latest(
                Sum([*(each.figures for each in newest_first), self._of_the_dead])
            ).decode()
            for _ in range(count):
                _send(worker.writer, "scraped", text)
