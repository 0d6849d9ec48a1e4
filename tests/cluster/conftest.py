"""A module's tests share a cluster and its node `there`. A test that breaks a node starts its own, `here`."""

import pytest

from tests.support.api import Session
from tests.support.cluster import Cluster


@pytest.fixture(scope="module")
def backends(request):
    """SQLite, unless the test is marked with `on_both_stores` or `on_mongodb_and_s3`."""
    if getattr(request, "param", None) == "mongodb-and-s3":
        return request.getfixturevalue("mongodb_uri"), request.getfixturevalue("s3")
    return None, None


@pytest.fixture(scope="module")
def cluster_settings():
    return {}


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory, model_process, backends, cluster_settings):
    with Cluster(tmp_path_factory.mktemp("cluster"), model_process, *backends, cluster_settings) as cluster:
        cluster.join()
        yield cluster
        assert cluster.tracebacks() == []


@pytest.fixture
def cluster(shared_cluster, llm):
    nodes = list(shared_cluster.nodes)
    yield shared_cluster
    for node in shared_cluster.nodes:
        if node not in nodes:
            node.kill()
    shared_cluster.mend()


@pytest.fixture
def there(cluster):
    return Session(cluster.nodes[0])


@pytest.fixture
def here(cluster, there):
    """The same session as `there`."""
    return there.on(cluster.join())


@pytest.fixture(scope="module")
def second_node(shared_cluster):
    """For modules that break no node."""
    return shared_cluster.join()
