"""Uses a fast operation only once it has matched the reference, on this card and at this shape."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.state_checks import (
    poisoned,
    run_delta_rule,
    run_sparse_attention,
    run_streams,
)
from mixfleet.executor.model.backends.torch.attention import AttentionBackend, HeadNorm
from mixfleet.executor.model.backends.torch.linear_attention import DeltaRule
from mixfleet.executor.model.backends.torch.matmul import (
    DenseMatmul,
    DequantMatmul,
    Hadamard,
    Kernel,
)
from mixfleet.executor.model.backends.torch.ring import Ring
from mixfleet.executor.model.backends.torch.sparse_attention import SparseAttention
from mixfleet.executor.model.batch import ForwardBatch, Ints
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.mlp import (
    ExpertSource,
    Route,
    RoutedExperts,
    Router,
    SequentialExperts,
)
from mixfleet.executor.model.layers.rope import Rotary
from mixfleet.executor.model.layers.streams import HyperConnection
from mixfleet.executor.model.quantization.formats import Matrix, Quantized
from mixfleet.executor.types import SamplingParams
from mixfleet.planner.models.architecture import Indexer, LinearAttention, Rope
from mixfleet.planner.plan.placement import PAGE_TOKENS

REFERENCE = Operations()
EPS = 1e-5
ROW_COUNTS = (1, 9, 17, 33, 129)  # one for each size of tile, so this also compiles them all
NEAR_TIES = 2  # rows in which rounding may choose another of two experts of equal merit
# The rows of three requests at each step: prompts, then decodes and drafts beside a later chunk.
STEPS = ((270, 18, 1), (1, 40, 3), (1, 1, 1))
WINDOWS = (None, 37)
DRAWS = (
    SamplingParams(0),
    SamplingParams(1),
    SamplingParams(0.7, top_p=0.9),
    SamplingParams(1.5, top_k=5),
    SamplingParams(1, top_p=0.5, top_k=40),
    SamplingParams(2, top_p=0),
)
# Several times the rounding of each format, and far below the error of a misplaced value.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
QUANTIZED_TOLERANCE = 1e-2  # a kernel may take its rows in 16 bits
EIGHT_BIT_TOLERANCE = 0.08  # where activations are rounded to 8 bits


def error_of(found: Tensor, expected: Tensor) -> float:
    """The worst row's error, relative to that row's length. It is NaN if a result is."""
    lengths = expected.float().norm(dim=-1)
    misses = (found.float() - expected).norm(dim=-1)
    return float((misses / lengths.clamp(min=1e-20)).max())


def worst(errors: Sequence[float]) -> float:
    return float(np.max(errors))  # `max` could drop a NaN


@dataclass(frozen=True)
class KernelComparer:
    """Measures each fast operation's error against the float32 reference, on random inputs."""

    fast: Operations
    device: torch.device
    dtype: torch.dtype

    def norms(self, width: int) -> float:
        update, residual, (weight, *_) = self._random(3, 5, width).unbind()
        update, residual, weight = update.clone(), residual.clone(), weight.clone()
        normed, total = REFERENCE.add_norm(
            update.float().clone(), residual.float(), weight.float(), EPS
        )
        alone = self.fast.norm(total.to(self.dtype), weight, EPS)
        found = self.fast.add_norm(update, residual, weight, EPS)
        return error_of(torch.stack((alone, *found)), torch.stack((normed, normed, total)))

    def gate(self, width: int, limit: float | None = None) -> float:
        gate_up = self._random(5, width) * (limit or 3)
        expected = REFERENCE.gate(gate_up.float(), limit)
        return error_of(self.fast.gate(gate_up, limit), expected)

    def route(self, like: Router) -> float:
        """Compare each row's weight for every expert, on a random router of the same shape."""
        experts, hidden = like.weight.shape
        weight = (self._random(experts, hidden, seed=1) / hidden**0.5).to(like.weight.dtype)
        bias = None if like.pick_bias is None else self._random(experts, seed=2).float() / 10
        reference, errors = Router(like.shape, weight, bias), []
        fast = self.fast.route(reference)
        for count in ROW_COUNTS:
            rows = self._random(count, hidden, seed=2 + count)
            found, expected = (
                weights.new_zeros(len(rows), experts).scatter_(1, picked, weights)
                for picked, weights in (fast(rows), reference(rows))
            )
            errors += ((found - expected).norm(dim=1) / expected.norm(dim=1)).tolist()
        return worst(np.sort(errors)[:-NEAR_TIES].tolist()) if np.isfinite(errors).all() else np.nan

    def kernel(self, kernel: Kernel, matrix: Matrix) -> float:
        rows = self._random(max(ROW_COUNTS), matrix.shape[1])
        expected = DequantMatmul(matrix)(rows.float())
        return worst([error_of(kernel(rows[:n]), expected[:n]) for n in ROW_COUNTS])

    def hadamard(self, kernel: Kernel, inputs: int) -> float:
        rows = self._random(5, inputs)
        expected = REFERENCE.hadamard(kernel, inputs)(rows).float()
        return error_of(self.fast.hadamard(kernel, inputs)(rows), expected)

    def experts(self, routed: RoutedExperts, source: ExpertSource, hidden: int) -> float:
        """Compare experts on one row, and on enough to crowd every expert."""
        experts, reference = source.widths, REFERENCE.experts(source, hidden)
        errors, active = [], min(len(experts), 8)
        for count in (1, 17 * len(experts) // active + 1):
            rows = self._random(count, hidden)
            weights, picked = self._random(count, len(experts)).float().sigmoid().topk(active)
            expected = reference(rows, picked, weights)
            errors.append(error_of(routed(rows, picked, weights), expected))
        return worst(errors)

    def attention(self, like: KvCache, heads: int) -> float:
        """Compare attention on small caches of the same format, with each kind of rotation."""
        ends = np.cumsum(STEPS, axis=0)
        pages_each = int(ends.max()) // PAGE_TOKENS + 1
        shuffled = np.random.default_rng(0).permutation(pages_each * len(STEPS[0]))
        ours, theirs = (poisoned(like, len(WINDOWS), len(shuffled) * PAGE_TOKENS) for _ in range(2))
        fast = self.fast.attention(ours, WINDOWS, heads)
        reference = REFERENCE.attention(replace(theirs, dtype=torch.float32), WINDOWS, heads)
        parts, kv_heads, width = like.vectors.shape[2:]
        ropes = [Rope(1e4, width), Rope(1e4, width // 4 * 2, interleaved=True), Rope(1e6, width)]
        if parts == 1:  # RoPE turns only the end of a latent
            ropes = [replace(rope, dims=width // 16 * 2) for rope in ropes]
        gains = 1 + self._random(heads + kv_heads, width) / 4
        errors = []
        for step, (counts, rope) in enumerate(zip(np.array(STEPS), ropes, strict=True)):
            tokens = np.zeros(counts.sum(), np.int64)
            batch = ForwardBatch.on_own_pages(ends[step] - counts, counts, pages_each, tokens)
            batch = replace(batch, pages=shuffled)
            positions = torch.from_numpy(batch.positions).to(self.device)
            qkv = self._random(len(tokens), heads + parts * kv_heads, width, seed=step)
            results = []
            for attention, dtype in ((fast, self.dtype), (reference, torch.float32)):
                attend = attention.prepare(batch)
                rotation = Rotary(rope, dtype, self.device).at(positions, positions)
                norm = HeadNorm(gains.to(dtype), EPS) if step == len(STEPS) - 1 else None
                latent_norm = HeadNorm(gains[0, : width - rope.dims].to(dtype), EPS)
                mixed = [
                    attend.grouped(layer, own, heads, rotation, norm)
                    if parts == 2
                    else attend.latent(layer, own, rotation, latent_norm)
                    for layer, own in enumerate(qkv.to(dtype, copy=True) for _ in WINDOWS)
                ]
                results.append(torch.stack(mixed))
            errors.append(error_of(*results))
        return worst(errors)

    def sample(self, vocab: int) -> float:
        """The share of draws that differ."""
        settings = [replace(draw, seed=seed) for seed in (1, 2**64 - 1) for draw in DRAWS]
        logits, positions = self._random(len(settings), vocab) * 4, np.arange(len(settings))
        logits[-1, vocab // 2] = torch.nan
        differ = [
            self.fast.sample(logits, each, positions) != REFERENCE.sample(logits, each, positions)
            for each in (settings, settings[:1] * len(settings))  # all greedy may go another way
        ]
        return float(torch.cat(differ).float().mean())

    def _random(self, *shape: int, seed: int = 0) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(shape, generator=generator).to(self.device, self.dtype)


@dataclass(frozen=True)
class Finding:
    subject: str
    problem: str | None  # None if it passed
    relative_error: float | None = None  # None if it gave no number


Measure = Callable[[], float | None]  # None where there is nothing to compare


def examine(subject: str, measure: Measure, tolerance: float) -> Finding:
    """Run a comparison, and turn an exception or too large an error into a problem."""
    try:
        with torch.inference_mode():
            error = measure()
    except Exception as failure:  # a compiler, a driver or a kernel: each has errors of its own
        words = " ".join(str(failure).split())
        shortened = words if len(words) <= 300 else f"{words[:100]} ... {words[-200:]}"
        return Finding(subject, f"failed with {type(failure).__name__}: {shortened}")
    if error is None or error <= tolerance:
        return Finding(subject, None, error)
    if error < torch.inf:
        return Finding(subject, f"is off by {error:.2g}, where {tolerance:.2g} is allowed", error)
    return Finding(subject, "gave values that are not finite")


def check_or_warn(
    device: torch.device, subject: str, measure: Measure, tolerance: float
) -> Finding:
    finding = examine(subject, measure, tolerance)
    if finding.problem:
        warn(device, f"{subject} {finding.problem}")
    return finding


def warn(device: torch.device, trouble: str) -> None:
    logging.getLogger(__name__).warning(
        f"WARNING: on {device}, {trouble}. A slower path runs instead. See `mixfleet doctor`.",
        extra={"trouble": trouble},
    )


class CheckedOperations(Operations):
    """Compares each fast operation on first use, and falls back to the reference if it fails."""

    def __init__(self, fast: Operations, device: torch.device, dtype: torch.dtype) -> None:
        self.fast = fast
        self.findings: dict[str, Finding] = {}
        self._compare = KernelComparer(fast, device, dtype)
        self._tolerance = TOLERANCES[dtype]
        self._by_width: dict[tuple[str, int, float | None], Operations] = {}

    def norm(self, rows: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._for_rows("norms", rows).norm(rows, weight, eps)

    def add_norm(
        self, update: Tensor, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return self._for_rows("norms", update).add_norm(update, residual, weight, eps)

    def gate(self, gate_up: Tensor, limit: float | None = None) -> Tensor:
        return self._for_rows("gate", gate_up, limit).gate(gate_up, limit)

    def sample(self, logits: Tensor, settings: Sequence[SamplingParams], positions: Ints) -> Tensor:
        return self._for_rows("sample", logits).sample(logits, settings, positions)

    def kernel(self, matrix: Matrix, held_as: str, dtype: torch.dtype) -> Kernel:
        def measure() -> float | None:
            kernel = self.fast.kernel(matrix, held_as, dtype)
            return None if isinstance(kernel, DenseMatmul) else self._compare.kernel(kernel, matrix)

        subject = f"the product with {matrix.shape[0]} x {matrix.shape[1]} {held_as} weights"
        least = 0.0
        if isinstance(matrix, Quantized):
            subject += _layout(matrix)
            least = EIGHT_BIT_TOLERANCE if held_as in ("w8a8", "fp8") else QUANTIZED_TOLERANCE
        chosen = self._trusted(subject, measure, least)
        if chosen is REFERENCE and held_as == "fp8":
            return DequantMatmul(matrix)  # the reference may use the very call of torch that failed
        return chosen.kernel(matrix, held_as, dtype)

    def hadamard(self, kernel: Kernel, inputs: int) -> Kernel:
        measure = partial(self._compare.hadamard, kernel, inputs)
        subject = f"the mixing of {inputs} inputs"
        return self._trusted(subject, measure, EIGHT_BIT_TOLERANCE).hadamard(kernel, inputs)

    def route(self, router: Router) -> Route:
        def measure() -> float | None:
            return None if self.fast.route(router) is router else self._compare.route(router)

        shape, hidden = router.shape, router.weight.shape[1]
        subject = f"the routing to {shape.active} of {shape.count} experts on {hidden}"
        return self._trusted(subject, measure).route(router)

    def experts(self, source: ExpertSource, hidden: int) -> RoutedExperts:
        """Judge by two experts of each width: a second copy of them all might not fit."""
        widths = source.widths
        runs = (list(run) for _, run in groupby(range(len(widths)), widths.__getitem__))
        few = source.only([index for run in runs for index in run[:2]])

        def measure() -> float | None:
            routed = self.fast.experts(few, hidden)
            same = isinstance(routed, SequentialExperts)
            return None if same else self._compare.experts(routed, few, hidden)

        held = [index for index, width in enumerate(widths) if width]
        subject = f"the grouping of {len(held)} of {len(widths)} experts on {hidden}"
        if held:
            subject += _format(source.load(held[0]).down.kernels[0])
        return self._trusted(subject, measure, EIGHT_BIT_TOLERANCE).experts(source, hidden)

    def attention(
        self, cache: KvCache, windows: Sequence[int | None], heads: int
    ) -> AttentionBackend:
        parts, kv_heads, width = cache.vectors.shape[2:]
        shape = f"{heads} heads of {width} on " + ("a latent" if parts == 1 else str(kv_heads))
        subject = f"attention with {shape}, in {_name(cache.vectors.dtype)}"
        least = TOLERANCES.get(cache.vectors.dtype, EIGHT_BIT_TOLERANCE)
        chosen = self._trusted(subject, lambda: self._compare.attention(cache, heads), least)
        return chosen.attention(cache, windows, heads)

    def sparse_attention(
        self, indexer: Indexer, latents: KvCache, keys: KvCache | None, heads: int
    ) -> SparseAttention:
        run = partial(
            run_sparse_attention, indexer=indexer, latents=latents, keys=keys, heads=heads
        )
        subject = f"sparse attention with {heads} heads, in {_name(latents.vectors.dtype)}"
        least = TOLERANCES.get(latents.vectors.dtype, EIGHT_BIT_TOLERANCE)
        return self._agreeing(subject, run, least).sparse_attention(indexer, latents, keys, heads)

    def delta_rule(self, shape: LinearAttention, recurrence: KvCache, ring: Ring) -> DeltaRule:
        run = partial(run_delta_rule, shape=shape, recurrence=recurrence, ring=ring)
        subject = f"the delta rule with {recurrence.vectors.shape[3]} key heads of {shape.key_dim}"
        return self._agreeing(subject, run).delta_rule(shape, recurrence, ring)

    def read_streams(self, streams: Tensor, connection: HyperConnection) -> tuple[Tensor, Tensor]:
        run = partial(run_streams, like=streams, connection=connection)
        return self._agreeing(_streams_subject(streams), run).read_streams(streams, connection)

    def write_streams(self, streams: Tensor, update: Tensor, mix: Tensor) -> Tensor:
        failed = self.findings[_streams_subject(streams)].problem
        return (REFERENCE if failed else self.fast).write_streams(streams, update, mix)

    def _agreeing(
        self, subject: str, run: Callable[[Operations], Tensor], least_tolerance: float = 0.0
    ) -> Operations:
        def measure() -> float:
            return error_of(run(self.fast), run(REFERENCE).float())

        return self._trusted(subject, measure, least_tolerance)

    def _for_rows(self, name: str, rows: Tensor, limit: float | None = None) -> Operations:
        key = name, rows.shape[1], limit
        if key not in self._by_width:
            measure = partial(getattr(self._compare, name), rows.shape[1])
            subject = f"the {name} kernel on rows of {rows.shape[1]}"
            if limit is not None:
                measure, subject = partial(measure, limit), f"{subject}, clamped at {limit:g}"
            self._by_width[key] = self._trusted(subject, measure)
        return self._by_width[key]

    def _trusted(self, subject: str, measure: Measure, least_tolerance: float = 0.0) -> Operations:
        if subject not in self.findings:
            device, tolerance = self._compare.device, max(self._tolerance, least_tolerance)
            self.findings[subject] = check_or_warn(device, subject, measure, tolerance)
        return REFERENCE if self.findings[subject].problem else self.fast


def _streams_subject(streams: Tensor) -> str:
    return f"the mixing of {streams.shape[1]} residual streams of {streams.shape[2]}"


def _format(kernel: Kernel) -> str:
    if isinstance(kernel, Hadamard):
        return f"{_format(kernel.kernel)}, mixed"
    if not isinstance(matrix := getattr(kernel, "matrix", None), Quantized):
        return ""
    return f", in {'int4' if matrix.in_nibbles else _name(matrix.codes.dtype)}{_layout(matrix)}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _layout(matrix: Quantized) -> str:
    """Describe the traits of a matrix that call for another kernel."""
    traits = {
        f"groups of {matrix.group}": matrix.scales.shape[1] > 1,
        f"blocks of {matrix.block}": matrix.block > 1,
        "zero points": matrix.zeros is not None,
        "reordered": matrix.group_of is not None,
    }
    return "".join(f", {trait}" for trait, present in traits.items() if present)
