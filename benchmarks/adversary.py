"""Tries to beat the solver by hand, on seeded fleets and workloads.

    python benchmarks/adversary.py [--seeds FIRST END] [--tries N]

The adversary changes the plan's cuts, TP degrees, roles and limits, or deals the cards anew. It
gives each layout as pins, and climbs from any that the simulator rates higher. Rates are simulated.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from seeded_fleets import seeded_fleet

import mixfleet
from mixfleet.common.processes import in_parallel
from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document
from mixfleet.planner.options import make_options
from mixfleet.planner.planning import plan_for

TOLERATED = 0.03
DRAWS_A_TRY = 8  # most random layouts do not fit, which is quick to find out
Pin = dict[str, Any]


def pins_of(plan: mixfleet.Plan) -> list[Pin]:
    """The plan's replicas, as a fleet file would pin them."""
    return [
        {
            "role": replica.role,
            "stages": [
                {"cards": [rank.id for rank in s.cards], "layers": s.layers[1] - s.layers[0]}
                for s in replica.stages
            ],
            "limits": {
                name: getattr(replica.limits, name)
                for name in ("max_batch_tokens", "max_sequences", "microbatches")
            },
        }
        for replica in plan.replicas
    ]


def cards_of(*pins: Pin) -> list[str]:
    return [card for pin in pins for stage in pin["stages"] for card in stage["cards"]]


def pipeline(cards: list[str], rng: Random, role: str = "both") -> Pin:
    """A pin of these cards at a random TP degree, with its layers and limits left to the solver."""
    by_host, degree = defaultdict(list), rng.choice([1, 1, 2, 2, 4])
    for card in cards:
        by_host[card.partition("/")[0]].append(card)
    hosts = rng.sample(list(by_host.values()), len(by_host))
    stages = [own[at : at + degree] for own in hosts for at in range(0, len(own), degree)]
    return {"role": role, "stages": [{"cards": stage} for stage in stages]}


def scale_limits(pins: list[Pin], rng: Random) -> None:
    tokens, sequences = 2 ** rng.gauss(0, 0.45), 2 ** rng.gauss(0.1, 0.35)
    for pin in rng.choice([pins, [rng.choice(pins)]]):
        for name, factor in (("max_batch_tokens", tokens), ("max_sequences", sequences)):
            pin["limits"][name] = max(1, round(pin["limits"][name] * factor))


def move_a_cut(pins: list[Pin], rng: Random) -> None:
    pin = rng.choice(pins)
    giver, taker, layers = rng.choice(pin["stages"]), rng.choice(pin["stages"]), rng.randint(1, 2)
    giver["layers"] -= layers
    taker["layers"] += layers
    if rng.random() < 0.5:
        del pin["limits"]


def change_tp(pins: list[Pin], rng: Random) -> None:
    pin = pins.pop(rng.randrange(len(pins)))
    pins.append(pipeline(cards_of(pin), rng, pin["role"]))


def change_roles(pins: list[Pin], rng: Random) -> None:
    roles = rng.choice([["both"], ["prefill", "decode"], ["both", "prefill", "decode"]])
    for pin in pins:
        if (role := rng.choice(roles)) != pin["role"]:
            pin |= {"role": role, "stages": [{"cards": s["cards"]} for s in pin["stages"]]}
            del pin["limits"]


def regroup(pins: list[Pin], rng: Random) -> None:
    """Joins up to two replicas, and divides their cards into one or two."""
    taken = [pins.pop(rng.randrange(len(pins))) for _ in range(min(len(pins), rng.randint(1, 2)))]
    cards = cards_of(*taken)
    cut = rng.randint(1, len(cards))
    pins += [pipeline(part, rng, taken[0]["role"]) for part in (cards[:cut], cards[cut:]) if part]


def deal(pins: list[Pin], rng: Random) -> None:
    cards = sorted(cards_of(*pins))
    cuts = sorted({0, len(cards), *(rng.randrange(len(cards)) for _ in range(rng.randint(0, 3)))})
    pins[:] = [pipeline(cards[a:b], rng) for a, b in pairwise(cuts)]


CHANGES: list[Callable[[list[Pin], Random], None]] = [
    scale_limits, move_a_cut, change_tp, change_roles, scale_limits, regroup, deal,
]  # fmt: skip


def planned(document: dict[str, Any], pins: list[Pin], like: mixfleet.Plan) -> mixfleet.Plan | None:
    """The plan with these pins, under the same targets. The solver places any other cards."""
    try:
        fleet = fleet_from_document(document | {"pin": pins})
        options = make_options(fleet, {"tpot": like.targets.tpot_s or "none"})
        return plan_for(replace(options, compare=False))
    except (mixfleet.InputError, mixfleet.InfeasibleError):
        return None


def rivals(
    document: dict[str, Any], plan: mixfleet.Plan, rng: Random, tries: int
) -> Iterator[tuple[str, mixfleet.Plan]]:
    """Layouts that run, each with the change that made it from the best so far."""
    best, seen = plan, [pins_of(plan)]
    for attempt in range(tries):
        change = CHANGES[attempt % len(CHANGES)]
        for _ in range(DRAWS_A_TRY):
            change(pins := pins_of(best), rng)
            if pins in seen:
                continue
            seen.append(deepcopy(pins))
            if rival := planned(document, pins, plan):
                yield change.__name__.replace("_", " "), rival
                best = max(best, rival, key=lambda each: each.predicted.requests_per_s)
                break


@dataclass(frozen=True)
class Contest:
    seed: int
    setting: str
    rate: float  # the plan's
    tried: int
    gain: float  # of the best rival over the plan
    change: str  # the last that led to it
    simplified: float  # what the plan gave up for fewer stages across hosts, by the solver's rates
    most_of_bound: float  # that the solver's rate for any rival reached
    most_simulated_of_bound: float


def contest(seed: int, scratch: Path, tries: int) -> Contest | None:
    """The outcome on one seeded fleet, or None if it has no plan or no other layout runs."""
    document = seeded_fleet(seed, scratch)
    try:
        plan = mixfleet.plan(fleet_from_document(document))
    except mixfleet.InfeasibleError:
        return None
    if not (found := list(rivals(document, plan, Random(seed), tries))):
        return None
    change, best = max(found, key=lambda pair: pair[1].predicted.requests_per_s)
    workload, solver, rate = plan.workload, plan.solver, plan.predicted.requests_per_s
    setting = f"{len(plan.fleet.cards)} cards, {plan.engine.name}, {workload.input_tokens:,.0f} in"
    return Contest(
        seed,
        setting,
        rate,
        tried=len(found),
        gain=best.predicted.requests_per_s / rate - 1,
        change=change,
        simplified=1 - solver.objective / solver.best,
        most_of_bound=max(rival.solver.objective for _, rival in found) / solver.bound,
        most_simulated_of_bound=max(rate, best.predicted.requests_per_s) / solver.bound,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs=2, default=(100, 150), metavar=("FIRST", "END"))
    parser.add_argument("--tries", type=int, default=14, help="layouts that run, for each fleet")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        calls = [partial(contest, s, Path(folder), options.tries) for s in range(*options.seeds)]
        contests = list(filter(None, in_parallel(calls)))

    beaten = [each for each in contests if each.gain > TOLERATED]
    print(
        f"{len(contests)} fleets with a plan, and {sum(c.tried for c in contests)} rivals that ran."
    )
    print(f"The best rival gains {median(each.gain for each in contests):+.1%} at the median.")
    print(f"Rivals reach {max(each.most_of_bound for each in contests):.1%} of the bound at most,")
    print(f"and {max(each.most_simulated_of_bound for each in contests):.1%} when simulated.")
    print(f"{len(beaten)} plans are beaten by more than {TOLERATED:.0%}.\n")
    print("| Seed | Fleet | Requests/s | Beaten by | Last change | Given up for fewer stages |")
    print("|---" * 6 + "|")
    for each in beaten:
        figures = f"{each.rate:.3g} | {each.gain:.1%} | {each.change} | {each.simplified:.1%}"
        print(f"| {each.seed} | {each.setting} | {figures} |")


if __name__ == "__main__":
    main()
