"""Every session's files. These operations work on snapshots alone, so any node can serve them."""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

from delphi_agent.capacity.budget import WAIT_SECONDS
from delphi_agent.capacity.disk import Disk
from delphi_agent.capacity.file_work import in_thread, stream
from delphi_agent.capacity.plan import Capacity, measure_capacity
from delphi_agent.errors import BadRequest, ConfigError, DiskFull, TooLarge, Unavailable
from delphi_agent.settings.schema import Settings
from delphi_agent.workspace.archive import read_archive, write_archive
from delphi_agent.workspace.capture import blocks
from delphi_agent.workspace.directories import Directories
from delphi_agent.workspace.objects import DirectoryObjects, Objects
from delphi_agent.workspace.paced import paced
from delphi_agent.workspace.packs import Room, SnapshotWriter
from delphi_agent.workspace.restore import FileOwner
from delphi_agent.workspace.tree import (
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
from delphi_agent.workspace.trees import Trees
from delphi_agent.workspace.uploads import received
from delphi_agent.workspace.working_copy import OpenRoom, Workspace

MEASURE_SECONDS = 0.25
_PROBES = "probe.d"  # no key's folder has a dot
_ARCHIVE_OVERHEAD = 1 << 20


class Workspaces:
    """`key` is a session's internal id, and `room` the check on how much a change may store.

    Failures of the objects' back end are raised as `Unavailable`.
    """

    def __init__(self, settings: Settings, owner: FileOwner, capacity: Capacity | None = None) -> None:
        self._settings, self._capacity = settings, capacity or measure_capacity()
        self.snapshot_disk: Disk | None = None  # None if the snapshots are in S3
        self.name = "directory" if settings.snapshot_dir else "s3"
        self._directories = Directories(settings.workspaces_root, owner, self._capacity.cache_bytes)

    async def open(self) -> None:
        try:
            self._objects = await in_thread(self._connect)
        except (Unavailable, OSError) as error:
            names = "PI_WORKSPACE_BUCKET" if self._settings.bucket else "PI_DATA_DIR"
            names += "" if self._settings.snapshot_dir else " and PI_WORKSPACE_S3_*"
            raise ConfigError(f"Snapshots cannot be stored. {error}. Check {names}.") from error
        self._trees = Trees(self._objects, self._capacity.memory, self._capacity.cache_bytes)
        try:
            await self._directories.open()
        except OSError as error:
            raise ConfigError(f"PI_WORKSPACES_ROOT cannot be used: {error}") from error
        if root := self._settings.snapshot_dir:
            self.snapshot_disk = await in_thread(lambda: self._disk_of(root))

    async def close(self) -> None:
        await self._directories.close()

    async def ping(self) -> None:
        await asyncio.to_thread(self._objects.names, _PROBES)  # a probe that gives up must not wait for it

    async def watch_disks(self) -> None:
        """One round of measuring the disks. Idle directories give way if theirs is getting full."""
        await asyncio.sleep(MEASURE_SECONDS)
        await self._directories.make_room()
        if self.snapshot_disk and self.snapshot_disk is not self._directories.disk:
            await in_thread(self.snapshot_disk.measure)

    def checkout(
        self, key: str, snapshot: str | None, limit: int, open_room: OpenRoom = nullcontext
    ) -> Workspace:
        return Workspace(self._trees, self._directories, key, snapshot, limit, open_room)

    async def listing(self, key: str, snapshot: str | None, after: str = "") -> Iterator[FileInfo]:
        """Sorted by path, from past the path `after`."""
        return await self._trees.listing(key, snapshot, after)

    async def existing(self, key: str, snapshot: str | None, names: Iterable[str]) -> list[str]:
        """Those of the names that are at the top of the workspace."""
        tree = await self._trees.get(key, snapshot)
        return [name for name in names if name in tree.entries]

    async def read(self, key: str, snapshot: str | None, path: str) -> tuple[int, AsyncIterator[bytes]]:
        entry = await self.find_file(key, snapshot, path)
        return entry.size, await self.read_file(key, entry)

    async def find_file(self, key: str, snapshot: str | None, path: str) -> FileEntry:
        tree = await self._trees.get(key, snapshot)
        entry = tree.content(await in_thread(lambda: tree.find(path, follow_last=True)))
        if entry.kind != "file":
            raise BadRequest(f"{shown(path)} is a folder")
        return entry

    async def read_file(self, key: str, entry: FileEntry) -> AsyncIterator[bytes]:
        return await stream(self._trees.packs(key).read_file(entry))

    async def put(
        self,
        key: str,
        snapshot: str | None,
        path: str,
        body: AsyncIterator[bytes],
        limit: int,
        room: Room | None = None,
    ) -> Snapshot:
        """Makes the folders on the way. A file that is replaced keeps its mode."""
        check = SizeCheck(limit)

        def make_place() -> tuple[str, int, Entries]:
            target = tree.resolve(path, follow_last=False)
            old = tree.content(target) if target in tree.entries else None
            if (old and old.kind == "directory") or path.endswith("/"):
                raise BadRequest(f"{shown(path)} is a folder")
            entries = tree.without({target})
            for name in paced([*entries, target]):
                check.add_path(name)
            add_folders(entries, target, check)
            check.add_bytes(size_of(entries))
            return target, old.mode if old and old.kind == "file" else 0o644, entries

        def store(writer: SnapshotWriter) -> Entries:
            size = os.fstat(file.fileno()).st_size
            chunks = writer.add_file(blocks(file.fileno(), size), SizeCheck(limit), target, size)
            entries[target] = FileEntry("file", mode, time.time_ns(), size, "", chunks)
            return entries

        async with self._holding(key, snapshot) as tree:
            target, mode, entries = await in_thread(make_place)
            async with received(self._directories, body, check.add_bytes) as file:
                return await self._change(key, tree, store, room)

    async def remove(self, key: str, snapshot: str | None, path: str) -> Snapshot:
        def rest(_: SnapshotWriter) -> Entries:
            below = tree.find(path, follow_last=False) + "/"
            return tree.without({name for name in paced(tree.entries) if f"{name}/".startswith(below)})

        async with self._holding(key, snapshot) as tree:
            return await self._change(key, tree, rest)

    async def export(self, key: str, snapshot: str | None) -> AsyncIterator[bytes]:
        async def pieces() -> AsyncIterator[bytes]:
            async with self._holding(key, snapshot) as tree:
                archive = await stream(write_archive(tree, self._trees.packs(key)))
                yield b""
                async for piece in archive:
                    yield piece

        # Once a generator has begun, it gives its memory back even if nobody ever reads it.
        await anext(download := pieces())
        return download

    async def replace(
        self,
        key: str,
        snapshot: str | None,
        archive: AsyncIterator[bytes],
        limit: int,
        room: Room | None = None,
    ) -> Snapshot:
        left = limit + limit // 50 + _ARCHIVE_OVERHEAD  # gzip can make data a little larger

        def count(size: int) -> None:
            nonlocal left
            left -= size
            if left < 0:
                raise TooLarge(f"The archive is larger than the workspace's limit of {limit:,} bytes")

        def unpack(writer: SnapshotWriter) -> Entries:
            file.seek(0)
            return read_archive(file, writer, limit)

        async with received(self._directories, archive, count) as file, self._holding(key, snapshot) as tree:
            return await self._change(key, tree, unpack, room)

    async def copy(
        self, source_key: str, target_key: str, snapshots: Iterable[str], room: Room | None = None
    ) -> int:
        """The same ids then work under `target_key`, whatever becomes of the source. Returns the bytes."""
        if not (wanted := set(filter(None, snapshots))):
            return 0
        source, target = self._trees.packs(source_key), self._trees.packs(target_key)
        return await in_thread(lambda: source.copy_to(target, wanted, room))

    async def stored_bytes(self, key: str) -> int:
        return await in_thread(self._trees.packs(key).stored_bytes)

    async def objects_of(self, key: str) -> list[str]:
        return await in_thread(lambda: self._objects.names(self._trees.packs(key).folder))

    async def delete_unneeded(self, key: str, objects: Collection[str], snapshots: Sequence[str]) -> None:
        """Deletes those of the objects that the snapshots do not need."""
        self._trees.forget(key)
        await in_thread(lambda: self._trees.packs(key).keep_only(snapshots, among=objects))
        await self._measure_snapshot_disk()

    async def repack(self, key: str, snapshots: Sequence[str]) -> dict[str, str]:
        """See `Packs.repack`. It frees more than it writes, so only a disk that is nearly full refuses it."""
        disk, written = self.snapshot_disk, 0

        def room(total: int) -> None:
            nonlocal written
            if disk:
                disk.measure()
                if total - written > disk.free:
                    raise DiskFull("The disk has no room to repack the files.")
            written = total

        return await in_thread(lambda: self._trees.packs(key).repack(snapshots, room))

    async def delete(self, key: str) -> None:
        self._trees.forget(key)
        removal = self._directories.forget(key)
        await in_thread(self._trees.packs(key).delete)
        if removal:
            await asyncio.wait([removal])
        await self._measure_snapshot_disk()

    async def _measure_snapshot_disk(self) -> None:
        """So that the very next request may use the space that was freed."""
        if self.snapshot_disk:
            await in_thread(self.snapshot_disk.measure)

    def _disk_of(self, root: Path) -> Disk:
        if root.stat().st_dev == self._settings.workspaces_root.stat().st_dev:
            return self._directories.disk
        return Disk("snapshot_disk", root)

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
        with suppress(DiskFull):  # the server must start on a full disk, so that it can delete
            objects.put(probe, "probe", b"probe")
        objects.delete(probe, ["probe"])
        return objects

    @asynccontextmanager
    async def _holding(self, key: str, snapshot: str | None) -> AsyncIterator[Tree]:
        with self._trees.memory.share() as share:
            yield await self._trees.hold(key, snapshot, share, WAIT_SECONDS)

    async def _change(
        self, key: str, base: Tree, edit: Callable[[SnapshotWriter], Entries], room: Room | None = None
    ) -> Snapshot:
        def write() -> tuple[Tree, Snapshot]:
            with SnapshotWriter(self._trees.packs(key), base, room) as writer:
                return writer.commit(edit(writer))

        tree, snapshot = await in_thread(write)
        self._trees.keep(key, tree)
        return snapshot
