import pytest
from reference.checkpoints import commands_of
from reference.engine import start
from vllm_plans import pin, vllm_plan


@pytest.mark.every_capability
@pytest.mark.parametrize(
    "name, layers",
    [
        ("Qwen3-0.6B", 28),
        ("Qwen3-30B-A3B", 48),
        ("Qwen3-32B-FP8", 64),
        ("GLM-4.7-Flash", 47),
        ("GLM-5", 78),
    ],
)
def test_a_pipeline_starts_with_the_planned_kv_cache(card, name, layers):
    plan = vllm_plan(name, {"a": f"4x {card}"}, pin(("a/0,a/1", 10), ("a/2,a/3", layers - 10)))
    (command,) = commands_of(plan, plan.replicas[0])
    started = start(command)
    tokens = started.kv_cache.num_blocks * started.config.cache_config.block_size
    assert tokens >= plan.replicas[0].limits.kv_tokens
