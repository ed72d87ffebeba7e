"""Short work in a child process: what would hold the interpreter's lock for long, or a card."""

import asyncio
import pickle
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, redirect_stdout
from typing import Any, TypeVar

from mixfleet.executor.children import tether
from mixfleet.hardware_profiles.errors import MixfleetError

T = TypeVar("T")


@asynccontextmanager
async def running(module: str, *arguments: str, **options: Any) -> AsyncIterator[Process]:
    """Run `python -m module`, with its output piped.

    It and its own children end when the block is left, or when this process is killed.
    """
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", module, *arguments, stdout=PIPE, process_group=0, **options
    )
    try:
        with tether(child.pid):
            yield child
    finally:
        try:
            await child.wait()
        except asyncio.CancelledError:  # it is dying, and the loop must not close before it has
            await child.wait()
            raise


async def in_process(work: Callable[[], T]) -> T:
    """`work` and its result are pickled, through pipes. Cancelling this ends the child."""
    async with running(__name__, stdin=PIPE) as child:
        answer, _ = await child.communicate(pickle.dumps(work))
    if child.returncode:
        raise MixfleetError(f"A child process exited with status {child.returncode}.")
    outcome: T | MixfleetError = pickle.loads(answer)
    if isinstance(outcome, MixfleetError):
        raise outcome
    return outcome


def _main() -> None:
    try:
        with redirect_stdout(sys.stderr):
            outcome = pickle.load(sys.stdin.buffer)()
    except MixfleetError as error:
        outcome = MixfleetError(str(error))  # a subclass may not unpickle
    pickle.dump(outcome, sys.stdout.buffer)


if __name__ == "__main__":
    _main()
