"""`plan` prints only what its engine serves, and its advice leads only to such plans."""

import random
import shlex
from dataclasses import replace

import pytest
from small_fleets import write_model

import mixfleet
from mixfleet.common.errors import InfeasibleError, InputError
from mixfleet.executor.engines.preflight import require_runnable
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.engines.capabilities import TransferEnd
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.explain.infeasible import fits
from mixfleet.planner.explain.what_if import advise
from mixfleet.planner.options import make_options
from mixfleet.planner.planning import plan_for
from mixfleet.planner.servable import with_own_float_kv
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.solver import ROLES, Solver

pytestmark = pytest.mark.simulation_effort(0.2)

CPU = {"type": "cpu", "memory": "64 GiB"}
ON_A0 = {"stages": [{"cards": ["a/0"]}]}
FAST_NETWORK = {"bandwidth": "400 Gbit/s", "latency": "0.02 ms"}


def asked(*hosts, pins=(), **flags):
    """Each host is a list of cards, and they are named a, b and so on."""
    listed = [
        {"name": "abcd"[n], "cards": list(cards)} for n, cards in enumerate(hosts or [["L4"]])
    ]
    fleet = fleet_from_document({"hosts": listed, "pin": list(pins), "network": FAST_NETWORK})
    return make_options(fleet, {"model": "Qwen/Qwen3-8B", "output_tokens": 16, **flags})


def servable(options):
    plan = plan_for(options)
    require_runnable(plan, plan.engine.server)
    return plan


def remedies(options):
    with pytest.raises(InfeasibleError) as raised:
        plan_for(options)
    return [line.strip() for line in str(raised.value).splitlines() if line.startswith("  ")]


@pytest.mark.parametrize(
    ("engine", "flags", "left_out"),
    [
        ("native", {"kv": "int4,fp8"}, "KV in int4 was"),
        ("vllm", {"weights": "int4,bf16"}, "Weights in int4 were"),
    ],
)
def test_a_format_that_would_win_is_left_out_with_a_note(engine, flags, left_out):
    plan = servable(asked(engine=engine, **flags))
    assert any(f"{left_out} not considered:" in note for note in plan.notes)


def test_each_card_gets_the_smallest_kv_format_that_it_runs():
    options = asked(["L4"], ["T4"], model="Qwen/Qwen3-4B", engine="vllm", kv="bf16,fp8")
    plan = servable(replace(options, disaggregate="never"))
    assert {(r.ranks[0].type, r.kv) for r in plan.replicas} == {("L4", "fp8"), ("T4", "fp16")}
    assert any("KV in fp8 was not considered on T4" in note for note in plan.notes)


def test_cards_that_the_engine_refuses_are_idle_with_its_reason():
    plan = servable(asked(["V100-SXM-32GB"] * 2, ["L4"], engine="vllm"))
    assert [card.id for card in plan.idle] == ["a/0", "a/1"]
    assert "needs compute capability 7.5" in plan.idle[0].reason


def test_a_model_that_does_not_fit_the_usable_cards_names_those_left_out():
    with pytest.raises(InfeasibleError, match=r"(?s)leaves out every V100.*--engine native"):
        plan_for(asked(["V100-SXM-32GB"] * 2, ["L4"], model="Qwen/Qwen3-14B", engine="vllm"))


@pytest.mark.parametrize(
    ("cards", "flags", "cause", "remedy"),
    [
        (["L4"], {"engine": "native", "kv": "int4"}, "smallest KV format", "--engine vllm"),
        (["L4"], {"weights": "int8,w8a8"}, "only from a checkpoint", "--engine native"),
        (["L4"], {"weights": "int8,w8a8"}, "only from a checkpoint", "no --weights"),
        ([CPU], {"weights": "fp8"}, "fp8 on cpu", "--engine native"),
        ([CPU], {"kv": "int8"}, "on a CPU", "no --kv"),
        (["V100-SXM-32GB"], {}, "capability 7.5, and V100", "--engine native"),
        ([{"type": "H200", "mig": True}], {}, "MIG slice of H200", "--engine native"),
    ],
)
def test_a_named_engine_that_cannot_serve_is_refused_with_what_can(cards, flags, cause, remedy):
    with pytest.raises(InfeasibleError, match=rf"(?s){cause}.*\n  {remedy}(\n|$)"):
        plan_for(asked(cards, **{"engine": "vllm"} | flags))


def test_a_refused_pin_gives_the_engines_reason():
    with pytest.raises(InputError, match="while it computes in bf16"):
        plan_for(asked(engine="vllm", pins=[{"kv": "fp16", **ON_A0}]))


def test_no_stage_begins_where_vllm_cannot_cut_the_model(tmp_path):
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}
    glm = write_model(
        tmp_path, model_type="glm4_moe", head_dim=128, first_k_dense_replace=3, **experts
    )

    def pinned(layers):
        stages = [{"cards": ["a/0"], "layers": layers}, {"cards": ["a/1"]}]
        stages = [{key: value for key, value in each.items() if value} for each in stages]
        return asked(["L4", "H100-SXM"], model=glm, engine="vllm", pins=[{"stages": stages}])

    assert servable(pinned(None)).replicas[0].stages[0].layers == (0, 4)  # though the L4 is slow
    with pytest.raises(InputError, match="no stage may begin at layer 2"):
        plan_for(pinned(2))


def test_with_no_engine_named_a_model_that_only_vllm_runs_is_planned_for_it(tmp_path):
    gemma = write_model(tmp_path, model_type="gemma2", head_dim=128)
    plan = servable(asked(model=gemma))
    assert plan.engine.name == "vllm"
    assert plan.notes[0].startswith("This plan is for vLLM, as no engine was named and the native")
    assert remedies(asked(model=gemma, engine="native")) == ["--engine vllm"]


def test_where_no_engine_can_serve_only_a_profile_with_no_server_plans(tmp_path):
    gemma = write_model(tmp_path, model_type="gemma2", head_dim=128)
    with pytest.raises(InfeasibleError, match="vllm is no remedy: vLLM needs compute capability"):
        plan_for(asked(["V100-SXM-32GB"], model=gemma))
    what_if = plan_for(asked(["V100-SXM-32GB"], model=gemma, engine="sglang"))
    assert "for predictions only" in what_if.notes[0]


def test_every_flag_that_is_offered_leads_to_a_plan_that_is_served():
    cards, flags = ["RX 7900 XTX", "RTX 4090"], {"model": "Qwen/Qwen3-14B", "engine": "vllm"}
    offered = [shlex.split(line.partition(",")[0]) for line in remedies(asked(cards, **flags))]
    changes = [{words[0][2:]: words[1]} for words in offered if words[0].startswith("--")]
    assert changes == [{"weights": "fp8"}]
    for change in changes:
        servable(asked(cards, **flags | change))


def test_a_model_that_only_vllm_has_gets_its_remedies_with_no_engine_named():
    with pytest.raises(InfeasibleError, match=r"(?s)short.*--weights fp8.*Only vLLM could"):
        plan_for(asked(["L40S"], model="gemma-3-27b-it"))


def test_where_only_a_quantized_checkpoint_would_fit_it_says_so():
    offered = remedies(asked(["RTX 4090"], model="Qwen/Qwen3-32B", engine="vllm"))
    assert not any(line.startswith("--weights") for line in offered)
    assert any("already quantized to 4 bits" in line for line in offered)


def test_advice_keeps_to_the_engine():
    def moves(card, engine):
        options = asked([card], model="Qwen/Qwen3-4B", engine=engine, disaggregate="never")
        return {what_if.move for what_if in advise(options, lambda _: 1.0, 1.0).what_ifs}

    checkpoint = "a checkpoint already quantized to W8A8"
    assert {"8-bit KV", "8-bit weights", checkpoint} <= moves("A10", "vllm")
    assert "8-bit KV" not in moves("T4", "vllm")
    assert checkpoint not in moves("A10", "native")


def test_serve_splits_phases_unasked_only_where_that_needs_nothing_more():
    def considered(engine):
        options = replace(asked(["L4"] * 2, model="Qwen/Qwen3-0.6B", engine=engine), to_serve=True)
        return not any("need NIXL on every host. Give" in note for note in plan_for(options).notes)

    assert (considered("native"), considered("vllm")) == (True, False)


def test_pinned_replicas_that_nixl_would_not_pair_are_refused():
    pins = [{"role": "prefill", **ON_A0}, {"role": "decode", "stages": [{"cards": ["b/0"]}]}]
    unlike = asked(["L40S"], ["H100-SXM"], engine="vllm", kv="fp8", pins=pins)
    with pytest.raises(InfeasibleError, match="FLASHINFER and FLASH_ATTN"):
        plan_for(unlike)
    assert servable(replace(unlike, kv=(None,))).replicas[0].hands_off_to == ("r1",)


def test_a_larger_kv_format_is_taken_where_only_that_lets_unlike_cards_split():
    options = asked(["L40S"], ["H100-SXM"], engine="vllm", kv="bf16,fp8", disaggregate="always")
    assert [replica.kv for replica in servable(options).replicas] == ["bf16", "bf16"]


@pytest.mark.parametrize("seed", range(12))
def test_every_placement_passes_the_engines_rules(seed):
    chooser = random.Random(seed)
    cards = ["T4", "V100-SXM-32GB", "A10", "A100-SXM-40GB", "L4", "L40S", "H100-SXM", "MI300X"]
    hosts = [[card] * chooser.choice([1, 2, 3]) for card in chooser.sample(cards, 3)]
    options = with_own_float_kv(
        asked(
            *hosts,
            model=chooser.choice(["Qwen/Qwen3-4B", "Qwen/Qwen2.5-7B"]),
            engine="vllm",
            kv=chooser.choice(["bf16", "bf16,fp8", "fp16,fp8"]),
            weights=chooser.choice([None, "bf16,fp8", "fp8,int4"]),
        )
    )
    assert fits(options)
    engine, model, fleet = (
        capabilities_of(options.engine),
        options.model.architecture,
        options.fleet,
    )
    solver = Solver(options)
    for roles in (ROLES["never"], ROLES["always"]):
        replicas = {each.name: each for each in solver.solve(roles, Effort.QUICK).replicas}
        for replica in replicas.values():
            for rank in replica.ranks:
                card = fleet.cards[rank.id].type
                assert not engine.formats_refusal(model, replica.stages[0], card)
            for name in replica.hands_off_to:
                ends = (TransferEnd.of(fleet, each) for each in (replica, replicas[name]))
                assert not engine.kv_transfer_refusal(model, *ends)


@pytest.mark.parametrize(("base", "name"), [("native", "our-lab"), ("vllm", "vllm-in-our-lab")])
def test_a_users_own_profile_runs_on_its_base_engine(tmp_path, base, name):
    (profile := tmp_path / "own.yaml").write_text(f"format: 1\nbase: {base}\nname: {name}\n")
    assert servable(asked(engine=profile)).engine.server == base


@pytest.mark.parametrize(("engine", "dtype"), [("native", "fp32"), ("vllm", "bf16")])
def test_bf16_weights_on_a_cpu_get_the_activations_that_the_engine_has_kernels_for(engine, dtype):
    fleet = mixfleet.load_fleet({"hosts": [{"cards": [{"type": "cpu", "memory": "16 GiB"}]}]})
    flags = {"model": "Qwen/Qwen3-0.6B", "weights": "bf16", "tpot": "none", "max_context": 2048}
    (stage,) = mixfleet.plan(fleet, engine=engine, **flags).replicas[0].stages
    assert (stage.weights, stage.dtype) == ("bf16", dtype)
