"""Each compiled kernel against the reference, with no check around it to fall back on."""

import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from decoding import CPU
from deployments import GREEDY, prompts

from mixfleet.executor.model.backends.cpu.attention import InPlaceAttention
from mixfleet.executor.model.backends.cpu.compiler import instruction_flags
from mixfleet.executor.model.backends.cpu.layers import FusedDecoder
from mixfleet.executor.model.backends.cpu.library import load_library
from mixfleet.executor.model.backends.cpu.matmul import PackedMatmul
from mixfleet.executor.model.backends.cpu.operations import CpuOperations
from mixfleet.executor.model.backends.select import choose_operations
from mixfleet.executor.model.backends.self_check import REFERENCE, KernelComparer, error_of
from mixfleet.executor.model.backends.torch.matmul import DequantMatmul, hadamard_rotate
from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.kv_cache import CacheSize, KvCache
from mixfleet.executor.model.loader.assembly import load_decoder
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.executor.model.quantization.formats import Floats, Quantized, decode, encode, quantize
from mixfleet.executor.types import NOT_FINITE
from mixfleet.planner.models.architecture import GroupedAttention, LatentAttention
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import PAGE_TOKENS, Formats

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("c++"), reason="no compiler")]

FORMATS = ["fp32", "bf16", "int8", "fp8", "int4", "w8a8"]


@pytest.fixture(scope="module", params=["own instructions", "the baseline's"])
def fast(request):
    flags = instruction_flags() if request.param == "own instructions" else []
    return CpuOperations(load_library(flags))


@pytest.fixture(autouse=True)
def three_threads():
    """More than there may be cores, and a number that divides nothing evenly."""
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def matrix_of(weights, held_as):
    if held_as in ("fp32", "bf16"):
        return Floats(weights.bfloat16() if held_as == "bf16" else weights)
    return quantize(weights, held_as)


def packed(fast, matrix, held_as):
    kernel = fast.kernel(matrix, held_as, torch.float32)
    assert isinstance(kernel, PackedMatmul)
    return kernel


def cache_of(attention, kv_heads, kv="fp32", pages=1):
    formats = Formats(dtype="fp32", weights="fp32", kv=kv)
    return KvCache.allocate(
        attention.cache_spec(), [0], (0, kv_heads), pages * PAGE_TOKENS, formats, CPU
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_packed_head_is_its_own_embedding(fast, dtype):
    weight, tokens = torch.randn(75, 13).to(dtype), torch.tensor([74, 0, 33, 64, 33])
    for operations in fast, REFERENCE:
        table = operations.kernel(Floats(weight), "bf16", torch.float32)
        assert table.weights_of(tokens).equal(weight[tokens].float())


@pytest.mark.parametrize("held_as", FORMATS)
def test_products_of_any_shape(fast, held_as):
    rng = random.Random(0)
    drawn = [(rng.randint(1, 20), rng.randint(1, 70), rng.randint(1, 300)) for _ in range(25)]
    edges = [(1, 1, 1), (1, 901, 200), (2, 530, 77), (300, 33, 130), (7, 40, 9001)]
    for count, outputs, inputs in edges + drawn:
        inputs += 128 * (held_as == "int4")  # shorter groups stay with the reference
        matrix, rows = matrix_of(normal(outputs, inputs, seed=1), held_as), normal(count, inputs)
        if held_as == "w8a8":  # already rounded, so that no tie can fall two ways
            rows = decode(*encode(rows, torch.int8), torch.float32)
        found, expected = packed(fast, matrix, held_as)(rows), DequantMatmul(matrix)(rows)
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-5 * inputs**0.5)


def test_the_largest_codes_do_not_saturate(fast):
    codes = torch.tensor([[127], [-128]], dtype=torch.int8).expand(2, 4096).contiguous()
    matrix = Quantized(codes=codes, inputs=4096, scales=torch.ones(2, 1), group=4096)
    rows = torch.tensor([[127.0], [-127.0]]).expand(2, 4096)
    found = packed(fast, matrix, "w8a8")(rows)
    torch.testing.assert_close(found, rows @ codes.float().T, rtol=1e-4, atol=0)


@pytest.mark.parametrize("inputs", [1, 6, 44, 576, 1536])
def test_w8a8_mixes_rows_as_the_weights_were_mixed(fast, inputs):
    weights, rows = normal(40, inputs, seed=1), normal(9, inputs)
    kernel = fast.hadamard(packed(fast, quantize(hadamard_rotate(weights), "w8a8"), "w8a8"), inputs)
    assert isinstance(kernel, PackedMatmul)
    assert error_of(kernel(rows), rows @ weights.T) < 0.02


@pytest.mark.parametrize("held_as", FORMATS)
def test_a_row_depends_on_no_other_row_and_no_count_of_threads(fast, held_as):
    kernel, rows = packed(fast, matrix_of(normal(200, 1536), held_as), held_as), normal(200, 1536)
    rows[3, 5] = torch.nan
    together = kernel(rows)
    assert together[3].isnan().all()
    torch.set_num_threads(1)
    for first, last in [(0, 1), (1, 3), (4, 21), (195, 200)]:
        assert torch.equal(kernel(rows[first:last]), together[first:last])


def test_a_packed_head_gives_back_its_rows(fast):
    weights, picked = normal(211, 48), torch.tensor([0, 210, 17, 208, 17])
    assert torch.equal(packed(fast, Floats(weights), "fp32").weights_of(picked), weights[picked])


@pytest.mark.parametrize("width", [2, 14, 48, 1538, 4096])
def test_norms_and_gates(fast, width):
    compare = KernelComparer(fast, CPU, torch.float32)
    assert compare.norms(width) < 1e-5
    assert compare.gate(width) < 1e-5
    assert compare.gate(width, limit=2.0) < 1e-5


@pytest.mark.parametrize("limit", [None, 10.0])
def test_a_gate_takes_extreme_values(fast, limit):
    gates = torch.tensor([[-1e30, -100, -87, -20, 0, 20, 87, 100, 1e30, torch.nan]])
    gate_up = torch.cat((gates, torch.ones_like(gates)), 1)
    torch.testing.assert_close(
        fast.gate(gate_up, limit), REFERENCE.gate(gate_up, limit), equal_nan=True
    )


def test_greedy_sampling_takes_the_first_best_and_reports_what_is_not_finite(fast):
    logits = normal(6, 211) - 50
    logits[0, [9, 200, 34]] = logits[1, -1] = 0
    logits[2, 7], logits[3, -1], logits[4, 100] = torch.nan, torch.inf, -torch.inf
    arguments = ([GREEDY] * 6, np.arange(6))
    found = fast.sample(logits, *arguments).tolist()
    assert found == REFERENCE.sample(logits.clone(), *arguments).tolist()
    assert found[:3] == [9, 210, NOT_FINITE]


@pytest.mark.parametrize("kv", ["fp32", "bf16", "int8", "fp8"])
@pytest.mark.parametrize(
    ("attention", "heads", "kv_heads"),
    [
        (GroupedAttention(9, 3, 64), 9, 3),
        (GroupedAttention(2, 2, 16), 2, 2),
        (GroupedAttention(20, 1, 32), 20, 1),
        (LatentAttention(5, 32, 16, 16, 16), 5, 1),
    ],
    ids=["grouped", "ungrouped", "one KV head", "latent"],
)
def test_attention_over_shuffled_pages_among_nans(fast, attention, heads, kv_heads, kv):
    cache = cache_of(attention, kv_heads, kv)
    assert isinstance(fast.attention(cache, [None], heads), InPlaceAttention)
    # A rotated key may differ in its last bit, and then round the other way.
    tolerance = 1e-5 if kv == "fp32" else 1e-2
    assert KernelComparer(fast, CPU, torch.float32).attention(cache, heads) < tolerance


@pytest.mark.parametrize("kv", ["bf16", "int8", "fp8"])
def test_the_cache_holds_the_bytes_that_the_reference_writes(fast, kv):
    """A hand-off reads them with the reference's code."""
    batch = ForwardBatch.on_own_pages(np.array([3]), np.array([29]), 2, np.zeros(29, np.int64))
    entries = normal(29, 4, 64) * normal(29, 4, 64, seed=1).mul(2).exp()
    entries[0] = 0
    caches = [cache_of(GroupedAttention(2, 2, 64), 2, kv, pages=2) for _ in range(2)]
    for operations, cache in zip((fast, REFERENCE), caches, strict=True):
        operations.attention(cache, [None], 2).prepare(batch)(0, normal(29, 2, 64), entries)
    ours, theirs = caches
    assert torch.equal(ours.vectors.view(torch.uint8), theirs.vectors.view(torch.uint8))
    assert kv == "bf16" or torch.equal(ours.scales, theirs.scales)


def test_no_kernel_is_sent_outside_the_cache(fast):
    attention = fast.attention(cache_of(GroupedAttention(2, 2, 16), 2, pages=2), [None], 2)
    batch = ForwardBatch.on_own_pages(np.array([15]), np.array([1]), 1, np.array([0]))
    for fault in ({"starts": [16]}, {"pages": [2]}, {"pages": [-1]}):
        with pytest.raises(IndexError):
            attention.prepare(replace(batch, **{k: np.array(v) for k, v in fault.items()}))


@pytest.mark.parametrize(
    ("variant", "weights"),
    [
        *((variant, "fp32") for variant in ("llama-biased", "mistral", "qwen3", "glm4")),
        *(("llama-tied", weights) for weights in ("bf16", "int8", "w8a8", "fp8")),
    ],
)
def test_dense_models_run_in_one_call_with_nothing_fallen_back(tiny, variant, weights):
    model, _ = tiny(variant)
    (whole,), checkpoint = split_stage(model.architecture, [1]), Checkpoint(Path(model.source))
    batch = ForwardBatch.on_own_pages(
        np.zeros(2, np.int64), np.array([70, 1]), 5, np.array(*prompts(71))
    )

    def run(operations):
        loader = WeightLoader(
            checkpoint, model.architecture, whole, torch.float32, CPU, weights, operations
        )
        decoder = load_decoder(
            loader, (0, 4), Formats(dtype="fp32", weights=weights, kv="fp32"), CacheSize(10)
        )
        return type(decoder), decoder.forward(decoder.embed(batch), batch)

    (kind, found), (_, expected) = run(None), run(REFERENCE)
    assert kind is FusedDecoder
    assert not [f for f in choose_operations(CPU, torch.float32).findings.values() if f.problem]
    assert error_of(found, expected) < (0.2 if weights == "w8a8" else 1e-4)
