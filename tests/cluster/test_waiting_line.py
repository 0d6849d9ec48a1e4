"""A tenant's line for free slots is the same on every node."""

import pytest

from tests.support.api import Session, eventually, fresh
from tests.support.cluster import on_both_stores
from tests.support.lines import ONE_SLOT, Waiter, starting_order
from tests.support.scenes import busy, stop


@pytest.fixture(scope="module")
def cluster_settings():
    return ONE_SLOT


@pytest.fixture
def nodes(there, second_node):
    return there.node, second_node


@on_both_stores
def test_runs_accepted_on_two_nodes_start_in_one_order(nodes):
    holder = Session(nodes[0], fresh())
    waiters, run = [Waiter(nodes[n % 2], holder.tenant) for n in range(5)], busy(holder)
    waiters[3].answer()
    waiters[0].give_way_to_a_follow_up()
    waiters[1].give_way_to_a_follow_up()
    waiters[4].answer()
    waiters[2].answer()
    stop(holder, run)
    assert starting_order(waiters) == [3, 0, 1, 4, 2]


@on_both_stores
def test_no_node_gives_a_freed_slot_to_a_new_prompt(nodes):
    holder = Session(nodes[0], fresh())
    waiters, run = [Waiter(nodes[n % 2], holder.tenant) for n in (1, 2, 3)], busy(holder)
    for waiter in waiters:
        waiter.answer()
    stop(holder, run)
    for waiter in waiters:
        for node in nodes:
            assert holder.on(node).run().last.get("reason") == "CONCURRENT_SESSIONS"
            assert Session(node, fresh()).say("another tenant").answer == "ok"
        eventually(lambda waiter=waiter: waiter.status() == "RUNNING")
        waiter.abort()


def test_an_abort_on_another_node_takes_a_run_out_of_the_line(nodes):
    holder = Session(nodes[0], fresh())
    waiter, run = Waiter(nodes[0], holder.tenant), busy(holder)
    waiter.answer()
    waiter.session = waiter.session.on(nodes[1])
    waiter.abort()
    stop(holder, run)
    assert [holder.on(node).run().answer for node in nodes] == ["ok", "ok"]
