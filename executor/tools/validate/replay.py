"""Runs known texts through a model one layer at a time, on the decoder that serves.

Each card holds its slice of a single layer, and the activations wait on the host. So a model of any
depth fits, and the result keeps what serving throws away: the logits at every position.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Barrier, BrokenBarrierError
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.devices import DTYPES, claim
from mixfleet.executor.model.loader.assembly import load_decoder
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader, Weights
from mixfleet.executor.model.quantization.formats import rms_norm
from mixfleet.executor.tools.validate.sample import Example, tracked
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.plan.placement import PAGE_TOKENS, Formats, Replica, Shard
from mixfleet.planner.scheduling.kv_pages import pages_for

CHUNK_TOKENS = 256  # bounds the activations and the logits in hand


@dataclass(frozen=True)
class LayerLayout:
    """How one layer is held: its formats, and the torch device of each shard."""

    formats: Formats
    ranks: tuple[tuple[Shard, str], ...]


def layouts_of(replica: Replica, devices: Mapping[str, str]) -> list[LayerLayout]:
    """The layout of each of a replica's layers."""
    return [
        LayerLayout(stage, tuple((rank, devices[rank.id]) for rank in stage.cards))
        for stage in replica.stages
        for _ in range(*stage.layers)
    ]


class Replay(Protocol):
    """A model's logits for some examples."""

    def logits(self, example: int, first_row: int = 0) -> Iterator[Tensor]: ...


class LayerwiseReplay:
    """Runs the examples when made, and gives their logits. Row `n` predicts token `n + 1`."""

    def __init__(
        self,
        model: Architecture,
        folder: Path,
        layouts: Sequence[LayerLayout],
        examples: Sequence[Example],
        activity: str,
    ) -> None:
        self._model, self._examples = model, examples
        self._checkpoint = Checkpoint(folder)
        self._hidden: dict[tuple[int, int], Tensor] = {}  # by example and first row
        for layer in tracked(range(len(layouts)), activity):
            self._heads = self._run_layer(layer, layouts[layer])

    @torch.inference_mode()
    def logits(self, example: int, first_row: int = 0) -> Iterator[Tensor]:
        """An example's logits from that row on, in chunks of [rows, vocab], in host float32."""
        for start in _chunk_starts(self._examples[example]):
            if len(rows := self._hidden[example, start][max(first_row - start, 0) :]):
                yield torch.cat([self._project(rows, head) for head in self._heads], 1)

    def _project(self, rows: Tensor, weights: Weights) -> Tensor:
        norm, head = weights.final_norm, weights.head
        assert norm is not None and head
        rows = rows.to(claim(norm.device))  # Triton launches on the thread's card, not the tensor's
        return head(rms_norm(rows, norm, self._model.norm_eps)).float().cpu()

    def _run_layer(self, layer: int, layout: LayerLayout) -> list[Weights]:
        """Run a layer, a thread for each rank. Returns the head's shards, if it is the last."""
        total = _ThreadAllReduce(len(layout.ranks))

        @torch.inference_mode()
        def run_rank(rank: int) -> Weights:
            try:
                shard, name = layout.ranks[rank]
                device, dtype = claim(name), DTYPES[layout.formats.dtype]
                decoder = self._load(layer, layout.formats, shard, device, partial(total, rank))
                for key, batch in self._batches():
                    given = self._hidden[key].to(device, dtype) if layer else decoder.embed(batch)
                    hidden = decoder.forward(given, batch)
                    if rank == 0:  # the others have read theirs, as the sums waited for them
                        self._hidden[key] = hidden.cpu()
                return replace(decoder.weights, layers=(), embedding=None)
            except BaseException:
                total.abort()
                raise

        with ThreadPoolExecutor(len(layout.ranks)) as pool:
            try:
                ranks = [pool.submit(run_rank, rank) for rank in range(len(layout.ranks))]
                # The failure itself comes before the broken waits that it caused.
                for rank in ranks:
                    if not isinstance(rank.exception(), BrokenBarrierError):
                        rank.result()
                return [rank.result() for rank in ranks]
            finally:
                total.abort()  # so that Ctrl-C need not wait for the layer

    def _load(
        self,
        layer: int,
        formats: Formats,
        shard: Shard,
        device: torch.device,
        all_reduce: Callable[[Tensor], Tensor],
    ) -> Decoder:
        model, span, dtype = self._model, (layer, layer + 1), DTYPES[formats.dtype]
        loader = WeightLoader(self._checkpoint, model, shard, dtype, device, formats.weights)
        slots = pages_for(max(len(example.tokens) for example in self._examples)) * PAGE_TOKENS
        return load_decoder(loader, span, formats, slots, all_reduce)

    def _batches(self) -> Iterator[tuple[tuple[int, int], ForwardBatch]]:
        """Each example's chunks. One example follows another, so all use the same pages."""
        for index, example in enumerate(self._examples):
            inputs = np.array(example.tokens[:-1])
            pages = np.arange(pages_for(len(inputs)))
            for start in _chunk_starts(example):
                tokens = inputs[start : start + CHUNK_TOKENS]
                batch = ForwardBatch(
                    tokens=tokens,
                    pages=pages,
                    starts=np.array([start]),
                    counts=np.array([len(tokens)]),
                    outputs=np.array([0]),
                    page_counts=np.array([len(pages)]),
                    prompt_lengths=np.array([len(example.asked)]),
                )
                yield (index, start), batch


def _chunk_starts(example: Example) -> range:
    return range(0, len(example.tokens) - 1, CHUNK_TOKENS)


class _ThreadAllReduce:
    """An all-reduce among threads."""

    def __init__(self, ranks: int) -> None:
        self._parts = [torch.empty(0)] * ranks
        self._barrier = Barrier(ranks)
        self.abort = self._barrier.abort

    def __call__(self, rank: int, part: Tensor) -> Tensor:
        self._parts[rank] = part
        self._barrier.wait()
        total = sum((other.to(part.device) for other in self._parts), torch.zeros_like(part))
        self._barrier.wait()
        return total
