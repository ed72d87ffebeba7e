"""Replicas that differ only in which cards they have, so that one drawing stands for all."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby

from mixfleet.planner.plan.placement import Memory, Rank, Replica, length
from mixfleet.planner.plan.schema import Plan


@dataclass(frozen=True)
class Holding:
    """Cards that are filled alike."""

    layers: int
    rank: Rank  # the first of them
    ids: Sequence[str]


@dataclass(frozen=True)
class ReplicaGroup:
    replicas: Sequence[Replica]
    bottleneck: str | None

    @property
    def first(self) -> Replica:
        return self.replicas[0]

    @property
    def names(self) -> list[str]:
        return [replica.name for replica in self.replicas]

    @property
    def share(self) -> float:
        return sum(replica.share for replica in self.replicas)

    @property
    def holdings(self) -> list[Holding]:
        alike: dict[tuple[int, str, Memory], list[Rank]] = defaultdict(list)
        for stage in (stage for replica in self.replicas for stage in replica.stages):
            for rank in stage.cards:
                alike[length(stage.layers), rank.type, rank.memory].append(rank)
        return [
            Holding(layers, ranks[0], [rank.id for rank in ranks])
            for (layers, _, _), ranks in alike.items()
        ]


def groups_of(plan: Plan) -> list[ReplicaGroup]:
    """Those that serve the most come first. Each is a run of the plan's replicas."""
    reasons = {name: each.reason for each in plan.bottlenecks for name in each.replicas}
    runs = groupby(plan.replicas, key=lambda replica: (reasons.get(replica.name), _form(replica)))
    groups = [ReplicaGroup(list(run), reason) for (reason, _), run in runs]
    return sorted(groups, key=lambda group: -group.share)


def _form(replica: Replica) -> Hashable:
    stages = tuple(
        (stage.layers, *((rank.type, length(rank.heads), rank.memory) for rank in stage.cards))
        for stage in replica.stages
    )
    return replica.role, replica.weights, replica.kv, replica.speculation, replica.limits, stages
