"""An upper bound on the rate of every packing of every template: the best mix of relaxed replicas.

A relaxed replica may have a fraction of a stage, and is charged the least for everything that
depends on order or position, so no real replica is cheaper. docs/solver.md has the argument.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mixfleet.planner.cost.amounts import FloatArray
from mixfleet.planner.cost.pipeline import round_trip_s
from mixfleet.planner.cost.queueing import Ints
from mixfleet.planner.plan.placement import length
from mixfleet.planner.solver.columns import Column, ColumnPool, DemandClass, demand_classes
from mixfleet.planner.solver.packing.master import Demand, MasterProblem, Prices
from mixfleet.planner.solver.problem import MAX_STAGES, Inventory, SlotKey
from mixfleet.planner.solver.tables.stage_tables import FIRST, LAST, MIDDLE, StageCostTable
from mixfleet.planner.solver.transfer_pools import TransferPools
from mixfleet.planner.topology import NetworkChannel, NetworkPath

_HULL_STEPS = 4
_NEVER = 1e30
_CELL_WIDTH = 1.004  # round trips are told apart to this ratio, always in the bound's favour
_QUARTERS = np.linspace(0, 1, 5)[:, None]  # of a range of round trips, in logarithms
_CONVERGED = 1.003
_MOST_ROUNDS = 30
_COLUMNS_A_ROUND = 3

Relaxed = dict[Column, dict[int, float]]  # relaxed replicas, each with its stages of each group


class Member(NamedTuple):
    """A group's cards from one slot. The relaxation lets each slot choose its groups alone."""

    group: int
    slot: SlotKey
    cards: int
    share: float  # of the group's layers, that these cards are credited with


class _Cover(NamedTuple):
    cost: FloatArray
    time_s: FloatArray
    units: FloatArray  # [row, member]

    def where(self, rows: np.ndarray, other: "_Cover") -> "_Cover":
        return _Cover(*(np.where(rows, a.T, b.T).T for a, b in zip(self, other, strict=True)))


class RelaxedReplicas:
    """Finds the cheapest relaxed replica for an operating point and a round trip.

    That is a linear program: cover the layers, within the round trip and the fleet's cards. With a
    price on time it is a fractional knapsack, and the hull of its solutions gives the price.
    """

    def __init__(self, table: StageCostTable, groups: list[int]) -> None:
        self._table, self._groups, self._units = table, groups, table.layers.units
        self.members = [member for group in groups for member in self._members(group)]
        self.lull = table.lull[groups].min(axis=0)
        self._least_stages, self._most_stages = _stage_range(table)
        self._tabulate()
        slots = list(dict.fromkeys(member.slot for member in self.members))
        by_slot = [[i for i, m in enumerate(self.members) if m.slot == slot] for slot in slots]
        widest = max(map(len, by_slot))
        self._by_slot = np.array([np.resize(members, widest) for members in by_slot])
        self._stock = np.array([table.inventory.stock[slot] for slot in slots])
        self._share_per_card = np.array([member.share / member.cards for member in self.members])

    def _members(self, index: int) -> Iterator[Member]:
        group = self._table.inventory.groups[index]
        width = self._table.problem.architecture.mlp_width
        held = list(zip(group.slots, group.shards, strict=True))
        for slot in dict.fromkeys(group.slots):
            own = [length(shard.mlp) for at, shard in held if at == slot]
            yield Member(index, (group.host, slot), len(own), sum(own) / width)

    def _tabulate(self) -> None:
        """Fills [point, member] arrays: a stage of n units costs at least fixed + n x unit."""
        table, layers = self._table, self._table.layers
        self._layer_s = np.array([table.stages[member.group].layer_s for member in self.members])
        # Every pipeline has the same layers. So in a sum over its stages, what one kind of layer
        # takes beyond the mean on any cards cancels, and no stage can save it.
        common_s = self._layer_s.min(axis=0)
        common_s -= layers.lower_line(common_s)[0]
        columns, alone = {}, self._most_stages == 1
        for group in self._groups:
            stage = table.stages[group]
            unit_s, saving_s = layers.lower_line(stage.layer_s)
            unit_bytes, saving_bytes = layers.lower_line(stage.layer_bytes)
            room_bytes = np.where(
                alone, stage.room_bytes[:, FIRST | LAST], stage.room_bytes.max(axis=1)
            )
            room = ((room_bytes + saving_bytes) / unit_bytes).min(axis=0)
            columns[group] = (
                unit_s,
                stage.fixed_s[MIDDLE] - saving_s,
                stage.fixed_s[MIDDLE] - layers.lower_line(stage.layer_s - common_s)[1],
                np.clip(np.floor(room), 0, self._units),
                self._least_hop_s(group),
                stage.fixed_s[LAST] - stage.fixed_s[MIDDLE],
                layers.light(stage.layer_s),
            )
        stacked = np.array([columns[member.group] for member in self.members]).transpose(1, 2, 0)
        self._unit_s, self._fixed_s, summed_s, self._room, hop_s, head_s, light_s = stacked.copy()
        # The last stage makes no hop, and it may be any member. So that a slow NIC's hop is not
        # forgiven to every replica, no hop is charged more than the fastest stage's.
        forgiven_s = np.take_along_axis(hop_s, self._unit_s.argmin(axis=1)[:, None], axis=1)
        self._overhead_s = summed_s + np.minimum(hop_s, forgiven_s)
        # A negative overhead would favour many tiny stages, so it is granted to each unit.
        self._least_unit_s = self._unit_s + np.minimum(self._overhead_s, 0)
        self._overhead_s = np.maximum(self._overhead_s, 0)
        self._spare_s = forgiven_s[:, 0] - head_s.min(axis=1) - light_s.min(axis=1)

        slowest_s = (self._fixed_s + self._room * self._unit_s).max(axis=1)
        serial_s = self._units * (self._unit_s + self._overhead_s).max(axis=1)
        serial_s += np.maximum(-self._spare_s, 0)
        least_s = self._units * self._least_unit_s.min(axis=1) - self._spare_s
        self.shortest_s = np.maximum(least_s, 1e-6)
        self.longest_s = np.minimum(
            round_trip_s(serial_s, slowest_s, 0.0, table.points.microbatches),
            table.config.longest_round_trip_s / self.lull,
        )

    def _least_hop_s(self, group: int) -> FloatArray:
        inventory = self._table.inventory
        host = inventory.groups[group].host
        near = (other for other in self._groups if inventory.groups[other].host is host)
        routes = [
            inventory.route(group, other, same_host=True)
            for other in near
            if inventory.fits_a_host((group, other))
        ]
        routes.append(NetworkPath(host.hosts[0].nic.bandwidth_bytes_s, host.hosts[0].nic.latency_s))
        sent_bytes = self._table.tokens * self._table.stages[group].wire_bytes_per_token
        bandwidth = max(route.bandwidth_bytes_s for route in routes)
        return sent_bytes / bandwidth + min(route.latency_s for route in routes)

    def cheapest(
        self, point: Ints, trip_s: FloatArray, card_price: FloatArray, toll: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """For each row: a lower bound on the cost, and each member's units and cards.

        `card_price` is by member, and `toll` by row and member, for each unit held.
        """
        unit_s = self._unit_s[point]
        ceiling_s = trip_s / self._table.points.microbatches[point]
        room = np.floor((ceiling_s[:, None] - self._fixed_s[point]) / unit_s)
        room = np.maximum(np.minimum(self._room[point], room), 0)
        # Where there can be only so many stages, a small one leaves the others too much.
        others = (self._most_stages[point] - 1) * room.max(axis=1)
        room[room + others[:, None] < self._units] = 0
        per_card = room * self._share_per_card
        supply = per_card[:, self._by_slot].max(axis=2) * self._stock
        cost = np.where(room > 0, card_price / np.maximum(per_card, 1e-9) + toll, _NEVER)
        time_s = self._least_unit_s[point] + self._overhead_s[point] / np.maximum(room, 1)
        time_s[room == 0] = _NEVER
        allowed_s = trip_s + self._spare_s[point]

        def cover(merit: FloatArray) -> _Cover:
            units = self._fill(merit, supply)
            return _Cover((units * cost).sum(axis=1), (units * time_s).sum(axis=1), units)

        slow, fast = cover(cost), cover(time_s)
        feasible = (supply.sum(axis=1) >= self._units - 1e-6) & (fast.time_s <= allowed_s)
        fast, least = slow.where(slow.time_s <= allowed_s, fast), slow.cost
        for _ in range(_HULL_STEPS):
            saved_s = np.maximum(slow.time_s - fast.time_s, 1e-12)
            slope = np.maximum(fast.cost - slow.cost, 0) / saved_s  # the price of time
            corner = cover(cost + slope[:, None] * time_s)
            least = np.maximum(least, corner.cost + slope * (corner.time_s - allowed_s))
            too_slow = corner.time_s > allowed_s
            slow, fast = corner.where(too_slow, slow), fast.where(too_slow, corner)
        lean = (allowed_s - fast.time_s) / np.maximum(slow.time_s - fast.time_s, 1e-12)
        units = fast.units + np.clip(lean, 0, 1)[:, None] * (slow.units - fast.units)
        cards = units / np.maximum(per_card, 1e-9)
        rent = (cards * card_price).sum(axis=1)
        stage_price = np.where(room > 0, card_price / self._share_per_card, _NEVER).min(axis=1)
        busy_rent = self._priced_work(card_price)[point] / ceiling_s
        busy_rent = np.maximum(busy_rent, self._least_stages[point] * stage_price)
        cards *= np.maximum(busy_rent / np.maximum(rent, 1e-30), 1)[:, None]
        return np.where(feasible, np.maximum(least, busy_rent), np.inf), units, cards

    def _priced_work(self, card_price: FloatArray) -> FloatArray:
        """[point]: each layer's seconds, times the price of the cards that do it cheapest.

        Rounding lets every stage seem to hold the model's quicker layers. This does not.
        """
        priced = self._layer_s * (card_price / self._share_per_card)[:, None, None]
        return np.asarray(self._table.layers.before[-1] @ priced.min(axis=0))

    def _fill(self, merit: FloatArray, supply: FloatArray) -> FloatArray:
        """Covers the layers greedily, from the best slots first, each through its best member."""
        row, slots = np.arange(len(merit))[:, None], np.arange(len(self._by_slot))
        member = self._by_slot[slots, merit[:, self._by_slot].argmin(axis=2)]
        order = merit[row, member].argsort(axis=1, kind="stable")
        offered = supply[row, order]
        wanted = self._units - (np.cumsum(offered, axis=1) - offered)
        units = np.zeros_like(merit)
        units[row, member[row, order]] = np.clip(wanted, 0, offered)
        return units


def _stage_range(table: StageCostTable) -> tuple[FloatArray, FloatArray]:
    """[point]: the fewest and the most stages of a replica that runs at it."""
    depths = np.arange(1.0, 2 if table.one_stage_only else MAX_STAGES + 1)[:, None]
    suited = np.array([table.depth_suits(int(depth)) for depth in depths[:, 0]])
    return np.where(suited, depths, MAX_STAGES).min(axis=0), (depths * suited).max(axis=0)


def upper_bound(
    pools: Mapping[StageCostTable, ColumnPool],
    inventory: Inventory,
    demand: Demand,
    start: Sequence[Column],
) -> tuple[float, Relaxed]:
    """The bound, and the relaxed replicas that reach it, by column generation.

    Prices scaled by the best return that any column makes on them are feasible duals, so every
    round gives a true bound, converged or not.
    """
    pricers = [pricer for table, p in pools.items() for pricer in _pricers(table, p.transfers)]
    columns, bound = list(start), np.inf
    relaxed: Relaxed = {}
    for _ in range(_MOST_ROUNDS):
        master = MasterProblem(inventory, demand, columns, integer=False)
        solved = master.relax()
        assert solved  # serving nothing is always feasible
        packing, prices = solved
        best_return = 1.0
        for pricer in pricers:
            returned, found = pricer.best(prices)
            best_return = max(best_return, returned)
            relaxed |= found
            columns += found
        bound = min(bound, best_return * (packing.value + master.most_penalty()))
        if best_return < _CONVERGED or bound < _CONVERGED * packing.value:
            break
    return float(bound), {c: relaxed[c] for c in packing.counts if c in relaxed}


def _pricers(table: StageCostTable, transfers: TransferPools) -> Iterator["_Pricer"]:
    """A pricer for each set of groups that can make a replica of some demand class together."""
    members = defaultdict(list)
    for group in table.stages:
        zone = None if table.config.role == "both" else table.inventory.groups[group].host.zone
        for demand_class in demand_classes(table, [group], transfers):
            members[zone, table.pipeline_kind(group), demand_class].append(group)
    open_classes = defaultdict(list)
    for (*_, demand_class), groups in members.items():
        open_classes[tuple(groups)].append(demand_class)
    for alike, classes in open_classes.items():
        yield _Pricer(table, list(alike), classes)


class _Pricer:
    """Finds the relaxed replicas that return the most on the price of what they take."""

    def __init__(
        self, table: StageCostTable, groups: list[int], open_classes: list[DemandClass]
    ) -> None:
        self._table, self._demand_classes = table, open_classes
        self._relaxed = RelaxedReplicas(table, groups)
        self._members = self._relaxed.members
        sent = [table.stages[member.group].kv_transfer_bytes[:, None] for member in self._members]
        self._sent_bytes = table.layers.least(np.array(sent))[:, 0] / table.config.channel_load

    def _channels(self, demand_class: DemandClass) -> list[list[NetworkChannel]]:
        hosts = (member.slot[0].hosts[0] for member in self._members)
        fleet, topology = self._table.problem.fleet, self._table.inventory.topology
        return [demand_class.transfer_channels(fleet, topology, host) for host in hosts]

    def best(self, prices: Prices) -> tuple[float, Relaxed]:
        """The greatest return at these prices, and a few relaxed replicas that make over 1."""
        card_price = np.array([prices.cards[member.slot] for member in self._members])
        best_return, found = 0.0, {}
        for demand_class in self._demand_classes:
            if (worth := prices.requests[demand_class]) <= 0:
                continue
            channels = self._channels(demand_class)
            tolls = np.array([sum(prices.channel_bytes.get(c, 0) for c in on) for on in channels])
            cells = self._search(card_price / worth, tolls * self._sent_bytes / worth)
            for returned, rate, units, cards in cells:
                best_return = max(best_return, returned)
                column, stage_counts = self._column(demand_class, rate, units, cards)
                found[column] = stage_counts
        return best_return, found

    def _search(
        self, card_price: FloatArray, toll: FloatArray
    ) -> list[tuple[float, float, FloatArray, FloatArray]]:
        """Finds the best returns, by branch and bound over ranges of round trip.

        A range is credited with the rate of its short end and the cost of its long end.
        """
        config, points, relaxed = self._table.config, self._table.points, self._relaxed
        point = np.flatnonzero(relaxed.shortest_s <= relaxed.longest_s)
        low_s, high_s = relaxed.shortest_s[point], relaxed.longest_s[point]
        floor, leaves = 1.0, []
        while len(point):
            lull = relaxed.lull[point]
            rate = config.rate(points, point, low_s, lull)
            cost, units, cards = relaxed.cheapest(point, high_s, card_price, np.outer(rate, toll))
            returns = rate / cost
            floor = max(floor, (config.rate(points, point, high_s, lull) / cost).max())
            narrow = high_s <= low_s * _CELL_WIDTH
            done = np.flatnonzero((returns >= floor) & narrow)
            done = done[np.argsort(-returns[done], kind="stable")[:_COLUMNS_A_ROUND]]
            leaves += [(returns[i], rate[i], units[i], cards[i]) for i in done]
            wide = (returns >= floor) & ~narrow
            edges_s = low_s[wide] * (high_s / low_s)[wide] ** _QUARTERS
            edges_s[-1] = high_s[wide]  # to the last bit, or the best range could be lost
            point = np.tile(point[wide], len(edges_s) - 1)
            low_s, high_s = edges_s[:-1].ravel(), edges_s[1:].ravel()
        return sorted(leaves, key=lambda leaf: -leaf[0])[:_COLUMNS_A_ROUND]

    def _column(
        self, demand_class: DemandClass, rate: float, units: FloatArray, cards: FloatArray
    ) -> tuple[Column, dict[int, float]]:
        taken: dict[SlotKey, float] = defaultdict(float)
        traffic: dict[NetworkChannel, float] = defaultdict(float)
        stage_counts: dict[int, float] = defaultdict(float)
        channels = self._channels(demand_class)
        for index in np.flatnonzero(units > 1e-9):
            member = self._members[index]
            taken[member.slot] += cards[index]
            stage_counts[member.group] += cards[index] / member.cards * member.share
            for channel in channels[index]:
                traffic[channel] += units[index] * self._sent_bytes[index]
        return Column(self._table, demand_class, float(rate), taken, traffic), stage_counts
