"""Cases on workspaces of many files, and of large ones."""

import hashlib
import statistics
from datetime import datetime

from benchmarks.wide import inputs
from tests.support.api import bash, call, script


async def repository(bench, count):
    files = inputs.repository(count)
    packed, first = inputs.archive(files), next(iter(files))
    await bench.start()
    session = bench.sdk.session("repo")
    with bench.timed("upload as tar.gz"):
        await session.files.upload_archive(packed)
    with bench.timed("download as tar.gz"):
        await session.files.download_archive(bench.folder / "repo.tar.gz")
    assert inputs.unpacked((bench.folder / "repo.tar.gz").read_bytes()) == files
    with bench.timed("list, SDK"):
        listing = await session.files.list()
    assert {file.path for file in listing if file.type == "file"} == files.keys()

    await bench.start()
    with bench.timed("cold restore, and a command"):
        assert (await bench.run("repo", bash(f"cat {first}"))).results[0].strip() == files[
            first
        ].decode().strip()
    events = await bench.run("repo", *[call("grep", pattern=inputs.NEEDLE)] * 3)
    assert [result.count(inputs.NEEDLE) for result in events.results] == [count // 500] * 3
    bench.report("grep", statistics.median(events.call_ms))

    before = bench.stored_bytes()
    events = await bench.run("repo", *(bash(f"echo {n} >> {first}") for n in range(5)))
    assert [event["data"]["files"] for event in events.named("tool_completed")] == [[first]] * 5
    bench.report("a step that changes one file", statistics.median(events.call_ms), under=500)
    bench.report("the same, as a run's first", events.call_ms[0], under=500)
    bench.report("the same, stored", (bench.stored_bytes() - before) / 5000, "KB", under=100)
    session = bench.sdk.session("repo")
    assert await session.files.read(first) == files[first] + b"0\n1\n2\n3\n4\n"
    await bench.median("upload one more file", lambda: session.files.write("notes.txt", "a note"))
    copy = await bench.median("fork", session.fork, 3)
    assert await copy.files.read("notes.txt") == b"a note"

    # The command's own time is left out, by letting it say when it ended.
    events = await bench.run("repo", bash("find src -type f -exec truncate -s +1 {} + && date +%s.%N"))
    bench.report("snapshot with every file changed", _ms_since_command(events))
    last = next(reversed(files))
    assert await session.files.read(last) == files[last] + b"\0"


def _ms_since_command(events):
    [event] = events.named("tool_completed")
    return 1000 * (datetime.fromisoformat(event["timestamp"]).timestamp() - float(event["data"]["result"]))


async def folder(bench, count):
    files, source, out = inputs.repository(count), bench.folder / "source", bench.folder / "out"
    for path, content in files.items():
        (source / path).parent.mkdir(parents=True, exist_ok=True)
        (source / path).write_bytes(content)
    await bench.start()
    with bench.timed("`delphi run --dir --out`"):
        await bench.cli(script(bash("echo done > result.txt")), "--dir", source, "--out", out)
    copied = {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    assert copied == files | {"result.txt": b"done\n"}


async def transfer(bench, megabytes):
    source, target = inputs.large_file(bench.folder / "data.bin", megabytes), bench.folder / "copy"
    wanted = inputs.digest(source)
    await bench.start()

    with (
        bench.memory("upload, added memory", under=50),
        bench.timed("upload, HTTP"),
        source.open("rb") as file,
    ):
        await bench.read("/api/sessions/http/files/data.bin", "PUT", file)
    received = hashlib.sha256()
    with bench.memory("download, added memory", under=50), bench.timed("download, HTTP"):
        async with bench.request("GET", "/api/sessions/http/files/data.bin") as response:
            async for chunk in response.content.iter_any():
                received.update(chunk)
    assert received.hexdigest() == wanted

    files = bench.sdk.session("sdk").files
    with bench.timed("upload, SDK"):
        await files.write("data.bin", source)
    with bench.memory("download as tar.gz, added memory", under=50), bench.timed("download as tar.gz, SDK"):
        await files.download_archive(target)
    await bench.sdk.session("sdk").delete()
    with bench.memory("upload as tar.gz, added memory", under=50), bench.timed("upload as tar.gz, SDK"):
        await files.upload_archive(target)
    with bench.timed("download, SDK"):
        await files.download("data.bin", target)
    assert inputs.digest(target) == wanted

    with bench.timed("cold restore, and a command"):
        assert int((await bench.run("http", bash("stat -c %s data.bin"))).results[0]) == megabytes * 10**6
    with bench.timed("`delphi run --file`"):
        await bench.cli("Look at this", "--file", source, "--session", "cli")
    assert [file.size for file in await bench.sdk.session("cli").files.list()] == [megabytes * 10**6]
