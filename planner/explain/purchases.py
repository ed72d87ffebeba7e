"""The fewest and the cheapest further hosts that would hold a rate. Each is planned first."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from math import ceil, floor, log10

from mixfleet.common.processes import in_parallel
from mixfleet.hardware_profiles.fleet import Fleet, Host
from mixfleet.planner.explain.what_if import host_kinds, with_more_hosts
from mixfleet.planner.plan.schema import Purchase

log = logging.getLogger(__name__)

MOST_HOSTS = 1024
_MOST_PLANS = 4  # for each kind of host
_USUAL_SHARE_HELD = 0.85  # of the solver's rate, where the present fleet holds none


@dataclass(frozen=True)
class Shortfall:
    """A fleet that holds less than is wanted, and how to tell what a larger one would hold."""

    fleet: Fleet
    wanted: float
    held: float
    solve: Callable[[Fleet], float]  # quickly, by the solver's formulas
    plan: Callable[[Fleet], float]  # in full, with simulation


def purchases(shortfall: Shortfall) -> tuple[Purchase, ...]:
    """More hosts of one of the fleet's own kinds: the cheapest answer, and then the fewest."""
    log.info("Searching for hosts to add")
    solved = shortfall.solve(shortfall.fleet)
    share_held = shortfall.held / solved if shortfall.held and solved else _USUAL_SHARE_HELD
    kinds = host_kinds(shortfall.fleet)
    counts = in_parallel([partial(_least, shortfall, host, share_held) for host in kinds.values()])
    guesses = [_purchase(*kind, n, 0.0) for kind, n in zip(kinds.items(), counts, strict=True) if n]
    hopeful = _best(guesses)
    planned = in_parallel([partial(_planned, shortfall, kinds[p.cards], p) for p in hopeful])
    return _best(list(filter(None, planned)))


def _best(answers: list[Purchase]) -> tuple[Purchase, ...]:
    if not answers:
        return ()
    priced = [each for each in answers if each.price_per_hour is not None]
    fewest = min(answers, key=lambda each: (each.hosts, each.price_per_hour or 0, -each.holds))
    cheapest = min(priced, key=lambda each: (each.price_per_hour, each.hosts), default=fewest)
    return tuple(dict.fromkeys([cheapest, fewest]))


def _purchase(cards: str, host: Host, count: int, holds: float) -> Purchase:
    prices = [card.price_per_hour for card in host.cards]
    price = None if None in prices else round(count * sum(filter(None, prices)), 9)
    return Purchase(count, cards, price, holds)


def _least(shortfall: Shortfall, like: Host, share_held: float) -> int | None:
    """The fewest such hosts that the solver expects to be enough."""

    @cache
    def enough(count: int) -> bool:
        larger = with_more_hosts(shortfall.fleet, like, count)
        return shortfall.solve(larger) * share_held >= shortfall.wanted

    few, many = 0, 1
    while not enough(many):
        if many == MOST_HOSTS:
            return None
        few, many = many, min(4 * many, MOST_HOSTS)
    return bisect_left(range(many), True, lo=few + 1, key=enough)


def _planned(shortfall: Shortfall, like: Host, guess: Purchase) -> Purchase | None:
    """Plans with about so many hosts, and returns the fewest that hold."""
    count, too_few, best = guess.hosts, 0, None
    for _ in range(_MOST_PLANS):
        held = shortfall.plan(with_more_hosts(shortfall.fleet, like, count))
        if held >= shortfall.wanted:
            best = _purchase(guess.cards, like, count, held)
        else:
            too_few = count
        gain = max(held - shortfall.held, 0) / count
        likely = ceil((shortfall.wanted - shortfall.held) / gain) if gain else 2 * count
        count = max(min(likely, best.hosts - 1 if best else 2 * count), too_few + 1)
        if count > MOST_HOSTS or (best and count >= best.hosts):
            break
    return best


def purchase_words(purchase: Purchase) -> str:
    """Such as "2 more hosts with 4x L40S, for $8.00 an hour"."""
    hosts = f"{purchase.hosts:,} more {'host' if purchase.hosts == 1 else 'hosts'}"
    price = purchase.price_per_hour
    cost = "" if price is None else f", for {format_price(price)} an hour"
    return f"{hosts} with {purchase.cards}{cost}"


def format_price(dollars: float) -> str:
    """Such as "$1,024.50", or "$0.0421" where cents would be too coarse."""
    if not 0 < dollars < 1:
        return f"${dollars:,.2f}"
    whole, _, decimals = f"{dollars:.{2 - floor(log10(dollars))}f}".partition(".")
    return f"${whole}.{decimals.rstrip('0'):0<2}"
