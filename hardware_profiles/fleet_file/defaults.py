"""A fleet file's `defaults`. The flags of `plan` are validated by the same model."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from mixfleet.common.units import format_duration, parse_duration
from mixfleet.common.validation import (
    DURATION,
    Count,
    Flag,
    Fraction,
    LocatedSection,
    Name,
    Spelling,
    Text,
    listed,
    number,
    one_of,
    optional,
    text_like,
    validate,
    whole,
)
from mixfleet.common.yaml import YamlNode

KV_FORMATS = ("fp32", "bf16", "fp16", "fp8", "int8", "int4")
WEIGHT_FORMATS = (*KV_FORMATS, "w8a8")
DURATION_KEYS = ("ttft", "tpot", "think_time")
TPOT_WORDS = ("auto", "none")
MAX_TURNS = 1000
MAX_SURVIVED = 16  # hosts
MAX_THINK_TIME_S = 86400
MIN_RATE, MAX_RATE = 1e-6, 10**12  # requests a second: beyond them, a clock loses its precision


def _formats(node: YamlNode) -> list[YamlNode]:
    if not (words := node.words()):
        raise node.error(f"'{node.key}' lists no format.")
    return list({word.text().casefold(): word for word in words}.values())


def _duration_or_word(node: YamlNode) -> float | str:
    if (word := node.text().strip().casefold()) in TPOT_WORDS:
        return word
    if word.isalpha() or (seconds := node.parse(parse_duration)) <= 0:
        raise node.mismatch("a duration above zero, auto or none")
    return seconds


_FORMATS = replace(listed(","), read=_formats)
KvFormat = Annotated[str, one_of("format", KV_FORMATS)]
WeightFormat = Annotated[str, one_of("format", WEIGHT_FORMATS)]
LatencyTarget = Annotated[float, DURATION.within("a duration above zero", gt=0)]
TpotTarget = Annotated[
    float | str,
    replace(
        DURATION,
        read=_duration_or_word,
        json=text_like("100 ms", *TPOT_WORDS),
        write=lambda value: value if value in TPOT_WORDS else format_duration(value, exact=True),
    ),
]
ThinkTime = Annotated[
    float, DURATION.within("a duration of at most 86,400 s", ge=0, le=MAX_THINK_TIME_S)
]
Percentile = Annotated[
    float, Spelling(expected="a figure out of 100, such as 99", limits={"gt": 1, "le": 100})
]
Objective = Annotated[str, one_of("objective", ("throughput", "latency", "cost"))]
Rate = Annotated[float, number(MAX_RATE, least=MIN_RATE)]
Arrivals = Annotated[str, one_of("choice", ("trace", "poisson"))]
Disaggregation = Annotated[str, one_of("choice", ("auto", "never", "always"))]


@dataclass(kw_only=True)
class Defaults(LocatedSection):
    """Flags of `mixfleet plan`, without their leading dashes."""

    what = "'defaults'"

    model: Text | None = optional("A Hugging Face id, a folder or a config.json.")
    input_tokens: Count | None = optional("A prompt's length.")
    output_tokens: Count | None = optional("An answer's length.")
    trace: Text | None = optional("A file of requests, which gives the lengths and arrivals.")
    arrivals: Arrivals | None = optional("By default trace, if the trace has time stamps.")
    turns: Annotated[int, whole(MAX_TURNS)] | None = optional("The requests of a session.")
    think_time: ThinkTime | None = optional("The mean pause between a session's turns.")
    prefix_hit_rate: Fraction | None = optional("The share of each prompt that is common to all.")
    max_context: Count | None = optional("The longest request that must be servable.")
    ttft: LatencyTarget | None = optional("The target for time to first token.")
    tpot: TpotTarget | None = optional("The target for time per output token, or auto or none.")
    percentile: Percentile | None = optional("At which the targets hold. By default 99.")
    objective: Objective | None = optional("What to optimise.")
    rate: Rate | None = optional("Requests a second to hold.")
    survive: Annotated[int, whole(MAX_SURVIVED, least=0)] | None = optional(
        "Hosts that may be lost, with the rate and the targets still held."
    )
    weights: Annotated[tuple[WeightFormat, ...], _FORMATS] = optional("Formats to choose from.", ())
    kv: Annotated[tuple[KvFormat, ...], _FORMATS] = optional("KV formats to choose from.", ())
    speculate: Text | None = optional("For speculative decoding: ngram, mtp, or a draft model.")
    acceptance: Fraction | None = optional("The chance that one more draft token is accepted.")
    disaggregate: Disaggregation | None = optional("Whether to split prefill from decode.")
    engine: Text | None = optional("native, vllm, or a profile's file.")
    max_weight_share: Annotated[float, number(1)] | None = optional(
        "The most of a card's memory that weights may take."
    )
    advise: Flag | None = optional("Also solve the what-ifs.")

    def flags(self, folder: Path | None) -> dict[str, object]:
        """Return the flags that were given, with their paths looked up in the file's folder."""
        flags = self.given()
        for key in flags.keys() & {"model", "trace"}:
            flags[key] = resolve_path(flags[key], folder)
        if self.speculate:
            flags["speculate"] = resolve_draft(self.speculate, folder)
        if self.engine:  # a folder called "vllm" beside the fleet file is not an engine profile
            flags["engine"] = resolve_path(self.engine, folder, os.path.isfile)
        return flags


@dataclass(kw_only=True)
class ModelEntry(Defaults):
    """One of several models on the fleet. Its keys win over those of `defaults`."""

    what = "a model"
    name: Name | None = optional("The name in requests, pins and reports. By default, the model's.")


def read_defaults(node: YamlNode, folder: Path | None) -> dict[str, object]:
    """Validate flags of `plan`. `folder` holds the fleet file, if there is one."""
    return validate(Defaults, node).flags(folder)


def resolve_draft(text: str, folder: Path | None) -> str:
    """Resolve a draft model's path. A method's name stays one, even beside a folder so named."""
    return text if text in ("ngram", "mtp") else resolve_path(text, folder)


def resolve_path(
    text: str, folder: Path | None, exists: Callable[[Path], bool] = os.path.exists
) -> str:
    """Make a path absolute if it exists beside the fleet file. Anything else stays as typed."""
    if folder is None:
        return text
    # Unlike Path's methods, os.path's do not raise on a name that no file could have.
    path = folder.absolute() / os.path.expanduser(text)  # noqa: PTH111
    return str(path) if exists(path) else text
