"""Sends and receives one rank's part of KV transfers, on its own threads while steps go on.

Each thread has a stream of its own, which events order among the steps. So a thread waits for its
own copies alone, and the steps never wait for the host.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Condition, Lock, Thread, local

import torch
from msgspec import msgpack

from mixfleet.executor.engines.native.kv_transfer import parcels
from mixfleet.executor.engines.native.kv_transfer.routes import TransferRoute
from mixfleet.executor.engines.native.kv_transfer.transport import TcpTransport
from mixfleet.executor.engines.native.messages import (
    Assignment,
    Drop,
    Expect,
    Extent,
    Lost,
    Received,
    Ship,
    StepMessage,
)
from mixfleet.executor.launch.auth_socket import Address
from mixfleet.executor.model.devices import claim, mark, use_side_stream
from mixfleet.executor.model.kv_cache import RankCache

_SendQueue = SimpleQueue[tuple[Ship, TransferRoute] | None]  # None ends its thread


@dataclass
class _Awaited:
    extent: Extent
    missing: int  # cells
    latest: torch.Event | None  # after the last to write its pages: their old owner, or a parcel


class KvConnector:
    """Moves KV between this rank's cache and those of other replicas, as the driver orders."""

    def __init__(
        self, cache: RankCache, assignment: Assignment, report: Callable[[Received | Lost], None]
    ) -> None:
        self._cache, self._card, self._report = cache, assignment.card, report
        self._senders: dict[Address, _SendQueue] = {}
        self._progress = Condition()  # of the driver's orders. Nobody works while holding it.
        self._last_step = self._last_expected = -1.0
        self._steps_done: torch.Event | None = None
        self._shipping: set[int] = set()
        self._awaited: dict[int, _Awaited] = {}
        self._writing = Lock()  # held to queue a write, so that none is queued after a `Drop`
        self._thread = local()
        self.transport = TcpTransport(
            assignment.host, assignment.secret, self._receive, self._allocate
        )

    def ship(self, order: Ship) -> None:
        """Queue this rank's routes. Each peer has a thread, so a stuck one holds up no other."""
        self._shipping.add(order.hand_off)
        for route in order.transfers:
            if route.source == self._card:
                address = order.addresses[route.target]
                if address not in self._senders:
                    queue = self._senders[address] = SimpleQueue()
                    Thread(target=self._send_all, args=(queue, address), daemon=True).start()
                self._senders[address].put((order, route))

    def follow(self, order: StepMessage | Expect | Drop) -> None:
        """Note a step that the card has been given, or a transfer to expect or drop.

        Call it from the steps' thread and in the driver's order, so that a transfer writes a page
        only after the page's last owner, and before its next.
        """
        if isinstance(order, Drop):
            self._drop(order.hand_off)
            return
        now = mark(self._cache.device)
        with self._progress:
            if isinstance(order, StepMessage):
                self._last_step, self._steps_done = order.id, now
            else:
                cells = parcels.count_in(self._cache, order.extent)
                self._awaited[order.hand_off] = _Awaited(order.extent, cells, now)
                self._last_expected = order.hand_off
                if not cells:  # its shard has no head of these layers
                    self._report(Received(order.hand_off))
            self._progress.notify_all()

    def close(self) -> None:
        with self._progress:
            self._shipping.clear()
            self._awaited.clear()
            self._last_step = self._last_expected = math.inf
            self._progress.notify_all()
        for queue in list(self._senders.values()):
            queue.put(None)
        self.transport.close()

    def _drop(self, hand_off: int) -> None:
        self._shipping.discard(hand_off)
        if hand_off in self._awaited:
            with self._writing:
                awaited = self._awaited.pop(hand_off, None)
            if awaited and awaited.latest:
                awaited.latest.wait()  # the steps' stream waits, and not this thread

    def _take_stream(self) -> None:
        if not hasattr(self._thread, "has_stream"):
            use_side_stream(claim(self._cache.device))
            self._thread.has_stream = True

    def _send_all(self, queue: _SendQueue, address: Address) -> None:
        for order, route in iter(queue.get, None):
            try:
                self._send(order, route, address)
            except Exception as error:  # whatever it is, the prompt can be computed again
                self._shipping.discard(order.hand_off)
                with suppress(OSError):  # the driver has gone too
                    self._report(Lost(order.hand_off, f"cannot send to {route.target}: {error!r}"))

    @torch.inference_mode()
    def _send(self, order: Ship, route: TransferRoute, address: Address) -> None:
        self._take_stream()
        with self._progress:
            self._progress.wait_for(lambda: self._last_step >= order.step)
            written = self._steps_done
        if written:
            written.wait()
        for label in parcels.cut(self._cache, order.hand_off, route, order.extent):
            if order.hand_off not in self._shipping:
                return
            payload = parcels.pack(self._cache, order.extent, label)
            if copied := mark(self._cache.device):
                copied.synchronize()
            self.transport.send(address, msgpack.encode(label), payload.numpy().data)

    def _allocate(self, size: int) -> memoryview:
        self._take_stream()
        return parcels.host_buffer(size, self._cache.device).numpy().data

    @torch.inference_mode()
    def _receive(self, encoded_label: bytearray, payload: memoryview) -> None:
        label = msgpack.decode(encoded_label, type=parcels.Label)
        with self._progress:
            self._progress.wait_for(lambda: self._last_expected >= label.hand_off)
        try:
            complete = label.hand_off in self._awaited and self._store(label, payload)
        except Exception as error:
            self._report(Lost(label.hand_off, f"cannot store what came: {error!r}"))
            return
        if complete:
            self._report(Received(label.hand_off))

    def _store(self, label: parcels.Label, payload: memoryview) -> bool:
        """Write a parcel, unless its transfer has been dropped. Says whether it was the last."""
        entries = parcels.unpack(self._cache, label, payload)
        with self._writing:
            if awaited := self._awaited.get(label.hand_off):
                if awaited.latest:
                    awaited.latest.wait()
                parcels.write(self._cache, awaited.extent, label, entries)
                awaited.missing -= parcels.count_of(self._cache, label)
                awaited.latest = mark(self._cache.device)
            complete = awaited is not None and not awaited.missing
        if written := mark(self._cache.device):
            written.synchronize()
        if complete:
            self._awaited.pop(label.hand_off, None)
        return complete
