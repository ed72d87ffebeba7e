"""Completes the card names that `nvidia-smi`'s table cuts short."""

import re
from collections.abc import Callable
from dataclasses import replace

from mixfleet.common.errors import InputError
from mixfleet.executor.tools.probe.findings import CUT, Found, HostFindings
from mixfleet.hardware_profiles.cards import is_geforce, is_sold_as, profiles_beginning
from mixfleet.hardware_profiles.fleet import CardType

# A board's power limit over its card's rated power. Laptops of the same name are below this.
_LEAST_POWER, _MOST_POWER = 0.6, 1.35
_SAME_POWER = 0.05


def with_whole_names(host: HostFindings, typed: str | None, where: str) -> HostFindings:
    """Name every card. `typed` is the user's type for those that the output does not settle."""
    if not typed and not all(card.name for card in host.cards):
        count = len(host.cards)
        raise InputError(
            f"{where} shows {count} {'GPUs' if count > 1 else 'GPU'}, but no type of card. "
            "Also give the output of `nvidia-smi -L`, or name the type with --card."
        )
    cards, warnings, given = [], [], set()
    for index, card in enumerate(host.cards):
        name = card.name
        if name and name.endswith(CUT):
            fitting = _fitting(card, name.removesuffix(CUT))
            # With no model number, an older card that has no profile may fit as well.
            if len(fitting) == 1 and re.search("[0-9]", name):
                warnings.append(f"'{name}' is cut short, and is taken to be the {fitting[0].name}.")
                name = fitting[0].name
            else:
                given.add((name, card.total_bytes))
                if not typed or len(given) > 1:
                    raise _unsettled(f"{where}: GPU {index}", name, fitting, len(given) > 1)
                name = None
        cards.append(replace(card, name=name or typed))
    return replace(host, cards=tuple(cards), warnings=(*host.warnings, *dict.fromkeys(warnings)))


def _fitting(found: Found, start: str) -> list[CardType]:
    """Return the built-in cards that begin so, and have this card's memory, fan and power."""
    cards = [
        board
        for profile in profiles_beginning(start)
        for gb, board in profile.boards.items()
        if found.total_bytes and is_sold_as(found.total_bytes, gb)
    ]

    def power(card: CardType) -> float:
        return (found.power_limit_w or 0) / (card.rated_power_w or 1)

    if is_geforce(start):
        cards = [card for card in cards if not card.pcie_p2p and power(card) > _LEAST_POWER]
    clues: list[Callable[[CardType], bool]] = [
        lambda card: power(card) < _MOST_POWER,
        lambda card: card.name.endswith("-Server") != found.has_fan,
        lambda card: abs(power(card) - 1) < _SAME_POWER,
    ]
    for clue in clues:
        cards = list(filter(clue, cards)) or cards
    return cards


def _unsettled(where: str, name: str, fitting: list[CardType], unlike: bool) -> InputError:
    names = " and ".join(dict.fromkeys(card.name for card in fitting))
    likely = f" Its memory and power fit the {names}." if fitting else ""
    remedy = ": --card cannot name unlike cards" if unlike else ", or name the type with --card"
    return InputError(
        f"{where} has its name cut short, to '{name}'.{likely} "
        f"Also give the output of `nvidia-smi -L`{remedy}."
    )
