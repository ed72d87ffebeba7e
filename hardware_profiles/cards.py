"""Card types: the built-in profiles, the names they go by, and the keys that describe one."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from mixfleet.common.errors import InputError
from mixfleet.common.units import format_bytes
from mixfleet.common.validation import (
    SIZE,
    Bandwidth,
    Count,
    Flag,
    LocatedSection,
    Name,
    Several,
    Spelling,
    Text,
    number,
    optional,
    required,
    text_like,
    validate,
    whole,
)
from mixfleet.common.yaml import YamlNode, parse_yaml
from mixfleet.hardware_profiles.catalogue import CardProfile, catalogue_profiles, usable_gib
from mixfleet.hardware_profiles.engines import read_native_speed
from mixfleet.hardware_profiles.fleet import CardType, torch_device

RATE_FORMATS = ("fp32", "fp16", "bf16", "fp8", "fp4", "int8")
SLICE_SHARE = 0.94  # of the GB in a MIG slice's name, that it reports as GiB at the least

_NOT_DEVICES = ("gpu", "hip", "amd", "nvidia", "intel")
_PREFIX = re.compile(r"^(nvidia|geforce)+")
# These may be all that tells two of a user's types apart, so only built-in names ignore them.
_OTHER_BRANDS = re.compile(r"^(tesla|amd|instinct|radeon|huawei|intel)+")
_FILLER_WORDS = ("blackwell", "data center gpu", "edition", "generation", "graphics", "oam")
_FILLER = re.compile(rf"\((r|tm)\)|\b({'|'.join(_FILLER_WORDS)})\b", re.IGNORECASE)
_SIZE = re.compile(r"(?:^|[\s_(-])([1-9][0-9]{0,3}) ?G(?:i?B)?\b", re.IGNORECASE)
_LEAST_OF_SOLD = 0.9  # a board's GiB over the GB that it is sold as
_GEFORCE = re.compile(r"geforce|gtx|titan|\b(rtx)?[ -]?[2-6]0[5-9]0(?![0-9])", re.IGNORECASE)
_MAKERS = {
    "rocm": re.compile(r"\b(amd|radeon|instinct|(rx|mi)[ -]?[0-9])", re.IGNORECASE),
    "xpu": re.compile(r"\b(intel|arc)\b(?!.*gaudi)", re.IGNORECASE),
    "npu": re.compile(r"\b(huawei|ascend)", re.IGNORECASE),
}
_SLICE = re.compile(r"\s+MIG\s+\S*?\.([0-9]+)gb\S*$", re.IGNORECASE)
_LOOKALIKES = str.maketrans("oi", "01")
_ANY_OTHER = "Any other card can be described under 'card_types' in a fleet file."

# Measured: a second thread took 14 GB/s to 26, and 140 GFLOP/s to 275. The ceiling is assumed:
# threads share the memory channels, and two of DDR5 deliver about this much.
_BANDWIDTH_GAIN_PER_THREAD = 12 / 14
_COMPUTE_GAIN_PER_THREAD = 135 / 140
_CPU_BANDWIDTH_CEILING_BYTES_S = 60e9


def _read_platform(node: YamlNode) -> str:
    device = node.text().casefold()
    misspelt = get_close_matches(device, ("cuda", "rocm"), cutoff=0.75) not in ([], [device])
    if misspelt or device in _NOT_DEVICES or not re.fullmatch(r"[a-z_]+", device):
        raise node.mismatch("rocm or a torch device type, such as cuda, xpu, npu or cpu")
    return device


def _read_watts(node: YamlNode) -> float:
    match = re.fullmatch(r"([1-9][0-9]{0,3}(?:\.[0-9]{1,2})?)\s*(?i:w|watts?)", node.text())
    if not match:
        raise node.mismatch("a power in watts, such as 300 W")
    return float(match[1])


def _write_tflops(exact: Decimal) -> float | str:
    """Return a number, or text in the rare case that a float would lose its last digit."""
    return float(exact) if Decimal(str(float(exact))) == exact else str(exact)


Platform = Annotated[str, Spelling(_read_platform, json=text_like("cuda", "rocm", "cpu"))]
MemorySize = Annotated[int, SIZE.within("a size above zero", gt=0)]
# A decimal, so that scaling it to FLOP/s keeps a saved rate exact.
Tflops = Annotated[Decimal, replace(number(1e6, least=1e-6), write=_write_tflops)]
Power = Annotated[
    float, Spelling(_read_watts, json=text_like("300 W"), write=lambda watts: f"{watts:g} W")
]
NativeSpeed = Annotated[dict[str, float], Spelling(read_native_speed)]


@dataclass(kw_only=True)
class Rates(LocatedSection):
    """Dense peak TFLOP/s, by number format."""

    fp32: Tflops | None = None
    fp16: Tflops | None = None
    bf16: Tflops | None = None
    fp8: Tflops | None = None
    fp4: Tflops | None = None
    int8: Tflops | None = None


@dataclass(kw_only=True)
class Figures(LocatedSection):
    """The figures of a card that can be measured."""

    memory: MemorySize | None = optional("The total that torch reports.")
    bandwidth: Bandwidth | None = optional("Peak memory bandwidth.")
    tflops: Rates | None = optional("Dense peak rates, by format.")
    native: NativeSpeed | None = optional("The native engine's speed, from `mixfleet probe`.")

    def type_fields(self) -> dict[str, Any]:
        """Return those that were given, under their names in CardType."""
        rates = self.tflops.given() if self.tflops else {}
        figures = {
            "memory_bytes": self.memory,
            "bandwidth_bytes_s": self.bandwidth,
            "native_speed": None if self.native is None else tuple(self.native.items()),
            **{f"{name}_flops": float(rate.scaleb(12)) for name, rate in rates.items()},
        }
        return {name: value for name, value in figures.items() if value is not None}


@dataclass(kw_only=True)
class CardTypeEntry(Figures):
    """A type of card, as a fleet file's `card_types` or a built-in profile gives it."""

    what = "card type '{key}'"

    memory: MemorySize = required("The total that torch reports.")
    bandwidth: Bandwidth = required("Peak memory bandwidth.")
    tflops: Rates = required("Dense peak rates, by format.")
    name: Name | None = optional("The name that plans show.")
    device: Platform | None = optional("A torch device type, or rocm. By default cuda.")
    compute_capability: Annotated[float, number()] | None = optional("For NVIDIA cards.")
    pcie_generation: Count | None = optional("Chooses the host's default link.")
    pcie_lanes: Annotated[int, whole(16)] = optional("Narrows that link.", 16)
    pcie_p2p: Flag = optional("Whether two such cards have peer-to-peer access over PCIe.", True)
    rated_power: Power | None = optional("The board's rated power.")
    power_limit: Power | None = optional("A limit on its power, as `nvidia-smi -pl` sets.")
    nvlink: Bandwidth | None = optional("The bandwidth of its NVLink, or its maker's equivalent.")
    nvlink_pairs_only: Flag = optional("Whether that joins only two cards.", False)
    mig: Flag = optional("Whether these are the figures of a MIG slice.", False)
    source: Text = optional("Where the figures came from.", "")

    def to_type(self, name: str) -> CardType:
        """Make the card type, which has this name unless the entry gives another."""
        if not (self.tflops.fp32 or self.tflops.fp16 or self.tflops.bf16):
            raise self.at("tflops").error("'tflops' needs a rate for bf16, fp16 or fp32.")
        return CardType(
            name=self.name or name,
            device=torch_device(self.device or "cuda"),
            rocm=self.device == "rocm",
            mig=self.mig,
            compute_capability=self.compute_capability,
            pcie_generation=self.pcie_generation,
            pcie_lanes=self.pcie_lanes,
            pcie_p2p=self.pcie_p2p,
            rated_power_w=self.rated_power,
            power_limit_w=self.power_limit,
            nvlink_bytes_s=self.nvlink,
            nvlink_pairs_only=self.nvlink_pairs_only,
            source=self.source,
            **self.type_fields(),
        )


@dataclass(kw_only=True)
class _ProfileFile(CardTypeEntry):
    what = "a profile"

    aliases: Several[Text] = ()
    unverified: Several[Text] = ()
    smaller_boards: Flag = False


@cache
def card_profiles() -> tuple[CardProfile, ...]:
    """Return the table's cards, and then those that have a file. A file replaces a row."""
    paths = sorted(Path(__file__).with_name("card_profiles").glob("*.yaml"))
    profiles = [*catalogue_profiles(), *map(_read_profile, paths)]
    return tuple({profile.type.name: profile for profile in profiles}.values())


def builtin_cards() -> tuple[CardType, ...]:
    return tuple(profile.type for profile in card_profiles())


def card_type(name: str, own: Mapping[str, CardType] | None = None) -> CardType:
    """Look up a card type by name. A fleet's `own` types come before the built-in ones."""
    own = own or {}
    for key, candidate in own.items():
        if fold_name(key) == fold_name(name):
            return candidate
    if found := reported_card(name):
        return found
    words = {*map(_unbranded, re.split(r"[\s_-]+", _SIZE.sub(r" \1GB", name)))} - {""}
    choices = [known for known, its in _words_by_name(own).items() if words and words <= its]
    if len(choices) > 1:
        raise InputError(
            f"'{name}' could be several cards. Choose from: {', '.join(choices)}. {_ANY_OTHER}"
        )
    if hint := _what_was_meant(name, own, choices):
        raise InputError(f"unknown card '{name}'. {hint} {_ANY_OTHER}")
    raise InputError(
        f"unknown card '{name}'. {_similar(name, own, choices)} To describe it, add this to the "
        f"fleet file, and fill it in from its datasheet:\n{blank_entry(name)}"
    )


def reported_card(reported_name: str) -> CardType | None:
    """Look up the built-in type of a device that calls itself this, if there is one.

    A size in the name chooses among the boards that share the rest of it.
    """
    profiles = _builtin_by_name()
    if profile := profiles.get(_unbranded(_SIZE.sub(r" \1GB", reported_name))):
        return profile.type
    bare, gb = _without_size(reported_name)
    profile = profiles.get(_unbranded(bare))
    return profile.boards.get(gb) if profile and gb else None


def profile_of(card: CardType) -> CardProfile | None:
    """Return the profile of a built-in type, and None for a user's own, whatever its name."""
    profile = _builtin_by_name().get(_unbranded(card.name))
    boards = [profile.type, *profile.boards.values()] if profile else []
    return profile if any(board is card for board in boards) else None


def board_with(card: CardType, memory_bytes: int) -> CardType:
    """Return the board of a built-in card's name that has about this much memory, if any does."""
    profile = profile_of(card)
    for gb, board in profile.boards.items() if profile else ():
        if is_sold_as(memory_bytes, gb):
            return board
    return card


def is_sold_as(memory_bytes: int, gb: int) -> bool:
    """Whether a board that is sold with so many GB can have this much memory."""
    return _LEAST_OF_SOLD * gb <= memory_bytes / 2**30 <= gb


def profiles_beginning(start: str) -> list[CardProfile]:
    """Return the cards whose name may have been cut to `start`, to make room for three dots."""
    before, _, last = start.rpartition(" ")
    if last and any(word.startswith(last.casefold()) for word in _FILLER_WORDS):
        start = before
    # Where a GeForce card's name was cut between words, a "Ti" would have fitted.
    least_lost = 4 if is_geforce(start) and not last else 0
    stem = _unbranded(start)
    found = {
        profile.type.name: profile
        for name, profile in _builtin_by_name().items()
        if name.startswith(stem) and len(name) - len(stem) >= least_lost
    }
    return list(found.values())


def has_smaller_boards(card: CardType, typed: str) -> bool:
    """Whether a board with less memory could be meant."""
    profile = profile_of(card)
    return bool(profile and profile.smaller_boards and not _SIZE.search(typed))


def same_card(reported_name: str, card_type: CardType) -> bool:
    """Whether a device that calls itself `reported_name` can be of this type.

    A user's own type has a name of their choosing, which rules out no device.
    """
    expected = _builtin_by_name().get(fold_name(card_type.name))
    if expected is None or expected.type.device == "cpu":
        return True
    found = reported_card(reported_name)
    return found is not None and found.name == expected.type.name


def is_geforce(name: str) -> bool:
    """Whether a name that no profile has is that of a GeForce card."""
    return bool(_GEFORCE.search(name))


def blank_entry(name: str) -> str:
    """Write a `card_types` entry for an unknown card, with only what its name gives filled in."""
    _, gb = _without_size(name)
    memory = f" {usable_gib(gb, ecc=not is_geforce(name))} GiB" if gb else ""
    lines = {
        f"memory:{memory}": "as torch reports it: about 22 GiB of 24 GB",
        "bandwidth:": "such as 900 GB/s",
        "tflops: {fp16: , bf16: , fp8: , int8: }": "dense; leave blank what it lacks",
    }
    if device := next((device for device, maker in _MAKERS.items() if maker.search(name)), None):
        lines[f"device: {device}"] = "from its name"
    else:
        lines["compute_capability:"] = "such as 8.6; for another maker, give 'device'"
    if is_geforce(name):
        lines["pcie_p2p: false"] = "as on every GeForce card"
    keys = "".join(f"\n    {key:24}  # {comment}" for key, comment in lines.items())
    return f"card_types:\n  {json.dumps(name, ensure_ascii=False)}:{keys}"


def fold_name(name: str) -> str:
    """Return a name without its case, spaces, dashes or "NVIDIA GeForce"."""
    return _PREFIX.sub("", re.sub(r"[\W_]", "", name.casefold()))


def with_threads(one_thread: CardType, threads: int) -> CardType:
    """Scale a CPU's rates to this many threads."""
    bandwidth = one_thread.bandwidth_bytes_s * (1 + (threads - 1) * _BANDWIDTH_GAIN_PER_THREAD)
    bandwidth = min(round(bandwidth, -6), _CPU_BANDWIDTH_CEILING_BYTES_S)
    rates = _scaled_rates(one_thread, 1 + (threads - 1) * _COMPUTE_GAIN_PER_THREAD)
    return replace(one_thread, bandwidth_bytes_s=bandwidth, **rates)


def mig_slice(card: CardType, memory_bytes: int) -> CardType:
    """Scale a card's rates to a MIG slice that has this much of its memory.

    Bandwidth comes with the memory. The share of the cores is only near it.
    """
    share = min(memory_bytes / card.memory_bytes, 1)
    bandwidth = card.bandwidth_bytes_s * share
    return replace(card, mig=True, bandwidth_bytes_s=bandwidth, **_scaled_rates(card, share))


def _scaled_rates(card: CardType, factor: float) -> dict[str, Any]:
    rates = {f"{name}_flops": card.flops(name) for name in RATE_FORMATS}
    return {name: max(round(rate * factor, -6), 1e6) for name, rate in rates.items() if rate}


def _read_profile(path: Path) -> CardProfile:
    file = validate(_ProfileFile, parse_yaml(path.read_text(encoding="utf-8"), path.name))
    return CardProfile(file.to_type(path.stem), file.aliases, file.unverified, file.smaller_boards)


@cache
def _builtin_by_name() -> dict[str, CardProfile]:
    return {
        _unbranded(name): profile
        for profile in card_profiles()
        for name in (profile.type.name, *profile.aliases)
    }


def _unbranded(name: str) -> str:
    return _OTHER_BRANDS.sub("", fold_name(_FILLER.sub(" ", name.replace("_", " "))))


def _without_size(name: str) -> tuple[str, int | None]:
    """Split a name such as "4090 48GB" into the rest and its GB."""
    sizes = _SIZE.findall(name)
    return (_SIZE.sub(" ", name), int(sizes[0])) if len(sizes) == 1 else (name, None)


def _words_by_name(own: Mapping[str, CardType]) -> dict[str, set[str]]:
    """Return the words of each known name, with the sizes that the card is sold in."""
    words = {name: set(name.casefold().split("-")) for name in own}
    for profile in card_profiles():
        sizes = (f"{gb}gb" for gb in profile.boards)
        words.setdefault(profile.type.name, {*profile.type.name.casefold().split("-"), *sizes})
    return words


def _shown_names(own: Mapping[str, CardType]) -> dict[str, str]:
    names = {alias: profile.type.name for alias, profile in _builtin_by_name().items()}
    return names | {fold_name(key): key for key in own}


def _what_was_meant(name: str, own: Mapping[str, CardType], longer: list[str]) -> str | None:
    """Say how to write a name that is surely of a known card.

    One digit or letter tells two models apart, so a near name is seldom the same card.
    `longer` are the names that have all of this one's words.
    """
    names, typed = _shown_names(own), _unbranded(name)
    if meant := [names[known] for known in names if _characters(known) == _characters(typed)]:
        return f"Did you mean '{meant[0]}'?"
    if (stated := _SLICE.search(name)) and (card := reported_card(_SLICE.sub("", name))):
        memory = f"{int(stated[1]) * SLICE_SHARE:.3g} GiB"
        return f"Write it as {{type: {card.name}, memory: {memory}, mig: true}}."
    bare, gb = _without_size(name)
    if gb and (profile := _builtin_by_name().get(_unbranded(bare))):
        card = profile.type
        sold = " or ".join(f"{each} GB" for each in sorted(profile.boards))
        other = f" The {longer[0]} has {gb} GB." if longer else ""
        return (
            f"The {card.name} has {sold or format_bytes(card.memory_bytes)}.{other} If yours "
            f"differs, write {{type: {card.name}, memory: SIZE}}, with the size that torch reports."
        )
    return None


def _similar(name: str, own: Mapping[str, CardType], longer: list[str]) -> str:
    names, typed = _shown_names(own), _unbranded(name)
    # Another letter before the same number is another generation, and the least likely meant.
    near = sorted(get_close_matches(typed, names, n=8), key=lambda known: known[0] != typed[0])
    similar = [*dict.fromkeys([*longer, *map(names.__getitem__, near)])][:3]
    if not similar:
        return "`mixfleet cards` lists the built-in ones."
    return f"Other cards have similar names: {', '.join(similar)}."


def _characters(folded_name: str) -> tuple[list[str], list[str]]:
    """Return what survives a slip of typing, such as swapped letters or an O for a zero."""
    plain = folded_name.translate(_LOOKALIKES)
    return re.findall("[0-9]", plain), sorted(plain)
