"""What a client is told when its request fails, in each dialect."""

import asyncio
import logging
import traceback
from pathlib import Path
from typing import Any

from msgspec import Struct

from pannier import errors
from pannier.settings import Settings

log = logging.getLogger("pannier.api")

_STATUSES = (
    (errors.InvalidRequestError, 400),
    (errors.NotAllowedError, 403),
    (errors.NotFoundError, 404),
    (errors.BusyError, 503),
    (errors.DoesNotFitError, 507),
)
_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    415: "invalid_request_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class HttpError(errors.PannierError):
    """A refusal that only makes sense in HTTP."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class RateLimitError(HttpError):
    """A key is at one of its limits."""

    def __init__(self, message: str, wait_s: int) -> None:
        super().__init__(429, message)
        self.headers = {"retry-after": str(wait_s)}


class Failure(Struct, frozen=True):
    """An error in a form that any client may see."""

    status: int
    message: str
    code: str | None = None  # OpenAI's
    quotes_answer: bool = False

    @property
    def type(self) -> str:
        return _TYPES.get(self.status, "api_error")

    def for_ollama(self) -> dict[str, Any]:
        return {"error": self.message}

    def for_openai(self) -> dict[str, Any]:
        return {"error": {"message": self.message, "type": self.type, "param": None, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        return {"type": "error", "error": {"type": self.type, "message": self.message}}

    def for_path(self, path: str) -> dict[str, Any]:
        if path.startswith("/v1/messages"):
            return self.for_anthropic()
        return self.for_openai() if path.startswith("/v1/") else self.for_ollama()


def explain(error: BaseException, settings: Settings) -> Failure:
    """Turn any exception into a failure. A bug is logged here, and the client learns nothing of it."""
    if isinstance(error, asyncio.CancelledError):
        return Failure(503, "the server is shutting down; send the request again when it is back")
    if isinstance(error, HttpError):
        return Failure(error.status, str(error), "rate_limit_exceeded" if error.status == 429 else None)
    if isinstance(error, errors.PannierError):
        status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
        code = "context_length_exceeded" if isinstance(error, errors.PromptTooLongError) else None
        return Failure(
            status, without_folders(str(error), settings), code, isinstance(error, errors.InvalidAnswerError)
        )
    if settings.debug:
        log.error("A request hit a bug.", exc_info=error)
    else:  # An exception's text may quote a prompt.
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error("A request hit a bug; OLLAMA_DEBUG=1 adds its message.\n%s%s", frames, type(error).__name__)
    return Failure(500, f"internal error ({type(error).__name__}); the server's log has the details")


def without_folders(message: str, settings: Settings) -> str:
    """Messages that quote llama.cpp or the operating system may name our files."""
    names = {settings.models_dir: "<models>", settings.cache_dir: "<cache>", settings.state_dir: "<PANNIER_STATE>"}
    for folder, name in names.items():
        message = message.replace(str(Path(folder).absolute()), name)
    return message
