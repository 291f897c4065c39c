"""What the client raises."""

from __future__ import annotations

from typing import Any


class TaodError(Exception):
    """Anything that the client or the server refuses. The message says what to change."""


class ApiError(TaodError):
    """A refusal in the server's own words, with its HTTP `status` and a `code` such as `not_found`."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        self.status, self.code = status, code


class Unreachable(TaodError):
    """The server did not answer, or its answer broke off. Its jobs go on."""


class JobFailed(TaodError):
    """A job that had to succeed has failed or was canceled. `job` is its record, with any `failure`."""

    def __init__(self, message: str, job: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.job = job or {}
