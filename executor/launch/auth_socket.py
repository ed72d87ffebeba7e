"""TCP between hosts, for those alone who know the run's secret. It is not encrypted."""

import hmac
import logging
import secrets
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Thread

log = logging.getLogger(__name__)

Address = tuple[str, int]

FRAME_LENGTH = struct.Struct("!I")  # goes before each message between a driver and a worker
NONCE_BYTES = DIGEST_BYTES = 32
PATIENCE_S = 20.0  # for a handshake, and for a peer to take what is sent


class AuthenticatedListener:
    """A port that lends each proven connection to `on_entry`, on a thread of its own."""

    def __init__(self, host: str, secret: bytes, on_entry: Callable[[socket.socket], None]) -> None:
        self._secret, self._on_entry = secret, on_entry
        self._listener = socket.create_server((host, 0))
        self.address: Address = (host, self._listener.getsockname()[1])
        self._connections: set[socket.socket] = set()
        Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        for connection in (self._listener, *self._connections):
            hang_up(connection)

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # closed, or out of descriptors for now
                time.sleep(0.1)
                continue
            self._connections.add(connection)
            Thread(target=self._admit, args=(connection,), daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(PATIENCE_S)
            _shake_hands(connection, self._secret, b"gate", b"caller")
            connection.settimeout(None)
            self._on_entry(connection)
        except OSError as error:  # the caller notices too
            log.debug("A connection to %s ended: %s", self.address, error)
        finally:
            self._connections.discard(connection)
            connection.close()


def enter(address: Address, secret: bytes) -> socket.socket:
    """Connect to an `AuthenticatedListener`. It blocks, and raises OSError."""
    connection = socket.create_connection(address, PATIENCE_S)
    try:
        _shake_hands(connection, secret, b"caller", b"gate")
    except OSError:
        connection.close()
        raise
    return connection


def hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # which wakes a thread that waits on it
    connection.close()


def read_exactly(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    read_into(connection, memoryview(data))
    return data


def read_into(connection: socket.socket, room: memoryview) -> None:
    while room:
        if not (count := connection.recv_into(room)):
            raise ConnectionError("the peer hung up")
        room = room[count:]


def _shake_hands(connection: socket.socket, secret: bytes, role: bytes, their_role: bytes) -> None:
    """Prove to each other that both know the secret.

    Each signs its role and both nonces, so that no answer can be echoed or used again.
    """
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    nonce = secrets.token_bytes(NONCE_BYTES)
    connection.sendall(nonce)
    their_nonce = read_exactly(connection, NONCE_BYTES)
    connection.sendall(hmac.digest(secret, role + nonce + their_nonce, "sha256"))
    expected = hmac.digest(secret, their_role + their_nonce + nonce, "sha256")
    if not hmac.compare_digest(read_exactly(connection, DIGEST_BYTES), expected):
        raise PermissionError("the peer does not know this run's secret")
