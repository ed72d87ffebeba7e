"""What an engine can serve of the user's request, before any placement is tried.

The solver keeps to the engine's rules stage by stage. This module finds what would leave it no
stage at all, and notes the choices that some cards do not get. A profile with no server is for
predictions, and refuses nothing.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from mixfleet.hardware_profiles.engines import load_engine
from mixfleet.hardware_profiles.fleet import CardType
from mixfleet.planner.engines.registry import CAPABILITIES, capabilities_of
from mixfleet.planner.models.formats import FLOAT_FORMATS, FormatChoice, stage_formats
from mixfleet.planner.options import PlanOptions


def engine_refusal(options: PlanOptions) -> str | None:
    """Why the engine can serve the model on none of the fleet's cards, as a clause."""
    if options.engine.server == "none":
        return None
    engine = capabilities_of(options.engine)
    if reason := engine.model_refusal(options.model, options.draft):
        return reason
    for draft in options.drafts:
        if reason := engine.speculation_refusal(options.model.architecture, draft):
            return reason
    refusals = card_refusals(options)
    if len(refusals) < len(options.card_types):
        return None
    return "; ".join(list(dict.fromkeys(refusals.values()))[:3])


def card_refusals(options: PlanOptions) -> dict[CardType, str]:
    """The types of card that the engine runs in none of the allowed formats, with the reason."""
    refusals = {}
    for card in options.card_types:
        reasons = [formats_refusal(options, choice, card) for choice in options.formats]
        pinned = (options.format_choice(pin.weights, pin.kv) for pin in options.fleet.pins)
        if all(reasons) and all(formats_refusal(options, choice, card) for choice in pinned):
            refusals[card] = str(reasons[0])
    return refusals


def formats_refusal(options: PlanOptions, choice: FormatChoice, card: CardType) -> str | None:
    """Why this type of card cannot hold the model in these formats."""
    model = options.model.architecture
    if not (formats := stage_formats(choice, model.dtype, [card])):
        return f"{card.name} lacks the formats that were asked for"
    return capabilities_of(options.engine).formats_refusal(model, formats, card)


def on_other_engines(options: PlanOptions) -> Iterator[PlanOptions]:
    """The same request, to each other engine that has a server."""
    for server in CAPABILITIES:
        if server not in ("none", options.engine.server):
            yield with_own_float_kv(replace(options, engine=load_engine(server)))


def with_own_float_kv(options: PlanOptions) -> PlanOptions:
    """Let a float KV format that the engine refuses give way to the stage's own, as exact."""
    engine, model = capabilities_of(options.engine), options.model.architecture
    floats = [name for name in options.kv if name in FLOAT_FORMATS]
    for weights, kv, card in product(options.weights, floats, options.card_types):
        formats = stage_formats(options.format_choice(weights, kv), model.dtype, [card])
        if formats and engine.kv_refusal(model, formats, card):
            return replace(options, kv=tuple(dict.fromkeys([*options.kv, None])))
    return options


def with_servers_at_hand(options: PlanOptions) -> PlanOptions:
    """For `serve`: split prefill from decode unasked only if that needs no further software."""
    needed = capabilities_of(options.engine).kv_transfer_library
    if not (options.to_serve and needed) or options.disaggregate != "auto" or options.pins_a_phase:
        return options
    note = (
        f"Split phases were not considered, as they need {needed} on every host. "
        "Give --disaggregate always, or serve a saved plan."
    )
    return replace(options, disaggregate="never", notes=(*options.notes, note))


def refused_formats(options: PlanOptions) -> Iterator[str]:
    """A note for each format that was allowed, but that the engine refuses on cards in use."""
    engine, model = capabilities_of(options.engine), options.model.architecture
    idle = card_refusals(options)
    usable = [card for card in options.card_types if card not in idle]
    refused: dict[str, dict[str, str]] = defaultdict(dict)
    for choice, card in product(options.formats, usable):
        if not (formats := stage_formats(choice, model.dtype, [card])):
            continue
        if reason := engine.weights_refusal(model, formats, card):
            refused[f"Weights in {formats.weights} were"].setdefault(card.name, reason)
        elif reason := engine.kv_refusal(model, formats, card):
            refused[f"KV in {formats.kv} was"].setdefault(card.name, reason)
    for subject, reasons in refused.items():
        everywhere = reasons.keys() == {card.name for card in usable}
        where = "" if everywhere else f" on {', '.join(reasons)}"
        yield f"{subject} not considered{where}: {next(iter(reasons.values()))}."
