"""Errors that reach a caller. Each message says what is wrong and what to do about it."""

import time
from typing import Literal

RejectionReason = Literal["SESSION_BUSY", "QUEUE_FULL", "CONCURRENT_SESSIONS", "DAILY_TOKENS"]


class DelphiError(Exception):
    """The base of all errors that have an HTTP status."""

    status = 500
    code = "internal"
    retry_after: int | None = None  # seconds, if sending the request again may help

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        if code:
            self.code = code


class BadRequest(DelphiError):
    """The input is wrong, and sending it again would not help."""

    status, code = 400, "bad_request"


class Unauthorized(DelphiError):
    """The caller has no identity."""

    status, code = 401, "unauthorized"


class Forbidden(DelphiError):
    """The caller may not do this."""

    status, code = 403, "forbidden"


class NotFound(DelphiError):
    """There is no such thing, or it is somebody else's."""

    status, code = 404, "not_found"


class Conflict(DelphiError):
    """The session is busy, or the request clashes with an earlier one."""

    status, code = 409, "conflict"


class Gone(DelphiError):
    """It was there, and has been given up for good."""

    status, code = 410, "gone"


class TooLarge(DelphiError):
    """The input is past a limit of size."""

    status, code = 413, "too_large"


class StorageFull(TooLarge):
    """Storing this would pass a limit on stored bytes. Nothing was stored, and nothing was dropped."""

    code = "storage_limit"


class DiskFull(StorageFull):
    """The server's disk has no room for this, or none that the tenant may have."""

    status, code = 503, "disk_full"
    retry_after = 30


class RateLimited(DelphiError):
    """The tenant is at a limit, and may try again after `retry_after` seconds."""

    status, code = 429, "rate_limited"
    retry_after: int = 1


class Unavailable(DelphiError):
    """A back end is away. Adapters raise this in place of their driver's errors."""

    status, code = 503, "unavailable"


class ConfigError(Exception):
    """The server cannot start as it is set up."""


class Rejected(Exception):
    """A limit keeps a chat request from running. The caller gets a `quota_rejected` event."""

    def __init__(self, reason: RejectionReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def refusal(reason: str, message: str) -> DelphiError:
    """A `quota_rejected` event, for callers that read no stream."""
    if reason in ("SESSION_BUSY", "QUEUE_FULL"):
        return Conflict(message, reason.lower())
    error = RateLimited(message, reason.lower())
    if reason == "DAILY_TOKENS":
        error.retry_after = 86_400 - int(time.time()) % 86_400
    return error
