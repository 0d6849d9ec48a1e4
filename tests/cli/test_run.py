from importlib.metadata import version

import pytest

from tests.support.terminals import Terminal, configure, piped, script, use


@pytest.fixture
def here(tmp_path, llm):
    configure(tmp_path, llm)
    return tmp_path


def test_version(tmp_path):
    assert piped(tmp_path, "--version") == (0, f"delphi {version('delphi-agent')}\n", "")


def test_the_demo_answers_on_stdout_and_leaves_nothing_behind(tmp_path):
    status, out, err = piped(tmp_path, "run", "--demo", "hi", TMPDIR=str(tmp_path))
    assert (status, out.splitlines()[0]) == (0, "### `median.py` works")
    assert "a script answers" in err
    assert "● bash python3 median.py\n  All checks passed\n" in err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("args", "status", "cause"),
    [
        (["hi"], 1, "set DEEPSEEK_API_KEY"),
        (["hi", "--model", "nope"], 1, "There is no model */nope"),
        (["hi", "--session", "../up"], 1, "A session id must be"),
        ([], 2, "Give a prompt"),
    ],
)
def test_a_failure_names_its_cause(tmp_path, args, status, cause):
    done = piped(tmp_path, "run", *args)
    assert done[:2] == (status, "")
    assert cause in done[2]


def test_a_session_is_kept_while_a_server_holds_the_data_directory(here, llm, launch):
    launch()
    first = "\ufeff" + script(use("write", path="a", content="kept"), {"text": "Noted."})
    assert piped(here, "run", "--session", "s", "--model", "other", stdin=first.encode())[:2] == (
        0,
        "Noted.\n",
    )
    assert piped(here, "run", "--session", "s", script(use("read", path="a"), tag="cli-kept"))[0] == 0
    last = llm.requests("cli-kept")[-1]
    assert (last["model"], len(last["messages"])) == ("other", 7)
    assert "kept" in str(last["messages"][-1])


def test_files_go_in_and_out_even_when_the_run_fails(here):
    (here / "project/src").mkdir(parents=True)
    (here / "project/src/a.txt").write_text("a")
    (here / "project/.env").write_text("SECRET=1")
    (here / "project/src/python").symlink_to("/usr/bin/python3")  # as in a virtual environment
    (here / "b.txt").write_text("b")
    (here / "elsewhere").mkdir()
    (here / "out").mkdir()
    (here / "out/linked").symlink_to(here / "elsewhere")
    command = (
        "ls -A > listing; cat src/a.txt b.txt > both; chmod +x both; ln -s b.txt link; "
        "mkdir -p linked .git/hooks; touch delphi.yaml linked/x .git/hooks/pre-commit"
    )
    prompt = script(use("bash", command=command), {"fail": [400]})
    status, out, err = piped(here, "run", prompt, "--dir", "project", "-f", "b.txt", "--out", "out")
    assert (status, out) == (1, "")
    assert "MODEL_ERROR" in err
    assert (here / "out/listing").read_text().split() == ["b.txt", "listing", "src"]
    assert ((here / "out/both").read_text(), (here / "out/both").stat().st_mode & 0o100) == ("ab", 0o100)
    assert {path.name for path in (here / "out").iterdir()} == {"b.txt", "both", "linked", "listing", "src"}
    assert list((here / "elsewhere").iterdir()) == []


def test_with_nobody_to_ask_an_approval_is_denied(here):
    prompt = script(use("write", path="a", content="x"), {"text": "\x1b[2JFine."})
    status, out, err = piped(here, "run", prompt, "--agent", "careful", "--out", "out", stdin=b"y\n")
    assert (status, out) == (0, "\\x1b[2JFine.\n")
    assert "no terminal to ask in" in err
    assert list((here / "out").iterdir()) == []


def test_ctrl_c_stops_the_command_and_keeps_its_files(here, started):
    prompt = script(use("write", path="a", content="x"), use("bash", command="sleep 600"))
    started.append(terminal := Terminal(here, "run", prompt, "--out", "out"))
    terminal.expect("bash sleep 600")
    terminal.type("\x03")
    assert terminal.status() == 130
    assert b"Traceback" not in terminal.screen
    assert (here / "out/a").read_text() == "x"
