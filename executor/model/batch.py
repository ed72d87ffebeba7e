"""The input of a forward pass, as arrays on the host."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mixfleet.planner.plan.placement import PAGE_TOKENS

Ints = NDArray[np.int64]

NO_SNAPSHOTS = np.zeros((0, 3), np.int64)


def offsets(counts: Ints) -> Ints:
    """Where each run begins, when runs of these lengths are laid end to end."""
    return np.cumsum(counts) - counts


def runs(firsts: Ints, counts: Ints) -> Ints:
    """`range(first, first + count)` for each pair, end to end."""
    return np.repeat(firsts - offsets(counts), counts) + np.arange(counts.sum())


def padded(array: Ints, rows: int | None, fill: int = 0) -> Ints:
    """The array with so many rows, as a graph's buffer has. With None, it is left as it is."""
    if rows is None:
        return array
    whole = np.full((rows, *array.shape[1:]), fill, np.int64)
    whole[: len(array)] = array
    return whole


@dataclass(frozen=True)
class StateBatch:
    """Where the requests of a step keep their recurrent state, and how far it has come."""

    slots: Ints
    folded: Ints  # the tokens that the state has taken in before the step
    settled: Ints  # and after it: all but the drafts
    snapshots: Ints  # a row for each: the request's index, the tokens before it, and its slot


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
    # Of the tables of sliding-window layers, which follow the others in `pages`:
    window_page_counts: Ints | None = None
    given_states: StateBatch | None = None
    skipped_pages: int = 0  # at the head of `pages`, before the first request's table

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
    def tables(self) -> Ints:
        """Where each request's page table begins in `pages`."""
        return self.skipped_pages + offsets(self.page_counts)

    @cached_property
    def in_windows(self) -> "ForwardBatch":
        """The same step with the page tables of the sliding-window layers."""
        if self.window_page_counts is None:
            return self
        skipped = int(self.page_counts.sum())
        return replace(self, page_counts=self.window_page_counts, skipped_pages=skipped)

    @cached_property
    def states(self) -> StateBatch:
        """Unless they are given, request `i` has slot `i`, and there are no drafts."""
        slots, ends = np.arange(len(self.starts)), self.starts + self.counts
        return self.given_states or StateBatch(slots, self.starts, ends, NO_SNAPSHOTS)

    @cached_property
    def slots(self) -> Ints:
        """Where each row goes in the cache."""
        pages, within = np.divmod(self.positions, PAGE_TOKENS)
        slots: Ints = self.pages[self.by_row(self.tables) + pages]
        return slots * PAGE_TOKENS + within

    @cached_property
    def output_rows(self) -> Ints:
        return runs(np.cumsum(self.counts) - self.outputs, self.outputs)

    def by_row(self, by_request: Ints) -> Ints:
        return np.repeat(by_request, self.counts)
