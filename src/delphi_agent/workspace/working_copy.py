"""One run's working copy of a workspace."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from pathlib import Path

from delphi_agent.capacity.file_work import in_thread
from delphi_agent.errors import DelphiError, TooLarge
from delphi_agent.tasks import uninterrupted
from delphi_agent.workspace.capture import Known, capture
from delphi_agent.workspace.directories import Directories, Directory, disk_bytes
from delphi_agent.workspace.packs import Room
from delphi_agent.workspace.restore import restore
from delphi_agent.workspace.tree import Snapshot, Tree
from delphi_agent.workspace.trees import Trees, memory_of

DISK_WAIT_SECONDS = 30

# Opened for each snapshot. It gives the check on the bytes that the snapshot may store.
OpenRoom = Callable[[], AbstractAsyncContextManager[Room | None]]


class SnapshotError(Exception):
    """The files could not be stored or restored. The message gives the cause."""


class WorkspaceFull(SnapshotError):
    """The files are over a limit, and nothing was stored. `revert` lets the session go on."""


class Workspace:
    """Any call may be cancelled: the last snapshot then stays what it was, and the next call carries on."""

    def __init__(
        self,
        trees: Trees,
        directories: Directories,
        key: str,
        snapshot: str | None,
        limit: int,
        open_room: OpenRoom = nullcontext,
        is_scratch: bool = False,
    ) -> None:
        self.lock = asyncio.Lock()  # the runtime holds it from a changing call's start to its commit
        self.limit = limit
        self.owner = directories.owner
        self.disk = directories.disk
        self.disk_share = self.disk.share()  # what the directory takes
        self._memory_share = trees.memory.share()  # what is known of the directory
        self._open_room = open_room
        self._trees = trees
        self._directories = directories
        self._key = key
        self._snapshot = snapshot
        self.is_scratch = is_scratch
        self._closed = False
        self._busy = asyncio.Lock()
        self._directory: Directory | None = None
        self._restored = False  # a directory that is only half restored must never be snapshotted
        self._measured = True  # whether the cache can trust the last snapshot for the directory's size

    async def path(self) -> Path:
        """The directory, restored on first use. Raises `SnapshotError` if that fails."""
        if self._directory and self._restored:
            return self._directory.path
        async with self._busy:
            if self._directory and self._restored:
                return self._directory.path
            return await self._restore()

    async def path_to_read(self) -> Path:
        """Like `path`, but a workspace without files gets no directory just to be looked at."""
        if self._snapshot is None and self._directory is None:
            return self._directories.empty
        return await self.path()

    async def snapshot(self, in_use: bool = False) -> Snapshot:
        """Stores what changed since the last snapshot. `in_use` says that processes may still be writing."""
        async with self._busy:
            directory = self._directory
            if not directory or not self._restored or self.is_scratch:
                return Snapshot(self._snapshot, [])
            self._measured = False
            packs = self._trees.packs(self._key)
            with _translated("stored"):
                if directory.known.tree.id != self._snapshot:
                    directory.known = Known(await self._load_tree(), {})
                async with self._open_room() as room:
                    directory.known, snapshot = await in_thread(
                        lambda: capture(directory.path, directory.known, packs, self.limit, in_use, room)
                    )
            self._snapshot, self._measured = snapshot.id, True
            tree = directory.known.tree
            self.disk_share.resize(disk_bytes(tree))
            if not self._memory_share.try_resize(memory_of(tree)):
                # The run has made more files than it may remember. Its next snapshot waits for the memory.
                directory.known, self._measured = Known(Tree(), {}), False
                self._memory_share.release()
            return snapshot

    async def revert(self) -> None:
        """Puts the directory back to the last snapshot, in place. Stop what writes to it first."""
        async with self._busy:
            if self._directory:
                await self._restore()

    def scratch_copy(self) -> "Workspace":
        """A copy of the last snapshot, made on first use. It is never stored, and is removed on close."""
        return Workspace(
            self._trees, self._directories, self._key, self._snapshot, self.limit, is_scratch=True
        )

    async def close(self) -> None:
        """Gives the directory back to the cache. Nothing may still be writing to it."""
        self._closed = True
        if self._busy.locked():
            await uninterrupted(self._release())
        else:
            await self._release()

    async def _release(self) -> None:
        async with self._busy:
            directory, self._directory = self._directory, None
            self._memory_share.release()
            self.disk_share.release()
            if not directory:
                return
            if self._snapshot and self._restored and self._measured and not self.is_scratch:
                self._trees.keep(self._key, directory.known.tree)
                self._directories.give_back(self._key, directory)
            else:
                self._directories.discard(directory)

    async def _restore(self) -> Path:
        if self._closed:
            raise SnapshotError("The workspace is closed, since its run has ended")
        self._restored = False
        with _translated("restored"):
            if not self._directory and not self.is_scratch:
                self._directory = self._directories.take(self._key)
            is_new = not self._directory
            directory = self._directory = self._directory or self._directories.new()
            if is_new and not self._snapshot:
                await in_thread(lambda: self._directories.create(directory))
            else:
                await self._fill(directory)
        self._restored = self._measured = True
        return directory.path

    async def _fill(self, directory: Directory) -> None:
        tree = directory.known.tree
        there = disk_bytes(tree)
        if tree.id != self._snapshot or not self._memory_share.try_resize(memory_of(tree)):
            tree = await self._load_tree()
        packs, missing = self._trees.packs(self._key), max(0, disk_bytes(tree) - there)

        def fill() -> Known:
            self._directories.create(directory)
            known = restore(directory.path, directory.known, tree, packs, self.owner)
            self.disk.measure()
            return known

        if missing > self.disk_share.room:
            await self._directories.make_room(missing)
        with await self.disk.promise(missing, DISK_WAIT_SECONDS) if missing else nullcontext():
            directory.known = await in_thread(fill)
            self.disk_share.resize(disk_bytes(tree))

    async def _load_tree(self) -> Tree:
        return await self._trees.hold(self._key, self._snapshot, self._memory_share, timeout=None)


@contextmanager
def _translated(action: str) -> Iterator[None]:
    try:
        yield
    except TooLarge as error:
        raise WorkspaceFull(error.message) from error
    except (DelphiError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.message
        raise SnapshotError(f"The workspace could not be {action}: {cause}") from error
