"""What a worker remembers of the running requests, and the batches that it makes of them."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
from msgspec import Struct

from mixfleet.executor.engines.native.messages import Admission, StepMessage
from mixfleet.executor.model.batch import ForwardBatch, Ints
from mixfleet.planner.plan.placement import PAGE_TOKENS


@dataclass(eq=False)
class Running:
    admission: Admission
    pages: "array[int]"  # of int64, which grows in place and joins others fast
    # These two are the draft model's:
    text: list[int]  # the prompt and output so far
    read: int = 0  # how much of it is known to be in the draft's cache


class RequestSlice(Struct, gc=False, frozen=True):
    """One request's part of a batch."""

    request: Running
    start: int
    tokens: list[int]
    outputs: int


class RunningRequests:
    """The page table and settings of each request that the scheduler runs."""

    def __init__(self) -> None:
        self._by_id: dict[int, Running] = {}

    def advance(self, step: StepMessage) -> list[RequestSlice]:
        for id in step.forget:
            self._by_id.pop(id, None)
        by_id = self._by_id
        for chunk in step.chunks:
            if admission := chunk.admission:
                by_id[chunk.request] = Running(admission, array("q"), admission.earlier)
            if chunk.new_pages:
                by_id[chunk.request].pages.extend(chunk.new_pages)
        return [RequestSlice(by_id[c.request], c.start, c.tokens, c.outputs) for c in step.chunks]


def batch_of(pieces: Sequence[RequestSlice]) -> ForwardBatch:
    tokens, tables = [p.tokens for p in pieces], [p.request.pages for p in pieces]
    return ForwardBatch(
        tokens=_ints(chain.from_iterable(tokens)),
        pages=np.frombuffer(bytearray().join(tables), np.int64),
        starts=_ints([p.start for p in pieces]),
        counts=_ints(map(len, tokens)),
        outputs=_ints([p.outputs for p in pieces]),
        page_counts=_ints(map(len, tables)),
        prompt_lengths=_ints([p.request.admission.prompt_tokens for p in pieces]),
    )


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
    drafts = piece.tokens[len(piece.tokens) - piece.outputs + 1 :]
    wrong = (index for index, draft in enumerate(drafts) if draft != sampled[index])
    return sampled[: next(wrong, len(drafts)) + 1]


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int64)
