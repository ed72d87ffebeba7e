"""Reasoning, content and calls come out the same wherever the model's text is cut."""

import json
import random
from itertools import pairwise

import pytest
from markups import (
    ALL_TEMPLATES,
    ALWAYS_REASON,
    MARKS,
    PARAMETERS,
    TURN,
    parsed,
    served,
    written,
)
from mistakes import CASES

from mixfleet.api.http.text.arguments import Parameters, loads
from mixfleet.api.http.text.cursor import MAX_REREADS, Cursor
from mixfleet.api.http.text.tool_parser import MessageParser

AWKWARD = ["a", "007", "é🍮", " ", "\n", '"', "\\", "{", "}", "<", "</", "<tool", "</arg_", "true"]
FRAGMENTS = [
    *(*MARKS, *AWKWARD, *PARAMETERS, TURN, ">", ":", ",", "city", "days", "5"),
    *('{"name": "weather", "arguments": {', '{"arguments": {}, "name": "f"}', '"name"'),
    *("<function=weather>", "</function>", "<parameter=", "</parameter>", "<tool_call>\n"),
]


def cuts(text, rng):
    """Whole, letter by letter, and at random with some pieces empty."""
    places = sorted(rng.choices(range(len(text) + 1), k=len(text) // 4))
    return [text], [*text, ""], [text[a:b] for a, b in pairwise([0, *places, len(text)])]


def random_call(rng):
    def text():
        return "".join(rng.choices(AWKWARD, k=rng.randrange(5)))

    arguments = {
        "city": text(),
        "days": rng.randrange(10),
        "note": rng.choice([None, f"{text()}.", "12"]),
        "hours": [1, {"a": text()}],
        "exact": rng.random() < 0.5,
    }
    chosen = dict(rng.sample([*arguments.items()], rng.randrange(6)))
    return rng.choice([("weather", chosen), ("weather", chosen), ("weather.now", {})])


@pytest.mark.parametrize("family", ALL_TEMPLATES)
def test_what_a_template_writes_is_read_back(family):
    model, rng = served(family), random.Random(0)
    for _ in range(100):
        reasoning, content = (f"A{''.join(rng.choices(AWKWARD, k=4))}." for _ in range(2))
        calls = [random_call(rng) for _ in range(rng.randrange(3))]
        if not model.tokenizer.markup.reasons or (
            family not in ALWAYS_REASON and rng.random() < 0.3
        ):
            reasoning = ""
        content *= not calls or rng.random() < 0.5
        if family == "gpt-oss" and calls:  # its template has room for no more
            content, calls = "", calls[:1]
        for pieces in cuts(written(model, reasoning, content, calls), rng):
            *texts, heard, called = parsed(model, pieces)
            assert (texts, called) == ([reasoning, content], bool(calls))
            assert [(name, json.loads(arguments)) for name, arguments in heard] == calls


@pytest.mark.parametrize("family", ALL_TEMPLATES)
def test_broken_markup_is_read_the_same_however_it_is_cut(family):
    model, rng, with_calls = served(family), random.Random(0), 0
    markup = model.tokenizer.markup
    fragments = [*FRAGMENTS, *markup.marks, *markup.calls.openings, *markup.calls.closings]
    for _ in range(150):
        text = written(model, "Hm", "", [random_call(rng), random_call(rng)])
        for _ in range(rng.randrange(5)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(fragments) + text[at + rng.choice([0, 0, 5, 999]) :]
        whole, *others = (parsed(model, pieces) for pieces in cuts(text, rng))
        assert others == [whole, whole], text
        with_calls += bool(whole[2])
    assert 50 < with_calls < 150


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("qwen3", "<think>\nStill going", ("Still going", "", [], False)),
        ("qwen3", "Write <think> first.\n", ("", "Write <think> first.\n", [], False)),
        ("qwen3", "<think>a <tool_call></think>b", ("a <tool_call>", "b", [], False)),
        ("qwen3", "A <tool_call> tag, <tool", ("", "A <tool_call> tag, <tool", [], False)),
        (
            "qwen3",
            "<tool_call>{oops}</tool_call>",
            ("", "<tool_call>{oops}</tool_call>", [], False),
        ),
        (
            "qwen3",
            '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}</tool_call>',
            ("", "", [("f", '{"a": 1}')], True),
        ),
        ("qwen3", '<tool_call>{"name": "f"}', ("", "", [("f", "{}")], True)),
        (
            "qwen3",
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>',
            ("", "", [("f", '{"a": "</tool_call>"}')], True),
        ),
        (
            "qwen3",
            '<tool_call>\n{"name": "f", "arguments": {"a": "cut',
            ("", "", [("f", '{"a": "cut')], False),
        ),
        (
            "qwen3-coder",
            "<tool_call>\n<function=weather>\n<parameter=exact>\nTrue\n</parameter>\n"
            "<parameter=days>\nmany\n</parameter>\n</function>\n</tool_call>",
            ("", "", [("weather", '{"exact": true, "days": "many"}')], True),
        ),
        (
            "qwen3",
            '<tool_call>{"name": "f", "arguments": {}, "a": 1}</tool_call>',
            ("", ', "a": 1}</tool_call>', [("f", "{}")], True),
        ),
        (
            "mistral-nemo",
            '[TOOL_CALLS][{"name": "f", "arguments": {}}, {"nme": "g"}]',
            ("", ', {"nme": "g"}]', [("f", "{}")], True),
        ),
        (
            "magistral",
            '[TOOL_CALLS]f[ARGS]{"a": [1][TOOL_CALLS]g[ARGS]{}',
            ("", "", [("f", '{"a": [1]'), ("g", "{}")], True),
        ),
        (
            "magistral",
            "[THINK]a [TOOL_CALLS]weather[ARGS]{} no[/THINK]b",
            ("a [TOOL_CALLS]weather[ARGS]{} no", "b", [], False),
        ),
        (
            "qwen3-coder",
            "<function=weather><parameter=city>a</parameter></function><parameter=x>3</parameter>",
            ("", "<parameter=x>3</parameter>", [("weather", '{"city": "a"}')], True),
        ),
        (
            "gpt-oss",
            "<|channel|>commentary to=functions.f<|message|>",
            ("", "", [("f", "{}")], True),
        ),
        ("glm-4.7", "Hm</think><tool_call>f</tool_call>", ("Hm", "", [("f", "{}")], True)),
        ("glm-4", 'weather \n{"a": 1}', ("", "", [("weather", '{"a": 1}')], True)),
        ("glm-4", "\nweather is nice", ("", "weather is nice", [], False)),
        ("glm-4", "json\n{}", ("", "json\n{}", [], False)),
    ],
)
def test_what_models_write_by_mistake_or_leave_unfinished(family, text, expected):
    for pieces in cuts(text, random.Random(0)):
        assert parsed(served(family), pieces) == expected


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_slip_in_the_markup_loses_no_call(case):
    model, text = served(case.family), case.text
    for pieces in [[*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        reasoning, content, calls, called = parsed(model, pieces)
        assert (reasoning, content, called) == (case.reasoning, case.content, bool(case.calls))
        assert [(name, json.loads(arguments)) for name, arguments in calls] == case.calls


TAGGED = ["qwen3-coder", "glm-4.7", "deepseek-v3.2"]


def quoting(model, rng, depth=2):
    """A file that mentions a format's tags, and has whole calls in it that may do so too."""
    syntax = model.tokenizer.markup.calls
    tags = syntax.tags
    mentions = [syntax.opening, *syntax.closings, tags.after_value, f"{tags.before_key}KEY"]
    parts = [f"`{mark}`" for mark in mentions] + ["a", "\n", f"{tags.element}>b{tags.after_value}."]
    parts = rng.choices(parts, k=rng.randrange(4))
    for _ in range(rng.randrange(3) if depth else 0):
        arguments = rng.choice([{}, {"note": "c", "city": quoting(model, rng, depth - 1)}])
        call = syntax.write([{"name": "weather", "arguments": arguments}])
        parts.insert(rng.randrange(len(parts) + 1), call)
    return "".join(parts)


@pytest.mark.parametrize("family", TAGGED)
def test_a_value_may_quote_tags_and_calls(family):
    model, rng = served(family), random.Random(0)
    for _ in range(40):
        calls = [
            ("weather", {key: quoting(model, rng) for key in rng.sample(["city", "note"], 2)})
            for _ in range(rng.randrange(1, 3))
        ]
        text = written(model, "Hm", "", calls)
        for pieces in cuts(text, rng):
            _, content, heard, _ = parsed(model, pieces)
            assert (content, [(n, json.loads(each)) for n, each in heard]) == ("", calls), text


@pytest.mark.parametrize("family", TAGGED)
def test_a_value_may_quote_half_a_call(family):
    model = served(family)
    call = model.tokenizer.markup.calls.write([{"name": "weather", "arguments": {"days": "@"}}])
    for half in call.split("@"):
        calls = [("weather", {"city": f"{half}.", "note": "a"}), ("weather.now", {})]
        for pieces in cuts(written(model, "Hm", "", calls), random.Random(0)):
            assert [(n, json.loads(each)) for n, each in parsed(model, pieces)[2]] == calls


@pytest.mark.parametrize("family", [*TAGGED, "qwen3"])
def test_a_call_that_is_cut_anywhere_is_never_whole_and_wrong(family):
    model = served(family)
    quote = model.tokenizer.markup.calls.write([{"name": "weather", "arguments": {"days": 1}}])
    arguments = {"city": f"a\n{quote}\n{quote}\nb", "days": 3, "note": "c"}
    text = written(model, "Hm", "", [("weather", arguments)])
    for at in range(len(text) + 1):
        _, _, calls, called = parsed(model, [text[:at]], cut=True)
        assert len(calls) <= 1 and called == any(loads(each) == arguments for _, each in calls)
        assert all(loads(each) in (arguments, NotImplemented) for _, each in calls)
    assert called


@pytest.mark.parametrize(
    ("family", "right", "wrong"),
    [
        ("qwen3-coder", "<parameter=days>\n3\n</parameter>", "<days>3</days>"),
        ("qwen3-coder", "<parameter=days>", "<parameter=days"),
        ("glm-4.7", "<arg_key>days</arg_key><arg_value>3</arg_value>", "days=3"),
    ],
)
def test_an_argument_that_cannot_be_read_spoils_its_call_and_no_other(family, right, wrong):
    model = served(family)
    text = written(model, "Hm", "", [("weather", {"city": "a", "days": 3}), ("weather.now", {})])
    for pieces in cuts(text.replace(right, wrong), random.Random(0)):
        (_, arguments), second = parsed(model, pieces)[2]
        assert loads(arguments) is NotImplemented and "days" in arguments
        assert second == ("weather.now", "{}")


def test_looking_ahead_in_vain_costs_a_bounded_number_of_readings(monkeypatch):
    model, search, letters = served("qwen3-coder"), Cursor.until, []

    def counted(cursor, *marks, **options):
        start = cursor.at
        mark = yield from search(cursor, *marks, **options)
        letters.append(cursor.at - start)
        return mark

    monkeypatch.setattr(Cursor, "until", counted)
    text = "<function=weather><parameter=city>a</function></tool_call> And " * 200
    assert parsed(model, [text])[2] == [("weather", '{"city": "a"}')] * 200
    assert sum(letters) < 2 * MAX_REREADS * len(text)


@pytest.mark.parametrize("width", [1, 2])
def test_references_that_loop_or_multiply_leave_an_argument_untyped(width):
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{(n + 1) % 20}"}] * width} for n in range(20)}
    if width > 1:
        levels["19"] = {"type": "string"}
    offered = {"f": {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": levels}}
    text = written(model := served("qwen3-coder"), calls=[("f", {"a": 1})])
    assert parsed(model, [text], offered)[2] == [("f", '{"a": 1}')]


def test_a_long_list_of_choices_is_not_read_for_each_alternative():
    choices = {"enum": [str(n) for n in range(50_000)]}
    assert Parameters({}).branches(choices)
    assert not Parameters({}).branches(choices | {"anyOf": [{}] * 1000})


def test_without_tools_nothing_is_a_call():
    text = written(model := served("qwen3"), calls=[("weather.now", {})])
    assert parsed(model, [text], offered={}) == ("", text, [], False)


@pytest.mark.parametrize("family", ALL_TEMPLATES)
def test_a_string_is_passed_on_before_it_ends(family):
    model = served(family)
    text = written(model, "Hm", "", [("weather", {"city": "Llanfair pwll"})])
    parser = MessageParser(None, model.tokenizer.markup, PARAMETERS)
    (call,) = parser.add(text.partition(" pwll")[0], last=False).calls
    assert (call.name, call.arguments) == ("weather", '{"city": "Llanfair')
