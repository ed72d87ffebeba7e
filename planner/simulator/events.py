"""Simulated time, the links that take some of it, and the record of each request."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from mixfleet.planner.scheduling.router import Route

_BURST = 10  # transfers: a longer queue on a crowded link is overload, and no longer chance


class Clock:
    """An event queue. Actions run in order of time, and then in the order of being queued."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()
        self._stopped = False

    def at(self, time_s: float, action: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), action, arguments))

    def run(self) -> None:
        while self._events and not self._stopped:
            self.now_s, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    def stop(self) -> None:
        self._stopped = True


@dataclass(slots=True, eq=False)
class Wire:
    """One direction of a link, on which steps' activations take turns, and so do KV transfers.

    The two are separate connections: a step does not wait for a transfer, but shares the link with
    it.
    """

    bandwidth_bytes_s: float
    crowding: float = 1.0  # each transfer stands for this many, of replicas left unsimulated
    steps_free_s: float = 0.0
    kv_free_s: float = 0.0
    kv_sends: list[tuple[float, float]] = field(default_factory=list)  # when sent, and for how long

    def send_step(self, now_s: float, wire_bytes: float) -> float:
        """Queue a step's activations, and return when their last byte has left."""
        sending_s = wire_bytes / self.bandwidth_bytes_s
        busy_s, queue_s = sending_s * self.crowding, self.steps_free_s - now_s
        if self.kv_free_s > now_s:
            self.kv_free_s += busy_s
            sending_s *= 2
        if queue_s <= 0:
            self.steps_free_s = now_s + busy_s
            return now_s + sending_s
        self.steps_free_s += busy_s
        return now_s + self._wait_s(queue_s, busy_s) + sending_s

    def send_kv(self, now_s: float, wire_bytes: float) -> float:
        """Queue part of a KV transfer, and return when its last byte has left."""
        sending_s = wire_bytes / self.bandwidth_bytes_s
        busy_s = sending_s * self.crowding
        queue_s = max(now_s, self.kv_free_s, self.steps_free_s) - now_s
        self.kv_free_s = now_s + queue_s + busy_s
        self.kv_sends.append((now_s, busy_s))
        return now_s + self._wait_s(queue_s, busy_s) + sending_s

    def _wait_s(self, queue_s: float, busy_s: float) -> float:
        """How long a send waits behind a queue.

        The sends that one stands for would come spread out, and queue that much less.
        """
        return max(queue_s / self.crowding, queue_s - _BURST * busy_s)


@dataclass(slots=True, eq=False)
class RequestRecord:
    """What became of one request."""

    route: Route
    arrival_s: float
    input_tokens: int
    output_tokens: int
    produced: int = 0  # output tokens before the simulation began
    decoder: str | None = None  # None if a replica that is not simulated decodes it
    cached_tokens: int = 0
    loaded_tokens: int = 0  # of those, from host memory
    prefilled: int = 0  # the furthest that any chunk has reached
    token_times_s: list[float] = field(default_factory=list)

    def running_at(self, time_s: float) -> bool:
        times_s = self.token_times_s
        started = self.produced > 0 or times_s[0] <= time_s
        unfinished = self.produced + len(times_s) < self.output_tokens
        return started and (unfinished or time_s <= times_s[-1])
