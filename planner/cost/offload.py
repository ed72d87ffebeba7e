"""How much KV a replica keeps in host memory, and what copying it costs."""

from collections import defaultdict
from dataclasses import replace
from math import ceil

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import Card, Fleet, Host
from mixfleet.hardware_profiles.links import host_memory_link
from mixfleet.planner.cost.pipeline import ReplicaCost
from mixfleet.planner.cost.work import StepSize
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.plan.placement import PAGE_TOKENS, Rank, Replica


def host_copy_bytes_s(host: Host, card: Card, engine: EngineProfile) -> float:
    """The rate of copies between a card and its host's memory, each way."""
    link = host_memory_link(host, card)
    return link.bandwidth_bytes_s * engine.speed(card.type).link_efficiency


def host_tier_refusal(replica: Replica, fleet: Fleet, engine: EngineProfile) -> str | None:
    """Why the replica can keep no KV in host memory, however much there is."""
    if replica.role == "decode":
        return "it only decodes, and prefill replicas keep the prefixes"
    for rank in replica.ranks:
        if not (host := fleet.host_of(rank.id)).kv_offload_bytes:
            return f"its host {host.name} has no kv_offload"
    return capabilities_of(engine).host_tier_refusal(replica, fleet)


def with_host_tier(
    replica: Replica,
    fleet: Fleet,
    engine: EngineProfile,
    model: Architecture,
    draft: Architecture | None = None,
) -> Replica:
    """Give a replica its cards' parts of `kv_offload`, if that can gain it anything.

    Each card of a host has an equal part, so no replica's tier depends on the other replicas.
    """
    if host_tier_refusal(replica, fleet, engine):
        return replica
    capabilities = capabilities_of(engine)
    pool = capabilities.hybrid_pool(replica, fleet, model, draft)
    # Of the cards' pool, what one token takes in host memory, where no window frees anything.
    if pool:
        token_share = sum(1 / group.block_tokens for group in pool.layout.groups) / pool.blocks
    else:
        token_share = 1 / replica.limits.kv_tokens
    token_bytes = {rank.id: rank.memory.kv_bytes * token_share for rank in replica.ranks}
    if capabilities.first_stage_sizes_host_tier:
        token_bytes = dict.fromkeys(token_bytes, max(token_bytes.values()))
    by_host: dict[str, list[float]] = defaultdict(list)
    for card, each in token_bytes.items():
        by_host[fleet.cards[card].host].append(each)
    pages = min(
        fleet.hosts_by_name[host].kv_offload_bytes_per_card
        * len(sizes)
        // max(1, sum(ceil(each * PAGE_TOKENS) for each in sizes))
        for host, sizes in by_host.items()
    )
    if pages * PAGE_TOKENS <= replica.limits.kv_tokens:
        return replica

    def charged(rank: Rank) -> Rank:
        host_kv_bytes = pages * ceil(token_bytes[rank.id] * PAGE_TOKENS)
        return replace(rank, memory=replace(rank.memory, host_kv_bytes=host_kv_bytes))

    stages = tuple(replace(s, cards=tuple(map(charged, s.cards))) for s in replica.stages)
    tiered = replace(replica, host_kv_tokens=pages * PAGE_TOKENS, stages=stages)
    copies = HostCopyCost(fleet, engine, tiered, ReplicaCost(fleet, model, engine, tiered, draft))
    return tiered if copies.beats_computing(0, replica.limits.max_context - 1) else replica


class HostCopyCost:
    """The time of copies between a replica's cards and host memory. Its ranks copy at once."""

    def __init__(
        self, fleet: Fleet, engine: EngineProfile, replica: Replica, cost: ReplicaCost
    ) -> None:
        def token_s(rank: Rank) -> float:
            bytes_s = host_copy_bytes_s(fleet.host_of(rank.id), fleet.cards[rank.id], engine)
            return rank.memory.host_kv_bytes / replica.host_kv_tokens / bytes_s

        self.stage_token_s = [max(map(token_s, stage.cards)) for stage in replica.stages]
        self._cost = cost

    def beats_computing(self, start: int, end: int) -> bool:
        """Whether loading these positions takes less time than they would add to a prefill."""

        def prefill_s(first: int) -> float:
            tokens = end + 1 - first  # the token after them is computed in either case
            pairs = tokens * (first + end + 2) / 2
            return float(sum(self._cost.stages_s(StepSize(0, 0, tokens, pairs, 1))))

        return (end - start) * max(self.stage_token_s) < prefill_s(start) - prefill_s(end)
