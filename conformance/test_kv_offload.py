"""vLLM's own offloading, configured from our command line, makes the tier that was planned."""

import os
from dataclasses import replace
from unittest.mock import patch

import pytest
from reference.checkpoints import commands_of
from reference.engine import start
from specimens import specimen, uncut
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import NixlConnector
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config
from vllm.v1.kv_offload.factory import OffloadingSpecFactory
from vllm_plans import pin, vllm_plan

from mixfleet.planner.cost.offload import with_host_tier
from mixfleet.planner.engines.registry import capabilities_of

FAMILIES = ["qwen3", "gpt_oss", "qwen3_next"]
FAMILIES += [pytest.param(each, marks=pytest.mark.slow) for each in ("deepseek_v3", "gemma3_text")]


def offloading(model, card, *pins):
    host = {"cards": [{"type": card, "memory": "4000 GiB"}] * 4, "kv_offload": "64 GiB"}
    plan = vllm_plan(model.source, {"a": host}, *pins)
    setting = plan.fleet, plan.engine, model.architecture
    return replace(plan, replicas=tuple(with_host_tier(r, *setting) for r in plan.replicas))


def spec_of(config, kv_cache):
    return OffloadingSpecFactory.create_spec(build_offloading_config(config, kv_cache))


@pytest.mark.parametrize("cards", ["a/0", "a/0,a/1"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_tier_holds_the_planned_tokens_in_the_planned_bytes(card, family, cards):
    model = specimen(family)
    own = model.architecture
    plan = offloading(model, card, pin((cards, len(own.layers)), weights=own.quantization))
    (replica,) = plan.replicas
    command = commands_of(plan, replica)[0]
    started = start(command)
    with patch.dict(os.environ, command.environment), started.workers[0].current():
        connector = KVConnectorFactory.create_connector(
            started.config, KVConnectorRole.SCHEDULER, started.kv_cache
        )
    spec = spec_of(started.config, started.kv_cache)
    assert not connector.scheduler.config.offload_prompt_only
    tokens = spec.num_chunks / sum(1 / group.tokens_per_block for group in spec.config.groups)
    if spec.replicated_layout:  # the ranks of latent attention share one copy, so it holds more
        tokens /= len(replica.ranks)
    assert tokens == pytest.approx(replica.host_kv_tokens, rel=0.02)
    planned_bytes = sum(rank.memory.host_kv_bytes for rank in replica.ranks)
    assert spec.num_chunks * spec.kv_bytes_per_chunk <= planned_bytes


@pytest.mark.parametrize(("first", "second"), [(20, 16), (16, 20)])
def test_a_pipeline_offloads_only_if_every_stage_has_the_chunks_that_are_handed_out(
    card, first, second
):
    model = uncut("qwen3", "Qwen3-8B")
    plan = offloading(model, card, pin(("a/0", first), ("a/1", second)))
    (planned,) = plan.replicas
    (sound,) = offloading(model, card, pin(("a/0", 20), ("a/1", 16))).replicas
    memories = (replace(s.cards[0].memory, host_kv_bytes=2**34) for s in planned.stages)
    stages = [
        replace(stage, cards=(replace(stage.cards[0], memory=memory),))
        for stage, memory in zip(planned.stages, memories, strict=True)
    ]
    forced = replace(planned, host_kv_tokens=sound.host_kv_tokens, stages=tuple(stages))
    started = start(commands_of(plan, forced)[0])
    handed_out = spec_of(started.config, started.kv_cache).num_chunks
    held = min(spec_of(w.vllm_config, w.kv_cache_config).num_chunks for w in started.workers)
    refusal = capabilities_of(plan.engine).host_tier_refusal(forced, plan.fleet)
    assert (held >= handed_out) == (not refusal) == bool(planned.host_kv_tokens)


def test_a_prefill_replica_both_offloads_and_sends(card):
    model = specimen("qwen3")
    layers = len(model.architecture.layers)
    pins = pin(("a/0", layers), role="prefill"), pin(("a/1", layers), role="decode")
    plan = offloading(model, card, *pins)
    config = start(commands_of(plan, plan.replicas[0])[0]).config
    parts = MultiConnector._get_connector_classes_and_configs(config)
    assert [(kind.__name__, own.kv_transfer_config.kv_role) for kind, own in parts] == [
        (NixlConnector.__name__, "kv_producer"),
        ("OffloadingConnector", "kv_both"),
    ]
    assert config.kv_transfer_config.kv_load_failure_policy == "fail"
