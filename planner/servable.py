"""Keeps the solver to what the executor runs, so that `serve` never plans and then refuses."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import product

from mixfleet.common.errors import InputError
from mixfleet.hardware_profiles.fleet import Card, CardType, Pin
from mixfleet.planner.engines.registry import capabilities_of
from mixfleet.planner.models.architecture import Architecture
from mixfleet.planner.models.formats import FLOAT_FORMATS, stage_formats
from mixfleet.planner.options import PlanOptions
from mixfleet.planner.plan.placement import MTP, NGRAM, Formats

Choices = Iterable[str | None]
FormatRule = Callable[[Architecture, Formats, CardType], str | None]


def servable_options(options: PlanOptions) -> PlanOptions:
    """Narrow the options to what the engine can run on every card.

    Each choice that is left out gets a note, and the last one is refused.
    """
    _refuse(capabilities_of(options.engine).model_refusal(options.model, options.draft))
    for card in _types(options.fleet.cards.values()):
        _refuse(capabilities_of(options.engine).card_refusal(card))
    for narrow in (_weights, _kv, _phases):
        options = narrow(options)
    for pin in options.fleet.pins:
        for reason in filter(None, _pin_refusals(options, pin)):
            _refuse(f"for the pin at {pin.origin}, {reason}")
    return options


def runs_formats(
    options: PlanOptions, *, weights: str | None = None, kv: str | None = None
) -> bool:
    """Whether the engine runs these formats on every card of the fleet."""
    cards = options.fleet.cards.values()
    engine = capabilities_of(options.engine)
    rule = engine.weights_refusal if weights else engine.kv_refusal
    return not _format_refusal(rule, options, [weights], [kv], cards)


def _weights(options: PlanOptions) -> PlanOptions:
    cards = options.fleet.cards.values()
    for name in options.weights:
        if reason := _format_refusal(
            capabilities_of(options.engine).weights_refusal, options, [name], [None], cards
        ):
            if not (rest := tuple(other for other in options.weights if other != name)):
                _refuse(f"{reason}. Give other --weights")
            options = _noted(replace(options, weights=rest), f"Weights in {name} were", reason)
    return options


def _kv(options: PlanOptions) -> PlanOptions:
    """Narrow the KV formats. A float one gives way to each stage's own, which is as exact."""
    cards = options.fleet.cards.values()
    for name in dict.fromkeys([*options.kv, None]):
        if name in options.kv and (
            reason := _format_refusal(
                capabilities_of(options.engine).kv_refusal, options, options.weights, [name], cards
            )
        ):
            rest = [other for other in options.kv if other != name]
            if name in FLOAT_FORMATS:
                rest.append(None)
            if not rest:
                _refuse(f"{reason}. Give another --kv")
            subject = f"KV in {name or options.model.architecture.kv_format} was"
            options = _noted(replace(options, kv=tuple(dict.fromkeys(rest))), subject, reason)
    return options


def _phases(options: PlanOptions) -> PlanOptions:
    """Keep prefill and decode together, where the engine can split only some pairs of replicas."""
    asked = options.disaggregate != "auto" or any(pin.role != "both" for pin in options.fleet.pins)
    if asked or not (reason := capabilities_of(options.engine).automatic_split_refusal):
        return options
    reason += ". Give --disaggregate always"
    return _noted(replace(options, disaggregate="never"), "Split phases were", reason)


def _pin_refusals(options: PlanOptions, pin: Pin) -> Iterator[str | None]:
    cards = [options.fleet.cards[card] for stage in pin.stages for card in stage.cards]
    weights, kv = (
        [pin.weights] if pin.weights else options.weights,
        [pin.kv] if pin.kv else options.kv,
    )
    for rule in (
        capabilities_of(options.engine).weights_refusal,
        capabilities_of(options.engine).kv_refusal,
    ):
        yield _format_refusal(rule, options, weights, kv, cards)
    if options.draft and pin.speculation and pin.speculation["draft"] not in (NGRAM, MTP):
        yield capabilities_of(options.engine).draft_refusal(options.draft, len(pin.stages[0].cards))


def _format_refusal(
    rule: FormatRule, options: PlanOptions, weights: Choices, kv: Choices, cards: Iterable[Card]
) -> str | None:
    """The first reason against any of these formats on any of these cards."""
    model = options.model.architecture
    for pair, card in product(product(weights, kv), _types(cards)):
        formats = stage_formats(options.format_choice(*pair), model.dtype, [card])
        if formats and (reason := rule(model, formats, card)):
            return reason
    return None


def _types(cards: Iterable[Card]) -> Iterable[CardType]:
    return dict.fromkeys(card.type for card in cards)


def _noted(options: PlanOptions, subject: str, reason: str) -> PlanOptions:
    return replace(options, notes=(*options.notes, f"{subject} not considered: {reason}."))


def _refuse(reason: str | None) -> None:
    if reason:
        raise InputError(f"This cannot be served: {reason}.")
