"""How each server is installed, started and asked. All get core 1, together with their database."""

import subprocess
import sys
from pathlib import Path

from tests.support.servers import Server, free_port, start_delphi, start_redis

PEERS = Path(__file__).parent / "peers"
CACHE = Path.home() / ".cache/delphi-benchmarks"
CORE = 1


def install(name, packages):
    """A virtual environment of the peer's own, with its newest release, on this Python."""
    venv = CACHE / f"{name}-{sys.version_info.major}.{sys.version_info.minor}"
    if not (venv / "ready").exists():
        print(f"Installing {' '.join(packages)} in {venv}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "-q", "uvicorn[standard]", *packages], check=True)
        (venv / "ready").touch()
    return venv / "bin"


def peer(module, *packages):
    def start(cwd, model):
        port = free_port()
        argv = [install(module, packages) / "uvicorn", f"{module}:app", "--port", port, "--backlog", 8192]
        env = {
            "ANTHROPIC_BASE_URL": model.url,
            "ANTHROPIC_API_KEY": "none",
            "AGNO_TELEMETRY": "false",
            "PYTHONPATH": str(PEERS),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        return [Server([*argv, "--log-level", "warning"], port, cwd, env, CORE)]

    return start


def delphi(model_id="claude", redis=False):
    def start(cwd, model):
        others = [start_redis(cwd, cpu=CORE)] if redis else []
        env = {"REDIS_URL": f"redis://127.0.0.1:{others[0].port}"} if redis else {}
        try:
            return [start_delphi(cwd, model, {"defaults": {"model-id": model_id}}, env, CORE), *others]
        except RuntimeError:
            for server in others:
                server.kill()
            raise

    return start


def ask_delphi(session, prompt):
    headers = {"X-Tenant-Id": "bench", "X-User-Id": "load"}
    return "/api/chat/stream", {"json": {"sessionId": session, "prompt": prompt}, "headers": headers}


def ask_plain(session, prompt):
    return "/chat", {"json": {"sessionId": session, "prompt": prompt}}


def ask_agno(session, prompt):
    return "/agents/bench/runs", {"data": {"message": prompt, "session_id": session, "stream": "true"}}


AGNO = ["agno[os]", "anthropic", "openai", "sqlalchemy", "greenlet", "python-multipart"]
TARGETS = {
    "delphi": (delphi(), ask_delphi),
    "delphi-openai": (delphi("gpt"), ask_delphi),
    "delphi-redis": (delphi(redis=True), ask_delphi),
    "agno": (peer("agno_app", *AGNO), ask_agno),
    "pydantic-ai": (peer("pydantic_ai_app", "pydantic-ai-slim[anthropic]", "starlette"), ask_plain),
    "relay": (peer("relay", "starlette", "aiohttp", "orjson"), ask_plain),
}
