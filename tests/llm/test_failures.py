import json
import time
from email.utils import formatdate

import pytest

from delphi_agent.llm.failures import http_failure, stream_failure


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        *[(status, "sorry", "retry") for status in (408, 409, 429, 500, 502, 503, 504, 520, 524, 529)],
        *[(status, "sorry", "final") for status in (400, 401, 402, 403, 404, 422, 501)],
        (400, "request req_500 is bad", "final"),
        (429, "Rate limit: the prompt is too long for your tokens per minute", "retry"),
        (429, "You are out of credit: insufficient_quota", "final"),
        (429, "You have reached your spend cap", "final"),
        (413, "", "overflow"),
        (400, "prompt is too long: 9 tokens > 8 maximum", "overflow"),
        (400, "prompt too long", "overflow"),
        (400, "Your input exceeds the context window", "overflow"),
        (400, "This model's maximum context length is 8 tokens", "overflow"),
        (400, "the request exceeds the available context size", "overflow"),
        (400, "The input token count (9) exceeds the maximum", "overflow"),
        (400, "input length and `max_tokens` exceed context limit", "overflow"),
        (400, "messages.1: Invalid `signature` in `thinking` block", "signature"),
    ],
)
def test_errors_are_sorted(status, message, kind):
    for body in (message, json.dumps({"error": {"message": message}}), json.dumps([{"error": message}])):
        failure = http_failure(status, {}, body)
        assert failure.kind == kind
        assert str(failure).startswith(f"HTTP {status}: {message}")


def test_the_code_counts_as_well_as_the_message():
    body = json.dumps({"error": {"message": "No.", "code": "context_length_exceeded"}})
    assert http_failure(400, {}, body).kind == "overflow"


def test_the_provider_may_say_whether_to_retry():
    assert http_failure(500, {"x-should-retry": "false"}, "").kind == "final"
    assert http_failure(400, {"x-should-retry": "true"}, "").kind == "retry"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "1500", "retry-after": "9"}, 1.5),
        ({"retry-after": "2.5"}, 2.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *[({"retry-after": value}, None) for value in ("soon", "nan", "-1", "")],
    ],
)
def test_retry_after(headers, seconds):
    assert http_failure(429, headers, "").retry_after == seconds


def test_retry_after_as_a_date():
    headers = {"retry-after": formatdate(time.time() + 1000, usegmt=True)}
    assert 900 < http_failure(429, headers, "").retry_after <= 1000


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ({"type": "overloaded_error", "message": "Overloaded"}, "retry"),
        ("timed out", "retry"),
        ({"type": "invalid_request_error", "message": "No."}, "final"),
        ({"code": 400, "message": "No."}, "final"),
        ({"code": 502, "message": "No."}, "retry"),
        ({"code": "tool_use_failed", "status_code": 400, "message": "No."}, "retry"),
    ],
)
def test_errors_inside_a_stream(error, kind):
    assert stream_failure(error).kind == kind
