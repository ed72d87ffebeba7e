"""Finds the division whose plans hold most in simulation, or hold the rates for least.

The solver's rates are hopeful by a different amount for each model. So each division is planned
and simulated, and the next is solved for the share of its rate that each model really held.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from mixfleet.common.processes import in_parallel
from mixfleet.hardware_profiles.fleet import Fleet
from mixfleet.planner.cost.stage import peaks_of
from mixfleet.planner.joint.division import Division, JointSolver
from mixfleet.planner.joint.options import JointOptions
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.plan.schema import Plan
from mixfleet.planner.planning import plan_if_any
from mixfleet.planner.solver.column_generation import Effort
from mixfleet.planner.solver.quick import quick_placement

log = logging.getLogger(__name__)

_MOST_DIVISIONS = 4  # that are simulated, in one search
_USUAL_SHARE_HELD = 0.9  # of the solver's rate
_WORTH_SIMULATING = 1.02  # a division's expected merit, over the best so far
_ON_MISSED_TARGETS = 1.5  # times the rate is asked for next, where cards hold none in simulation
_MARGIN = 1.02  # on rates that the cheapest cards must hold


@dataclass(frozen=True)
class Outcome:
    """A division, with each model's plan on its cards."""

    plans: Mapping[str, Plan]
    options: Mapping[str, PlanOptions]  # that each was made from
    cost: float  # of the cards in use

    @property
    def headroom(self) -> float:
        return min(plan.headroom for plan in self.plans.values())


class DivisionSearch:
    """Searches for one request's best division. Its searches share their columns and plans."""

    def __init__(
        self, options: JointOptions, shares_held: Mapping[str, float] | None = None
    ) -> None:
        self._options, self._solver = options, JointSolver(options)
        self.shares_held = dict(shares_held or dict.fromkeys(options.models, _USUAL_SHARE_HELD))
        self._plans: list[Plan] = []

    def bound(self) -> float:
        """An upper bound on the headroom of every division, by the solver's own rates."""
        log.info("Dividing the cards")
        return self._solver.divide(self._options.rates, Effort.PROVEN).bound

    def solved_merit(self, effort: Effort = Effort.FULL) -> float:
        """What the solver expects of the best division, with no simulation. More is better."""
        cheapest = self._options.objective == "cost"
        division = self._solver.divide(self._needed(), effort, cheapest=cheapest)
        return self._expected(division, cheapest=cheapest) if division else 0.0

    def merit(self, outcome: Outcome | None) -> tuple[bool, float]:
        """What ranks outcomes. For cost, any that holds the rates beats all that do not."""
        if outcome and self._options.objective == "cost" and outcome.headroom >= 1:
            return True, 1 / max(outcome.cost, 1e-9)
        return False, outcome.headroom if outcome else 0.0

    def best(self, *, whole_hosts: bool = False) -> Outcome | None:
        """The best outcome. If no cards hold the rates, then the one with the most headroom."""
        if self._options.objective == "cost":
            cheapest = self._search(cheapest=True, whole_hosts=whole_hosts)
            if cheapest and cheapest.headroom >= 1:
                return cheapest
        return self._search(cheapest=False, whole_hosts=whole_hosts)

    def _search(self, *, cheapest: bool, whole_hosts: bool) -> Outcome | None:
        best: Outcome | None = None
        tried: list[Division] = []
        for _ in range(_MOST_DIVISIONS):
            log.info("Dividing the %s", "hosts" if whole_hosts else "cards")
            rates = self._needed(_MARGIN if cheapest else 1)
            division = self._solver.divide(
                rates, Effort.FULL, cheapest=cheapest, whole_hosts=whole_hosts, starts=tried[-1:]
            )
            if not division or any(division.cards == each.cards for each in tried):
                break
            holds, so_far = self.merit(best)
            if not cheapest:
                so_far = best.headroom if best else 0.0
            expected = self._expected(division, cheapest=cheapest)
            if (holds or not cheapest) and expected < _WORTH_SIMULATING * so_far:
                break
            tried.append(division)
            if not cheapest:
                division = self._with_spare_cards(division, whole_hosts=whole_hosts)
            outcome = self._planned(division)
            if outcome and not (cheapest or whole_hosts):
                outcome = self._with_idle_cards(division, outcome)
            best = max(best, outcome, key=self.merit)
        return best

    def _needed(self, margin: float = 1) -> dict[str, float]:
        """The solver's rates at which the models should hold their own."""
        return {n: margin * rate / self.shares_held[n] for n, rate in self._options.rates.items()}

    def _expected(self, division: Division, *, cheapest: bool) -> float:
        if not cheapest:
            return division.headroom
        cards = [card for own in division.cards.values() for card in own]
        return 1 / max(self._options.fleet.cost_of(cards), 1e-9)

    def _with_spare_cards(self, division: Division, *, whole_hosts: bool) -> Division:
        """Offers the cards that the headroom does not need, first to the model with least of it."""
        fleet = self._options.fleet
        if not (spare := fleet.cards.keys() - frozenset().union(*division.cards.values())):
            return division
        needed, cards, known = self._needed(), dict(division.cards), dict(division.rates)
        rates = {
            n: quick_placement(own).rate for n, own in division.options_of(self._options).items()
        }
        for name in sorted(rates, key=lambda name: rates[name] / needed[name]):
            offered = replace(division, cards=cards | {name: cards[name] | spare})
            found = quick_placement(offered.options_of(self._options)[name])
            if found.rate <= _WORTH_SIMULATING * rates[name]:
                continue
            taken = spare & found.cards
            if whole_hosts:
                hosts = {fleet.cards[card].host for card in taken}
                taken = {card for card in spare if fleet.cards[card].host in hosts}
            cards[name] |= taken
            known.pop(name, None)
            if not (spare := spare - taken):
                break
        return replace(division, cards=cards, rates=known)

    def _with_idle_cards(self, division: Division, outcome: Outcome) -> Outcome:
        """Offers what the other plans leave idle to the model that holds least, if that helps."""
        tightest = min(outcome.plans.values(), key=lambda plan: plan.headroom)
        name, own = tightest.served_name, outcome.options[tightest.served_name]
        cards = {n: frozenset(plan.cards_in_use) for n, plan in outcome.plans.items() if n != name}
        cards[name] = frozenset(self._options.fleet.cards).difference(*cards.values())
        if cards[name] == division.cards[name]:
            return outcome
        wider = replace(division, cards=cards, rates={})
        solved = quick_placement(wider.options_of(self._options)[name]).rate
        if solved <= _WORTH_SIMULATING * quick_placement(own).rate:
            return outcome
        learnt = dict(self.shares_held)
        better, self.shares_held = self._planned(wider), learnt
        return better if better and better.headroom > outcome.headroom else outcome

    def _planned(self, division: Division) -> Outcome | None:
        """Plans each model on its cards, and learns what share of the solver's rate it holds."""
        log.info("Simulating each model on its cards")
        parts = division.options_of(self._options)
        known = {name: self._known(part) for name, part in parts.items()}
        fresh = [name for name in parts if not known[name]]
        fresh.sort(key=lambda name: not parts[name].workload.traffic)  # a replay takes longest
        found = in_parallel([partial(plan_if_any, parts[name]) for name in fresh])
        for name, plan in zip(fresh, found, strict=True):
            known[name] = plan
            self._plans += filter(None, [plan])
        plans = {}
        for name, options in parts.items():
            if plan := known[name]:
                plans[name] = replace(plan, rate=options.rate)
                solved = division.rates.get(name) or plan.solver.objective
                self.shares_held[name] = plan.predicted.requests_per_s / solved
            else:
                self.shares_held[name] /= _ON_MISSED_TARGETS
        if len(plans) < len(parts):
            return None
        in_use = [card for plan in plans.values() for card in plan.cards_in_use]
        return Outcome(plans, parts, self._options.fleet.cost_of(in_use))

    def _known(self, part: PlanOptions) -> Plan | None:
        """An earlier plan of this model that had these cards and more, and needs only these."""
        fleet = part.fleet
        for plan in self._plans:
            had_them = plan.name == part.name and fleet.cards.keys() <= plan.fleet.cards.keys()
            if had_them and plan.cards_in_use <= fleet.cards.keys() and _links_suit(plan, fleet):
                return _on_fewer_cards(plan, fleet)
        return None


def _links_suit(plan: Plan, fleet: Fleet) -> bool:
    """Whether the links are those that the plan was made for, or narrower and of no use to it."""
    before = plan.fleet
    nics = [(host.nic, before.hosts_by_name[host.name].nic) for host in fleet.hosts]
    zones = [(each.link, before.zone_link(*each.between)) for each in fleet.zone_links]
    if all(link == old for link, old in [*nics, *zones]):
        return True
    keeps_to_hosts = all(len(each.hosts) == 1 and each.role == "both" for each in plan.replicas)
    narrower = (
        old and link.bandwidth_bytes_s <= old.bandwidth_bytes_s for link, old in nics + zones
    )
    return keeps_to_hosts and all(narrower)


def _on_fewer_cards(plan: Plan, fleet: Fleet) -> Plan:
    """The plan on a fleet that lacks some of its idle cards, which its figures for a card count."""
    before, after = (peaks_of(each, plan.replicas) for each in (plan.fleet, fleet))
    predicted = replace(
        plan.predicted,
        mfu=min(plan.predicted.mfu * before.flops / after.flops, 1.0),
        tokens_per_gpu_s=plan.predicted.output_tokens_per_s / after.cards,
    )
    idle = tuple(card for card in plan.idle if card.id in fleet.cards)
    return replace(plan, fleet=fleet, idle=idle, predicted=predicted)
