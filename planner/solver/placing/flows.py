"""What placed replicas serve once they share real NICs, and where each sends its KV cache."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array, vstack

from mixfleet.planner.cost.amounts import FloatArray
from mixfleet.planner.cost.offload import with_host_tier
from mixfleet.planner.plan.losses import worst_losses
from mixfleet.planner.plan.placement import Replica, replica_name
from mixfleet.planner.solver.columns import Column, DemandClass, channel_traffic
from mixfleet.planner.solver.placing.assignment import Placed, replica_of
from mixfleet.planner.solver.pricing.partition import LayerPartition, resized
from mixfleet.planner.solver.problem import Problem
from mixfleet.planner.topology import NetworkChannel
from mixfleet.planner.workload.workload import Workload

# KV transfers stay inside cells of about this many replicas: enough to even out the load.
_CELL_REPLICAS = 16
_FULL, _OVERFULL = 0.98, 1 + 1e-9  # of the bandwidth that may be counted on


class LimitsScale(NamedTuple):
    """Factors on the batch limits that the solver chose."""

    step_tokens: float = 1.0
    sequences: float = 1.0


AS_SOLVED = LimitsScale()


class Flows:
    """The requests a second that each replica can take, and that all serve together.

    `rate` is what is left after the worst loss of `survive` hosts, and `intact_rate` is with none.
    """

    def __init__(
        self,
        problem: Problem,
        placed: Sequence[Placed],
        shares: Mapping[Workload, float],
        survive: int = 0,
    ) -> None:
        self._problem, self.placed, self.shares = problem, placed, shares
        self._members: dict[DemandClass, list[int]] = defaultdict(list)
        for index, replica in enumerate(placed):
            self._members[replica.column.demand_class].append(index)
        self._rates = np.array([replica.column.rate for replica in placed])
        self._channels: dict[NetworkChannel | None, int] = {None: 0}  # the rows of `_loads`
        self._loads = loads = self._channel_loads(problem)
        self._capacities = (
            self._throttled(loads) if loads.sum(axis=1).max() > _OVERFULL else self._rates
        )
        supply = {key: self._capacities[own].sum() for key, own in self._members.items()}
        self._served = {key: min(supply[key], supply.get(key.other_side, 0.0)) for key in supply}
        self.intact_rate = float(min(self._total(part) / share for part, share in shares.items()))
        self.rate = self.intact_rate
        if survive and self.rate:
            self.rate = min(self._left(part, survive) / share for part, share in shares.items())

    def _left(self, workload: Workload, lost: int) -> float:
        """What a workload's replicas serve after their worst loss of so many hosts."""
        own = [i for each, some in self._members.items() if each.workload == workload for i in some]
        hosts = [{stage[0].host for stage in self.placed[index].stages} for index in own]
        capacities = self._capacities[own].tolist()
        worst = worst_losses(hosts, capacities, lost)[0]
        return float(sum(rate for at, rate in enumerate(capacities) if at not in worst.replicas))

    def _total(self, workload: Workload) -> float:
        arriving = (m for m in self._served if m.workload == workload and m.role != "decode")
        return sum(self._served[demand_class] for demand_class in arriving)

    def _channel_loads(self, problem: Problem) -> coo_array:
        """[channel, replica]: the share of the channel that the replica takes at its full rate."""
        fleet, topology, rows = problem.fleet, problem.topology, self._channels
        entries, seen = [(0.0, 0, 0)], set()
        for index, replica in enumerate(self.placed):
            column = replica.column
            if column.keeps_to_own_nics and column not in seen:
                seen.add(column)  # one of them is enough, to say which link limits them
            elif column.keeps_to_own_nics:
                continue
            firsts = accumulate(map(len, column.template[:-1]), initial=0)
            hosts = [fleet.host_of(replica.stages[stage][0].id) for stage in firsts]
            traffic = channel_traffic(fleet, topology, column.demand_class, hosts, column.sends)
            entries += [
                (column.rate * sent / c.bandwidth_bytes_s, rows.setdefault(c, len(rows)), index)
                for c, sent in traffic.items()
            ]
        return _matrix(entries, len(self.placed))

    def _throttled(self, loads: coo_array) -> FloatArray:
        """Each replica's rate on crowded channels, by a linear program for the most in all."""
        from scipy.optimize import linprog  # slow to import, and seldom needed

        # No more is prefilled in a demand class than is decoded there, and no less.
        balance = [(0.0, 0, 0)]
        for row, demand_class in enumerate(m for m in self._members if m.role == "prefill"):
            for side, sign in ((demand_class, 1), (demand_class.other_side, -1)):
                balance += [(sign * self._rates[i], row, i) for i in self._members.get(side, [])]
        matched = _matrix(balance, len(self._rates))
        arriving = [replica.column.demand_class.role != "decode" for replica in self.placed]
        crowded = loads.tocsr()[loads.sum(axis=1) > 1]
        limits = np.append(np.ones(crowded.shape[0]), np.zeros(matched.shape[0]))
        busy = linprog(-self._rates * arriving, vstack([crowded, matched]), limits, bounds=(0, 1)).x
        # The program starves replicas that it does not need, so let them use what is left.
        room = np.maximum(1 - crowded @ busy, 0) / np.maximum(crowded @ (1 - busy), 1e-9)
        spare = np.ones(len(busy))
        channel, replica = crowded.nonzero()
        np.minimum.at(spare, replica, room[channel])
        return np.asarray(self._rates * (busy + (1 - busy) * spare))

    def full_channel(self, replica: int) -> NetworkChannel | None:
        """The channel of this replica that has no bandwidth to spare, if there is one."""
        loads = self._loads.tocsc()
        used = loads[:, [replica]].nonzero()[0]
        demand = (loads @ np.ones(len(self._rates)))[used]
        full = used[demand.argmax()] if len(used) and demand.max() > _FULL else 0
        return list(self._channels)[full]

    def replicas(self, scale: LimitsScale = AS_SOLVED) -> list[Replica]:
        """The plan's replicas, each with its share of the requests and its decode replicas."""
        sized: dict[Column, LayerPartition | None] = {}
        for column in {placed.column for placed in self.placed} if scale != AS_SOLVED else ():
            assert column.partition
            sized[column] = resized(column.partition, *scale)
        problem = self._problem
        replicas = [
            replica_of(
                replace(each, resized=sized.get(each.column)), replica_name(problem.name, at)
            )
            for at, each in enumerate(self.placed)
        ]
        setting = problem.fleet, problem.engine, problem.architecture, problem.draft
        replicas = [with_host_tier(replica, *setting) for replica in replicas]
        for demand_class, own in self._members.items():
            part = self.shares[demand_class.workload] * self._served[demand_class]
            part /= self._total(demand_class.workload) * self._capacities[own].sum() or 1
            decoders = self._members.get(demand_class._replace(role="decode"), [])
            cells = min(len(own), len(decoders), (len(own) + len(decoders)) // _CELL_REPLICAS) or 1
            for turn, index in enumerate(own):
                targets = decoders[turn % cells :: cells] if demand_class.role == "prefill" else []
                replicas[index] = replace(
                    replicas[index],
                    share=float(part * self._capacities[index]),
                    hands_off_to=tuple(replicas[target].name for target in targets),
                )
        return replicas


def _matrix(entries: Sequence[tuple[float, int, int]], columns: int) -> coo_array:
    values, rows, indices = zip(*entries, strict=True)
    return coo_array((values, (rows, indices)), shape=(max(rows) + 1, columns))
