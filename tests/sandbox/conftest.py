import os
import shutil
import tempfile
from pathlib import Path

import pytest

from delphi_agent.sandbox import bubblewrap
from delphi_agent.sandbox.programs import ripgrep
from tests.support.sandboxes import settings_for

ORDINARY_USER = 54321


@pytest.fixture(params=["bubblewrap", "bubblewrap as a user", "docker", "none"])
def kind(request):
    return request.param


@pytest.fixture
def settings(kind, request, monkeypatch, public_ripgrep):
    if kind == "bubblewrap as a user":
        monkeypatch.setattr(bubblewrap, "ripgrep", lambda: public_ripgrep)
    return settings_for(kind.split()[0], request)


@pytest.fixture(scope="session")
def public_ripgrep():
    """A copy, since root's checkout may be closed to other users."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(shutil.copy(ripgrep(), folder))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """Under root, runs the body of an "as a user" test with another user's ids."""
    if pyfuncitem.funcargs.get("kind") != "bubblewrap as a user" or os.geteuid() != 0:
        return (yield)
    import concurrent.futures.thread  # noqa: F401 - Python itself may be closed to that user too

    os.setresgid(ORDINARY_USER, ORDINARY_USER, 0)
    os.setresuid(ORDINARY_USER, ORDINARY_USER, 0)
    try:
        return (yield)
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
