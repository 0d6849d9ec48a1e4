"""Cases on what one run can do."""

import json
import random
import statistics
import subprocess
import time

from benchmarks.wide import inputs
from tests.support.api import bash, call, script, words


async def replay(bench, calls):
    await bench.start()
    step = {"words": 100, "tools": [{"name": "ls", "args": {}}] * 4}
    live = await bench.run("chat", *[step] * (calls // 4))
    ids, run_id = [event["eventId"] for event in live], live[0]["runId"]

    async def over_http(**query):
        events = bench.stream("GET", "/api/chat/events", params={"runId": run_id, **query})
        return [event["eventId"] async for event in events]

    async def through_sdk():
        return [event.id async for event in bench.sdk.session("chat").run(run_id)]

    assert await bench.median("the whole run, HTTP", over_http) == ids
    assert await bench.median("the whole run, SDK", through_sdk) == ids
    assert (
        await bench.median("the last 10 events, HTTP", lambda: over_http(lastEventId=ids[-11])) == ids[-10:]
    )


async def command(bench, count):
    await bench.start()
    await bench.sdk.session("work").files.upload_archive(inputs.archive(inputs.repository(count)))
    line, bare = "echo x >> log.txt; wc -l < log.txt", []
    for _ in range(30):
        began = time.monotonic()
        subprocess.run(["bash", "-c", line], cwd=bench.folder, capture_output=True, check=True)
        bare.append(1000 * (time.monotonic() - began))
    runs = [await bench.run("work", *[bash(line)] * 5) for _ in range(20)]
    assert [int(result) for run in runs for result in run.results] == list(range(1, 101))
    first, later = [run.call_ms[0] for run in runs], [ms for run in runs for ms in run.call_ms[1:]]
    for what, spent, under in (("a run's first", first, None), ("a later one", later, 15)):
        bench.report(
            f"{what}, over the bare command", statistics.median(spent) - statistics.median(bare), under=under
        )
    assert await bench.median("a run with one, CLI", lambda: bench.cli(script(bash(line))), 3) == "ok"


async def skills(bench, count):
    await bench.start()

    async def cpu_ms_per_run(runs=200):
        await bench.run(None)
        before = bench.server.cpu_seconds()
        for _ in range(runs):
            await bench.run(None)
        return 1000 * (bench.server.cpu_seconds() - before) / runs

    without = await cpu_ms_per_run()
    inputs.skills(bench.folder / "skills", count)
    with bench.timed("load", under=1000):
        loaded = await bench.sdk.reload_catalog()
    assert (loaded.skills, loaded.problems) == (count, [])
    assert len(await bench.median("list, SDK", bench.sdk.skills)) == count
    bench.report("added CPU per run", await cpu_ms_per_run() - without)
    for what in ("the first run that uses one", "a later such run"):
        with bench.timed(what):
            events = await bench.run(None, call("skill", name="skill-7"), bash("ls /skills | wc -l"))
        assert "# Skill 7" in events.results[0]
        assert int(events.results[1]) == count


async def subagents(bench, count):
    """In waves of eight, the most at once. Each lists the files and then answers."""
    await bench.start()

    def spawn(number):
        task = script(call("ls"), {"text": f"report {number}"})
        return {"name": "subagent_spawn", "args": {"role": "RESEARCHER", "task": task, "mode": "sync"}}

    waves = [{"tools": [spawn(first + n) for n in range(8)]} for first in range(0, count, 8)]
    events = await bench.median("HTTP", lambda: bench.run(None, *waves), 3)
    assert [json.loads(result)["summary"] for result in events.results] == [
        f"report {n}" for n in range(count)
    ]
    session = bench.sdk.session("sdk")
    assert (await bench.median("SDK", lambda: session.prompt(script(*waves)), 1)).text == "ok"
    first = next(event["subagentId"] for event in events if event["subagentId"])
    session = bench.sdk.session(events[0]["sessionId"])
    transcript = await bench.median(
        "read the first one's transcript", lambda: session.entries(subagent_id=first)
    )
    assert "report 0" in [entry.text for entry in transcript]


async def long_call(bench, kilobytes):
    """A `write` whose arguments come twelve characters at a time. A reply may have 1.5 million."""
    await bench.start()
    await bench.run(None, call("write", path="warm-up", content=""))
    content = inputs.text(random.Random(kilobytes), kilobytes * 900)  # escapes make up the rest
    step = call("write", path="big.txt", content=content)
    for model, form in (("claude", "Anthropic"), ("gpt", "OpenAI")):
        before = bench.server.cpu_seconds()
        with bench.timed(f"{form} format, HTTP"):
            await bench.post(model, prompt=script(step), modelId=model)
        bench.report(f"{form} format, the server's CPU", 1000 * (bench.server.cpu_seconds() - before))
        assert await bench.sdk.session(model).files.read("big.txt") == content.encode()
    with bench.timed("SDK"):
        assert (await bench.sdk.session("sdk").prompt(script(step))).text == "ok"
    with bench.timed("CLI"):
        assert await bench.cli(script(step)) == "ok"
    with bench.timed("refusing one of 2 MB"):
        step = call("write", path="big.txt", content=inputs.text(random.Random(0), 2_000_000))
        assert "longer than the limit" in (await bench.post(None, prompt=script(step))).last["message"]


async def long_prompt(bench, kilobytes):
    model = {"id": "claude", "provider": "test", "api": "anthropic-messages", "base-url": bench.model.url}
    await bench.start({"models": [{**model, "context-window": 2_000_000}]})
    await bench.run(None)
    prompt = script({"words": 5}, tag="long") + inputs.text(random.Random(kilobytes), kilobytes * 1000)
    with bench.memory("added memory"), bench.timed("HTTP"):
        assert (await bench.post(None, prompt=prompt)).last["finalText"] == words(5)
    assert (await bench.model_requests("long"))[0]["messages"][0]["content"][0]["text"] == prompt
    with bench.timed("SDK"):
        assert (await bench.sdk.session("sdk").prompt(prompt)).text == words(5)
    with bench.timed("CLI"):
        assert await bench.cli(prompt) == words(5).strip()
