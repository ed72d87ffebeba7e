"""A client's connection: its key, its body, and the work that must end when it hangs up."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from hashlib import sha256
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mixfleet.api.http.errors import RequestError, error_response
from mixfleet.executor.types import UnavailableError

OPEN_PATHS = ("/", "/health", "/live")
MAX_BODY_BYTES = 32 * 2**20
MAX_HELD_BYTES = 512 * 2**20  # in all the bodies that are arriving, or waiting to be tokenized
ALWAYS_HELD_BYTES = 2**20  # a body up to this size is taken even then
BODY_S = 60.0  # for all of it to arrive

T = TypeVar("T")


class RequireKey:
    """Middleware that checks a request's API key, and notes its tenant for `tenant_of`.

    Probes call /health and /live without a key, and the page at / asks for one.
    """

    def __init__(self, app: ASGIApp, keys: Iterable[str]) -> None:
        # The time that a look-up takes tells of a hash at most, and nothing of a key.
        self._app, self._tenants = app, {sha256(key.encode()).hexdigest() for key in keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and scope["path"] not in OPEN_PATHS:
            known = (each for each in _tenants_named(Headers(scope=scope)) if each in self._tenants)
            scope["tenant"] = next(known, None)
            if scope["tenant"] is None:
                message = (
                    "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY', "
                    "or as 'x-api-key: KEY'."
                )
                error = RequestError(message, code="invalid_api_key", status=401)
                response = error_response(error, scope["path"])
                response.headers["WWW-Authenticate"] = "Bearer"
                await response(scope, receive, send)
                return
        await self._app(scope, receive, send)


def _tenants_named(headers: Headers) -> list[str]:
    """The hashes of a request's keys. Anthropic's clients may send one in each header."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [sha256(key.encode("latin-1")).hexdigest() for key in keys if key]


def tenant_of(request: Request) -> str:
    """A name for the request's API key. Empty if the server has none."""
    return str(request.scope.get("tenant", ""))


class BodyReader:
    """Reads the bodies of requests, within a limit for each and a limit for all together.

    `on_refusal` is told of each that it refuses for lack of room.
    """

    def __init__(self, on_refusal: Callable[[UnavailableError], None]) -> None:
        self._held_bytes, self._on_refusal = 0, on_refusal

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """Read a request's body. It counts as held until the block is left."""
        chunks, size = list[bytes](), 0
        try:
            _require_allowed(int(request.headers.get("content-length", 0)))
            try:
                async with asyncio.timeout(BODY_S):
                    async for chunk in request.stream():
                        chunks.append(chunk)
                        size += len(chunk)
                        self._held_bytes += len(chunk)
                        _require_allowed(size)
                        if size > ALWAYS_HELD_BYTES and self._held_bytes > MAX_HELD_BYTES:
                            full = UnavailableError("The server is overloaded with large requests.")
                            self._on_refusal(full)
                            raise full
            except TimeoutError:
                message = f"The body did not arrive within {BODY_S:g} s."
                raise RequestError(message, status=408) from None
            chunks = [b"".join(chunks)]
            yield chunks[0]
        finally:
            self._held_bytes -= size

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Count these bytes as held, as those of a forwarded request are until it ends."""
        if size > ALWAYS_HELD_BYTES and self._held_bytes + size > MAX_HELD_BYTES:
            raise UnavailableError("The server is overloaded with large requests.")
        self._held_bytes += size
        try:
            yield
        finally:
            self._held_bytes -= size


def _require_allowed(body_bytes: int) -> None:
    if body_bytes > MAX_BODY_BYTES:
        raise RequestError(f"The body is over {MAX_BODY_BYTES // 2**20} MiB.", status=413)


async def while_connected(receive: Receive, work: Coroutine[object, None, T]) -> T:
    """Await `work`, or cancel it and raise `ClientDisconnect` as soon as the client hangs up.

    A failed write would tell too late: nothing is written for a queued or unstreamed request.
    """

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.create_task(work)
    tasks = (working, asyncio.create_task(hang_up()))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


class Stream(StreamingResponse):
    """Closes its source on a disconnect, where Starlette leaves that to the garbage collector."""

    def __init__(
        self,
        parts: AsyncGenerator[str, None] | AsyncGenerator[bytes, None],
        media_type: str,
        on_close: Callable[[], None],
    ) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # for proxies
        super().__init__(parts, media_type=media_type, headers=headers)
        self._parts, self._on_close = parts, on_close

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                async with aclosing(self._parts):
                    await while_connected(receive, self.stream_response(send))
        finally:
            self._on_close()
