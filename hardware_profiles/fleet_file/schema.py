"""The fleet file as a JSON Schema, so that editors can complete and check it.

It describes the usual spelling of each key. The reader takes more, and has the last word.
"""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from mixfleet.hardware_profiles.cards import RATE_FORMATS, builtin_cards
from mixfleet.hardware_profiles.fleet import LinkKind, Role
from mixfleet.hardware_profiles.fleet_file.defaults import KV_FORMATS, WEIGHT_FORMATS
from mixfleet.hardware_profiles.fleet_file.load import FLEET_FORMAT
from mixfleet.hardware_profiles.fleet_file.pins import LIMIT_NAMES
from mixfleet.hardware_profiles.instruction_sets import INSTRUCTION_SETS
from mixfleet.hardware_profiles.links import link_profiles

Schema = dict[str, Any]

_TEXT: Schema = {"type": "string"}
_NAME: Schema = {"type": ["string", "number", "boolean"]}  # a host may be called 007, or no
_FLAG: Schema = {"type": "boolean"}
_COUNT: Schema = {"type": "integer", "minimum": 1}
_AMOUNT: Schema = {"type": "number", "minimum": 0}
_FRACTION: Schema = _AMOUNT | {"maximum": 1}
_SIZE: Schema = _TEXT | {"examples": ["24 GiB"]}
_BANDWIDTH: Schema = _TEXT | {"examples": ["10 Gbit/s", "25 GB/s"]}
_DURATION: Schema = _TEXT | {"examples": ["100 ms", "5 s"]}
_INDICES: Schema = {"type": ["array", "string"], "examples": [[0, 1], "0-7"]}


def fleet_schema() -> Schema:
    fleet = _record(
        "hosts",
        hosts=(_some(_ref("host")), "The machines, and the cards in each."),
        format=(_COUNT | {"maximum": FLEET_FORMAT}, "The version of this format. By default 1."),
        name=(_NAME, "The fleet's name. By default, the file's."),
        defaults=(_defaults(), "Flags of `mixfleet plan`. A flag on the command line wins."),
        network=(_ref("link"), "Each host's NIC. By default 10 Gbit/s and 0.2 ms."),
        card_types=({"type": "object", "additionalProperties": _card_type()}, "Your own types."),
        links=(_some(_zone_link()), "Links between zones, each shared by all their traffic."),
        pin=(_some(_ref("pin")), "Replicas that you place. The solver places the other cards."),
    )
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "mixfleet fleet file",
        **fleet,
        "patternProperties": {"^x-": {"description": "Ignored: a place to keep anchors."}},
        "definitions": {"host": _host(), "card": _card(), "link": _link(), "pin": _pin()},
    }


def _record(*required: str, **keys: tuple[Schema, str]) -> Schema:
    properties = {key: {"description": text} | schema for key, (schema, text) in keys.items()}
    record = {"type": "object", "properties": properties, "additionalProperties": False}
    return record | ({"required": list(required)} if required else {})


def _ref(name: str) -> Schema:
    return {"allOf": [{"$ref": f"#/definitions/{name}"}]}  # keys beside a bare $ref are ignored


def _some(item: Schema) -> Schema:
    """A list, or one item by itself."""
    return {"anyOf": [{"type": "array", "items": item}, item]}


def _one_of(choices: Iterable[str]) -> Schema:
    return {"enum": list(choices)}


def _table(keys: Iterable[str], value: Schema) -> Schema:
    properties = dict.fromkeys(keys, value)
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _host() -> Schema:
    group = _record(
        "cards",
        "link",
        cards=(_INDICES, "Their places in the host, from 0."),
        link=(_ref("link"), "The link among them."),
    )
    return _record(
        "cards",
        cards=(_some(_ref("card")), "In device order, such as `4x L40S`."),
        name=(_NAME, "The cards of host a100 are a100/0, a100/1 and so on."),
        count=(_COUNT, "That many like hosts, named NAME-0, NAME-1 and so on."),
        link=(_ref("link"), "Between any two of its cards. By default, PCIe."),
        topology=(_some(group), "Groups of its cards with a better link."),
        nic=(_ref("link"), "Its NIC, shared by its cards. By default, `network`."),
        zone=(_NAME, "Its site or rack, for `links`."),
        address=(_TEXT, "Its host name or IP address."),
        interface=(_TEXT, "The network interface to use."),
    )


def _card() -> Schema:
    named = _TEXT | {"examples": [card.name for card in builtin_cards()]}
    card = _record(
        "type",
        type=(named, "A built-in type, or one of `card_types`."),
        count=(_COUNT, "That many like cards."),
        memory=_FIGURES["memory"],
        reserved=({"anyOf": [_SIZE, {"const": 0}]}, "Memory to leave alone."),
        price=(_AMOUNT, "The price of one card for an hour."),
        uuid=(_TEXT, "The device's UUID."),
        mig=(_FLAG, "Whether it is a MIG slice, whose speed follows its share of the memory."),
        measured=(_record(**_FIGURES), "Figures that replace the profile's."),
        threads=(_COUNT, "A CPU card's threads."),
        cores=(_INDICES, "The CPU cores for its worker."),
        instructions=(_one_of(INSTRUCTION_SETS), "The newest that a CPU card may use."),
    )
    return {"anyOf": [named, card]}


_FIGURES: Mapping[str, tuple[Schema, str]] = {
    "memory": (_SIZE, "The total that torch reports."),
    "bandwidth": (_BANDWIDTH, "Peak memory bandwidth."),
    "tflops": (_table(RATE_FORMATS, _AMOUNT), "Dense peak rates, by format."),
    "native": ({"type": "object"}, "The native engine's speed on it, from `mixfleet probe`."),
}


def _card_type() -> Schema:
    return _record(
        "memory",
        "bandwidth",
        "tflops",
        **_FIGURES,
        name=(_NAME, "The name that plans show."),
        device=(_TEXT | {"examples": ["cuda", "rocm", "cpu"]}, "A torch device type, or rocm."),
        compute_capability=(_AMOUNT, "For NVIDIA cards."),
        pcie_generation=(_COUNT, "Chooses the host's default link."),
        nvlink=(_BANDWIDTH, "The bandwidth of its NVLink, or of its maker's like."),
        mig=(_FLAG, "Whether these are the figures of a MIG slice."),
        nvlink_pairs_only=(_FLAG, "Whether that joins only two cards."),
        source=(_TEXT, "Where the figures came from."),
    )


_LINK: Mapping[str, tuple[Schema, str]] = {
    "bandwidth": (_BANDWIDTH, "Each way. Gbit/s is bits, and GB/s is bytes."),
    "latency": (_DURATION, "One way."),
    "kind": (_one_of(get_args(LinkKind)), "Chooses the constants for collectives."),
}


def _link() -> Schema:
    names = [profile.name for profile in link_profiles()]
    named = _TEXT | {"examples": names + _BANDWIDTH["examples"]}
    return {"anyOf": [named, _record("bandwidth", **_LINK)]}


def _zone_link() -> Schema:
    return _record("between", "bandwidth", between=(_some(_NAME), "Two zones."), **_LINK)


def _pin() -> Schema:
    stage = _record(
        "cards",
        cards=(_some(_TEXT), "Cards of one host, such as a100/0."),
        layers=(_COUNT, "How many. By default the solver chooses."),
    )
    speculation = _record(
        "draft",
        draft=(_TEXT, "ngram, or a model."),
        tokens=(_COUNT, "How far ahead."),
        acceptance=(_FRACTION, "The chance that one more draft token is accepted."),
    )
    return _record(
        "stages",
        stages=(_some(stage), "In pipeline order."),
        role=(_one_of(get_args(Role)), "The phases that it serves."),
        limits=(_table(LIMIT_NAMES, _COUNT), "Batch limits. The solver fills in the rest."),
        weights=(_one_of(WEIGHT_FORMATS), "The weights' format."),
        kv=(_one_of(KV_FORMATS), "The KV cache's format."),
        speculation=({"anyOf": [_TEXT, speculation]}, "ngram or a draft model, or its keys."),
    )


def _defaults() -> Schema:
    def formats(known: Iterable[str]) -> Schema:
        return {"anyOf": [{"type": "array", "items": _one_of(known)}, _TEXT]}

    return _record(
        model=(_TEXT, "A Hugging Face id, a folder or a config.json."),
        input_tokens=(_COUNT, "A prompt's length."),
        output_tokens=(_COUNT, "An answer's length."),
        trace=(_TEXT, "A file of requests, which gives the lengths."),
        prefix_hit_rate=(_FRACTION, "The share of prompt tokens found in the prefix cache."),
        max_context=(_COUNT, "The longest request that must be servable."),
        ttft=(_DURATION, "The target for time to first token."),
        tpot=(_DURATION, "The target for time per output token."),
        percentile=(_AMOUNT | {"maximum": 100}, "At which the targets hold. By default 99."),
        objective=(_one_of(("throughput", "latency", "cost")), "What to optimise."),
        rate=(_AMOUNT, "Requests a second to hold."),
        weights=(formats(WEIGHT_FORMATS), "Weight formats that the solver may choose among."),
        kv=(formats(KV_FORMATS), "KV formats that the solver may choose among."),
        speculate=(_TEXT, "ngram, or a draft model."),
        acceptance=(_FRACTION, "The chance that one more draft token is accepted."),
        disaggregate=(_one_of(("auto", "never", "always")), "Whether to split the phases."),
        engine=(_TEXT, "native, vllm, or a profile's file."),
        max_weight_share=(_FRACTION, "The most of a card's memory that weights may take."),
        advise=(_FLAG, "Also solve the what-ifs."),
    )
