"""A rank's part of a stage's forward pass over a flat batch, for every model family."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.torch.attention import Attend, AttentionBackend
from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.devices import upload
from mixfleet.executor.model.layers.rope import Rotary
from mixfleet.executor.model.loader.weights import Weights
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.plan.placement import Shard, length


@dataclass(frozen=True)
class Decoder:
    architecture: Architecture
    shard: Shard
    weights: Weights
    rotary: Rotary
    attention: AttentionBackend
    operations: Operations
    all_reduce: Callable[[Tensor], Tensor]  # the sum over the stage's ranks

    def embed(self, batch: ForwardBatch) -> Tensor:
        return self.embed_tokens(upload(batch.tokens, self.device))

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """Take [rows, hidden] through the stage's layers, into a new tensor."""
        positions = upload(batch.positions, self.device)
        prompt_lengths = upload(batch.by_row(batch.prompt_lengths), self.device)
        return self.run_layers(hidden, positions, prompt_lengths, self.attention.prepare(batch))

    def logits(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """This rank's columns of the logits, for the rows that are sampled from."""
        return self.run_head(hidden.index_select(0, upload(batch.output_rows, self.device)))

    @property
    def device(self) -> torch.device:
        return self.attention.cache.vectors.device

    # The same three from tensors on the device, with an entry for each row. A graph can hold these.

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        table = self.weights.embedding
        assert table is not None
        rows = tokens - self.shard.vocab[0]
        mine = rows.clamp(0, length(self.shard.vocab) - 1)
        return self.all_reduce(table.weights_of(mine).masked_fill_((mine != rows)[:, None], 0))

    def run_layers(
        self, hidden: Tensor, positions: Tensor, prompt_lengths: Tensor, attend: Attend
    ) -> Tensor:
        rotation = self.rotary.at(positions, prompt_lengths)
        layers, eps = self.weights.layers, self.architecture.norm_eps
        add_norm = self.operations.add_norm
        rows = self.operations.norm(hidden, layers[0].attention_norm, eps)
        for index, layer in enumerate(layers):
            rows = layer.self_attn(rows, rotation, attend, index)
            rows = self._summed(rows, layer.attention_output_norm)
            rows, hidden = add_norm(rows, hidden, layer.mlp_norm, eps)
            rows = self._summed(layer.mlp(rows), layer.mlp_output_norm)
            if layer is not layers[-1]:
                rows, hidden = add_norm(rows, hidden, layers[index + 1].attention_norm, eps)
        return rows.add_(hidden)

    def run_head(self, hidden: Tensor) -> Tensor:
        norm, head = self.weights.final_norm, self.weights.head
        assert norm is not None and head
        return head(self.operations.norm(hidden, norm, self.architecture.norm_eps))

    def _summed(self, part: Tensor, norm: Tensor | None) -> Tensor:
        update = self.all_reduce(part)
        if norm is None:
            return update
        return self.operations.norm(update, norm, self.architecture.norm_eps)
