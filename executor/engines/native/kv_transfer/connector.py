"""Sends and receives one rank's part of KV transfers, on its own threads while steps go on.

No collective spans replicas, so the KV goes over TCP, in parcels of one layer each. The threads use
the device's default stream, which puts a read after the step that wrote it.
"""

import math
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Condition, Thread

import numpy as np
import torch
from msgspec import Struct, msgpack
from torch import Tensor

from mixfleet.executor.engines.native.kv_transfer.routes import TransferRoute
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
from mixfleet.executor.engines.native.worker.requests import slots_of
from mixfleet.executor.launch.auth_socket import (
    Address,
    AuthenticatedListener,
    enter,
    hang_up,
    read_exactly,
)
from mixfleet.executor.model.devices import DTYPES, claim, upload
from mixfleet.executor.model.kv_cache import SCALE_DTYPE, KvCache
from mixfleet.executor.model.quantization.formats import CODES, decode, encode
from mixfleet.planner.plan.placement import PAGE_TOKENS, Span, length

OnParcel = Callable[[bytearray, bytearray], None]  # takes a label and a payload
_SendQueue = SimpleQueue[tuple[Ship, TransferRoute] | None]  # None ends its thread

SIZES = struct.Struct("!HI")  # of a parcel's label and payload
PARCEL_TOKENS = 512  # of one layer, which keeps the copies in flight to a few megabytes


class TcpTransport:
    """Carries parcels on one lasting connection to each peer, which must know the secret.

    It hands those that arrive to `on_parcel`, on threads of its own.
    """

    def __init__(self, host: str, secret: bytes, on_parcel: OnParcel) -> None:
        self._secret, self._on_parcel = secret, on_parcel
        self._outgoing: dict[Address, socket.socket] = {}
        self._listener = AuthenticatedListener(host, secret, self._receive)
        self.address = self._listener.address

    def send(self, address: Address, label: bytes, payload: memoryview) -> None:
        """Block until sent, or raise OSError. One thread at a time may send to each address."""
        if not (connection := self._outgoing.get(address)):
            connection = self._outgoing[address] = enter(address, self._secret)
        try:
            connection.sendall(SIZES.pack(len(label), payload.nbytes) + label)
            connection.sendall(payload)
        except OSError:
            self._outgoing.pop(address).close()
            raise

    def close(self) -> None:
        self._listener.close()
        for connection in list(self._outgoing.values()):
            hang_up(connection)

    def _receive(self, connection: socket.socket) -> None:
        """Read parcels until a break, which the sender or the transfer's lease will notice."""
        while True:
            sizes = SIZES.unpack(read_exactly(connection, SIZES.size))
            self._on_parcel(*(read_exactly(connection, size) for size in sizes))


class _Label(Struct, array_like=True):
    hand_off: int
    layer: int
    kv_heads: Span
    positions: Span
    format: str


@dataclass
class _Awaited:
    extent: Extent
    missing: int  # entries: one for each position, layer and KV head


class KvConnector:
    """Moves KV between this rank's cache and those of other replicas, as the driver orders."""

    def __init__(
        self, cache: KvCache, assignment: Assignment, report: Callable[[Received | Lost], None]
    ) -> None:
        self._cache, self._card, self._report = cache, assignment.card, report
        self._device = cache.vectors.device
        self._senders: dict[Address, _SendQueue] = {}
        self._changed = Condition()
        self._last_step = self._last_expected = -1.0
        self._shipping: set[int] = set()
        self._awaited: dict[int, _Awaited] = {}
        self.transport = TcpTransport(assignment.host, assignment.secret, self._receive)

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
        """Note a finished step, or a transfer to expect or drop.

        Call it in the driver's order, so that a transfer writes a page only after the page's last
        owner, and before its next.
        """
        with self._changed:
            match order:
                case StepMessage():
                    self._last_step = order.id
                case Expect(hand_off, extent):
                    entries = length(self._cache.layers) * length(self._cache.kv_heads)
                    self._awaited[hand_off] = _Awaited(extent, entries * length(extent.positions))
                    self._last_expected = hand_off
                case Drop(hand_off):
                    self._shipping.discard(hand_off)
                    self._awaited.pop(hand_off, None)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._shipping.clear()
            self._awaited.clear()
            self._last_step = self._last_expected = math.inf
            self._changed.notify_all()
        for queue in list(self._senders.values()):
            queue.put(None)
        self.transport.close()

    def _send_all(self, queue: _SendQueue, address: Address) -> None:
        claim(self._device)
        for order, route in iter(queue.get, None):
            try:
                self._send(order, route, address)
            except Exception as error:  # whatever it is, the prompt can be computed again
                self._shipping.discard(order.hand_off)
                with suppress(OSError):  # the driver has gone too
                    self._report(Lost(order.hand_off, f"cannot send to {route.target}: {error!r}"))

    def _send(self, order: Ship, route: TransferRoute, address: Address) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._last_step >= order.step)
        hand_off, kv_heads, format = order.hand_off, route.kv_heads, route.format
        for positions in _parcels(order.extent):
            slots = self._slots(order.extent, positions)
            for layer in range(*route.layers):
                if hand_off not in self._shipping:
                    return
                payload = self._pack(self._cache.read(layer, kv_heads, slots), format)
                label = msgpack.encode(_Label(hand_off, layer, kv_heads, positions, format))
                self.transport.send(address, label, payload)

    def _receive(self, encoded_label: bytearray, payload: bytearray) -> None:
        claim(self._device)
        label = msgpack.decode(encoded_label, type=_Label)
        # The lock is held while writing, so that nothing is written after a `Drop`.
        with self._changed:
            self._changed.wait_for(lambda: self._last_expected >= label.hand_off)
            if not (awaited := self._awaited.get(label.hand_off)):
                return
            try:
                slots = self._slots(awaited.extent, label.positions)
                self._cache.write(label.layer, label.kv_heads, slots, self._unpack(payload, label))
            except Exception as error:
                del self._awaited[label.hand_off]
                self._report(Lost(label.hand_off, f"cannot store what came: {error!r}"))
                return
            awaited.missing -= length(label.positions) * length(label.kv_heads)
            if not awaited.missing:
                del self._awaited[label.hand_off]
                self._report(Received(label.hand_off))

    def _slots(self, extent: Extent, positions: Span) -> Tensor:
        skipped = extent.positions[0] // PAGE_TOKENS * PAGE_TOKENS
        slots = slots_of(np.array(extent.pages), np.arange(*positions) - skipped)
        return upload(slots, self._device)

    def _pack(self, entries: Tensor, format: str) -> memoryview:
        """Encode entries as floats, or as scales and then codes, with a scale for each vector."""
        parts: tuple[Tensor, ...]
        if format in CODES:
            vectors = entries.view(-1, self._cache.spec.width)
            parts = encode(vectors, CODES[format], SCALE_DTYPE)[::-1]
        else:
            parts = (entries.to(DTYPES[format]),)
        sizes = [part.nbytes for part in parts]
        packed = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=not entries.is_cpu)
        for room, part in zip(torch.split(packed, sizes), parts, strict=True):
            room.copy_(part.flatten().view(torch.uint8))
        return packed.numpy().data

    def _unpack(self, payload: bytearray, label: _Label) -> Tensor:
        packed = torch.frombuffer(payload, dtype=torch.uint8).to(self._device)
        shape = (length(label.positions), length(label.kv_heads), self._cache.spec.head_width)
        if label.format not in CODES:
            return packed.view(DTYPES[label.format]).view(shape)
        values = shape[0] * shape[1] * shape[2]
        scales = packed[:-values].view(SCALE_DTYPE)[:, None]
        codes = packed[-values:].view(CODES[label.format]).view(len(scales), -1)
        return decode(codes, scales, torch.float32).view(shape)


def _parcels(extent: Extent) -> Iterator[Span]:
    start, end = extent.positions
    for first in range(start, end, PARCEL_TOKENS):
        yield first, min(first + PARCEL_TOKENS, end)
