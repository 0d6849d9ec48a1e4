"""Errors that reach a caller. Each message says what is wrong and what to do about it."""

import time


class DelphiError(Exception):
    status = 500
    code = "internal"

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        if code:
            self.code = code


class BadRequest(DelphiError):
    status, code = 400, "bad_request"


class Unauthorized(DelphiError):
    status, code = 401, "unauthorized"


class Forbidden(DelphiError):
    status, code = 403, "forbidden"


class NotFound(DelphiError):
    status, code = 404, "not_found"


class Conflict(DelphiError):
    status, code = 409, "conflict"


class TooLarge(DelphiError):
    status, code = 413, "too_large"


class RateLimited(DelphiError):
    status, code = 429, "rate_limited"
    retry_after = 1


class Unavailable(DelphiError):
    """A back end is away. Adapters raise this in place of their driver's errors."""

    status, code = 503, "unavailable"


class ConfigError(Exception):
    """The server cannot start as it is set up."""


def refusal(reason: str, message: str) -> DelphiError:
    """A `quota_rejected` event, for callers that read no stream."""
    if reason in ("SESSION_BUSY", "QUEUE_FULL"):
        return Conflict(message, reason.lower())
    error = RateLimited(message, reason.lower())
    if reason == "DAILY_TOKENS":
        error.retry_after = 86_400 - int(time.time()) % 86_400
    return error
