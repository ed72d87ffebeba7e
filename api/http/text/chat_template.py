"""A chat template, and what it can do. That is found by trying it on a few small chats."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import Any

from mixfleet.api.http.text import history
from mixfleet.api.http.text.arguments import loads
from mixfleet.api.http.text.efforts import Efforts
from mixfleet.api.http.text.history import Json
from mixfleet.api.http.text.tool_formats import END_ANSWER, FOREIGN_MARKS, ToolFormat
from mixfleet.api.http.text.tool_parser import MessageParser

# The words of the trial chats, which no template has of its own.
ORDER, QUESTION, THOUGHT, ANSWER, RESULT = (
    f"Trial{word}" for word in ("Order", "Question", "Thought", "Answer", "Result")
)
NAME = "trial_tool"
ARGUMENTS = {"text": '\n007 "trial"\n', "numbers": [7]}
PARAMETERS = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Text"},
        "numbers": {"type": "array", "items": {"type": "integer"}, "description": "Numbers"},
    },
    "required": ["text"],
}
FUNCTION = {"name": NAME, "description": "A trial", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
SYSTEM = {"role": "system", "content": ORDER}
USER = {"role": "user", "content": QUESTION}
ASSISTANT = {"role": "assistant", "content": ANSWER}
TOOL = {"role": "tool", "name": NAME, "tool_call_id": "trial0000", "content": RESULT}


class Calls(Enum):
    """How a template takes the calls that a chat has had."""

    OBJECTS = auto()
    TEXT = auto()  # with the arguments as a string of JSON
    UNWRITTEN = auto()
    FOREIGN = auto()  # it writes them, and our parser does not read that back


def _calling(count: int = 1) -> Json:
    function = {"name": NAME, "arguments": ARGUMENTS}
    calls = [{"id": f"trial000{n}", "type": "function", "function": function} for n in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class ChatTemplate:
    """Writes prompts with a template, rewriting whatever it would refuse or silently drop."""

    def __init__(self, render: Callable[..., object], source: str, markup: ToolFormat) -> None:
        """`render` is transformers' `apply_chat_template`."""
        self._render, self._source, self._markup = render, source, markup
        plain, with_tools = self._try([USER]), self._try([USER], tools=TOOLS)
        self.thinking = markup.thinking(plain)
        self._shows_tools = NAME in with_tools if plain else bool(with_tools)
        self._takes_bare_tools = bool(
            self._try([USER], tools=[{"type": "function", "function": {"name": NAME}}])
        )
        self._calls = self._how_it_takes_calls()
        self._takes_parallel_calls = self._calls is not Calls.OBJECTS or (
            self._written(_calling(2)).count(NAME) > self._written(_calling()).count(NAME)
        )
        self._alternates = not self._try([USER, USER])
        self._takes_system = ORDER in self._try([SYSTEM, USER])
        self._takes_developer = "developer" in source and (
            not self._takes_system or ORDER in self._try([SYSTEM | {"role": "developer"}, USER])
        )
        later = self._try([SYSTEM, SYSTEM, USER, ASSISTANT, SYSTEM, USER])
        self._takes_more_systems = later.count(ORDER) >= 3
        loop = [USER, _calling(), TOOL]
        if self._calls is Calls.TEXT:
            loop = history.arguments_as_text(loop)
        self._drops_system_after_results = self._takes_system and ORDER not in (
            self._try([SYSTEM, *loop], tools=TOOLS) or ORDER
        )
        self._stand_in = None if self._try([*loop, USER]) else self._stand_in_after(loop)
        self.has_known_reasoning = self._has_known_reasoning()

    @property
    def has_known_calls(self) -> bool:
        """Whether the model is told to write calls in a format that our parser reads."""
        return self._calls is not Calls.FOREIGN

    def effort(self, asked: str) -> str | None:
        """The nearest value that its variable `reasoning_effort` may have, if there is one."""
        if "reasoning_effort" not in self._source:
            return None
        if asked != "none":
            return self._efforts.nearest(asked)
        prompt = self._try([USER], reasoning_effort=asked)
        surely_reasons = self._markup.channels or self._markup.thinking(prompt) == "open"
        return asked if prompt and not surely_reasons else None

    @cached_property
    def _efforts(self) -> Efforts:
        return Efforts(lambda each: self._try([USER], reasoning_effort=each, enable_thinking=True))

    def prompt(
        self, messages: Sequence[Json], tools: Sequence[Json], variables: Mapping[str, Any]
    ) -> str:
        """Apply it. It may raise anything."""
        if self._markup.reasons and not self._takes_more_systems:
            messages = history.instructions_in_results(messages)
        own_tools = self._markup.knows_tools or self._calls is Calls.FOREIGN
        if tools and (self._markup.turns or (own_tools and self._shows_tools)):
            if not self._takes_bare_tools:
                defaults = {"description": "", "parameters": {}}
                tools = [tool | {"function": defaults | tool["function"]} for tool in tools]
            variables = {**variables, "tools": tools}
        elif tools:
            messages = history.with_tool_guide(messages, tools, self._markup.calls)
        if self._markup.turns:
            messages = history.in_turns(messages, tools)
        elif own_tools:
            messages = self._with_its_calls(self._with_its_roles(messages))
        else:
            messages = history.calls_in_content(messages, self._markup.calls)
            messages = self._with_its_roles(history.results_from_user(messages))
        if not self._takes_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        text = str(self._render(messages, add_generation_prompt=True, **variables))
        return text.replace(self._stand_in[1], "") if self._stand_in else text

    def _with_its_roles(self, messages: Sequence[Json]) -> Sequence[Json]:
        if not self._takes_more_systems:
            messages = history.one_system_message(messages)
        if not self._takes_system:
            messages = history.system_from_user(messages, last=False)
        elif self._drops_system_after_results and messages[-1]["role"] != "user":
            messages = history.system_from_user(messages, last=True)
        return history.alternating(messages) if self._alternates else messages

    def _with_its_calls(self, messages: Sequence[Json]) -> Sequence[Json]:
        if self._markup.calls.around_id:
            messages = history.with_short_ids(messages)
        if not self._takes_parallel_calls:
            messages = history.one_call_at_a_time(messages)
        if self._markup.channels:
            messages = history.with_analysis(messages)
        if self._stand_in:
            messages = history.with_answer_after_results(messages, self._stand_in[0])
        if self._calls is Calls.TEXT:
            return history.arguments_as_text(messages)
        if self._calls is Calls.UNWRITTEN:
            return history.calls_in_content(messages, self._markup.calls)
        return messages

    def _how_it_takes_calls(self) -> Calls:
        if self._markup.turns:  # which we write for it
            return Calls.UNWRITTEN
        as_objects = self._written(_calling())
        as_text = self._written(*history.arguments_as_text([_calling()]))
        if self._markup.knows_tools:
            for calls, text in ((Calls.OBJECTS, as_objects), (Calls.TEXT, as_text)):
                if self._reads_back(text):
                    return calls
        elif self._shows_tools:
            return Calls.FOREIGN
        return Calls.FOREIGN if NAME in as_objects + as_text else Calls.UNWRITTEN

    def _stand_in_after(self, loop: list[Json]) -> tuple[Json, str]:
        """An answer to put between a tool and the user, and its text, to cut out again."""
        nonce = secrets.token_hex(16)
        answer = {"role": "assistant", "content": nonce}
        before, after = self._try(loop, False), self._try([*loop, answer], False)
        is_added = before and after.startswith(before) and nonce in after
        return answer, after.removeprefix(before) if is_added else nonce

    def _reads_back(self, text: str) -> bool:
        parser = MessageParser(None, self._markup, {NAME: PARAMETERS})
        for end in END_ANSWER:
            text = text.partition(end)[0]
        calls = parser.add(text, last=True).calls
        return [(call.name, loads(call.arguments)) for call in calls] == [(NAME, ARGUMENTS)]

    def _has_known_reasoning(self) -> bool:
        """Whether any reasoning that it writes ends with the mark that our parser looks for."""
        if self._markup.channels:
            return True
        end = self._markup.think[1] if self._markup.think else None
        for answer in (ASSISTANT, _calling()):  # some keep it only before a call
            text = self._written(answer | {"reasoning_content": THOUGHT, "thinking": THOUGHT})
            _, thought, rest = text.partition(THOUGHT)
            if thought and not (end and rest.lstrip().startswith(end)):
                return False
        return not any(mark in self._source for mark in FOREIGN_MARKS)

    def _written(self, answer: Json) -> str:
        """What the model would write to give this answer, and maybe some marks before that."""
        prompt = self._try([USER], tools=TOOLS)
        both = self._try([USER, answer], False, tools=TOOLS)
        if both.startswith(prompt):
            return both.removeprefix(prompt)
        return both.rpartition(QUESTION)[2]

    def _try(self, messages: list[Json], generate: bool = True, **variables: Any) -> str:
        """The text of a chat, or nothing if the template refuses it."""
        try:
            return str(self._render(messages, add_generation_prompt=generate, **variables))
        except Exception:  # a template is a program, and may fail in any way
            return ""
