"""Formats that are made while loading: their sizes, their errors and their kernels."""

from itertools import product

import numpy as np
import pytest
import torch
from decoding import CPU, PROMPT_TOKENS, allocated_bytes, load, logits_of
from deployments import UNEVEN, ThreadLauncher, complete, plan_for, prompts, run
from torch.profiler import ProfilerActivity, profile

from mixfleet.executor.deployment import Deployment
from mixfleet.executor.model.backends.torch import matmul
from mixfleet.executor.model.kv_cache import KvCache
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.executor.model.quantization.formats import FP8, decode, quantize
from mixfleet.planner.cost.memory import ATTENTION_WORKSPACE_BYTES
from mixfleet.planner.models.architecture import GroupedAttention, LatentAttention
from mixfleet.planner.plan.placement import Formats

pytestmark = pytest.mark.slow

EVERY_ROW = slice(None)
# The most that rounding should move normally distributed values, relative to their size.
ERRORS = {"bf16": 0.003, "int8": 0.01, "w8a8": 0.015, "fp8": 0.03, "int4": 0.11}
GROUPED, LATENT = GroupedAttention(8, 4, 64), LatentAttention(8, 512, 64, 128, 128)


def error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def cache_of(attention, kv, layers=(0, 1), kv_heads=(0, 1), dtype="fp32"):
    formats = Formats(dtype=dtype, weights=dtype, kv=kv)
    return KvCache.allocate(attention.cache_spec(), range(*layers), kv_heads, 32, formats, CPU)


def test_every_fp8_code_decodes_as_torch_casts_it():
    codes = torch.tensor([code for code in range(256) if code & 127 != 127]).byte().view(FP8)
    assert decode(codes, torch.ones(1), torch.float32).equal(codes.float())


@pytest.mark.parametrize("kv", ["int8", "fp8"])
@pytest.mark.parametrize("attention", [GROUPED, LATENT], ids=["grouped", "latent"])
def test_8_bits_hold_nearly_twice_the_tokens(attention, kv):
    held_bytes = allocated_bytes(cache_of(attention, kv))
    assert allocated_bytes(cache_of(attention, "bf16")) >= 1.85 * held_bytes


@pytest.mark.parametrize("kv", ["bf16", "int8", "fp8"])
def test_a_rectangle_moves_between_unlike_caches(kv):
    source, target = (
        cache_of(GROUPED, "fp32", (2, 5), (0, 3)),
        cache_of(GROUPED, kv, (4, 6), (1, 4)),
    )
    here, there = torch.tensor([3, 30, 7]), torch.tensor([9, 1, 2])
    entries = normal(1, 3, 2, 3, source.spec.width)
    entries *= torch.tensor([1e-6, 1, 1e6])[:, None, None, None]
    source.write((4, 5), (0, 3), here, entries)
    target.write((4, 5), (1, 3), there, source.read((4, 5), (1, 3), here))
    (arrived,) = target.read((4, 5), (1, 3), there)
    for moved, entry in zip(arrived, entries[0, :, :, 1:], strict=True):
        assert error(moved, entry) < ERRORS[kv]
    written = target.read((4, 6), (1, 4), torch.arange(32)).any(4)
    assert written.flatten(1).sum(1).tolist() == [3 * 2 * 2, 0]


@pytest.mark.parametrize("has_int8", [True, False], ids=["int8 kernel", "widening"])
@pytest.mark.parametrize("held_as", ["int8", "w8a8", "fp8", "int4"])
@pytest.mark.parametrize("shape", [(1, 7, 33), (5, 48, 200), (70, 530, 576)])
def test_each_kernel_multiplies_by_the_weights_it_holds(monkeypatch, shape, held_as, has_int8):
    monkeypatch.setattr(matmul, "multiplies_int8", lambda device: has_int8)
    monkeypatch.setattr(matmul, "TILE_VALUES", 2**13)
    rows, weights = normal(shape[0], shape[2]), normal(*shape[1:])
    matrix = quantize(weights, held_as)
    held = matrix.band(EVERY_ROW, torch.float32)
    assert error(held, weights) < ERRORS[held_as]
    result = matmul.choose_kernel(matrix, held_as, torch.float32)(rows)
    least, most = (1e-3, ERRORS["w8a8"]) if held_as == "w8a8" else (0, 1e-5)
    assert least <= error(result, rows @ held.T) < most


@pytest.mark.parametrize("held_as", ["int8", "w8a8", "fp8", "int4"])
def test_slivers_of_a_matrix(held_as):
    """The expert at the end of a rank's run may be a single column."""
    for count, outputs, inputs in product([1, 2, 17], repeat=3):
        rows, matrix = normal(count, inputs), quantize(normal(outputs, inputs), held_as)
        expected = rows @ matrix.band(EVERY_ROW, torch.float32).T
        assert error(matmul.choose_kernel(matrix, held_as, torch.float32)(rows), expected) < 0.05


@pytest.mark.parametrize("held_as", ["int4", "fp8"])
def test_fused_bf16_kernels(held_as):
    rows, matrix = normal(3, 256).bfloat16(), quantize(normal(48, 256), held_as)
    kernel = matmul.Int4Matmul.of(matrix) if held_as == "int4" else matmul.Fp8Matmul(matrix)
    expected = rows.float() @ matrix.band(EVERY_ROW, torch.float32).T
    assert error(kernel(rows), expected) < (0.01 if held_as == "int4" else 0.04)


def test_rotation_keeps_an_outlier_from_drowning_its_row():
    rows, weights = normal(16, 576), normal(64, 576)
    rows[:, 5], weights[:, 5] = 100, 0

    def error_of(prepare):
        kernel = matmul.choose_kernel(quantize(prepare(weights), "w8a8"), "w8a8", torch.float32)
        return error(kernel(prepare(rows)), rows @ weights.T)

    assert error_of(matmul.hadamard_rotate) < error_of(torch.clone) / 3


@pytest.mark.parametrize("rows", [60, 300])
@pytest.mark.parametrize("held_as", ["int8", "w8a8", "fp8", "int4"])
def test_scratch_stays_within_the_workspace(monkeypatch, held_as, rows):
    """At a sixty-fourth of the real size, with the tiles of a GPU."""
    monkeypatch.setattr(matmul, "TILE_VALUES", matmul.TILE_VALUES // 64)
    monkeypatch.setattr(matmul, "CPU_TILE_VALUES", matmul.TILE_VALUES)
    kernel = matmul.choose_kernel(quantize(normal(2048, 320), held_as), held_as, torch.float32)
    inputs = normal(rows, 320)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        result = kernel(inputs)
    events = profiled.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    scratch_bytes = np.cumsum([change for _, change in changes]).max() - result.nbytes
    assert 0 < scratch_bytes <= ATTENTION_WORKSPACE_BYTES / 2 / 64 + inputs.nbytes


@pytest.mark.parametrize("variant", ["glm4", "deepseek_v3"])
@pytest.mark.parametrize(
    ("what", "held_as"), [*(("weights", name) for name in ERRORS), ("kv", "int8"), ("kv", "fp8")]
)
def test_a_format_moves_the_logits_no_further_than_its_rounding(tiny, variant, what, held_as):
    model, _ = tiny(variant, num_hidden_layers=2)
    (prompt,) = prompts(PROMPT_TOKENS)
    exact, moved = logits_of(model, prompt), logits_of(model, prompt, **{what: held_as})
    typical = ((moved - exact).norm(dim=1) / exact.norm(dim=1)).median()  # some rows change experts
    assert ERRORS[held_as] / 10 < typical < 8 * ERRORS[held_as]


@pytest.mark.parametrize("weights", ["fp32", "int8", "w8a8", "fp8", "int4"])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bit_activations_take_every_format(tiny, dtype, weights):
    model, _ = tiny("deepseek_v3", num_hidden_layers=2)
    (prompt,) = prompts(PROMPT_TOKENS)
    exact, moved = (logits_of(model, prompt, name, weights, "int8") for name in ("fp32", dtype))
    assert ((moved - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.1


ROOMY = {"hidden_size": 384, "intermediate_size": 576, "head_dim": 64, "num_hidden_layers": 2}
ROOMY_VARIANTS = {
    "llama-tied": ROOMY,
    "mixtral": ROOMY,
    "deepseek_v3": ROOMY | {"moe_intermediate_size": 128, "head_dim": 8, "kv_lora_rank": 128},
}


@pytest.mark.parametrize("variant", ROOMY_VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "weights"), [("bf16", "int4"), *(("fp32", name) for name in ("fp32", *ERRORS))]
)
def test_a_rank_holds_the_bytes_that_its_plan_says(tiny, variant, dtype, weights):
    model, _ = tiny(variant, **ROOMY_VARIANTS[variant])
    (stage,) = plan_for(model, [(2, [3, 1, 2], dtype, {"weights": weights})]).replicas[0].stages
    for rank in stage.cards:
        held = load(model, rank, stage.layers, dtype=dtype, weights=weights)
        assert allocated_bytes(held) == pytest.approx(rank.memory.weights_bytes, rel=0.05)


@pytest.mark.parametrize("variant", ["qwen3", "deepseek_v3"])
def test_workers_hold_each_stage_in_its_own_formats(tiny, monkeypatch, variant):
    loaded, pools = [], []
    real_load, real_allocate = WeightLoader.load, KvCache.allocate

    def record_load(loader, *arguments):
        loaded.append(loader.weights_format)
        return real_load(loader, *arguments)

    def record_pool(*arguments):
        pools.append(real_allocate(*arguments))
        return pools[-1]

    monkeypatch.setattr(WeightLoader, "load", record_load)
    monkeypatch.setattr(KvCache, "allocate", record_pool)
    formats = [("bf16", "int8"), ("w8a8", "int8"), ("int8", "fp8")]
    layout = [
        (*stage, "fp32", {"weights": weights, "kv": kv})
        for stage, (weights, kv) in zip(UNEVEN, formats, strict=True)
    ]
    model, reference = tiny(variant)
    plan, asked = plan_for(model, layout), prompts(*range(5, 35))

    async def session():
        async with Deployment(plan, ThreadLauncher()) as backend:
            return await complete(backend, asked, 1)

    best = [[reference(torch.tensor([prompt])).logits[0, -1].argmax().item()] for prompt in asked]
    agreed = sum(ours == theirs for ours, theirs in zip(run(session()), best, strict=True))
    assert agreed >= 0.7 * len(asked)  # rounding decides near ties; chance is 1 in 211
    assert sorted(loaded) == ["bf16", *["int8"] * 2, *["w8a8"] * 3]
    planned = sorted(rank.memory.kv_bytes for rank in plan.replicas[0].ranks)
    assert sorted(map(allocated_bytes, pools)) == planned
