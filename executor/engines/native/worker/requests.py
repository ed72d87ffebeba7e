"""What a worker remembers of the running requests, and the batches that it makes of them."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import numpy as np
from msgspec import Struct

from mixfleet.executor.engines.native.messages import Admission, StepMessage
from mixfleet.executor.model.batch import ForwardBatch, Ints, StateBatch
from mixfleet.planner.plan.placement import PAGE_TOKENS


@dataclass(eq=False)
class Running:
    admission: Admission
    seat: int  # a number below `max_sequences` that no other running request has
    first: int  # the position at which it started to run here
    # Of int64, which grows in place and joins others fast:
    pages: "array[int]" = field(default_factory=lambda: array("q"))
    window_pages: "array[int]" = field(default_factory=lambda: array("q"))
    state_slot: int | None = None
    folded: int = 0  # the tokens that its recurrent state has taken in
    # These two are the draft model's:
    text: list[int] = field(default_factory=list)  # the prompt and output so far
    read: int = 0  # how much of it is known to be in the draft's cache


class RequestSlice(Struct, gc=False, frozen=True):
    """One request's part of a batch."""

    request: Running
    start: int
    tokens: list[int]
    outputs: int
    following: int = 0  # the token after it, if it has no outputs

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def known(self) -> list[int]:
        """Its tokens without the drafts."""
        return self.tokens[: len(self.tokens) - self.outputs + 1]


class RunningRequests:
    """The page tables, state and settings of each request that the scheduler runs."""

    def __init__(self) -> None:
        self._by_id: dict[int, Running] = {}
        self._free_seats: list[int] = []

    def advance(self, step: StepMessage) -> tuple[list[RequestSlice], ForwardBatch]:
        by_id = self._by_id
        for id in step.forget:
            if gone := by_id.pop(id, None):
                self._free_seats.append(gone.seat)
        for chunk in step.chunks:
            if admission := chunk.admission:
                seat = self._free_seats.pop() if self._free_seats else len(by_id)
                start, text = chunk.start, admission.earlier
                by_id[chunk.request] = Running(admission, seat, start, folded=start, text=text)
            if chunk.new_pages:
                by_id[chunk.request].pages.extend(chunk.new_pages)
            if side := chunk.side:
                by_id[chunk.request].window_pages.extend(side.window_pages)
                if side.slot is not None:
                    by_id[chunk.request].state_slot = side.slot
        pieces = [
            RequestSlice(by_id[c.request], c.start, c.tokens, c.outputs, c.following)
            for c in step.chunks
        ]
        batch, any_one = batch_of(pieces, [p.request.pages for p in pieces]), pieces[0].request
        if any_one.window_pages:
            tables = [piece.request.window_pages for piece in pieces]
            pages = np.concatenate((batch.pages, _joined(tables)))
            batch = replace(batch, pages=pages, window_page_counts=_ints(map(len, tables)))
        if any_one.state_slot is not None:
            batch = replace(batch, given_states=_fold_in(step, pieces))
        return pieces, batch


def batch_of(pieces: Sequence[RequestSlice], tables: Sequence["array[int]"]) -> ForwardBatch:
    tokens = [p.tokens for p in pieces]
    return ForwardBatch(
        tokens=_ints(chain.from_iterable(tokens)),
        pages=_joined(tables),
        starts=_ints([p.start for p in pieces]),
        counts=_ints(map(len, tokens)),
        outputs=_ints([p.outputs for p in pieces]),
        page_counts=_ints(map(len, tables)),
        prompt_lengths=_ints([p.request.admission.prompt_tokens for p in pieces]),
    )


def _fold_in(step: StepMessage, pieces: Sequence[RequestSlice]) -> StateBatch:
    """Let each request's state take in all that the step has of it, but its drafts."""
    rows = []
    for piece in pieces:
        request, folded = piece.request, piece.request.folded
        request.folded = piece.start + len(piece.known)
        rows.append((request.state_slot, folded, request.folded))
    snapshots = [
        (index, *snapshot)
        for index, chunk in enumerate(step.chunks)
        for snapshot in (chunk.side.snapshots if chunk.side else ())
    ]
    slots, before, after = np.array(rows).T
    return StateBatch(slots, before, after, np.array(snapshots, np.int64).reshape(-1, 3))


def _joined(tables: Iterable["array[int]"]) -> Ints:
    return np.frombuffer(bytearray().join(tables), np.int64)


def gained_by(pieces: Sequence[RequestSlice], sampled: Ints) -> list[list[int]]:
    """For each piece that has outputs, the tokens that it keeps of those sampled for it."""
    sampling = [piece for piece in pieces if piece.outputs]
    if len(sampling) == len(sampled):  # there are no drafts
        return sampled[:, None].tolist()  # type: ignore[no-any-return]
    tokens = iter(sampled.tolist())
    return [_verified(piece, list(islice(tokens, piece.outputs))) for piece in sampling]


def slots_of(pages: Ints, positions: Ints) -> Ints:
    return pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS


def _verified(piece: RequestSlice, sampled: list[int]) -> list[int]:
    """The sampled tokens up to the first whose draft missed.

    Later ones follow a text that never was.

    Every token kept is the target's own draw, so drafts cannot change the output.
    """
    drafts = piece.tokens[len(piece.known) :]
    wrong = (index for index, draft in enumerate(drafts) if draft != sampled[index])
    return sampled[: next(wrong, len(drafts)) + 1]


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)
