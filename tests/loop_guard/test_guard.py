"""The guard catches each kind of blocking, and lets the harmless kinds pass."""

import asyncio
import os
import sqlite3
import subprocess
import sys
import time

import pytest
import uvloop

from tests.loop_guard import faults, watch
from tests.support.api import Session
from tests.support.rig import open_rig
from tests.support.servers import ROOT, clean_environment, guard_environment

SPIN = "end = time.thread_time() + 0.4\nwhile time.thread_time() < end: pass"
IMPORTS = "import os, pathlib, queue, subprocess, threading, time, contextlib\n"


def as_product(code, **names):
    """Runs code as if it stood in a file of the product."""
    exec(compile(IMPORTS + code, f"{faults.PRODUCT}made_up.py", "exec"), names)


@pytest.fixture(autouse=True)
def _report_again():
    faults._reported.clear()


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("path.exists()", "os.stat"),
        ("path.read_text()", "io.open"),
        ("os.listdir(path.parent)", "os.listdir"),
        ("file.read()", "FileIO.read"),
        ("file.write('x'); file.flush()", "FileIO.write"),
        ("os.fsync(file.fileno())", "os.fsync"),
        ("db.execute('SELECT 1')", "Connection.execute"),
        ("db.cursor().execute('SELECT 1')", "Cursor.execute"),
        ("time.sleep(0.001)", "time.sleep"),
        ("threading.Event().wait(0.001)", "Condition.wait"),
        ("subprocess.run(['sleep', '0.2'])", "Popen.wait"),
        (SPIN, "computing without a pause"),
    ],
)
async def test_blocking_is_caught_while_a_node_serves(tmp_path, code, cause):
    (path := tmp_path / "file").write_text("text")
    with path.open("r+") as file:
        async with open_rig(tmp_path):
            as_product(code, path=path, file=file, db=sqlite3.connect(":memory:"))
    found = faults.take()
    assert cause in found
    assert "made_up.py" in found


def test_one_long_native_call_is_caught_on_uvloop_too(monkeypatch):
    async def main():
        with watch.serving():
            as_product("sum(range(30_000_000))")
            await asyncio.sleep(0.05)

    monkeypatch.setattr(watch, "LIMIT_SECONDS", 0.03)
    uvloop.run(main())
    assert "made_up.py" in faults.take()


async def test_what_does_no_harm_passes(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import time; time.sleep(0.001)")
    monkeypatch.syspath_prepend(tmp_path)
    as_product("os.listdir('.')")  # no node serves yet
    async with open_rig(tmp_path):
        as_product("pathlib.Path('/proc/self/status').read_text()")
        as_product("r, w = os.pipe(); os.write(w, b'x'); os.read(r, 1); os.close(r); os.close(w)")
        as_product("import imported_late; threading.Thread(target=int).start()")
        await asyncio.to_thread(as_product, "os.listdir('.'); time.sleep(0.001)")
        os.listdir(tmp_path)  # a test's own code
        end = time.thread_time() + 0.4
        while time.thread_time() < end:
            pass
        for _ in range(20):  # as much work, with pauses
            as_product(SPIN.replace("0.4", "0.02"))
            await asyncio.sleep(0)
    assert faults.take() == ""


def test_a_server_that_a_test_starts_is_guarded(tmp_path, launch):
    """The server loads a faulty stand-in for one function, before the guard."""
    code = "import time\ndef new_id(prefix):\n    time.sleep(0.001)\n    return prefix + str(time.time_ns())"
    (tmp_path / "sitecustomize.py").write_text(
        "from delphi_agent.runtime.commands import dispatch\n"
        f"exec(compile({code!r}, dispatch.__file__, 'exec'), vars(dispatch))\n"
        f"exec(open({str(ROOT / 'tests/loop_guard/site/sitecustomize.py')!r}).read())"
    )
    Session(launch(PYTHONPATH=f"{tmp_path}:{ROOT}")).run({"text": "hi"})
    assert "a call of time.sleep" in faults.take()


def test_the_guard_loads_in_any_process_of_a_server():
    probe = "import time; print(hasattr(time.sleep, '__wrapped__'))"
    argv = [sys.executable, "-c", probe, "delphi_agent.cli"]
    for environment, guarded in [(guard_environment, b"True\n"), ({}, b"False\n")]:
        assert subprocess.check_output(argv, env=clean_environment(**environment)) == guarded


def test_a_fault_fails_its_test(tmp_path):
    (tmp_path / "test_slow.py").write_text(
        "import asyncio\n"
        "from tests.loop_guard import test_guard, watch\n"
        "async def block():\n"
        "    with watch.serving():\n"
        "        test_guard.as_product('time.sleep(0.001)')\n"
        "def test_blocks():\n"
        "    asyncio.run(block())\n"
    )
    argv = [sys.executable, "-m", "pytest", "-p", "tests.loop_guard.plugin", "-p", "no:cacheprovider"]
    env = clean_environment(PYTHONPATH=str(ROOT))
    done = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert "The event loop was blocked by a call of time.sleep" in done.stdout
