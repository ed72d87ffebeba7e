"""Which of a plan's replicas share a drawing on its page, and how requests flow among them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby

from mixfleet.api.reports.formatting import card_counts, card_ranges
from mixfleet.api.reports.replicas import ReplicaGroup, kv_senders
from mixfleet.planner.plan.placement import Memory, Rank, Replica, Stage, length
from mixfleet.planner.plan.schema import Plan

_ROLES = ("both", "prefill", "decode")


def groups_of(plan: Plan) -> list[ReplicaGroup]:
    """Runs of like replicas with the same partners: by role, and those that serve most first."""
    reasons = {name: each.reason for each in plan.bottlenecks for name in each.replicas}
    senders = kv_senders(plan)

    def key(replica: Replica) -> tuple[str | None, Hashable]:
        partners = replica.hands_off_to, senders.get(replica.name)
        return reasons.get(replica.name), (partners, _shape(replica), _rough_share(replica))

    runs = groupby(plan.replicas, key=key)
    groups = [ReplicaGroup(list(run), reason) for (reason, _), run in runs]
    return sorted(groups, key=lambda group: (_ROLES.index(group.first.role), -group.share))


def _shape(replica: Replica) -> Hashable:
    stages = tuple(
        (stage.layers, *((rank.type, length(rank.heads), rank.memory) for rank in stage.cards))
        for stage in replica.stages
    )
    return replica.role, replica.weights, replica.kv, replica.speculation, replica.limits, stages


@dataclass(frozen=True)
class Alike:
    """Replicas that each have the same types of card, and the same share of requests."""

    names: Sequence[str]
    cards: str  # of each


@dataclass(frozen=True)
class Flow:
    """Requests that start on like replicas. With `decoders`, their KV goes on to one of those."""

    starters: Alike
    decoders: Sequence[Alike]
    share: float


def flows_of(plan: Plan) -> list[Flow]:
    """Each request is in just one of these, so their shares add up to 1. The largest come first."""
    named = {replica.name: replica for replica in plan.replicas}
    by_decoders: dict[tuple[str, ...], list[Replica]] = defaultdict(list)
    for replica in plan.replicas:
        if replica.role != "decode":
            by_decoders[replica.hands_off_to].append(replica)
    flows = []
    for targets, starters in by_decoders.items():
        decoders = _alike(plan, [named[name] for name in targets])
        for some in _alike(plan, starters):
            flows.append(Flow(some, decoders, sum(named[name].share for name in some.names)))
    return sorted(flows, key=lambda flow: -flow.share)


def _alike(plan: Plan, replicas: Sequence[Replica]) -> list[Alike]:
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for replica in replicas:
        cards = card_counts(plan.fleet, (rank.id for rank in replica.ranks))
        names[cards, _rough_share(replica)].append(replica.name)
    return [Alike(some, cards) for (cards, _), some in names.items()]


def _rough_share(replica: Replica) -> str:
    return f"{replica.share:.2g}"


def place_of(stage: Stage) -> tuple[str, str]:
    """A stage's host, and its cards there, such as "cards 0-1"."""
    host, _, numbers = card_ranges([rank.id for rank in stage.cards]).rpartition("/")
    return host, f"{'cards' if len(stage.cards) > 1 else 'card'} {numbers}"


@dataclass(frozen=True)
class Holding:
    """Cards that are filled alike."""

    layers: int
    rank: Rank  # the first of them
    ids: Sequence[str]


def holdings_of(group: ReplicaGroup) -> list[Holding]:
    alike: dict[tuple[int, str, Memory], list[Rank]] = defaultdict(list)
    for stage in (stage for replica in group.replicas for stage in replica.stages):
        for rank in stage.cards:
            alike[length(stage.layers), rank.type, rank.memory].append(rank)
    return [Holding(key[0], ranks[0], [rank.id for rank in ranks]) for key, ranks in alike.items()]
