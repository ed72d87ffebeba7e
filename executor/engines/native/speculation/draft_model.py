"""Drafts from a small model, on the card that samples. Its KV uses the target's page numbers.

Its cache can lag the target's: after a KV transfer, or while speculation is backed off. So it notes
what it wrote in each slot, and catches up on whatever differs. A mistake here costs only speed.
"""

from array import array
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import numpy as np
from msgspec.structs import astuple

from mixfleet.executor.engines.native.worker.requests import (
    RequestSlice,
    Running,
    batch_of,
    slots_of,
)
from mixfleet.executor.model.batch import Ints
from mixfleet.executor.model.cuda_graphs import fastest_forward
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.types import NOT_FINITE
from mixfleet.planner.plan.placement import PAGE_TOKENS, Limits
from mixfleet.planner.scheduling.kv_pages import pages_for


class DraftModel:
    """Runs the draft model after each of the target's steps."""

    def __init__(self, load: Callable[[int], Decoder], limits: Limits, most_drafts: int) -> None:
        """`load` is told how many tokens the cache must hold."""
        # Drafts run ahead of the pages that the scheduler has given, into spare ones.
        spare = np.arange(limits.max_sequences * pages_for(most_drafts))
        self._spare_pages = spare.reshape(limits.max_sequences, -1) + pages_for(limits.kv_tokens)
        slots = limits.kv_tokens + spare.size * PAGE_TOKENS
        self._decoder = load(slots)
        # After all of its drafts were accepted, a request is two tokens behind.
        self._forward = fastest_forward(self._decoder, 2 * limits.max_sequences)
        self._written = np.full(slots, -1)  # each slot's `_stamps`
        self._max_batch_tokens = limits.max_batch_tokens

    def follow(
        self, step: Sequence[RequestSlice], gained: Sequence[list[int]], count: int
    ) -> list[list[int]]:
        """Take in a step, with what each piece that has outputs gained.

        Returns `count` drafts for each of those pieces, or none for one that it is far behind.
        """
        new = iter(gained)
        for request, start, tokens, outputs in map(astuple, step):
            request.text[start:] = (
                tokens[: len(tokens) - outputs + 1] + next(new) if outputs else tokens
            )
        if not count:
            return []
        drafts: dict[Running, list[int]] = {}
        requests = []
        for piece, spare in zip(step, self._spare_pages, strict=False):
            self._skip_what_is_cached(piece.request)
            requests.append(
                replace(piece.request, pages=piece.request.pages + array("q", spare.tolist()))
            )
            if piece.outputs:
                drafts[requests[-1]] = []
        pieces = self._catch_up(requests, drafts)
        while pieces:
            drafting, pieces = self._run(pieces), []
            for piece, token in drafting:
                request, start, tokens, _ = astuple(piece)
                drafts[request].append(token)
                if len(drafts[request]) < count:
                    pieces.append(RequestSlice(request, start + len(tokens), [token], outputs=1))
        return list(drafts.values())

    def _skip_what_is_cached(self, request: Running) -> None:
        """Pass over a shared prefix, or accepted drafts.

        The last token must run, to give logits.
        """
        tokens = np.array(request.text[request.read : -1], np.int64)
        positions = request.read + np.arange(len(tokens))
        held = self._written[slots_of(np.array(request.pages), positions)] == self._stamps(
            positions, tokens
        )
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
        batch, decoder = batch_of(pieces), self._decoder
        hidden = self._forward(decoder.embed(batch), batch)
        self._written[batch.slots] = self._stamps(batch.positions, batch.tokens)
        if not (sampling := [piece for piece in pieces if piece.outputs]):
            return []
        return list(zip(sampling, decoder.logits(hidden, batch).argmax(1).tolist(), strict=True))

    def _stamps(self, positions: Ints, tokens: Ints) -> Ints:
        return positions * self._decoder.architecture.vocab + tokens
