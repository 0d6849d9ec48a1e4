"""Redis goes away, forgets and refuses, and the node recovers by itself."""

import asyncio
import signal
import subprocess
import time

import pytest

from delphi_agent.coordination import redis_connection, redis_subscriber
from delphi_agent.coordination.redis import RedisCoordinator
from delphi_agent.errors import ConfigError, Unavailable
from tests.support.coordination import RedisServer, drafts, free_port, leased, until, values


async def test_the_first_call_after_a_restart_works_and_watches_come_back(join, server):
    writer, watcher = await join(), await join("node-2")
    lease = await leased(writer)
    await writer.append([(lease, drafts(1))])
    token, cursor = lease.token, lease.cursor
    watcher.watch("s")
    await until(lambda: watcher.heard.signals)
    server.kill()
    await asyncio.to_thread(server.start)
    assert await writer.renew([lease]) == [False]
    await until(lambda: watcher.heard.signals == [("watching", "s")] * 2 + [("reconnected", "")])
    assert await writer.acquire(lease, 0, 0) == "taken"
    assert await writer.append([(lease, drafts(2))]) == [True]
    assert lease.token > token
    assert lease.cursor > cursor
    await writer.signal("node-2", "abort", "run-1")
    await until(lambda: ("abort", "run-1") in watcher.heard.signals)
    assert values(watcher.heard.events) == ["2"]


async def test_each_return_of_the_subscriber_is_told_once_its_channels_stand(join, server, monkeypatch):
    monkeypatch.setattr(redis_subscriber, "PING_SECONDS", 0.02)
    node, other = await join(), await join("node-2")
    expected = []
    for _ in range(2):
        await other.signal(None, "catalog", "")
        expected.append(("catalog", ""))
        await until(lambda: node.heard.signals == expected)
        server.admin.client_kill_filter(_type="pubsub")
        expected.append(("reconnected", ""))
        await until(lambda: node.heard.signals == expected)
        assert server.admin.pubsub_numsub("test:run:commands:node-1")[0][1] == 1


async def test_every_call_is_unavailable_while_redis_is_down(join, server):
    node = await join()
    lease = await leased(node)
    server.kill()
    calls = [node.ping(), node.renew([lease]), node.append([(lease, [])]), node.tail("s", 1)]
    for call in [*calls, join("node-2")]:
        with pytest.raises(Unavailable, match=f"Redis at 127.0.0.1:{server.port} is unavailable"):
            await call
    server.start()
    await node.ping()


async def test_a_log_that_was_rewound_refuses_the_append(join, server):
    node = await join()
    lease = await leased(node)
    await node.append([(lease, drafts("saved"))])
    server.admin.save()
    await node.append([(lease, drafts("lost"))])
    server.kill()
    await asyncio.to_thread(server.start)
    assert await node.renew([lease]) == [True]
    assert await node.append([(lease, drafts("after a gap"))]) == [False]
    assert await node.acquire(lease, 0, 0) == "taken"
    assert await node.append([(lease, drafts("new"))]) == [True]
    assert values(await node.tail("s", 10)) == ["new", "saved"]


@pytest.mark.parametrize("evicted", ["test:events:session:s", "test:events:head:s"])
async def test_half_a_log_counts_as_none(join, server, evicted):
    node = await join()
    lease = await leased(node)
    await node.append([(lease, drafts(1))])
    server.admin.delete(evicted)
    assert await node.append([(lease, drafts(2))]) == [False]
    await node.finish(lease.name, "s", "run-1", drafts("end"))
    assert node.heard.told[-1] == ("s", 0, await node.read("s", 0, 10))


async def test_script_flush_loses_and_repeats_nothing(join, server):
    node = await join()
    lease = await leased(node)
    server.admin.script_flush()
    assert await asyncio.gather(*(node.append([(lease, drafts(n))]) for n in range(3))) == [[True]] * 3
    assert values(await node.read("s", 0, 10)) == values(node.heard.events) == ["0", "1", "2"]


async def test_a_frozen_server_is_given_up_on_and_no_write_is_repeated(join, server, monkeypatch):
    node = await join()
    lease = await leased(node)
    server.process.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(redis_connection, "BEAT_SECONDS", 0.02)
        for call in node.append([(lease, drafts("unknown"))]), node.ping():  # an old and a new connection
            with pytest.raises(Unavailable, match="no answer"):
                await call
    server.process.send_signal(signal.SIGCONT)
    assert await node.append([(lease, drafts("next"))]) == [True]
    assert values(await node.read("s", 0, 10)) in (["next"], ["unknown", "next"])


async def test_a_node_that_stalled_does_not_blame_redis(join, monkeypatch):
    monkeypatch.setattr(redis_connection, "BEAT_SECONDS", 0.05)
    node = await join()
    call = asyncio.create_task(node.throttle("acme", 1))
    await asyncio.sleep(0)
    time.sleep(0.6)
    assert await call == 0


async def test_a_full_or_read_only_server_is_unavailable(join, server):
    node = await join()
    server.admin.config_set("maxmemory", 1)
    with pytest.raises(Unavailable, match="OOM"):
        await leased(node)
    server.admin.config_set("maxmemory", 0)
    with RedisServer(server.admin.config_get("dir")["dir"]) as primary:
        server.admin.replicaof("127.0.0.1", primary.port)
        with pytest.raises(Unavailable, match="READONLY"):
            await leased(node)
        server.admin.replicaof("NO", "ONE")
    await leased(node)


async def test_passwords_users_and_databases(tmp_path, opened):
    user = ["--user", "user-1", "on", ">own", "~test:*", "resetchannels", "&test:*", "+@all"]
    with RedisServer(tmp_path, *user, password="p@ss/wörd") as server:

        def connect(login, path=""):
            return opened(RedisCoordinator(f"redis://{login}127.0.0.1:{server.port}{path}", "test", "node-1"))

        await leased(await connect(":p%40ss%2Fw%C3%B6rd@", "/3"))
        await leased(await connect("user-1:own@"))
        assert server.admin.info("keyspace").keys() == {"db0", "db3"}
        with pytest.raises(Unavailable, match="NOAUTH"):
            await connect("")
        with pytest.raises(Unavailable, match="WRONGPASS") as refused:
            await connect(":hunter2@")
        assert "hunter2" not in str(refused.value)


async def test_tls_checks_the_certificate_and_its_name(tmp_path, opened):
    cert, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    tls = ["--tls-port", port, "--tls-cert-file", cert, "--tls-key-file", key, "--tls-ca-cert-file", cert]
    with RedisServer(tmp_path, *tls):

        def connect(host, option):
            url = f"rediss://{host}:{port}?ssl_certfile={cert}&ssl_keyfile={key}&{option}"
            return opened(RedisCoordinator(url, "test", "node-1"))

        await leased(await connect("127.0.0.1", f"ssl_ca_certs={cert}"))
        await connect("127.0.0.1", "ssl_cert_reqs=none")
        await connect("localhost", f"ssl_ca_certs={cert}&ssl_check_hostname=false")
        for host, option in ("127.0.0.1", ""), ("localhost", f"ssl_ca_certs={cert}"):
            with pytest.raises(Unavailable, match="certificate verify failed"):
                await connect(host, option)


async def test_a_unix_socket(tmp_path, opened):
    with RedisServer(tmp_path, "--unixsocket", "r.sock") as server:
        await opened(RedisCoordinator(f"unix://{tmp_path}/r.sock", "test", "node-1"))
        assert server.admin.keys() == [b"test:nodes"]


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@127.0.0.1",
        "redis://:hunter2/x@127.0.0.1",
        "redis://user:12#hunter2@127.0.0.1",
        "redis://user:12?hunter2@127.0.0.1",
        "redis://:hunter2@127.0.0.1/first",
        "redis://:hunter2@127.0.0.1?password=hunter2",
        "redis://:hunter2@127.0.0.1?ssl_cert_reqs=none",
        "rediss://:hunter2@127.0.0.1?ssl_ca_certs=missing.pem",
        "hunter2",
    ],
)
def test_a_bad_url_is_explained_without_its_password(url):
    with pytest.raises(ConfigError, match="Redis URL") as refused:
        RedisCoordinator(url, "test", "node-1")
    assert "hunter2" not in str(refused.value)
