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
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.devices import DTYPES, claim, upload
from mixfleet.executor.model.kv_cache import CacheSize
from mixfleet.executor.model.loader.assembly import AllReduce, load_decoder, load_mtp_decoder
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader, Weights
from mixfleet.executor.model.quantization.formats import bands, rms_norm
from mixfleet.executor.tools.validate.sample import Example, tracked
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.plan.placement import Formats, Replica, Shard
from mixfleet.planner.scheduling.kv_pages import pages_for

T = TypeVar("T")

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
        self._checkpoint, self._last_layout = Checkpoint(folder), layouts[-1]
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

    def mtp_drafts(self, depth: int) -> list[list[list[int]]]:
        """For each example, the MTP head's drafts after each token of its answer but the last."""
        layout, model = self._last_layout, self._model
        longest = max(len(example.tokens) for example in self._examples)
        size = CacheSize(pages_for(longest + depth), drafts=depth)

        def run_rank(rank: int, all_reduce: AllReduce) -> list[list[list[int]]]:
            loader, ends = self._loader(layout, rank), self._heads[rank]
            head = load_mtp_decoder(loader, ends, layout.formats, size, all_reduce)
            drafts = []
            for index, example in enumerate(self._examples):
                hidden = torch.cat([self._hidden[index, start] for start in _chunk_starts(example)])
                states = rms_norm(
                    hidden.to(head.device, loader.dtype), ends.final_norm, model.norm_eps
                )
                drafts.append(list(_draft_along(head, states, example, depth)))
            return drafts

        return _on_each_rank(len(layout.ranks), run_rank)[0]

    def _run_layer(self, layer: int, layout: LayerLayout) -> list[Weights]:
        """Run a layer. Returns the head's shards, if it is the last."""
        size = CacheSize(pages_for(max(len(example.tokens) for example in self._examples)))

        def run_rank(rank: int, all_reduce: AllReduce) -> Weights:
            loader = self._loader(layout, rank)
            decoder = load_decoder(loader, (layer, layer + 1), layout.formats, size, all_reduce)
            for key, batch in self._batches():
                if layer:
                    given = decoder.entrance.converted(
                        self._hidden[key].to(loader.device), loader.dtype
                    )
                else:
                    given = decoder.embed(batch)
                hidden = decoder.forward(given, batch)
                if rank == 0:  # the others have read theirs, as the sums waited for them
                    self._hidden[key] = hidden.cpu()
            return replace(decoder.weights, layers=(), embedding=None)

        return _on_each_rank(len(layout.ranks), run_rank)

    def _loader(self, layout: LayerLayout, rank: int) -> WeightLoader:
        (shard, device), formats = layout.ranks[rank], layout.formats
        dtype = DTYPES[formats.dtype]
        return WeightLoader(
            self._checkpoint, self._model, shard, dtype, claim(device), formats.weights
        )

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


def _draft_along(
    head: Decoder, states: Tensor, example: Example, depth: int
) -> Iterator[list[int]]:
    """Draft as a server would after each token of an answer, given the model's normed states."""

    def run(given: Tensor, tokens: Sequence[int], start: int) -> Tensor:
        starts, counts = np.array([start]), np.array([len(tokens)])
        batch = ForwardBatch.on_own_pages(starts, counts, head.cache.size.pages, np.array(tokens))
        joined = head.join(given, upload(batch.tokens, head.device))
        return head.normed(head.forward(joined, batch)[-1:])

    def likeliest(state: Tensor) -> int:
        assert head.weights.head
        logits = state.new_zeros(1, head.architecture.vocab)
        logits[:, slice(*head.shard.vocab)] = head.weights.head(state)
        return int(head.all_reduce(logits).argmax())

    asked = len(example.asked)
    for rows in bands(asked - 1, CHUNK_TOKENS):
        run(states[rows], example.tokens[rows.start + 1 : rows.stop + 1], rows.start)
    for first in range(asked - 1, len(example.tokens) - 2):
        state, tokens = states[first : first + 1], [example.tokens[first + 1]]
        for position in range(first, first + depth):
            state = run(state, tokens[-1:], position)
            tokens.append(likeliest(state))
        yield tokens[1:]


def _on_each_rank(ranks: int, run: Callable[[int, AllReduce], T]) -> list[T]:
    """Run something on a thread for each rank, with an all-reduce among them."""
    total = _ThreadAllReduce(ranks)

    @torch.inference_mode()
    def run_rank(rank: int) -> T:
        try:
            return run(rank, partial(total, rank))
        except BaseException:
            total.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        try:
            results = [pool.submit(run_rank, rank) for rank in range(ranks)]
            # The failure itself comes before the broken waits that it caused.
            for result in results:
                if not isinstance(result.exception(), BrokenBarrierError):
                    result.result()
            return [result.result() for result in results]
        finally:
            total.abort()  # so that Ctrl-C need not wait for the layer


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
