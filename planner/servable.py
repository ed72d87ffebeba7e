"""Keeps the solver to what the executor runs, so that `serve` never plans and then refuses."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import product

from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.engines import EngineProfile
from mixfleet.hardware_profiles.fleet import Card, CardType, Pin
from mixfleet.planner import engine_support
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.formats import FLOAT_FORMATS, stage_formats
from mixfleet.planner.models.sharding import divides_evenly
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.plan.placement import NGRAM, Formats

Choices = Iterable[str | None]
FormatRule = Callable[[EngineProfile, Architecture, Formats, CardType], str | None]


def servable_options(brief: PlanOptions) -> PlanOptions:
    """A choice that some card could not run is left out, with a note. The last one is refused."""
    _refuse(engine_support.model_refusal(brief.engine, brief.model, brief.draft))
    for card in _types(brief.fleet.cards.values()):
        _refuse(engine_support.card_refusal(brief.engine, card))
    for narrow in (_weights, _kv, _draft, _phases):
        brief = narrow(brief)
    for pin in brief.fleet.pins:
        for reason in filter(None, _pin_refusals(brief, pin)):
            _refuse(f"for the pin at {pin.origin}, {reason}")
    return brief


def runs_formats(brief: PlanOptions, *, weights: str | None = None, kv: str | None = None) -> bool:
    """On every card. An engine that only predicts is taken to run anything."""
    cards = brief.fleet.cards.values()
    rule = engine_support.weights_refusal if weights else engine_support.kv_refusal
    serves = engine_support.server_of(brief.engine)
    return not (serves and _format_refusal(rule, brief, [weights], [kv], cards))


def _weights(brief: PlanOptions) -> PlanOptions:
    cards = brief.fleet.cards.values()
    for name in brief.weights:
        if reason := _format_refusal(engine_support.weights_refusal, brief, [name], [None], cards):
            if not (rest := tuple(other for other in brief.weights if other != name)):
                _refuse(f"{reason}. Give other --weights")
            brief = _noted(replace(brief, weights=rest), f"Weights in {name} were", reason)
    return brief


def _kv(brief: PlanOptions) -> PlanOptions:
    """A float format gives way to each stage's own, which is as exact as the stage can use."""
    cards = brief.fleet.cards.values()
    for name in dict.fromkeys([*brief.kv, None]):
        if name in brief.kv and (
            reason := _format_refusal(
                engine_support.kv_refusal, brief, brief.weights, [name], cards
            )
        ):
            rest = [other for other in brief.kv if other != name] + [None] * (name in FLOAT_FORMATS)
            if not rest:
                _refuse(f"{reason}. Give another --kv")
            subject = f"KV in {name or brief.model.architecture.kv_format} was"
            brief = _noted(replace(brief, kv=tuple(dict.fromkeys(rest))), subject, reason)
    return brief


def _draft(brief: PlanOptions) -> PlanOptions:
    if brief.draft and brief.speculate not in (None, NGRAM):
        for degree in range(2, max(len(host.cards) for host in brief.fleet.hosts) + 1):
            reason = engine_support.draft_refusal(brief.engine, brief.draft, degree)
            if reason and divides_evenly(brief.model.architecture, degree):
                return _noted(replace(brief, speculate=None), "Speculation was", reason)
    return brief


def _phases(brief: PlanOptions) -> PlanOptions:
    """The solver does not know which pairs of vLLM replicas can hand off, so it is not let try."""
    asked = brief.disaggregate != "auto" or any(pin.role != "both" for pin in brief.fleet.pins)
    if asked or engine_support.server_of(brief.engine) != "vllm":
        return brief
    reason = "vLLM needs NIXL for them, and like cards at both ends. Give --disaggregate always"
    return _noted(replace(brief, disaggregate="never"), "Split phases were", reason)


def _pin_refusals(brief: PlanOptions, pin: Pin) -> Iterator[str | None]:
    cards = [brief.fleet.cards[card] for stage in pin.stages for card in stage.cards]
    weights, kv = [pin.weights] if pin.weights else brief.weights, [pin.kv] if pin.kv else brief.kv
    for rule in (engine_support.weights_refusal, engine_support.kv_refusal):
        yield _format_refusal(rule, brief, weights, kv, cards)
    if brief.draft and pin.speculation and pin.speculation["draft"] != NGRAM:
        yield engine_support.draft_refusal(brief.engine, brief.draft, len(pin.stages[0].cards))


def _format_refusal(
    rule: FormatRule, brief: PlanOptions, weights: Choices, kv: Choices, cards: Iterable[Card]
) -> str | None:
    """The first reason against any of these formats on any of these cards."""
    model = brief.model.architecture
    for pair, card in product(product(weights, kv), _types(cards)):
        formats = stage_formats(brief.format_choice(*pair), model.dtype, [card])
        if formats and (reason := rule(brief.engine, model, formats, card)):
            return reason
    return None


def _types(cards: Iterable[Card]) -> Iterable[CardType]:
    return dict.fromkeys(card.type for card in cards)


def _noted(brief: PlanOptions, subject: str, reason: str) -> PlanOptions:
    return replace(brief, notes=(*brief.notes, f"{subject} not considered: {reason}."))


def _refuse(reason: str | None) -> None:
    if reason:
        raise InputError(f"This cannot be served: {reason}.")
