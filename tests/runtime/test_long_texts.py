"""Long system prompts and steers are stored beside the session, and reach the model whole."""

import pytest

from tests.support.rig import CALLER, read_all

LONG = "é" * 100_000


async def document(rig, session="main"):
    return (await rig.node.store.session(CALLER.tenant, session)).model_dump_json()


async def test_a_long_system_prompt_is_stored_once_and_follows_the_session(rig):
    for _ in range(3):
        await rig.send(prompt="hi", systemPrompt=LONG)
    await rig.send(prompt="hi")
    fork = (await rig.command("fork"))["forkSessionId"]
    assert (await rig.get("/api/sessions/main"))["storedBytes"] < 250_000
    assert len(await document(rig)) < 3000
    await rig.send(prompt="hi", systemPrompt="Short.")
    await rig.send(prompt="hi")
    await rig.http.delete("/api/sessions/main")
    await rig.send(fork, prompt="hi")
    systems = [request.system.partition("\n")[0] for request in rig.model.requests]
    assert systems == [LONG] * 4 + ["Short."] * 2 + [LONG]


@pytest.mark.parametrize("taken_by", ["the run", "the next run", "navigate"])
async def test_a_long_steer_waits_beside_the_session(rig, taken_by):
    gate = rig.hold()
    run = await rig.start(prompt="hi")
    await gate.reached.wait()
    await rig.send(command="steer", prompt=LONG)
    assert len(await document(rig)) < 4000
    assert (await rig.get("/api/sessions/main"))["pendingSteers"][0]["text"] == LONG[:1000]
    if taken_by != "the run":
        await rig.command("abort")
    gate.open()
    await read_all(run)
    if taken_by == "the next run":
        await rig.send(prompt="next")
    if taken_by == "navigate":
        await rig.command("navigate", entryId=(await rig.get("/api/sessions/main/entries"))[0]["id"])
    else:
        assert any(LONG in message.text for message in rig.model.requests[-1].messages)
    assert [entry["text"] for entry in await rig.get("/api/sessions/main/entries", tree=True)].count(
        LONG
    ) == 1
