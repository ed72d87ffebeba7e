"""KV pools as each engine keeps them. vLLM's figures come from running its own code."""

import json
from dataclasses import replace
from random import Random

import pytest
from hybrid_models import DEEPSEEK_V4_FLASH, GPT_OSS_120B, QWEN_27B, RECURRENT, SLIDING, WINDOWED
from small_fleets import write_model

import mixfleet
from mixfleet import InputError
from mixfleet.common.errors import InfeasibleError
from mixfleet.hardware_profiles.cards import card_type
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.cost.kv_pool import paged_layout
from mixfleet.planner.cost.memory import ModelShard
from mixfleet.planner.engines.kv_layout import HybridPool, PoolLimits
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.engines.vllm_kv_groups import hybrid_layout
from mixfleet.planner.models.reader import read_architecture
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.file import plan_from_document, plan_to_document
from mixfleet.planner.plan.placement import Formats, Limits
from mixfleet.planner.scheduling.request import Request
from mixfleet.planner.scheduling.scheduler import Scheduler

pytestmark = pytest.mark.simulation_effort(0.2)

GIB = 2**30
BF16 = Formats(dtype="bf16", weights="bf16", kv="bf16")
CARD = {"memory": "2 GiB", "bandwidth": "900 GB/s", "tflops": {"bf16": 100}}


def architecture(config):
    return read_architecture(config, "a test", None)


def whole_block_bytes(layout):
    return layout.block_bytes(0, layout.layers)


@pytest.mark.parametrize(
    ("config", "max_context", "logged"),
    [
        (GPT_OSS_120B, 8192, 191_188),
        (GPT_OSS_120B, 131_072, 282_037),
        (QWEN_27B, 8192, 84_506),
        (QWEN_27B, 131_072, 153_833),
    ],
)
def test_ten_gib_hold_the_tokens_that_vllm_logs(config, max_context, logged):
    layout = hybrid_layout(architecture(config), BF16, tp=1)
    blocks, limits = 10 * GIB // whole_block_bytes(layout), PoolLimits(max_context, 2048, 1)
    assert blocks * max_context // layout.longest_request_blocks(limits) == logged
    assert logged - 128 <= layout.kv_tokens(blocks, limits) <= logged


@pytest.mark.parametrize(
    ("name", "kv", "token_bytes"),
    [
        ("GLM-5", "bf16", 78 * (1152 + 132)),
        ("GLM-5", "fp8", 78 * (656 + 132)),
        ("GLM-5.2", "bf16", 78 * 1152 + 21 * 132),
        ("GLM-4.7-Flash", "fp8", 47 * 576),
        ("Qwen3-8B", "fp8", 36 * 8 * 256),
        ("Qwen3-8B", "int8", 36 * 8 * (256 + 8)),
        ("Qwen3-8B", "int4", 36 * 8 * (128 + 8)),
    ],
)
def test_vllm_has_its_own_scales_and_indexer_keys(name, kv, token_bytes):
    layout = hybrid_layout(load_model(name).architecture, replace(BF16, kv=kv), tp=1)
    assert (layout.block_tokens, whole_block_bytes(layout)) == (64, 64 * token_bytes)


def test_a_block_grows_until_it_holds_a_state_and_each_draft_token_takes_one_more():
    model, limits = architecture(QWEN_27B), PoolLimits(8192, 2048, 1)
    plain = hybrid_layout(model, BF16, tp=1)
    assert (plain.block_tokens, plain.longest_request_blocks(limits)) == (832, 10 + 3 * 3)
    assert hybrid_layout(model, replace(BF16, kv="fp8"), tp=2).block_tokens == 1600
    head = replace(model, layers=model.mtp_layers)
    drafting = hybrid_layout(model, BF16, tp=1, drafter=head, draft_tokens=2)
    assert drafting.longest_request_blocks(limits) == 10 + 3 * 5
    assert whole_block_bytes(drafting) == 17 * 832 * 4096


@pytest.mark.parametrize(
    ("card", "latent_bytes"), [("H100-SXM", 656), ("B200", 576), ("RTX-5090", 656)]
)
def test_a_sparse_fp8_latent_has_the_format_of_the_cards_kernel(card, latent_bytes):
    model, formats = load_model("GLM-5").architecture, replace(BF16, kv="fp8")
    layout = hybrid_layout(model, formats, 8, card_type(card))
    assert whole_block_bytes(layout) == 64 * 78 * (latent_bytes + 132)


def test_deepseek_v4_packs_its_five_kinds_of_cache_into_one_size_of_block():
    layout = hybrid_layout(architecture(DEEPSEEK_V4_FLASH), replace(BF16, kv="fp8"), tp=1)
    assert layout.block_bytes(2, 43) == 1_002_240
    assert layout.longest_request_blocks(PoolLimits(8192, 2048, 2)) == 2 * 99 + 32 + 1539 + 785


def test_a_stage_pays_for_its_fullest_group():
    layout = hybrid_layout(architecture(QWEN_27B), BF16, tp=1)
    pages = [layout.block_bytes(*span) / (832 * 4096) for span in ((0, 1), (0, 4), (0, 5), (5, 64))]
    assert pages == [1, 1, 2, 15]


def test_a_window_is_reserved_for_every_step_in_flight():
    layout = hybrid_layout(architecture(GPT_OSS_120B), BF16, tp=1)
    peaks = [layout.longest_request_blocks(PoolLimits(8192, 2048, pp)) for pp in (1, 2, 4)]
    assert peaks == [128 + 67, 128 + 99, 128 + 129]


def test_a_transfer_sends_only_the_last_window():
    model, layer_bytes = architecture(WINDOWED), 4 * 2 * 128 * 2
    native = paged_layout(ModelShard(model, split_stage(model, [1])[0], BF16))
    for layout in native, hybrid_layout(model, BF16, tp=1):
        sent = layout.transfer_size((0, 8))
        assert sent.total_bytes(1000) == (2 * 1000 + 6 * 128) * layer_bytes
        assert sent.total_bytes(100) == 8 * 100 * layer_bytes


def scheduler_of(config, blocks, max_context=4096):
    layout = hybrid_layout(architecture(config), BF16, tp=1)
    limits = PoolLimits(max_context, 256, 1)
    blocks = blocks or int(layout.blocks_for(max_context, limits))
    pool, kv_tokens = HybridPool(layout, limits, blocks), int(layout.kv_tokens(blocks, limits))
    return Scheduler(Limits(500, 256, max_context, kv_tokens, 1), hybrid=pool), pool


def most_at_once(scheduler):
    """Run all requests to their ends."""
    most = 0
    while step := scheduler.next_step():
        most = max(most, scheduler.running)
        scheduler.finish_step(step, [(1,)] * len(step.sampled))
    return most


@pytest.mark.parametrize(
    ("config", "blocks", "fitting"),
    [
        (WINDOWED, 1025, 24),  # 32 blocks, and 3 for each of 3 windows; 25 are reserved
        (RECURRENT, 65, 10),  # 3 blocks, and 3 states; 4 are reserved
    ],
)
def test_the_scheduler_runs_as_many_requests_as_have_blocks(config, blocks, fitting):
    scheduler, pool = scheduler_of(config, blocks)
    for id in range(40):
        scheduler.add(Request(id, [id] * 1700 + [0] * 290, max_tokens=2), hand_off=True)
    assert most_at_once(scheduler) == fitting  # each keeps its blocks for a KV transfer
    assert pool.most_sequences(2020, 0, 1) == fitting


@pytest.mark.parametrize("seed", range(6))
def test_the_least_pool_finishes_every_request_and_gets_all_its_blocks_back(seed):
    rng, only_windows = Random(seed), WINDOWED | {"layer_types": [SLIDING] * 8}
    scheduler, _ = scheduler_of((WINDOWED, RECURRENT, only_windows)[seed % 3], None, 1000 + seed)
    requests = [Request(0, [0] * 900, max_tokens=100 + seed)]
    for id in range(1, 20):
        prompt = [1] * rng.randrange(300) + [id] * rng.randrange(1, 400)
        requests.append(Request(id, prompt, max_tokens=rng.randrange(1, 300)))
    for request in requests:
        scheduler.add(request)
    most_at_once(scheduler)
    assert all(request.finish_reason == "length" for request in requests)
    assert scheduler.kv_tokens_in_use == 0


def planned(folder, config, stages, engine="vllm", **pin):
    pinned = [{"cards": f"a/{n}", "layers": count} for n, count in enumerate(stages)]
    hosts = [{"name": "a", "cards": ["tight"] * len(stages)}]
    document = {"card_types": {"tight": CARD}, "hosts": hosts, "pin": [{"stages": pinned, **pin}]}
    lengths = {"input_tokens": 2000, "output_tokens": 100, "max_context": 4096}
    model = write_model(folder, config)
    return mixfleet.plan(fleet_from_document(document), model=model, engine=engine, **lengths)


def test_native_window_layers_are_charged_for_windows_and_not_for_the_context():
    model, page_bytes = architecture(WINDOWED), 16 * 2048
    layout = paged_layout(ModelShard(model, split_stage(model, [1])[0], BF16))
    # Each of four sequences has twice its window of 8 pages and 2 ends, and a step has 16.
    assert layout.pool_bytes((0, 8), 4096, 4, 256) == (2 * 4096 + 6 * (80 + 16)) * page_bytes
    assert layout.pool_bytes((0, 8), 50, 4, 256) == 8 * 50 * page_bytes


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return planned(tmp_path_factory.mktemp("model"), RECURRENT, [5, 3])


def test_an_uneven_pipeline_has_whole_blocks_that_fill_its_tightest_card(uneven):
    (replica,), page_bytes = uneven.replicas, 832 * 4096
    first, last = (rank.memory for rank in replica.ranks)
    assert (first.kv_bytes, last.kv_bytes) == (
        replica.kv_blocks * 2 * page_bytes,
        replica.kv_blocks * page_bytes,
    )
    assert 0 <= first.usable_bytes - first.used_bytes < 2 * page_bytes
    pool = capabilities_of(uneven.engine).hybrid_pool(
        replica, uneven.fleet, uneven.model.architecture
    )
    assert 0.7 < replica.limits.max_sequences / pool.most_sequences(2050, 0, 50) < 1.1


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("kv_tokens", lambda tokens: tokens // 16 * 32, "for KV, but needs"),
        ("max_context", lambda _: 512, "for KV, but needs"),  # more requests, each with its state
        ("kv_blocks", lambda blocks: 7919, "divide each card's kv_bytes"),
        ("kv_blocks", lambda blocks: 0, "must be 2 or more"),
    ],
)
def test_the_checker_refuses_a_pool_that_vllm_would_not_make(uneven, key, change, message):
    document = json.loads(json.dumps(plan_to_document(uneven)))
    assert plan_from_document(document).replicas == uneven.replicas
    replica = document["replicas"][0]
    holder = replica if key in replica else replica["limits"]
    holder[key] = change(holder[key])
    with pytest.raises(InputError, match=message):
        plan_from_document(document)


def test_a_stage_with_no_cache_is_refused_as_vllm_would_fail_to_size_it(tmp_path):
    config = WINDOWED | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-*-M-*-"}
    del config["layer_types"], config["sliding_window"]
    with pytest.raises(InfeasibleError, match="cannot size the KV cache of a/1"):
        planned(tmp_path, config, [1, 1, 6])


def test_limits_that_were_raised_beyond_the_pools_blocks_are_refused(uneven):
    (replica,), engine = uneven.replicas, capabilities_of(uneven.engine)
    assert engine.plan_refusal(uneven) is None
    longer = replace(replica.limits, max_context=832 * (replica.kv_blocks - 9))
    edited = replace(uneven, replicas=(replace(replica, limits=longer),))
    assert f"needs {replica.kv_blocks + 1} KV blocks" in engine.plan_refusal(edited)


def test_spare_memory_keeps_the_states_of_idle_sessions_as_well_as_their_pages(tmp_path):
    pin = {"stages": [{"cards": "a/0"}], "limits": {"max_sequences": 2}}
    fleet = fleet_from_document({"hosts": [{"name": "a", "cards": "L4"}], "pin": [pin]})
    load = {"input_tokens": 1000, "output_tokens": 50, "max_context": 4096, "turns": 3}
    plan = mixfleet.plan(fleet, model=write_model(tmp_path, RECURRENT), engine="native", **load)
    (replica,) = plan.replicas
    memory = replica.ranks[0].memory
    assert replica.idle_sessions > 100 and memory.used_bytes > 0.99 * memory.usable_bytes
    assert replica.limits.kv_tokens > 1000 * replica.idle_sessions
