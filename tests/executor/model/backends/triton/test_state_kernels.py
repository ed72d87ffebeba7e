"""The kernels of sparse attention, the delta rule and hyper-connections, under the interpreter."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from decoding import CPU

pytest.importorskip("triton")
from interpreter import TARGETS

from mixfleet.executor.model.backends.self_check import REFERENCE, CheckedOperations
from mixfleet.executor.model.backends.triton import sparse_attention
from mixfleet.executor.model.backends.triton.operations import CudaOperations
from mixfleet.executor.model.batch import ForwardBatch
from mixfleet.executor.model.devices import DTYPES
from mixfleet.executor.model.kv_cache import CacheSize, KvCache
from mixfleet.executor.model.loader.assembly import load_decoder
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.executor.model.loader.weights import WeightLoader
from mixfleet.planner.models.architecture import Indexer
from mixfleet.planner.models.cache import CacheSpec
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.plan.placement import Formats

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("strict_interpreter")]
TRITON = CudaOperations(replace(TARGETS["sm_80"], processors=1))  # each idle program takes time


@pytest.mark.parametrize(
    ("variant", "layers", "dtype", "kv", "subjects"),
    [
        (
            "glm5_next",
            (1, 3),
            "fp16",
            "fp8",
            ["sparse attention", "delta rule", "residual streams"],
        ),
        ("glm_moe_dsa", (1, 2), "fp32", "int8", ["sparse attention"]),  # which only shares picks
        ("qwen3_5", (0, 1), "fp32", "fp32", ["delta rule"]),
    ],
)
def test_each_passes_the_check_that_a_card_makes(tiny, variant, layers, dtype, kv, subjects):
    model, checked = tiny(variant)[0], CheckedOperations(TRITON, CPU, DTYPES[dtype])
    shard, checkpoint = split_stage(model.architecture, [1, 1])[0], Checkpoint(Path(model.source))
    loader = WeightLoader(
        checkpoint, model.architecture, shard, DTYPES[dtype], CPU, None, REFERENCE
    )
    decoder = load_decoder(loader, layers, Formats(dtype=dtype, weights=dtype, kv=kv), CacheSize(1))
    type(decoder.attention)(model.architecture, decoder.cache, 3, checked)
    for connection in decoder.weights.layers[0].connections:
        checked.read_streams(torch.ones(1, 4, 48, dtype=DTYPES[dtype]), connection)
    assert [each.problem for each in checked.findings.values()] == [None] * len(subjects)
    assert all(subject in " ".join(checked.findings) for subject in subjects)


@pytest.mark.parametrize("pool", [1, 4])
def test_the_picks_are_the_best_among_ties_negatives_tiles_and_bands(pool, monkeypatch):
    monkeypatch.setattr(sparse_attention, "SIFTED_SCORES", 32)
    monkeypatch.setattr(sparse_attention, "MOST_SCORES", 150)
    indexer, fp32 = (
        Indexer(20 * pool, 2, 16, pool),
        Formats(dtype="fp32", weights="fp32", kv="fp32"),
    )
    spec = CacheSpec(kv_heads=1, vectors=1, width=16)
    keys, latents = (KvCache.allocate(spec, [0], (0, 1), 3 * 320, fp32, CPU) for _ in range(2))
    keys.vectors.copy_(torch.randint(-2, 3, keys.vectors.shape))  # whole numbers, so exact ties
    starts, counts = np.array([70, 5, 20]) * pool, np.array([3, 1, 1])
    batch = ForwardBatch.on_own_pages(starts, counts, 20, np.zeros(5, np.int64))
    queries, weights = torch.randint(-2, 3, (5, 2, 16)).float(), torch.tensor([[1.0, -2]] * 5)
    step = TRITON.sparse_attention(indexer, latents, keys, 2).prepare(batch)
    picks = step.pick(0, queries, weights, torch.ones(5 if pool == 1 else 0, 1, 16))
    assert len(step.bands) > 1
    for row, (request, position) in enumerate(zip([0, 0, 0, 1, 2], batch.positions, strict=True)):
        full = (position + 1) // pool
        own = keys.vectors[0, request * 320 // pool :][:full, 0, 0]
        scores, count = weights[row] @ (queries[row] @ own.T).relu(), min(full, 20)
        chosen = picks[row, :count].long()
        assert len(chosen.unique()) == count
        assert scores[chosen].sort().values.equal(scores.sort().values[-count:])
        assert pool == 1 or picks[row, count] == full
