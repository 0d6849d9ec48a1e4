"""Set-ups that could lose data stop the start, with one message that says what to change."""

import pytest

from tests.support.api import Session
from tests.support.servers import free_port


def refusal(start, **options):
    with pytest.raises(RuntimeError) as failure:
        start(**options)
    output = str(failure.value).partition("did not start:\n")[2]
    assert output.startswith("delphi: "), output
    assert output.count("delphi: ") == 1, output
    return output


def test_a_second_server_on_a_data_directory_needs_redis(launch, cluster):
    first = launch()
    assert "REDIS_URL" in refusal(launch)
    assert "REDIS_URL" in refusal(launch, REDIS_URL=cluster.redis.url, PI_CLUSTER_REDIS_KEY_PREFIX="own")
    assert Session(first).say("hi").answer == "ok"


def test_a_server_without_redis_cannot_join_those_with_it(cluster):
    assert "REDIS_URL" in refusal(cluster.join, REDIS_URL="")


def test_two_stores_cannot_share_a_redis_prefix(cluster, launch):
    assert "PI_CLUSTER_REDIS_KEY_PREFIX" in refusal(launch, REDIS_URL=cluster.redis.url)
    own = launch(REDIS_URL=cluster.redis.url, PI_CLUSTER_REDIS_KEY_PREFIX="own")
    assert Session(own).say("hi").answer == "ok"


def test_mongodb_needs_redis_and_a_bucket(cluster, launch, tmp_path):
    uri = f"mongodb://127.0.0.1:{free_port()}"
    assert "REDIS_URL" in refusal(launch, MONGODB_URI=uri, PI_WORKSPACE_BUCKET=tmp_path.as_uri())
    assert "PI_WORKSPACE_BUCKET" in refusal(launch, MONGODB_URI=uri, REDIS_URL=cluster.redis.url)


def test_workers_need_redis(launch):
    assert "REDIS_URL" in refusal(launch, args=["--workers", "2"])


def test_a_redis_that_is_away_is_named(launch):
    assert "Redis" in refusal(launch, REDIS_URL=f"redis://127.0.0.1:{free_port()}")
