"""Each sample, run offline as a user would run it."""

import asyncio
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from delphi_agent import Conflict, Delphi, allow
from samples.common import LABEL
from samples.data_assistant.company import Report
from samples.data_assistant.offline import PROMPT
from tests.support.servers import ROOT, Server, clean_environment, free_port

REVENUE = {"West": 2455.5, "South": 1820.0, "North": 1610.75, "East": 640.75}


@pytest.fixture
def sample(tmp_path):
    def sample(name, *args, stdin="", status=0):
        argv = [sys.executable, "-m", f"samples.{name}", *args]
        env = clean_environment(PYTHONPATH=str(ROOT))
        done = subprocess.run(argv, cwd=tmp_path, env=env, input=stdin, text=True, capture_output=True)
        assert done.returncode == status, done.stderr
        if status:
            return done.stderr
        assert done.stderr == ""
        assert done.stdout.startswith(LABEL) == ("--offline" in args)
        return done.stdout.splitlines()

    return sample


def test_skills(sample):
    assert set(sample("skills", "--offline")) >= {
        "Skill release-notes (instructional)",
        "Skill word-count (executable)",
        "agent: NOTES.md has 11 words",
        "Thank you for flying Delphi.",
    }


def test_sandbox(sample):
    lines = sample("sandbox", "--offline")
    assert [line for line in lines if line.endswith(": yes")] == ["Can write to the workspace: yes"]
    assert sum(line.endswith(": no") for line in lines) == 6
    assert lines[-1] == "Kept afterwards: look.sh made-here server-file.txt"


def test_namespaces(sample):
    lines = sample("namespaces", "--offline")
    answers = [line.removeprefix("agent: ") for line in lines if line.startswith("agent")]
    assert answers == ["Welcome to Acme.", "Welcome to Acme.", "Hello."]
    assert {"acme has the skills: greeting refunds", "globex has the skills: greeting"} <= set(lines)
    for expected in ("acme today: runs 2,", "globex today: runs 1,", "globex was refused:"):
        assert any(line.startswith(expected) for line in lines)


def test_users(sample):
    assert sample("users", "--offline")[1:] == [
        'user-1 is told: ["T-1","T-3"]',
        """user-1 sees: ["user-1's day"]""",
        'user-2 is told: ["T-2"]',
        """user-2 sees: ["user-2's day"]""",
        "user-2 opens user-1's session: 404",
        "Usage of user-1: runs 1, tool calls 1",
        "Usage of user-2: runs 1, tool calls 1",
    ]


def test_without_a_key_a_sample_names_the_variable(sample):
    assert "set DEEPSEEK_API_KEY" in sample("users", status=1)


def test_data_assistant(sample, tmp_path):
    assert sample("data_assistant", "--offline", stdin="y\n")[-7:] == [
        *(f"{region:<8}{amount:>10,.2f}" for region, amount in REVENUE.items()),
        "Top customer: c-1 (enterprise)",
        "Refunded: 1007",
        "Chart: revenue.svg",
    ]
    assert "2,455.50" in ElementTree.parse(tmp_path / "revenue.svg").getroot().itertext()


def test_data_assistant_on_other_data_and_without_approval(sample, tmp_path):
    rows = "\ufefforder,customer,region,amount\r\n1,c-4,Mars,7\r\n2,c-4,Mars,7\r\n3,c-5,Mars,1\r\n"
    (tmp_path / "own.csv").write_text(rows)
    lines = sample("data_assistant", "--offline", "--csv", "own.csv")
    assert lines[-4:-1] == ["Mars          8.00", "Top customer: c-4 (free)", "Refunded: nothing"]


async def test_an_approval_outlives_kill_9_and_twenty_answers_refund_once(sample, tmp_path, started):
    port, refunds = free_port(), tmp_path / ".delphi/refunds.txt"

    def serve():
        argv = [sys.executable, "-m", "samples.data_assistant", "--offline", "--serve"]
        started.append(Server(argv, port, tmp_path, {"PYTHONPATH": str(ROOT), "PORT": str(port)}))
        return started[-1]

    server = serve()
    async with Delphi.connect(server.url) as delphi:
        session = await delphi.create_session("acme", user="user-1")
        await session.files.write("orders.csv", ROOT / "samples/data_assistant/orders.csv")
        run = session.stream(PROMPT, output=Report)
        [request] = (await run.result()).pending_inputs
        assert (request.tool_name, request.args) == ("refund_order", {"order": 1007})
        server.kill()
        serve()
        assert await session.pending_inputs() == [request]
        assert not refunds.exists()
        answers = (session.respond(allow(request), output=Report) for _ in range(20))
        outcomes = await asyncio.gather(*answers, return_exceptions=True)
        [won] = [outcome for outcome in outcomes if not isinstance(outcome, Conflict)]
        assert won == await run.result()
        assert (won.output.revenue_by_region, won.output.refunded_orders) == (REVENUE, ["1007"])
        assert b"Revenue by region" in await session.files.read(won.output.chart)
        audit = await delphi.tenant("acme").audit()
        assert sum(row.action == "input_answered" for row in audit) == 1
    assert refunds.read_text() == "acme 1007\n"
    assert "Refunded: 1007" in sample("data_assistant", "--url", server.url, "--yes")
