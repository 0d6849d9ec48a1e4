"""Makes an image fit to send to a model. A provider that refuses one would refuse the whole session.

The server decodes no image itself. It starts image_helper.py for each, with memory from the node's budget.
"""

import asyncio
import base64
import re
import select
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary, WeakValueDictionary

from delphi_agent.capacity.budget import Budget, current_tenant
from delphi_agent.capacity.file_work import checkpoint, in_thread
from delphi_agent.capacity.helpers import start_helper
from delphi_agent.capacity.plan import MB
from delphi_agent.errors import Unavailable
from delphi_agent.llm.messages import Image
from delphi_agent.tools.image_helper import MAX_CPU_SECONDS, OUT_OF_MEMORY, REFUSED

MAX_IMAGE_BYTES = 32 << 20
BASE64_PIECE = 128 << 10
FIRST_MEMORY = 64 * MB  # enough for most screenshots and photographs
TOOL_WAIT_SECONDS = 30.0

_SIGNATURE = re.compile(
    rb"(?P<jpeg>\xff\xd8\xff)|(?P<png>\x89PNG\r\n\x1a\n)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)"
    rb"|(?P<bmp>BM.{12}[\x0c-\x7c]\0\0\0)",
    re.DOTALL,
)
_PROGRAM = "from delphi_agent.tools.image_helper import main; main({kind!r}, {memory})"
# A tenant's images take turns, so that they leave threads for its other file work.
_turns: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Lock] = WeakValueDictionary()
_budgets: WeakKeyDictionary[asyncio.AbstractEventLoop, Budget] = WeakKeyDictionary()


def limit_image_memory(memory: Budget) -> None:
    """Sets the budget for the images of this event loop. A node calls it when it starts."""
    _budgets[asyncio.get_running_loop()] = memory


def image_format(data: bytes) -> str | None:
    """The format that the first 18 bytes announce, if it is one that we read."""
    found = _SIGNATURE.match(data)
    return found.lastgroup if found else None


async def load_image(read: Callable[[], bytes], timeout: float = TOOL_WAIT_SECONDS) -> Image:
    """Raises ValueError with the cause if the image is refused, and DelphiError if the node is too busy.

    The helper gets little memory at first, and three times as much each time that it runs out. So a small
    image fits beside another tenant's large one. `read` is called for each try, so waiting takes no memory.
    """
    loop = asyncio.get_running_loop()
    if loop not in _budgets:  # the tools are used without a node
        limit_image_memory(Budget("image_memory", 4 * FIRST_MEMORY, "memory for images"))
    budget = _budgets[loop]
    most = budget.largest_share
    async with _turns.setdefault((loop, current_tenant.get()), asyncio.Lock()):
        memory = min(FIRST_MEMORY, most)
        while True:
            with await budget.take(memory, timeout):
                if image := await in_thread(partial(_fit, read, memory)):
                    return image
            if memory == most:
                raise ValueError(
                    f"decoding the image takes more than the {most // MB} MB of memory that this server has "
                    "for one. Scale it down, or save it as a baseline JPEG"
                )
            memory = min(3 * memory, most)


def decode_base64(text: str) -> bytes:
    """Ignores white space, and raises ValueError. It works in pieces, to let other threads run between."""
    data, rest = bytearray(), ""
    for start in range(0, len(text), BASE64_PIECE):
        checkpoint()
        piece = rest + "".join(text[start : start + BASE64_PIECE].split())
        whole = len(piece) - len(piece) % 4
        data += base64.b64decode(piece[:whole], validate=True)
        rest = piece[whole:]
    return bytes(data + base64.b64decode(rest, validate=True))


def _fit(read: Callable[[], bytes], memory: int) -> Image | None:
    """None if it takes more than `memory`."""
    data = read()
    kind = image_format(data)
    if not kind:
        raise ValueError("it is not a JPEG, PNG, GIF, WebP or BMP image")
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"the image is larger than {MAX_IMAGE_BYTES >> 20} MiB")
    status, output = _run_helper(data, kind, memory - len(data))  # the server's copy counts too
    if status == 0:
        return Image(media_type=f"image/{image_format(output)}", data=base64.b64encode(output).decode())
    if status == REFUSED:
        raise ValueError(output.decode())
    if status == -signal.SIGXCPU:
        raise ValueError(f"decoding the image takes more than {MAX_CPU_SECONDS} s of processor time")
    if status in (OUT_OF_MEMORY, -signal.SIGSEGV, -signal.SIGABRT):  # some C code crashes when it runs out
        return None
    raise Unavailable(f"The process that decodes images ended with status {status}. Try again.")


def _run_helper(data: bytes, kind: str, memory: int) -> tuple[int, bytes]:
    """Its exit status and its output. Cancelling the job kills it."""
    helper = start_helper(_PROGRAM.format(kind=kind, memory=memory), "decodes images")
    assert helper.stdin
    assert helper.stdout
    with helper:
        try:
            with suppress(BrokenPipeError), helper.stdin:  # if it has ended, its status says why
                helper.stdin.write(data)
            answer = select.poll()
            answer.register(helper.stdout, select.POLLIN)
            while not answer.poll(50):  # milliseconds
                checkpoint()
            output = helper.stdout.read()
            return helper.wait(), output
        finally:
            helper.kill()
