"""The process that checks schemas and values. The kernel kills it if one request costs too much.

A request is three lines: a job's name, a schema and a value. The answer is one line of JSON.
"""

import os
import resource
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

import orjson

from delphi_agent.schemas import rules
from delphi_agent.schemas.coerce import WHOLE_FLOAT, coerce
from delphi_agent.schemas.schema import Schema

MAX_MEMORY = 192 << 20
SMALL_VALUE_BYTES = 16 << 10

_load = lru_cache(maxsize=32)(Schema)


def serve(cpu_seconds: float) -> None:
    """Answers requests until the server closes the pipe, as it does by dying too."""
    os.nice(10)  # the server's event loop comes first
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # the limit may be lower already
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    # This signal's default action ends the process, even in the middle of native code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    while job := requests.readline().strip().decode():
        source, encoded = requests.readline(), requests.readline()
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            answer = _answer(job, source, encoded)
        except RecursionError:
            answer = {"fault": "the schema refers to itself without end, or is nested too deeply"}
        except ValueError as error:
            answer = {"fault": str(error)}
        except (TypeError, AttributeError) as error:
            answer = {"fault": f"a keyword of the schema has a value of the wrong kind ({error})"}
        except MemoryError:
            os.abort()  # as native code does
        signal.setitimer(signal.ITIMER_PROF, 0)
        answers.write(orjson.dumps(answer) + b"\n")
        answers.flush()


def _answer(job: str, source: bytes, encoded: bytes) -> dict[str, Any]:
    if job == "admit":
        rules.check_depth(orjson.loads(source))
        rules.check_parts(_load(source))
        return {}
    schema = _load(source)
    if job == "compile":
        return {}
    value = orjson.loads(encoded)
    if job == "mend" and (WHOLE_FLOAT.search(encoded) or not schema.is_valid(value)):
        value = coerce(schema, schema.root, value)
    if problems := schema.problems(value, only_first=len(encoded) > SMALL_VALUE_BYTES):
        return {"problems": problems}
    return {"mended": value} if job == "mend" else {}
