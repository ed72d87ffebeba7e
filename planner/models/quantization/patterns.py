"""Matches modules against the names and patterns in a `quantization_config`.

Tools write a module's name under different prefixes, so a module comes as all its spellings.
"""

import re
from collections.abc import Callable, Sequence

from mixfleet.planner.models.config import Config

Spellings = Sequence[str]
Matcher = Callable[[Spellings], bool]

UNQUANTIZED_KEYS = (
    "modules_to_not_convert",
    "ignored_layers",
    "exclude_modules",
    "ignore",
    "llm_int8_skip_modules",
)


def unquantized(config: Config) -> Matcher:
    """Match the modules left unquantized. They are listed as parts of names, with `*` for any."""
    parts = {part for key in UNQUANTIZED_KEYS for part in config.items(key, str) if part}
    # A list may name hundreds of modules, and a plain search rules out nearly all of them.
    rules = [(max(part.split("*"), key=len), _part_pattern(part)) for part in parts]

    def matches(names: Spellings) -> bool:
        lines = "\n".join(names)
        return any(text in lines and re.search(pattern, lines) for text, pattern in rules)

    return matches


def _part_pattern(part: str) -> str:
    # "layers.1" does not mean layer 10, nor does the router "mlp.gate" mean "mlp.gate_proj".
    whole_word = part[-1].isdigit() or part.endswith("gate")
    return re.escape(part.strip("*")).replace(r"\*", ".*") + (r"\b" if whole_word else "")


def targets(config: Config, key: str) -> Matcher:
    """Match modules against compressed-tensors' whole names, and its "re:" patterns."""
    listed = set(config.items(key, str))
    patterns = [compiled(config, name[3:]) for name in listed if name.startswith("re:")]
    return lambda names: any(
        name in listed or any(pattern.match(name) for pattern in patterns) for name in names
    )


def entry_for(config: Config, names: Spellings) -> Config | None:
    """The section of `config` that is named for the module, or for the nearest that holds it."""
    for name in names:
        while name:
            if name in config:
                return config.section(name)
            name = name.rpartition(".")[0]
    return None


def compiled(config: Config, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        config.fail(f"'{pattern}' is not a regular expression: {error}.")
