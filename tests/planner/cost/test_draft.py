"""What drafts cost on each engine, and plans that use a draft model or the MTP head."""

import json
from dataclasses import replace

import pytest
from pytest import approx
from small_fleets import DENSE, write_model

import mixfleet
from mixfleet.common.errors import InfeasibleError, InputError
from mixfleet.executor.engines.vllm.commands import Ports, Site, command_for, nodes_of
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.options import make_options
from mixfleet.planner.plan.placement import Speculation
from mixfleet.planner.plan.verify import faults
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.solver import ROLES, Solver

WITH_HEAD = DENSE | {
    "model_type": "glm4_moe",
    "head_dim": 128,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 1024,
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 1,
}
HYBRID = DENSE | {
    "model_type": "qwen3_5_text",
    "head_dim": 128,
    "num_hidden_layers": 8,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
    "mtp_num_hidden_layers": 1,
}
HIDDEN, VOCAB = DENSE["hidden_size"], DENSE["vocab_size"]
LOAD = {"input_tokens": 64, "output_tokens": 32, "max_context": 1024, "engine": "vllm"}
LIMITS = {"max_sequences": 4, "max_batch_tokens": 64, "kv_tokens": 4096}


def fleet_with(*stages, cards=4, **pin):
    pins = [{"stages": [{"cards": c} for c in stages], "limits": LIMITS, **pin}] if stages else []
    return fleet_from_document({"hosts": [{"name": "a", "cards": f"{cards}x L4"}], "pin": pins})


def solved(fleet, **flags):
    options = make_options(fleet, LOAD | flags)
    return options, Solver(options).solve(ROLES["never"], Effort.FULL).replicas


def added_weights(stages, draft, **flags):
    """The bytes that a draft adds to each rank of a pinned replica."""
    cards = sum(map(len, stages))
    plain, drafting = (
        solved(fleet_with(*stages, cards=cards, **pin), **flags)[1][0]
        for pin in ({}, {"speculation": {"draft": draft, "tokens": 2}})
    )
    assert [s.layers for s in plain.stages] == [s.layers for s in drafting.stages]
    pairs = zip(drafting.ranks, plain.ranks, strict=True)
    return [a.memory.weights_bytes - b.memory.weights_bytes for a, b in pairs]


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", WITH_HEAD)


@pytest.fixture
def draft(tmp_path):
    return write_model(tmp_path / "draft", num_hidden_layers=1)


def test_vllm_shards_a_draft_model_and_the_native_leader_holds_it_whole(model, draft):
    attention, mlp = 2 * HIDDEN * (HIDDEN + 512), 3 * HIDDEN * 8192
    whole = 2 * (attention + mlp + 2 * VOCAB * HIDDEN)
    native = added_weights([["a/0", "a/1"]], draft, model=model, engine="native")
    assert native == approx([whole, 0], rel=1e-3)
    assert added_weights([["a/0", "a/1"]], draft, model=model) == approx([whole / 2] * 2, rel=1e-3)


def test_the_mtp_head_is_a_layer_and_needs_its_own_embedding_only_in_a_pipeline(tmp_path):
    model = write_model(tmp_path / "model", WITH_HEAD, num_hidden_layers=2)
    attention, experts = 2 * HIDDEN * (HIDDEN + 512), 9 * 3 * HIDDEN * 1024
    head = 2 * (attention + experts + 2 * HIDDEN * HIDDEN)
    assert added_weights([["a/0"]], "mtp", model=model) == approx([head], rel=1e-3)
    piped = added_weights([["a/0"], ["a/1"]], "mtp", model=model)
    assert piped == approx([0, head + 2 * VOCAB * HIDDEN], rel=1e-3)


def test_under_vllm_a_drafts_first_pass_reads_the_rejected_drafts_too(model, draft):
    def first_pass_s(engine, drafts):
        fleet = fleet_with(["a/0"], cards=1, speculation={"draft": draft, "tokens": 1})
        options, (replica,) = solved(fleet, model=model, engine=engine)
        shapes = options.model.architecture, options.engine, replica, options.draft_architecture
        batch = StepSize(200, 200 * 100, 0, 0, 200 + drafts, drafts)
        return ReplicaCost(fleet, *shapes).draft.step_s(batch, 1)

    assert first_pass_s("native", 800) == first_pass_s("native", 0)
    assert first_pass_s("vllm", 800) > 1.1 * first_pass_s("vllm", 0)


def test_only_tp_groups_that_cannot_divide_the_draft_go_without_it(model, tmp_path):
    odd = write_model(
        tmp_path / "odd", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2
    )
    options = make_options(fleet_with(), LOAD | {"model": model, "speculate": odd})
    solver = Solver(options)
    for table in solver.tables("both"):
        degrees = {len(stage.ranks) for stage in table.stages.values()}
        assert degrees == ({1, 2} if table.config.speculation else {1, 2, 4})


@pytest.mark.parametrize("config", [WITH_HEAD, HYBRID], ids=["experts", "hybrid"])
def test_a_plan_with_the_mtp_head_is_saved_and_reaches_vllm(config, tmp_path):
    fleet = fleet_with(["a/0"], cards=1, speculation={"draft": "mtp", "tokens": 2})
    made = mixfleet.plan(fleet, model=write_model(tmp_path / "model", config), **LOAD)
    mixfleet.save_plan(made, tmp_path / "plan.json")
    plan = mixfleet.load_plan(tmp_path / "plan.json")
    (replica,) = plan.replicas
    assert (replica.speculation, plan.draft_model) == (Speculation("mtp", 2, 0.7), None)
    assert any("acceptance is assumed to be 0.7" in note for note in plan.notes)

    site = Site(listen="127.0.0.1", head="127.0.0.1", ports=Ports(1, 2, 3))
    words = command_for(plan, nodes_of(plan.fleet, replica)[0], site).words
    speculative = json.loads(words[words.index("--speculative-config") + 1])
    assert speculative == {"method": "mtp", "num_speculative_tokens": 2}

    (stage,), (rank,) = replica.stages, replica.ranks
    short = replace(rank.memory, weights_bytes=rank.memory.weights_bytes - 2 * HIDDEN * HIDDEN)
    stages = (replace(stage, cards=(replace(rank, memory=short),)),)
    assert "for weights" in faults(replace(plan, replicas=(replace(replica, stages=stages),)))[0]


def test_mtp_under_defaults_is_the_method_even_beside_a_folder_of_that_name(model, tmp_path):
    (tmp_path / "mtp").mkdir()
    file = tmp_path / "fleet.yaml"
    file.write_text("hosts: [{name: a, cards: L4}]\ndefaults: {model: model, speculate: mtp}")
    options = make_options(mixfleet.load_fleet(file), {"acceptance": 0.9})
    assert options.speculations == [None, *(Speculation("mtp", n, 0.9) for n in (1, 2, 3))]


def test_a_model_without_a_head_is_told_what_else_to_draft_with(draft):
    with pytest.raises(InputError, match=r"no multi-token prediction .* ngram or a draft model"):
        make_options(fleet_with(), {"model": draft, "speculate": "mtp"})


def test_the_native_engine_refuses_a_head_of_two_modules_and_names_vllm(tmp_path):
    model = write_model(tmp_path / "model", WITH_HEAD, num_nextn_predict_layers=2)
    with pytest.raises(InfeasibleError, match=r"(?s)one module, not 2.*--engine vllm"):
        mixfleet.plan(fleet_with(cards=1), model=model, speculate="mtp", engine="native")


def test_the_native_engine_cuts_the_head_as_it_cuts_the_last_stage(model):
    def weights(speculation):
        fleet = fleet_with(["a/0", "a/1", "a/2"], **speculation)
        plan = mixfleet.plan(fleet, model=model, **LOAD | {"engine": "native"})
        (replica,) = (each for each in plan.replicas if len(each.ranks) == 3)
        return [rank.memory.weights_bytes for rank in replica.ranks]

    drafting = weights({"speculation": {"draft": "mtp", "tokens": 2}})
    assert all(more > less for more, less in zip(drafting, weights({}), strict=True))


def test_a_head_of_two_modules_drafts_up_to_two_tokens_or_whole_rounds(tmp_path):
    model = write_model(tmp_path / "model", WITH_HEAD, num_nextn_predict_layers=2)
    options = make_options(fleet_with(), {"model": model, "speculate": "mtp"})
    assert [each.tokens for each in options.speculations[1:]] == [1, 2]
    with pytest.raises(InputError, match="2 modules, so it cannot draft 3 tokens"):
        solved(fleet_with(["a/0"], speculation={"draft": "mtp", "tokens": 3}), model=model)


def test_a_note_says_why_a_draft_that_no_replica_can_divide_is_unused(model, tmp_path):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    odd = write_model(tmp_path / "odd", num_hidden_layers=1, **heads)
    fleet = fleet_with(["a/0", "a/1", "a/2", "a/3"])
    plan = mixfleet.plan(fleet, model=model, speculate=odd, **LOAD | {"output_tokens": 4})
    assert any("on cards that divide it" in note for note in plan.notes)
