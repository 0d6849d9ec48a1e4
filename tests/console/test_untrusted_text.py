"""Markdown, and the promise that nobody's text becomes markup or makes a request."""

import random

import pytest
from playwright.async_api import expect
from starlette.responses import Response

from delphi_agent.llm.scripted import call, say, think
from tests.support.browser import chat, serving

pytestmark = pytest.mark.asyncio(loop_scope="module")

# Streams pieces, a frame after each. Returns the markup without its spans, and how much text it ever added.
STREAM = """async (pieces) => {
  const { Markdown } = await import("./console/js/markdown/markdown.js");
  const [realFrames, frames] = [requestAnimationFrame, []];
  window.requestAnimationFrame = (callback) => -frames.push(callback);
  const markdown = new Markdown(null);
  const observer = new MutationObserver(() => {});
  observer.observe(markdown.element, { childList: true, subtree: true });
  let added = 0;
  for (const piece of pieces) {
    markdown.append(piece);
    frames.pop()();
    for (const record of observer.takeRecords()) {
      for (const node of record.addedNodes) added += node.textContent.length;
    }
  }
  markdown.finish();
  window.requestAnimationFrame = realFrames;
  markdown.element.querySelectorAll(".code-header").forEach((header) => header.remove());
  const noise = /<\\/?(span|div)[^>]*>| (tabindex|title|target|rel)="[^"]*"/g;
  return { html: markdown.element.innerHTML.replace(noise, ""), added };
}"""

EXAMPLES = {
    "# One\r\ntwo\nthree\n\n---": "<h2>One</h2><p>two\nthree</p><hr>",
    "**a *b*** ~~c~~ `d*e*` ``f`g``": "<p><strong>a <em>b</em></strong> <del>c</del> <code>d*e*</code> "
    "<code>f`g</code></p>",
    "snake_case_name, 2 * 3 * 4, \\*x\\*, a[0] **open": "<p>snake_case_name, 2 * 3 * 4, *x*, a[0] **open</p>",
    "3. a\n   - b\n   - c\n\n4. d\n  - e": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li>'
    "<li><p>c</p></li></ul></li><li><p>d</p><ul><li><p>e</p></li></ul></li></ol>",
    "- [x] a\n  ```py\n  # b\n\n    c\n  ```": '<ul><li><p><input type="checkbox" disabled="" checked="">'
    " a</p><pre><code># b\n\n  c\n</code></pre></li></ul>",
    "> a\n> > b\n\n    <i>\n\n    x": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>"
    "<pre><code>&lt;i&gt;\n\nx\n</code></pre>",
    "Sums:\n| a | b |\n|---|--:|\n| `x\\|y` | 2 |\nend": "<p>Sums:</p><table><thead><tr>"
    '<th class="left">a</th><th class="right">b</th></tr></thead><tbody><tr><td class="left">'
    '<code>x|y</code></td><td class="right">2</td></tr></tbody></table><p>end</p>',
    "[**a**](http://localhost/a_(b)) (http://localhost/c_d_e).": '<p><a href="http://localhost/a_(b)">'
    '<strong>a</strong></a> (<a href="http://localhost/c_d_e">http://localhost/c_d_e</a>).</p>',
}
MARKS = [*"*_`[]()|-#>\\ \n\n", "**", "```", "~~", "1. ", "- ", "  ", "a", "b|c\n-|-\n", "](x:y)"]


async def test_markdown_is_the_same_however_it_is_cut_and_its_work_is_linear(page, site):
    async def html(pieces):
        return (await page.evaluate(STREAM, pieces))["html"]

    for text, expected in EXAMPLES.items():
        assert await html([text]) == expected
        assert await html(list(text)) == expected
    text = "".join(random.Random(1).choices(MARKS, k=4000)).replace("```", "\n```\n")
    assert await html(list(text)) == await html([text])

    for piece in ("a *word* ", "a line\n", "- an item\n", "a|b\n-|-\n"):
        short, long = [(await page.evaluate(STREAM, [piece * 5] * count))["added"] for count in (200, 400)]
        assert long < 2.1 * short

    # At this size, work that is quadratic would outlast the test's time limit.
    hostile = [
        "[",
        "[a](",
        "![a](<",
        '[](a "',
        "*a ",
        "**a_",
        "> ",
        "- ",
        "`a``",
        "<http://",
        "|",
        " ",
        "-",
        "\\",
    ]
    ends = await page.evaluate(
        """async (units) => {
          const { Markdown } = await import("./console/js/markdown/markdown.js");
          const render = (unit) => Markdown.render(`${unit.repeat(200_000 / unit.length)} end`, null);
          return units.map((unit) => render(unit).textContent.trim().slice(-3));
        }""",
        hostile,
    )
    assert ends == ["end"] * len(hostile)


async def test_text_stays_text_even_without_the_policy(browser, page, start, model):
    """The policy is switched off here, so that the page's own code is what passes."""
    asked = []

    async def elsewhere(scope, receive, send):
        asked.append(scope["path"])
        await Response()(scope, receive, send)

    site = await start()
    page = await browser.new_page(bypass_csp=True)
    async with serving(elsewhere) as other:
        url = other.url
        markup = (
            f'<img class="planted" src="{url}/img" onerror="window.ran = 1"><script>window.ran = 1</script>'
        )
        drawing = (
            '<svg xmlns="http://www.w3.org/2000/svg" width="40" height="10" onload="top.ran = 1">'
            f'<image href="{url}/svg"/><script>fetch("{url}/script")</script></svg>'
        )
        targets = [f"{url}/md.png", f"{url[5:]}/a.png", "../../../../api/me#.png", "%2e%2e/%2e%2e/b.png"]
        targets += ["javascript:window.ran=1", "JaVaScRiPt:window.ran=1", "data:text/html,x"]
        links = " ".join(f"![picture]({target}) [link]({target})" for target in targets)
        name = "<img class=planted src=x>.html"
        model.play(
            think(markup)
            + call("write", path=name, content=f"{markup}\n")
            + call("write", path="drawing.svg", content=drawing)
            + call("edit", path=name, edits=[{"oldText": "/img", "newText": "/img2"}])
            + call("read", path=name)
            + call("task_planning", task=markup, steps=[{"title": markup}])
            + call(markup, **{markup: markup}),
            say(f"{markup}\n\n| {markup} |\n|-|\n\n{links}\n\n![drawing](/workspace/drawing.svg) Done."),
        )
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        await page.goto(site.server.url)
        await chat(page, markup)
        reply = page.locator(".reply").last
        await expect(reply.locator("p").first).to_have_text(markup)
        await expect(reply.locator("img")).to_have_js_property("naturalWidth", 40)
        assert (await reply.locator("img").get_attribute("src")).startswith("data:image/svg+xml")
        hrefs = await reply.locator("a").evaluate_all("links => links.map(link => link.href)")
        assert set(hrefs) == {f"{url}/md.png", f"{url}/img"}
        await page.locator(".files .row", has_text=name).click()
        await expect(page.locator("dialog pre")).to_contain_text("<script>")
        assert await page.evaluate("[window.ran, document.querySelectorAll('.planted').length]") == [None, 0]
        assert [found for found in fetched if ".png" in found or not found.startswith(site.server.url)] == []
        assert asked == []
        await page.evaluate("url => fetch(url, { mode: 'no-cors' })", f"{url}/control")
        assert asked == ["/control"]
        await page.context.close()


async def test_the_policy_refuses_markup_and_other_origins(browser, site):
    page = await browser.new_page()
    await page.goto(site.server.url)
    attempt = """async (url) => {
      const refused = new Promise((resolve) => addEventListener("securitypolicyviolation", resolve));
      new Image().src = url;
      const { effectiveDirective } = await refused;
      try { document.body.innerHTML = "<b>"; } catch (error) { return [effectiveDirective, error.name]; }
    }"""
    other_origin = site.server.url.replace("127.0.0.1", "localhost")
    assert await page.evaluate(attempt, other_origin) == ["img-src", "TypeError"]
    await page.context.close()
    for path in ("%2e%2e/__init__.py", "js", "%00", "x" * 300):
        assert (await site.api.get(f"/console/{path}")).status_code == 404
    paths = (await site.api.get("/openapi.json")).json()["paths"]
    assert not [path for path in paths if path == "/" or path.startswith("/console")]
