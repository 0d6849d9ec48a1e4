import json
import subprocess
import sys

import pytest


def logged(as_json, code):
    """The lines of a process of its own, since logging is set up for a whole process."""
    start = f"""
import logging
from delphi_agent.telemetry import logs
logs.configure("WARNING", True)
logs.configure("DEBUG", {as_json})
log = logging.getLogger("delphi_agent.runtime")
"""
    done = subprocess.run([sys.executable, "-c", start + code], capture_output=True, text=True, check=True)
    assert done.stdout == ""
    return done.stderr.splitlines()


def test_json_lines_hold_the_run_fields_and_traceback():
    code = """
log.debug("before")
logs.current_run.set("run-1")
logging.getLogger("a.library").info("GET /?key=secret")
log.error("took %d", 3, extra={"tools": {"bash"}, "level": "mine"}, exc_info=ValueError("bad"))
"""
    before, during = map(json.loads, logged(True, code))
    assert list(before) == ["time", "level", "logger", "message"]
    assert during.pop("time").endswith("Z")
    assert during == {
        "level": "ERROR",
        "logger": "delphi_agent.runtime",
        "message": "took 3",
        "exception": "ValueError: bad",
        "run_id": "run-1",
        "tools": "{'bash'}",
    }


def test_a_callers_text_cannot_forge_a_line():
    [line] = logged(False, r'logs.current_run.set("run-1"); log.info("a\nb\x1b", extra={"tenant": "é\n"})')
    assert line.partition(" ")[2] == r'INFO delphi_agent.runtime: a\x0ab\x1b run_id="run-1" tenant="é\n"'


FLOOD = """
import logging
from delphi_agent.telemetry import logs, metrics
logs.configure("INFO", False)
for number in range(8000):
    logging.getLogger("delphi_agent").info("%d %s", number, "x" * 1000)
print(int(metrics.REGISTRY.get_sample_value("delphi_log_lines_dropped_total")), flush=True)
"""


@pytest.mark.parametrize("read_at_last", [True, False])
def test_a_full_pipe_stops_neither_the_logger_nor_the_exit(read_at_last):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FLOOD], **pipes) as process:
        dropped = int(process.stdout.readline())
        assert dropped > 0
        if read_at_last:
            assert len(process.stderr.readlines()) == 8000 - dropped
        assert process.wait(30) == 0
