"""Failures, in terms that every client protocol can report.

ApiError            has an HTTP status, and a message for the client
├── Overloaded      the proxy's own want of resources, for which no backend is to blame
└── BackendError    the backend's fault, so another replica may do better
    └── NoAnswer    nothing came back at all, as from a frozen process or a lost host
SetupError          the operator's to fix; shown as one line
"""

import logging
import traceback

log = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None):
        super().__init__(message)
        self.message, self.status, self.code, self.param = message, status, code, param
        self.withheld_text = ""  # what the model wrote and the client never got


class Overloaded(ApiError):
    def __init__(self) -> None:
        super().__init__("the proxy has no connection to spare", status=503, code="too_many_connections")


class BackendError(ApiError):
    def __init__(self, message: str, code: str = "backend_error", status: int = 502) -> None:
        super().__init__(message, status=status, code=code)


class NoAnswer(BackendError):
    pass


class SetupError(Exception):
    pass


CONTEXT_OVERFLOW = "context_length_exceeded"


def reportable(error: Exception) -> ApiError:
    """Even a fault of the proxy's own must reach the client as an error."""
    if isinstance(error, ApiError):
        return error
    log.error("internal error", exc_info=error)
    return ApiError("the proxy failed; its log has the cause", status=500, code="internal_error")


def shutting_down() -> ApiError:
    return ApiError("the proxy is shutting down", status=503, code="shutting_down")


def refusal(param: str, why: str) -> ApiError:
    """For a field that is well formed, but that cannot be honoured."""
    return ApiError(f"{param}: {why}", code="unsupported_parameter", param=param)


def invalid(param: str, why: str) -> ApiError:
    return ApiError(f"{param}: {why}", code="invalid_value", param=param)


def too_large(message: str) -> ApiError:
    return ApiError(message, status=413, code="request_too_large")


def forget_frames(error: BaseException | None) -> None:
    """An error's frames hold its request in a cycle, which the collector may leave for a long time."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__
