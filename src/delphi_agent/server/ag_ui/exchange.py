"""One AG-UI request, from its body to the stream that answers it."""

from collections.abc import Callable
from contextlib import nullcontext

from fastapi import Request, Response

from delphi_agent.capacity.pacing import Pace
from delphi_agent.runtime.events.streams import Stream
from delphi_agent.runtime.node import Node
from delphi_agent.server.ag_ui.echo import Echo
from delphi_agent.server.ag_ui.inbound import Turn
from delphi_agent.server.ag_ui.outbound import Translator
from delphi_agent.server.ag_ui.reading import read_input
from delphi_agent.server.bodies import parse_body, read_body
from delphi_agent.server.peers import PIECE_BYTES, SMALL_BYTES, Peer, peer_of
from delphi_agent.server.streams import KEEP_ALIVE, EventResponse, body_message
from delphi_agent.tenancy.identity import Caller


async def answer(request: Request, node: Node, caller: Caller, agent: str | None) -> Response:
    body, peer = await read_body(request), peer_of(request.scope)
    with await peer.take_turn() if len(body) > SMALL_BYTES else nullcontext(), Pace() as pace:
        input = await read_input(await parse_body(body, peer, pace), pace)
        echo = Echo(input)
        await echo.keep(input, pace)
        turn = Turn(node, caller, input, agent)
    stream = await turn.start()
    return _Translated(stream, echo, turn.abandoned)


class _Translated(EventResponse):
    """A run's events as AG-UI's."""

    def __init__(self, stream: Stream, echo: Echo, abandoned: list[str]) -> None:
        super().__init__(stream)
        self._echo, self._translator = echo, Translator(echo, abandoned)

    async def _send_all(self, peer: Peer) -> None:
        more, peer.wait_seconds = True, None  # it is too late for a refusal
        while more:
            self._hold_own_memory(peer)
            events = await self._stream.read()
            more, pending = not self._stream.done, b""
            for frame in self._translator.encode(events, last=not more):
                pending += frame if isinstance(frame, bytes) else await self._snapshot(peer, frame)
                if len(pending) > PIECE_BYTES:
                    await peer.send(body_message(pending))
                    pending = b""
            del events
            await peer.send(body_message(pending or KEEP_ALIVE, more))

    def _hold_own_memory(self, peer: Peer) -> None:
        peer.hold(self._translator.size if self._translator.size > SMALL_BYTES else 0)

    async def _snapshot(self, peer: Peer, make: Callable[[], bytes]) -> bytes:
        if self._echo.full_size <= SMALL_BYTES:
            return make()
        await peer.reserve(self._translator.size + self._echo.full_size)
        with await peer.take_turn(), Pace() as pace:
            await pace.rest()
            return make()
