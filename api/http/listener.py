"""Uvicorn as a context manager, beside other work on the event loop."""

import asyncio
import logging
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from mixfleet.api.http.port import listen

GRACE_S = 2.0  # for clients to read the error that ends their requests
KEEP_ALIVE_S = 75  # longer than clients and proxies keep theirs, so that they close first
STALLED_S = 60.0  # for which a client may read nothing of what waits for it


@asynccontextmanager
async def listening(app: ASGIApp, claimed: socket.socket) -> AsyncIterator[None]:
    server = _Server(
        uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
    )
    if sys.platform == "linux":  # each connection inherits it, and the kernel then hangs up
        claimed.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(STALLED_S * 1000))
    logging.getLogger("asyncio").addFilter(_is_news)
    listen(claimed)
    serving = asyncio.create_task(server.serve([claimed]))
    try:
        yield
    finally:
        server.should_exit = True
        await asyncio.wait([serving], timeout=GRACE_S)
        # To a handler this is a client hanging up. Uvicorn's own time-out would log tracebacks.
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving


def _is_news(record: logging.LogRecord) -> bool:
    """Whether to log it. asyncio warns of each chunk written before a hang-up is noticed."""
    return record.msg != "socket.send() raised exception."


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave them to the caller, who needs them while the weights load too."""
        yield
