"""The error that a failed model call raises."""

from typing import Literal

ErrorKind = Literal["retry", "overflow", "signature", "final"]


class ModelError(Exception):
    """A failed model call. `kind` tells the loop what to do about it."""

    def __init__(self, message: str, kind: ErrorKind = "final", retry_after: float | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.retry_after = retry_after
