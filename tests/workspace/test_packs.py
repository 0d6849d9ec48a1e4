"""What snapshots store, and how that space is limited and given back."""

import gc
import io
import itertools
import os
import random
import subprocess
import tracemalloc

import pytest
import zstandard

from delphi_agent.errors import StorageFull, TooLarge, Unavailable
from delphi_agent.workspace import paced, reader, tree
from delphi_agent.workspace import packs as packs_module
from delphi_agent.workspace.archive import read_archive, write_archive
from delphi_agent.workspace.capture import Known, capture
from delphi_agent.workspace.chunks import decompress, digest_of
from delphi_agent.workspace.objects import DirectoryObjects
from delphi_agent.workspace.packs import Packs, SnapshotWriter
from delphi_agent.workspace.restore import restore
from delphi_agent.workspace.s3 import S3Objects
from delphi_agent.workspace.tree import Chunk, Snapshot, Tree
from tests.support.workspaces import LIMIT, describe, settings_in
from tests.workspace.format_1 import write_format_1

both_stores = pytest.mark.parametrize("packs", ["directory", "s3"], indirect=True)


@pytest.fixture
def packs(request, tmp_path, key):
    if getattr(request, "param", None) == "s3":
        settings = settings_in(tmp_path, request.getfixturevalue("s3"))
        packs = Packs(S3Objects(settings.bucket, settings), key)
    else:
        packs = Packs(DirectoryObjects(tmp_path), key)
    yield packs
    packs.delete()


class Folder:
    """A directory restored from a snapshot. It trusts no stamp, so each capture reads every file again."""

    def __init__(self, root, packs, snapshot=None):
        self.root, self.packs = root, packs
        self.tree = packs.load(snapshot) if snapshot else Tree()
        root.mkdir()
        restore(root, Known(Tree(), {}), self.tree, packs, None)

    def __truediv__(self, name):
        return self.root / name

    def capture(self, room=None, limit=LIMIT):
        known, snapshot = capture(self.root, Known(self.tree, {}), self.packs, limit, False, room)
        self.tree = known.tree
        return snapshot


@pytest.fixture
def checkout(tmp_path, packs):
    numbers = itertools.count()
    return lambda snapshot=None, packs=packs: Folder(tmp_path / f"folder{next(numbers)}", packs, snapshot)


def content(packs, snapshot, path):
    return b"".join(packs.read_file(packs.load(snapshot).entries[path]))


def upload(packs, data, base=None, limit=LIMIT):
    with SnapshotWriter(packs, base or Tree()) as writer:
        return writer.commit(read_archive(io.BytesIO(data), writer, limit))


def export(packs, snapshot):
    return b"".join(write_archive(packs.load(snapshot), packs))


def refuse(total):
    raise StorageFull("No room")


@pytest.mark.parametrize(("kind", "most"), [("csv", 12_000_000), ("noise", 27_000_000)])
def test_ten_edits_of_a_large_file_store_little(packs, checkout, kind, most):
    rng, folder = random.Random(1), checkout()
    if kind == "csv":
        data = b"".join(b"%d,customer %d,%d.99\n" % (n, n * n % 9973, n % 997) for n in range(850_000))
    else:
        data = rng.randbytes(23_000_000)
    assert len(data) >= 23_000_000
    for step in range(11):
        (folder / "data").write_bytes(data)
        snapshot, saved, at = folder.capture(), data, rng.randrange(len(data)) if step else 0
        added, removed = [(b"a new line\n", 0), (b"", 30), (b"changed", 7)][step % 3]
        data = data[:at] + added + data[at + removed :]
    assert packs.stored_bytes() < most
    assert content(packs, snapshot.id, "data") == saved


def test_a_file_that_grew_by_appends_is_cut_like_any_other(checkout):
    rng, folder = random.Random(2), checkout()
    for _ in range(30):
        with open(folder / "log", "ab") as file:
            file.write(rng.randbytes(70_000))
        folder.capture()
    (folder / "log").write_bytes(b"a title" + (folder / "log").read_bytes())
    assert folder.capture().stored < 600_000


def test_an_unchanged_file_of_format_1_is_not_stored_again(packs, checkout):
    rng = random.Random(3)
    files = {"large": rng.randbytes(3_000_000), "medium": rng.randbytes(400_000), "small": b"text" * 500}
    first = write_format_1(packs, files)
    folder = checkout(first)
    assert {path: (folder / path).read_bytes() for path in files} == files
    assert folder.capture() == Snapshot(first, [])
    assert upload(packs, export(packs, first), folder.tree)[1] == Snapshot(first, [])

    for path in files:
        (folder / path).touch()
    touched = folder.capture()
    assert (touched.edited, touched.stored < 1000) == (False, True)
    (folder / "medium").rename(folder / "moved")
    assert folder.capture().stored < 1000
    with open(folder / "large", "ab") as file:
        file.write(b"more")
    appended = folder.capture()
    assert (appended.changed, appended.edited, appended.stored < tree.BLOCK) == (["large"], True, True)

    fork = Packs(packs.objects, "fork")
    packs.copy_to(fork, [appended.id])
    assert describe(checkout(appended.id, fork).root) == describe(folder.root)


def test_a_restore_leaves_a_matching_file_of_format_1_in_place(packs, checkout):
    folder = checkout(write_format_1(packs, {"a": random.Random(4).randbytes(2_000_000)}))
    with open(folder / "a", "rb") as file:
        restore(folder.root, Known(Tree(), {}), folder.tree, packs, None)
        assert os.fstat(file.fileno()).st_nlink == 1


def scatter(path, islands):
    with open(path, "wb") as file:
        for n in range(islands):
            file.seek((n + 1) * tree.BLOCK + 1000)
            file.write(b"%d" % n)
        file.truncate((islands + 2) * tree.BLOCK)


def holds_islands(path, islands):
    with open(path, "rb") as file:
        found = [os.pread(file.fileno(), 9, (n + 1) * tree.BLOCK + 1000).strip(b"\0") for n in range(islands)]
    status = path.stat()
    is_sparse = status.st_size == (islands + 2) * tree.BLOCK and status.st_blocks * 512 < islands * 5000
    return is_sparse and found == [b"%d" % n for n in range(islands)]


def test_a_scattered_sparse_file_counts_what_it_takes(packs, checkout, tmp_path):
    folder, islands = checkout(), 6000  # so that its map is longer than a header may be
    scatter(folder / "sparse", islands)
    snapshot = folder.capture(limit=islands * 5000)
    assert folder.tree.size == islands * 4096
    assert holds_islands(checkout(snapshot.id) / "sparse", islands)

    exported = export(packs, snapshot.id)
    assert upload(packs, exported, folder.tree, islands * 4096)[1] == Snapshot(snapshot.id, [])
    subprocess.run(["tar", "-xzf-", "-C", tmp_path], input=exported, check=True)
    assert holds_islands(tmp_path / "sparse", islands)


@pytest.mark.parametrize("detection", ["seek", "raw"])
@pytest.mark.parametrize("format", ["gnu", "0.0", "0.1", "1.0"])
def test_each_sparse_format_of_tar_counts_whole_pages(packs, checkout, tmp_path, format, detection):
    scatter(tmp_path / "sparse", 40)
    options = ["--format=gnu"] if format == "gnu" else ["--format=pax", f"--sparse-version={format}"]
    command = ["tar", "-czSf-", f"--hole-detection={detection}", *options, "-C", tmp_path, "sparse"]
    uploaded, snapshot = upload(packs, subprocess.check_output(command))
    assert uploaded.size == 40 * 4096
    folder = checkout(snapshot.id)
    assert (folder / "sparse").read_bytes() == (tmp_path / "sparse").read_bytes()
    assert content(packs, snapshot.id, "sparse") == (tmp_path / "sparse").read_bytes()
    assert folder.capture() == Snapshot(snapshot.id, [])


def test_holes_have_a_limit(packs, checkout, monkeypatch):
    folder = checkout()
    for name in "ab":
        scatter(folder / name, 60)
    exported = export(packs, folder.capture().id)
    monkeypatch.setattr(tree, "MAX_HOLES", 100)
    for store in (folder.capture, lambda: upload(packs, exported)):
        with pytest.raises(TooLarge, match="100 holes"):
            store()


def allocated(make):
    """The bytes of memory that the result of `make` holds."""
    tracemalloc.start()
    try:
        result = make()
        return tracemalloc.get_traced_memory()[0], result
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", ["files", "holes"])
def test_a_tree_weighs_about_what_it_takes(packs, checkout, shape):
    folder = checkout()
    if shape == "holes":
        scatter(folder / "sparse", 3000)
    for n in range(3000 if shape == "files" else 0):
        (folder / f"some-file-{n}.txt").write_text(str(n))
    snapshot, copy = folder.capture(), checkout()
    size, known = allocated(
        lambda: restore(copy.root, Known(Tree(), {}), packs.load(snapshot.id), packs, None)
    )
    assert 0.7 < known.tree.weight * 1000 / size < 1.6


def test_the_garbage_collector_need_not_visit_a_tree(packs, checkout):
    folder = checkout()
    (folder / "a").write_text("a")
    snapshot = folder.capture()
    for made in (folder.tree, packs.load(snapshot.id), upload(packs, export(packs, snapshot.id))[0]):
        entry = made.entries["a"]
        assert not any(map(gc.is_tracked, (entry, entry.chunks, *entry.chunks)))


@pytest.mark.parametrize("size", [0, 1, 2000, 7001])
def test_sorting_in_batches_is_sorting(size):
    items = random.Random(size).choices(range(1000), k=size)
    assert paced.paced_sorted(items, lambda n: n % 97) == sorted(items, key=lambda n: n % 97)


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("kind", ["file", "archive"])
def test_a_stalled_download_holds_little(packs, checkout, kind, format):
    rng = random.Random(5)
    data = rng.randbytes(3_000_000) + rng.randbytes(1_500_000).hex().encode()
    folder = checkout(write_format_1(packs, {"a": data}) if format == 1 else None)
    (folder / "a").write_bytes(data)
    folder.capture()
    pieces = (
        packs.read_file(folder.tree.entries["a"]) if kind == "file" else write_archive(folder.tree, packs)
    )
    tracemalloc.start()
    try:
        held = [tracemalloc.get_traced_memory()[0] for _ in map(len, pieces)]
    finally:
        tracemalloc.stop()
    assert max(held) < 700_000


@pytest.mark.parametrize("packs", ["s3"], indirect=True)
def test_on_s3_a_few_downloads_read_far_ahead_until_they_stall(packs, checkout, monkeypatch):
    monkeypatch.setattr(reader, "MAX_LARGE_READERS", 1)
    monkeypatch.setattr(reader, "STALLED_SECONDS", 1000)
    folder, data = checkout(), random.Random(6).randbytes(7_000_000)
    (folder / "a").write_bytes(data)
    folder.capture()
    requests, get = [], S3Objects.get
    monkeypatch.setattr(S3Objects, "get", lambda *call: requests.append(call) or get(*call))

    def requests_for(pieces, expected):
        requests.clear()
        assert b"".join(pieces) == expected
        return len(requests)

    entry = folder.tree.entries["a"]
    stalled = packs.read_file(entry)
    start = b"".join(itertools.islice(stalled, 10))
    assert requests_for(packs.read_file(entry), data) > 20
    monkeypatch.setattr(reader, "STALLED_SECONDS", 0)
    assert requests_for(packs.read_file(entry), data) <= 4
    assert requests_for(stalled, data[len(start) :]) == 2  # it lost what it had fetched


@pytest.mark.parametrize("states_size", [True, False])
def test_a_chunk_never_inflates_past_its_length(states_size):
    frame = zstandard.ZstdCompressor(write_content_size=states_size).compress(bytes(20_000_000))
    chunk = Chunk(0, 100_000, digest_of(bytes(20_000_000)), "pack", 0, len(frame))
    with pytest.raises(Unavailable, match="damaged"):
        decompress(chunk, frame, zstandard.ZstdDecompressor())


@both_stores
def test_room_is_asked_before_each_object_and_a_refusal_leaves_nothing(packs, checkout, monkeypatch):
    monkeypatch.setattr(packs_module, "PACK_SIZE", 500_000)
    folder, asked = checkout(), []
    (folder / "a").write_bytes(random.Random(7).randbytes(2_000_000))
    with pytest.raises(StorageFull):
        folder.capture(lambda total: total > 1_500_000 and refuse(total))
    assert packs.stored_bytes() == 0
    snapshot = folder.capture(lambda total: asked.append((packs.stored_bytes(), total)))
    assert len(asked) > 3
    assert [before for before, _ in asked] == [0, *(total for _, total in asked[:-1])]
    assert snapshot.stored == asked[-1][1] == packs.stored_bytes()

    fork = Packs(packs.objects, f"{packs.folder}-fork")
    with pytest.raises(StorageFull):
        packs.copy_to(fork, [snapshot.id], refuse)
    assert fork.stored_bytes() == 0
    assert packs.copy_to(fork, [snapshot.id], asked.append) == asked[-1] == fork.stored_bytes() > 0
    assert packs.copy_to(fork, [snapshot.id], refuse) == 0
    fork.delete()


def test_tidying_needs_no_room_and_merges_no_packs(checkout, monkeypatch):
    folder = checkout()
    for n in range(8):
        (folder / str(n)).write_bytes(os.urandom(5000))
        folder.capture()
    monkeypatch.setattr(packs_module, "MAX_SMALL_PACKS", 2)
    (folder / "0").unlink()
    assert 0 < folder.capture(refuse).stored < 1000
    (folder / "1").chmod(0o600)
    with pytest.raises(StorageFull):
        folder.capture(refuse)
    (folder / "2").unlink()
    (folder / "new").write_text("new")
    with pytest.raises(StorageFull):
        folder.capture(refuse)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk")
def test_a_full_disk_is_named_and_can_be_freed(tmp_path, checkout):
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
    try:
        packs = Packs(DirectoryObjects(disk), "key")
        folder = checkout(None, packs)
        for _ in range(2):
            (folder / "a").write_bytes(os.urandom(400_000))
            snapshot = folder.capture()
        before = packs.objects.sizes("key")
        (folder / "a").write_bytes(os.urandom(400_000))
        for write in (folder.capture, lambda: packs.objects.put("key", "more", bytes(400_000))):
            with pytest.raises(StorageFull) as refusal:
                write()
            assert (refusal.value.code, packs.objects.sizes("key")) == ("disk_full", before)
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(400_000))
        packs.keep_only([snapshot.id], packs.objects.names(packs.folder))
        assert folder.capture().changed == ["a"]
    finally:
        subprocess.run(["umount", disk], check=True)


def test_a_damaged_index_deletes_nothing(packs, checkout, tmp_path):
    folder = checkout()
    for n in range(1500):  # so that the header can be read without reaching the checksum
        (folder / f"{n:0250}").touch()
    snapshot = folder.capture()
    (pack,) = (tmp_path / packs.folder).iterdir()
    pack.write_bytes(pack.read_bytes()[:-4] + b"oops")
    packs.objects.put(packs.folder, "other", b"data")
    with pytest.raises(Unavailable, match="damaged"):
        packs.keep_only([snapshot.id], packs.objects.names(packs.folder))
    assert len(packs.objects.names(packs.folder)) == 2


def edit_at_random(folder, rng):
    path = folder / str(rng.randrange(12))
    data = path.read_bytes() if path.exists() else b""
    at, size = rng.randint(0, len(data)), rng.choice([10, 3000, 700_000])
    action = rng.choice(["noise", "text", "insert", "remove", "copy"])
    if action == "remove":
        path.unlink(missing_ok=True)
    elif action == "copy":
        (folder / str(rng.randrange(12))).write_bytes(data)
    elif action == "insert":
        path.write_bytes(data[:at] + rng.randbytes(50) + data[at:])
    else:
        path.write_bytes(rng.randbytes(size) if action == "noise" else rng.randbytes(size).hex().encode())


@pytest.mark.parametrize(
    ("packs", "seed"), [*(("directory", n) for n in range(12)), ("s3", 12), ("s3", 13)], indirect=["packs"]
)
def test_after_a_repack_little_more_than_the_live_data_stays(packs, checkout, seed, monkeypatch):
    monkeypatch.setattr(packs_module, "MAX_SMALL_PACKS", 6)
    monkeypatch.setattr(packs_module, "PACK_SIZE", 1 << 20)
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    rng = random.Random(seed)
    old_files = {str(n): rng.randbytes(rng.choice([100, 200_000, 1_200_000])) for n in range(8)}
    folder = checkout(write_format_1(packs, old_files) if seed % 2 else None)
    (folder / "always").write_text("so that no snapshot is empty")
    for _ in range(2):  # and the work goes on from the repacked snapshot
        history = {}
        for _ in range(10):
            for _ in range(rng.randrange(4)):
                edit_at_random(folder, rng)
            history[folder.capture().id] = describe(folder.root)
        kept = [folder.tree.id, *rng.sample(list(history), rng.randrange(2))]

        before, asked = packs.objects.sizes(packs.folder), [0]
        new = packs.repack(kept, asked.append)
        assert packs.objects.sizes(packs.folder).items() >= before.items()
        assert packs.stored_bytes() == sum(before.values()) + asked[-1]
        for _ in range(2):
            packs.keep_only(new.values(), packs.objects.names(packs.folder))
        assert all(describe(checkout(new[old]).root) == history[old] for old in kept)
        trees = [packs.load(snapshot) for snapshot in new.values()]
        live = {chunk.digest: chunk.stored for one in trees for chunk in tree.chunks_of(one.entries)}
        assert packs.stored_bytes() < sum(live.values()) / 0.9 + 10_000
        assert [len(one.layers) for one in trees] == [1] * len(trees)
        assert packs.repack(list(new.values()), refuse) == {snapshot: snapshot for snapshot in new.values()}
        folder.tree = trees[0]
    packs.keep_only([], packs.objects.names(packs.folder))
    assert packs.stored_bytes() == 0


def test_repacked_snapshots_share_what_they_stored_apart(packs):
    data = os.urandom(1_000_000)
    new = packs.repack([write_format_1(packs, {name: data}) for name in "ab"])
    packs.keep_only(new.values(), packs.objects.names(packs.folder))
    assert packs.stored_bytes() < 1_010_000
    assert [content(packs, id, name) for id, name in zip(new.values(), "ab", strict=True)] == [data, data]


def test_a_refused_repack_leaves_all_as_it_was(packs, checkout, monkeypatch):
    folder = checkout()
    for name in "ab":
        (folder / name).write_bytes(os.urandom(1_000_000))
    folder.capture()
    (folder / "a").unlink()
    snapshot, before = folder.capture(), packs.objects.sizes(packs.folder)
    monkeypatch.setattr(packs_module, "PACK_SIZE", 300_000)
    with pytest.raises(StorageFull):
        packs.repack([snapshot.id], lambda total: total > 700_000 and refuse(total))
    assert packs.objects.sizes(packs.folder) == before
