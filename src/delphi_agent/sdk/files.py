"""A session's workspace. Large content is streamed, so its size does not show in memory."""

import stat
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path
from secrets import token_hex
from urllib.parse import quote

import anyio

from delphi_agent.protocol.views import EntryView
from delphi_agent.sdk.api import Api
from delphi_agent.workspace.tree import FileInfo

Content = str | bytes | Path | AsyncIterable[bytes]  # a str is the text itself, and a Path a local file

CHUNK = 1 << 20
STORING_SECONDS = 600  # a server is silent while it stores an upload


class Files:
    """`at` is an entry's id, for the files as they were there. A change gives the entry that records it."""

    def __init__(self, api: Api, session_path: str) -> None:
        self._api, self._base = api, session_path
        self._archive = f"{session_path}/workspace.tar.gz"

    async def list(self, *, at: str | None = None) -> list[FileInfo]:
        return await self._api.many(FileInfo, f"{self._base}/files", {"entryId": at})

    async def read(self, path: str, *, at: str | None = None) -> bytes:
        return (await self._api.fetch("GET", self._file(path), {"entryId": at}))[0]

    async def stream(self, path: str, *, at: str | None = None) -> AsyncIterator[bytes]:
        async with self._api.open("GET", self._file(path), {"entryId": at}) as response:
            async for chunk in response.chunks:
                yield chunk

    async def download(self, path: str, to: str | Path, *, at: str | None = None) -> None:
        await self._save(self._file(path), Path(to), at)

    async def write(self, path: str, content: Content) -> EntryView:
        return await self._put(self._file(path), content)

    async def delete(self, path: str) -> None:
        """A file, or a folder with all in it."""
        await self._api.fetch("DELETE", self._file(path), done_if="not_found")

    async def download_archive(self, to: str | Path, *, at: str | None = None) -> None:
        """The whole workspace, as tar.gz."""
        await self._save(self._archive, Path(to), at)

    async def upload_archive(self, archive: bytes | Path | AsyncIterable[bytes]) -> EntryView:
        """Replaces the whole workspace with what a tar.gz holds."""
        return await self._put(self._archive, archive)

    def _file(self, path: str) -> str:
        return f"{self._base}/files/{quote(path)}"

    async def _save(self, route: str, to: Path, at: str | None) -> None:
        partial = anyio.Path(to.with_name(f".{token_hex(8)}.part"))  # a failure leaves what was there

        async def attempt() -> None:
            async with (
                await partial.open("wb") as file,
                self._api.open("GET", route, {"entryId": at}) as response,
            ):
                async for chunk in response.chunks:
                    await file.write(chunk)

        try:
            await self._api.patiently(attempt)
            await partial.replace(to)
        finally:
            await partial.unlink(missing_ok=True)

    async def _put(self, route: str, content: Content) -> EntryView:
        source = content.encode() if isinstance(content, str) else content
        size = await _size(source)
        headers = {} if size is None else {"content-length": str(size)}

        async def attempt() -> EntryView:
            failures: list[Exception] = []
            body = _chunks(source, size, failures)
            try:
                async with self._api.open("PUT", route, None, body, headers, STORING_SECONDS) as response:
                    return EntryView.model_validate_json(await response.read())
            finally:
                if failures:  # a transport reports them as a broken connection
                    raise failures[0]

        entry = await (attempt() if size is None else self._api.patiently(attempt))
        assert entry
        return entry


async def _size(source: bytes | Path | AsyncIterable[bytes]) -> int | None:
    """None for what can be read only once."""
    if isinstance(source, Path):
        found = await anyio.Path(source).stat()
        return found.st_size if stat.S_ISREG(found.st_mode) else None
    return len(source) if isinstance(source, bytes) else None


async def _chunks(
    source: bytes | Path | AsyncIterable[bytes], size: int | None, failures: list[Exception]
) -> AsyncIterator[bytes]:
    try:
        if isinstance(source, bytes):
            for start in range(0, len(source), CHUNK):
                yield source[start : start + CHUNK]
        elif isinstance(source, Path):
            sent = 0
            async with await anyio.open_file(source, "rb") as file:
                while chunk := await file.read(CHUNK):
                    if size is not None and sent + len(chunk) > size:
                        chunk = chunk[: size - sent]  # it has grown: send it as it was
                    sent += len(chunk)
                    yield chunk
                    if sent == size:
                        break
            if size is not None and sent < size:
                raise OSError(f"{source} shrank while it was being sent.")
        else:
            async for chunk in source:
                yield chunk
    except Exception as error:
        failures.append(error)
        raise
