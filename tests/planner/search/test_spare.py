"""What plans have left when hosts are lost, and the hosts that they would need."""

import re
from itertools import combinations
from random import Random

import pytest

import mixfleet
from mixfleet import InfeasibleError, InputError
from mixfleet.planner.plan.losses import worst_losses

pytestmark = pytest.mark.simulation_effort(0.2)

FLAGS = {"model": "Qwen/Qwen3-14B", "input_tokens": 400, "output_tokens": 40, "ttft": "3s"}
# The model needs two of the small cards, so a host of three has one left over.
UNEVEN = [
    {"name": "a", "cards": "3x A10"},
    {"name": "b", "cards": "A10", "count": 3},
    {"name": "c", "cards": "L40S"},
]


def plan(hosts, **flags):
    return mixfleet.plan({"hosts": hosts}, **FLAGS | flags)


def holds(made, *lost, times=1.0):
    run = mixfleet.simulate(made, without=lost, rate=times * made.predicted.requests_per_s, seed=5)
    return run.stable and run.targets_met


@pytest.mark.parametrize("seed", range(20))
def test_the_worst_loss_is_the_worst_of_all(seed):
    rng, names = Random(seed), "abcdefg"
    hosts = [set(rng.sample(names, rng.randint(1, 3))) for _ in range(rng.randint(1, 8))]
    weights, count = [rng.random() for _ in hosts], rng.randint(1, 3)

    def taken(lost):
        return sum(weight for own, weight in zip(hosts, weights, strict=True) if own & set(lost))

    worst = worst_losses(hosts, weights, count)[0]
    assert len(worst.hosts) <= count
    assert taken(worst.hosts) == pytest.approx(max(map(taken, combinations(names, count))))


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.simulation_effort(1)
def test_a_surviving_plan_meets_its_targets_without_any_hosts_in_turn(count):
    made = plan(UNEVEN, survive=count)
    assert all(holds(made, *lost) for lost in combinations(made.fleet.hosts_by_name, count))
    assert not holds(made, *made.worst_loss.hosts, times=1.5)
    assert made.worst_loss.intact_requests_per_s > 1.3 * made.predicted.requests_per_s
    assert made.solver.objective <= made.solver.bound
    assert all(
        each.requests_per_s <= made.predicted.requests_per_s for each in made.baselines.values()
    )


def test_pipelines_do_not_all_hang_on_one_host():
    """The best plan gives every pipeline a stage on the fast host."""
    hosts = [{"name": "hub", "cards": "3x A10"}, {"name": "leaf", "cards": "RTX 3060", "count": 5}]
    pins = [{"stages": [{"cards": f"hub/{n}"}, {"cards": f"leaf-{n}/0"}]} for n in range(3)]
    flags = FLAGS | {"tpot": "none", "ttft": None, "weights": "int8"}
    hung = mixfleet.plan({"hosts": [hosts[0], hosts[1] | {"count": 3}], "pin": pins}, **flags)
    assert (hung.worst_loss.hosts, hung.worst_loss.requests_per_s) == (("hub",), 0)
    with pytest.raises(InfeasibleError, match=r"No replica .* is left without hub"):
        mixfleet.simulate(hung, without="hub")
    spread = mixfleet.plan({"hosts": hosts}, survive=1, **flags)
    assert any("hub" not in replica.hosts for replica in spread.replicas)


def test_every_plan_says_what_its_worst_host_leaves():
    made = plan(
        [{"name": "one", "cards": "2x L40S"}, {"name": "two", "cards": "L40S"}],
        disaggregate="never",
    )
    loss = made.worst_loss
    assert loss.hosts == ("one",) and not loss.simulated
    share = loss.requests_per_s / made.predicted.requests_per_s
    assert holds(made, "one", times=0.9 * share) and not holds(made, "one", times=1.5 * share)
    with pytest.raises(InputError, match="Did you mean 'one'"):
        mixfleet.simulate(made, without="onr")


def test_a_split_plan_that_loses_a_phase_serves_both_on_the_rest():
    made = plan([{"name": "h", "cards": "L40S", "count": 2}], disaggregate="always")
    assert made.worst_loss.simulated and made.worst_loss.requests_per_s > 0
    share = made.worst_loss.requests_per_s / made.predicted.requests_per_s
    assert holds(made, *made.worst_loss.hosts, times=0.9 * share)


def test_the_cheapest_surviving_plan_has_a_spare():
    made = plan([{"cards": "L40S", "count": 4}], objective="cost", rate=1, survive=1)
    assert len(made.replicas) == 2


def test_what_cannot_survive_is_refused_with_the_reason():
    with pytest.raises(InputError, match="needs at least 2 hosts"):
        plan([{"cards": "2x L40S"}], survive=1)
    with pytest.raises(InputError, match="keeps prefill and decode together"):
        plan(UNEVEN, survive=1, disaggregate="always")
    with pytest.raises(InfeasibleError, match="make room:\n  2 more hosts with 1x A10"):
        plan([{"cards": "A10", "count": 2}], survive=1)


@pytest.mark.slow
def test_a_rate_beyond_the_fleet_names_the_cheapest_and_the_fewest_hosts():
    hosts = [
        {"name": "fast", "cards": [{"type": "L40S", "count": 2, "price": 5}]},
        {"name": "cheap", "cards": [{"type": "A10", "count": 2, "price": 0.5}]},
    ]
    goal = {"objective": "cost", "rate": round(2 * plan(hosts).predicted.requests_per_s)}
    with pytest.raises(InfeasibleError) as refusal:
        plan(hosts, **goal)
    with pytest.raises(InfeasibleError, match="more hosts with 2x A10"):
        plan(hosts, rate=goal["rate"])
    offers = re.findall(
        r"(\d+) more hosts? with 2x (\w+), for \$([\d.]+) an hour", str(refusal.value)
    )
    assert [(card, float(price) / int(n)) for n, card, price in offers] == [
        ("A10", 1),
        ("L40S", 10),
    ]
    for (count, _, _), like in zip(offers, reversed(hosts), strict=True):
        enough, fewer = (
            [*hosts, *(like | {"name": f"new{index}"} for index in range(n))]
            for n in (int(count), int(count) - 1)
        )
        assert (
            plan(fewer).predicted.requests_per_s
            < goal["rate"]
            <= plan(enough).predicted.requests_per_s
        )
