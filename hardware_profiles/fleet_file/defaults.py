"""A fleet file's `defaults`: the flags of `plan`."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from mixfleet.common.units import parse_duration
from mixfleet.common.yaml import YamlNode

KV_FORMATS = ("fp32", "bf16", "fp16", "fp8", "int8", "int4")
WEIGHT_FORMATS = (*KV_FORMATS, "w8a8")
DURATION_KEYS = ("ttft", "tpot")
MIN_RATE, MAX_RATE = 1e-6, 10**12  # requests a second: beyond them, a clock loses its precision


def read_defaults(node: YamlNode, folder: Path | None) -> dict[str, object]:
    """`folder` holds the fleet file, if there is one."""
    readers = _readers(folder)
    fields = node.fields("'defaults'", optional=readers)
    return {key: readers[key](value) for key, value in fields.items()}


def is_default(key: str) -> bool:
    return key.casefold().replace("-", "_") in _readers(None)


def _readers(folder: Path | None) -> dict[str, Callable[[YamlNode], object]]:
    def name_or_path(node: YamlNode) -> str:
        return read_name_or_path(node, folder)

    return {
        "model": name_or_path,
        "input_tokens": YamlNode.integer,
        "output_tokens": YamlNode.integer,
        "trace": name_or_path,
        "prefix_hit_rate": lambda node: node.number(most=1, zero=True),
        "max_context": YamlNode.integer,
        **dict.fromkeys(DURATION_KEYS, _target),
        "percentile": _percentile,
        "objective": lambda node: node.choice("objective", ("throughput", "latency", "cost")),
        "rate": lambda node: node.number(MAX_RATE, least=MIN_RATE),
        "weights": lambda node: _formats(node, WEIGHT_FORMATS),
        "kv": lambda node: _formats(node, KV_FORMATS),
        "speculate": name_or_path,
        "acceptance": lambda node: node.number(most=1, zero=True),
        "disaggregate": lambda node: node.choice("choice", ("auto", "never", "always")),
        # A folder called "vllm" beside the fleet file is not an engine profile.
        "engine": lambda node: read_name_or_path(node, folder, os.path.isfile),
        "max_weight_share": lambda node: node.number(most=1),
        "advise": YamlNode.flag,
    }


def read_name_or_path(
    node: YamlNode, folder: Path | None, exists: Callable[[Path], bool] = os.path.exists
) -> str:
    """A path that exists beside the fleet file is made absolute. Anything else stays as typed."""
    text = node.text()
    if folder is None:
        return text
    # Unlike Path's methods, os.path's do not raise on a name that no file could have.
    path = folder.absolute() / os.path.expanduser(text)  # noqa: PTH111
    return str(path) if exists(path) else text


def _percentile(node: YamlNode) -> float:
    if (percentile := node.number(most=100)) <= 1:
        raise node.mismatch("a figure out of 100, such as 99")
    return percentile


def _target(node: YamlNode) -> float:
    if not (seconds := node.parse(parse_duration)):
        raise node.mismatch("a duration above zero")
    return seconds


def _formats(node: YamlNode, known: Sequence[str]) -> tuple[str, ...]:
    if not (words := node.words()):
        raise node.error(f"'{node.key}' lists no format.")
    return tuple(dict.fromkeys(word.choice("format", known) for word in words))
