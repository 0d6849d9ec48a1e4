"""The promises, checked from what a conversation's clients saw and what the store holds."""

from collections import Counter
from datetime import datetime
from itertools import combinations, groupby, pairwise

from tests.support.api import LAST

UNKNOWN = "outcome is unknown"
STOPPED = "the run was stopped"
CUT = "aborted", "error"


def violations(talk, stored, served, outside, history):
    """`served` has the user texts and the reported usage of each request that the model got."""
    if talk.stuck:
        yield talk.stuck
        return
    yield from one_writer(stored)
    yield from nothing_acknowledged_is_lost(talk, stored)
    yield from refusals_have_a_cause(talk.refusals, history)
    yield from effects_show_once(talk, stored, outside, history)
    yield from stored_in_order(talk.accepted, stored.entries, started_while_held(stored))
    yield from sent_as_stored(stored, served)
    yield from usage_adds_up(stored, served)
    yield from (f"the watcher: {violation}" for violation in watcher_misses_nothing(talk.watched, stored))
    yield from ids_rise(talk.watched)
    yield from nothing_follows_an_ending(talk.watched)
    runs = {run["id"]: run for run in stored.runs}
    for prompt in talk.prompts:
        entries = [e for e in stored.entries if e["runId"] == prompt.run_id and e["type"] == "message"]
        watched = [event for event in talk.watched if event["runId"] == prompt.run_id]
        for violation in (
            *one_ending(prompt, runs.get(prompt.run_id), history),
            *ids_rise(prompt.events),
            *said_means_stored(prompt.events + watched, entries),
            *no_silent_gap(prompt.events, entries),
        ):
            yield f"{prompt.run_id}: {violation}"


def one_writer(stored):
    if stored.tree != stored.entries:
        yield "the history has a branch"
    order = [run_id for run_id, _ in groupby(entry["runId"] for entry in stored.entries)]
    if len(order) != len(set(order)):
        yield f"runs did not write one after another: {order}"
    replies = [entry for entry in stored.entries if entry["stopReason"] == "toolUse"]
    calls = [block["id"] for reply in replies for block in reply["content"] if block["type"] == "toolCall"]
    results = [entry["toolCallId"] for entry in stored.entries if entry["role"] == "tool"]
    if results != calls:
        yield "calls and results are not in pairs"


def nothing_acknowledged_is_lost(talk, stored):
    if sorted(run["id"] for run in stored.runs) != sorted(prompt.run_id for prompt in talk.prompts):
        yield "the stored runs are not the accepted ones"
    started = {run["id"] for run in stored.runs if run["startedAt"]}
    prompts = [prompt.text for prompt in talk.prompts if prompt.run_id in started]
    texts = Counter(entry["text"] for entry in stored.entries if entry["role"] == "user")
    for text in {*prompts, *talk.steers, *texts}:
        if texts[text] != (text in prompts or text in talk.steers):
            yield f"a user's message is stored {texts[text]} times: {text[-60:]}"


def started_while_held(stored):
    """A failed snapshot holds the queue until a caller starts a run. These are the ids of such runs."""
    runs = {run["id"]: run for run in stored.runs}
    order = [runs[run_id] for run_id, _ in groupby(entry["runId"] for entry in stored.entries)]
    return {
        run["id"]
        for before, run in pairwise(order)
        if before["failureType"] == "WORKSPACE_SNAPSHOT_FAILED" and run["createdAt"] >= before["endedAt"]
    }


def stored_in_order(accepted, entries, while_held=()):
    """An INTERRUPT may pass a FOLLOWUP.

    A queued prompt may also be passed by a steer that an earlier run took, and by a run that ends a hold.
    """
    said = {entry["text"]: (place, entry) for place, entry in enumerate(entries) if entry["role"] == "user"}
    for older, newer in combinations([each for each in accepted if each.text in said], 2):
        (older_place, older_entry), (newer_place, newer_entry) = said[older.text], said[newer.text]
        queued = older.mode in ("FOLLOWUP", "INTERRUPT")
        taken = newer.mode == "STEER" and newer_entry["runId"] != older_entry["runId"]
        jumped = (older.mode, newer.mode) == ("FOLLOWUP", "INTERRUPT")
        ends_hold = newer.mode != "STEER" and newer_entry["runId"] in while_held
        if newer_place < older_place and not (jumped or (queued and (taken or ends_hold))):
            yield (
                f"{newer.mode} {newer_entry['id']} is stored before the older "
                f"{older.mode} {older_entry['id']}"
            )


def sent_as_stored(stored, served):
    """Each request holds the user's messages so far in their stored order, and one holds them all."""
    texts = [entry["text"] for entry in stored.entries if entry["role"] == "user"]
    for number, request in enumerate(served):
        if request["texts"] != texts[: len(request["texts"])]:
            yield f"the model's request {number} does not hold the user's messages as they are stored"
    if stored.runs[0]["status"] == "COMPLETED" and not any(each["texts"] == texts for each in served):
        yield "no request to the model holds all of the user's messages"


def usage_adds_up(stored, served):
    """Usage is what the model reported, except for replies that the server did not read to their end.

    A reply that was cut counts by the server's estimate. One that was lost with its node may not count.
    """
    replies = [entry for entry in stored.entries if entry["role"] == "assistant"]
    whole = [reply["usage"] for reply in replies if reply["stopReason"] not in CUT]
    reports = Counter(tuple(request["usage"]) for request in served)
    if unknown := Counter((usage["inputTokens"], usage["outputTokens"]) for usage in whole) - reports:
        yield f"stored replies have usage that the model did not report: {list(unknown)}"
    lost_a_node = any(run["resumes"] for run in stored.runs)
    for column, (name, total) in enumerate(
        [("inputTokens", "totalInputTokens"), ("outputTokens", "totalOutputTokens")]
    ):
        billed = sum(day[total] for day in stored.usage)
        least, most = sum(usage[name] for usage in whole), sum(each["usage"][column] for each in served)
        if not lost_a_node and len(whole) == len(replies):
            least = most
        if not least <= billed <= most:
            yield f"{total} is {billed}, but should be from {least} to {most}"
        # With the estimates for cut replies, the runs give the exact figure.
        if not lost_a_node and billed != (of_runs := sum(run["usage"][name] for run in stored.runs)):
            yield f"{total} is {billed}, but the runs used {of_runs}"
    started = sum(bool(run["startedAt"]) for run in stored.runs)
    if not lost_a_node and (counted := sum(day["totalRequests"] for day in stored.usage)) != started:
        yield f"totalRequests is {counted}, but {started} runs started"


def effects_show_once(talk, stored, outside, history):
    """The files hold what the successful calls wrote, and nothing of a call that a full disk made fail."""
    happened = Counter(stored.log) + outside
    if stray := set(stored.log) - {effect for prompt in talk.prompts for effect in prompt.effects}:
        yield f"the log has lines that no call wrote: {sorted(stray)}"
    asked_at = {entry["id"]: entry["createdAt"] for entry in stored.entries}
    for prompt in talk.prompts:
        results = [e for e in stored.entries if e["runId"] == prompt.run_id and e["role"] == "tool"]
        completed = prompt.events[-1]["name"] == "run_completed"
        if completed and len(results) != len(prompt.effects):
            yield f"{prompt.run_id} has {len(results)} results for {len(prompt.effects)} calls"
        for number, effect in enumerate(prompt.effects):
            result = results[number] if number < len(results) else None
            if not result or result["text"].startswith("Not run"):
                allowed = [0]
            elif not result["isError"]:
                allowed = [1]
            elif effect.startswith("delete"):
                allowed = [0, 1]  # nothing can undo an outside call
            elif not completed and (STOPPED in result["text"] or UNKNOWN in result["text"]):
                allowed = [0, 1]  # it was stopped half way
            else:
                allowed = [0]
                if not history.disk_was_full(*_seconds(asked_at[result["parentId"]], result["createdAt"])):
                    yield f"{effect!r} failed although the disk had room: {result['text']!r}"
            if happened[effect] not in allowed:
                yield f"{effect!r} took effect {happened[effect]} times: {result and result['text']!r}"


def _seconds(*timestamps):
    return [datetime.fromisoformat(each).timestamp() for each in timestamps]


def refusals_have_a_cause(answers, history):
    """Only a full disk explains a lack of space. Any fault explains a 503, a lost connection or a lock."""
    for status, code, began, ended in answers:
        if code == "disk_full":
            explained = history.disk_was_full(began, ended)
        elif status in (None, 503) or (status, code) == (409, "session_busy"):
            explained = history.disturbed(began, ended)
        else:
            explained = status == 200
        if not explained:
            yield f"no fault explains the answer {status} {code} at {ended:.1f}"


def uploads_are_kept(uploads, stored):
    """An acknowledged upload is whole, and a refused one is absent. One in doubt may be either."""
    for session, path, digest, answer in uploads:
        allowed = {200: [digest], 503: [digest, 404], None: [digest, 404]}.get(answer.status, [404])
        if (found := stored[session, path]) not in allowed:
            what = (
                f"gives {found}"
                if isinstance(found, int)
                else "is there"
                if found == digest
                else "is damaged"
            )
            yield f"{session}/{path} was answered with {answer.status} at {answer.ended:.1f}, and {what}"


def liveness_answers(probes, history):
    """Whatever happens to the disk, the store or Redis. Only a fault of the node itself excuses it."""
    for node, (status, _, began, ended) in probes:
        if status != 200 and not history.struck_node(node, began, ended):
            yield f"the liveness of node {node} gave {status or 'no answer'} from {began:.1f} to {ended:.1f}"


def no_node_dies(exits):
    for sent, code in exits:
        if (sent, code) != ("SIGTERM", 0):
            yield f"a node exited with {code} after {sent or 'no signal'}"


def new_work_succeeds(outputs):
    for node, output in enumerate(outputs):
        if output != "again":
            yield f"after the faults, new work on node {node} gave {output}"


def one_ending(prompt, run, history):
    last = prompt.events[-1]
    if [event for event in prompt.events if event["name"] in LAST] != [last] or not run:
        yield "it has not exactly one last event"
        return
    # A last event is sent again, under a new id, if Redis loses it before the store has its id.
    ids = {last["id"], run["terminalEventId"] or "0-0"}
    times = sorted(_position(id)[0] / 1000 for id in ids)
    if run["status"] != last["data"]["status"] or (len(ids) > 1 and not history.lost_redis(*times)):
        yield f"it is stored as {run['status']} at {run['terminalEventId']}, but ended with {last}"
    if run["failureType"] == "RECOVERY_EXHAUSTED":
        expected = run["resumes"] >= 3
    elif run["failureType"] == "WORKSPACE_SNAPSHOT_FAILED":
        expected = history.disk_was_full(*_seconds(run["startedAt"] or run["endedAt"], run["endedAt"]))
    elif run["status"] == "ABORTED":
        expected = prompt.abort_applied is not None or prompt.interrupted
    else:
        expected = not prompt.abort_applied and run["finalText"] in (prompt.answer, "ok")  # "ok" for a steer
    if not expected:
        yield f"nothing explains its ending: {last['data']}"
    if prompt.refused_when_idle:
        yield "it was refused although the run before it had ended"


def nothing_follows_an_ending(events):
    """Except for a `resync` and then the same ending. That `resync` may carry the run's id."""
    endings, excused = {}, {}
    for event in events:
        run_id = event["runId"]
        if event["name"] == "resync":
            excused = dict(endings)
        elif run_id in endings and excused.pop(run_id, None) != event["data"]:
            yield f"{run_id}: {event['name']} {event['id']} follows its last event"
        if event["name"] in LAST:
            endings[run_id] = event["data"]


def ids_rise(events):
    for before, after in pairwise(event for event in events if event["id"]):
        if _position(after["id"]) <= _position(before["id"]):
            yield f"the event {after['id']} came after {before['id']}"


def _position(event_id):
    return tuple(map(int, event_id.split("-")))


def said_means_stored(events, entries):
    texts = {entry["id"]: entry["text"] for entry in entries}
    for event in events:
        data, member = event["data"], {"message_end": "text", "tool_completed": "result"}.get(event["name"])
        if member and texts.get(data["entryId"]) != data[member]:
            yield f"{event['name']} {event['id']} reports what is not stored"


def no_silent_gap(events, entries):
    """Each stored step is said once and in order, after its deltas or its `tool_started`.

    A `resync` excuses one jump. Of the steps that the log lacks, a successor then sends only the ends.
    """
    places = {entry["id"]: place for place, entry in enumerate(entries)}
    due, may_jump, catching_up, streamed, calls = 0, False, False, "", set()
    for event in events:
        name, data = event["name"], event["data"]
        if name == "resync":
            may_jump = catching_up = True
        elif name == "message_start" and data["role"] == "assistant":
            catching_up, streamed = False, ""
        elif name == "message_delta":
            streamed += data["delta"]
        elif name == "tool_started":
            catching_up = False
            calls.add(data["toolCallId"])
        elif name in ("message_end", "tool_completed") and data["entryId"] in places:
            if name == "tool_completed":
                whole = data["toolCallId"] in calls
            else:
                whole = data["role"] == "user" or streamed == data["text"]
            if not (whole or catching_up) or not (places[data["entryId"]] == due or may_jump):
                yield f"events are missing or repeated before {name} {event['id']}, with no resync"
            due, may_jump, streamed = places[data["entryId"]] + 1, False, ""
    if due != len(entries) and not may_jump:
        yield "events are missing before the last one, with no resync"


def watcher_misses_nothing(events, stored):
    """A reader of the whole session gets each step and each ending, or a `resync` in its place."""
    yield from no_silent_gap(events, [entry for entry in stored.entries if entry["type"] == "message"])
    for run in stored.runs:
        own = [place for place, event in enumerate(events) if event["runId"] == run["id"]]
        ended = any(events[place]["name"] in LAST for place in own)
        if not ended and not any(event["name"] == "resync" for event in events[max(own, default=0) :]):
            yield f"the last event of {run['id']} is missing, with no resync"


def figures(talk, stored):
    events = [event for prompt in talk.prompts for event in prompt.events]
    results = [entry for entry in stored.entries if entry["role"] == "tool"]
    counts = Counter(f"runs: {run['failureType'] or run['status']}" for run in stored.runs)
    counts["runs"] = len(talk.prompts)
    counts["runs that were queued"] = sum(p.events[0]["name"] == "queue_updated" for p in talk.prompts)
    counts["takeovers"] = sum(run["resumes"] for run in stored.runs)
    counts["tool calls"] = len(results)
    counts["tool calls with an unknown outcome"] = sum(UNKNOWN in entry["text"] for entry in results)
    counts["tool calls that failed for lack of space"] = sum(
        entry["isError"]
        and entry["toolName"] == "bash"
        and STOPPED not in entry["text"]
        and UNKNOWN not in entry["text"]
        and not entry["text"].startswith("Not run")
        for entry in results
    )
    counts.update(f"requests refused: {answer.status} {answer.code}" for answer in talk.refusals)
    counts["steers"] = len(talk.steers)
    counts["interrupts"] = sum(prompt.mode == "INTERRUPT" for prompt in talk.prompts)
    counts["conversations"] = 1
    counts["conversations that lost a node"] = int(any(run["resumes"] for run in stored.runs))
    counts["events"] = len(events)
    counts["events: resync"] = sum(event["name"] == "resync" for event in events)
    endings = [event["runId"] for event in talk.watched if event["name"] in LAST]
    counts["events: last event seen again after resync"] = len(endings) - len(set(endings))
    counts["reconnections"] = sum(prompt.connections - 1 for prompt in talk.prompts)
    counts["reconnections of watchers"] = max(talk.watcher_connections - 1, 0)
    return counts
