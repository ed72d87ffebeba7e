"""The input of a forward pass, as arrays on the host."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mixfleet.planner.plan.placement import PAGE_TOKENS

Ints = NDArray[np.int64]


def offsets(counts: Ints) -> Ints:
    """Where each run begins, when runs of these lengths are laid end to end."""
    return np.cumsum(counts) - counts


def runs(firsts: Ints, counts: Ints) -> Ints:
    """`range(first, first + count)` for each pair, end to end."""
    return np.repeat(firsts - offsets(counts), counts) + np.arange(counts.sum())


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """One step's requests laid end to end, with a row for each token."""

    tokens: Ints  # one for each row
    pages: Ints  # the requests' page tables, end to end

    # One for each request:
    starts: Ints  # the position of its first row
    counts: Ints  # its rows
    outputs: Ints  # how many of its last rows are sampled from
    page_counts: Ints
    prompt_lengths: Ints

    @classmethod
    def on_own_pages(
        cls, starts: Ints, counts: Ints, pages_each: int, tokens: Ints
    ) -> "ForwardBatch":
        """Make a batch for checks, where request `i` has the `i`th run of pages and one output."""
        return cls(
            tokens=tokens,
            pages=np.arange(len(starts) * pages_each),
            starts=starts,
            counts=counts,
            outputs=np.ones_like(counts),
            page_counts=np.full_like(counts, pages_each),
            prompt_lengths=np.zeros_like(counts),
        )

    @cached_property
    def positions(self) -> Ints:
        return runs(self.starts, self.counts)

    @cached_property
    def slots(self) -> Ints:
        """Where each row goes in the cache."""
        pages, within = np.divmod(self.positions, PAGE_TOKENS)
        slots: Ints = self.pages[self.by_row(offsets(self.page_counts)) + pages]
        return slots * PAGE_TOKENS + within

    @cached_property
    def output_rows(self) -> Ints:
        return runs(np.cumsum(self.counts) - self.outputs, self.outputs)

    def by_row(self, by_request: Ints) -> Ints:
        return np.repeat(by_request, self.counts)
