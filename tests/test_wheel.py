"""The package as users get it: installed outside the checkout, from a wheel or from a git URL."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from urllib.parse import urljoin

import pytest

from tests.support.api import Session
from tests.support.servers import ROOT, Server, free_port

pytestmark = [
    pytest.mark.skipif(
        os.environ.get("DELPHI_TESTS_NO_SKIPS") != "1",
        reason="it installs the package twice: set DELPHI_TESTS_NO_SKIPS=1 to run it",
    ),
    pytest.mark.timeout(600),
]


def run(*argv, cwd):
    done = subprocess.run([str(word) for word in argv], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def has_uv():
    return shutil.which("uv") and subprocess.run(["uv", "--version"], capture_output=True).returncode == 0


def new_environment(folder):
    """Makes a virtual environment, and returns the command that installs into it."""
    if has_uv():
        run("uv", "venv", "--python", sys.executable, "venv", cwd=folder)
        return ["uv", "pip", "install", "--python", folder / "venv/bin/python"]
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    return [folder / "venv/bin/pip", "install", "--no-compile"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout's files as they are now, committed or not, in a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Package"]):
        run(*git, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, repository):
    folder = tmp_path_factory.mktemp("wheel")
    if has_uv():
        run("uv", "build", "--python", sys.executable, "--out-dir", folder, repository, cwd=folder)
    else:
        new_environment(folder)
        run(folder / "venv/bin/pip", "wheel", "--no-deps", repository, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


def test_the_wheel_holds_every_file_of_the_package(wheel, repository):
    source = repository / "src"
    expected = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == expected
    assert {"lua", "html", "js", "css", "typed"} <= {name.rpartition(".")[2] for name in packed}


@pytest.mark.parametrize("origin", ["wheel", "git URL"])
def test_the_installed_demo_serves_the_console_and_completes_a_run(
    origin, wheel, repository, tmp_path, started
):
    requirement = wheel if origin == "wheel" else f"git+{repository.as_uri()}"
    shutil.copy(ROOT / "constraints.txt", tmp_path)
    run(*new_environment(tmp_path), "-c", "constraints.txt", requirement, cwd=tmp_path)
    port, folder = free_port(), tmp_path / "elsewhere"
    folder.mkdir()
    started.append(Server([tmp_path / "venv/bin/delphi", "serve", "--demo", "--port", port], port, folder))
    session = Session(started[0])

    page = session.http.get("/")
    assert (page.status_code, page.headers["content-type"].split(";")[0]) == (200, "text/html")
    assets = re.findall(r'(?:src|href)="([^"]+\.(?:js|css))"', page.text)
    assert {session.http.get(urljoin("/", asset)).status_code for asset in assets} == {200}

    demo = session.say("Write a program")
    assert [result["toolName"] for result in demo.results] == ["write", "bash", "edit", "bash"]
    assert "All checks passed" in demo.results[-1]["result"]
    assert "median.py" in demo.answer
