import random
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextExperts

from mixfleet.executor.model.backends.base import Operations
from mixfleet.executor.model.layers.mlp import expert_columns
from mixfleet.executor.model.loader.checkpoint import Checkpoint
from mixfleet.planner.engines.native import native_refusal
from mixfleet.planner.models.sharding import max_ranks, split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import length


@pytest.mark.parametrize("group", [1, 128])
@pytest.mark.parametrize("name", ["Mixtral-8x7B-v0.1", "Qwen3-30B-A3B", "GLM-4.5-Air"])
def test_ranks_hold_each_column_once_and_in_proportion(name, group):
    model = replace(load_model(name).architecture, quantization_group=group)
    experts, generator = model.layers[-1].mlp, random.Random(0)
    for ranks in range(1, min(max_ranks(model), 8) + 1):
        shards = split_stage(model, [generator.uniform(1, 4) for _ in range(ranks)])
        held = [expert_columns(model, shard, experts) for shard in shards]
        for spans in zip(*held, strict=True):
            assert (spans[0][0], spans[-1][1]) == (0, experts.width)
            assert all(left[1] == right[0] for left, right in pairwise(spans))
        for shard, spans in zip(shards, held, strict=True):
            share = sum(map(length, spans)) / (experts.count * experts.width)
            assert share == pytest.approx(length(shard.mlp) / model.mlp_width, rel=0.05)
            cut = sum(0 < length(span) < experts.width for span in spans)
            assert cut <= 2 or experts.count == 8


@pytest.mark.parametrize(
    ("variant", "tensor"),
    [
        ("mixtral", "block_sparse_moe.experts.3.w2.weight"),
        ("qwen3_moe", "mlp.experts.19.up_proj.weight"),
    ],
)
def test_the_test_checkpoints_have_a_tensor_for_each_expert_as_published(tiny, variant, tensor):
    assert f"model.layers.0.{tensor}" in Checkpoint(Path(tiny(variant)[0].source))


def test_the_clamped_gate_is_that_of_transformers():
    gate_up = torch.randn(9, 64, generator=torch.Generator().manual_seed(0)) * 10
    expected = Glm5NextTextExperts._apply_gate(SimpleNamespace(swiglu_limit=10.0), gate_up)
    assert Operations().gate(gate_up, 10.0).equal(expected)
    assert not Operations().gate(gate_up).equal(expected)


def test_groups_that_do_not_divide_the_experts_are_refused(tiny):
    model, _ = tiny("glm4_moe", n_group=3)
    assert "3 of 20 experts from 2 of 3 groups" in native_refusal(model.architecture)
