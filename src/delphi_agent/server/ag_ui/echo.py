"""What a stream may have to send back to its client: the history and the state that came with the request.

They are seldom needed, and a stream can last long. So they are kept as compressed JSON.
"""

from typing import Any

import orjson
import zstandard
from ag_ui.core import RunAgentInput

from delphi_agent.capacity.pacing import Pace
from delphi_agent.server.ag_ui.messages import conversation

Data = dict[str, Any]

BLOCK_BYTES = 256 << 10


class _Packed:
    """Bytes that are compressed block by block, as they are added."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._rest = bytearray()
        self.full_size = 0

    async def add(self, data: bytes, pace: Pace) -> None:
        self._rest += data
        self.full_size += len(data)
        while len(self._rest) > BLOCK_BYTES:
            await pace.pause()
            block = zstandard.compress(self._rest[:BLOCK_BYTES], 1)
            self._blocks.append(memoryview(block).tobytes())  # a copy, without the compressor's spare room
            del self._rest[:BLOCK_BYTES]
        await pace.pause()

    @property
    def size(self) -> int:
        return sum(map(len, self._blocks)) + len(self._rest)

    def unpack(self) -> bytes:
        return b"".join([*map(zstandard.decompress, self._blocks), self._rest])


class Echo:
    """Call `keep` before use."""

    def __init__(self, input: RunAgentInput) -> None:
        self.ids = {"threadId": input.thread_id, "runId": input.run_id}
        _, reply, after = conversation(input)
        self.reply_id = reply.id if reply else None  # a run that waited goes on with this reply's calls
        self.calls = {call.id for call in reply.tool_calls or ()} if reply else set()
        self.results = {m.tool_call_id for m in after if m.role == "tool"} & self.calls
        # Each message is kept with a comma after it. The reply is kept apart, since calls are added to it.
        self._before, self._reply, self._after, self._state = _Packed(), _Packed(), _Packed(), _Packed()

    async def keep(self, input: RunAgentInput, pace: Pace) -> None:
        part = self._before
        for id, message in {message.id: message for message in input.messages}.items():
            text = orjson.dumps(message.model_dump(by_alias=True, exclude_none=True))
            if id == self.reply_id:
                await self._reply.add(text, pace)
                part = self._after
            else:
                await part.add(text + b",", pace)
        if isinstance(input.state, dict):
            input.state.pop("plan", None)
            if input.state:
                await self._state.add(orjson.dumps(input.state)[1:-1] + b",", pace)

    @property
    def size(self) -> int:
        return sum(part.size for part in (self._before, self._reply, self._after, self._state))

    @property
    def full_size(self) -> int:
        return sum(part.full_size for part in (self._before, self._reply, self._after, self._state))

    def state(self, plan: Data) -> orjson.Fragment:
        return orjson.Fragment(b'{%s"plan":%s}' % (self._state.unpack(), orjson.dumps(plan)))

    def messages(self, new_calls: list[Data], new_messages: list[Data]) -> orjson.Fragment:
        """The history, with more calls in its last reply and more messages at its end."""
        reply = self._reply.unpack()
        if reply and new_calls:
            known = orjson.loads(reply)
            reply = orjson.dumps({**known, "toolCalls": known.get("toolCalls", []) + new_calls})
        parts = [
            self._before.unpack()[:-1],
            reply,
            self._after.unpack()[:-1],
            *map(orjson.dumps, new_messages),
        ]
        return orjson.Fragment(b"[%s]" % b",".join(filter(None, parts)))
