"""How a model marks its reasoning and its tool calls, as its chat template tells."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from mixfleet.api.http.text import call_syntax as syntax
from mixfleet.api.http.text.call_syntax import CALL, DSML, END_CALL, CallSyntax

THINK, END_THINK = "<think>", "</think>"
MISTRAL_THINK = ("[THINK]", "[/THINK]")
TURN = "<|assistant|>"
# The harmony format of gpt-oss, in which an answer is several messages, each on a channel.
START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END_MESSAGE, END_ANSWER = "<|end|>", ("<|call|>", "<|return|>")
# Marks around reasoning or a plain answer that we do not parse.
FOREIGN_MARKS = (
    *("<|channel>", "<seed:think>", "<mm:think>", "<|START_THINKING|>"),
    *("</answer>", "</response>", "[BEGIN FINAL RESPONSE]", "<|inner_prefix|>"),
)
NAME_LETTER = re.compile(r"[\w.:/-]")
TOOL_NAME = NAME_LETTER.pattern + "{1,128}"

Schema = dict[str, Any]
Thinking = Literal["open", "closed", "optional"]  # as a prompt leaves it


class Dialect(NamedTuple):
    """A format of tool calls, by the text that gives it away in a chat template."""

    signs: tuple[str, ...]
    calls: CallSyntax | None
    vllm_tool_parser: str
    vllm_reasoning_parser: str = ""


HARMONY = Dialect((CHANNEL, MESSAGE, "analysis"), None, "openai", "openai_gptoss")
DEEPSEEK_V32 = Dialect((DSML, "function_calls"), syntax.DEEPSEEK_V32, "deepseek_v32", "deepseek_v3")
DEEPSEEK_V4 = Dialect((DSML,), syntax.DEEPSEEK_V4, "deepseek_v4", "deepseek_v4")
# The first that has all its signs in a template counts, since some signs contain others.
DIALECTS = (
    HARMONY,
    Dialect((DSML, " calls>"), syntax.DEEPSEEK_V41, "deepseek_v41", "deepseek_v41"),
    DEEPSEEK_V32,
    DEEPSEEK_V4,
    Dialect((syntax.DEEPSEEK_V3.opening, "```"), syntax.DEEPSEEK_V3, "deepseek_v3", "deepseek_r1"),
    Dialect((syntax.DEEPSEEK_V31.opening,), syntax.DEEPSEEK_V31, "deepseek_v31", "deepseek_v3"),
    Dialect(("[TOOL_CALLS]", "[ARGS]"), syntax.MISTRAL, "mistral", "mistral"),
    Dialect(("[TOOL_CALLS] [",), syntax.MISTRAL_SPACED_LIST, "mistral", "mistral"),
    Dialect(("[TOOL_CALLS]",), syntax.MISTRAL_LIST, "mistral", "mistral"),
    Dialect(("<|tool_call>",), None, "gemma4", "gemma4"),
    Dialect(("]<]minimax[>[",), None, "minimax_m3", "minimax_m3"),
    Dialect(("<minimax:tool_call>",), None, "minimax_m2", "minimax_m2"),
    Dialect(("<seed:tool_call>",), None, "seed_oss", "seed_oss"),
    Dialect(("<|tool_calls_section_begin|>",), None, "kimi_k2", "kimi_k2"),
    Dialect(("<|tool_call_start|>",), None, "lfm2", "qwen3"),
    Dialect(("<|python_start|>",), None, "llama4_pythonic"),
    Dialect(("<|content_invoke_tool_json|>",), None, "inkling", "inkling"),
    Dialect(("<function_calls>", "<functions>"), None, "olmo3", "olmo3"),
    Dialect(("<atem:invoke", "commentary"), None, "muse", "muse"),
    Dialect(("<atem:invoke",), None, "muse_glimmer", "muse_glimmer"),
    Dialect(("<param name=",), None, "minicpm5", "qwen3"),
    Dialect(("<tool_calls>", "</answer>"), None, "hunyuan_a13b", "hunyuan_a13b"),
    Dialect((CALL, "<arg_key>"), syntax.GLM, "glm47", "glm47"),
    Dialect((CALL, "<parameter="), syntax.QWEN_CODER, "qwen3_coder", "qwen3"),
    Dialect((CALL,), syntax.HERMES, "hermes", "qwen3"),
    Dialect(("<|start_header_id|>", '"parameters": '), syntax.LLAMA, "llama3_json"),
)
# vLLM writes these families' prompts itself, so their checkpoints may have no template.
DIALECT_OF_FAMILY = {"gpt_oss": HARMONY, "deepseek_v32": DEEPSEEK_V32, "deepseek_v4": DEEPSEEK_V4}
# These look like Qwen3-Coder's, but vLLM has parsers of their own for them.
LOOK_ALIKES = {"mimo_v2_flash": "mimo", "step3p5": "step3p5"}


def _dialect(template: str) -> Dialect | None:
    return next((each for each in DIALECTS if all(sign in template for sign in each.signs)), None)


@dataclass(frozen=True)
class ToolFormat:
    """One family's marks for reasoning and tool calls."""

    think: tuple[str, str] | None  # the marks around reasoning
    calls: CallSyntax = syntax.HERMES  # which we ask for, if the template has no format of its own
    knows_tools: bool = False  # in a format that we can read back
    turns: bool = False  # as in GLM-4, each call is a turn: a name, and on the next line JSON
    channels: bool = False  # the harmony format

    @classmethod
    def of(cls, template: str) -> "ToolFormat":
        dialect = _dialect(template)
        if dialect is HARMONY:
            return cls(None, knows_tools=True, channels=True)
        pairs = (MISTRAL_THINK, (THINK, END_THINK))
        think = next((pair for pair in pairs if any(mark in template for mark in pair)), None)
        if dialect and dialect.calls:
            return cls(think, dialect.calls, knows_tools=True)
        turns = all(word in template for word in (TURN, "metadata", "tools"))
        return cls(think, knows_tools=turns, turns=turns)

    @property
    def reasons(self) -> bool:
        return self.channels or self.think is not None

    @property
    def marks(self) -> tuple[str, ...]:
        """The marks that it may write.

        Each is one token in some models, and spelled out in others.
        """
        if self.channels:
            return START, CHANNEL, CONSTRAIN, MESSAGE, END_MESSAGE
        usual = (THINK, END_THINK, CALL, END_CALL, *syntax.GLM.tokens)
        marks = (*usual, *(self.think or ()), *self.calls.tokens)
        return (*marks, TURN) if self.turns else marks

    def thinking(self, prompt_end: str) -> Thinking | None:
        if not self.think:
            return "optional" if self.channels else None
        end = prompt_end.rstrip()
        if end.endswith(self.think[0]):
            return "open"
        return "closed" if end.endswith(self.think[1]) else "optional"


def vllm_parser_flags(family: str, template: str) -> list[str]:
    """The flags of `vllm serve` that switch on its own parsers for a model's answers.

    `family` is that of its `Architecture`. `template` is from `chat_template_in`, and may be empty.
    """
    dialect = _dialect(template) if template else DIALECT_OF_FAMILY.get(family)
    calls = dialect.vllm_tool_parser if dialect else ""
    reasoning = (dialect and dialect.vllm_reasoning_parser) or "qwen3"
    if calls == "qwen3_coder" and family in LOOK_ALIKES:
        calls = reasoning = LOOK_ALIKES[family]
    # Given a model that does not reason, these take a whole answer for reasoning, or do not start.
    if reasoning in ("qwen3", "olmo3"):
        reasons = THINK in template.rpartition("add_generation_prompt")[2]
    elif reasoning in ("deepseek_r1", "kimi_k2", "mistral"):
        reasons = ToolFormat.of(template).reasons
    else:
        reasons = True
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", calls] if calls else []
    return [*flags, "--reasoning-parser", reasoning] if reasons else flags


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
