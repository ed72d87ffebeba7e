"""Drafts from the model's own multi-token prediction (MTP) head, on every rank of the last stage.

At each position, the head joins the model's hidden state to the next token, and predicts the token
after that. Further drafts take the head's own state in place of the model's. It must see every
step, even one with no drafts, since the model's states cannot be had again.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mixfleet.executor.engines.native.speculation.drafter import Drafter
from mixfleet.executor.engines.native.worker.requests import RequestSlice, Running, batch_of
from mixfleet.executor.model.batch import NO_SNAPSHOTS, ForwardBatch, StateBatch, offsets, runs
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.devices import upload
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.planner.plan.placement import PAGE_TOKENS, Replica


class MtpHead(Drafter):
    def __init__(
        self,
        load: Callable[[CacheSize], Decoder],
        replica: Replica,
        target: Decoder,
        likeliest: Callable[[Tensor], Tensor],
    ) -> None:
        """`likeliest` takes this rank's columns of some logits, and gives every rank the tokens."""
        assert replica.speculation
        drafts = replica.speculation.tokens
        super().__init__(load, replica.limits, drafts, rows_each=1 + drafts)
        self._target, self._likeliest = target, likeliest
        # A KV transfer brings no states of the model, so the head then reads only the answer.
        self._reads_prompts = replica.role != "decode"

    def follow(
        self, step: Sequence[RequestSlice], hidden: Tensor, gained: Sequence[list[int]], count: int
    ) -> list[list[int]]:
        new, pieces = iter(gained), []
        for piece in step:
            if not self._reads_prompts and piece.start == piece.request.first:
                self._clear_first_page(piece.request)
            following = next(new) if piece.outputs else [piece.following]
            outputs = min(piece.outputs, count, 1)
            pieces.append(
                RequestSlice(piece.request, piece.start, piece.known[1:] + following, outputs)
            )
        batch, device = self._batch(pieces), hidden.device
        kept = runs(offsets(np.array([len(piece.tokens) for piece in step])), batch.counts)
        states = self._target.normed(hidden.index_select(0, upload(kept, device)))
        tokens, drafts = upload(batch.tokens, device), list[Tensor]()
        while True:
            output = self._forward(self.decoder.join(states, tokens), batch)
            if not len(batch.output_rows):
                return []
            states = self.decoder.normed(output.index_select(0, upload(batch.output_rows, device)))
            assert self.decoder.weights.head
            drafts.append(tokens := self._likeliest(self.decoder.weights.head(states)))
            if len(drafts) == count:
                return torch.stack(drafts, 1).tolist()
            pieces = [RequestSlice(p.request, p.end, [0], outputs=1) for p in pieces if p.outputs]
            batch = self._batch(pieces)

    def _batch(self, pieces: Sequence[RequestSlice]) -> ForwardBatch:
        """The pieces as the head sees them, without any pages that it has not read."""
        skipped = [0 if self._reads_prompts else p.request.first // PAGE_TOKENS for p in pieces]
        tables = [self._table(p.request)[count:] for p, count in zip(pieces, skipped, strict=True)]
        batch = batch_of(pieces, tables)
        starts = batch.starts - np.array(skipped) * PAGE_TOKENS
        seats = np.array([piece.request.seat for piece in pieces])
        states = StateBatch(seats, starts, starts + batch.counts, NO_SNAPSHOTS)
        return replace(batch, starts=starts, given_states=states)

    def _clear_first_page(self, request: Running) -> None:
        """Blank what the head reads of the prompt: the rest of the page in which it ends."""
        for pages in self.decoder.cache.by_page("pages"):
            pages[request.pages[request.first // PAGE_TOKENS]] = 0
        for slots in self.decoder.cache.by_page("state"):
            slots[request.seat] = 0
