"""The transitions, driven through random commands, crashes and takeovers, with no node."""

import random
import re
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from delphi_agent import runtime
from delphi_agent.agent.turn import Stop
from delphi_agent.errors import DelphiError, Rejected
from delphi_agent.llm.messages import UserMessage
from delphi_agent.protocol.runs import Answer, PendingInput
from delphi_agent.runtime.sessions import transitions
from delphi_agent.store.records import RunInput, Session

HOUR_MS = 3_600_000
# The diagram in the runtime's docstring, so that it cannot drift from the code.
DRAWN = {
    (before, after)
    for before, afters in re.findall(r"^ +(\S+) +--\w+-+> +(\w+(?: or \w+)?)", runtime.__doc__, re.MULTILINE)
    for after in afters.split(" or ")
}


class World:
    """One stored session, its callers, a scheduler, and the node that works on it, if that is alive.

    Messages are numbered in the order in which they are sent, and a run has the number of its prompt.
    """

    def __init__(self, seed):
        self.random, self.numbers, self.now = random.Random(seed), count(1), 1000
        self.stored = Session(tenant="t", id="s", key="k", user_id="u", created_at=0, updated_at=0, version=1)
        self.node_alive = False
        self.statuses, self.edges, self.endings = {}, set(), Counter()
        self.steers, self.withdrawn, self.jumped_queue = set(), set(), set()
        self.urgent = {}  # the mode of each prompt that was queued, but not as a follow-up
        self.delivered = []

    def commit(self, change):
        """Stores a change as JSON, as a store would. A refused one must leave the session as it was."""
        session = Session.model_validate_json(self.stored.model_dump_json())
        try:
            result = change(session)
        except (DelphiError, Rejected):
            assert session == self.stored
            raise
        session.version += 1
        self.stored = session
        self.check()
        return result

    def check(self):
        session = self.stored
        runs = [run for run in (session.active, *session.queue, *session.outbox) if run]
        assert len({run.id for run in runs}) == len(runs)
        assert not (session.active and session.compacting)
        assert {run.status for run in session.queue} <= {"QUEUED"}
        assert [run.id for run in runs if run.ended] == [run.id for run in session.outbox]
        assert session.queue or not session.held_until
        for run in runs:
            assert bool(run.pending_inputs) == bool(run.waits_until) == (run.status == "WAITING")
            if (before := self.statuses.get(run.id, "(new)")) != run.status:
                self.edges.add((before, run.status))
            self.statuses[run.id] = run.status
        assert self.statuses.keys() == {run.id for run in runs} | self.endings.keys()
        self.check_sweep_finds_work()

    def check_sweep_finds_work(self):
        due = self.stored.wake_at is not None and self.stored.wake_at <= self.now
        assert due == (transitions.next_step(self.stored, self.now) != "idle")

    def deliver(self, messages):
        self.delivered += [int(message.text) for message in messages]

    def activate(self, session, run):
        input = RunInput(message=UserMessage.of(run.id))
        steers = transitions.activate(session, run, input, "node", self.now)
        opening = [*(steer.message for steer in steers), input.message]
        self.deliver(opening)
        numbers = [int(message.text) for message in opening]
        assert numbers == sorted(numbers)
        assert numbers[-1] == int(run.id), "a steer got the last word"
        assert all(int(steer.id) > int(run.id) for steer in session.steers), "a prompt passed an older steer"
        self.node_alive = True

    # Callers

    def prompt(self):
        number = next(self.numbers)
        mode = self.random.choice(["FOLLOWUP"] * 4 + ["INTERRUPT"])
        if not self.stored.busy:  # in a busy session a STEER is no run
            mode = self.random.choice([mode, "STEER"])

        def admit(session):
            run = transitions.accept(session, str(number), "u", self.now)
            if mode != "FOLLOWUP" or session.held_until:
                self.jumped_queue.add(number)
            if session.busy or session.compacting:
                transitions.enqueue(session, run, mode)
                if mode != "FOLLOWUP":
                    self.urgent[number] = mode
            else:
                self.activate(session, run)

        self.commit(admit)

    def steer(self):
        number = next(self.numbers)
        message = UserMessage.of(str(number))
        self.commit(lambda session: transitions.add_steer(session, str(number), "u", message, self.now))
        self.steers.add(number)

    def withdraw_steer(self):
        number = self.random.choice(sorted(self.steers)[-3:] or [0])
        pending = number in self.steers - self.withdrawn - set(self.delivered)
        assert self.commit(lambda session: transitions.withdraw_steer(session, str(number))) == pending
        if pending:
            self.withdrawn.add(number)

    def abort(self):
        run_id = self.random.choice([None, *list(self.statuses)[-4:]])
        is_open = self.statuses.get(run_id) in ("ACCEPTED", "QUEUED", "RUNNING", "WAITING")
        session = self.stored
        has_work = session.active or session.compacting or not all(r.abort_requested for r in session.queue)
        expected = is_open if run_id else bool(has_work)
        run_id = run_id or transitions.run_to_abort(session)
        assert self.commit(lambda session: transitions.abort(session, run_id, self.now)) == expected

    def respond(self):
        calls = self.random.choice(["a", "b", "ab", "ab", "ax"])
        answers = [Answer(tool_call_id=call, decision="allow") for call in calls]
        self.commit(lambda session: transitions.answer(session.active, answers, self.now))

    def compact(self):
        if not self.stored.busy and not self.stored.compacting:
            self.commit(lambda session: transitions.start_compacting(session, "node"))
            self.node_alive = True

    # The node that holds the session

    def work(self, may_wait=True):
        if self.node_alive and self.stored.compacting:
            self.commit(transitions.end_compacting)
            self.node_alive = False
        elif self.node_alive:
            self.commit(lambda session: self.take_step(session, session.active, may_wait))
            self.node_alive = bool(self.stored.active) and self.stored.active.status == "RUNNING"

    def take_step(self, session, run, may_wait):
        step = self.random.choice(["steers", "steers", "complete", "fail", *["wait"] * may_wait])
        if step == "steers":
            taken = transitions.take_steers(session)
            assert not (taken and run.abort_requested)
            self.deliver([steer.message for steer in taken])
        elif run.resumes > transitions.MOST_RESUMES:
            transitions.fail(session, run, Stop("RECOVERY_EXHAUSTED", ""), self.now)
        elif step == "fail":
            kind = self.random.choice(["MODEL_ERROR", "WORKSPACE_SNAPSHOT_FAILED"])
            transitions.fail(session, run, Stop(kind, ""), self.now)
        elif not (transitions.may_wait if step == "wait" else transitions.may_complete)(session):
            if transitions.abort_requested(session):
                transitions.fail(session, run, transitions.aborted(), self.now)
        elif step == "wait":
            run.answers = {}
            calls = [PendingInput(tool_call_id=id, kind="approval", tool_name="x", args={}) for id in "ab"]
            transitions.wait(run, calls, self.now)
        else:
            assert not session.steers, "a run completed without its steers"
            assert not run.abort_requested
            newer = [mode for number, mode in self.urgent.items() if number > int(run.id)]
            assert not (int(run.id) in self.urgent and "INTERRUPT" in newer), "it outlived a newer interrupt"
            transitions.complete(session, run, "done", None, self.now)

    def crash(self):
        self.node_alive = False

    def let_time_pass(self):
        self.now += self.random.choice([1, 1, 2 * HOUR_MS, 25 * HOUR_MS])
        self.check_sweep_finds_work()

    # The scheduler

    def schedule(self):
        match transitions.next_step(self.stored, self.now):
            case "expire_hold":
                self.commit(lambda session: transitions.expire_hold(session, self.now))
            case "send_endings":
                self.endings.update(run.id for run in self.stored.outbox)
                self.commit(lambda session: session.outbox.clear())
            case "working" if self.node_alive:
                pass
            case "working" if self.stored.compacting:
                self.commit(transitions.end_compacting)
            case "working" | "start" if self.stored.active:
                if self.stored.active.status == "RUNNING":
                    self.edges.add(("RUNNING", "RUNNING"))
                    assert not transitions.needs_slot(self.stored.active), "a takeover had to wait in line"
                self.commit(lambda session: transitions.resume(session.active, "node"))
                self.node_alive = True
            case "start":
                self.commit(lambda session: self.activate(session, session.queue[0]))

    def play(self, moves):
        callers = [self.prompt, self.steer, self.withdraw_steer, self.abort, self.respond, self.compact]
        choices = [*callers, self.respond, self.crash, self.let_time_pass, *[self.work, self.schedule] * 4]
        for _ in range(moves):
            with suppress(DelphiError, Rejected):
                self.random.choice(choices)()

    def settle(self):
        """With no more commands or crashes, all work must come to an end."""
        for _ in range(2000):
            if self.stored.wake_at is None:
                return
            self.now = max(self.now, self.stored.wake_at)
            self.schedule()
            self.work(may_wait=False)
        pytest.fail("the session never became idle")


@pytest.mark.parametrize("seed", range(40))
def test_every_run_ends_once_and_every_message_arrives_once_in_order(seed):
    world = World(seed)
    world.play(400)
    world.settle()

    assert world.endings == Counter(world.statuses.keys())
    assert set(world.statuses.values()) <= {"COMPLETED", "FAILED", "ABORTED"}
    assert len(set(world.delivered)) == len(world.delivered)

    steers = [number for number in world.delivered if number in world.steers]
    pending = [int(steer.id) for steer in world.stored.steers]
    assert steers + pending == sorted(world.steers - world.withdrawn)
    prompts = [number for number in world.delivered if number not in world.steers | world.jumped_queue]
    assert prompts == sorted(prompts)
    urgent = [number for number in world.delivered if number in world.urgent]
    assert urgent == sorted(urgent)
    completed = {int(run_id) for run_id, status in world.statuses.items() if status == "COMPLETED"}
    assert completed <= set(world.delivered)


def test_the_diagram_shows_exactly_the_changes_of_state_that_happen():
    seen = set()
    for seed in range(10):
        world = World(seed)
        world.play(600)
        seen |= world.edges
    assert seen == DRAWN
