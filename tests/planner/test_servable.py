"""Given a fleet, `serve` leaves the solver only what the executor runs."""

from itertools import product

import pytest
from small_fleets import write_model

from mixfleet.common.errors import InputError
from mixfleet.executor.engines.preflight import require_runnable
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.models.formats import stage_formats
from mixfleet.planner.options import make_options
from mixfleet.planner.planning import plan_for
from mixfleet.planner.servable import servable_options

CPU = {"type": "cpu", "memory": "64 GiB"}
ON_A0 = {"stages": [{"cards": ["a/0"]}]}


def brief(pins=(), cards=("L4",), **flags):
    fleet = fleet_from_document({"hosts": [{"name": "a", "cards": list(cards)}], "pin": list(pins)})
    return make_options(fleet, {"model": "Qwen/Qwen3-8B", "output_tokens": 16, **flags})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "flags", "left_out"),
    [
        ("native", {"kv": "int4,fp8"}, "KV in int4 was"),
        ("vllm", {"weights": "int4,bf16"}, "Weights in int4 were"),
    ],
)
def test_a_format_that_would_win_is_left_out_with_a_note(engine, flags, left_out):
    wide = brief(engine=engine, output_tokens=256, **flags)
    with pytest.raises(InputError, match="cannot be served"):
        require_runnable(plan_for(wide), engine)
    plan = plan_for(servable_options(wide))
    require_runnable(plan, engine)
    assert any(f"{left_out} not considered" in note for note in plan.notes)


def test_vllm_holds_float_kv_as_each_card_computes():
    narrowed = servable_options(brief(cards=["L4", "T4"], engine="vllm", kv="bf16,fp8"))
    held = {
        (card.type.name, stage_formats(choice, "bf16", [card.type]).kv)
        for choice, card in product(narrowed.formats, narrowed.fleet.cards.values())
    }
    assert held == {("L4", "bf16"), ("L4", "fp8"), ("T4", "fp16"), ("T4", "fp8")}
    assert narrowed.disaggregate == "never"


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"kv": "int4"}, "Give another --kv"),
        ({"pins": [{"kv": "int4", **ON_A0}]}, "the pin at"),
        ({"engine": "sglang"}, "--engine native or vllm"),
        ({"engine": "vllm-2024"}, "--engine native or vllm"),
        ({"engine": "vllm", "weights": "int8,w8a8"}, "only from a checkpoint"),
        ({"engine": "vllm", "weights": "fp8", "cards": [CPU]}, "fp8 on cpu"),
        ({"engine": "vllm", "cards": ["V100-SXM-32GB"]}, "capability 7.5, and V100"),
        ({"engine": "vllm", "cards": [{"type": "H200", "mig": True}]}, "MIG slice of H200"),
        ({"engine": "vllm", "kv": "int8", "cards": [CPU]}, "on a CPU"),
        ({"engine": "vllm", "cards": ["Ascend-910B"]}, "not on Ascend-910B"),
        ({"engine": "vllm", "pins": [{"kv": "fp16", **ON_A0}]}, "while it computes in bf16"),
    ],
)
def test_what_leaves_no_choice_is_refused_before_planning(asked, message):
    with pytest.raises(InputError, match=message):
        servable_options(brief(**asked))


def test_a_model_that_only_vllm_runs(tmp_path):
    gemma = write_model(tmp_path, model_type="gemma2", head_dim=128)
    with pytest.raises(InputError, match="Give --engine vllm"):
        servable_options(brief(model=gemma))
    require_runnable(plan_for(servable_options(brief(model=gemma, engine="vllm"))), "vllm")


@pytest.mark.parametrize(("base", "name"), [("native", "our-lab"), ("vllm", "vllm-in-our-lab")])
def test_a_users_own_profile_runs_on_its_base_engine(tmp_path, base, name):
    (profile := tmp_path / "own.yaml").write_text(f"format: 1\nbase: {base}\nname: {name}\n")
    require_runnable(plan_for(servable_options(brief(engine=profile))), base)
