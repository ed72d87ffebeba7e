"""Card types: the built-in profiles, the names they go by, and the keys that describe one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from mixfleet.common.errors import InputError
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
)
from mixfleet.common.yaml import YamlNode, parse_yaml
from mixfleet.hardware_profiles.engines import read_native_speed
from mixfleet.hardware_profiles.fleet import CardType, torch_device

RATE_FORMATS = ("fp32", "fp16", "bf16", "fp8", "fp4", "int8")

_NOT_DEVICES = ("gpu", "hip", "amd", "nvidia", "intel")
_PREFIX = re.compile(r"^(nvidia|geforce)+")
# These may be all that tells two of a user's types apart, so only built-in names ignore them.
_OTHER_BRANDS = re.compile(r"^(tesla|amd|instinct|radeon|huawei)+")
_SIZE = re.compile(r"[\s_-]([0-9]+) ?G(?:i?B)?\b", re.IGNORECASE)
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


@dataclass(frozen=True)
class CardProfile:
    """A built-in card type, with what is known about its names and its figures."""

    type: CardType
    aliases: tuple[str, ...]
    unverified: tuple[str, ...]  # keys whose figures are derived, or weakly sourced
    smaller_boards: bool  # boards with less memory report the same name


@cache
def card_profiles() -> tuple[CardProfile, ...]:
    paths = sorted(Path(__file__).with_name("card_profiles").glob("*.yaml"))
    return tuple(_read_profile(path) for path in paths)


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
    names = [*own, *(card.name for card in builtin_cards())]
    choices = [known for known in names if words and words <= set(known.casefold().split("-"))]
    if len(choices) > 1:
        raise InputError(
            f"'{name}' could be several cards. Choose from: {', '.join(choices)}. {_ANY_OTHER}"
        )
    raise InputError(f"unknown card '{name}'. {_hint(name, own, choices)} {_ANY_OTHER}")


def has_smaller_boards(card: CardType, typed: str) -> bool:
    """Whether a board with less memory could be meant."""
    shared = any(profile.smaller_boards for profile in card_profiles() if profile.type is card)
    return shared and not _SIZE.search(typed)


def reported_card(reported_name: str) -> CardType | None:
    """Look up the built-in type of a device that calls itself this, if there is one."""
    return _builtin_by_name().get(_unbranded(reported_name))


def same_card(reported_name: str, card_type: CardType) -> bool:
    """Whether a device that calls itself `reported_name` can be of this type.

    A user's own type has a name of their choosing, which rules out no device.
    """
    expected = _builtin_by_name().get(fold_name(card_type.name))
    if expected is None or expected.device == "cpu":
        return True
    return reported_card(reported_name) is expected


def fold_name(name: str) -> str:
    """Return a name without its case, spaces, dashes or "NVIDIA GeForce"."""
    return _PREFIX.sub("", re.sub(r"[\W_]", "", name.casefold()))


def with_threads(one_thread: CardType, threads: int) -> CardType:
    """Scale a CPU's rates to this many threads."""
    bandwidth = one_thread.bandwidth_bytes_s * (1 + (threads - 1) * _BANDWIDTH_GAIN_PER_THREAD)
    bandwidth = min(round(bandwidth, -6), _CPU_BANDWIDTH_CEILING_BYTES_S)
    rates = _scaled_rates(one_thread, 1 + (threads - 1) * _COMPUTE_GAIN_PER_THREAD)
    return replace(one_thread, bandwidth_bytes_s=bandwidth, **rates)


def mig_slice(whole: CardType, memory_bytes: int) -> CardType:
    """Scale a card's rates to a MIG slice that has this much of its memory.

    Bandwidth comes with the memory. The share of the cores is only near it.
    """
    share = min(memory_bytes / whole.memory_bytes, 1)
    bandwidth = whole.bandwidth_bytes_s * share
    return replace(whole, mig=True, bandwidth_bytes_s=bandwidth, **_scaled_rates(whole, share))


def _scaled_rates(card: CardType, factor: float) -> dict[str, Any]:
    rates = {f"{name}_flops": card.flops(name) for name in RATE_FORMATS}
    return {name: max(round(rate * factor, -6), 1e6) for name, rate in rates.items() if rate}


def _read_profile(path: Path) -> CardProfile:
    file = validate(_ProfileFile, parse_yaml(path.read_text(encoding="utf-8"), path.name))
    return CardProfile(file.to_type(path.stem), file.aliases, file.unverified, file.smaller_boards)


@cache
def _builtin_by_name() -> dict[str, CardType]:
    return {
        fold_name(name): profile.type
        for profile in card_profiles()
        for name in (profile.type.name, *profile.aliases)
    }


def _unbranded(name: str) -> str:
    return _OTHER_BRANDS.sub("", fold_name(name))


def _hint(name: str, own: Mapping[str, CardType], longer: list[str]) -> str:
    """Suggest what an unknown card name may have meant.

    One digit or letter tells two models apart, so a near name is seldom the same card.
    `longer` are the names that have all of this one's words.
    """
    names = {alias: card.name for alias, card in _builtin_by_name().items()}
    names |= {fold_name(key): key for key in own}
    typed = _unbranded(name)
    if meant := [names[known] for known in names if _characters(known) == _characters(typed)]:
        return f"Did you mean '{meant[0]}'?"
    for suffix, keys in ((_SLICE, ", mig: true"), (_SIZE, "")):
        if (stated := suffix.search(name)) and (card := reported_card(suffix.sub("", name))):
            return f"Write it as {{type: {card.name}, memory: {stated[1]} GiB{keys}}}."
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
