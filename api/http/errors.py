"""Failures in the shapes that OpenAI's and Anthropic's clients parse."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.executor.types import UnavailableError

RETRY_AFTER_S = 1
LONGEST_MESSAGE = 2000  # it may quote the client's own text
TOO_LONG_CODE = "context_length_exceeded"
ANTHROPIC_ROUTES = "/v1/messages"
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class RequestError(InputError):
    """The client's mistake, and the parameter that holds it."""

    def __init__(
        self, message: str, param: str | None = None, *, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message[:LONGEST_MESSAGE])
        self.param = param and param[:LONGEST_MESSAGE]
        self.code = code
        self.status = status


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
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


def describe_for_anthropic(error: Exception) -> tuple[int, dict[str, Any]]:
    status, body = describe(error)
    message, kind = body["error"]["message"], _ANTHROPIC_TYPES.get(status, "invalid_request_error")
    if body["error"]["code"] == TOO_LONG_CODE:  # at these words, clients shorten their history
        message = f"prompt is too long. {message}"
    return status, {"type": "error", "error": {"type": kind, "message": message}}


def error_response(error: Exception, path: str = "") -> JSONResponse:
    """The response for a failure, in the shape of the API that has this path."""
    shaped = describe_for_anthropic if path.startswith(ANTHROPIC_ROUTES) else describe
    status, body = shaped(error)
    if isinstance(error, HTTPException):
        return JSONResponse(body, status, error.headers)
    headers = {"Retry-After": str(RETRY_AFTER_S)} if isinstance(error, UnavailableError) else None
    return JSONResponse(body, status, headers)
