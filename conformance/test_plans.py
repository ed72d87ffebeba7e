"""What the solver plans for seeded fleets of unlike cards starts on vLLM."""

from random import Random

import pytest
from reference.card import CARDS
from reference.checkpoints import commands_of
from reference.engine import MetaWorker, configured, start
from specimens import specimen
from verdicts import laid_out
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import mixfleet
from mixfleet.executor.engines.vllm.commands import nodes_of
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document

SEEDS = 3  # for each capability
MODELS = [
    {"model": "Qwen3-8B", "speculate": "Qwen3-0.6B", "objective": "latency"},
    {"model": "Qwen3-32B", "weights": ["bf16", "fp8"]},
    {"model": "Qwen3-32B-FP8", "speculate": "ngram"},
    {"model": "Qwen3-30B-A3B", "disaggregate": "always"},
    {"model": "Llama-3.3-70B-Instruct", "weights": ["fp8"]},
    {"model": "GLM-4.7-Flash", "speculate": "mtp"},
    {"model": "GLM-4.5-Air", "weights": ["fp8"]},
    {"model": "gemma-3-27b-it"},
    {"model": "gpt-oss-20b"},
    {"model": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"},
    {"model": "Qwen3-Next-80B-A3B-Instruct", "weights": ["fp8"]},
]


def seeded_fleet(rng, card):
    """Two or three hosts, which hold this card beside others."""
    names = list(CARDS.values())
    hosts = [
        {"name": "same", "cards": [card] * rng.choice([2, 4])},
        {"name": "mixed", "cards": rng.sample([card, rng.choice(names)], 2)},
        {"name": "other", "cards": [rng.choice(names)] * rng.choice([1, 2])},
    ]
    return fleet_from_document({"hosts": hosts[: rng.choice([2, 3])]})


@pytest.mark.every_capability
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_seeded_fleet_starts(card, record_property, seed):
    rng = Random(f"{card} {seed}")
    turn = list(CARDS.values()).index(card) * SEEDS + seed  # so the cards cover every model
    options = MODELS[turn % len(MODELS)] | rng.choice([{}, {"kv": ["bf16", "fp8"]}])
    try:
        plan = mixfleet.plan(seeded_fleet(rng, card), engine="vllm", max_context=4096, **options)
    except mixfleet.InfeasibleError as error:
        pytest.skip(str(error)[:100])
    assert_starts(plan, card, record_property)


@pytest.mark.every_capability
def test_a_pipeline_over_unlike_cards_of_one_host_starts(card, record_property):
    other = "L4" if card != CARDS[8.9] else "A10"
    stages = [{"cards": ["pc/0"]}, {"cards": ["pc/1"]}]
    pinned = {"stages": stages, "weights": "fp16"}
    fleet = {"hosts": [{"name": "pc", "cards": [other, card]}], "pin": [pinned]}
    plan = mixfleet.plan(fleet_from_document(fleet), engine="vllm", model="Qwen3-0.6B")
    assert len(nodes_of(plan.fleet, plan.replicas[0])) == 2
    assert_starts(plan, card, record_property)


def assert_starts(plan, card, record_property):
    """Parse the command of each node that has this card, and start each such replica."""
    for replica in plan.replicas:
        nodes = zip(nodes_of(plan.fleet, replica), commands_of(plan, replica), strict=True)
        ours = [command for node, command in nodes if node.cards[0].type.name == card]
        for command in ours[1:]:
            with configured(command):
                record_property("verdict", "more nodes parsed")
        if ours:
            started = start(ours[0])
            assert started.config.model_config.max_model_len == replica.limits.max_context
            scheduled = started.config.scheduler_config.max_num_scheduled_tokens
            assert scheduled == replica.limits.max_batch_tokens
            record_property("verdict", "solved replicas started")


@pytest.mark.parametrize(
    ("family", "kv", "older", "newer"),
    [
        ("qwen3", None, "TRITON_ATTN", "FLASH_ATTN"),
        ("qwen3", "fp8", "FLASHINFER", "FLASH_ATTN"),
        ("gpt_oss", None, "TRITON_ATTN", "FLASH_ATTN"),
        ("qwen3_next", None, "TRITON_ATTN", "FLASH_ATTN"),
        ("qwen3_next", "fp8", "FLASHINFER", "FLASH_ATTN"),
        ("deepseek_v3", None, "TRITON_MLA", "FLASH_ATTN_MLA"),
        ("deepseek_v3", "fp8", "TRITON_MLA", "FLASHMLA"),
    ],
)
def test_unlike_attention_back_ends_in_one_replica_agree_on_the_cache(
    card, monkeypatch, family, kv, older, newer
):
    """Hopper has the back ends of older cards too, so it can play any stage."""
    model, load_model = specimen(family), MetaWorker.load_model
    plan = laid_out(model, card, {"kv": kv, "cut": len(model.architecture.layers) - 1})
    (command,) = commands_of(plan, plan.replicas[0])

    def cache_with(*backends):
        def load_with_backend(worker):
            backend = AttentionBackendEnum[backends[worker.stage]]
            worker.vllm_config.attention_config.backend = backend
            load_model(worker)

        monkeypatch.setattr(MetaWorker, "load_model", load_with_backend)
        started = start(command)
        layouts = {worker.cache_config.kv_cache_layout for worker in started.workers}
        assert len(layouts) == 1
        groups = started.kv_cache.kv_cache_groups
        pages = {
            layer: (spec.block_size, spec.page_size_bytes)
            for group in groups
            for layer, spec in group.kv_cache_specs.items()
        }
        return started.kv_cache.num_blocks, pages

    assert cache_with(older, newer) == cache_with(newer, older) == cache_with(newer, newer)
