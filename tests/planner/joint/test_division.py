"""The joint solver against every way to give a small fleet's cards to the models."""

from functools import cache
from itertools import product
from random import Random

import pytest
from small_fleets import DENSE, LENGTHS, random_document, write_model

import mixfleet
from mixfleet.planner.joint.division import JointSolver
from mixfleet.planner.joint.options import make_joint_options
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.solver import Solver

pytestmark = pytest.mark.simulation_effort(0.2)

FLAGS = LENGTHS | {"tpot": "none", "disaggregate": "never"}


def request(folder, seed, cards=4, models=2, nics=("100 Gbit/s",)):
    rng, document = Random(seed), random_document(seed, cards, nics=nics)
    document["models"] = [
        {
            "name": f"m{index}",
            "model": write_model(folder / f"m{index}", DENSE, num_hidden_layers=rng.choice([2, 4])),
            "rate": rng.choice([0.001, 1, 3, 20]),
        }
        for index in range(models)
    ]
    return make_joint_options(mixfleet.load_fleet(document), FLAGS)


def divisions(options, *, whole_hosts=False):
    """Each way to deal the cards, as its headroom by each model's own exhaustive search."""
    fleet, names = options.fleet, list(options.models)
    lots = (
        [[c.id for c in h.cards] for h in fleet.hosts]
        if whole_hosts
        else [[c] for c in fleet.cards]
    )

    @cache
    def headroom(name, cards):
        own = options.models[name]
        return Solver(own, cards).solve(["both"], Effort.FULL).rate / own.rate if cards else 0.0

    for owners in product([*names, None], repeat=len(lots)):
        cards = {
            n: [c for o, lot in zip(owners, lots, strict=True) if o == n for c in lot]
            for n in names
        }
        yield min(headroom(n, frozenset(cards[n])) for n in names), sum(map(len, cards.values()))


@pytest.mark.parametrize(("seed", "models"), [(0, 2), (1, 2), (2, 2), (3, 2), (4, 3), (5, 3)])
def test_the_division_equals_a_brute_force(tmp_path, seed, models):
    options = request(tmp_path, seed, models=models)
    every, solver = list(divisions(options)), JointSolver(options)
    best = max(headroom for headroom, _ in every)
    found = solver.divide(options.rates, Effort.PROVEN)
    assert best > 0 and found.headroom == pytest.approx(best, rel=2e-3)
    assert found.bound >= best * (1 - 2e-3)

    by_hosts = max(headroom for headroom, _ in divisions(options, whole_hosts=True))
    found = solver.divide(options.rates, Effort.FULL, whole_hosts=True)
    assert found.headroom == pytest.approx(by_hosts, rel=2e-3)
    hosts = [{options.fleet.cards[card].host for card in own} for own in found.cards.values()]
    assert sum(map(len, hosts)) == len(set().union(*hosts))

    rates = {name: 0.4 * best * rate for name, rate in options.rates.items()}
    fewest = min(cards for headroom, cards in every if headroom >= 0.4 * best)
    cheapest = solver.divide(rates, Effort.FULL, cheapest=True)
    assert sum(map(len, cheapest.cards.values())) == fewest


def test_models_that_cross_one_nic_share_its_bandwidth(tmp_path):
    """Each model needs a card of both hosts, and the network is all that limits it."""
    card = {"memory": "2200 MiB", "bandwidth": "400 GB/s", "tflops": {"bf16": 30}}
    model = write_model(tmp_path / "model", num_hidden_layers=8)
    pipeline = [{"stages": [{"cards": f"{host}/{index}"} for host in "ab"]} for index in range(2)]
    document = {
        "card_types": {"small": card},
        "network": {"bandwidth": "20 Mbit/s"},
        "hosts": [{"name": name, "cards": "2x small"} for name in "ab"],
        "models": [{"name": n, "model": model, "rate": rate} for n, rate in (("x", 1), ("y", 1))],
        "pin": [pin | {"model": name} for pin, name in zip(pipeline, "xy", strict=True)],
    }
    options = make_joint_options(mixfleet.load_fleet(document), FLAGS)
    alone = Solver(options.models["x"], {"a/0", "b/0"}).pins_alone().rate
    division = JointSolver(options).divide(options.rates, Effort.FULL)
    assert division.headroom == pytest.approx(alone / 2, rel=0.01)
    for own in division.options_of(options).values():
        assert [host.nic.bandwidth_bytes_s for host in own.fleet.hosts] == [1.25e6, 1.25e6]


def test_a_model_with_next_to_no_requests_still_gets_a_replica(tmp_path):
    options = request(tmp_path, 0)
    division = JointSolver(options).divide({"m0": 1e-6, "m1": 1e5}, Effort.FULL)
    assert division and all(division.cards.values())
