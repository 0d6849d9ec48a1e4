"""The `delphi` command in a folder whose settings name the model server, through pipes or a terminal."""

import json
import os
import re
import select
import subprocess
import time
from secrets import token_hex

from tests.support.servers import DELPHI, clean_environment

AGENTS = {"careful": {"tools": {"*": "allow", "write": "ask"}}}


def script(*steps, tag=None):
    return "@script " + json.dumps({"tag": tag or token_hex(4), "steps": steps})


def use(name, **args):
    return {"tools": [{"name": name, "args": args}]}


def configure(folder, llm):
    known = {"provider": "test", "api": "anthropic-messages", "base-url": llm.url, "api-key-env": "none"}
    models = [{"id": id, **known} for id in ("claude", "other")]
    (folder / "delphi.yaml").write_text(json.dumps({"pi": {"models": models, "agents": AGENTS}}))


def piped(folder, *args, stdin=b"", **env):
    """The exit status, stdout and stderr."""
    argv, env = [*DELPHI, *args], clean_environment(**env)
    done = subprocess.run(argv, cwd=folder, env=env, input=stdin, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


class Terminal:
    """The command on a pty that is its controlling terminal, so that Ctrl-C is a real one."""

    def __init__(self, folder, *args):
        self._fd, inner = os.openpty()
        self.screen, self._seen = b"", 0
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *DELPHI, *args],
            cwd=folder,
            env=clean_environment(TERM="dumb"),
            stdin=inner,
            stdout=inner,
            stderr=inner,
        )
        os.close(inner)

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def expect(self, pattern):
        """Waits for it to appear after what was expected before."""
        deadline = time.monotonic() + 30
        while not (found := re.compile(pattern.encode()).search(self.screen, self._seen)):
            ready = select.select([self._fd], [], [], max(0, deadline - time.monotonic()))[0]
            assert ready and self._read(), f"no {pattern!r} in:\n{self.screen.decode()}"  # noqa: PT018
        self._seen = found.end()

    def _read(self):
        try:
            data = os.read(self._fd, 65536)
        except OSError:  # the program has ended
            return False
        self.screen += data
        return bool(data)

    def status(self):
        while self._read():
            pass
        return self.process.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)
