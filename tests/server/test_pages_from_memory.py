"""The console and the OpenAPI document are made once, off the event loop."""

import threading

from delphi_agent.server import console, openapi


async def test_the_console_is_read_once_in_a_thread(served, monkeypatch):
    threads, read = [], console._read_files
    monkeypatch.setattr(console, "_files", {})
    monkeypatch.setattr(console, "_read_files", lambda: threads.append(threading.current_thread()) or read())
    page, script = await served.http.get("/"), await served.http.get("/console/js/main.js")
    assert (page.status_code, script.headers["content-type"]) == (200, "text/javascript; charset=utf-8")
    again = await served.http.get("/console/js/main.js", headers={"If-None-Match": script.headers["etag"]})
    assert again.status_code == 304
    assert (await served.http.get("/console/%2E%2E/__init__.py")).status_code == 404
    [thread] = threads
    assert thread is not threading.current_thread()
    assert len(console._files) == sum(path.is_file() for path in console._FOLDER.rglob("*"))


async def test_the_openapi_document_is_built_once_in_a_thread(served, monkeypatch):
    threads, complete = [], openapi.complete
    monkeypatch.setattr(
        openapi, "complete", lambda d: threads.append(threading.current_thread()) or complete(d)
    )
    for _ in range(2):
        assert "/api/runs" in (await served.http.get("/openapi.json")).json()["paths"]
    [thread] = threads
    assert thread is not threading.current_thread()
