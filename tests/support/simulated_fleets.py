"""Replicas placed without the solver, for the simulator's tests."""

from dataclasses import asdict, replace
from itertools import pairwise

from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.fleet_file.load import parse_fleet
from mixfleet.planner.models.sharding import split_stage
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.plan.placement import Limits, Memory, Rank, Replica, Stage
from mixfleet.planner.plan.schema import Plan, SolverSummary
from mixfleet.planner.search.capacity import CapacitySearch
from mixfleet.planner.simulator.sampling import FleetSample
from mixfleet.planner.simulator.simulate import simulate_sample
from mixfleet.planner.workload.workload import Slo

MODEL = load_model("Qwen/Qwen3-8B")  # 36 layers
ENGINE = load_engine("native")
NO_TARGETS = Slo()


def fleet_of(hosts, cards="2x L40S", bandwidth="10 Gbit/s"):
    """Hosts h-0, h-1 and so on."""
    return parse_fleet(
        f"network: {{bandwidth: {bandwidth}, latency: 1 ms}}\n"
        f"hosts: [{{name: h, count: {hosts}, cards: {cards}, link: pcie4}}]"
    )


def limits(sequences=16, batch=512, context=4096, kv=65536, microbatches=1):
    return Limits(sequences, batch, context, kv, microbatches)


def place(fleet, cards, limits):
    """One card a stage, with the layers cut evenly. Memory is not accounted: `limits` rule."""
    whole = asdict(split_stage(MODEL.architecture, [1])[0])
    cuts = [len(MODEL.architecture.layers) * i // len(cards) for i in range(len(cards) + 1)]
    ranks = [
        Rank(id=card, type=fleet.cards[card].type.name, memory=Memory(0, 0, 0, 0), **whole)
        for card in cards
    ]
    stages = tuple(
        Stage(dtype="bf16", weights="bf16", kv="bf16", layers=span, cards=(rank,))
        for rank, span in zip(ranks, pairwise(cuts), strict=True)
    )
    return Replica(name=cards[0], share=1, weights="bf16", kv="bf16", limits=limits, stages=stages)


def split(prefills, decodes):
    """Every prefill replica hands off to every decode replica."""
    names = tuple(replica.name for replica in decodes)
    return [
        *(
            replace(r, role="prefill", share=1 / len(prefills), hands_off_to=names)
            for r in prefills
        ),
        *(replace(r, role="decode", share=1 / len(decodes)) for r in decodes),
    ]


def layout_of(fleet, replicas):
    return FleetSample(fleet, MODEL.architecture, ENGINE, replicas)


def run_of(fleet, replicas, load, seed=0, targets=NO_TARGETS):
    return simulate_sample(layout_of(fleet, replicas), load, seed, targets)


def plan_of(fleet, replicas, workload, targets=NO_TARGETS, guess=10):
    search = CapacitySearch(layout_of(fleet, replicas), workload, targets, guess)
    prediction = search.confirmed(search.estimate)
    return Plan(
        model=MODEL,
        engine=ENGINE,
        fleet=fleet,
        workload=workload,
        targets=targets,
        replicas=prediction.replicas,
        idle=(),
        predicted=prediction.predicted,
        solver=SolverSummary(0, 0, 0, ""),
    )
