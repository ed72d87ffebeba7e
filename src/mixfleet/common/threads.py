"""Keeps blocking calls, and Python's garbage collector, out of the way."""

import asyncio
import gc
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Thread
from typing import TypeVar

Result = TypeVar("Result")
# A full step makes and frees a few thousand containers. At the default of 700, each would be
# scanned several times, for a fifth of the time that scheduling and messaging take.
YOUNG_OBJECTS = 5000


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """Run a call on a daemon thread of its own. asyncio's threads are few, and hold up Ctrl-C."""
    result: Future[Result] = Future()
    result.set_running_or_notify_cancel()  # so that no waiter can cancel it for the others

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    Thread(target=run, daemon=True).start()
    return result


async def unblocked(call: Callable[[], Result]) -> Result:
    """Await a blocking call without blocking the event loop."""
    return await asyncio.wrap_future(in_background(call))


def collect_seldom() -> None:
    """Make garbage collection rare. Call it after the imports: what exists is never rescanned."""
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)


@contextmanager
def rare_collections() -> Iterator[None]:
    """Collect garbage less often: sweeps of millions of objects take a fifth of a large plan."""
    usual = gc.get_threshold()
    gc.set_threshold(200_000, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)
