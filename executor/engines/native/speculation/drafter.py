"""What the drafters in a worker have in common: a decoder that runs ahead of the scheduler."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence

from torch import Tensor

from mixfleet.executor.engines.native.worker.requests import RequestSlice, Running
from mixfleet.executor.model.cuda_graphs import fastest_forward, warmed
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.planner.plan.placement import Limits
from mixfleet.planner.scheduling.kv_pages import pages_for


class Drafter(ABC):
    """Proposes tokens after each of the target's steps. A mistake here costs only speed.

    Its KV uses the target's page numbers, and any state of its own the request's `seat`.
    """

    def __init__(
        self, load: Callable[[CacheSize], Decoder], limits: Limits, most_drafts: int, rows_each: int
    ) -> None:
        """`rows_each` is the most rows that a decoding request has in one pass."""
        self._first_spare, self._spares_each = pages_for(limits.kv_tokens), pages_for(most_drafts)
        pages = self._first_spare + limits.max_sequences * self._spares_each
        size = CacheSize(pages, states=limits.max_sequences, drafts=most_drafts)
        self.decoder = warmed(load(size))
        self._forward = fastest_forward(self.decoder, rows_each * limits.max_sequences)

    @abstractmethod
    def follow(
        self, step: Sequence[RequestSlice], hidden: Tensor, gained: Sequence[list[int]], count: int
    ) -> list[list[int]]:
        """Take in a step, its last layer's output, and what each piece that has outputs gained.

        Returns up to `count` drafts for each of those pieces.
        """

    def _table(self, request: Running) -> "array[int]":
        """A request's pages, and spare ones for the drafts that run beyond them."""
        first = self._first_spare + request.seat * self._spares_each
        return request.pages + array("q", range(first, first + self._spares_each))
