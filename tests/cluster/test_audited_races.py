"""When requests race for a session, the audit log and usage show only the runs that ran."""

from contextlib import closing

import pytest

from tests.support.api import Session, Stream, call, eventually, fresh, pool
from tests.support.cluster import Relay, on_both_stores
from tests.support.scenes import audited, url

pytestmark = on_both_stores


def assert_only_these_are_recorded(run_ids, session, nodes):
    # A node stores its rows in order, so the row of a later request shows that the earlier ones are there.
    for node in nodes:
        marker = Session(node, session.tenant)
        marker.upload("marker", b"")
        eventually(lambda marker=marker: audited(marker, "file_uploaded"))
    for action in "run_started", "run_ended":
        assert sorted(row["runId"] for row in audited(session, action)) == sorted(run_ids), action
    assert session.get("/api/usage/today")["totalRequests"] == len(run_ids)


@pytest.mark.parametrize("mode", ["REJECT", "FOLLOWUP", "INTERRUPT"])
def test_prompts_and_renames_on_two_nodes(second_node, there, mode):
    session, nodes = Session(there.node, fresh()), [there.node, second_node]
    first = session.say("hi")

    def prompt(number):
        caller, runs = session.on(nodes[number % 2]), []
        for _ in range(3):
            runs.append(caller.say("hi", queueMode=mode))
            assert caller.http.patch(url(caller), json={"name": fresh()}).is_success
        return [run.run_id for run in runs if "run_started" in run.names]

    ran = [run_id for run_ids in pool.map(prompt, range(8)) for run_id in run_ids]
    assert ran
    assert_only_these_are_recorded([first.run_id, *ran], session, nodes)


def test_a_prompt_that_another_node_overtakes_leaves_no_run(cluster, there):
    session = Session(there.node, fresh())
    first = session.say("hi")
    with closing(Relay(cluster.redis.url)) as link:
        slow_node = cluster.join(REDIS_URL=link.url)
        link.pause(at=session.tenant.encode())
        loser = pool.submit(session.on(slow_node).post, prompt="too late")
        assert link.holding.wait(10)
        # A waiting run holds no lease, so only the store can tell the slow node that it has lost.
        winner = session.run(call("locate"), tools=[{"name": "locate"}])
        link.restore()
        response = loser.result()
        assert response.status_code == 503 or Stream(response).finish().last["reason"] == "SESSION_BUSY"
        session.command("abort")
        assert session.follow(winner.run_id).finish().last["status"] == "ABORTED"
        assert_only_these_are_recorded([first.run_id, winner.run_id], session, [there.node, slow_node])
