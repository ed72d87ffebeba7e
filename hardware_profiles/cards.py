"""Card types: the built-in profiles, the names they go by, and the keys that describe one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from mixfleet.common.errors import InputError
from mixfleet.common.units import parse_bandwidth, parse_bytes
from mixfleet.common.yaml import YamlNode, parse_yaml
from mixfleet.hardware_profiles.engines import read_native_speed
from mixfleet.hardware_profiles.fleet import CardType, torch_device

RATE_FORMATS = ("fp32", "fp16", "bf16", "fp8", "int8")

_NOT_DEVICES = ("gpu", "hip", "amd", "nvidia", "intel")
_REQUIRED_KEYS = ("memory", "bandwidth", "tflops")
_OPTIONAL_KEYS = (
    "name",
    "device",
    "compute_capability",
    "pcie_generation",
    "nvlink",
    "nvlink_pairs_only",
    "mig",
    "native",
    "source",
)
_PROFILE_KEYS = ("aliases", "unverified", "smaller_boards")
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


@dataclass(frozen=True)
class CardProfile:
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
    """The type that goes by this name. A fleet's `own` types come before the built-in ones."""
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
    """The built-in type of a device that calls itself this, if there is one."""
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
    """A name without its case, spaces, dashes or "NVIDIA GeForce"."""
    return _PREFIX.sub("", re.sub(r"[\W_]", "", name.casefold()))


def with_threads(one_thread: CardType, threads: int) -> CardType:
    """A CPU's rates on this many threads."""
    bandwidth = one_thread.bandwidth_bytes_s * (1 + (threads - 1) * _BANDWIDTH_GAIN_PER_THREAD)
    bandwidth = min(round(bandwidth, -6), _CPU_BANDWIDTH_CEILING_BYTES_S)
    rates = _scaled_rates(one_thread, 1 + (threads - 1) * _COMPUTE_GAIN_PER_THREAD)
    return replace(one_thread, bandwidth_bytes_s=bandwidth, **rates)


def mig_slice(whole: CardType, memory_bytes: int) -> CardType:
    """The rates of a slice that has this much of the card's memory.

    Bandwidth comes with the memory. The share of the cores is only near it.
    """
    share = min(memory_bytes / whole.memory_bytes, 1)
    bandwidth = whole.bandwidth_bytes_s * share
    return replace(whole, mig=True, bandwidth_bytes_s=bandwidth, **_scaled_rates(whole, share))


def _scaled_rates(card: CardType, factor: float) -> dict[str, Any]:
    rates = {f"{name}_flops": card.flops(name) for name in RATE_FORMATS}
    return {name: max(round(rate * factor, -6), 1e6) for name, rate in rates.items() if rate}


def read_card_type(name: str, node: YamlNode) -> CardType:
    """One entry of a fleet file's `card_types`."""
    return _card_type(name, node.fields(f"card type '{name}'", _REQUIRED_KEYS, _OPTIONAL_KEYS))


def read_figures(fields: Mapping[str, YamlNode]) -> dict[str, Any]:
    """Whichever of `memory`, `bandwidth`, `tflops` and `native` are given, for a CardType."""
    figures: dict[str, Any] = {}
    if memory := fields.get("memory"):
        figures["memory_bytes"] = memory.parse(parse_bytes)
        if not figures["memory_bytes"]:
            raise memory.mismatch("a size above zero")
    if bandwidth := fields.get("bandwidth"):
        figures["bandwidth_bytes_s"] = bandwidth.parse(parse_bandwidth)
    if tflops := fields.get("tflops"):
        for name, rate in tflops.fields("'tflops'", optional=RATE_FORMATS).items():
            rate.number(most=1e6, least=1e-6)
            # Scaling the decimal text keeps a saved rate exact.
            figures[f"{name}_flops"] = float(Decimal(rate.text()).scaleb(12))
    if native := fields.get("native"):
        figures["native_speed"] = read_native_speed(native)
    return figures


def _card_type(name: str, fields: Mapping[str, YamlNode]) -> CardType:
    def optional(key: str, read: Any, default: object = None) -> Any:
        return read(fields[key]) if key in fields else default

    platform = optional("device", _platform, "cuda")
    card = CardType(
        name=optional("name", YamlNode.text, name),
        device=torch_device(platform),
        rocm=platform == "rocm",
        mig=optional("mig", YamlNode.flag, False),
        compute_capability=optional("compute_capability", YamlNode.number),
        pcie_generation=optional("pcie_generation", YamlNode.integer),
        nvlink_bytes_s=optional("nvlink", lambda node: node.parse(parse_bandwidth)),
        nvlink_pairs_only=optional("nvlink_pairs_only", YamlNode.flag, False),
        source=optional("source", YamlNode.text, ""),
        **read_figures(fields),
    )
    if not (card.fp32_flops or card.fp16_flops or card.bf16_flops):
        raise fields["tflops"].error("'tflops' needs a rate for bf16, fp16 or fp32.")
    return card


def _platform(node: YamlNode) -> str:
    device = node.text().casefold()
    misspelt = get_close_matches(device, ("cuda", "rocm"), cutoff=0.75) not in ([], [device])
    if misspelt or device in _NOT_DEVICES or not re.fullmatch(r"[a-z_]+", device):
        raise node.mismatch("rocm or a torch device type, such as cuda, xpu, npu or cpu")
    return device


def _read_profile(path: Path) -> CardProfile:
    node = parse_yaml(path.read_text(encoding="utf-8"), path.name)
    fields = node.fields("a profile", _REQUIRED_KEYS, (*_OPTIONAL_KEYS, *_PROFILE_KEYS))
    aliases, unverified = (
        tuple(item.text() for item in fields[key].items()) if key in fields else ()
        for key in ("aliases", "unverified")
    )
    smaller_boards = "smaller_boards" in fields and fields["smaller_boards"].flag()
    return CardProfile(_card_type(path.stem, fields), aliases, unverified, smaller_boards)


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
    """One digit or letter tells two models apart, so a near name is seldom the same card.

    `longer` are the names that have all of this one's words.
    """
    names = {alias: card.name for alias, card in _builtin_by_name().items()}
    names |= {fold_name(key): key for key in own}
    typed = _unbranded(name)
    if meant := [names[known] for known in names if _characters(known) == _characters(typed)]:
        return f"Did you mean '{meant[0]}'?"
    for suffix, keys in ((_SLICE, ", mig: true"), (_SIZE, "")):
        if (size := suffix.search(name)) and (card := reported_card(suffix.sub("", name))):
            return f"Write it as {{type: {card.name}, memory: {size[1]} GiB{keys}}}."
    # Another letter before the same number is another generation, and the least likely meant.
    near = sorted(get_close_matches(typed, names, n=8), key=lambda known: known[0] != typed[0])
    similar = [*dict.fromkeys([*longer, *map(names.__getitem__, near)])][:3]
    if not similar:
        return "`mixfleet cards` lists the built-in ones."
    return f"Other cards have similar names: {', '.join(similar)}."


def _characters(folded_name: str) -> tuple[list[str], list[str]]:
    """What survives a slip of typing, such as swapped letters or an O for a zero."""
    plain = folded_name.translate(_LOOKALIKES)
    return re.findall("[0-9]", plain), sorted(plain)
