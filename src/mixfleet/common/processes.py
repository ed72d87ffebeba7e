"""Runs pure computations on other cores. Their results do not depend on how many there are."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

Result = TypeVar("Result")

_NICENESS = 5  # the parent's own work is what the others wait for


def usable_cores() -> int:
    """The cores that forks may use. A fork is unsafe beside threads, and itself forks no more."""
    alone = threading.active_count() == 1 and not multiprocessing.current_process().daemon
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" and alone else 1


class Forked(Generic[Result]):
    """A call that runs in a fork once started, or else here when its result is asked for."""

    def __init__(self, call: Callable[[], Result]) -> None:
        self._call = call
        self._child: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    def start(self) -> None:
        """Start it on another core, if there is one."""
        if self._child or "result" in vars(self) or usable_cores() == 1:
            return
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=self._run, args=(receiver, sender), daemon=True)
        with sender, suppress(OSError):  # as when the system allows no more processes
            process.start()
            self._child = process, receiver

    @cached_property
    def result(self) -> Result:
        """Wait for the fork. If that failed, the call runs here, and so raises its own error."""
        if self._child:
            try:
                with suppress(EOFError):
                    return self._child[1].recv()  # type: ignore[no-any-return]
            finally:
                self.cancel()
        return self._call()

    def cancel(self) -> None:
        if self._child:
            (process, receiver), self._child = self._child, None
            process.kill()
            process.join()
            receiver.close()

    def _run(self, receiver: Connection, sender: Connection) -> None:
        receiver.close()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        logging.disable(logging.INFO)  # its progress would be mixed up with its parent's
        os.nice(_NICENESS)
        with suppress(Exception):
            sender.send(self._call())


def in_parallel(calls: Sequence[Callable[[], Result]]) -> Iterator[Result]:
    """The calls' results, in order, with as many running at once as there are cores."""
    forks, cores = [Forked(call) for call in calls], usable_cores()
    try:
        for index, fork in enumerate(forks):
            for ahead in forks[index : index + cores + 1]:  # one more, as they end out of order
                ahead.start()
            yield fork.result
    finally:
        for fork in forks:
            fork.cancel()
