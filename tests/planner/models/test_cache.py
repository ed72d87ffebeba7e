"""What each kind of layer caches, and that all who size a cache agree on it."""

import pytest

from mixfleet.api.reports.model import summarize
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.models import sizes
from mixfleet.planner.models.architecture import (
    GroupedAttention,
    Indexer,
    LatentAttention,
    LinearAttention,
)
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import Formats


@pytest.mark.parametrize(
    ("name", "token_bytes", "indexer_bytes"),
    [("GLM-5", 109_824, 78 * 128 * 2), ("GLM-5.2", 95_232, 21 * 128 * 2)],
)
def test_glm_5_caches_indexer_keys_beside_its_latents(name, token_bytes, indexer_bytes):
    model = load_model(name)
    architecture, summary = model.architecture, summarize(model)
    assert sizes.kv_bytes_per_token(architecture) == token_bytes
    for shard in split_stage(architecture, [1, 3]):  # each rank holds all of it
        part = ModelShard(architecture, shard, Formats(dtype="bf16", weights="bf16", kv="bf16"))
        assert sum(map(part.kv_bytes_per_token, architecture.layers)) == token_bytes
    assert summary["kv_bytes_per_token"] == 78 * (512 + 64) * 2
    assert summary["indexer_bytes_per_token"] == indexer_bytes


def test_ranks_divide_keys_and_values_and_8_bits_add_a_scale_to_each():
    cache = GroupedAttention(heads=32, kv_heads=8, head_dim=128, window=64).cache_spec()
    assert cache.bytes_per_token("bf16") == 8 * 2 * 128 * 2
    assert cache.bytes_per_token("fp8", share=1 / 4) == 2 * 2 * (128 + 2)
    assert (cache.window, cache.bytes_per_sequence()) == (64, 0)


def test_tokens_may_pool_an_indexer_key():
    indexer = Indexer(top_k=2048, heads=32, head_dim=128, pool=4)
    cache = LatentAttention(64, 512, 0, 256, 256, indexer).cache_spec()
    assert cache.bytes_per_token("bf16") == (512 + 32) * 2


def test_linear_attention_caches_state_and_no_tokens():
    cache = LinearAttention(heads=4, key_dim=8, value_dim=8, state_bytes=1200).cache_spec()
    assert (cache.bytes_per_token("fp8"), cache.bytes_per_sequence(share=1 / 4)) == (0, 300)
