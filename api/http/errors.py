"""Failures in the shape that OpenAI clients parse."""

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.types import UnavailableError

RETRY_AFTER_S = 1
LONGEST_MESSAGE = 2000  # it may quote the client's own text


class RequestError(InputError):
    """The client's mistake, and the parameter that holds it."""

    def __init__(
        self, message: str, param: str | None = None, *, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message[:LONGEST_MESSAGE])
        self.param = param and param[:LONGEST_MESSAGE]
        self.code = code
        self.status = status


def describe(error: Exception) -> tuple[int, dict[str, object]]:
    """The HTTP status and the JSON body for any failure."""
    message, param, code = str(error), None, None
    match error:
        case RequestError():
            status, param, code = error.status, error.param, error.code
        case HTTPException():
            status, message = error.status_code, error.detail
        case InputError():
            status = 400
        case UnavailableError():
            status = 503
        case MixfleetError():
            status = 500
        case _:
            status, message = 500, "The server failed unexpectedly. Its log has the cause."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception) -> JSONResponse:
    status, body = describe(error)
    if isinstance(error, HTTPException):
        return JSONResponse(body, status, error.headers)
    headers = {"Retry-After": str(RETRY_AFTER_S)} if isinstance(error, UnavailableError) else None
    return JSONResponse(body, status, headers)
