"""Each Triton kernel against the reference, under the interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from decoding import CPU, allocated_bytes
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")
from interpreter import TARGETS, NoWaiting

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.backends.self_check import (
    REFERENCE,
    TOLERANCES,
    CheckedOperations,
    KernelComparer,
    error_of,
)
from mixfleet.executor.model.backends.torch.matmul import DequantMatmul, Hadamard
from mixfleet.executor.model.backends.triton import experts as grouping
from mixfleet.executor.model.backends.triton import sampling
from mixfleet.executor.model.backends.triton.attention import TritonAttention
from mixfleet.executor.model.backends.triton.operations import CudaOperations
from mixfleet.executor.model.backends.triton.pieces import MOST_PARTS, cut_pieces
from mixfleet.executor.model.backends.triton.routing import sort_picks
from mixfleet.executor.model.backends.triton.rows import encode_rows
from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.devices import DTYPES
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.layers.mlp import ExpertSource, GatedMlp, Linear, Router
from mixfleet.executor.model.quantization.formats import (
    CODES,
    FP8,
    Floats,
    Quantized,
    decode,
    encode,
    pack_nibbles,
    quantize,
)
from mixfleet.executor.types import NOT_FINITE, SamplingParams
from mixfleet.planner.models.architecture import Experts, GroupedAttention, LatentAttention, Routing
from mixfleet.planner.plan.placement import Formats

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("strict_interpreter")]
AMPERE, TURING = CudaOperations(TARGETS["sm_80"]), CudaOperations(TARGETS["sm_75"])
ADA = CudaOperations(TARGETS["sm_89"])


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_norms_and_the_gate(dtype):
    compare = KernelComparer(AMPERE, CPU, dtype)
    assert compare.norms(100) < TOLERANCES[dtype] / 3
    assert compare.gate(2 * 1100) < TOLERANCES[dtype] / 3
    assert compare.gate(2 * 100, limit=2.0) < TOLERANCES[dtype] / 3
    assert AMPERE.gate(torch.tensor([[torch.nan, 1, 1, torch.nan]], dtype=dtype), 2.0).isnan().all()


@pytest.mark.parametrize("kind", CODES.values(), ids=CODES)
def test_rows_round_to_the_very_codes_of_the_reference(kind):
    """Every code, and every tie between two, beside random values of many sizes."""
    codes = torch.arange(127, dtype=torch.uint8).view(FP8) if kind == FP8 else torch.arange(128)
    exact = torch.cat((codes.float(), (codes.float()[1:] + codes.float()[:-1]) / 2))
    rows = torch.randn(5, 4200) * torch.randn(5, 4200).mul(3).exp()
    rows[:3] = 0
    rows[0, : len(exact)], rows[1, : len(exact)] = exact, -exact
    found, expected = encode_rows(rows, kind), encode(rows, kind)
    assert found[0].view(torch.uint8).equal(expected[0].view(torch.uint8))
    assert found[1].equal(expected[1])
    rows[4, 7] = torch.nan
    assert encode_rows(rows, kind)[1].isnan().flatten().tolist() == [False] * 4 + [True]


def matrix_in(layout, outputs, inputs):
    if layout in ("int8", "w8a8", "fp8", "int4"):
        return quantize(torch.randn(outputs, inputs), layout)
    if layout in DTYPES:
        return Floats(torch.randn(outputs, inputs, dtype=DTYPES[layout]))
    kind, trait = layout.split()
    group = {"whole": inputs, "narrow": 8}.get(trait, 32)
    block = 32 if trait == "blocks" else 1
    shape = (-(-outputs // block), -(-inputs // group))
    if kind == "int4":
        codes = pack_nibbles(torch.randint(-8, 8, (outputs, inputs), dtype=torch.int8))
    else:
        codes = encode(torch.randn(outputs, inputs), CODES[kind])[0]
    return Quantized(
        codes=codes,
        inputs=inputs,
        scales=(torch.rand(shape) / 50).half(),
        zeros=None if kind == "fp8" else torch.randint(-8, 8, shape, dtype=torch.int8),
        group=group,
        block=block,
        group_of=(torch.randperm(inputs) // group).short() if trait == "reordered" else None,
    )


LAYOUTS = ["int8", "fp8", "int4", "fp8 blocks", "int8 whole", "int4 narrow", "int4 reordered"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("operations", "dtype", "inputs", "count"),
    [
        (AMPERE, "bf16", 768, 20),  # split
        (AMPERE, "fp16", 135, 130),  # an odd side, and large tiles
        (TURING, "fp32", 320, 6),
    ],
)
def test_products(layout, operations, dtype, inputs, count):
    matrix, dtype = matrix_in(layout, 70, inputs), DTYPES[dtype]
    rows = torch.randn(count, inputs, dtype=dtype)
    found = operations.kernel(matrix, layout.split()[0], dtype)(rows)
    assert error_of(found, DequantMatmul(matrix)(rows.float())) < TOLERANCES[dtype] / 3


@pytest.mark.parametrize("count", [3, 130])
def test_w8a8_rounds_its_rows_as_the_reference_does(count):
    matrix, rows = matrix_in("w8a8", 70, 600), torch.randn(count, 600)
    found, expected = (o.kernel(matrix, "w8a8", torch.float32)(rows) for o in (AMPERE, REFERENCE))
    assert error_of(found, expected) < 1e-5


@pytest.mark.parametrize("layout", ["fp8", "fp8 blocks"])
@pytest.mark.parametrize(("inputs", "count"), [(768, 3), (135, 40), (320, 130)])
def test_fp8_tensor_cores_multiply_the_rounded_rows(layout, inputs, count):
    matrix, rows = matrix_in(layout, 70, inputs), torch.randn(count, inputs)
    expected = DequantMatmul(matrix)(decode(*encode(rows, FP8), torch.float32))
    assert error_of(ADA.kernel(matrix, "fp8", torch.float32)(rows), expected) < 1e-5


def test_fp8_tensor_cores_get_what_torch_asks_for(monkeypatch):
    """A CPU lacks this form of the product, so torch's rules for CUDA are spelt out here."""

    def scaled_mm(rows, weights, row_scales, scales, out_dtype):
        assert rows.is_contiguous() and weights.T.is_contiguous()
        assert (row_scales.shape, scales.shape) == ((130, 1), (1, 32))
        assert row_scales.dtype == scales.dtype == torch.float32
        calls.append(out_dtype)
        return (rows.float() @ weights.float() * row_scales * scales).to(out_dtype)

    calls, matrix, rows = [], matrix_in("fp8", 32, 64), torch.randn(130, 64).bfloat16()
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    found = ADA.kernel(matrix, "fp8", torch.bfloat16)(rows)
    assert calls == [torch.bfloat16]
    assert error_of(found, DequantMatmul(matrix)(rows.float())) < 0.06


@pytest.mark.parametrize(
    ("routing", "dtype"),
    [
        (Routing(), torch.bfloat16),
        (Routing(normalized=False), torch.float32),
        (Routing("sigmoid", gain=2.5), torch.float16),
        (Routing("sigmoid", groups=3, active_groups=2), torch.bfloat16),
    ],
)
def test_routing_picks_and_weighs_as_the_reference_does(routing, dtype):
    bias = torch.randn(18) / 4 - 1 if routing.scoring == "sigmoid" else None
    router = Router(Experts(18, 5, 16, routing=routing), torch.randn(18, 600).to(dtype) / 24, bias)
    rows = torch.randn(7, 600).to(dtype)
    rows[-1, 0] = torch.nan
    with NoWaiting():
        picked, weights = AMPERE.route(router)(rows)
    torch.testing.assert_close((picked[:-1], weights[:-1]), router(rows[:-1]))
    assert weights[-1].isnan().all() and len({*picked[-1].tolist()} & {*range(18)}) == 5


def test_the_start_up_comparison_of_routing_finds_a_dropped_bias():
    class Unbiased(Operations):
        def route(self, router):
            return replace(router, pick_bias=None)

    shape = Experts(8, 2, 16, routing=Routing("sigmoid"))
    router = Router(shape, torch.zeros(8, 32).half(), torch.zeros(8))
    assert CheckedOperations(Unbiased(), CPU, torch.float16).route(router) is router
    assert KernelComparer(AMPERE, CPU, torch.float16).route(router) < 1e-5


@pytest.mark.parametrize("rows", [1, 700])
def test_picks_are_sorted_stably(rows):
    picked = torch.randint(1, 5, (rows, 3))
    order, bounds = sort_picks(picked, 6)
    assert order.equal(picked.flatten().argsort(stable=True))
    assert bounds.tolist() == [(picked < expert).sum() for expert in range(7)]


def expert_in(layout, width, apart=False, operations=AMPERE):
    def linear(*shapes):
        held_as = layout.split()[0]
        kernels = [operations.kernel(matrix_in(layout, *s), held_as, torch.float16) for s in shapes]
        return Linear(tuple(map(Hadamard, kernels) if layout == "w8a8" else kernels))

    gate_up = [(width, 64)] * 2 if apart else [(2 * width, 64)]
    return GatedMlp(linear(*gate_up), linear((64, width)), AMPERE.gate, limit=0.5)


@pytest.mark.parametrize("layout", ["fp16", "w8a8", "int4 reordered", "fp8 blocks"])
def test_a_ranks_run_of_experts(layout, monkeypatch):
    """Whole ones between two parts, in bands of rows, with no wait and no second copy."""
    monkeypatch.setattr(grouping, "SCRATCH_BYTES", 0)
    widths = [0, 16, 32, 32, 8, 0]
    experts = [expert_in(layout, w, "blocks" in layout) if w else None for w in widths]
    grouped = AMPERE.experts(source := ExpertSource(widths, experts.__getitem__), 64)
    assert [bank.count for bank in grouped.banks] == [1, 2, 1]
    assert allocated_bytes(grouped) == allocated_bytes(experts)
    rows = torch.randn(9, 64).half() / 8
    weights, picked = torch.rand(9, 6).topk(3)
    with NoWaiting():
        found = grouped(rows, picked, weights)
    assert error_of(found, REFERENCE.experts(source, 64)(rows, picked, weights)) < 5e-3


@pytest.mark.parametrize("layout", ["fp8", "fp8 blocks"])
@pytest.mark.parametrize("count", [5, 40])
def test_experts_on_fp8_tensor_cores(layout, count):
    experts = [expert_in(layout, 64, "blocks" in layout, ADA) for _ in range(3)]
    grouped = ADA.experts(source := ExpertSource([64] * 3, experts.__getitem__), 64)
    assert grouped.banks[0].down.matmul.row_codes == FP8
    rows, (weights, picked) = torch.randn(count, 64) / 8, torch.rand(count, 3).topk(2)
    expected = REFERENCE.experts(source, 64)(rows, picked, weights)
    assert error_of(grouped(rows, picked, weights), expected) < 5e-3


def test_crowded_experts():
    experts = ExpertSource([16] * 3, [expert_in("int8 whole", 16) for _ in range(3)].__getitem__)
    rows, picked = torch.randn(150, 64).half() / 8, (torch.arange(150) % 7 == 0).long()[:, None] * 2
    found, expected = (
        each.experts(experts, 64)(rows, picked, torch.ones(150, 1)) for each in (AMPERE, REFERENCE)
    )
    assert error_of(found, expected) < 5e-3


def cache_for(shape, dtype, kv, slots):
    kv_heads = (0, getattr(shape, "kv_heads", 1))
    return KvCache.allocate(
        shape.cache_spec(), [0], kv_heads, slots, Formats(dtype=dtype, weights=dtype, kv=kv), CPU
    )


@pytest.mark.parametrize(
    ("operations", "shape", "dtype", "kv", "window"),
    [
        (AMPERE, GroupedAttention(6, 2, 16), "bf16", "bf16", None),
        (AMPERE, GroupedAttention(5, 1, 24), "fp16", "fp8", 300),
        (AMPERE, GroupedAttention(2, 2, 8), "fp16", "int8", 19),
        (AMPERE, GroupedAttention(2, 1, 16), "bf16", "fp16", None),
        (AMPERE, LatentAttention(20, 32, 8, 8, 8), "bf16", "int8", None),
        (TURING, GroupedAttention(3, 1, 16), "fp32", "fp8", None),
    ],
)
def test_attention_over_long_and_short_contexts(operations, shape, dtype, kv, window):
    """A split decode, a first token, drafts and a later chunk. Every other slot holds a NaN."""
    starts, counts, pages_each = np.array([420, 0, 30, 21]), np.array([1, 1, 3, 19]), 27
    pages = np.random.default_rng(0).permutation(4 * pages_each)
    batch, before = (
        replace(
            ForwardBatch.on_own_pages(*spans, pages_each, np.zeros(spans[1].sum())), pages=pages
        )
        for spans in ((starts, counts), (starts * 0, starts))
    )
    caches = [cache_for(shape, each, kv, len(pages) * 16) for each in (dtype, "fp32")]
    slots, parts, kv_heads, width = caches[0].vectors.shape[1:]
    entries = torch.full((slots, parts, kv_heads, width), torch.nan)
    entries[before.slots] = torch.randn(len(before.slots), parts, kv_heads, width)
    qkv = torch.randn(counts.sum(), shape.heads + parts * kv_heads, width).to(DTYPES[dtype])
    results = []
    for each, cache in zip((operations, REFERENCE), caches, strict=True):
        cache.store(0, torch.arange(slots), entries)
        own = qkv.to(cache.dtype, copy=True)
        step = each.attention(cache, [window], shape.heads).prepare(batch)
        results.append(step(0, own[:, : shape.heads], own[:, shape.heads :]))
        if each is operations and window != 19:
            assert step.decodes[0, -1] > 1
    assert error_of(*results) < TOLERANCES[DTYPES[dtype]] / 3
    written = (cache.gather(0, torch.from_numpy(batch.slots)) for cache in caches)
    assert error_of(*written) < TOLERANCES[DTYPES[dtype]] / 3


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    requests=st.lists(st.tuples(st.integers(0, 10**5), st.integers(1, 16)), min_size=1),
    group=st.integers(1, 40),
    most_split=st.integers(2, 600),
)
def test_pieces_cover_each_pair_once_and_fit_their_buffers(requests, group, most_split):
    starts, counts = np.array(requests).T
    batch = ForwardBatch.on_own_pages(starts, counts, 0, np.zeros(counts.sum()))
    pieces = cut_pieces(batch, np.arange(len(starts)), group, 16, None, most_split)
    first_rows, pairs, _, _, first_pairs, part, parts = pieces.T
    covered = [
        row * group + pair
        for row, end, first in np.stack((first_rows, pairs, first_pairs), 1)[part == 0]
        for pair in range(first, min(first + 16, end))
    ]
    assert sorted(covered) == list(range(counts.sum() * group))
    assert part.tolist() == [index for count in parts[part == 0] for index in range(count)]
    assert parts.max() <= MOST_PARTS and (parts[most_split:] == 1).all()
    assert len(pieces) <= counts.sum() * -(-group // 16) + most_split


@pytest.mark.parametrize(("dtype", "vocab"), [(torch.float32, 5000), (torch.bfloat16, 211)])
def test_draws_are_the_references(dtype, vocab):
    kinds = [(0, 1, 0), (1, 1, 0), (3, 0.6, 0), (5, 1, 3), (2, 0.7, 30), (1, 0, 0), (1e-44, 1, 0)]
    draws = [SamplingParams(*kind, seed=seed) for seed in (7, 2**64 - 1) for kind in kinds]
    logits, positions = torch.randn(len(draws), vocab).to(dtype), np.arange(len(draws)) * 1000
    logits[0, [9, 100]] = 50
    logits[-3:, 40] = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=dtype)
    found = AMPERE.sample(logits, draws, positions).tolist()
    assert found == REFERENCE.sample(logits, draws, positions).tolist()
    assert found[0] == 9 and found[-3:] == [NOT_FINITE] * 3


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    temperature=st.floats(0.1, 4),
    top_p=st.sampled_from([0, 0.03, 0.51, 0.93, 1]),
    top_k=st.sampled_from([0, 1, 4, 25, 150]),
    seed=st.integers(0, 1000),
)
def test_draws_are_the_references_among_ties_and_in_crowded_lanes(temperature, top_p, top_k, seed):
    noise = torch.randn(2, 200, generator=torch.Generator().manual_seed(seed))
    logits = torch.stack((noise[0], noise[1].mul(4).round() / 4))
    draws = [SamplingParams(temperature, top_p, top_k, seed=seed)] * 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "LANES", 64)
        found = AMPERE.sample(logits, draws, np.arange(2))
    assert found.equal(REFERENCE.sample(logits, draws, np.arange(2)))


def test_the_start_up_comparison_of_attention_passes_with_room_to_spare():
    operations = CheckedOperations(AMPERE, CPU, torch.bfloat16)
    cache = cache_for(GroupedAttention(2, 1, 64), "bf16", "bf16", 16)
    chosen = operations.attention(cache, [None], 2)
    (finding,) = operations.findings.values()
    assert isinstance(chosen, TritonAttention)
    assert finding.relative_error < TOLERANCES[torch.bfloat16] / 2
