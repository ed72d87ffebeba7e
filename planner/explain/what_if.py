"""What each change to the options or the fleet would gain, and whether to tune or to buy."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

from mixfleet.common.processes import in_parallel
from mixfleet.hardware_profiles.fleet import Fleet, Host, Link
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.explain.flags import flags_of, format_list
from mixfleet.planner.models.formats import FLOAT_FORMATS
from mixfleet.planner.models.reader import read_architecture
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.plan.placement import NGRAM
from mixfleet.planner.plan.schema import Advice, WhatIf
from mixfleet.planner.servable import engine_refusal

log = logging.getLogger(__name__)

_NETWORK_FACTOR = 4
_MORE_OFFLOAD_GIB = 64  # for each card
_NOISE = 0.01  # gains below this are within the search's own gap
# What the config of a quantized checkpoint usually says.
_PUBLISHED: dict[str, dict[str, object]] = {
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True},
    "int8": {"quant_method": "gptq", "bits": 8, "group_size": 128, "sym": True},
    "w8a8": {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head"],
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": {"num_bits": 8, "type": "int", "strategy": "channel"},
                "input_activations": {"num_bits": 8, "type": "int", "strategy": "token"},
            }
        },
    },
}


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


def with_more_kv_offload(fleet: Fleet, bytes_per_card: int) -> Fleet:
    hosts = (
        replace(host, kv_offload_bytes=host.kv_offload_bytes + bytes_per_card * len(host.cards))
        for host in fleet.hosts
    )
    return replace(fleet, hosts=tuple(hosts))


def with_checkpoint_in(options: PlanOptions, weights: str) -> PlanOptions:
    """The options, for a checkpoint of the same model that is published in this format."""
    model = options.model
    config = {**model.config, "quantization_config": _PUBLISHED[weights]}
    architecture = read_architecture(config, model.source)
    published = replace(model, architecture=architecture, config=config, stored=None)
    return replace(options, model=published, weights=(None,))


class _Variation(NamedTuple):
    name: str
    kind: Literal["tuning", "hardware"]
    options: PlanOptions
    price_per_hour: float | None = None
    flags: Mapping[str, str] = {}
    costs_quality: bool = False


def _quantized(name: str, options: PlanOptions, **flags: str) -> _Variation:
    return _Variation(name, "tuning", options, flags=flags, costs_quality=True)


def advise(
    options: PlanOptions, most_held: Callable[[PlanOptions], float], present: float | None
) -> Advice:
    """Plans each variation by itself, for its gain in the most that the whole fleet can serve.

    `most_held` plans for throughput, and `present` is what it gives now, if that is known.
    """

    def planned(varied: PlanOptions) -> float:
        return most_held(replace(varied, objective="throughput", rate=None, compare=False))

    variations, present, what_ifs = list(_variations(options)), present or planned(options), []
    log.info("Planning %d changes, for advice", len(variations))
    rates = in_parallel([partial(planned, each.options) for each in variations])
    for each, rate in zip(variations, rates, strict=True):
        log.info("  planned with %s", each.name)
        gain = max(rate / present - 1, 0)  # the present plan is always still open
        price, flags = each.price_per_hour, dict(each.flags)
        what_ifs.append(WhatIf(each.name, each.kind, gain, price, flags, each.costs_quality))
    what_ifs.sort(key=lambda what_if: -what_if.gain)
    if options.objective != "throughput":
        verdict = verdict_on_capacity(what_ifs, options.objective)
    else:
        verdict = _verdict(what_ifs)
    return Advice(tuple(what_ifs), verdict, flags_of(options))


def _variations(options: PlanOptions) -> Iterator[_Variation]:
    model, sixteen_bit = options.model.architecture, (None, *FLOAT_FORMATS)
    wide_kv = all(name in sixteen_bit for name in options.kv) and not model.kv_format
    if wide_kv and not engine_refusal(replace(options, kv=("fp8",))):
        kv = (*options.kv, "fp8")
        yield _quantized("8-bit KV", replace(options, kv=kv), kv=format_list(kv, options))
    if all(name in sixteen_bit for name in options.weights) and not model.quantization:
        yield from _eight_bit_weights(options)
    drafting = replace(options, speculate=NGRAM)
    if not options.speculate and not engine_refusal(drafting):
        name = f"n-gram speculation at {options.acceptance_of(NGRAM):g} acceptance"
        yield _Variation(name, "tuning", drafting, flags={"speculate": NGRAM})
    engine = capabilities_of(options.engine)
    offloads = not all(map(engine.kv_offload_refusal, options.card_types))
    if options.workload.reuses_prefixes and offloads:
        roomier = with_more_kv_offload(options.fleet, _MORE_OFFLOAD_GIB * 2**30)
        name = f"{_MORE_OFFLOAD_GIB} GiB more host memory for each card, as kv_offload"
        yield _Variation(name, "hardware", replace(options, fleet=roomier))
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


def _eight_bit_weights(options: PlanOptions) -> Iterator[_Variation]:
    """Those that the engine makes as it loads, and W8A8 from a checkpoint if it cannot make it."""
    made = [w for w in ("fp8", "w8a8") if not engine_refusal(replace(options, weights=(w,)))]
    if made:
        wider = replace(options, weights=(*options.weights, *made))
        yield _quantized("8-bit weights", wider, weights=format_list(wider.weights, options))
    if "w8a8" not in made and not options.fleet.pins:
        published = with_checkpoint_in(options, "w8a8")
        if not engine_refusal(published):
            name = "a checkpoint already quantized to W8A8"
            yield _quantized(name, published, model="W8A8_CHECKPOINT")


def verdict_on_capacity(what_ifs: list[WhatIf], objective: str) -> str:
    """For a plan whose objective is not the throughput that the gains are in."""
    if not what_ifs or (best := what_ifs[0]).gain < _NOISE:
        return "No single move lets the fleet serve 1% more."
    cost = ", at some cost in the quality of answers" if best.costs_quality else ""
    return (
        f"Try {best.move} first: the whole fleet could serve {best.gain:.0%} more{cost}. That "
        f"gain is in capacity, and not in this plan's {objective}, which a new plan would show."
    )


def _verdict(what_ifs: list[WhatIf]) -> str:
    useful = [what_if for what_if in what_ifs if what_if.gain >= _NOISE]
    tuning = next((what_if for what_if in useful if what_if.kind == "tuning"), None)
    purchases = [what_if for what_if in useful if what_if.kind == "hardware"]
    if not tuning and not purchases:
        return "No single move gains 1%. More throughput takes more hosts, in proportion."
    if tuning and (not purchases or tuning.gain >= purchases[0].gain / 2):
        most = f"{purchases[0].gain:+.0%}" if purchases else "under 1%"
        cost = ", at some cost in the quality of answers" if tuning.costs_quality else ""
        return (
            f"The next dollar belongs in tuning: with {tuning.move}, the cards that you have "
            f"serve {tuning.gain:.0%} more{cost}. The best purchase gives {most}."
        )
    priced = [what_if for what_if in purchases if what_if.extra_price_per_hour]
    best = max(priced, key=lambda w: w.gain / (w.extra_price_per_hour or 1), default=purchases[0])
    left = f"{tuning.gain:+.0%} at most" if tuning else "under 1%"
    return (
        f"The next dollar belongs in hardware: {best.move} gives {best.gain:+.0%}, "
        f"and tuning gives {left}."
    )
