"""Drafts from a small model, on the card that samples.

Its cache can lag the target's: after a KV transfer, or while speculation is backed off. So it notes
what it wrote in each slot, and catches up on whatever differs. Recurrent state has no slots to
share, so a model with any reads every request from its start.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from mixfleet.executor.engines.native.speculation.drafter import Drafter
from mixfleet.executor.engines.native.worker.requests import (
    RequestSlice,
    Running,
    batch_of,
    slots_of,
)
from mixfleet.executor.model.batch import NO_SNAPSHOTS, Ints, StateBatch
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.executor.types import NOT_FINITE
from mixfleet.planner.plan.placement import PAGE_TOKENS, Limits


class DraftModel(Drafter):
    """Gives no drafts for a request that it is far behind."""

    def __init__(
        self, load: Callable[[CacheSize], Decoder], limits: Limits, most_drafts: int
    ) -> None:
        # After all of its drafts were accepted, a request is two tokens behind.
        super().__init__(load, limits, most_drafts, rows_each=2)
        cache = self.decoder.cache
        self._has_state = bool(cache.by_page("state"))
        self._written = np.full(cache.size.pages * PAGE_TOKENS, -1)  # each slot's `_stamps`
        self._max_batch_tokens = limits.max_batch_tokens

    def follow(
        self, step: Sequence[RequestSlice], hidden: Tensor, gained: Sequence[list[int]], count: int
    ) -> list[list[int]]:
        new = iter(gained)
        for piece in step:
            piece.request.text[piece.start :] = piece.known + (next(new) if piece.outputs else [])
        if not count:
            return []
        drafts: dict[Running, list[int]] = {piece.request: [] for piece in step if piece.outputs}
        requests = [piece.request for piece in step]
        for request in () if self._has_state else requests:
            self._skip_what_is_cached(request)
        pieces = self._catch_up(requests, drafts)
        while pieces:
            drafting, pieces = self._run(pieces), []
            for piece, token in drafting:
                drafts[piece.request].append(token)
                if len(drafts[piece.request]) < count:
                    pieces.append(RequestSlice(piece.request, piece.end, [token], outputs=1))
        return list(drafts.values())

    def _skip_what_is_cached(self, request: Running) -> None:
        """Pass over a shared prefix, or accepted drafts.

        The last token must run, to give logits.
        """
        tokens = np.array(request.text[request.read : -1], np.int64)
        positions = request.read + np.arange(len(tokens))
        slots = slots_of(np.array(request.pages), positions)
        held = self._written[slots] == self._stamps(positions, tokens)
        request.read += len(held) if held.all() else int(held.argmin())

    def _catch_up(
        self, requests: Sequence[Running], drafting: Container[Running]
    ) -> list[RequestSlice]:
        """Pick up to a step's worth of tokens to run, for the requests least behind first."""
        pieces, budget = [], self._max_batch_tokens
        for request in sorted(requests, key=lambda each: len(each.text) - each.read):
            tokens = request.text[request.read : request.read + budget]
            if tokens and tokens[-1] != NOT_FINITE:
                ready = request in drafting and request.read + len(tokens) == len(request.text)
                pieces.append(RequestSlice(request, request.read, tokens, outputs=int(ready)))
                budget -= len(tokens)
        return pieces

    def _run(self, pieces: Sequence[RequestSlice]) -> list[tuple[RequestSlice, int]]:
        """Run these slices, and give the likeliest next token of each that has an output."""
        batch, decoder = batch_of(pieces, [self._table(p.request) for p in pieces]), self.decoder
        if self._has_state:
            batch = replace(batch, given_states=self._fold_in(pieces))
        hidden = self._forward(decoder.embed(batch), batch)
        self._written[batch.slots] = self._stamps(batch.positions, batch.tokens)
        if not (sampling := [piece for piece in pieces if piece.outputs]):
            return []
        return list(zip(sampling, decoder.logits(hidden, batch).argmax(1).tolist(), strict=True))

    def _fold_in(self, pieces: Sequence[RequestSlice]) -> StateBatch:
        """Let each request's state take in its text, and none of its drafts."""
        rows = []
        for piece in pieces:
            request, folded = piece.request, piece.request.read
            request.read = min(piece.end, len(request.text))
            rows.append((request.seat, folded, request.read))
        seats, before, after = np.array(rows).T
        return StateBatch(seats, before, after, NO_SNAPSHOTS)

    def _stamps(self, positions: Ints, tokens: Ints) -> Ints:
        return positions * self.decoder.architecture.vocab + tokens
