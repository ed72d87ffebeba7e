"""A grammar allows what the model was trained to write, and only what the request asked for."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from jsonschema import Draft202012Validator, validate
from llguidance import LLMatcher
from markups import (
    ALL_TEMPLATES,
    ALWAYS_REASON,
    MARKS,
    PARAMETERS,
    TURN,
    WEATHER,
    allows,
    parsed,
    served,
    tools,
    wide,
    written,
)
from mistakes import CASES
from schemas import holding, optional_properties, random_schema, response_format
from serving import prepare_chat

from mixfleet.api.http.errors import RequestError
from mixfleet.executor.vocabulary import matcher_for
from mixfleet.planner.engines.vllm import VllmCapabilities

FORMAT = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
NAMED = {"type": "function", "function": {"name": "weather"}}
ARGUMENTS = {"city": "Köln", "unit": "C", "days": 3, "note": None, "hours": [0, 23], "exact": True}
CALL, OTHER_CALL = ("weather", ARGUMENTS), ("weather.now", {})
ANSWERS = {
    "text": ("It is sunny.", []),
    "json": (json.dumps(ARGUMENTS, indent=2, ensure_ascii=False), []),
    "call": ("", [CALL]),
    "other call": ("", [OTHER_CALL]),
    "two calls": ("", [OTHER_CALL, CALL]),
    "text and call": ("I will look.", [CALL]),
    "unknown call": ("", [("weather.now", {}), ("news", {})]),
    "bad arguments": ("", [("weather", {"city": "Köln", "days": 10})]),
    "too few arguments": ("", [("weather", {"city": "Köln"})]),
}
CALLS = {"call", "other call", "two calls"}
# Each with the answers that it allows.
REQUESTS = {
    "schema": ({"response_format": FORMAT}, {"json"}),
    "schema or calls": ({"response_format": FORMAT, "tools": tools()}, {"json", *CALLS}),
    "required": ({"tools": tools(), "tool_choice": "required"}, CALLS),
    "named": ({"tools": tools(), "tool_choice": NAMED}, {"call"}),
    "strict": ({"tools": tools(strict=True)}, {"text", "json", "text and call", *CALLS}),
    "one call": (
        {"tools": tools(), "parallel_tool_calls": False},
        {"text", "json", "text and call", "call", "other call"},
    ),
}
MODELS = [(family, "added") for family in ALL_TEMPLATES]
MODELS += [("qwen3", "spelled"), ("qwen3-coder", "spelled"), ("glm-4.5", "special")]
MODELS += [("deepseek-v3.2", "special"), ("deepseek-v3", "spelled"), ("gpt-oss", "special")]


def grammar_for(model, **fields):
    (generation,) = prepare_chat(model, **fields).generations
    logits_options = generation.sampling.logits_options
    return logits_options and matcher_for(logits_options.grammar.lark, model.tokenizer.vocabulary())


def wander(model, grammar, rng, more=()):
    """A random text of the grammar, by a writer that is fond of marks and of closing things."""
    words = [*MARKS, TURN, '"', "}", "]", ",", "</parameter>", *PARAMETERS, "\n", "\n{", "a"]
    markup = model.tokenizer.markup
    words += [markup.calls.tags.after_value] * 8 if markup.calls.tags else []
    words += [*more, *markup.marks, *markup.calls.openings, *markup.calls.closings]
    phrases = [model.tokenizer.encode(word, add_special_tokens=False) for word in words]
    grammar, ids, wanted = grammar.deep_copy(), [], []
    while not (grammar.is_stopped() or (grammar.is_accepting() and rng.random() < 0.2)):
        mask = np.unpackbits(np.frombuffer(grammar.compute_bitmask(), np.uint8), bitorder="little")
        if not (wanted and mask[wanted[0]]):
            open_ = [phrase for phrase in phrases if mask[phrase[0]]]
            fond = open_ and rng.random() < 0.8
            wanted = rng.choice(open_) if fond else [int(rng.choice(np.flatnonzero(mask)))]
        token, *wanted = wanted
        ids.append(token)
        assert grammar.consume_token(token), grammar.get_error()
    return model.tokenizer.decode(ids)


@pytest.mark.parametrize(("family", "marks"), MODELS)
@pytest.mark.parametrize(("fields", "allowed"), REQUESTS.values(), ids=REQUESTS)
def test_which_answers_are_allowed(family, marks, fields, allowed):
    grammar = grammar_for(model := served(family, marks), **fields)
    for reasoning in ["Let me {think}."] + [""] * (family not in ALWAYS_REASON):
        texts = {name: written(model, reasoning, *answer) for name, answer in ANSWERS.items()}
        if family == "gpt-oss":  # its template would make other answers of these
            del texts["two calls"], texts["unknown call"], texts["text and call"]
        found = {name for name, text in texts.items() if allows(model, grammar, text)}
        assert found == allowed & texts.keys()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "marks"), MODELS)
@pytest.mark.parametrize("name", REQUESTS)
def test_whatever_is_allowed_is_read_as_the_request_meant(family, marks, name):
    model, (fields, allowed), rng = served(family, marks), REQUESTS[name], random.Random(0)
    grammar = grammar_for(model, **fields)
    for _ in range(12):
        text = wander(model, grammar, rng)
        _, content, calls, called = parsed(model, [text], PARAMETERS if "tools" in fields else {})
        assert called == bool(calls), text
        assert len(calls) <= 1 or "two calls" in allowed, text
        for function, arguments in calls:
            validate(json.loads(arguments), PARAMETERS[function] or {"maxProperties": 0})
            assert function == "weather" or "other call" in allowed
        if "text" not in allowed:
            assert bool(content) != bool(calls), text
            if content:
                assert "json" in allowed, text
                validate(json.loads(content), WEATHER)


def test_a_free_choice_of_loose_tools_needs_no_grammar():
    assert grammar_for(served("qwen3"), tools=tools()) is None
    assert grammar_for(served("qwen3"), tools=tools(strict=True), tool_choice="none") is None


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_reasoning_that_is_turned_off_cannot_start(off):
    grammar = grammar_for(model := served("qwen3"), response_format={"type": "json_object"}, **off)
    assert allows(model, grammar, '{"a": [1]}')
    assert not allows(model, grammar, "<think>a</think>{}")
    assert not allows(model, grammar, "[1]")


def test_white_space_cannot_go_on_for_ever():
    grammar = grammar_for(model := served("qwen3-coder"), response_format={"type": "json_object"})
    assert allows(model, grammar, "{\n" + " " * 40 + "}")
    for space in " \n":
        assert not allows(model, grammar, "{" + space * 200 + "}")


@pytest.mark.parametrize("family", ["qwen3", "glm-4.5", "glm-4"])
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(family):
    def offer(**strict):
        parameters = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
        tool = {"type": "function", "function": {"name": "f", "parameters": parameters, **strict}}
        return grammar_for(served(family), tools=[tool], tool_choice="required")

    assert offer()
    with pytest.raises(RequestError, match=r"tools cannot be enforced.*uniqueItems"):
        offer(strict=True)


DEFINITIONS = {
    "Zip": {"title": "Zip", "type": "string", "enum": ["10115", "null"]},
    "a/b": {"$ref": "#/$defs/Zip"},
    "Count": {"type": "integer", "minimum": 5},
    "Place": {"type": "object", "properties": {"zip": {"$ref": "#/$defs/Zip"}}},
}
ZIP, TEXT, COUNT = {"$ref": "#/$defs/Zip"}, {"type": "string"}, {"$ref": "#/$defs/Count"}
# An argument's schema, values that fit it, and values that do not.
TYPED = {
    "reference": (ZIP, ["10115", "null"], ["10116"]),
    "chain of references": ({"$ref": "#/$defs/a~1b"}, ["10115"], ["1"]),
    "allOf": ({"allOf": [ZIP], "description": "A postcode"}, ["10115"], ["1"]),
    "optional": ({"anyOf": [{"enum": ["10115"]}, {"type": "null"}]}, ["10115", None], ["1"]),
    "oneOf": ({"oneOf": [{"const": "1"}, {"const": "true"}]}, ["1", "true"], ["2"]),
    "mixed enum": ({"enum": ["10115", 101, True]}, ["10115", 101, True], [10, False]),
    "number": (COUNT, [5, 10115], [4, "five"]),
    "object": ({"$ref": "#/$defs/Place"}, [{"zip": "10115"}], [{"zip": 10115}]),
    "pattern": (TEXT | {"pattern": r"^\d{5}$"}, ["10115"], ["1011", "10115 "]),
    "part of a pattern": (TEXT | {"pattern": "a/b"}, ['"a/b"', "x\na/b"], ["ab"]),
    "length": (TEXT | {"minLength": 2, "maxLength": 3}, ["12", "é\n\n"], ["1", "1234"]),
    "date": (TEXT | {"format": "date"}, ["2027-01-31"], ["2027-02-31"]),
    "time": (TEXT | {"format": "date-time"}, ["2027-01-31T09:00:00Z"], ["2027-01-31"]),
    "ipv4": (TEXT | {"format": "ipv4"}, ["10.109.0.255"], ["10.0.0.256", "01.0.0.1"]),
    "ipv6": (TEXT | {"format": "ipv6"}, ["::1", "a:b::", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2"]),
    "annotated": (TEXT | {"deprecated": True, "x-order": 1}, ["10115", '"a"'], []),
    "text or integer": ({"type": ["string", "integer"]}, ["12 Main St", 12, "1.5"], []),
    "text or count": ({"anyOf": [TEXT, COUNT]}, ["many", 7], []),
    "text or list": ({"anyOf": [TEXT, {"type": "array", "items": TEXT}]}, ["1", ["1"]], [[1]]),
    "anything": ({}, ["a b", 1.5, None, {"a": [1]}], []),
}


def offering(schema, strict=True):
    parameters = {"properties": {"a": schema}, "required": ["a"], "$defs": DEFINITIONS}
    function = {"name": "f", "parameters": parameters | {"type": "object"}, "strict": strict}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


@pytest.mark.parametrize("family", ["qwen3-coder", "glm-4.7", "deepseek-v3.2"])
@pytest.mark.parametrize(("schema", "fitting", "others"), TYPED.values(), ids=TYPED)
def test_an_argument_without_quotes_keeps_its_type_and_its_rules(family, schema, fitting, others):
    model, fields, rng = served(family), offering(schema), random.Random(0)
    grammar = grammar_for(model, **fields, parallel_tool_calls=False)
    offered = {"f": fields["tools"][0]["function"]["parameters"]}
    for value in fitting:
        text = written(model, "Hm", "", [("f", {"a": value})])
        assert allows(model, grammar, text), text
        as_json = json.dumps({"a": value}, ensure_ascii=False)
        assert parsed(model, [text], offered)[2] == [("f", as_json)]
    for value in others:
        assert not allows(model, grammar, written(model, "Hm", "", [("f", {"a": value})]))
    judge = Draft202012Validator(offered["f"], format_checker=Draft202012Validator.FORMAT_CHECKER)
    closers = ["a/b", "\n</parameter>", model.tokenizer.markup.calls.tags.after_value]
    for _ in range(3):
        ((_, arguments),) = parsed(model, [wander(model, grammar, rng, closers)], offered)[2]
        judge.validate(json.loads(arguments))


@pytest.mark.parametrize("family", ["qwen3-coder", "glm-4.7", "deepseek-v3.2"])
def test_a_long_limit_on_length_leaves_the_lexer_its_fuel(family):
    model = served(family)
    grammar = grammar_for(model, **offering(TEXT | {"maxLength": 5000}))
    text = written(model, "Hm", "", [("f", {"a": wide("<a></a> </param </arg_ é|D")})])
    for token in model.tokenizer.encode(text, add_special_tokens=False):
        grammar.compute_bitmask()
        assert grammar.consume_token(token), grammar.get_error()


def test_llama_may_answer_in_json_that_begins_like_a_call():
    model = served("llama-3")
    schema = {"type": "object", "properties": {"name": TEXT, "age": {"type": "integer"}}}
    grammar = grammar_for(model, tools=tools(), response_format=response_format(schema))
    for text in ('{"name": "Ann", "age": 3}', '{"name": "weather", "age": 3}'):
        assert allows(model, grammar, text) and parsed(model, [text])[1] == text
    assert allows(model, grammar, written(model, calls=[CALL]))


def test_parameters_may_be_a_reference_themselves():
    model = served("qwen3-coder")
    parameters = {"$ref": "#/$defs/Place", "$defs": DEFINITIONS}  # as of a recursive model
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}
    text = written(model, calls=[("f", {"zip": "10115"})])
    assert allows(model, grammar_for(model, tools=[tool]), text)
    assert parsed(model, [text], {"f": parameters})[2] == [("f", '{"zip": "10115"}')]


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (TEXT | {"pattern": "(?=a)b"}, "pattern"),
        (TEXT | {"format": "phone"}, "phone"),
        (TEXT | {"not": {"const": "a"}}, "not"),
        ({"oneOf": [TEXT, TEXT | {"minLength": 1}]}, "oneOf"),
    ],
)
def test_a_rule_for_a_string_without_quotes_is_refused_or_skipped(schema, named):
    model = served("qwen3-coder")
    grammar = grammar_for(model, **offering(schema, strict=False))
    assert allows(model, grammar, written(model, calls=[("f", {"a": "b"})]))
    with pytest.raises(RequestError, match=f"{named}.*cannot be enforced"):
        grammar_for(model, **offering(schema))


@pytest.mark.parametrize(
    "case",
    [
        "qwen3-coder, no opening",
        "qwen3-coder, no line break after a value",
        "qwen3-coder, XML in a value",
        "llama, with its tag",
        "llama, with a type",
        "llama, an answer in JSON",
        "harmony, a preamble and a call",
    ],
)
def test_a_strict_tool_leaves_a_model_its_habits(case):
    model, text = served(CASES[case].family), CASES[case].text
    function = {"name": "weather", "parameters": WEATHER | {"required": []}, "strict": True}
    assert allows(
        model, grammar_for(model, tools=[{"type": "function", "function": function}]), text
    )


@pytest.mark.parametrize("marks", ["added", "spelled"])
def test_a_call_cannot_hide_from_its_schema_in_reasoning(marks):
    grammar = grammar_for(model := served("qwen3", marks), tools=tools(strict=True))
    assert allows(model, grammar, "<think>Hm</think>Hi")
    assert not allows(model, grammar, '<think><tool_call>{"name": "weather"}</think>Hi')


def widest(kind, count):
    if kind == "alternatives":
        options = [{"properties": {"k": {"const": n}}, "required": ["k"]} for n in range(count)]
        return holding({"type": "object", "anyOf": options}), {"a": {"k": 1}}
    if kind == "both":
        options = [optional_properties(50) | {"title": str(n)} for n in range(count)]
        return holding({"anyOf": options}), {"a": {"p1": True, "p7": True}}
    many = optional_properties(count) | {"additionalProperties": kind == "open"}
    return holding(many), {"a": {"p0": True, "p7": True}}


@pytest.mark.parametrize(
    ("kind", "most"), [("closed", 450), ("open", 450), ("alternatives", 1800), ("both", 8)]
)
def test_the_widest_schema_accepted_for_vllm_works_within_llguidances_own_limits(kind, most):
    model = replace(served("qwen3-coder"), max_grammar_items=VllmCapabilities.max_grammar_items)
    schema, answer = widest(kind, most)
    (lark,) = prepare_chat(model, response_format=response_format(schema)).grammars.values()
    matcher = LLMatcher(model.tokenizer.vocabulary(), lark, log_level=0)
    for token in model.tokenizer.encode(json.dumps(answer), add_special_tokens=False):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()
    with pytest.raises(RequestError, match="optional properties"):
        prepare_chat(model, response_format=response_format(widest(kind, most + 1)[0]))


@pytest.mark.parametrize("family", ALL_TEMPLATES)
def test_a_random_schema_is_refused_or_gives_a_grammar_that_a_worker_can_follow(family):
    model, rng, accepted = served(family), random.Random(family), 0
    for _ in range(60):
        function = {"name": "f", "parameters": holding(random_schema(rng))}
        tool = {"type": "function", "function": function | {"strict": rng.random() < 0.5}}
        with suppress(RequestError):
            matcher = grammar_for(model, tools=[tool], tool_choice="required")
            accepted += 1
            assert any(matcher.compute_bitmask()) and not matcher.is_error()
    assert 0 < accepted < 60
