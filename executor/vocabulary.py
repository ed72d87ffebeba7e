"""A checkpoint's tokens as llguidance sees them, for the front and the samplers alike."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mixfleet.common.errors import InputError
from mixfleet.planner.engines.native import NativeCapabilities

_LIMITS = LLParserLimits(
    max_items_in_row=NativeCapabilities.max_grammar_items,
    step_max_items=250_000,
    verbose_errors=False,
)

# llguidance's words, where they are of no use to a client.
_REWORDED = {
    "NoExtensionBias": "the format allows no next token",
    "Enable 'coerce_one_of' option to approximate oneOf with anyOf": (
        "Use anyOf, or alternatives that cannot overlap"
    ),
}


def json_config(path: Path) -> dict[str, Any]:
    """One of a checkpoint's config files. An absent one is empty."""
    try:
        config: dict[str, Any] = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    return config


def configured_end_ids(checkpoint: Path) -> frozenset[int]:
    found: list[int] = []
    for name in ("generation_config.json", "config.json"):
        config = json_config(checkpoint / name)
        for part in (config, config.get("text_config") or {}):
            ids = part.get("eos_token_id")
            found += [ids] if isinstance(ids, int) else ids or ()
    return frozenset(found)


@cache
def load_vocabulary(checkpoint: Path, end_ids: frozenset[int]) -> LLTokenizer:
    """Load a tokenizer for llguidance. That takes a second, and holds up every thread."""
    try:
        text = (checkpoint / "tokenizer.json").read_text("utf-8")
        return LLTokenizer(text, eos_token=sorted(end_ids) or None)
    except FileNotFoundError:
        raise InputError("This takes a tokenizer.json, and the model has none.") from None
    except ValueError as error:
        raise InputError(f"llguidance cannot use this model's tokenizer: {error}") from None


def matcher_for(lark: str, vocabulary: LLTokenizer) -> LLMatcher:
    return LLMatcher(vocabulary, lark, log_level=0, limits=_LIMITS)


def trouble_of(matcher: LLMatcher) -> str:
    """A matcher's error in words for a client, or nothing while all is well."""
    first, _, rest = matcher.get_error().partition("\n")
    trouble = first.rpartition("): ")[2]
    if cause := re.search("^error: (.*)", rest, re.MULTILINE):  # of a pattern, on a later line
        trouble += f" {cause[1]}"
    for theirs, ours in _REWORDED.items():
        trouble = trouble.replace(theirs, ours)
    return trouble
