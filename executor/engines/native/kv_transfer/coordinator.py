"""Coordinates a request's KV transfer: reserve, send, confirm and free, or else recompute."""

import asyncio
import logging
import time
from collections.abc import Callable
from itertools import count

from mixfleet.executor.engines.native.driver import Driver
from mixfleet.executor.engines.native.kv_transfer.routes import transfers
from mixfleet.executor.engines.native.scheduled import ScheduledRequest, Shipment
from mixfleet.executor.engines.request import InflightRequest
from mixfleet.planner.plan.placement import Replica

log = logging.getLogger(__name__)

# Once the prompt is computed and pages are reserved, its KV has this long to arrive.
LEASE_S, SLOWEST_BYTES_S = 30.0, 5e6

_numbers = count()


class KvTransfer:
    """Moves one request from a prefill to a decode replica.

    Whenever either end changes, it looks at both and does what is due.
    """

    def __init__(
        self, inflight: InflightRequest, source: Driver, choose: Callable[[], Driver | None]
    ) -> None:
        self._inflight, self._source, self._choose = inflight, source, choose
        self._target: tuple[Driver, ScheduledRequest] | None = None
        self._lease: asyncio.TimerHandle | None = None
        self._prefilled_s: float | None = None
        self._over = False
        self._sent = source.prefill(inflight, self._advance)
        inflight.holdings.callback(self._end)

    @property
    def _output(self) -> list[int]:
        request = self._sent.request
        return request.tokens[request.prompt_tokens :]

    def _advance(self) -> None:
        if self._over or self._inflight.ended:
            return
        if trouble := self._source.error or self._sent.lost:
            self._recompute(trouble)
        elif self._target:
            self._transfer(*self._target)
        elif self._inflight.remaining > 1:
            self._reserve()

    def _reserve(self) -> None:
        """Choose a decode replica, and queue for pages there.

        That must wait until the prompt has pages at its source, or each end could wait for the
        other's.
        """
        if target := self._choose():
            self._target = target, target.reserve(self._inflight, self._advance)
        else:
            self._recompute("no decode replica that could take it is up")

    def _transfer(self, target: Driver, received: ScheduledRequest) -> None:
        if trouble := target.error or received.lost:
            self._recompute(trouble)
            return
        if received.reserved and received.hand_off is None:
            number = next(_numbers)
            target.expect(received, number)
            routes = transfers(target.architecture, self._source.replica, target.replica)
            shipment = Shipment(routes, target.workers.addresses, received.request.cached_tokens)
            self._source.ship(self._sent, number, shipment)
        if not self._output:
            return
        self._prefilled_s = self._prefilled_s or time.monotonic()
        if len(received.received) == len(target.replica.ranks):
            totals = self._source.meter.totals
            totals.hand_offs += 1
            totals.hand_off_error = None
            totals.hand_off_s += time.monotonic() - self._prefilled_s
            self._end()
            target.resume(received, self._output, kv_arrived=True)
        elif received.reserved and not self._lease:
            lease_s = _lease_s(target.replica, received.request.prompt_tokens)
            self._lease = asyncio.get_running_loop().call_later(
                lease_s, self._recompute, f"its KV did not arrive within {lease_s:.0f} s"
            )

    def _recompute(self, trouble: str) -> None:
        """Give up, and compute the prompt again.

        The decode replica does it if it can, since pages may be reserved there.
        """
        self._end()
        self._source.meter.totals.hand_off_failures += 1
        self._source.meter.totals.hand_off_error = trouble
        log.warning("A hand-off from %s failed: %s", self._source.replica.name, trouble)
        if self._target and self._target[0].up and not self._sent.suspect:
            target, scheduled = self._target
            target.resume(scheduled, self._output, kv_arrived=False)
        else:
            self._inflight.unsplit = True
            self._inflight.interrupt(trouble, self._sent.suspect)

    def _end(self) -> None:
        self._over = True
        if self._lease:
            self._lease.cancel()
        self._source.close(self._sent)


def _lease_s(target: Replica, prompt_tokens: int) -> float:
    token_bytes = sum(rank.memory.kv_bytes for rank in target.ranks) / target.limits.kv_tokens
    return LEASE_S + prompt_tokens * token_bytes / SLOWEST_BYTES_S
