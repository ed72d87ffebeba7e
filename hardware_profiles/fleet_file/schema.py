"""The fleet file's keys, as models that give its validation, its JSON Schema and its writer.

A model checks each value by itself. `load` and `hosts` check what must hold between values.
"""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, get_args

from pydantic.json_schema import GenerateJsonSchema

from mixfleet.common.units import parse_bytes
from mixfleet.common.validation import (
    SIZE,
    Count,
    Flag,
    Fraction,
    JsonSchema,
    LocatedSection,
    Name,
    Several,
    Spelling,
    Text,
    adapter,
    listed,
    number,
    one_of,
    optional,
    required,
    whole,
)
from mixfleet.common.yaml import YamlNode
from mixfleet.hardware_profiles.cards import (
    CardTypeEntry,
    Figures,
    MemorySize,
    Power,
    builtin_cards,
    fold_name,
)
from mixfleet.hardware_profiles.fleet import Role
from mixfleet.hardware_profiles.fleet_file.defaults import (
    Defaults,
    KvFormat,
    ModelEntry,
    WeightFormat,
)
from mixfleet.hardware_profiles.instruction_sets import INSTRUCTION_SETS
from mixfleet.hardware_profiles.links import CardLinkEntry, LinkEntry, link_profiles

FLEET_FORMAT = 1
MAX_MODELS = 32
MAX_MICROBATCHES = 1024
MAX_DRAFT_TOKENS = 128
CARD_SEPARATOR = r",|\s\+\s"  # as in "2x A10 + 1x L4"
_MAX_THREADS = 10_000
_MAX_PRICE = 1e12  # in any currency


def read_indices(node: YamlNode) -> tuple[int, ...]:
    """Read numbers and ranges with both ends included, as `taskset` and `nvidia-smi` write them."""
    indices: dict[int, None] = {}
    for item in node.words():
        match = re.fullmatch(r"([0-9]{1,4})(?:\s*-\s*([0-9]{1,4}))?", item.text())
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise item.mismatch("numbers or ranges, such as [0, 1] or 0-3")
        for index in span:
            if index in indices:
                raise item.error(f"{index} is listed twice.")
            indices[index] = None
    return tuple(indices)


def _read_cores(node: YamlNode) -> tuple[int, ...]:
    # `cores: 8` could be eight cores or core number eight.
    if isinstance(node.value, str) and node.text().isdigit():
        raise node.mismatch("core numbers, such as [0, 1] or 0-7 (a count goes in 'threads')")
    return read_indices(node)


def _read_card_types(node: YamlNode) -> dict[str, YamlNode]:
    first_named: dict[str, str] = {}
    for name, entry in node.entries().items():
        if (first := first_named.setdefault(fold_name(name), name)) != name:
            raise entry.error(
                f"'{name}' and '{first}' are one name: case, spaces and dashes do not count."
            )
    return node.entries()


_INDICES = Spelling(
    read_indices, json=lambda _: {"type": ["array", "string"], "examples": [[0, 1], "0-7"]}
)
_SIZE_OR_ZERO = replace(
    SIZE,
    read=lambda node: 0 if node.text() == "0" else node.parse(parse_bytes),
    json=lambda schema: {"anyOf": [SIZE.json(schema), {"const": 0}]},
)
Cores = Annotated[tuple[int, ...], replace(_INDICES, read=_read_cores)]
CardTypes = Annotated[dict[str, CardTypeEntry], Spelling(_read_card_types)]
HourlyPrice = Annotated[float, number(_MAX_PRICE, least=0)]
InstructionSet = Annotated[str, one_of("instruction set", INSTRUCTION_SETS)]
CardName = Annotated[
    str, Spelling(json=lambda text: text | {"examples": [card.name for card in builtin_cards()]})
]
# What a name such as nvlink means depends on the cards, so it stays text until they are known.
CardLink = Annotated[
    CardLinkEntry | str,
    Spelling(
        lambda node: node if node.is_mapping else node.text(),
        json=lambda union: union | {"examples": [link.name for link in link_profiles()]},
    ),
]


@dataclass(kw_only=True)
class CardEntry(LocatedSection):
    """One card of a host, or several like ones."""

    what = "a card"
    shorthand = "type"

    type: CardName = required("A built-in type, or one of `card_types`.")
    count: Count | None = optional("That many like cards.")
    memory: MemorySize | None = optional("The total that torch reports.")
    reserved: Annotated[int, _SIZE_OR_ZERO] = optional("Memory to leave alone.", 0)
    price: HourlyPrice | None = optional("The price of one card for an hour.")
    power_limit: Power | None = optional("A limit on its power, as `nvidia-smi -pl` sets.")
    mig: Flag = optional("Whether it is a MIG slice, as fast as its share of the memory.", False)
    measured: Figures | None = optional("Figures that replace the profile's.")
    threads: Annotated[int, whole(_MAX_THREADS)] | None = optional("A CPU card's threads.")
    cores: Cores = optional("The CPU cores for its worker.", ())
    uuid: Text | None = optional("The device's UUID.")
    instructions: InstructionSet | None = optional("The newest that a CPU card may use.")


@dataclass(kw_only=True)
class GroupEntry(LocatedSection):
    """Cards of one host with a link of their own."""

    what = "a topology group"

    cards: Annotated[tuple[int, ...], _INDICES] = required("Their places in the host, from 0.")
    link: CardLink = required("The link among them.")


@dataclass(kw_only=True)
class HostEntry(LocatedSection):
    """One machine, or several like ones."""

    what = "a host"

    name: Name | None = optional("The cards of host a100 are a100/0, a100/1 and so on.")
    count: Count | None = optional("That many like hosts, named NAME-0, NAME-1 and so on.")
    zone: Name = optional("Its site or rack, for `links`.", "default")
    address: Text | None = optional("Its host name or IP address.")
    interface: Text | None = optional("The network interface to use.")
    cards: Annotated[tuple[CardEntry, ...], listed(CARD_SEPARATOR)] = required(
        "In device order, such as `4x L40S`."
    )
    link: CardLink | None = optional("Between any two of its cards. By default, PCIe.")
    nic: LinkEntry | None = optional("Its NIC, shared by its cards. By default, `network`.")
    topology: Several[GroupEntry] = optional("Groups of its cards with a better link.", ())
    kv_offload: Annotated[int, _SIZE_OR_ZERO] = optional(
        "Host memory that its replicas may keep cached prefixes in.", 0
    )


@dataclass(kw_only=True)
class ZoneLinkEntry(LinkEntry):
    """A link that all traffic between two zones shares."""

    what = "a zone link"
    shorthand = ""

    between: Annotated[tuple[Name, ...], listed(",")] = required("Two zones.")


@dataclass(kw_only=True)
class StageEntry(LocatedSection):
    """One pipeline stage of a pinned replica."""

    what = "a stage"

    cards: Annotated[tuple[Text, ...], listed(",")] = required("Cards of one host, as in a100/0.")
    layers: Count | None = optional("How many. By default the solver chooses.")


@dataclass(kw_only=True)
class LimitsEntry(LocatedSection):
    """A pin's batch limits. The cards' memory bounds all of them but the microbatches."""

    max_sequences: Count | None = None
    max_batch_tokens: Count | None = None
    max_context: Count | None = None
    kv_tokens: Count | None = None
    microbatches: Annotated[int, whole(MAX_MICROBATCHES)] | None = None


@dataclass(kw_only=True)
class SpeculationEntry(LocatedSection):
    """A pin's speculative decoding."""

    shorthand = "draft"

    draft: Text = required("ngram, mtp, or a model.")
    tokens: Annotated[int, whole(MAX_DRAFT_TOKENS)] | None = optional("How far ahead.")
    acceptance: Fraction | None = optional("The chance that one more draft token is accepted.")


@dataclass(kw_only=True)
class PinEntry(LocatedSection):
    """A replica that the user places."""

    what = "a pin"
    model: Name | None = optional("With `models`, the name of the one that it serves.")

    role: Annotated[Role, one_of("role", get_args(Role))] | None = optional("The phases it serves.")
    limits: LimitsEntry | None = optional("Batch limits. The solver fills in the rest.")
    weights: WeightFormat | None = optional("The weights' format.")
    kv: KvFormat | None = optional("The KV cache's format.")
    speculation: SpeculationEntry | None = optional("ngram, mtp or a draft model, or its keys.")
    stages: Several[StageEntry] = required("In pipeline order.")


@dataclass(kw_only=True)
class FleetFile(LocatedSection):
    """Hosts, their cards, and the links between them."""

    what = "a fleet file"

    format: Annotated[int, whole(FLEET_FORMAT)] = optional("The version of this format.", 1)
    name: Name | None = optional("The fleet's name. By default, the file's.")
    defaults: Defaults | None = optional("Flags of `mixfleet plan`. The command line's win.")
    models: Several[ModelEntry] = optional("Several models that share the fleet.", ())
    network: LinkEntry | None = optional("Each host's NIC. By default 10 Gbit/s and 0.2 ms.")
    card_types: CardTypes | None = optional("Your own types of card, by name.")
    hosts: Several[HostEntry] = required("The machines, and the cards in each.")
    links: Several[ZoneLinkEntry] = optional("Links between zones.", ())
    pin: Several[PinEntry] = optional("Replicas that you place. The solver places the rest.", ())
    current: Several[PinEntry] = optional("The replicas that run today, written as pins.", ())


class _ForEditors(GenerateJsonSchema):
    """Leaves out the titles, and the nulls that stand for keys that are left out."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> JsonSchema:
        return self.generate_inner(schema["schema"])

    default_schema = nullable_schema


def fleet_schema() -> JsonSchema:
    """Return the JSON Schema, which has each key's usual spelling. The loader takes more."""
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **adapter(FleetFile).json_schema(schema_generator=_ForEditors),
        "title": "mixfleet fleet file",
        "patternProperties": {"^x-": {"description": "Ignored: a place to keep anchors."}},
    }
