"""The master problem: how many replicas of each column to run, within the cards and the network.

docs/solver.md has the formulation. Each constraint there is the method of the same name here.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import product
from typing import Any

from ortools.linear_solver import pywraplp

from mixfleet.common.errors import MixfleetError
from mixfleet.planner.solver.columns import Column, DemandClass
from mixfleet.planner.solver.packing.host_packing import HostPacking
from mixfleet.planner.solver.packing.losses import HostLoss
from mixfleet.planner.solver.problem import MAX_STAGES, HostClass, Inventory, Piece, SlotKey
from mixfleet.planner.topology import NetworkChannel

MAX_NODES = 300  # of branch and bound. Unlike seconds, they are the same on every machine.
_SCIP_SETTINGS = (
    f"limits/totalnodes = {MAX_NODES}\npresolving/maxrestarts = 0\n"
    "separating/maxroundsroot = 1\nseparating/maxrounds = 0\n"
    "branching/pscost/priority = 100000\n"  # as good as strong branching, in half the time
    "misc/catchctrlc = FALSE"
)
_GAP = 3e-3
# Each card costs this share of its part of the objective, so that one which adds nothing is idle.
_CARD_PENALTY = 1e-4
_RATE_REWARD = 10  # crossings that a whole rate is worth, so that a few percent only break ties
_INTACT_REWARD = 0.02  # for the rate with no host lost, so that spare cards serve meanwhile
_AMPLE = 100  # times the most that the fleet could serve
_LIGHT_LOAD = 0.12  # of a channel. An unsplit replica that takes less is never throttled for it.


class Status(Enum):
    """How a packing ended. It speaks of the columns that were tried, not of all that exist."""

    OPTIMAL = "found the best packing"  # to within the gap
    FEASIBLE = "stopped at its node limit with a packing"
    INFEASIBLE = "found that no packing fits"
    NODE_LIMIT = "stopped at its node limit before it found a packing"

    @property
    def found(self) -> bool:
        return self in (Status.OPTIMAL, Status.FEASIBLE)


_STATUSES = {
    pywraplp.Solver.OPTIMAL: Status.OPTIMAL,
    pywraplp.Solver.FEASIBLE: Status.FEASIBLE,
    pywraplp.Solver.INFEASIBLE: Status.INFEASIBLE,
}


@dataclass(frozen=True)
class Demand:
    """Asks for the most requests a second, or with `rate` for the cheapest way to serve that."""

    shares: Mapping[DemandClass, float]  # of the requests, by the class that serves them unsplit
    rate: float | None = None
    pinned: Sequence[Column] = ()
    most_stages: int = MAX_STAGES
    transfer_pools: int = 1  # how many, in each zone
    budget: float | None = None  # the most that the cards may cost an hour
    counts_crossings: bool = False  # with `rate`: stages across hosts are the cost, and not cards
    losses: Mapping[str, Sequence[HostLoss]] = field(default_factory=dict)  # to survive, by model
    whole_hosts: bool = False  # no two models share a host

    @property
    def model_shares(self) -> dict[str, float]:
        """Each model's share of the requests."""
        totals: dict[str, float] = defaultdict(float)
        for demand_class, share in self.shares.items():
            totals[demand_class.model] += share
        return {model: total / sum(totals.values()) for model, total in totals.items()}


@dataclass(frozen=True)
class Prices:
    """The linear program's duals."""

    requests: Mapping[DemandClass, float]
    cards: Mapping[SlotKey, float]
    channel_bytes: Mapping[NetworkChannel, float]  # of those that have a price
    # The part of a request's price that only a replica which survives that loss earns.
    losses: Mapping[tuple[DemandClass, HostLoss], float]

    def cost(self, column: Column) -> float:
        cost = 0.0
        for slot, count in column.cards.items():
            cost += self.cards[slot] * count
        for nic, share in column.stranded.items() if self.channel_bytes else ():
            cost += self.channel_bytes.get(nic, 0.0) * nic.bandwidth_bytes_s * share
        return cost

    def revenue(self, column: Column) -> float:
        worth = self.requests.get(column.demand_class, 0.0)
        for channel, toll in self.channel_bytes.items() if worth else ():
            worth -= toll * column.traffic.get(channel, 0.0)
        for (demand_class, loss), price in self.losses.items():
            if demand_class == column.demand_class:
                worth -= price * (1 - loss.survival(column))
        return column.rate * max(worth, 0.0)

    def gain(self, column: Column) -> float:
        """Its revenue over its cost. Above 1, the column would improve the program."""
        return self.revenue(column) / self.cost(column)


@dataclass(frozen=True)
class Packing:
    """A solution of the master problem. It is empty unless its status says that one was found."""

    status: Status
    counts: Mapping[Column, float]
    rate: float = 0.0
    value: float = 0.0  # of the objective: the rate, or minus the price
    best_bound: float = 0.0  # on the value of any packing of the same columns
    hosts: Sequence[Sequence[Piece]] = ()  # what each host in use is cut into
    owners: Sequence[str] = ()  # the model of each of those, if they are given out whole


def price_of(slot: SlotKey) -> float:
    """A card's price an hour. Where cards have none, each counts as 1."""
    price = slot[0].slots[slot[1]].price_per_hour
    return 1.0 if price is None else price


def _best_rate_a_card(columns: Sequence[Column], model_shares: Mapping[str, float]) -> float:
    """The most requests a second, in the models' proportions, that one card's worth could serve.

    Rates are in units of this, since fleets differ by orders of magnitude.
    """
    best: dict[str, float] = defaultdict(float)
    for column in columns:
        model = column.demand_class.model
        best[model] = max(best[model], column.rate / sum(column.cards.values()))
    if not (most := max(best.values(), default=0.0)):
        return 1.0
    shares = {model: model_shares[model] for model, rate in best.items() if rate}
    return most * sum(shares.values()) / sum(part * (most / best[m]) for m, part in shares.items())


class MasterProblem:
    """A linear program to `relax`, or with `integer` a mixed-integer program to `pack`."""

    def __init__(
        self,
        inventory: Inventory,
        demand: Demand,
        columns: Sequence[Column],
        *,
        integer: bool,
        pooled_nics: bool = False,
    ) -> None:
        """With `pooled_nics`, even the integer program does not look at each host's own NIC."""
        self._inventory, self._demand, self._columns = inventory, demand, columns
        self._integer = integer
        self._solver = pywraplp.Solver.CreateSolver("SCIP" if integer else "GLOP")
        usable = [*columns, *demand.pinned]
        self._model_shares = demand.model_shares
        self._unit = _best_rate_a_card(usable, self._model_shares)
        pinned_cards = sum(sum(column.cards.values()) for column in demand.pinned)
        self._most_served = _AMPLE * (sum(inventory.stock.values()) + pinned_cards)
        self._value_scale = self._unit if demand.rate is None else 1.0
        pinned_zones = filter(None, (column.demand_class.zone for column in demand.pinned))
        zones = dict.fromkeys([*inventory.zones, *pinned_zones])
        self._pools = list(product(zones, range(demand.transfer_pools)))
        self._serving: dict[DemandClass, list[Column]] = defaultdict(list)
        for column in usable:
            self._serving[column.demand_class].append(column)
        self._add_variables()
        self._set_objective()

        # The order of variables and constraints breaks ties, so a new one goes last.
        self._card_rows: dict[SlotKey, Any] = {}
        self._demand_rows: dict[DemandClass, Any] = {}
        self._channel_rows: dict[NetworkChannel, Any] = {}
        self._loss_rows: dict[tuple[DemandClass, HostLoss], Any] = {}
        self._card_stock()
        for wanted in demand.shares:
            self._demand_met(wanted)
            self._both_phases_served(wanted)
            self._losses_survived(wanted)
        for column in usable:
            self._busy_within_count(column)
            self._channel_capacity(column)
        if demand.budget is not None:
            self._within_budget(demand.budget)
        if integer:
            self._host_packings = self._packings_by_owner(pooled_nics=pooled_nics)
            self._pins_have_partners()

    def _packings_by_owner(self, *, pooled_nics: bool) -> dict[str, HostPacking]:
        """One packing of all the replicas, or with whole hosts one for each model."""
        counts = {column: self._count[column] for column in self._columns}
        if not self._demand.whole_hosts:
            return {"": HostPacking(self._solver, counts, pooled_nics=pooled_nics)}
        return {
            model: HostPacking(
                self._solver,
                {column: n for column, n in counts.items() if column.demand_class.model == model},
                pooled_nics=pooled_nics,
                owned=owned,
            )
            for model, owned in self._whole_hosts().items()
        }

    def _add_variables(self) -> None:
        solver, demand, infinity = self._solver, self._demand, self._solver.infinity()
        self._rate = solver.NumVar((demand.rate or 0) / self._unit, infinity, "rate")
        self._split_rate = {
            (wanted, zone, pool): solver.NumVar(0, infinity, f"split_rate[{index},{zone},{pool}]")
            for index, wanted in enumerate(demand.shares)
            for zone, pool in self._pools
        }
        self._count: dict[Column, Any] = {}
        self._busy: dict[Column, Any] = {}
        for index, column in enumerate([*self._columns, *demand.pinned]):
            domain = (0, infinity, self._integer) if index < len(self._columns) else (1, 1, False)
            self._count[column] = self._busy[column] = solver.Var(*domain, f"count[{index}]")
            # It may have to run below its rate, to share a channel.
            if column.demand_class.zone or max(column.loads.values(), default=0) > _LIGHT_LOAD:
                self._busy[column] = solver.NumVar(0, infinity, f"busy[{index}]")

    def _set_objective(self) -> None:
        """Maximizes the rate less the cost. A rate that is demanded earns little or nothing."""
        demand, self._objective = self._demand, self._solver.Objective()
        self._objective.SetMaximization()
        if demand.rate is None:
            self._objective.SetCoefficient(self._rate, 1)
        elif demand.counts_crossings:
            self._objective.SetCoefficient(self._rate, _RATE_REWARD * self._unit / demand.rate)
        for column in self._columns:
            cost = sum(self._card_cost(slot) * cards for slot, cards in column.cards.items())
            if demand.counts_crossings:
                cost = column.crossings + cost / sum(self._inventory.stock.values())
            elif self._rewards_intact_rate:
                cost -= _INTACT_REWARD * column.rate / self._unit
            self._objective.SetCoefficient(self._count[column], -cost)

    @property
    def _rewards_intact_rate(self) -> bool:
        demand, alone = self._demand, len(self._model_shares) == 1
        return self._integer and alone and demand.rate is None and any(demand.losses.values())

    def _card_cost(self, slot: SlotKey) -> float:
        if self._demand.rate is None or self._demand.counts_crossings:
            return _CARD_PENALTY
        return price_of(slot) + _CARD_PENALTY

    def _within_budget(self, budget: float) -> None:
        """The replicas' cards cost no more than the budget."""
        self._budget_row = self._at_most(budget, "within_budget")
        for column in self._columns:
            price = sum(price_of(slot) * cards for slot, cards in column.cards.items())
            self._budget_row.SetCoefficient(self._count[column], price)

    def _card_stock(self) -> None:
        """The replicas take no more cards of a class than the fleet has."""
        for (host, slot), stock in self._inventory.stock.items():
            self._card_rows[host, slot] = self._at_most(stock, f"card_stock[{host.name},{slot}]")
        for column in self._columns:
            for key, cards in column.cards.items():
                self._card_rows[key].SetCoefficient(self._count[column], cards)

    def _demand_met(self, wanted: DemandClass) -> None:
        """A workload's share of the rate is served, by unsplit replicas or by split ones."""
        row = self._demand_row("demand_met", wanted)
        row.SetCoefficient(self._rate, self._share_within_model(wanted))
        for zone, pool in self._pools:
            row.SetCoefficient(self._split_rate[wanted, zone, pool], -1)

    def _both_phases_served(self, wanted: DemandClass) -> None:
        """The requests that are split in a zone's pool are all prefilled, and all decoded."""
        for zone, pool in self._pools:
            prefill = wanted._replace(role="prefill", zone=zone, pool=pool)
            for phase in (prefill, prefill.other_side):
                row = self._demand_row("both_phases_served", phase)
                row.SetCoefficient(self._split_rate[wanted, zone, pool], 1)

    def _losses_survived(self, wanted: DemandClass) -> None:
        """After each loss of hosts, the replicas that are left still serve a workload's share."""
        for loss in self._demand.losses.get(wanted.model, ()):
            row = self._at_most(0, f"losses_survived[{len(self._loss_rows)}]")
            self._loss_rows[wanted, loss] = row
            row.SetCoefficient(self._rate, self._share_within_model(wanted))
            for column in self._serving[wanted]:
                row.SetCoefficient(
                    self._busy[column], -loss.survival(column) * self._served(column)
                )

    def _whole_hosts(self) -> dict[str, dict[HostClass, Any]]:
        """Each host goes to one model, which uses no others. Returns how many each one gets."""
        solver, classes = self._solver, self._inventory.classes
        owned = {
            model: {h: solver.IntVar(0, len(h.hosts), f"owned[{index},{h.name}]") for h in classes}
            for index, model in enumerate(self._model_shares)
        }
        for host in classes:
            row = self._at_most(len(host.hosts), f"whole_hosts[{host.name}]")
            for hosts in owned.values():
                row.SetCoefficient(hosts[host], 1)
        rows = {}
        for (index, model), (host, slot) in product(enumerate(owned), self._inventory.stock):
            rows[model, host, slot] = self._at_most(0, f"whole_hosts[{index},{host.name},{slot}]")
            rows[model, host, slot].SetCoefficient(owned[model][host], -host.counts[slot])
        for column in self._columns:
            for (host, slot), cards in column.cards.items():
                row = rows[column.demand_class.model, host, slot]
                row.SetCoefficient(self._count[column], cards)
        return owned

    def _share_within_model(self, wanted: DemandClass) -> float:
        return self._demand.shares[wanted] / self._model_shares[wanted.model]

    def _served(self, column: Column) -> float:
        """A replica's rate in its model's rows.

        One that serves far more than could be asked counts for less, or a sliver of it within the
        solver's tolerance would pass for a whole replica.
        """
        served = column.rate / self._unit_of(column.demand_class)
        return min(served, self._most_served) if self._integer else served

    def _unit_of(self, demand_class: DemandClass) -> float:
        """The unit of a model's rows. A model with few requests must not fall below tolerance."""
        return self._unit * self._model_shares[demand_class.model]

    def _busy_within_count(self, column: Column) -> None:
        """No more of a column's replicas are at work than are placed."""
        if (busy := self._busy[column]) is not self._count[column]:
            row = self._at_most(0, f"busy_within_count[{busy.name()}]")
            row.SetCoefficient(busy, 1)
            row.SetCoefficient(self._count[column], -1)

    def _channel_capacity(self, column: Column) -> None:
        """No NIC or zone link carries more than its bandwidth. This adds one column's terms."""
        for channel, load in column.loads.items():
            self._channel_row(channel).SetCoefficient(self._busy[column], load)
        for channel, share in column.stranded.items():
            row, count = self._channel_row(channel), self._count[column]
            row.SetCoefficient(count, row.GetCoefficient(count) + share)

    def _pins_have_partners(self) -> None:
        """A replica that is pinned to one phase has at least one replica for the other."""
        pinned = [column.demand_class for column in self._demand.pinned]
        needed = dict.fromkeys(side.other_side for side in pinned if side.other_side not in pinned)
        for index, side in enumerate(needed):
            partners = [self._count[c] for c in self._columns if c.demand_class == side]
            zero = self._solver.IntVar(0, 0, f"zero[{index}]")  # so that the sum is never empty
            self._solver.Add(self._solver.Sum(partners) + zero >= 1, f"pins_have_partners[{index}]")

    def _demand_row(self, name: str, demand_class: DemandClass) -> Any:
        """A row of what a class's replicas serve, negated. The caller adds what is asked of it."""
        row = self._at_most(0, f"{name}[{len(self._demand_rows)}]")
        self._demand_rows[demand_class] = row
        for column in self._serving[demand_class]:
            row.SetCoefficient(self._busy[column], -self._served(column))
        return row

    def _channel_row(self, channel: NetworkChannel) -> Any:
        if channel not in self._channel_rows:
            name = f"channel_capacity[{':'.join(channel.source)},{':'.join(channel.target)}]"
            self._channel_rows[channel] = self._at_most(self._inventory.pooled(channel), name)
        return self._channel_rows[channel]

    def _at_most(self, limit: float, name: str) -> Any:
        return self._solver.Constraint(-self._solver.infinity(), limit, name)

    def relax(self) -> tuple[Packing, Prices] | None:
        """Solves the linear program with GLOP. None if the demanded rate is out of reach."""
        # Prices only steer the search, and the bound holds for any, so a slight error is harmless.
        self._solver.SetSolverSpecificParametersAsString("change_status_to_imprecise: false")
        if (status := self._solver.Solve()) != pywraplp.Solver.OPTIMAL:
            if self._demand.rate is None:
                raise MixfleetError(f"The linear program failed, with GLOP's status {status}.")
            return None
        scale, cards, channels = self._value_scale, self._card_rows, self._channel_rows
        tolls = {channel: row.dual_value() for channel, row in channels.items()}
        money = 0.0 if self._demand.budget is None else self._budget_row.dual_value()
        own = {slot: self._card_cost(slot) + money * price_of(slot) for slot in cards}
        requests = {
            d: row.dual_value() * scale / self._unit_of(d) for d, row in self._demand_rows.items()
        }
        losses = {}
        for (wanted, loss), row in self._loss_rows.items():
            if price := row.dual_value() * scale / self._unit_of(wanted):
                losses[wanted, loss] = price
                requests[wanted] += price
        return self._packing(Status.OPTIMAL), Prices(
            requests,
            {s: (row.dual_value() + own[s]) * scale for s, row in cards.items()},
            {c: toll * scale / c.bandwidth_bytes_s for c, toll in tolls.items() if toll},
            losses,
        )

    def pack(self, hint: Packing | None = None, *, exactly: bool) -> Packing:
        """Solves the mixed-integer program with SCIP: whole replicas on whole hosts."""
        if hint:
            known = [hint.counts.get(column, 0) for column in self._columns]
            self._solver.SetHint([self._count[column] for column in self._columns], known)
        self._solver.SetSolverSpecificParametersAsString(_SCIP_SETTINGS)
        parameters = pywraplp.MPSolverParameters()
        parameters.SetDoubleParam(parameters.RELATIVE_MIP_GAP, 1e-5 if exactly else _GAP)
        status = _STATUSES.get(self._solver.Solve(parameters), Status.NODE_LIMIT)
        return self._packing(status) if status.found else Packing(status, {})

    def _packing(self, status: Status) -> Packing:
        counts = {column: self._count[column].solution_value() for column in self._columns}
        packings = self._host_packings if self._integer else {}
        cuts = [(owner, cut) for owner, each in packings.items() for cut in each.solution()]
        return Packing(
            status,
            {c: round(n) if self._integer else n for c, n in counts.items() if n > 1e-4},
            self._rate.solution_value() * self._unit,
            value := self._objective.Value() * self._value_scale,
            self._objective.BestBound() * self._value_scale if self._integer else value,
            [cut for _, cut in cuts],
            [owner for owner, _ in cuts],
        )

    def most_penalty(self) -> float:
        """The most by which the objective's value can fall short of its rate."""
        return _CARD_PENALTY * self._unit * sum(self._inventory.stock.values())
