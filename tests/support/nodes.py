"""Fixtures for real server processes in front of the model server."""

import httpx
import pytest

from tests.support.api import Session, open_streams
from tests.support.servers import running_delphi, start_delphi, start_model


@pytest.fixture(autouse=True)
def _close_streams():
    yield
    while open_streams:
        open_streams.pop().close()


@pytest.fixture(scope="session")
def model_process(tmp_path_factory):
    server = start_model(tmp_path_factory.mktemp("model"))
    server.get = lambda path: httpx.get(server.url + path, trust_env=False).json()
    server.requests = lambda tag: [found["body"] for found in server.get(f"/_requests?tag={tag}")]
    yield server
    server.kill()


@pytest.fixture
def llm(model_process):
    """The model server. A test that uses it fails if a request broke a provider's rules."""
    before = len(model_process.get("/_rejected"))
    yield model_process
    assert model_process.get("/_rejected")[before:] == []


@pytest.fixture(scope="session")
def node(tmp_path_factory, model_process):
    """One node with default settings, shared by all tests."""
    with running_delphi(tmp_path_factory.mktemp("node"), model_process) as server:
        yield server


@pytest.fixture
def session(node, llm):
    return Session(node)


@pytest.fixture
def started():
    """Servers that are killed when the test ends."""
    servers = []
    yield servers
    for server in servers:
        server.kill()


@pytest.fixture
def launch(tmp_path, llm, started):
    """Starts a node in the test's directory. A second call after a kill is a restart."""

    def launch(settings=None, args=(), **env):
        started.append(start_delphi(tmp_path, llm, settings, env, args=args))
        return started[-1]

    return launch
