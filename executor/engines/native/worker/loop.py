"""A worker's life: take an assignment, load it, and run steps until the driver hangs up."""

import logging
import socket
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from threading import Lock
from typing import TYPE_CHECKING

from mixfleet.common.errors import InputError, MixfleetError
from mixfleet.common.threads import in_background
from mixfleet.executor.engines.native.messages import (
    ORDERS,
    Assignment,
    Copy,
    Failed,
    Heartbeat,
    Order,
    Ready,
    Report,
    Ship,
    Starting,
    StepMessage,
    Warned,
    frame,
)
from mixfleet.executor.engines.watchdog import HEARTBEAT_S
from mixfleet.executor.launch.auth_socket import FRAME_LENGTH

if TYPE_CHECKING:
    from mixfleet.executor.engines.native.worker.model_runner import ModelRunner, StartedStep

log = logging.getLogger(__name__)  # the rank's own; the driver says what the user must know


class DriverChannel:
    """The worker's end of its socket. Any thread may send."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._connection = connection
        self._sending = Lock()
        self.busy_s: Callable[[], float] = lambda: 0.0  # for the heartbeats

    def send(self, report: Report) -> None:
        with self._sending:
            self._connection.sendall(frame(report))

    def orders(self) -> Iterator[Order]:
        with self._connection.makefile("rb") as stream:
            while header := stream.read(FRAME_LENGTH.size):
                yield ORDERS.decode(stream.read(*FRAME_LENGTH.unpack(header)))


class Warnings(logging.Handler):
    """Passes logged warnings to the driver. Only for a worker that has a process to itself."""

    def __init__(self, channel: DriverChannel) -> None:
        super().__init__(logging.WARNING)
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self._channel.send(Warned(record.getMessage()))


def beat(channel: DriverChannel) -> None:
    """Show the driver that this process is alive. Returns when the driver is gone."""
    with suppress(OSError):
        while True:
            channel.send(Heartbeat(channel.busy_s()))
            time.sleep(HEARTBEAT_S)


def serve(channel: DriverChannel, on_loaded: Callable[[], None] = lambda: None) -> None:
    with _failure_reported(channel):
        _follow_orders(channel, on_loaded)


@contextmanager
def _failure_reported(channel: DriverChannel) -> Iterator[None]:
    with suppress(OSError):  # with the driver gone, there is nobody to tell
        try:
            yield
        except MixfleetError as error:
            log.info("Failed: %s", error)
            channel.send(Failed(str(error), bad_input=isinstance(error, InputError)))
        except Exception as error:
            log.info("Failed.", exc_info=True)
            reason = f"{type(error).__name__}: {error}"
            channel.send(Failed(reason, traceback=traceback.format_exc()))


def _follow_orders(channel: DriverChannel, on_loaded: Callable[[], None]) -> None:
    # Importing torch takes seconds, so it waits until the heartbeat has started.
    from mixfleet.executor.engines.native.kv_transfer.connector import KvConnector
    from mixfleet.executor.engines.native.worker.host_copies import HostCopier
    from mixfleet.executor.engines.native.worker.model_runner import ModelRunner
    from mixfleet.executor.model.devices import claim

    orders = channel.orders()
    if not isinstance(assignment := next(orders, None), Assignment):
        return
    card, replica, device = assignment.card, assignment.replica, assignment.devices[assignment.card]
    log.info("This is %s of replica %s, on %s.", card, replica.name, device)

    def progress(activity: str, loaded: float) -> None:
        log.info("It is %s (%.0f%% loaded).", activity, 100 * loaded)
        channel.send(Starting(activity, loaded))

    runner = ModelRunner(assignment, progress)
    on_loaded()
    channel.busy_s = runner.stopwatch.read_s
    connector = (
        None if replica.role == "both" else KvConnector(runner.cache, assignment, channel.send)
    )

    claim_card = partial(claim, device)

    def on_arrival(order: Order) -> None:
        if isinstance(order, StepMessage):
            runner.links.expect(order)
        elif connector and isinstance(order, Ship):
            connector.ship(order)

    if runner.links.previous or replica.hands_off_to:
        orders = _read_ahead(orders, claim_card, on_arrival)

    def run(step: StepMessage) -> None:
        if sampled := runner.run(step):
            channel.send(sampled)

    with ExitStack() as stack:
        if connector:
            stack.enter_context(closing(connector))
        copier = None
        if replica.host_kv_tokens:
            progress("taking host memory for KV", 1)
            guard = partial(_failure_reported, channel)
            copier = HostCopier(runner.hosted_caches, replica.host_kv_tokens, channel.send, guard)
            stack.enter_context(closing(copier))
        take: Callable[[StepMessage], None] = run
        if assignment.ahead:
            take = stack.enter_context(_overlapped(runner, claim_card, channel))
        log.info("Ready.")
        channel.send(Ready(connector.transport.address if connector else None))
        for order in orders:
            if isinstance(order, StepMessage):
                take(order)
            if copier and isinstance(order, Copy):
                copier.start(order)
            if connector and not isinstance(order, Assignment | Ship | Copy):
                connector.follow(order)


@contextmanager
def _overlapped(
    runner: "ModelRunner", claim_card: Callable[[], object], channel: DriverChannel
) -> Iterator[Callable[[StepMessage], None]]:
    """Gives a way to start a step. A thread waits for its tokens, so the next can start at once."""
    unfinished: SimpleQueue[StartedStep | None] = SimpleQueue()

    def finish_all() -> None:
        claim_card()
        for started in iter(unfinished.get, None):
            with _failure_reported(channel):  # an accelerator's errors come out when it is awaited
                channel.send(runner.finish(started))
            started.finished.set()  # even if it failed, or the next step would wait for ever

    def start(step: StepMessage) -> None:
        if started := runner.start(step):
            unfinished.put(started)

    in_background(finish_all)
    try:
        yield start
    finally:
        unfinished.put(None)


def _read_ahead(
    orders: Iterator[Order], claim_card: Callable[[], object], on_arrival: Callable[[Order], None]
) -> Iterator[Order]:
    """The same orders. A thread sees each first, so that no transfer waits for a step to end."""
    seen: SimpleQueue[Order | None] = SimpleQueue()

    def read() -> None:
        try:
            claim_card()
            for order in orders:
                on_arrival(order)
                seen.put(order)
        finally:
            seen.put(None)

    reading = in_background(read)
    yield from iter(seen.get, None)
    reading.result()
