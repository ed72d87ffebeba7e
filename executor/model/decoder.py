"""A rank's part of a stage's forward pass over a flat batch, for every model family."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.stage import AttentionStep, StageAttention
from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.devices import upload
from mixfleet.executor.model.kv_cache import RankCache
from mixfleet.executor.model.layers.attention import LayerContext
from mixfleet.executor.model.layers.rope import Rotary
from mixfleet.executor.model.loader.weights import Weights
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.plan.placement import Shard, Span, length


@dataclass(frozen=True)
class Boundary:
    """What a token carries into a layer, as one row: its residual streams, then any picks.

    The picks are an earlier indexer's, as the bytes of int32s, so that a hop is one message.
    """

    values: int
    picks: int

    @classmethod
    def before(cls, model: Architecture, layer: int) -> "Boundary":
        streams = model.residual_streams if 0 < layer < len(model.layers) else 1
        return cls(model.hidden * streams, model.picks_into(layer))

    def width(self, dtype: torch.dtype) -> int:
        return self.values + self.picks * torch.int32.itemsize // dtype.itemsize

    def pack(self, hidden: Tensor, picks: Tensor | None) -> Tensor:
        if not self.picks:
            return hidden
        assert picks is not None
        return torch.cat((hidden, picks.view(hidden.dtype)), 1)

    def unpack(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        if not self.picks:
            return rows, None
        parts = rows.tensor_split([self.values], 1)
        hidden, picks = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        return hidden, picks.view(torch.int32)

    def converted(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if rows.dtype == dtype:
            return rows
        hidden, picks = self.unpack(rows)
        return self.pack(hidden.to(dtype), picks)


@dataclass(frozen=True)
class Decoder:
    architecture: Architecture
    layers: Span
    shard: Shard
    weights: Weights
    rotary: Rotary
    attention: StageAttention
    operations: Operations
    all_reduce: Callable[[Tensor], Tensor]  # the sum over the stage's ranks

    def embed(self, batch: ForwardBatch) -> Tensor:
        return self.embed_tokens(upload(batch.tokens, self.device))

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """Take the rows of `entrance` through the stage's layers, to new ones of `exit`."""
        positions = upload(batch.positions, self.device)
        prompt_lengths = upload(batch.by_row(batch.prompt_lengths), self.device)
        return self.run_layers(hidden, positions, prompt_lengths, self.attention.prepare(batch))

    def logits(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """This rank's columns of the logits, for the rows that are sampled from."""
        return self.run_head(hidden.index_select(0, upload(batch.output_rows, self.device)))

    @property
    def cache(self) -> RankCache:
        return self.attention.cache

    @property
    def device(self) -> torch.device:
        return self.cache.device

    @cached_property
    def entrance(self) -> Boundary:
        return Boundary.before(self.architecture, self.layers[0])

    @cached_property
    def exit(self) -> Boundary:
        return Boundary.before(self.architecture, self.layers[1])

    # The same from tensors on the device, with an entry for each row. A graph can hold these.

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        table = self.weights.embedding
        assert table is not None
        rows = tokens - self.shard.vocab[0]
        mine = rows.clamp(0, length(self.shard.vocab) - 1)
        return self.all_reduce(table.weights_of(mine).masked_fill_((mine != rows)[:, None], 0))

    def join(self, states: Tensor, next_tokens: Tensor) -> Tensor:
        """An MTP head's input, from `normed` hidden states and the token that follows each."""
        joiner, norm, eps = self.weights.joiner, self.operations.norm, self.architecture.norm_eps
        assert joiner
        embedded = norm(self.embed_tokens(next_tokens), joiner.token_norm, eps)
        return joiner.projection(torch.cat((embedded, norm(states, joiner.hidden_norm, eps)), 1))

    def run_layers(
        self, hidden: Tensor, positions: Tensor, prompt_lengths: Tensor, attention: AttentionStep
    ) -> Tensor:
        hidden, picks = self.entrance.unpack(hidden)
        context = LayerContext(attention, self.rotary.at(positions, prompt_lengths), picks)
        run = self._run_streams if self.architecture.residual_streams > 1 else self._run_residual
        hidden = run(hidden, context)
        return self.exit.pack(hidden, context.picks)

    def run_head(self, hidden: Tensor) -> Tensor:
        assert self.weights.head
        return self.weights.head(self.normed(hidden))

    def normed(self, hidden: Tensor) -> Tensor:
        """The last layer's output as the head takes it."""
        assert self.weights.final_norm is not None
        return self.operations.norm(hidden, self.weights.final_norm, self.architecture.norm_eps)

    def _run_residual(self, hidden: Tensor, context: LayerContext) -> Tensor:
        layers, eps = self.weights.layers, self.architecture.norm_eps
        add_norm = self.operations.add_norm
        rows = self.operations.norm(hidden, layers[0].attention_norm, eps)
        for index, layer in enumerate(layers):
            rows = self._summed(layer.self_attn(rows, context), layer.attention_output_norm)
            rows, hidden = add_norm(rows, hidden, layer.mlp_norm, eps)
            rows = self._summed(layer.mlp(rows), layer.mlp_output_norm)
            if layer is not layers[-1]:
                rows, hidden = add_norm(rows, hidden, layers[index + 1].attention_norm, eps)
        return rows.add_(hidden)

    def _run_streams(self, hidden: Tensor, context: LayerContext) -> Tensor:
        """Run layers with hyper-connections. Every stream starts as the embedding."""
        model, operations = self.architecture, self.operations
        streams = torch.unflatten(hidden, 1, (-1, model.hidden))
        streams = streams.expand(-1, model.residual_streams, -1).contiguous()
        for layer in self.weights.layers:
            assert layer.connections
            rows, mix = operations.read_streams(streams, layer.connections[0])
            rows = layer.self_attn(
                operations.norm(rows, layer.attention_norm, model.norm_eps), context
            )
            streams = operations.write_streams(streams, self.all_reduce(rows), mix)
            rows, mix = operations.read_streams(streams, layer.connections[1])
            rows = layer.mlp(operations.norm(rows, layer.mlp_norm, model.norm_eps))
            streams = operations.write_streams(streams, self.all_reduce(rows), mix)
        return streams.mean(1) if self.layers[1] == len(model.layers) else streams.flatten(1)

    def _summed(self, part: Tensor, norm: Tensor | None) -> Tensor:
        update = self.all_reduce(part)
        if norm is None:
            return update
        return self.operations.norm(update, norm, self.architecture.norm_eps)
