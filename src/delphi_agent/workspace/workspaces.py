"""Every session's files. These operations work on snapshots alone, so any node can serve them."""

import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from typing import IO

from delphi_agent.capacity.file_work import in_thread, stream
from delphi_agent.errors import BadRequest, ConfigError, TooLarge, Unavailable
from delphi_agent.settings.schema import Settings
from delphi_agent.workspace.archive import read_archive, write_archive
from delphi_agent.workspace.cache import Directories, Trees
from delphi_agent.workspace.capture import blocks
from delphi_agent.workspace.objects import DirectoryObjects, Objects
from delphi_agent.workspace.packs import SnapshotWriter
from delphi_agent.workspace.restore import FileOwner
from delphi_agent.workspace.tree import (
    BLOCK,
    Entries,
    FileEntry,
    FileInfo,
    SizeCheck,
    Snapshot,
    Tree,
    add_folders,
    shown,
    size_of,
)
from delphi_agent.workspace.working_copy import Workspace

_PROBES = "probe.d"  # no key's folder has a dot
_ARCHIVE_OVERHEAD = 1 << 20


class Workspaces:
    """`key` is a session's internal id. Failures of the objects' back end are raised as `Unavailable`."""

    def __init__(self, settings: Settings, owner: FileOwner) -> None:
        self._settings = settings
        self.name = "directory" if settings.snapshot_dir else "s3"
        self._directories = Directories(settings.workspaces_root, owner)

    async def open(self) -> None:
        try:
            self._objects = await in_thread(self._connect)
        except (Unavailable, OSError) as error:
            names = "PI_WORKSPACE_BUCKET" if self._settings.bucket else "PI_DATA_DIR"
            names += "" if self._settings.snapshot_dir else " and PI_WORKSPACE_S3_*"
            raise ConfigError(f"Snapshots cannot be stored. {error}. Check {names}.") from error
        self._trees = Trees(self._objects)
        try:
            await self._directories.open()
        except OSError as error:
            raise ConfigError(f"PI_WORKSPACES_ROOT cannot be used: {error}") from error

    async def close(self) -> None:
        await self._directories.close()

    async def ping(self) -> None:
        await in_thread(lambda: self._objects.names(_PROBES))

    def checkout(self, key: str, snapshot: str | None, limit: int) -> Workspace:
        return Workspace(self._trees, self._directories, key, snapshot, limit)

    async def listing(self, key: str, snapshot: str | None, after: str = "") -> Iterator[FileInfo]:
        """Sorted by path, from past the path `after`."""
        return await self._trees.listing(key, snapshot, after)

    async def read(self, key: str, snapshot: str | None, path: str) -> tuple[int, AsyncIterator[bytes]]:
        tree = await self._trees.get(key, snapshot)
        entry = tree.content(await in_thread(lambda: tree.find(path, follow_last=True)))
        if entry.kind != "file":
            raise BadRequest(f"{shown(path)} is a folder")
        return entry.size, await stream(self._trees.packs(key).read_file(entry))

    async def put(
        self, key: str, snapshot: str | None, path: str, body: AsyncIterator[bytes], limit: int
    ) -> Snapshot:
        """Makes the folders on the way. A file that is replaced keeps its mode."""
        tree = await self._trees.get(key, snapshot)
        check = SizeCheck(limit)

        def make_room() -> tuple[str, int, Entries]:
            target = tree.resolve(path, follow_last=False)
            old = tree.content(target) if target in tree.entries else None
            if (old and old.kind == "directory") or path.endswith("/"):
                raise BadRequest(f"{shown(path)} is a folder")
            entries = tree.without({target})
            for name in [*entries, target]:
                check.add_path(name)
            add_folders(entries, target, check)
            check.add_bytes(size_of(entries))
            return target, old.mode if old and old.kind == "file" else 0o644, entries

        target, mode, entries = await in_thread(make_room)
        async with self._received(body, check.add_bytes) as file:

            def store(writer: SnapshotWriter) -> Entries:
                size = os.fstat(file.fileno()).st_size
                chunks = writer.add_file(blocks(file.fileno(), size), SizeCheck(limit))
                return entries | {target: FileEntry("file", mode, time.time_ns(), size, "", chunks)}

            return await self._change(key, tree, store)

    async def remove(self, key: str, snapshot: str | None, path: str) -> Snapshot:
        tree = await self._trees.get(key, snapshot)

        def rest(_: SnapshotWriter) -> Entries:
            below = tree.find(path, follow_last=False) + "/"
            return tree.without({name for name in tree.entries if f"{name}/".startswith(below)})

        return await self._change(key, tree, rest)

    async def export(self, key: str, snapshot: str | None) -> AsyncIterator[bytes]:
        return await stream(write_archive(await self._trees.get(key, snapshot), self._trees.packs(key)))

    async def replace(
        self, key: str, snapshot: str | None, archive: AsyncIterator[bytes], limit: int
    ) -> Snapshot:
        tree = await self._trees.get(key, snapshot)
        room = limit + limit // 50 + _ARCHIVE_OVERHEAD  # gzip can make data a little larger

        def count(size: int) -> None:
            nonlocal room
            room -= size
            if room < 0:
                raise TooLarge(f"The archive is larger than the workspace's limit of {limit:,} bytes")

        async with self._received(archive, count) as file:
            return await self._change(key, tree, lambda writer: read_archive(file, writer, limit))

    async def copy(self, source_key: str, target_key: str, snapshots: Iterable[str]) -> None:
        """The same ids then work under `target_key`, whatever becomes of the source."""
        if wanted := set(filter(None, snapshots)):
            source, target = self._trees.packs(source_key), self._trees.packs(target_key)
            await in_thread(lambda: source.copy_to(target, wanted))

    async def delete(self, key: str) -> None:
        self._trees.forget(key)
        self._directories.forget(key)
        await in_thread(self._trees.packs(key).delete)

    def _connect(self) -> Objects:
        objects: Objects
        bucket = self._settings.bucket or ""
        if root := self._settings.snapshot_dir:
            if not bucket:  # a shared folder that is missing may not be mounted
                root.mkdir(parents=True, exist_ok=True)
            objects = DirectoryObjects(root)
        else:
            from delphi_agent.workspace.s3 import S3Objects

            objects = S3Objects(bucket, self._settings)
        # Only a write shows that the credentials will do. Each process has its own folder to write in.
        probe = f"{_PROBES}{secrets.token_hex(8)}"
        objects.put(probe, "probe", b"probe")
        objects.delete(probe, ["probe"])
        return objects

    async def _change(self, key: str, base: Tree, edit: Callable[[SnapshotWriter], Entries]) -> Snapshot:
        def write() -> tuple[Tree, Snapshot]:
            with SnapshotWriter(self._trees.packs(key), base) as writer:
                return writer.commit(edit(writer))

        tree, snapshot = await in_thread(write)
        self._trees.keep(key, tree)
        return snapshot

    @asynccontextmanager
    async def _received(
        self, body: AsyncIterator[bytes], count: Callable[[int], None]
    ) -> AsyncIterator[IO[bytes]]:
        """The body in a temporary file: a slow client holds no thread, and a refusal stores nothing."""
        pending = bytearray()

        def flush() -> None:
            try:
                file.write(pending)
                file.flush()
            except OSError as error:
                raise Unavailable(f"The upload could not be kept: {error.strerror}") from error
            pending.clear()

        file = self._directories.temporary_file()
        try:
            async for data in body:
                count(len(data))
                pending += data
                if len(pending) >= BLOCK:
                    await in_thread(flush)
            await in_thread(flush)
            file.seek(0)
            yield file
        finally:
            await in_thread(file.close)  # freeing a large file takes a while
