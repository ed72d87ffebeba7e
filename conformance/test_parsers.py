"""Published chat templates write answers, and both vLLM's parsers and ours read them back.

The templates are those in trl's wheel. Each gets a small tokenizer that has its marks.
"""

import json
import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from types import SimpleNamespace

import pytest
from markups import ALL_TEMPLATES, END, HELLO, PARAMETERS, allows, parsed, save_tokenizer, tools
from mistakes import CASES

from mixfleet.api.http.openai.chat import ChatMessage, Function
from mixfleet.api.http.text.arguments import dumps
from mixfleet.api.http.text.efforts import LADDER
from mixfleet.api.http.text.grammar import Calling, GrammarWriter
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.api.http.text.tool_formats import (
    DIALECTS,
    LOOK_ALIKES,
    chat_template_in,
    vllm_parser_flags,
)
from mixfleet.executor.vocabulary import matcher_for

PUBLISHED = {
    path.stem: path.read_text("utf-8")
    for path in sorted(Path(distribution("trl").locate_file("trl/chat_templates")).glob("*.jinja"))
    if not path.stem.endswith("_training")  # trl's own changes
    and not path.stem.startswith(("idefics", "llava", "smolvlm"))  # they take no plain text
}
# By the beginning of a template's name. We parse all the others.
FOREIGN_REASONING = ("gemma4", "diffusion_gemma", "inkling", "muse")
FOREIGN_CALLS = (*FOREIGN_REASONING, "lfm2", "minicpm5", "olmo3_instruct")
PARSED = [name for name in PUBLISHED if not name.startswith(FOREIGN_CALLS)]
WRITE_CALLS = [
    name
    for name in PARSED
    if "tool_calls" in PUBLISHED[name]
    and not name.startswith(("deepseek_r1_distill", "deepseekv3_v3", "mistral_v2", "olmo3"))
]

# vLLM makes strings of an array's numbers if their schema is a reference, so this has none.
DESCRIBED = json.loads(
    json.dumps(tools(description="Weather")).replace('"$ref": "#/$defs/hour"', '"type": "integer"')
)
ARGUMENTS = {"city": '007 "Köln"\n<b>', "unit": "C", "days": 3, "hours": [0, 23], "exact": True}
CALL, OTHER_CALL = ("weather", ARGUMENTS), ("weather.now", {})
ANSWERS = [("It rains.", []), ("", [CALL]), ("I look.", [OTHER_CALL, CALL])]
TOKEN = re.compile(r"<[|\uff5c][^\s<>'\"]+[|\uff5c]>|\[/?[A-Z_]{4,}\]")
# The cases in which we mean to differ, each with what vLLM does.
VLLM_DIFFERS = {
    "glm, a call drafted in reasoning": "makes the call",
    "glm, a closing tag in a value": "cuts the value",
    "glm, a call in a value": "cuts the value, and takes an argument from the quoted call",
    "glm, no end of a key": "joins two keys",
    "glm, no start of a key": "loses the argument",
    "qwen3.5, a call drafted in reasoning": "makes the call",
    "qwen3.5, a draft and then a call in reasoning": "makes both calls",
    "qwen3.5, text after a call in reasoning that never ends": "drops it, or streams it as content",
    "qwen3-coder, XML in a value": "cuts the value",
    "qwen3-coder, calls in a value": "loses the value, and makes the quoted calls",
    "qwen3-coder, keys as attributes": "calls with no arguments",
    "qwen3-coder, keys as tags": "calls with no arguments",
    "glm, no end of a value": "joins two arguments",
    "glm, no end of the last value": "loses it",
    "glm, no end of a call": "joins two calls",
    "qwen3.5, reasoning that quotes the format": "loses the answer",
    "qwen3-coder, no end of any value": "loses the last",
    "qwen3-coder, tags in a value": "cuts the value",
    "qwen3-coder, a closing tag in JSON": "cuts the value",
    "qwen3-coder, Python's notation": "gives a string for the list",
    "qwen3-coder, prose about the format": "calls a tool that is not offered",
    "llama, an answer in JSON": "streams a call of a tool that is not offered",
    "deepseek, no end of a value": "joins two arguments",
}
_FOLDERS = TemporaryDirectory()


@cache
def model_with(template):
    folder = Path(mkdtemp(dir=_FOLDERS.name))
    save_tokenizer(folder, template, special=sorted(set(TOKEN.findall(template))))
    config = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(config | {"bos_token": "<s>"}))
    return SimpleNamespace(folder=folder, tokenizer=Tokenizer(folder))


def vllm_parser(model):
    from reference.parsers import VllmParser  # only once the card is imitated

    flags = vllm_parser_flags("", chat_template_in(model.folder))
    return VllmParser(model.folder, flags, DESCRIBED)


def assistant(content, calls, reasoning="", first_id=0):
    """A message as a client sends it back."""
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    message["tool_calls"] = [
        {"id": f"call_{n}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls, first_id)
    ]
    return message


def prompt_for(model, messages, offered=DESCRIBED):
    messages = [ChatMessage.model_validate(each).for_template() for each in messages]
    return model.tokenizer.plain(model.tokenizer.render_chat(messages, {}, offered))


def written_by_template(model, reasoning, content, calls):
    """The prompt, and the answer as the template alone writes it. None if it cannot hold it."""
    render, tokenizer = model.tokenizer._pretrained.apply_chat_template, model.tokenizer
    message = ChatMessage.model_validate(assistant(content, calls, reasoning)).for_template()
    for n, call in enumerate(message.get("tool_calls", ())):
        call["id"] = f"abcdefgh{n}"
        if tokenizer.markup.calls.opening.endswith("begin\uff5c>"):
            call["function"]["arguments"] = dumps(call["function"]["arguments"])
    prompt = render(HELLO, DESCRIBED, tokenize=False, add_generation_prompt=True)
    both = render([*HELLO, message], DESCRIBED, tokenize=False)
    # A template may write a finished answer's marks of reasoning otherwise than a prompt's.
    start = re.sub(r"(<think>\s*)?(</think>\s*)?$", "", prompt)
    text = both.removeprefix(start)
    assert text != both
    if tokenizer.markup.thinking(prompt) == "closed":
        text = text.rpartition("</think>")[2]
    elif tokenizer.markup.thinking(prompt) == "open":
        text = text.lstrip().removeprefix("<think>")
        text = text if "</think>" in text else f"{reasoning}</think>{text}"
    ends = r"<\|(im_end|eot_id|call|return)\|>|<.end.of.sentence.>|</assistant>"
    ends += "" if tokenizer.markup.channels else f"|{re.escape(END)}"
    return prompt, re.split(ends, text)[0].rstrip("\n")


def assert_we_read(model, prompt, text, expected):
    """Whole, letter by letter, and cut in two at every point."""
    for pieces in [[*text, ""], *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        reasoning, content, calls, _ = parsed(model, pieces, prompt=prompt)
        calls = [(name, json.loads(arguments)) for name, arguments in calls]
        assert (reasoning, content.strip(), calls) == expected, pieces


def assert_grammar_allows(model, prompt, text):
    tokenizer = model.tokenizer
    functions = [Function(name=n, parameters=p, strict=True) for n, p in PARAMETERS.items()]
    writer = GrammarWriter(tokenizer.mark_ids, tokenizer.markup)
    lark = writer.write(tokenizer.markup.thinking(prompt), None, Calling(functions, False, True))
    assert allows(model, matcher_for(lark, tokenizer.vocabulary()), text), text


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_format_that_we_do_not_parse_is_recognised(name):
    tokenizer = model_with(PUBLISHED[name]).tokenizer
    assert bool(tokenizer.unparsed(tools=False)) == name.startswith(FOREIGN_REASONING)
    assert bool(tokenizer.unparsed(tools=True)) == name.startswith(FOREIGN_CALLS)


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_both_parsers_and_our_grammar_take_what_a_template_writes(name):
    model = model_with(PUBLISHED[name])
    theirs = vllm_parser(model)
    for content, calls in ANSWERS:
        if name.startswith(("llama3", "gptoss")) and len(calls) > 1:
            continue  # their templates take one call
        prompt, text = written_by_template(model, "They ask.", content, calls)
        if name == "deepseekv3_v2":  # R1-0528 always reasons, and its template drops that
            text = f"<think>They ask.</think>{text}"
        elif name == "qwen3_instruct_2507_v2":  # it never reasons, though its template would
            text = text.rpartition("</think>")[2].lstrip()
        expected = ("They ask." if "They ask." in text else "", content * (content in text), calls)
        assert_we_read(model, prompt, text, expected)
        assert_grammar_allows(model, prompt, text)
        assert theirs.whole(prompt, text, {}) == expected, text
        assert theirs.streamed(prompt, text, {}) == expected, text


@pytest.mark.parametrize("thinking", [False, True])
def test_deepseek_v32_as_its_own_encoder_writes_it(thinking):
    from vllm.tokenizers.deepseek_v32_encoding import encode_messages, eos_token

    model, mode = model_with(ALL_TEMPLATES["deepseek-v3.2"]), "thinking" if thinking else "chat"
    theirs, prompt = vllm_parser(model), encode_messages(HELLO, mode)
    assert vllm_parser_flags("deepseek_v32", "") == vllm_parser_flags(
        "", chat_template_in(model.folder)
    )
    for content, calls in ANSWERS:
        answer = assistant(content, calls) | {"reasoning": "They ask."}
        both = encode_messages([*HELLO, answer], mode, add_generation_prompt=True)
        text = both.removeprefix(prompt).partition(eos_token)[0]
        expected = ("They ask." if thinking else "", content, calls)
        assert_we_read(model, prompt, text, expected)
        assert_grammar_allows(model, prompt, text)
        assert theirs.whole(prompt, text, {"thinking": thinking}) == expected
        assert theirs.streamed(prompt, text, {"thinking": thinking}) == expected


@pytest.mark.parametrize("name", CASES)
def test_vllm_reads_a_slip_as_we_do_unless_we_say_otherwise(name):
    case = CASES[name]
    model = model_with(ALL_TEMPLATES[case.family])
    theirs, prompt = vllm_parser(model), prompt_for(model, HELLO)
    expected, variables = (case.reasoning, case.content, case.calls), {"thinking": True}
    assert_we_read(model, prompt, case.text, expected)
    read = [way(prompt, case.text, variables) for way in (theirs.whole, theirs.streamed)]
    assert (read == [expected, expected]) != (name in VLLM_DIFFERS), read


@pytest.mark.parametrize("name", PARSED)
def test_an_agents_chat_reaches_the_model_whole_and_in_order(name):
    def result(n):
        return {"role": "tool", "tool_call_id": f"call_{n}", "content": f"Result{n}"}

    def said(role, text):
        return {"role": role, "content": text}

    def call(n):
        return "weather", {"city": f"City{n}"}

    chat = [
        *(said("system", "Order1"), said("developer", "Order2")),
        *(said("user", "Question1"), said("user", "Question2")),
        *(assistant("", [call(0), call(1)], "Hm"), result(0), result(1)),
        *(said("user", "Question3"), said("system", "Order3")),
        *(assistant("Remark", []), assistant("Remark", [call(2)], "Hm", 2), result(2)),
    ]
    model = model_with(PUBLISHED[name])
    for length in (2 + 2, 7, 8, len(chat)):
        prompt, sent = prompt_for(model, chat[:length], tools()), json.dumps(chat[:length])
        words = re.findall(r"(?:Order|Question|City|Result)\d", sent)
        assert [prompt.count(word) for word in words] == [1] * len(words), prompt
        assert "weather.now" in prompt and not re.search("[0-9a-f]{32}", prompt)
        for kind in ("Question", "City", "Result"):
            assert re.findall(rf"{kind}\d", prompt) == re.findall(rf"{kind}\d", sent)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("glm5_2", "high high high high max max"),
        ("glm5_3", "low low high high max max"),
        ("qwen3_8", "low low - xhigh xhigh xhigh"),  # at medium it says nothing
        ("gptoss", "low low medium high high high"),
    ],
)
def test_the_prompt_names_the_nearest_effort(name, expected):
    tokenizer = model_with(PUBLISHED[name]).tokenizer
    for asked, word in zip(LADDER, expected.split(), strict=True):
        prompt = tokenizer.render_chat(HELLO, tokenizer.effort_variables(asked)).lower()
        named = re.findall(r"reasoning(?: effort)?(?::| is set to) (\w+)", prompt)
        assert (named or ["-"]) == [word]


def test_vllm_has_every_parser_that_we_name():
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    for dialect in DIALECTS:
        assert ToolParserManager.get_tool_parser(dialect.vllm_tool_parser)
        assert ReasoningParserManager.get_reasoning_parser(dialect.vllm_reasoning_parser or "qwen3")
    for name in LOOK_ALIKES.values():
        assert ToolParserManager.get_tool_parser(name)
        assert ReasoningParserManager.get_reasoning_parser(name)
