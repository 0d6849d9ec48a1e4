import os
import signal

import pytest

pytest_plugins = ["tests.loop_guard.plugin", "tests.support.services", "tests.support.nodes"]


def pytest_configure():
    # A shell starts background jobs with SIGINT ignored, and the programs under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def refuse_skip(report):
    """CI has every service, so a skip there means that something went untested."""
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("DELPHI_TESTS_NO_SKIPS") == "1":
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]} (DELPHI_TESTS_NO_SKIPS=1 makes a skip a failure)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_skip((yield))
