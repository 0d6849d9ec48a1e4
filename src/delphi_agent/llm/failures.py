"""Sorts what providers say when they fail into what the loop should do about it."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from delphi_agent.data import parse_json
from delphi_agent.llm.errors import ErrorKind, ModelError

_SPENT = re.compile(
    r"insufficient.(quota|balance|credits|funds)|billing.(error|hard.limit)|credit balance"
    r"|spend(ing)?.(cap|limit)|(api|monthly) usage limit|quota.(is.)?exhausted"
)
_RATE_LIMITED = re.compile(r"rate.?limit|too many requests|per min")
_OVERFLOW = re.compile(
    r"(prompt|input) (is )?too long|context.length.exceeded|maximum (context|prompt) length|request_too_large"
    r"|exceeds? (the )?(model's )?(available |maximum )?context|exceed_context_size"
    r"|input token count.{0,30}exceeds|reduce the length of the messages"
)
_SIGNATURE = re.compile(r"invalid .?signature.? in .?thinking|invalid .?data.? in .?redacted_thinking")
_CALLERS_FAULT = re.compile(r"invalid_request|authentication|permission|not_found")


def http_failure(status: int, headers: Mapping[str, str], body: str) -> ModelError:
    try:
        error = parse_json(body)
    except ValueError:
        error = body
    detail = _describe(error)
    kind = _sort(status, detail.lower())
    if kind in ("retry", "final") and (advice := headers.get("x-should-retry")):
        kind = "retry" if advice == "true" else "final"
    return ModelError(f"HTTP {status}: {detail}", kind, _retry_after(headers))


def stream_failure(error: Any) -> ModelError:
    """For an error that arrives inside a stream, after HTTP 200."""
    detail = _describe(error)
    codes = [error.get("status_code"), error.get("code")] if isinstance(error, dict) else []
    status = next((code for code in codes if isinstance(code, int) and 400 <= code < 600), None)
    label = f"error {status} in the stream" if status else "error in the stream"
    return ModelError(f"{label}: {detail}", _sort(status, detail.lower()))


def _describe(error: Any) -> str:
    if isinstance(error, list) and error:  # Gemini wraps its error in an array
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error") or error
    if isinstance(error, dict) and error.get("message"):
        labels = dict.fromkeys(error[key] for key in ("type", "code") if isinstance(error.get(key), str))
        error = f"{error['message']} ({', '.join(labels)})" if labels else error["message"]
    return " ".join(str(error).split()) or "no details"


def _sort(status: int | None, text: str) -> ErrorKind:
    if status in (401, 402, 403) or _SPENT.search(text):
        return "final"
    # Before overflow, since a rate limit often speaks of tokens too.
    if status == 429 or _RATE_LIMITED.search(text):
        return "retry"
    if status == 413 or _OVERFLOW.search(text):
        return "overflow"
    if _SIGNATURE.search(text):
        return "signature"
    if "tool_use_failed" in text:  # Groq refuses a call that its own model wrote; another try may pass
        return "retry"
    if status is None:
        return "final" if _CALLERS_FAULT.search(text) else "retry"
    return "retry" if status in (408, 409) or (status >= 500 and status not in (501, 505)) else "final"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", headers.get(name, "")):
            return float(headers[name]) / per_second
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time())
    return None
