"""Rewrites a chat's messages, each way for the templates that cannot take them as they are."""

import json
from collections.abc import Callable, Sequence
from hashlib import sha256
from itertools import groupby
from typing import Any

from mixfleet.api.http.text.call_syntax import CallSyntax

Json = dict[str, Any]

INSTRUCTORS = ("system", "developer")
TOOL_GUIDE = """You can call these functions:
<tools>
%s
</tools>

To call one, write its name and its arguments like this, and wait for the result:
%s"""
EXAMPLE_CALL = {"name": "the function's name", "arguments": {"an argument's name": "its value"}}


def with_tool_guide(
    messages: Sequence[Json], tools: Sequence[Json], syntax: CallSyntax
) -> list[Json]:
    """Describe the tools, and how to call them, in the system message."""
    described = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    guide = TOOL_GUIDE % (described, syntax.write([EXAMPLE_CALL]))
    if messages[0]["role"] in INSTRUCTORS:
        guide, messages = _joined(messages[0]["content"], guide), messages[1:]
    return [{"role": "system", "content": guide}, *messages]


def calls_in_content(messages: Sequence[Json], syntax: CallSyntax) -> list[Json]:
    plain = [dict(message) for message in messages]
    for message in plain:
        if calls := message.pop("tool_calls", None):
            written = syntax.write(call["function"] for call in calls)
            message["content"] = "\n".join(filter(None, (message["content"], written)))
    return plain


def results_from_user(messages: Sequence[Json]) -> list[Json]:
    plain: list[Json] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += run
    return plain


def in_turns(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """Write calls as turns, for GLM-4's templates. The oldest looks for tools in a message."""
    turns = []
    for message in messages:
        if message["content"] or "tool_calls" not in message:
            turns.append(
                message | {"role": "observation"} if message["role"] == "tool" else message
            )
        for function in (call["function"] for call in message.get("tool_calls", ())):
            arguments = json.dumps(function["arguments"], ensure_ascii=False)
            turns.append({"role": "assistant", "metadata": function["name"], "content": arguments})
    return [turns[0] | {"tools": tools}, *turns[1:]] if tools else turns


def arguments_as_text(messages: Sequence[Json]) -> list[Json]:
    def as_text(call: Json) -> Json:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return _with_calls(messages, as_text)


def with_short_ids(messages: Sequence[Json]) -> list[Json]:
    """Give each call and result an id of nine letters and digits, as Mistral's models need."""

    def short(id: object) -> str:
        id = str(id)
        is_short = len(id) == 9 and id.isascii() and id.isalnum()
        return id if is_short else sha256(id.encode()).hexdigest()[:9]

    return [
        each | {"tool_call_id": short(each.get("tool_call_id", ""))}
        if each["role"] == "tool"
        else each
        for each in _with_calls(messages, lambda call: call | {"id": short(call.get("id", ""))})
    ]


def one_call_at_a_time(messages: Sequence[Json]) -> list[Json]:
    """Give each call a message of its own, and have its result follow at once."""
    split, at = [], 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            split.append(message)
            continue
        start = at
        while at < len(messages) and messages[at]["role"] == "tool":
            at += 1
        places = {call.get("id"): place for place, call in enumerate(calls)}
        ids = [each.get("tool_call_id") for each in messages[start:at]]
        by_id = len(places) == len(calls) and all(isinstance(i, str) and i in places for i in ids)
        results: list[list[Json]] = [[] for _ in calls]
        for place, (id, result) in enumerate(zip(ids, messages[start:at], strict=True)):
            results[places[id] if by_id else min(place, len(calls) - 1)].append(result)
        for call, its_results in zip(calls, results, strict=True):
            split += [message | {"tool_calls": [call]}, *its_results]
            message = {"role": "assistant", "content": ""}
    return split


def one_system_message(messages: Sequence[Json]) -> list[Json]:
    """Join the instructions that begin a chat, and have the user give any later ones."""
    count = next((n for n, m in enumerate(messages) if m["role"] not in INSTRUCTORS), len(messages))
    rest = [m | {"role": "user"} if m["role"] in INSTRUCTORS else m for m in messages[count:]]
    if not count:
        return rest
    return [messages[0] | {"content": _joined(*(m["content"] for m in messages[:count]))}, *rest]


def instructions_in_results(messages: Sequence[Json]) -> list[Json]:
    """Add an instruction that comes within a tool loop to the last of the results around it.

    As the user's, it would begin a new turn, at which templates drop the loop's reasoning.
    """
    merged: list[Json] = []
    for is_loop, group in groupby(messages, _is_result_or_instruction):
        run = list(group)
        if not is_loop or all(each["role"] != "tool" for each in run):
            merged += run
            continue
        merged += (each for each in run if each["role"] == "tool")
        if orders := [each["content"] for each in run if each["role"] != "tool"]:
            merged[-1] = merged[-1] | {"content": _joined(merged[-1]["content"], *orders)}
    return merged


def _is_result_or_instruction(message: Json) -> bool:
    return message["role"] in ("tool", *INSTRUCTORS) and isinstance(message["content"], str)


def system_from_user(messages: Sequence[Json], *, last: bool) -> list[Json]:
    """Move the system message into the user's first or last message."""
    first, *rest = messages
    users = [place for place, message in enumerate(rest) if message["role"] == "user"]
    if first["role"] not in INSTRUCTORS or not users:
        return list(messages)
    place = users[-1 if last else 0]
    rest[place] = rest[place] | {"content": _joined(first["content"], rest[place]["content"])}
    return rest


def alternating(messages: Sequence[Json]) -> list[Json]:
    """Join the messages in a row that the user, or the assistant, has written."""
    joined: list[Json] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role not in ("user", "assistant") or len(run) == 1:
            joined += run
            continue
        joined.append(run[0] | {"content": _joined(*(each["content"] for each in run))})
        if calls := [call for each in run for call in each.get("tool_calls", ())]:
            joined[-1]["tool_calls"] = calls
    return joined


def with_answer_after_results(messages: Sequence[Json], answer: Json) -> list[Json]:
    """Put this answer wherever the user speaks right after a tool."""
    filled: list[Json] = []
    for message in messages:
        if message["role"] == "user" and filled and filled[-1]["role"] == "tool":
            filled.append(answer)
        filled.append(message)
    return filled


def with_analysis(messages: Sequence[Json]) -> list[Json]:
    """Make one text of all that precedes a call, as the harmony template takes no more."""
    keys = ("reasoning_content", "reasoning", "thinking")
    rewritten = []
    for message in messages:
        if "tool_calls" in message:
            reasoning = next((str(message[key]) for key in keys if message.get(key)), "")
            message = {key: value for key, value in message.items() if key not in keys}
            message["content"] = _joined(reasoning, message["content"])
        rewritten.append(message)
    return rewritten


def _with_calls(messages: Sequence[Json], change: Callable[[Json], Json]) -> list[Json]:
    return [
        each | {"tool_calls": [*map(change, each["tool_calls"])]} if "tool_calls" in each else each
        for each in messages
    ]


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
