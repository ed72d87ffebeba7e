"""Blocking calls that may take any time."""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

Result = TypeVar("Result")


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """On a daemon thread of its own. asyncio's are few, and hold up Ctrl-C until they return."""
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
    return await asyncio.wrap_future(in_background(call))


# Keeps Python's collector out of the way of steps.

# A full step makes and frees a few thousand containers. At the default of 700, each would be
# scanned several times, for a fifth of the time that scheduling and messaging take.
YOUNG_OBJECTS = 5000


def collect_seldom() -> None:
    """Call it once the libraries are loaded: what exists now is never scanned again."""
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
