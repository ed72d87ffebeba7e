"""Adds what was found to a fleet file's text."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

from mixfleet.common.errors import InputError
from mixfleet.common.files import read_text
from mixfleet.common.outputs import Inputs, OutputFile, OutputKind, writing
from mixfleet.common.units import format_bandwidth, format_bytes
from mixfleet.common.validation import validate
from mixfleet.common.yaml import YamlNode
from mixfleet.executor.tools.probe.findings import CardTimes, Found, HostFindings
from mixfleet.executor.tools.probe.wiring import measured_link, wiring
from mixfleet.hardware_profiles.cards import (
    RATE_FORMATS,
    CardTypeEntry,
    board_with,
    fold_name,
    is_geforce,
    reported_card,
    with_threads,
)
from mixfleet.hardware_profiles.catalogue import usable_gib
from mixfleet.hardware_profiles.fleet import CardType, torch_device
from mixfleet.hardware_profiles.fleet_file.edit import Commented, FleetText
from mixfleet.hardware_profiles.fleet_file.load import MAX_FILE_BYTES

_MIB, _GIB = 2**20, 2**30
_FULL_POWER = 0.95  # of the rated power: a limit above this is not written
_PROFILE_SHORTFALL = 0.05  # a profile within this of the driver's total is of this very card
_NOTABLE_BYTES = 2**30
_POOR_FIT = 0.15
HEADING = (
    "# Written by `mixfleet probe`, and yours to edit. Next: mixfleet plan FILE --model MODEL\n"
)
_KEPT_KEYS = ("zone", "address", "interface", "nic")  # of a replaced entry, unless found anew
_BLANKS = (
    "Fill in the blanks from its datasheet, like 'bandwidth: 900 GB/s' and 'tflops: {fp16: 70}'."
)


@dataclass
class ProbedCard:
    """One card's keys for the fleet file, with its type and what to tell the user about it."""

    type: CardType  # with no bandwidth if nothing says what it is
    known: bool  # to a profile, or to the fleet file
    keys: dict[str, Any]
    comments: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def card_entry(found: Found, own: CardType | None, times: CardTimes | None) -> ProbedCard:
    """Describe a card that was found. `own` is its type in the fleet file, if it has one there."""
    assert found.name
    profile = own or reported_card(found.name)
    if profile and (size_bytes := found.total_bytes or found.usable_bytes) and not found.mig:
        profile = board_with(profile, size_bytes)
    memory_bytes = _memory_bytes(found, profile)
    if profile and not own and profile is not reported_card(profile.name):
        memory_bytes = memory_bytes or profile.memory_bytes  # which tells its board from the usual
    card = profile or CardType(
        name=found.name,
        device=torch_device(found.device),
        rocm=found.device == "rocm",
        memory_bytes=memory_bytes or 0,
        bandwidth_bytes_s=0,
        compute_capability=found.compute_capability,
        pcie_generation=found.pcie_generation,
        pcie_p2p=not is_geforce(found.name),
    )
    keys = {
        "type": card.name,
        "memory": _size(memory_bytes) if memory_bytes else None,
        # Measured rates already show what a limit costs.
        "power_limit": None if times else _lowered_power(found, card),
        "threads": found.threads,
        "cores": list(found.cores) if found.cores else None,
        "instructions": found.instructions,
        "uuid": found.uuid,
        "mig": found.mig,
    }
    entry = ProbedCard(card, bool(profile), {key: value for key, value in keys.items() if value})
    if found.mig:
        entry.warnings.append(_mig_warning(found))
    elif (found.used_bytes or 0) > _NOTABLE_BYTES:
        entry.warnings.append(
            f"other programs held {format_bytes(found.used_bytes or 0)} of it. "
            "If they will stay, give that as 'reserved'."
        )
    if profile and not memory_bytes and not found.total_bytes:
        entry.comments.append(
            f"Its memory was not read: assumed {format_bytes(card.memory_bytes)}."
        )
    if times:
        _add_measurements(entry, found, times)
    return entry


def type_keys(card: CardType) -> dict[str, Any]:
    """Return a card type's keys. What is not known is left blank, and never guessed."""
    given = {"compute_capability": card.compute_capability, "pcie_generation": card.pcie_generation}
    return {
        "device": card.platform,
        "memory": _size(card.memory_bytes) if card.memory_bytes else None,
        **(_rates(card) if card.bandwidth_bytes_s else {"bandwidth": None, "tflops": None}),
        **{key: value for key, value in given.items() if value},
        **({} if card.pcie_p2p else {"pcie_p2p": False}),
    }


def _lowered_power(found: Found, card: CardType) -> str | None:
    limit_w = found.power_limit_w
    return (
        f"{limit_w:g} W" if limit_w and limit_w < _FULL_POWER * (card.rated_power_w or 0) else None
    )


def _memory_bytes(found: Found, profile: CardType | None) -> int | None:
    """Return the memory that torch would report, or None to leave it to the profile."""
    if found.usable_bytes or found.mig_slices_bytes:
        return found.usable_bytes or max(found.mig_slices_bytes or ())
    if not (total := found.total_bytes):
        return None
    if found.driver_bytes and found.driver_bytes < total:
        return total - found.driver_bytes
    if profile and total * (1 - _PROFILE_SHORTFALL) <= profile.memory_bytes <= total:
        return None
    return max(int(usable_gib(total / _GIB) * _GIB), total // 2)


def _mig_warning(found: Found) -> str:
    if slices := found.mig_slices_bytes:
        sizes = ", ".join(map(format_bytes, slices))
        return (
            f"MIG cuts it into slices of {sizes}, and a process can use only one. The memory is "
            "the largest slice's, and plans take its speed to be in proportion. Turn MIG off."
        )
    return "MIG is on, and these figures are the whole card's, which no process gets. Turn it off."


def _add_measurements(entry: ProbedCard, found: Found, times: CardTimes) -> None:
    from mixfleet.executor.tools.probe.fit import fit

    card = entry.type
    if card.device == "cpu":
        card = with_threads(card, found.threads or len(found.cores or ()))
    fitted = fit(card, times)
    entry.keys["measured"] = {**_rates(fitted.card), "native": dict(fitted.card.native_speed)}
    if not entry.known:
        entry.type = replace(fitted.card, native_speed=())
    if times.bandwidth_bytes_s:
        rates = ", ".join(f"{rate / 1e12:.3g} in {name}" for name, rate in times.flops)
        entry.comments.append(
            f"It reached {format_bandwidth(times.bandwidth_bytes_s)}, and TFLOP/s of {rates}. "
            "The peaks below are those that would give that."
        )
    typical = median(fitted.errors)
    entry.comments.append(
        f"Fitted to {len(fitted.errors)} steps of the native engine: half are within "
        f"{typical:.0%}, and all within {max(fitted.errors):.0%}."
    )
    if typical > _POOR_FIT:
        entry.warnings.append(
            f"its timings fit the cost model poorly, typically {typical:.0%} off. "
            "If the machine was busy, probe it again when it is idle."
        )


def _rates(card: CardType) -> dict[str, Any]:
    rates = {name: card.flops(name) for name in RATE_FORMATS}
    return {
        "bandwidth": format_bandwidth(card.bandwidth_bytes_s, exact=True),
        "tflops": {name: float(f"{rate / 1e12:.4g}") for name, rate in rates.items() if rate},
    }


def _size(size_bytes: int) -> str:
    return f"{size_bytes // _MIB} MiB"


def fleet_output(path: Path, *, force: bool) -> OutputFile:
    """Describe the output file. It is only added to, so it may be one that its owner typed."""

    def can_be_added_to(text: str) -> bool:
        FleetText(text, str(path))  # raises InputError, with the line and the cause
        return True

    return OutputFile(path, OutputKind("a fleet file that can be added to", can_be_added_to), force)


def open_fleet(output: OutputFile | None, inputs: Inputs | None = None) -> FleetText:
    """Check the output, and return the fleet file that it holds, or else a new one."""
    if output is None:
        return FleetText(HEADING, "the fleet file")
    with writing(output.path):
        is_file = not output.is_stream and output.path.is_file()
        objection = output.objection() if is_file else None
    if objection and _has_hosts(output.path):
        raise InputError(f"{objection} Correct it: not even --force replaces a fleet.")
    output.check(inputs)
    is_fleet = is_file and not objection
    text = read_text(output.path, MAX_FILE_BYTES) if is_fleet else ""
    return FleetText(text if text.strip() else HEADING, str(output.path))


def _has_hosts(path: Path) -> bool:
    """Whether it is meant as a fleet file, however damaged."""
    with suppress(InputError):
        return bool(re.search(r'(?im)^[{\s]*"?hosts?"?\s*:', read_text(path, MAX_FILE_BYTES)))
    return False


def add_hosts(fleet: FleetText, hosts: Sequence[HostFindings], *, replacing: bool) -> list[str]:
    """Add the hosts, and return the warnings, which the file also gets as comments."""
    warnings = []
    for host in hosts:
        warnings += _add_host(fleet, host, require_room(fleet, host.name, replacing=replacing))
    return warnings


def require_room(fleet: FleetText, name: str, *, replacing: bool) -> int | None:
    """Check that a host may have this name, and return the place of any entry it replaces."""
    entries = fleet.data("hosts")
    for place, entry in enumerate(entries if isinstance(entries, list) else []):
        keys = _keys(entry)
        own, count = str(keys.get("name") or f"host{place}"), str(keys.get("count") or "")
        stem, _, number = name.rpartition("-")
        if own == stem and count.isdecimal() and number.isdecimal() and int(number) < int(count):
            raise InputError(f"'{name}' is one of the {count} hosts '{own}'. Give another --name.")
        if own == name and not count:
            if not replacing:
                raise InputError(
                    f"The fleet already has a host '{name}'. Give another --name, "
                    "or --replace to renew its entry."
                )
            return place
    return None


def _keys(entry: object) -> dict[str, Any]:
    return {k.casefold(): v for k, v in entry.items() if v} if isinstance(entry, dict) else {}


def _add_host(fleet: FleetText, host: HostFindings, place: int | None) -> list[str]:
    """Add a host at the end, unless it replaces the entry at `place`."""
    old = {} if place is None else _keys(fleet.data("hosts")[place])
    warnings = [*host.warnings, *_lost_keys(old.get("cards"))]
    others = str([entry for i, entry in enumerate(fleet.data("hosts") or ()) if i != place])
    if taken := [card.uuid for card in host.cards if card.uuid and card.uuid in others]:
        warnings.append(f"{taken[0]} is already in the file, so this may be a host that it has.")
        host = replace(host, cards=tuple(replace(card, uuid=None) for card in host.cards))
    own = _own_types(fleet)
    cards = [
        card_entry(card, own.get(fold_name(card.name or "")), host.card_times.get(index))
        for index, card in enumerate(host.cards)
    ]
    if len(cards) > 1 and cards[0].type.device == "cpu" and host.link_times:
        _add_link_constants(cards, host)
    new = {card.type.name: card.type for card in cards if not card.known}
    new = {name: card for name, card in new.items() if fold_name(name) not in own}
    blank = [name for name, card in new.items() if not card.bandwidth_bytes_s]
    warnings += [f"'{name}' has no profile. {_BLANKS}" for name in blank]
    if new:
        notes = {name: [_BLANKS] if name in blank else ["As measured."] for name in new}
        fleet.add("card_types", {n: Commented(type_keys(c), notes[n]) for n, c in new.items()})
    entry: dict[str, Any] = {"name": host.name} | {k: old[k] for k in _KEPT_KEYS if k in old}
    if host.address:
        entry["address"] = host.address
    if host.nic_times:
        comment = "Measured over one TCP connection, to the host that it reached fastest."
        entry["nic"] = Commented(measured_link(host.nic_times, bits=True), [comment])
    entry["cards"] = Commented(_folded(cards), [host.source, *(f"Warning: {w}" for w in warnings)])
    entry |= wiring(host, [card.type for card in cards])
    if place is None:
        fleet.add("hosts", [entry])
    else:
        fleet.replace_host(place, entry)
    return [f"{host.name}: {warning}" for warning in warnings] + [
        f"{host.name}/{index}: {warning}"
        for index, card in enumerate(cards)
        for warning in card.warnings
    ]


def _lost_keys(cards: object) -> list[str]:
    """Warn of typed keys that are dropped, as nothing matches the cards found to those typed."""
    typed = {key for card in (cards if isinstance(cards, list) else [cards]) for key in _keys(card)}
    lost = (key for key in ("price", "reserved") if key in typed)
    return [f"the cards that it had before gave '{key}'. Give that again." for key in lost]


def _own_types(fleet: FleetText) -> Mapping[str, CardType | None]:
    """Read the file's card types, by folded name. None is for one that still has blanks."""
    types: dict[str, CardType | None] = {}
    entries = fleet.data("card_types")
    for name, keys in entries.items() if isinstance(entries, dict) else ():
        try:
            entry = validate(CardTypeEntry, YamlNode.from_data(keys, name))
            types[fold_name(name)] = replace(entry.to_type(name), name=name)
        except InputError:
            types[fold_name(name)] = None
    return types


def _add_link_constants(cards: Sequence[ProbedCard], host: HostFindings) -> None:
    """Set CPU cards' link constants. The link was timed as the engine uses it, so none is lost."""
    beyond_s = max(t.all_reduce_s - 2 * t.latency_s for t in host.link_times.values())
    for card in cards:
        card.keys["measured"]["native"] |= {
            "link_efficiency": 1,
            "all_reduce_overhead_s": float(f"{max(beyond_s, 0):.2g}"),
        }


def _folded(cards: Sequence[ProbedCard]) -> list[Commented]:
    """Write the cards' entries. Neighbours that nothing tells apart share one."""
    entries = []
    for card, run in groupby(cards):
        keys, count = card.keys, len(list(run))
        value: object = {"type": keys["type"], "count": count} | keys if count > 1 else keys
        if len(keys) == 1 and card.known:
            value = f"{count}x {keys['type']}"
        warnings = [f"Warning: {warning}" for warning in card.warnings]
        entries.append(Commented(value, [*card.comments, *warnings]))
    return entries
