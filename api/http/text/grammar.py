"""What a request lets the model write, as a grammar in llguidance's dialect of Lark.

It is the other half of `tool_parser.py`, which reads whatever this allows as the request meant it.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.openai.chat import Function
from mixfleet.api.http.text.lark import ANYTHING, BREAKS, SPACE, Rules, one_of, quoted
from mixfleet.api.http.text.tag_grammar import TagGrammar
from mixfleet.api.http.text.tool_formats import (
    CHANNEL,
    CONSTRAIN,
    END_MESSAGE,
    MESSAGE,
    START,
    TURN,
    Schema,
    Thinking,
    ToolFormat,
)

ITEMS_PER_OPTIONAL = 4  # that llguidance's parser holds for each property that could come next
CALL_ID = "/[a-zA-Z0-9]{9}/"  # Mistral's


@dataclass(frozen=True)
class Calling:
    """What a request's `tool_choice` allows."""

    functions: Sequence[Function]
    required: bool
    parallel: bool

    @property
    def constrains(self) -> bool:
        return self.required or not self.parallel or any(each.strict for each in self.functions)


class GrammarWriter:
    """Writes one grammar. Each method gives expressions, and may add rules for them."""

    def __init__(self, mark_ids: Mapping[str, int], markup: ToolFormat) -> None:
        """`mark_ids` has the marks that are tokens."""
        self._rules, self._markup, self._syntax = Rules(mark_ids), markup, markup.calls

    def write(
        self, thinking: Thinking | None, schema: Schema | None, calling: Calling | None
    ) -> str:
        """The grammar of a whole answer: any reasoning, which is free, then content or calls."""
        rules, markup = self._rules, self._markup
        may_talk = schema is None and not (calling and calling.required)
        answers = []
        if schema is not None and not (calling and calling.required):
            answers.append(rules.json(schema, exact=True))
        if markup.channels:
            start = self._channels(answers, calling, may_talk)
        else:
            if calling:
                write = self._turns if markup.turns else self._text_with_calls
                answers += write(calling, may_talk)
            breaks = BREAKS if thinking or markup.turns else ""
            start = f"{self._thought(thinking, calling)} {breaks} {one_of(answers)}"
        return "\n".join([f"start: {start}", *rules.lines])

    def _thought(self, thinking: Thinking | None, calling: Calling | None) -> str:
        if not self._markup.think or thinking not in ("open", "optional"):
            return ""
        rules, (begin, end) = self._rules, self._markup.think
        # The parser would take a call in it for one, though nothing had checked it.
        text = rules.text_without([end, self._syntax.opening] if calling else [end])
        thought = rules.through(text, end)
        return thought if thinking == "open" else f"({BREAKS} {rules.literal(begin)} {thought})?"

    def _channels(self, answers: list[str], calling: Calling | None, may_talk: bool) -> str:
        """The harmony format: reasoning, and then a final message or one call."""
        rules, literal = self._rules, self._rules.literal
        text = rules.text_without([END_MESSAGE, START, CHANNEL])
        text_and_next = f"{rules.through(text, END_MESSAGE)} {literal(f'{START}assistant')}"
        as_json = f'(" "? {literal(CONSTRAIN)}? "json")? {literal(MESSAGE)}'
        last = [f"{literal(f'{CHANNEL}final')} {as_json} {answer}" for answer in answers]
        commentary, preamble = literal(f"{CHANNEL}commentary"), ""
        for function in calling.functions if calling else ():
            to = quoted(f" to=functions.{function.name}")
            header = f"({to} {commentary} | {commentary} {to})"
            last.append(f"{header} {as_json} {self._json_arguments(function)}")
        if may_talk:
            last.append(f"{literal(f'{CHANNEL}final{MESSAGE}')} {text}")
            preamble = f"({commentary} {literal(MESSAGE)} {text_and_next})?"
        thought = f"({literal(f'{CHANNEL}analysis{MESSAGE}')} {text_and_next})?"
        return f"{thought} {preamble} {one_of(last)}"

    def _text_with_calls(self, calling: Calling, may_talk: bool) -> list[str]:
        rules, syntax = self._rules, self._syntax
        call = rules.rule(" | ".join(self._call(each, may_talk) for each in calling.functions))
        # A second opening is a mark, so it may have to end a lexeme of free text.
        bare = syntax.openings[1] if len(syntax.openings) > 1 else ""
        opening, closing = rules.literal(syntax.opening), rules.markup(syntax.closing)
        begin = f"{rules.markup(syntax.after_opening)} {rules.literal(bare)}"
        if syntax.separator is None:
            another = f"{closing} {BREAKS} {opening} {begin} {call}"
        else:
            another = f"{rules.markup(syntax.separator)} {rules.literal(bare)} {call}"
        calls = rules.rule(f"{call} {f'({another})*' if calling.parallel else ''} {closing}")
        answers = [calls] if syntax.is_unmarked else []
        if not may_talk:
            return [*answers, f"{BREAKS if bare else ''} {opening} {begin} {calls}"]
        text = rules.text_without(syntax.openings)
        if syntax.is_unmarked:
            text = rules.terminal(f"{text} & ~({_like_a_call()} {ANYTHING})")
        answers += [text, f"{rules.through(text, syntax.opening)} {begin} {calls}"]
        return [*answers, f"{rules.through(text, bare)} {calls}"] if bare else answers

    def _call(self, function: Function, may_talk: bool) -> str:
        """One call, without any opening."""
        rules, syntax = self._rules, self._syntax
        if syntax.tags:
            arguments = TagGrammar(rules, syntax, syntax.tags, function).arguments()
        else:
            arguments = self._json_arguments(function)
        tail, call_id = rules.markup(syntax.after_arguments), ""
        if syntax.around_id:
            before, after = map(rules.literal, syntax.around_id)
            call_id = f"({before} {CALL_ID} {after})?"
        if not syntax.is_object:
            head = f"{rules.literal(function.name)} {call_id} {rules.markup(syntax.after_name)}"
            return f"{head} {arguments} {tail}"
        head = rules.literal(syntax.before_name + function.name + syntax.after_name)
        if syntax.is_unmarked:
            head = _unmarked_head(function.name, may_talk)
        return f"{head} {arguments} {call_id} {tail}"

    def _turns(self, calling: Calling, may_talk: bool) -> list[str]:
        rules = self._rules
        names, turn = [quoted(each.name) for each in calling.functions], rules.literal(TURN)
        # The breaks belong to the name, or free text would run on past them and take its place.
        heads = [rules.terminal(rf"{BREAKS} {name} / ?\n/") for name in names]
        arguments = map(self._json_arguments, calling.functions)
        calls = call = rules.rule(" | ".join(map(" ".join, zip(heads, arguments, strict=True))))
        if calling.parallel:
            calls = f"{call} ({turn} {call})*"
        if not may_talk:
            return [calls]
        unchecked_call = f'{SPACE} {one_of(names)} {SPACE} "{{" {ANYTHING}'
        text = rules.terminal(f"{rules.text_without([TURN])} & ~({unchecked_call})")
        return [text, f"({text} {turn})? {calls}"]

    def _json_arguments(self, function: Function) -> str:
        none = {} if function.parameters else {"additionalProperties": False}
        schema = {"type": "object"} | none | function.parameters
        return self._rules.json(schema, exact=function.strict)


def _unmarked_head(name: str, may_talk: bool) -> str:
    """Llama's call up to its arguments, which begins as free text or an answer in JSON may.

    Its first lexeme has to outlast the text's, or else be as short as those of JSON.
    """
    named, typed = f'"name": "{name}", "parameters"', '"type": "function"'
    if may_talk:
        heads = [quoted("{" + named), f"{quoted('{' + typed)} {quoted(', ' + named)}"]
        return f'{one_of(heads)} ": "'
    return " ".join(map(quoted, re.findall(r'"[^"]*"|.', f"{{{named}: ")))


def _key(word: str) -> str:
    return quoted(f'"{word}"')


def _like_a_call() -> str:
    """The beginnings of an answer that the parser tries as a call, though no mark opens it."""
    named = f'{_key("name")} {SPACE} ":" {SPACE} /"[^"]*"/ {SPACE} "," {SPACE}'
    typed = f'{_key("type")} {SPACE} ":" {SPACE} {_key("function")}'
    arguments = one_of(map(_key, ("parameters", "arguments")))
    return f'{SPACE} "{{" {SPACE} (({named})? {arguments} | {typed})'


def require_narrow(schema: Schema, max_items: int, param: str) -> None:
    """Refuse a schema that offers more at one place than llguidance's parser can hold.

    Such a schema compiles, and would fail only when an answer reached that place.
    """
    max_items -= max_items // 10  # for what surrounds that place
    for part in _objects_in(schema):
        optional = _optional(part)
        in_a_row = max((len(list(run)) for is_one, run in groupby(optional) if is_one), default=0)
        if in_a_row * ITEMS_PER_OPTIONAL > max_items:
            raise RequestError(
                f"A schema in {param} has {in_a_row:,} optional properties in a row, and the limit "
                f"is {max_items // ITEMS_PER_OPTIONAL:,}. Require some, or group them.",
                param,
            )
        objects = [each for each in _alternatives(part, schema) if "properties" in each]
        leading = sum(len(list(takewhile(bool, _optional(each)))) for each in objects)
        if len(objects) > 1 and len(objects) + leading * ITEMS_PER_OPTIONAL > max_items:
            raise RequestError(
                f"A schema in {param} offers {len(objects):,} objects at one place, which begin "
                f"with {leading:,} optional properties. The objects and {ITEMS_PER_OPTIONAL} for "
                f"each such property may come to {max_items:,}.",
                param,
            )


def _objects_in(value: object) -> Iterator[Schema]:
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), dict):
            yield each
            pending += each.values()
        elif isinstance(each, list):
            pending += each


def _optional(schema: Schema) -> list[bool]:
    """For each of its properties, whether it may be left out."""
    match {"required": []} | schema:
        case {"properties": dict(properties), "required": list(names)}:
            required = set(map(str, names))
            return [name not in required for name in properties]
    return []


def _alternatives(schema: Schema, root: Schema) -> list[Schema]:
    """List a schema and those that it brings to the same place, by reference or combination."""
    found, pending = dict[int, Schema](), list[object]([schema])
    while pending:
        if isinstance(each := pending.pop(), dict) and id(each) not in found:
            found[id(each)] = each
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(options := each.get(keyword), list):
                    pending += options
            if isinstance(reference := each.get("$ref"), str):
                target: object = root
                for key in reference.split("/")[1:]:
                    target = target.get(key) if isinstance(target, dict) else None
                pending.append(target)
    return list(found.values())
