"""Holds our KV pools to vLLM's, for seeded replicas that the solver itself has sized."""

import re
from dataclasses import fields, replace
from itertools import pairwise
from pathlib import Path
from random import Random
from traceback import extract_tb

import pytest
from reference.checkpoints import commands_of
from reference.engine import start
from specimens import FAMILIES, given_in, uncut
from verdicts import UNJUDGED
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import (
    get_request_block_hasher,
    init_none_hash,
    resolve_kv_cache_block_sizes,
)
from vllm.v1.request import Request
from vllm_plans import pin, vllm_plan

from mixfleet.common.errors import InfeasibleError, InputError
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.sharding import divides_evenly
from mixfleet.planner.models.sizes import weight_bytes
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.options import make_options
from mixfleet.planner.plan.schema import Plan, Predicted, SolverSummary
from mixfleet.planner.plan.verify import faults
from mixfleet.planner.solver.placing.assignment import replica_of
from mixfleet.planner.solver.solver import Solver

TOLERANCE = 0.02
CASES_A_MODEL = 3
DRAWS = 12  # of a case, until the planner accepts one

SLIDING, FULL = "sliding_attention", "full_attention"
# Families whose caches are like those of `llama` add nothing.
SAME_AS_LISTED = (
    *("llama", "mistral", "qwen3", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "deepseek_v32"),
    *("gemma2", "gemma3_text", "gemma4_text", "gemma4_shared_kv", "gpt_oss", "llama4_text"),
    *("qwen3_next", "glm5_next", "deepseek_v4"),
)
MODELS = {name: FAMILIES[name] for name in SAME_AS_LISTED} | {
    "shared_indexers": "GLM-5.2",
    "qwen3_5_text": {
        "model_type": "qwen3_5_text",
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
    },
    "qwen4_exp": {
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 1000,  # vLLM allocates this table in the host's memory
        "eos_token_id": 1,
    },
    "kimi_linear": {
        **FAMILIES["kimi_linear"],
        "num_hidden_layers": 27,
        "linear_attn_config": {
            **FAMILIES["kimi_linear"]["linear_attn_config"],
            "kda_layers": [n for n in range(1, 27) if n % 4],
            "full_attn_layers": [*range(4, 27, 4), 27],
        },
    },
    "nemotron_h": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-M-M*-" * 3 + "M-M-M-M*-" * 2,
        "max_position_embeddings": 2**17,
    },
    "minimax_m3": {
        "model_type": "minimax_m3_vl_text",
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "layer_types": [FULL] * 3 + ["minimax_m3_sparse"] * 57,
    },
    "mimo_v2_flash": {
        "model_type": "mimo_v2_flash",
        "hybrid_layer_pattern": [0 if n == 0 or n % 6 == 5 else 1 for n in range(48)],
        "moe_layer_freq": [0] + [1] * 47,
        "sliding_window": 128,
        "sliding_window_size": 128,
        "swa_num_attention_heads": 64,
        "swa_num_key_value_heads": 8,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "layernorm_epsilon": 1e-5,
    },
    "step3p5": {
        "model_type": "step3p5",
        "architectures": ["Step3p5ForCausalLM"],
        "layer_types": [SLIDING if n % 4 else FULL for n in range(45)],
        "sliding_window": 512,
        "use_moe_router_bias": True,
        "need_fp32_gate": True,
        "norm_expert_weight": True,
    },
}
DRAFTS = {"qwen3": "Qwen3-0.6B", "llama": "Llama-3.2-1B"}
QUICK = {("gpt_oss", 0), ("qwen3_5_text", 0)}


def pytest_generate_tests(metafunc):
    if "seed" not in metafunc.fixturenames:
        return
    cases = [(name, seed) for name in MODELS for seed in range(CASES_A_MODEL)]
    cases += [(folder, 0) for folder in given_in(metafunc.config.option.models)]
    metafunc.parametrize("name, seed", [_marked(*case) for case in cases])


def _marked(name, seed):
    """Each listed model has one case on every capability, and the others only on 9.0."""
    marks = [] if (name, seed) in QUICK else [pytest.mark.slow]
    if seed == 0 and name in MODELS:
        marks.append(pytest.mark.every_capability)
    return pytest.param(name, seed, id=f"{Path(name).name}-{seed}", marks=marks)


def source_of(name):
    return uncut(name, MODELS[name]).source if name in MODELS else name


def drawn_plan(rng, source, card, draft_model):
    """A pinned replica with a random layout, KV format, context, draft and amount of memory."""
    model = load_model(source).architecture
    layers = len(model.layers)
    tp = rng.choice([degree for degree in (1, 2, 4, 8) if divides_evenly(model, degree)])
    cuts = [0, *sorted(rng.sample(range(1, layers), rng.choice([0, 1, 1, 2, 3]))), layers]
    most_share = max(end - first for first, end in pairwise(cuts)) / layers
    memory_gib = 1.2 * most_share * weight_bytes(model) / tp / 2**30 + rng.uniform(8, 40)
    names = [f"h{stage}" for stage in range(len(cuts) - 1)]
    pinned = {
        "stages": [
            {"cards": [f"{name}/{rank}" for rank in range(tp)], "layers": end - first}
            for name, (first, end) in zip(names, pairwise(cuts), strict=True)
        ]
    }
    drafts = [None, None, "ngram", *(["mtp"] * 2 if model.mtp_layers else [])]
    if draft := rng.choice([*drafts, draft_model]):
        pinned["speculation"] = {"draft": draft, "tokens": rng.randint(1, 4)}
    cards = [{"type": card, "memory": f"{memory_gib:.1f} GiB"}] * tp
    fleet = fleet_from_document(
        {"hosts": [{"name": name, "cards": cards} for name in names], "pin": [pinned]}
    )
    max_context = min(int(2 ** rng.uniform(10, 17)), model.max_context)
    flags = {
        "model": source,
        "engine": "vllm",
        "kv": rng.choice([None, None, "fp8", "fp8", "int8", "int4"]),
        "max_context": max_context,
        "input_tokens": rng.randint(64, max_context // 2),
        "output_tokens": rng.randint(16, 500),
    }
    options = make_options(fleet, {name: value for name, value in flags.items() if value})
    (placed,) = Solver(options).pinned
    replica = replica_of(placed, "r0")
    return Plan(
        model=options.model,
        draft_model=options.draft,
        engine=options.engine,
        fleet=fleet,
        workload=options.workload,
        replicas=(replace(replica, share=1.0),),
        idle=(),
        predicted=Predicted(*[1] * len(fields(Predicted))),
        solver=SolverSummary(0, 0, 0, "one pin"),
    )


def servable_plan(name, source, card, seed):
    rng, refusal = Random(f"{Path(name).name} {card} {seed}"), None
    for _ in range(DRAWS):
        try:
            plan = drawn_plan(rng, source, card, DRAFTS.get(name))
        except (InputError, InfeasibleError) as error:
            refusal = str(error)
            continue
        if not (refusal := capabilities_of(plan.engine).plan_refusal(plan)):
            return plan
    pytest.skip(f"no plan: {refusal}")


def test_vllm_makes_the_planned_pool_of_the_planned_bytes(card, name, seed, record_property):
    plan = servable_plan(name, source_of(name), card, seed)
    assert not faults(plan)
    (replica,) = plan.replicas
    command = commands_of(plan, replica)[0]
    print(*command.environment.items(), *command.words)
    try:
        started = start(command)  # which raises if a request of --max-model-len would not fit
    except Exception as error:
        sizing = any("kv_cache" in frame.filename for frame in extract_tb(error.__traceback__))
        if sizing or (name in MODELS and not re.search(UNJUDGED, str(error))):
            raise
        pytest.skip(f"vLLM cannot build this model here: {error!r:.200}")

    tokens = started.config.cache_config.kv_cache_size_tokens
    exact = replica.kv_blocks == started.kv_cache.num_blocks
    record_property("verdict", "pools with the planned blocks" if exact else "pools within 2%")
    print(f"error {replica.limits.kv_tokens / tokens - 1:+.4%}")
    assert replica.limits.kv_tokens == pytest.approx(tokens, rel=TOLERANCE)
    for stage, worker in zip(replica.stages, started.workers, strict=True):
        allocated_bytes = worker.kv_cache_config.kv_cache_tensors[0].size
        assert allocated_bytes <= stage.cards[0].memory.kv_bytes


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_text", "llama4_text", "qwen3_5_text", "deepseek_v4"])
def test_a_decoding_request_holds_no_more_blocks_than_we_charge(card, family):
    source, step_tokens = source_of(family), 2048
    layers = len(load_model(source).architecture.layers)
    limits = {"max_context": 16384, "kv_tokens": 65536, "max_batch_tokens": step_tokens}
    plan = vllm_plan(
        source,
        {"a": [{"type": card, "memory": "1000 GiB"}]},
        pin(("a/0", layers), kv="fp8", limits=limits),
    )
    (replica,) = plan.replicas
    pool = capabilities_of(plan.engine).hybrid_pool(replica, plan.fleet, plan.model.architecture)
    groups = pool.layout.groups
    started = start(commands_of(plan, replica)[0])
    block_tokens, hash_tokens = resolve_kv_cache_block_sizes(started.kv_cache, started.config)
    manager = KVCacheManager(
        started.kv_cache,
        max_model_len=limits["max_context"],
        scheduler_block_size=block_tokens,
        hash_block_size=hash_tokens,
        max_in_flight_tokens=started.config.max_in_flight_tokens,
    )
    init_none_hash(sha256)
    hasher, free = (
        get_request_block_hasher(hash_tokens, sha256),
        manager.block_pool.get_num_free_blocks,
    )
    rng, held, charged = Random(family), [], []
    for index, prompt in enumerate((300, 1500, 5000, 15000)):
        tokens, before = [rng.randrange(1000) for _ in range(prompt)], free()
        request = Request(str(index), tokens, SamplingParams(), None, block_hasher=hasher)
        while request.num_tokens < prompt + 700:
            count = min(request.num_tokens - request.num_computed_tokens, step_tokens)
            manager.new_step_starts()
            assert manager.allocate_slots(request, count) is not None
            request.num_computed_tokens += count
            if request.num_tokens > prompt + 1:
                held.append(before - free())
                charged.append(sum(g.blocks_held(request.num_tokens, prompt) for g in groups))
            if request.num_computed_tokens == request.num_tokens:
                request.append_output_token_ids(1)
        manager.free(request)
    assert all(theirs <= ours for theirs, ours in zip(held, charged, strict=True))
    assert sum(charged) <= 1.1 * sum(held)
