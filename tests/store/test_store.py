"""What every store does."""

import asyncio
import random

import pytest

from delphi_agent.data import now_ms
from delphi_agent.errors import Conflict
from delphi_agent.llm.messages import AssistantMessage, ToolCall, UserMessage
from delphi_agent.store.base import Due, Write
from delphi_agent.store.records import ApiKey, Options, Steer, Tombstone, UsageRow
from tests.store.samples import a_receipt, a_run, a_session, a_state, an_audit_row, an_entry

DAY = "2026-01-01"
HUGE = 10**30


def ids(records):
    return [record.id for record in records]


async def test_another_node_sees_a_commit_and_the_same_store_id(store, connect):
    session, entry = a_session(), an_entry(1)
    run = a_run(session)
    assert await store.commit(Write(session, entries=[entry], new_runs=[run]))
    assert session.version == 1
    await store.close()

    other = await connect()
    await other.ping()
    assert (other.id, len(other.id)) == (store.id, 32)
    assert await other.session("acme", "s") == session
    assert await other.entries(session.key, 1, 10) == [entry]
    assert await other.run(run.id) == run
    assert await other.session("other", "s") is None
    assert await other.run("missing") is None


async def test_nodes_that_open_a_new_database_together_agree_on_its_id(connect):
    stores = await asyncio.gather(*(connect() for _ in range(4)))
    assert len({store.id for store in stores}) == 1


async def test_a_stale_commit_loses_but_its_audit_and_usage_count(store):
    session = a_session()
    await store.commit(Write(session))
    stale = await store.session("acme", "s")
    session.head = "winner"
    assert await store.commit(Write(session))

    stale.head = "loser"
    usage = UsageRow(tenant="acme", date=DAY, requests=1)
    assert not await store.commit(Write(stale, audit=[an_audit_row("a")], usage=[usage]))
    assert (stale.version, session.version) == (1, 2)
    assert await store.session("acme", "s") == session
    assert ids(await store.audit("acme", 0, 10, None, 10)) == ["a"]
    assert await store.usage("acme", DAY, DAY) == [usage]


async def test_rows_that_report_a_change_are_stored_only_with_it(store):
    def reporting(session, name):
        usage = UsageRow(tenant="acme", date=DAY, model=name, requests=1)
        return Write(session, audit_if_stored=[an_audit_row(name)], usage_if_stored=[usage])

    assert await store.commit(reporting(a_session(), "winner"))
    assert not await store.commit(reporting(a_session(), "loser"))
    await store.settle()
    assert ids(await store.audit("acme", 0, 10, None, 10)) == ["winner"]
    assert [row.model for row in await store.usage("acme", DAY, DAY, ["model"])] == ["winner"]


async def test_rows_that_report_a_change_outlive_later_commits_and_the_session(store):
    session = a_session()
    for name in "abc":
        await store.commit(Write(session, audit_if_stored=[an_audit_row(name)]))
    await store.commit(Write(session))
    await store.purge(session)
    assert sorted(ids(await store.audit("acme", 0, 10, None, 10))) == ["a", "b", "c"]


async def test_a_running_total_that_comes_twice_or_late_counts_once(store):
    def total(tokens, tally="a"):
        return UsageRow(tenant="acme", date=DAY, tally=tally, input_tokens=tokens, cost=tokens / 4)

    for tokens in (1000, 3000, 3000, 2000):
        await store.commit(Write(usage=[total(tokens)]))
    await asyncio.gather(*(store.commit(Write(usage=[total(5, "b")])) for _ in range(4)))
    assert await store.usage("acme", DAY, DAY) == [total(3005, "")]


async def test_the_session_is_encoded_before_the_first_await(store):
    session = a_session(head="before")
    commit = asyncio.create_task(store.commit(Write(session, entries=[an_entry(n) for n in range(201)])))
    await asyncio.sleep(0)
    session.head = "after"
    assert await commit
    assert (await store.session("acme", "s")).head == "before"


async def test_one_creator_wins_and_the_losers_leave_nothing(store):
    rivals = [a_session() for _ in range(6)]
    writes = [Write(rival, entries=[an_entry(1)], new_runs=[a_run(rival, rival.key)]) for rival in rivals]
    won = await asyncio.gather(*map(store.commit, writes))
    assert sum(won) == 1
    assert [rival.version for rival in rivals] == won
    assert [len(await store.entries(rival.key, 1, 10)) for rival in rivals] == won
    assert [await store.run(rival.key) is not None for rival in rivals] == won


async def test_racing_nodes_lose_no_update(store, connect):
    await store.commit(Write(a_session()))

    async def count(node):
        for _ in range(5):
            while True:
                session = await node.session("acme", "s")
                session.token += 1
                if await node.commit(Write(session)):
                    break

    await asyncio.gather(*map(count, [store, await connect()] * 2))
    session = await store.session("acme", "s")
    assert (session.token, session.version) == (20, 21)


async def test_a_reused_id_is_safe_from_the_old_session(store):
    old, new = a_session(), a_session()
    await store.commit(Write(old, entries=[an_entry(1, "old")], new_runs=[a_run(old)]))
    await store.purge(old)
    assert await store.session("acme", "s") is None
    assert await store.run("run-1") is None

    assert await store.commit(Write(new, entries=[an_entry(1, "new")]))
    assert old.version == new.version
    assert not await store.commit(Write(old, entries=[an_entry(2)]))
    assert await store.entries(old.key, 9, 9) == []
    await store.purge(old)
    assert await store.session("acme", "s") == new
    assert await store.entries(new.key, 9, 9) == [an_entry(1, "new")]


async def test_a_session_of_several_slices_is_written_read_and_purged_whole(store):
    session = a_session()
    entries = [an_entry(seq) for seq in range(1, 402)] + [an_entry(402, "é" * 300_000)]
    runs = [a_run(session, f"run-{n}") for n in range(201)]
    assert await store.commit(Write(session, entries=entries, new_runs=runs))
    assert await store.entries(session.key, HUGE, HUGE) == entries[::-1]
    await store.purge(session)
    assert await store.entries(session.key, 999, 999) == []
    assert await store.runs(session.key, None, 999) == []


async def test_entries_page_by_number_and_may_share_one(store):
    session = a_session()
    await store.commit(Write(session, entries=[an_entry(seq) for seq in range(1, 13)]))
    await store.commit(Write(session, entries=[an_entry(10, suffix="b"), an_entry(9, "replaced")]))
    page = await store.entries(session.key, 11, 4)
    assert ids(page) == ["11-a", "10-b", "10-a", "9-a"]
    assert page[-1].message.text == "replaced"
    assert await store.entries(session.key, 11, 0) == []


async def test_a_page_of_entries_is_bounded_in_size_but_never_parts_a_number(store):
    session, large = a_session(), "x" * 3_000_000
    entries = [an_entry(seq, large) for seq in (1, 2, 3)] + [an_entry(2, large, suffix="b")]
    await store.commit(Write(session, entries=entries))
    assert ids(await store.entries(session.key, 3, 100)) == ["3-a", "2-b", "2-a"]


async def test_runs_are_added_once_replaced_only_if_there_and_paged(store):
    session = a_session()
    await store.commit(Write(session, new_runs=[a_run(session, f"run-{n}") for n in range(5)]))
    assert await store.commit(
        Write(ended_runs=[a_run(session, id, "COMPLETED") for id in ("run-1", "run-9")])
    )
    await store.commit(Write(session, new_runs=[a_run(session, "run-1")]))
    assert (await store.run("run-1")).state.status == "COMPLETED"
    assert await store.run("run-9") is None
    assert ids(await store.runs(session.key, None, 2)) == ["run-4", "run-3"]
    assert ids(await store.runs(session.key, "run-3", 9)) == ["run-2", "run-1", "run-0"]


async def test_listing_pages_through_ties_under_each_filter(store):
    pick = random.Random(1).choice
    sessions = [
        a_session(
            f"s{n}",
            tenant=pick(["acme", "acme", "other"]),
            user_id=pick(["user-1", "user-2"]),
            project_key=pick([None, "p", ""]),
        )
        for n in range(40)
    ]
    await asyncio.gather(*(store.commit(Write(session)) for session in sessions))
    for session in sessions:
        session.updated_at, session.state = pick([1, 2, 3]), pick(["ready"] * 9 + ["creating", "deleted"])
    await asyncio.gather(*(store.commit(Write(session)) for session in sessions))
    sessions.sort(key=lambda session: (session.updated_at, session.id), reverse=True)

    for user, project in [(None, None), ("user-1", None), (None, "p"), (None, ""), ("user-2", "p")]:
        listed, before = [], None
        while page := await store.sessions("acme", user, project, before, 3):
            assert len(page) <= 3
            listed += page
            before = (page[-1].updated_at, page[-1].id)
        expected = [
            s
            for s in sessions
            if s.tenant == "acme"
            and s.state == "ready"
            and user in (None, s.user_id)
            and project in (None, s.project_key)
        ]
        assert listed == expected != []


async def test_the_latest_in_a_project_is_the_one_whose_files_changed_last(store):
    others = [
        a_session("only-talked", files_changed_at=1, updated_at=99),
        a_session("same-files-but-older", files_changed_at=5, updated_at=5),
        a_session("no-files", updated_at=99),
        a_session("deleted", files_changed_at=9, state="deleted"),
        a_session("half-made", files_changed_at=9, state="creating"),
        a_session("another-user", files_changed_at=9, user_id="user-2"),
        a_session("another-tenant", files_changed_at=9, tenant="other"),
    ]
    latest = a_session("latest", files_changed_at=5, updated_at=6)
    for session in (latest, *others):
        session.project_key = "p"
        await store.commit(Write(session))
    await store.commit(Write(a_session("empty", project_key="q")))
    assert await store.latest_in_project("acme", "user-1", "p") == latest
    assert await store.latest_in_project("acme", "user-1", "q") is None

    others[0].files_changed_at = 7
    await store.commit(Write(others[0]))
    assert await store.latest_in_project("acme", "user-1", "p") == others[0]


async def test_due_follows_the_session(store):
    session = a_session()
    await store.commit(Write(session))
    assert await store.due(HUGE, None, 9) == []
    session.active = a_state()
    await store.commit(Write(session))
    await store.commit(Write(session))
    assert await store.due(0, None, 9) == [Due(0, "acme", "s", 3)]
    session.active = a_state(status="WAITING", waits_until=100)
    await store.commit(Write(session))
    assert await store.due(99, None, 9) == []
    assert await store.due(100, None, 9) == [Due(100, "acme", "s", 4)]
    session.active = None
    await store.commit(Write(session))
    assert await store.due(HUGE, None, 9) == []


async def test_due_pages_through_ties(store):
    pick = random.Random(1).choice
    sessions = [
        a_session(f"s{n}", tenant=pick("abc"), queue=[a_state(status="QUEUED", ready_at=pick([0, 1, 2, 3]))])
        for n in range(40)
    ]
    await asyncio.gather(*(store.commit(Write(session)) for session in sessions))
    listed = []
    while page := await store.due(2, listed[-1] if listed else None, 3):
        assert len(page) <= 3
        listed += page
    assert listed == sorted(Due(s.wake_at, s.tenant, s.id, 1) for s in sessions if s.wake_at <= 2)
    assert await store.due(1, Due(2, "", "", 1), 9) == []
    assert await store.due(2, None, 0) == []


@pytest.mark.parametrize("text", ["a\0b", "$where", "'; DROP TABLE sessions; --", 'a.b\n\r\u2028"\\ 🙂'])
async def test_any_text_is_only_text(store, text):
    awkward = {text: text, "$set": {"$gt": ""}, "": [HUGE, -HUGE, 0.1, None]}
    session = a_session(text, tenant=text, user_id=text, project_key=text, options=Options(name=text))
    session.active, session.files_changed_at = a_state(output=awkward), 1
    session.steers = [Steer(id=text, user_id=text, created_at=1, order=1, message=UserMessage.of(text))]
    entry = an_entry(1)
    entry.message = AssistantMessage(content=[ToolCall(id=text, name=text, arguments=awkward)])
    audit = an_audit_row(text, tenant=text, details=awkward)
    usage = UsageRow(tenant=text, date=DAY, user_id=text, model=text, input_tokens=2**40)
    assert await store.commit(Write(session, entries=[entry], audit=[audit], usage=[usage]))

    assert await store.session(text, text) == session
    assert await store.session(text, text[:1]) is None
    assert await store.sessions(text, text, text, (HUGE, text), 9) == [session]
    assert await store.latest_in_project(text, text, text) == session
    assert await store.due(0, None, 9) == [Due(0, text, text, 1)]
    assert await store.due(0, Due(0, text, text, 1), 9) == []
    assert await store.entries(session.key, 1, 9) == [entry]
    assert await store.audit(text, -HUGE, HUGE, None, 9) == [audit]
    assert await store.usage(text, DAY, DAY, ["user_id", "model"]) == [usage]
    receipt = a_receipt(text, key=text)
    assert await store.keep_receipt(receipt) == receipt


async def test_a_bad_write_fails_alone_and_leaves_its_session_as_it_was(store):
    sessions = [a_session(f"s{n}") for n in range(4)]
    writes = [Write(s, usage=[UsageRow(tenant="acme", date=DAY, tally=s.id, requests=1)]) for s in sessions]
    writes[1].usage[0].requests = HUGE
    sessions[2].head = "\ud800"
    first, overflow, surrogate, last = await asyncio.gather(
        *map(store.commit, writes), return_exceptions=True
    )
    assert (first, last) == (True, True)
    assert isinstance(overflow, OverflowError)
    assert isinstance(surrogate, ValueError)
    assert [session.version for session in sessions] == [1, 0, 0, 1]
    assert ids(await store.sessions("acme", None, None, None, 9)) == ["s3", "s0"]
    assert (await store.usage("acme", DAY, DAY))[0].requests == 2


async def test_a_cancelled_write_leaves_the_others_alone(store):
    for turns in range(1, 5):
        commits = [asyncio.create_task(store.commit(Write(a_session(f"{turns}-{n}")))) for n in range(3)]
        for _ in range(turns):
            await asyncio.sleep(0)
        commits[1].cancel()
        assert await asyncio.gather(commits[0], commits[2]) == [True, True]
        assert (await store.session("acme", f"{turns}-2")).version == 1


async def test_the_first_receipt_stands_until_it_expires_or_is_dropped(store):
    kept = await asyncio.gather(*(store.keep_receipt(a_receipt(f"r{n}")) for n in range(8)))
    assert kept == [kept[0]] * 8
    await store.drop_receipt("k")
    assert (await store.keep_receipt(a_receipt("expired", lasts=-1))).request_id == "expired"
    assert (await store.keep_receipt(a_receipt("fresh"))).request_id == "fresh"
    assert (await store.keep_receipt(a_receipt("late"))).request_id == "fresh"


async def test_the_latest_tombstone_stands_until_it_expires(store):
    def tombstone(deleted_at, key="k", lasts=60_000):
        return Tombstone(key=key, deleted_at=deleted_at, expires_at=now_ms() + lasts)

    assert await store.tombstone("k") is None
    latest = tombstone(3)
    for each in (tombstone(1), latest, tombstone(2), tombstone(1, "expired", lasts=-1)):
        await store.put_tombstone(each)
    assert await store.tombstone("k") == latest
    assert await store.tombstone("expired") is None


async def test_audit_is_ordered_by_time_then_id_within_its_range(store):
    times = {"e": 1, "a": 2, "b": 2, "f": 2, "c": 3, "d": 4}
    rows = [an_audit_row(id, timestamp) for id, timestamp in times.items()]
    await store.commit(Write(audit=[*rows, an_audit_row("x", 3, tenant="other")]))
    await store.commit(Write(audit=[an_audit_row("a", 3)]))
    assert ids(await store.audit("acme", 2, 4, None, 9)) == ["c", "f", "b", "a"]
    assert ids(await store.audit("acme", 0, 9, "f", 2)) == ["b", "a"]
    assert ids(await store.audit("acme", 0, 2, "d", 9)) == ["e"]
    assert await store.audit("acme", 0, 9, "x", 9) == []


async def test_usage_adds_up_and_groups_in_the_order_asked(store):
    def row(date=DAY, user_id="", model="", times=1, tenant="acme"):
        counts = {"input_tokens": 1, "output_tokens": 2, "cache_read_tokens": 3, "cache_write_tokens": 4}
        counts |= {"requests": 5, "tool_calls": 6, "cost": 0.25}
        counts = {name: count * times for name, count in counts.items()}
        return UsageRow(tenant=tenant, date=date, user_id=user_id, model=model, **counts)

    rows = [row(DAY, "u1", "m2"), row(DAY, "u2", "m1"), row("2026-01-02", "u1", "m1")]
    rows += [row("2026-01-03"), row(tenant="other")]
    tallies = [[each.model_copy(update={"tally": tally}) for each in rows] for tally in "abcd"]
    await asyncio.gather(*(store.commit(Write(usage=totals)) for totals in tallies))
    assert await store.usage("acme", DAY, "2026-01-02") == [row(times=8), row("2026-01-02", times=4)]
    assert await store.usage("acme", DAY, DAY, ["model"]) == [row(DAY, "", "m1", 4), row(DAY, "", "m2", 4)]
    both = [row(DAY, "u1", "m2", 4), row(DAY, "u2", "m1", 4)]
    assert await store.usage("acme", DAY, DAY, ["user_id", "model"]) == both
    assert await store.usage("acme", DAY, DAY, ["model", "user_id"]) == both[::-1]
    assert await store.usage("nobody", DAY, DAY) == []
    page = await store.usage("acme", DAY, "2026-01-03", ["user_id"], skip=1, limit=2)
    assert page == [row(DAY, "u2", "", 4), row("2026-01-02", "u1", "", 4)]


async def test_keys_are_found_by_hash_listed_and_removed(store):
    keys = [ApiKey(id=f"k{n}", hash=f"h{n}", tenant=tenant, created_at=n) for n, tenant in enumerate("aba")]
    for key in reversed(keys):
        await store.add_key(key)
    with pytest.raises(Conflict):
        await store.add_key(keys[0].model_copy(update={"id": "other"}))
    assert await store.key("h1") == keys[1]
    assert (await store.keys(None), await store.keys("a")) == (keys, keys[::2])
    assert [await store.remove_key("k1"), await store.remove_key("k1")] == [True, False]
    assert await store.key("h1") is None


async def test_blobs_and_entries_count_towards_the_tenants_bytes_until_the_purge(store):
    session, other = a_session("a"), a_session("b")
    other.file_bytes = 1 << 40
    await store.commit(Write(session, [an_entry(1, "é" * 50_000)], blobs={"long": "\0" + "x" * 99_999}))
    await store.commit(Write(other))
    assert 200_000 < session.text_bytes < 201_000
    assert await store.session("acme", "a") == session
    assert await store.blob(session.key, "long") == "\0" + "x" * 99_999
    assert await store.blob(other.key, "long") is None
    assert await store.stored_bytes("acme") == session.stored_bytes + other.stored_bytes
    assert await store.stored_bytes("another") == 0
    await store.purge(session)
    assert await store.blob(session.key, "long") is None
    assert await store.stored_bytes("acme") == other.stored_bytes
    for size in (1, 2):
        await store.count_audit_bytes("acme", size)
    assert await store.stored_bytes("acme") == other.stored_bytes + 3


async def test_large_sessions_and_runs_make_short_pages(store):
    sessions = [a_session(f"s{n}") for n in range(6)]
    for n, session in enumerate(sessions):
        run = a_run(sessions[0], f"run-{n}")
        session.options.name = run.state.final_text = "x" * 1_500_000
        await store.commit(Write(session, new_runs=[run]))
    assert [each.id for each in await store.sessions("acme", None, None, None, 100)] == ["s5", "s4", "s3"]
    assert [each.id for each in await store.runs(sessions[0].key, "run-5", 100)] == [
        "run-4",
        "run-3",
        "run-2",
    ]
