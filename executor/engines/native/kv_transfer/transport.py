"""Carries a KV transfer's bytes. No collective spans replicas, so they go over TCP."""

import socket
import struct
from collections.abc import Callable

from mixfleet.executor.launch.auth_socket import (
    Address,
    AuthenticatedListener,
    enter,
    hang_up,
    read_exactly,
    read_into,
)

OnParcel = Callable[[bytearray, memoryview], None]  # takes a label and a payload

SIZES = struct.Struct("!HI")  # of a parcel's label and payload


class TcpTransport:
    """Carries parcels on one lasting connection to each peer, which must know the secret.

    It reads each that arrives into memory from `allocate`, and hands it to `on_parcel`, on threads
    of its own.
    """

    def __init__(
        self,
        host: str,
        secret: bytes,
        on_parcel: OnParcel,
        allocate: Callable[[int], memoryview] = lambda size: memoryview(bytearray(size)),
    ) -> None:
        self._secret, self._on_parcel, self._allocate = secret, on_parcel, allocate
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
            label_bytes, payload_bytes = SIZES.unpack(read_exactly(connection, SIZES.size))
            label, payload = read_exactly(connection, label_bytes), self._allocate(payload_bytes)
            read_into(connection, payload)
            self._on_parcel(label, payload)
