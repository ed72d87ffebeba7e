"""The ways in which models write tool calls. The parser, the grammar and prompts all read these."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

CALL, END_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"


@dataclass(frozen=True)
class Tags:
    """The tags around each argument, in a call that writes its strings without quotes."""

    before_key: str
    after_key: str
    after_value: str
    padding: str = ""  # on both sides of a value, and no part of it
    after_json_key: str = ""  # in place of `after_key`, if it tells which values are not strings
    mistaken_key: str | None = None  # what models write by mistake for `before_key`

    @property
    def element(self) -> str:
        """The start of any tag that `after_value` would close."""
        return self.after_value.replace("/", "").removesuffix(">")


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """A call is these parts in this order. Models take liberties with the line breaks in them."""

    opening: str
    after_opening: str = ""
    before_name: str = ""
    after_name: str = ""
    tags: Tags | None = None  # without them, the arguments are a JSON object
    after_arguments: str = ""
    separator: str | None = None  # between calls that share an opening and a closing, if they do
    closing: str = ""

    around_id: tuple[str, str] | None = None  # if the model may make up an id, which we drop
    tokens: tuple[str, ...] = ()  # the parts of all that which are tokens of their own

    @property
    def is_object(self) -> bool:
        """Whether a whole call is one JSON object, with the name in it."""
        return self.before_name.startswith("{")

    @property
    def is_unmarked(self) -> bool:
        """Whether an answer that begins with a call usually leaves out the opening."""
        return self.opening == PYTHON_TAG

    @property
    def openings(self) -> tuple[str, ...]:
        """The marks that begin a call. The second still does where a model forgets the first."""
        if self.before_name.startswith("<"):
            return self.opening, self.before_name
        return (self.opening,)

    @property
    def closings(self) -> tuple[str, ...]:
        """The marks that end a call, in their order."""
        after_arguments = "" if self.is_object else self.after_arguments.strip("\n`")
        return tuple(filter(None, (after_arguments, self.closing.strip())))

    def write(self, functions: Iterable[Mapping[str, Any]]) -> str:
        """Write calls as the model would, for a chat template that does not."""
        calls = [
            f"{self.before_name}{each['name']}{self.after_name}"
            f"{self._arguments(each['arguments'])}{self.after_arguments}"
            for each in functions
        ]
        if self.separator is not None:
            calls = [self.separator.join(calls)]
        return "\n".join(self.opening + self.after_opening + call + self.closing for call in calls)

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if not (tags := self.tags):
            return json.dumps(arguments, ensure_ascii=False)
        lines = []
        for key, value in arguments.items():
            after_key = tags.after_key
            if not isinstance(value, str):
                after_key = tags.after_json_key or after_key
                value = json.dumps(value, ensure_ascii=False)
            padded = f"{tags.padding}{value}{tags.padding}"
            lines.append(f"{tags.before_key}{key}{after_key}{padded}{tags.after_value}\n")
        return "".join(lines)


HERMES = CallSyntax(
    opening=CALL,
    after_opening="\n",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    closing=f"\n{END_CALL}",
)
QWEN_CODER = replace(
    HERMES,
    before_name="<function=",
    after_name=">\n",
    tags=Tags("<parameter=", ">", "</parameter>", padding="\n", mistaken_key='<parameter name="'),
    after_arguments="</function>",
)
GLM = CallSyntax(
    opening=CALL,
    after_name="\n",
    tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", mistaken_key=""),
    closing=END_CALL,
    tokens=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
LLAMA = CallSyntax(
    opening=PYTHON_TAG,
    before_name='{"name": "',
    after_name='", "parameters": ',
    after_arguments="}",
    separator="; ",
    tokens=(PYTHON_TAG,),
)
MISTRAL = CallSyntax(
    opening="[TOOL_CALLS]",
    after_name="[ARGS]",
    around_id=("[CALL_ID]", ""),
    tokens=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
)
MISTRAL_LIST = replace(
    HERMES,
    opening="[TOOL_CALLS]",
    after_opening="[",
    separator=", ",
    closing="]",
    around_id=(', "id": "', '"'),
    tokens=("[TOOL_CALLS]",),
)
MISTRAL_SPACED_LIST = replace(MISTRAL_LIST, after_opening=" [")


def _deepseek(words: str) -> str:
    """One of DeepSeek's tokens, which have look-alikes for bars and spaces."""
    bar, space = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
    return f"{bar}{words.replace(' ', space)}{bar}"


_CALLS, _CALL, _SEPARATOR, _END_CALL, _END_CALLS = _DEEPSEEK_TOKENS = tuple(
    f"<{_deepseek(f'tool {words}')}>"
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
DEEPSEEK_V3 = CallSyntax(
    opening=_CALLS,
    before_name=f"{_CALL}function{_SEPARATOR}",
    after_name="\n```json\n",
    after_arguments=f"\n```{_END_CALL}",
    separator="\n",
    closing=_END_CALLS,
    tokens=_DEEPSEEK_TOKENS,
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3, before_name=_CALL, after_name=_SEPARATOR, after_arguments=_END_CALL, separator=""
)
DSML = _deepseek("DSML")


def _dsml(block: str, space: str = "") -> CallSyntax:
    """DeepSeek's markup language, whose releases differ in the names of its tags."""
    prefix = DSML + space
    return CallSyntax(
        opening=f"<{prefix}{block}>",
        after_opening="\n",
        before_name=f'<{prefix}invoke name="',
        after_name='">\n',
        tags=Tags(
            before_key=f'<{prefix}parameter name="',
            after_key='" string="true">',
            after_json_key='" string="false">',
            after_value=f"</{prefix}parameter>",
        ),
        after_arguments=f"</{prefix}invoke>",
        separator="\n",
        closing=f"\n</{prefix}{block}>",
        tokens=(DSML,),
    )


DEEPSEEK_V32 = _dsml("function_calls")
DEEPSEEK_V4 = _dsml("tool_calls")
DEEPSEEK_V41 = _dsml("calls", space=" ")
