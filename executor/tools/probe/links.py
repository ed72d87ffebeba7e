"""Times links: schedules the pairs, and measures each pair's bandwidth and latency.

Between two hosts, the test runs over one TCP connection that needs a secret.
"""

import hmac
import socket
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median
from time import perf_counter

from mixfleet.common.units import format_bandwidth, format_duration
from mixfleet.executor.launch.auth_socket import Address, read_exactly, read_into
from mixfleet.executor.tools.probe.findings import HostFindings, LinkTimes

LEAST_BYTES = 8
MOST_BYTES = 256 * 2**20
_PINGS, _PINGING_S = 100, 0.5
_TRANSFER_S = 0.1  # long enough to outlast a slow start, or a shaper's burst
_TRANSFERS = 4
_SIZE = struct.Struct("!Q")  # the first LEAST_BYTES of each delivery
_BLOCK = memoryview(bytes(2**20))
_GREETING_S = 2.0
_RETRY_S = 0.1
_NARROW_SHARE = 0.4  # of both NICs, below which something between them is the limit


def rounds(count: int) -> list[list[tuple[int, int]]]:
    """Schedule every pair once, lower index first, in rounds in which nobody is in two pairs."""
    seats = count + count % 2  # whoever faces an empty seat sits the round out
    circle = list(range(seats))
    schedule = []
    for _ in range(seats - 1):
        facing = zip(circle[: seats // 2], reversed(circle), strict=False)
        schedule.append([(min(pair), max(pair)) for pair in facing if max(pair) < count])
        circle.insert(1, circle.pop())
    return [pairs for pairs in schedule if pairs]


def time_link(deliver: Callable[[int], None]) -> LinkTimes:
    """Time a link. `deliver` sends that many bytes, and returns once the other end answers."""

    def timed(size: int) -> float:
        start_s = perf_counter()
        deliver(size)
        return perf_counter() - start_s

    timed(LEAST_BYTES)
    pings_s: list[float] = []
    while len(pings_s) < _PINGS and sum(pings_s) < _PINGING_S:
        pings_s.append(timed(LEAST_BYTES))
    round_trip_s, size = median(pings_s), 2**16
    while size < MOST_BYTES and min(timed(size), timed(size)) < _TRANSFER_S + 2 * round_trip_s:
        size *= 4
    transfer_s = min(timed(size) for _ in range(_TRANSFERS))
    return LinkTimes(size / max(transfer_s - min(pings_s), transfer_s / 2), round_trip_s / 2)


def with_nics(
    hosts: Sequence[HostFindings], outcomes: Mapping[tuple[int, int], LinkTimes | str]
) -> list[HostFindings]:
    """Give each host the NIC that its best pair shows, as a pair runs at its slower end's speed."""
    tests: list[dict[int, LinkTimes | str]] = [{} for _ in hosts]
    for (one, other), outcome in outcomes.items():
        tests[one][other] = tests[other][one] = outcome
    nics = [_best([each for each in own.values() if isinstance(each, LinkTimes)]) for own in tests]

    def warnings(index: int) -> Iterator[str]:
        for other, outcome in tests[index].items():
            if isinstance(outcome, str):
                yield f"its link to {hosts[other].name} failed: {outcome}. Check the firewall."
                continue
            ends = (nic.bandwidth_bytes_s for nic in (nics[index], nics[other]) if nic)
            if outcome.bandwidth_bytes_s < _NARROW_SHARE * min(ends):
                rate = format_bandwidth(outcome.bandwidth_bytes_s, bits=True)
                yield (
                    f"it reaches {hosts[other].name} at only {rate}, with a latency of "
                    f"{format_duration(outcome.latency_s)}. If they are at different sites, "
                    "give each a 'zone', and put that under 'links'."
                )

    return [
        replace(host, nic_times=nics[index], warnings=(*host.warnings, *warnings(index)))
        for index, host in enumerate(hosts)
    ]


def _best(tests: Sequence[LinkTimes]) -> LinkTimes | None:
    if not tests:
        return None
    return LinkTimes(max(t.bandwidth_bytes_s for t in tests), min(t.latency_s for t in tests))


def listen(address: Address, secret: bytes, patience_s: float) -> None:
    """Answer the one caller that knows the secret, if it comes in time. It reports any failure."""
    deadline_s = time.monotonic() + patience_s
    with socket.create_server(address) as listener:
        while (left_s := deadline_s - time.monotonic()) > 0:
            listener.settimeout(left_s)
            with suppress(OSError), listener.accept()[0] as connection:
                connection.settimeout(_GREETING_S)
                if hmac.compare_digest(read_exactly(connection, len(secret)), secret):
                    _tune(connection, patience_s)
                    _answer(connection)
                    return


def dial(address: Address, secret: bytes, patience_s: float) -> LinkTimes | str:
    """Time the link to a listening host. Return the times, or else why there are none."""
    try:
        with _connect(address, patience_s) as connection:
            _tune(connection, patience_s)
            connection.sendall(secret)

            def deliver(size: int) -> None:
                connection.sendall(_SIZE.pack(size))
                for sent in range(LEAST_BYTES, size, len(_BLOCK)):
                    connection.sendall(_BLOCK[: size - sent])
                read_exactly(connection, 1)

            times = time_link(deliver)
            connection.sendall(_SIZE.pack(0))
            return times
    except OSError as error:
        return str(error.strerror or error)


def _connect(address: Address, patience_s: float) -> socket.socket:
    """Connect, and keep trying while the other end is not listening yet."""
    deadline_s = time.monotonic() + patience_s
    while True:
        try:
            return socket.create_connection(address, patience_s)
        except ConnectionRefusedError:
            if time.monotonic() > deadline_s:
                raise
            time.sleep(_RETRY_S)


def _tune(connection: socket.socket, patience_s: float) -> None:
    connection.settimeout(patience_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _answer(connection: socket.socket) -> None:
    room = memoryview(bytearray(len(_BLOCK)))
    while 0 < (size := _SIZE.unpack(read_exactly(connection, _SIZE.size))[0]) <= MOST_BYTES:
        for received in range(LEAST_BYTES, size, len(room)):
            read_into(connection, room[: size - received])
        connection.sendall(b".")
