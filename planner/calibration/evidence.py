"""Compares a deployment with the measurements behind a profile, to say how far to trust it."""

from collections.abc import Iterable, Iterator, Sequence
from math import exp, log1p, sqrt

from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import CardType, Fleet, Link
from mixfleet.planner.estimate.replica import UniformReplica
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.formats import FLOAT_FORMATS
from mixfleet.planner.plan.placement import Replica
from mixfleet.planner.plan.schema import LikelyRange, Plan

_ASSUMED_P90 = 1.0  # the error of constants that were never tested on a measurement
_LEAST_P90 = 0.2  # assumed of a calibrated card, since a few runs can agree by luck
_LINK_NAMES = {"nvlink": "NVLink", "pcie": "PCIe", "network": "a network", "custom": "another link"}


def uniform_features(replica: UniformReplica) -> set[str]:
    """Name what a replica's speed depends on, besides the type of its cards."""
    links = [replica.stage_link] if replica.tp > 1 else []
    return {
        *_model_features(replica.architecture, replica.formats.weights),
        *_layout_features([replica.card], links, replica.pp, replica.hosts),
    }


def planned_features(fleet: Fleet, model: Architecture, replica: Replica) -> set[str]:
    """Name what a planned replica's speed depends on, besides the types of its cards."""
    stages = [[fleet.cards[rank.id] for rank in stage.cards] for stage in replica.stages]
    links = [
        fleet.host_of(cards[0].id).link_among(card.index for card in cards)
        for cards in stages
        if len(cards) > 1
    ]
    types = [card.type for cards in stages for card in cards]
    hosts = len({cards[0].host for cards in stages})
    features = {
        *_model_features(model, replica.weights),
        *_layout_features(types, links, len(stages), hosts),
    }
    if replica.speculation:
        features.add("speculative decoding")
    if replica.role != "both":
        features.add("disaggregated prefill")
    return features


def _model_features(model: Architecture, weights: str) -> Iterator[str]:
    for layer in model.layers:
        if layer.mlp.kind == "experts":
            yield "experts"
        if layer.attention.kind not in ("grouped", "none"):
            yield f"{layer.attention.kind} attention"
        if getattr(layer.attention, "indexer", None):
            yield "sparse attention"
    if weights not in FLOAT_FORMATS:
        yield f"{weights} weights"


def _layout_features(
    cards: Sequence[CardType], links: Iterable[Link], stages: int, hosts: int
) -> Iterator[str]:
    for link in links:
        staged = link.kind in ("pcie", "custom") and link.p2p is False
        yield f"TP over {_LINK_NAMES[link.kind]}{' without p2p' if staged else ''}"
    if stages > 1:
        yield "PP across hosts" if hosts > 1 else "PP inside a host"
    if len({card.name for card in cards}) > 1:
        yield "unlike cards in a replica"
    if any(card.power_limit_w and card.power_limit_w < (card.rated_power_w or 0) for card in cards):
        yield "a power limit"


def likely_factor(
    engine: EngineProfile, cards: Iterable[CardType], features: set[str]
) -> tuple[float, set[str]]:
    """Return the factor within which a replica's speed is likely right, and what is unmeasured.

    The factor starts from the 90th percentile of the profile's held-out errors. Each card type or
    feature that no measurement had adds an independent error of that size.
    """
    error, unmeasured = 0.0, set()
    for card in set(cards):
        general = engine.cpu_evidence if card.device == "cpu" else engine.gpu_evidence
        known = {*general.cards, *general.related_cards, *general.features}
        p90 = general.held_out.p90 if general.held_out else _ASSUMED_P90
        needed = {card.name, *features}
        if own := engine.corrected_on(card):
            known |= {card.name, *own.features}
            if own.held_out:
                p90 = max(own.held_out.p90, _LEAST_P90)
        elif general.borrowed:
            needed.add(f"the {engine.name} engine")
        if card.device == "cpu" and engine.was_timed_on(card):
            known.add(card.name)
        error = max(error, log1p(p90))
        unmeasured |= needed - known
    return exp(error * sqrt(1 + len(unmeasured))), unmeasured


def likely_range(plan: Plan) -> LikelyRange:
    """Return the range of a plan's throughput, each replica counting by its share."""
    low = high = 0.0
    unmeasured: set[str] = set()
    for replica in plan.replicas:
        cards = (plan.fleet.cards[rank.id].type for rank in replica.ranks)
        features = planned_features(plan.fleet, plan.model.architecture, replica)
        factor, lacking = likely_factor(plan.engine, cards, features)
        low += replica.share / factor
        high += replica.share * factor
        unmeasured |= lacking
    scale = plan.predicted.output_tokens_per_s / sum(replica.share for replica in plan.replicas)
    return LikelyRange(low * scale, high * scale, tuple(sorted(unmeasured)))
