"""Models, skills, templates and resources, as callers and agents meet them."""

import json

from tests.support.api import Session, bash, call, fresh
from tests.support.scenes import error, next_request, texts, together, write


def test_models(session):
    models = session.get("/api/catalog/models", provider="test")
    assert [(m["id"], m["default"]) for m in models] == [("claude", True), ("gpt", False), ("tiny", False)]
    assert session.get("/api/catalog/models", provider="absent") == []
    assert "127.0.0.1" not in json.dumps(models)


def test_a_tenants_skill_wins_and_stays_its_own(furnished, llm):
    acme, rival = Session(furnished), Session(furnished, "rival")
    assert {"review", "plain", "greet"} <= {skill["name"] for skill in acme.get("/api/catalog/skills")}
    greet = acme.get("/api/catalog/skills/greet")
    assert (greet["timeoutMs"], greet["argsSchema"]["type"]) == (20_000, "object")
    assert str(furnished.cwd) not in json.dumps(greet)
    assert error(rival.http.get("/api/catalog/skills/greet")) == (404, "not_found")

    system = json.dumps(next_request(rival, llm)["system"])
    assert "Use when: reviewing" in system
    assert [text for text in ("PUBLIC-BODY", "Greets", "Our review") if text in system] == []
    tries = together(call("skill", name="review"), call("skill_greet"), bash("cat /skills/greet/greet.sh"))
    ours, theirs = acme.run(tries).results, rival.run(tries).results
    assert ("ACME-BODY" in ours[0]["result"], "PUBLIC-BODY" in theirs[0]["result"]) == (True, True)
    assert [result["isError"] for result in ours + theirs] == [False] * 4 + [True] * 2


def test_an_executable_skill_gets_its_arguments_as_data(furnished):
    run = Session(furnished).run(call("skill_greet", input="$(id); 'x", times="2"))
    greeting, arguments = run.results[0]["result"].splitlines()
    assert (greeting, json.loads(arguments)) == ("hello $(id); 'x", {"input": "$(id); 'x", "times": 2})


def test_a_prompt_or_a_steer_expands_a_template(furnished):
    session = Session(furnished)
    session.say('/fix "a b.py" it\'s $1')
    session.say("/unknown stays")
    session.command("steer", "/tidy")
    session.command("continue")
    assert texts(session, "user") == ["Fix a b.py, minding it's $1.", "/unknown stays", "Tidy up."]


def test_resources_can_be_read_but_not_changed(furnished):
    session = Session(furnished)
    path = session.get("/api/catalog/resources")[0]["path"]
    run = session.run(
        call("write", path=path, content="x"), bash(f"echo x > {path}"), call("read", path=path)
    )
    assert [result["isError"] for result in run.results] == [True, True, False]
    assert run.results[2]["result"].strip() == "GUIDE-BODY"


def test_reload_finds_new_skills_and_reports_broken_ones_to_their_tenant(furnished):
    session = Session(furnished, fresh())
    write(furnished.cwd / f"skills/namespaces/{session.tenant}/late/SKILL.md", "LATE-BODY\n")
    assert session.http.get("/api/catalog/skills/late").status_code == 404
    assert session.http.post("/api/catalog/reload").json()["problems"] == []
    assert "LATE-BODY" in session.run(call("skill", name="late")).results[0]["result"]
    [problem] = Session(furnished).http.post("/api/catalog/reload").json()["problems"]
    assert problem["file"].endswith("broken/SKILL.md")
    assert "YAML" in problem["cause"]
