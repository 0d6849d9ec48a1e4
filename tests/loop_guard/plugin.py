"""Turns the guard on in pytest's process, and in the servers that tests start."""

import os
import tempfile
from pathlib import Path

import pytest

from tests import loop_guard
from tests.loop_guard import faults, watch
from tests.support import servers


def pytest_configure(config):
    descriptor, report = tempfile.mkstemp(prefix="loop-faults-")
    os.close(descriptor)
    config.add_cleanup(lambda: os.unlink(report))
    os.environ[faults.REPORT_VARIABLE] = report
    servers.guard_environment.update(
        {
            "PYTHONPATH": f"{Path(__file__).with_name('site')}:{servers.ROOT}",
            faults.REPORT_VARIABLE: report,
            watch.LIMIT_VARIABLE: str(watch.LIMIT_SECONDS),
        }
    )
    loop_guard.install()


@pytest.fixture(autouse=True)
def _loop_is_never_blocked():
    yield
    if found := faults.take():
        pytest.fail(found, pytrace=False)
