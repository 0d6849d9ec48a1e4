"""Sessions, their tree and their files."""

import io
import re
import tarfile

import pytest
from PIL import Image
from playwright.async_api import expect

from delphi_agent.llm.scripted import call, say
from tests.support.browser import button, chat, message_box, said, session_of

pytestmark = pytest.mark.asyncio(loop_scope="module")


def png(name):
    Image.new("RGB", (30, 20), "teal").save(data := io.BytesIO(), "PNG")
    return {"name": name, "mimeType": "image/png", "buffer": data.getvalue()}


async def test_sessions_are_paged_renamed_and_deleted(page, site):
    for number in range(52):
        await site.api.post("/api/sessions", json={"sessionId": f"s{number:02}"})
    await page.reload()
    links = page.get_by_role("navigation", name="Sessions").get_by_role("link")
    await expect(links).to_have_count(50)
    await button(page, "Show more sessions").click()
    await links.filter(has_text="s00").click()
    await button(page, "Rename session").click()
    await page.keyboard.type("<b>Oldest</b>\n")
    await expect(page.get_by_role("heading", level=1)).to_have_text("<b>Oldest</b>")
    await expect(links).to_have_count(52)
    await button(page, "Delete session").click()
    await button(page, "Delete").click()
    await expect(links).to_have_count(51)
    assert (await site.api.get("/api/sessions/s00")).status_code == 404
    await page.go_back()
    await expect(page.locator("main")).to_contain_text("No such session")


async def test_the_chosen_model_and_agent_stick_to_the_session(page, start, model):
    known = {"provider": "test", "api": "scripted", "api-key-env": "none"}
    pi = {
        "models": [{"id": "small", **known}, {"id": "large", **known}],
        "defaults": {"provider": "test", "model-id": "small"},
        "agents": {"terse": {"system-prompt": "Be terse.", "model-id": "small"}},
    }
    await start(app_options={"providers": {"scripted": model}}, pi=pi)
    models, agents = page.get_by_role("combobox", name="Model"), page.get_by_role("combobox", name="Agent")
    await models.select_option("large")
    await chat(page, "one")
    await page.reload()
    await expect(models).to_have_value("large")
    await agents.select_option("terse")
    await expect(models).to_be_disabled()
    await chat(page, "two")
    assert [request.model.id for request in model.requests] == ["large", "small"]
    assert model.requests[1].system.startswith("Be terse.")


async def test_going_back_branches_the_tree_and_a_fork_takes_the_path(page, site, model):
    model.play(say("A"), call("write", path="late.txt", content="x"), say("B"), say("C"))
    await chat(page, "one", "A")
    await chat(page, "two", "B")
    await expect(page.locator(".files li")).to_contain_text(["late.txt"])
    await button(page, "Tree").click()
    await page.get_by_role("radio", name="Agent A").check()
    await button(page, "Go back here").click()
    await expect(said(page)).to_have_text(["one", "A"])
    await chat(page, "three", "C")
    await expect(page.locator(".steps .current")).to_have_text(["Youone", "AgentA", "Youthree", "AgentCNow"])
    lanes = await page.locator(".tree circle").evaluate_all("dots => dots.map(dot => dot.cx.baseVal.value)")
    assert lanes == [8, 8, 24, 24, 24, 8, 8]
    await button(page, "Files").click()
    await expect(page.locator(".files li")).to_have_count(0)
    await button(page, "Tree").click()
    await page.get_by_role("radio", name="Agent B").check()
    await button(page, "Fork").click()
    await expect(page.get_by_role("heading", level=1)).to_have_text("one (fork)")
    await expect(said(page)).to_have_text(["one", "A", "two", "B"])


async def test_a_long_session_is_paged_without_parting_calls_and_is_compacted(page, site, model):
    model.play(*[call("ls") + call("ls", path=".")] * 70)
    await chat(page, "List")
    await page.reload()
    await expect(page.locator(".tool")).to_have_count(132)
    await button(page, "Show earlier messages").click()
    await expect(page.locator(".tool:has(.done)")).to_have_count(140)
    await expect(page.locator(".tool")).to_have_count(140)
    await expect(page.locator(".user")).to_have_text("List")
    await button(page, "Compact the conversation").click()
    await page.keyboard.type("2\n")
    await expect(page.locator("details.divider")).to_contain_text("What came before.")


async def test_files_are_uploaded_previewed_downloaded_and_deleted(page, site):
    table = {"name": "Q1 #2 50%ü?.csv", "mimeType": "text/csv", "buffer": b"a,b\n1,2\n"}
    await page.locator(".inspector input[type=file]").set_input_files([table, png("chart.PNG")])
    await expect(page.locator(".files li")).to_contain_text([table["name"], "chart.PNG"])
    await expect(page).to_have_url(re.compile("#/sessions/"))
    await page.locator(".files .row", has_text="chart.PNG").click()
    await expect(page.locator("dialog img")).to_have_js_property("naturalWidth", 30)
    await page.keyboard.press("Escape")
    async with page.expect_download() as download:
        await button(page, f"Download {table['name']}").click()
    assert (await (await download.value).path()).read_bytes() == table["buffer"]
    await button(page, "Delete chart.PNG").click()
    await button(page, "Delete").click()
    await expect(page.locator(".files li")).to_have_count(1)
    async with page.expect_download() as download:
        await button(page, "Download all").click()
    with tarfile.open(await (await download.value).path()) as archive:
        assert archive.getnames() == [table["name"]]


async def test_an_attached_image_reaches_the_model(page, site, model):
    picker = page.locator(".composer input[type=file]")
    await picker.set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"a"})
    await expect(page.locator(".toast")).to_contain_text("a.txt is not an image")
    await picker.set_input_files(png("photo.png"))
    await expect(page.get_by_alt_text("photo.png")).to_be_visible()
    await chat(page, "What is this?")
    assert [block.type for block in model.requests[0].messages[0].content] == ["text", "image"]
    await expect(page.locator(".user img")).to_have_js_property("naturalWidth", 30)
    await expect(page.locator(".attachments img")).to_have_count(0)


async def test_usage_and_the_audit_log(page, site, model):
    model.play(call("ls"))
    await chat(page, "List")
    used = (await site.api.get("/api/usage/today")).json()
    read, written = used["totalInputTokens"], used["totalOutputTokens"]
    await page.get_by_role("link", name="Usage").click()
    await expect(page.locator(".tiles dd")).to_have_text(["1", "1", f"{read:,}", "0", str(written)])
    await page.get_by_label("Period").select_option("7")
    await expect(page.locator(".bar")).to_have_count(7)
    await expect(page.locator(".bar").last).to_have_accessible_name(
        re.compile(f"{read:,} input, {written} output")
    )
    await page.get_by_role("link", name="Audit log").click()
    action = page.get_by_text("Tool call", exact=True)  # the page before has "Tool calls"
    await expect(page.get_by_role("row").filter(has=action)).to_contain_text("toolName ls")
    await page.get_by_label("to", exact=True).fill("2020-01-01")
    await expect(page.locator("main")).to_contain_text("Nothing was recorded")


async def test_the_keyboard_alone_works_on_a_narrow_dark_screen(page, start, model):
    async def tab_to(target):
        await expect(target).to_be_visible()
        for _ in range(30):
            if await target.evaluate("element => element === document.activeElement"):
                return
            await page.keyboard.press("Shift+Tab")
        pytest.fail(f"{target} cannot be reached")

    async def press(target):
        await tab_to(target)
        await page.keyboard.press("Enter")

    await page.set_viewport_size({"width": 360, "height": 700})
    await page.emulate_media(color_scheme="dark")
    site = await start(pi={"agents": {"careful": {"tools": {"ls": "ask"}}}, "defaults": {"agent": "careful"}})
    model.play(say(f"{'x' * 200}\n\n```\n{'y' * 200}\n```") + call("ls"))
    await expect(message_box(page)).to_be_focused()
    await page.keyboard.type("Go\n")
    await press(button(page, "Allow"))
    await expect(said(page).last).to_have_text("Done.")
    await expect(message_box(page)).to_be_focused()
    for box in ("html", "main", ".scroller"):
        assert await page.locator(box).evaluate("element => element.scrollWidth") == 360
    await press(button(page, "Files and tree"))
    await press(button(page, "Tree"))
    await expect(page.get_by_role("radio")).to_have_count(3)
    while not await page.locator("input:focus[type=radio]").count():
        await page.keyboard.press("Tab")
    await page.keyboard.press("ArrowDown")
    await press(button(page, "Go back here"))
    await expect(said(page)).to_have_count(2)
    await page.keyboard.press("Escape")
    await press(button(page, "Menu"))
    await expect(page.locator("body")).to_have_css("background-color", "rgb(22, 23, 28)")
    await press(button(page, "Switch between light and dark"))
    await page.reload()
    await expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    assert (await site.api.get(f"/api/sessions/{session_of(page)}/entries")).json()[-1]["role"] == "tool"
