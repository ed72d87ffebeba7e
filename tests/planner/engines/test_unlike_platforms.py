"""Cards that torch calls cuda alike, but that cannot work together: AMD's, and MIG slices."""

from dataclasses import replace

import pytest

from mixfleet import InfeasibleError, InputError, plan
from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document, parse_fleet
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.options import make_options
from mixfleet.planner.plan.file import plan_from_document, plan_to_document
from mixfleet.planner.solver.quick import quick_rate

pytestmark = pytest.mark.simulation_effort(0.2)

FLAGS = {"model": "Qwen/Qwen3-14B", "output_tokens": 8, "disaggregate": "never"}  # 28 GiB
SLICE = {"type": "A100-SXM-40GB", "mig": True, "memory": "19 GiB"}


def box(*cards, **more):
    return fleet_from_document({"hosts": [{"name": "a", "cards": list(cards)}], **more})


def two_makers():
    hosts = [{"name": "a", "cards": "RX 7900 XTX"}, {"name": "b", "cards": "RTX 3090"}]
    return fleet_from_document({"hosts": hosts})


def test_vllm_never_spans_two_makers():
    with pytest.raises(InfeasibleError, match="one kind of device"):
        plan(two_makers(), engine="vllm", **FLAGS)
    made = plan(box("2x RTX 3090"), engine="vllm", **FLAGS)
    assert capabilities_of(made.engine).plan_refusal(made) is None
    assert "device" in capabilities_of(load_engine("vllm")).plan_refusal(
        replace(made, fleet=box("RX 7900 XTX", "RTX 3090"))
    )


@pytest.mark.parametrize("stranger", ["2x MI210", "2x V100-PCIe-32GB"])
def test_cards_that_cannot_join_do_not_hide_a_pipeline_of_the_others(stranger):
    """By their memory, they come between the cards that the model needs."""
    hosts = [{"cards": ["A100-PCIe-80GB", "L40S"]}, {"cards": ["2x RTX 4090", "RTX 3090"]}]
    flags = {"model": "Qwen/Qwen3-Next-80B-A3B-Instruct", "engine": "vllm", "tpot": "none"}
    alone, beside = (
        quick_rate(make_options(fleet_from_document({"hosts": each}), flags))
        for each in (hosts, [*hosts, {"cards": stranger}])
    )
    assert beside > 0.9 * alone > 0  # the smaller fleet has every template tried


def test_two_makers_share_a_native_pipeline_but_no_stage():
    made = plan_from_document(plan_to_document(plan(two_makers(), **FLAGS)))
    assert [len(stage.cards) for stage in made.replicas[0].stages] == [1, 1]
    assert [card.type.platform for card in made.fleet.cards.values()] == ["rocm", "cuda"]
    with pytest.raises(InputError, match="one device type"):
        plan(box("RX 7900 XTX", "RTX 3090", pin=[{"stages": [{"cards": "a/0,a/1"}]}]), **FLAGS)


@pytest.mark.parametrize("engine", ["native", "vllm"])
def test_a_host_serves_on_one_makers_cards(engine):
    flags = FLAGS | {"model": "Qwen/Qwen3-0.6B", "engine": engine}
    (idle,) = plan(box("RX 7900 XTX", "2x RTX 3090"), **flags).idle
    assert idle.id == "a/0" and "one maker's cards" in idle.reason
    pinned = box("RX 7900 XTX", "2x RTX 3090", pin=[{"stages": [{"cards": "a/0"}]}])
    assert [card.id for card in plan(pinned, **flags).idle] == ["a/1", "a/2"]


def test_a_slice_serves_alone_or_not_at_all():
    fleet = box("L40S", SLICE, SLICE)
    made = plan_from_document(plan_to_document(plan(fleet, **FLAGS)))
    assert made.fleet.cards == fleet.cards
    assert [card.id for card in made.idle] == ["a/1", "a/2"]
    assert "MIG slice" in made.idle[0].reason
    with pytest.raises(InfeasibleError, match="slice cannot join"):
        plan(box(SLICE, SLICE), **FLAGS)
    small = plan(box(SLICE, SLICE), **FLAGS | {"model": "Qwen/Qwen3-0.6B"})
    assert [len(replica.ranks) for replica in small.replicas] == [1, 1]


@pytest.mark.parametrize(
    ("card", "message"),
    [
        ("type: L4", "have no MIG"),
        ("type: V100-SXM-32GB", "have no MIG"),
        ("type: MI300X", "have no MIG"),
        ("type: cpu", "have no MIG"),
        ("type: H100, memory: 200 GiB", "more memory than the whole"),
    ],
)
def test_a_slice_that_cannot_exist(card, message):
    with pytest.raises(InputError, match=message):
        parse_fleet(f"hosts: [{{cards: [{{{card}, mig: true}}]}}]")
