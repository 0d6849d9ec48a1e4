import pytest

from delphi_agent.coordination.memory import MemoryCoordinator
from delphi_agent.coordination.redis import RedisCoordinator
from tests.support.coordination import Recorder, RedisServer


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server
        assert server.keys_without_expiry() == []


@pytest.fixture
async def opened():
    """Opens a coordinator, with its listener as `heard`, and closes it after the test."""
    nodes = []

    async def open_node(node, store_id="store-1"):
        nodes.append(node)
        node.heard = Recorder()
        await node.open(node.heard, store_id)
        return node

    yield open_node
    for node in nodes:
        await node.close()


@pytest.fixture
def join(server, opened):
    def join(node_id="node-1", store_id="store-1", prefix="test"):
        return opened(RedisCoordinator(server.url, prefix, node_id), store_id)

    return join


@pytest.fixture(params=["memory", "redis"])
def unopened(request):
    if request.param == "memory":
        return MemoryCoordinator("node-1")
    return RedisCoordinator(request.getfixturevalue("server").url, "test", "node-1")


@pytest.fixture
async def node(unopened, opened):
    return await opened(unopened)
