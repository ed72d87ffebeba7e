"""What must hold for any fleet. Seeded, and without simulation so that many fleets are quick."""

from collections import Counter
from random import Random

import numpy as np
import pytest
from small_fleets import DENSE, EXPERTS, LENGTHS, random_document, random_fleet, write_model

from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document, parse_fleet
from mixfleet.planner.cost.stage import StageCost
from mixfleet.planner.explain.what_if import with_faster_network, with_more_hosts
from mixfleet.planner.models.reader import read_architecture
from mixfleet.planner.models.sharding import apportion, split_stage
from mixfleet.planner.options import make_options
from mixfleet.planner.solver.baselines import CANNOT_RUN
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.solver import ROLES, Solver

pytestmark = [pytest.mark.slow, pytest.mark.simulation_effort(0.2)]


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path, num_hidden_layers=12)


def solve(fleet, model, **flags):
    options = make_options(fleet, {"model": model, **LENGTHS, **flags})
    return Solver(options).solve(ROLES[options.disaggregate], Effort.PROVEN)


@pytest.mark.parametrize("seed", range(12))
def test_layers_and_cards_are_placed_once_and_within_memory(seed, tmp_path):
    rng = Random(seed)
    nics = ("1 Gbit/s", "10 Gbit/s", "100 Gbit/s")
    fleet = random_fleet(seed, rng.randint(5, 14), zones=rng.randint(1, 2), nics=nics)
    model = write_model(tmp_path, rng.choice([DENSE, EXPERTS]), num_hidden_layers=11)
    options = [{}, {"tpot": 0.08, "ttft": 1}, {"weights": "bf16,int8", "kv": "fp8"}]
    placement = solve(fleet, model, **rng.choice(options))

    used = Counter(rank.id for replica in placement.replicas for rank in replica.ranks)
    assert max(used.values()) == 1
    for replica in placement.replicas:
        assert [n for stage in replica.stages for n in range(*stage.layers)] == list(range(11))
        for stage in replica.stages:
            assert len({fleet.cards[rank.id].host for rank in stage.cards}) == 1
            assert [head for rank in stage.cards for head in range(*rank.heads)] == list(range(16))
        for rank in replica.ranks:
            assert rank.memory.used_bytes <= rank.memory.usable_bytes
            assert rank.memory.usable_bytes <= fleet.cards[rank.id].free_bytes
    arriving = [replica.share for replica in placement.replicas if replica.role != "decode"]
    assert sum(arriving) == pytest.approx(1)
    assert placement.rate <= placement.solution.bound * (1 + 1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_host_names_and_order_change_no_figure(seed, model):
    document = random_document(seed, cards=10)
    first = solve(fleet_from_document(document), model)
    Random(seed).shuffle(document["hosts"])
    for index, host in enumerate(document["hosts"]):
        host["name"] = f"renamed{9 - index}"
    second = solve(fleet_from_document(document), model)
    assert (first.rate, first.solution.bound) == (second.rate, second.solution.bound)
    assert [r.limits for r in first.replicas] == [r.limits for r in second.replicas]


@pytest.mark.parametrize("seed", range(2))
def test_the_last_bit_of_a_stage_time_changes_no_plan(seed, model, monkeypatch):
    """That bit depends on the processor's vector instructions."""
    fleet, rng = random_fleet(seed, cards=10), np.random.default_rng(seed)
    first = solve(fleet, model, tpot=0.08)

    def nudged(method):
        def timed(*args, **keywords):
            seconds = method(*args, **keywords)
            return np.nextafter(seconds, seconds * rng.choice([0, 2], np.shape(seconds)))

        return timed

    for name in ("layer_s", "fixed_s"):
        monkeypatch.setattr(StageCost, name, nudged(getattr(StageCost, name)))
    second = solve(fleet, model, tpot=0.08)
    assert (first.rate, first.replicas) == (second.rate, second.replicas)


@pytest.mark.parametrize("seed", range(4))
def test_more_hardware_loses_no_more_than_the_gap(seed, model):
    fleet = random_fleet(seed, cards=7, nics=("1 Gbit/s", "10 Gbit/s"))
    before = solve(fleet, model)
    for better in (with_more_hosts(fleet, fleet.hosts[0], 1), with_faster_network(fleet, 3)):
        after = solve(better, model)
        assert after.solution.bound >= before.rate
        assert after.rate >= 0.99 * before.rate


@pytest.mark.parametrize("seed", range(4))
def test_the_search_starts_from_its_baselines(seed, model):
    solver = Solver(make_options(random_fleet(seed, cards=9), {"model": model, **LENGTHS}))
    baselines = [*filter(None, map(solver.baseline, CANNOT_RUN))]
    best = solver.solve(["both"], Effort.FULL, starts=baselines)
    assert best.rate >= max(baseline.rate for baseline in baselines) * (1 - 1e-3)


def test_counts_that_no_real_hosts_allow_are_not_chosen():
    """Six cards would make three pairs, but two hosts of three hold only two."""
    fleet = parse_fleet("hosts: [{name: h, count: 2, cards: 3x L40S}]")
    solver = Solver(make_options(fleet, {"model": "Qwen/Qwen3-32B"}))
    obvious = solver.baseline("obvious")
    assert [[rank.id for rank in r.ranks] for r in obvious.replicas] == [
        ["h-0/0", "h-0/1"],
        ["h-1/0", "h-1/1"],
    ]


def test_tensor_parallelism_keeps_to_the_bridged_pairs():
    fleet = parse_fleet("""
hosts:
  - name: h
    cards: 4x A100-PCIe-40GB
    link: {bandwidth: 1 GB/s, latency: 50 us}
    topology: [{cards: [0, 2], link: nvlink}, {cards: [1, 3], link: nvlink}]
""")
    flags = {"model": "Qwen/Qwen3-32B", "tpot": "40ms"}
    placement = Solver(make_options(fleet, flags)).solve(["both"], Effort.FULL)
    stages = {
        tuple(r.id for r in s.cards) for replica in placement.replicas for s in replica.stages
    }
    assert stages == {("h/0", "h/2"), ("h/1", "h/3")}


def test_cards_measured_nearly_alike_share_a_class():
    measured = [f"{{type: L40S, measured: {{bandwidth: {n} GB/s}}}}" for n in (850, 860, 700)]
    fleet = parse_fleet("hosts:\n" + "".join(f"  - cards: [{card}]\n" for card in measured))
    classes = Solver(make_options(fleet, {"model": "Qwen/Qwen3-8B"})).inventory.classes
    found = [(host.slots[0].type.bandwidth_bytes_s, len(host.hosts)) for host in classes]
    assert found == [(850e9, 2), (700e9, 1)]


@pytest.mark.parametrize("seed", range(20))
def test_any_number_of_ranks_shares_every_axis(seed):
    rng = Random(seed)
    kv_heads = rng.choice([1, 2, 3, 8])
    heads = kv_heads * rng.choice([1, 3, 4])
    changes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 64}
    model = read_architecture(DENSE | changes, "test")
    shards = split_stage(model, [rng.uniform(1, 9) for _ in range(rng.randint(1, heads))])
    for axis, total in (("heads", heads), ("mlp", model.mlp_width), ("vocab", model.vocab)):
        assert [n for shard in shards for n in range(*getattr(shard, axis))] == list(range(total))
    for shard in shards:
        read = {head * kv_heads // heads for head in range(*shard.heads)}
        assert read == set(range(*shard.kv_heads)) != set()


def test_apportion_follows_the_weights_and_starves_nobody():
    assert apportion(8, [3, 1]) == [6, 2]
    assert apportion(8, [1, 1, 1]) == [3, 3, 2]
    assert apportion(4, [100, 1, 1]) == [2, 1, 1]
