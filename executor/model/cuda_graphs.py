"""Warms a decoder up, and records its decode step as CUDA graphs of a few padded sizes.

A recording reads fixed buffers. It is cut at each all-reduce, which runs between the cuts on the
real rows alone, so the ranks of a stage need not agree on whether they use graphs.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from mixfleet.executor.model.backends.self_check import TOLERANCES, check_or_warn, error_of, warn
from mixfleet.executor.model.backends.triton.recorder import CudaRecorder
from mixfleet.executor.model.batch import ForwardBatch, Ints, padded
from mixfleet.executor.model.decoder import Decoder
from mixfleet.executor.model.devices import upload
from mixfleet.executor.model.layers.mlp import MoE, SequentialExperts
from mixfleet.executor.types import SamplingParams
from mixfleet.planner.cost.memory import GRAPH_BYTES, GRAPH_LAYER_BYTES
from mixfleet.planner.plan.placement import length

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
MOST_PAGES = 2**18  # in one step's tables

Forward = Callable[[Tensor, ForwardBatch], Tensor]


class DecodeGraphs:
    @torch.inference_mode()
    def __init__(self, decoder: Decoder, sizes: Sequence[int], recorder: CudaRecorder) -> None:
        self._decoder, self._attention, self._recorder = decoder, decoder.attention, recorder
        self.sizes = sorted(sizes)
        nothing = np.zeros(0, np.int64)
        self._idle = ForwardBatch.on_own_pages(nothing, nothing, 0, nothing)  # all padding
        most, device = self.sizes[-1], decoder.device
        numbers = sum(map(len, self._lay_out(self._idle, most) or ())) + MOST_PAGES
        self._numbers = torch.zeros(numbers, dtype=torch.int64, device=device)
        dtype, boundaries = decoder.cache.dtype, (decoder.entrance, decoder.exit)
        self._hidden, self._output, self._exchange = (
            torch.zeros(most, width, dtype=dtype, device=device)
            for width in (*(each.width(dtype) for each in boundaries), decoder.architecture.hidden)
        )
        with recorder.session():  # the largest first, so that the others reuse its memory
            self._replays = {size: self._record(size) for size in reversed(self.sizes)}

    @torch.inference_mode()
    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """Replay the smallest graph that fits the step, or else run the decoder itself."""
        return self._forward(hidden, batch, self._decoder)

    @torch.inference_mode()
    def error(self) -> float:
        """Compare a replay with the unrecorded kernels, alone. It writes to the first page."""
        rows = self.sizes[min(1, len(self.sizes) - 1)]
        tokens = np.zeros(rows, np.int64)
        batch = ForwardBatch.on_own_pages(np.array([0]), np.array([rows]), 1, tokens)
        alone = replace(self._decoder, all_reduce=lambda part: part)
        hidden, values = torch.zeros_like(self._hidden[:rows]), alone.entrance.values
        hidden[:, :values] = torch.randn(rows, values, generator=torch.Generator().manual_seed(0))
        outputs = self._forward(hidden, batch, alone), alone.forward(hidden, batch)
        return error_of(*(alone.exit.unpack(each)[0] for each in outputs))

    def _forward(self, hidden: Tensor, batch: ForwardBatch, decoder: Decoder) -> Tensor:
        rows = len(hidden)
        size = next((size for size in self.sizes if size >= rows), None)
        if not size or len(batch.pages) > MOST_PAGES or not (arrays := self._lay_out(batch, size)):
            return decoder.forward(hidden, batch)
        self._fill(*arrays, batch.pages)
        self._hidden[:rows] = hidden
        *cuts, last = self._replays[size]
        part = self._exchange[:rows]
        for replay in cuts:
            replay()
            if (total := decoder.all_reduce(part)) is not part:  # NCCL sums in place
                part.copy_(total)
        last()
        return self._output[:rows].clone()  # it may still be on its way when the next step runs

    def _lay_out(self, batch: ForwardBatch, size: int) -> list[Ints] | None:
        """Positions, prompt lengths and attention's arrays, each followed by any alignment."""
        if (arrays := self._attention.lay_out(batch, size)) is None:
            return None
        by_row = [
            padded(each, size) for each in (batch.positions, batch.by_row(batch.prompt_lengths))
        ]
        return [
            part for each in by_row + arrays for part in (each, np.zeros(len(each) % 2, np.int64))
        ]

    def _fill(self, *arrays: Ints) -> None:
        numbers = np.concatenate(arrays)
        self._numbers[: len(numbers)] = upload(numbers, self._numbers.device)

    def _record(self, size: int) -> list[Callable[[], None]]:
        arrays, replays = self._lay_out(self._idle, size) or [], []
        self._fill(*arrays)
        cuts = np.cumsum([len(array) for array in arrays]).tolist()
        positions, prompt_lengths, *tables, pages = self._numbers.tensor_split(cuts)[::2]
        attention = self._attention.bind(pages, *tables)
        exchange = self._exchange[:size]

        def run(all_reduce: Callable[[Tensor], Tensor]) -> None:
            decoder = replace(self._decoder, all_reduce=all_reduce)
            inputs = self._hidden[:size], positions, prompt_lengths
            self._output[:size] = decoder.run_layers(*inputs, attention)

        def cut(part: Tensor) -> Tensor:
            if length(self._decoder.shard.heads) == self._decoder.architecture.heads:
                return part
            exchange.copy_(part)
            replays.append(self._recorder.end())
            self._recorder.begin()
            return exchange.clone()

        run(lambda part: part)  # whatever compiles or loads on first use cannot be recorded
        self._recorder.begin()
        try:
            run(cut)
        finally:
            replays.append(self._recorder.end())
        return replays


# The graphs that this process holds, and the bytes of its card's budget that each leaves.
_left_by = WeakKeyDictionary[DecodeGraphs, int]()


def record_decodes(
    decoder: Decoder, most_rows: int, new_recorder: Callable[[], CudaRecorder]
) -> DecodeGraphs | None:
    """Record as many sizes as fit the plan's room. None if a part of the decoder needs the host.

    The plan charges the stage's own layers, so a draft model gets what those have left.
    """
    mlps = (layer.mlp for layer in decoder.weights.layers)
    waits = any(isinstance(mlp, MoE) and isinstance(mlp.experts, SequentialExperts) for mlp in mlps)
    if waits or not decoder.attention.replayable:
        return None
    kept: list[DecodeGraphs] = []
    planned_bytes = GRAPH_BYTES + len(decoder.weights.layers) * GRAPH_LAYER_BYTES
    gc.collect()
    budget_bytes = min(_left_by.values(), default=planned_bytes)

    def record_and_compare() -> float:
        sizes = SIZES[: int(np.searchsorted(SIZES, most_rows)) + 1]
        while sizes:
            recorder = new_recorder()
            free_bytes = recorder.free_bytes()
            kept.append(DecodeGraphs(decoder, sizes, recorder))
            if (taken_bytes := free_bytes - recorder.free_bytes()) <= budget_bytes:
                _left_by[kept[0]] = budget_bytes - taken_bytes
                return kept[0].error()
            warn(decoder.device, f"graphs for decodes of {sizes[-1]} rows take too much memory")
            sizes = sizes[: len(sizes) * 2 // 3]
            kept.clear()
            gc.collect()  # a graph must not be destroyed while another is being recorded
        return 0.0

    tolerance = TOLERANCES[decoder.cache.dtype]
    subject = "the graph of a decode step"
    finding = check_or_warn(decoder.device, subject, record_and_compare, tolerance)
    return kept[0] if kept and not finding.problem else None


@torch.inference_mode()
def warmed(decoder: Decoder) -> Decoder:
    """Run one token with no other rank, so that every kernel is compared and compiled now."""
    zero, model = np.zeros(1, np.int64), decoder.architecture
    dtype = decoder.cache.dtype
    hidden = torch.zeros(1, decoder.entrance.width(dtype), dtype=dtype, device=decoder.device)
    alone = replace(decoder, all_reduce=lambda part: part)
    alone.forward(hidden, ForwardBatch.on_own_pages(zero, zero + 1, 1, zero))
    if decoder.weights.head:
        logits = hidden.new_zeros(1, model.vocab)
        for each in (logits, logits.float()):  # as logits processors leave them
            decoder.operations.sample(each, [SamplingParams(seed=0)], zero)
    return decoder


def fastest_forward(decoder: Decoder, most_decode_rows: int) -> Forward:
    """`decoder.forward`, through graphs where the card has them."""
    graphs = None
    if decoder.device.type == "cuda":
        graphs = record_decodes(decoder, most_decode_rows, partial(CudaRecorder, decoder.device))
    return (graphs or decoder).forward
