"""What each change to the options or the fleet would gain, and whether to tune or to buy."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from mixfleet.common.errors import InfeasibleError
from mixfleet.hardware_profiles.fleet import Fleet, Host, Link
from mixfleet.planner.models.formats import FLOAT_FORMATS
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.plan.placement import NGRAM
from mixfleet.planner.plan.schema import Advice, WhatIf
from mixfleet.planner.servable import runs_formats
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.solver import ROLES, Solver

_NETWORK_FACTOR = 4
_NOISE = 0.01  # gains below this are within the search's own gap


def host_kinds(fleet: Fleet) -> dict[str, Host]:
    """One host for each set of cards, under a label such as "4x L40S"."""
    kinds: dict[str, Host] = {}
    for host in fleet.hosts:
        cards = Counter(card.type.name for card in host.cards)
        kinds.setdefault(" + ".join(f"{n}x {name}" for name, n in sorted(cards.items())), host)
    return dict(sorted(kinds.items()))


def with_more_hosts(fleet: Fleet, like: Host, count: int) -> Fleet:
    # No name in a fleet file can have a slash, so these are new.
    names = (f"{like.name}/copy-{index}" for index in range(count))
    cards = {name: tuple(replace(c, id=f"{name}/{c.index}") for c in like.cards) for name in names}
    copies = (replace(like, name=name, cards=own) for name, own in cards.items())
    return replace(fleet, hosts=(*fleet.hosts, *copies))


def with_whole_pins(fleet: Fleet) -> Fleet:
    """The fleet, with every pinned replica serving both phases."""
    return replace(fleet, pins=tuple(replace(pin, role="both") for pin in fleet.pins))


def with_faster_network(fleet: Fleet, factor: float) -> Fleet:
    def faster(link: Link) -> Link:
        return replace(link, bandwidth_bytes_s=link.bandwidth_bytes_s * factor)

    return replace(
        fleet,
        hosts=tuple(replace(host, nic=faster(host.nic)) for host in fleet.hosts),
        zone_links=tuple(replace(zones, link=faster(zones.link)) for zones in fleet.zone_links),
    )


class _Variation(NamedTuple):
    name: str
    kind: Literal["tuning", "hardware"]
    options: PlanOptions
    price_per_hour: float | None = None


def advise(options: PlanOptions) -> Advice:
    """Solves each variation by itself, for its gain in the most that the whole fleet can serve."""
    present = _rate(options)
    # Every variation only widens the choice, so the present plan is always still open.
    what_ifs = [
        WhatIf(name, kind, max(_rate(varied) / present - 1, 0), price_per_hour)
        for name, kind, varied, price_per_hour in _variations(options)
    ]
    what_ifs.sort(key=lambda what_if: -what_if.gain)
    if options.objective != "throughput":
        base = f"the most that the whole fleet could serve, {present:.3g} requests/s"
        scope = f"These gains are in {base}, and not in this plan's {options.objective}."
        return Advice(tuple(what_ifs), scope)
    return Advice(tuple(what_ifs), _verdict(what_ifs))


def _rate(options: PlanOptions) -> float:
    if not (placement := Solver(options).solve(ROLES[options.disaggregate], Effort.FULL)):
        raise InfeasibleError(f"A what-if lost its placement: the solver {placement.status.value}.")
    return placement.rate


def _variations(options: PlanOptions) -> Iterator[_Variation]:
    model, sixteen_bit = options.model.architecture, (None, *FLOAT_FORMATS)
    kv = [name for name in ("fp8",) if runs_formats(options, kv=name)]
    weights = [name for name in ("fp8", "w8a8") if runs_formats(options, weights=name)]
    if kv and all(name in sixteen_bit for name in options.kv) and not model.kv_format:
        yield _Variation("8-bit KV", "tuning", replace(options, kv=(*options.kv, *kv)))
    if weights and all(name in sixteen_bit for name in options.weights) and not model.quantization:
        wider = replace(options, weights=(*options.weights, *weights))
        yield _Variation("8-bit weights", "tuning", wider)
    if not options.speculate:
        name = f"n-gram speculation at {options.acceptance_of(NGRAM):g} acceptance"
        yield _Variation(name, "tuning", replace(options, speculate=NGRAM))
    if options.objective != "throughput":  # such a plan may not even use the cards that there are
        return
    if len(options.fleet.hosts) > 1:
        faster = with_faster_network(options.fleet, _NETWORK_FACTOR)
        name = f"a network {_NETWORK_FACTOR} times as fast"
        yield _Variation(name, "hardware", replace(options, fleet=faster))
    for label, host in host_kinds(options.fleet).items():
        prices = [card.price_per_hour for card in host.cards]
        price = None if None in prices else sum(filter(None, prices))
        larger = replace(options, fleet=with_more_hosts(options.fleet, host, 1))
        yield _Variation(f"one more host with {label}", "hardware", larger, price)


def _verdict(what_ifs: list[WhatIf]) -> str:
    useful = [what_if for what_if in what_ifs if what_if.gain >= _NOISE]
    tuning = next((what_if for what_if in useful if what_if.kind == "tuning"), None)
    purchases = [what_if for what_if in useful if what_if.kind == "hardware"]
    if not tuning and not purchases:
        return "No single move gains 1%. More throughput takes more hosts, in proportion."
    if tuning and (not purchases or tuning.gain >= purchases[0].gain / 2):
        most = f"{purchases[0].gain:+.0%}" if purchases else "under 1%"
        return (
            f"The next dollar belongs in tuning: {tuning.move} gives {tuning.gain:+.0%} on the "
            f"cards that you have, for nothing. The best purchase gives {most}."
        )
    priced = [what_if for what_if in purchases if what_if.extra_price_per_hour]
    best = max(priced, key=lambda w: w.gain / (w.extra_price_per_hour or 1), default=purchases[0])
    left = f"{tuning.gain:+.0%} at most" if tuning else "under 1%"
    return (
        f"The next dollar belongs in hardware: {best.move} gives {best.gain:+.0%}, "
        f"and tuning gives {left}."
    )
