"""How a model marks its reasoning and its tool calls, as its chat template tells."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
TURN = "<|assistant|>"
TOOL_NAME = r"[\w.:/-]{1,128}"
NOTES = {"title", "description", "default", "examples"}  # in a schema, they constrain nothing
JSON_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")

Schema = dict[str, Any]
Thinking = Literal["open", "closed", "optional"]  # as a prompt leaves it


@dataclass(frozen=True)
class Tags:
    """A call that has tags around each argument, and writes its strings without quotes."""

    name: tuple[str, str]
    key: tuple[str, str]
    value: tuple[str, str]
    tail: str = ""
    padding: str = ""  # on both sides of a value, and no part of it


GLM = Tags(("", ""), ("<arg_key>", "</arg_key>"), ("<arg_value>", "</arg_value>"))
QWEN_CODER = Tags(
    ("<function=", ">"), ("<parameter=", ">"), ("", "</parameter>"), "</function>", "\n"
)


@dataclass(frozen=True)
class ToolFormat:
    """One family's marks for reasoning and tool calls."""

    reasons: bool
    knows_tools: bool  # in a format that we can read back
    # With neither of these, a call is {"name": ..., "arguments": ...}, as Qwen has it.
    tags: Tags | None = None
    turns: bool = False  # as in GLM-4, each call is a turn: a name, and on the next line JSON

    @classmethod
    def of(cls, template: str) -> "ToolFormat":
        reasons = THINK in template or END_THINK in template
        if CALL in template:
            tags = (tags for tags in (GLM, QWEN_CODER) if tags.key[0] in template)
            return cls(reasons, knows_tools=True, tags=next(tags, None))
        turns = all(word in template for word in (TURN, "metadata", "tools"))
        return cls(reasons, knows_tools=turns, turns=turns)

    @property
    def marks(self) -> tuple[str, ...]:
        """The marks that it may write.

        Each is one token in some models, and spelled out in others.
        """
        marks = (THINK, END_THINK, CALL, END_CALL, *GLM.key, *GLM.value)
        return (*marks, TURN) if self.turns else marks

    def thinking(self, prompt_end: str) -> Thinking | None:
        if not self.reasons:
            return None
        end = prompt_end.rstrip()
        return (
            "open" if end.endswith(THINK) else "closed" if end.endswith(END_THINK) else "optional"
        )


# A mark in a chat template, and the tool parser and reasoning parser of vLLM that it calls for.
# The first that is there counts, since some marks contain others.
VLLM_PARSERS = {
    "<|channel|>": ("openai", "openai_gptoss"),
    "<|tool_call>": ("gemma4", "gemma4"),
    "]<]minimax[>[": ("minimax_m3", "minimax_m3"),
    "<minimax:tool_call>": ("minimax_m2", "minimax_m2"),
    "<seed:tool_call>": ("seed_oss", "seed_oss"),
    "<|tool_calls_section_begin|>": ("kimi_k2", "kimi_k2"),
    "<|tool_call_start|>": ("lfm2", "qwen3"),
    "<|python_start|>": ("llama4_pythonic", ""),
    "[TOOL_CALLS]": ("mistral", "mistral"),
    "<|python_tag|>": ("llama3_json", ""),
    "<arg_key>": ("glm47", "glm47"),
    "<parameter=": ("qwen3_coder", "qwen3"),
    "<tool_calls>": ("hunyuan_a13b", "hunyuan_a13b"),
    CALL: ("hermes", "qwen3"),
}
# For a checkpoint with no template, the families that have one format only.
VLLM_PARSERS_OF_FAMILY = {
    "gpt_oss": ("openai", "openai_gptoss"),
    "deepseek_v32": ("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": ("deepseek_v4", "deepseek_v4"),
}


def vllm_parser_flags(family: str, template: str) -> list[str]:
    """The flags of `vllm serve` that switch on its own parsers for a model's answers.

    `family` is that of its `Architecture`. `template` is from `chat_template_in`, and may be empty.
    """
    by_mark = (names for mark, names in VLLM_PARSERS.items() if mark in template)
    calls, reasoning = next(by_mark, VLLM_PARSERS_OF_FAMILY.get(family, ("", "")))
    if reasoning == "qwen3" and THINK not in template.rpartition("add_generation_prompt")[2]:
        reasoning = ""  # it would take a whole answer for reasoning
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", calls] if calls else []
    return [*flags, "--reasoning-parser", reasoning] if reasoning else flags


def chat_template_in(checkpoint: Path) -> str:
    """The text of a checkpoint's chat templates, without loading its tokenizer. Empty if none."""
    with suppress(OSError, ValueError):
        return (checkpoint / "chat_template.jinja").read_text("utf-8")
    for name in ("tokenizer_config.json", "chat_template.json"):
        with suppress(OSError, ValueError):
            match json.loads((checkpoint / name).read_bytes()):
                case {"chat_template": str(template)}:
                    return template
                case {"chat_template": list(named)}:
                    return str(named)
    return ""


def branches(schema: object) -> list[Schema]:
    """The alternatives that it offers for a value."""
    match schema:
        case {"anyOf": [*options]}:
            return [branch for option in options for branch in branches(option)]
        case {"type": [*types]} if isinstance(schema, dict):
            return [schema | {"type": each} for each in JSON_TYPES if each in types] or [{}]
    return [schema if isinstance(schema, dict) else {}]


def is_text(branch: Schema) -> bool:
    """Whether it is a string with no rule that would take JSON's quotes to enforce."""
    return branch.get("type") == "string" and branch.keys() <= {"type", "enum", *NOTES}
