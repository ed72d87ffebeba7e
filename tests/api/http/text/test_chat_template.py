"""A template gets a chat in a form that it takes, and a format that we cannot parse is known."""

import json
import re

import pytest
from markups import ALL_TEMPLATES, END, HELLO, save_tokenizer, served, tools, wide

from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.api.http.text.tool_formats import chat_template_in, vllm_parser_flags

SAY = "[{{ m.role }}]{{ m.content }}"
PLAIN = "{% for m in messages %}" + SAY + "{% endfor %}"
# As Gemma's and the first of Mistral's have it.
ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}" + SAY + "{% endfor %}"
)
# As Mistral's with tools: calls and results do not count as turns, and only the last message can
# have the system's.
MISTRAL = (
    "{% set turns = messages | rejectattr('role', 'in', ['system', 'tool'])"
    " | rejectattr('tool_calls') | map(attribute='role') %}"
    "{% for role in turns %}{% if role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"
    "{% if tools %}{{ tools[0].function.name }}{% endif %}"
    "{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'user' %}[I]{% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content ~ '\\n\\n' }}{% endif %}{{ m.content }}[/I]"
    "{% elif m.role == 'tool' %}[R]{{ m.tool_call_id }} {{ m.content }}[/R]"
    "{% else %}{{ m.content }}{% for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }}"
    "[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}</s>"
    "{% endif %}{% endfor %}"
)
# As gpt-oss's, it silently drops all calls but the first.
FIRST_CALL_ONLY = ALL_TEMPLATES["qwen3"].replace("(m.tool_calls or [])", "(m.tool_calls or [])[:1]")


def said(role, content):
    return {"role": role, "content": content}


def calling(*cities):
    calls = [
        {"id": f"call_{city}", "function": {"name": "weather", "arguments": {"city": city}}}
        for city in cities
    ]
    return said("assistant", "") | {"tool_calls": calls}


def result(city, content):
    return said("tool", content) | {"tool_call_id": f"call_{city}"}


@pytest.fixture
def tokenizer_with(tmp_path):
    def make(template):
        save_tokenizer(tmp_path, template)
        return Tokenizer(tmp_path)

    return make


def prompt(tokenizer, messages, offered=()):
    return tokenizer.plain(tokenizer.render_chat(messages, {}, offered))


def test_with_mistral_the_user_may_speak_right_after_a_tool(tokenizer_with):
    chat = [said("user", "Q"), calling("a"), result("a", "Rain"), said("user", "Thanks")]
    call = r'\[TOOL_CALLS]weather\[CALL_ID]([a-z0-9]{9})\[ARGS]{"city": "a"}</s>'
    expected = rf"weather\[I]Q\[/I]{call}\[R]\1 Rain\[/R]\[I]Thanks\[/I]"
    assert re.fullmatch(expected, prompt(tokenizer_with(MISTRAL), chat, tools()))


def test_the_system_message_outlasts_a_tools_result(tokenizer_with):
    chat = [said("system", "Be brief."), said("user", "Q"), calling("a"), result("a", "Rain")]
    assert "[I]Be brief.\n\nQ[/I]" in prompt(tokenizer_with(MISTRAL), chat, tools())


def test_a_template_of_two_alternating_roles_takes_an_agents_chat(tokenizer_with):
    chat = [said("system", "A"), said("developer", "B"), said("user", "Q"), calling("a")]
    chat += [result("a", "Rain"), said("user", "Thanks"), said("system", "C")]
    tokenizer = tokenizer_with(ALTERNATING)
    assert prompt(tokenizer, chat) == (
        '[user]A\n\nB\n\nQ[assistant]<tool_call>\n{"name": "weather", "arguments": {"city": "a"}}\n'
        "</tool_call>[user]<tool_response>\nRain\n</tool_response>\n\nThanks\n\nC"
    )
    assert "weather.now" in prompt(tokenizer, HELLO, tools())


def test_a_template_that_only_mentions_the_developer_gets_a_system_message(tokenizer_with):
    template = PLAIN.replace("in messages", "in messages if m.role != 'developer'")
    assert (
        prompt(tokenizer_with(template), [said("developer", "A"), *HELLO]) == "[system]A[user]Hello"
    )


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("e if e == 'high' else 'max'", "high high high high max max"),  # as GLM-5.2 has it
        ("e if e in ('low', 'high') else 'max'", "low low high high max max"),  # GLM-5.3
        (  # Qwen3.8
            "e if e in ('low', 'medium', 'xhigh') else raise_exception('No')",
            "low low medium xhigh xhigh xhigh",
        ),
        ("e", "low low medium high high high"),  # gpt-oss
        ("'Spare nothing.' if e == 'max'", "high high high high max max"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_knows(tokenizer_with, shown, expected):
    begin = "{% set e = reasoning_effort | default('low') %}"
    tokenizer = tokenizer_with(begin + "{{ " + shown + " }}" + PLAIN)
    asked = ("minimal", "low", "medium", "high", "xhigh", "max")
    given = [tokenizer.effort_variables(each)["reasoning_effort"] for each in asked]
    assert given == expected.split()


def test_an_effort_that_means_nothing_to_the_template_is_named(tokenizer_with):
    tokenizer = tokenizer_with("{{ 'Hurry.' if reasoning_effort == 'brisk' else 'Go.' }}" + PLAIN)
    assert tokenizer.effort_variables("brisk") == {"reasoning_effort": "brisk"}
    with pytest.raises(RequestError, match="no reasoning effort 'lwo'"):
        tokenizer.effort_variables("lwo")


def test_an_instruction_within_a_tool_loop_begins_no_new_turn(tokenizer_with):
    one_system = "{{ raise_exception('No') if m.role == 'system' and not loop.first }}"
    tokenizer = tokenizer_with(ALL_TEMPLATES["qwen3"].replace("{% set r", one_system + "{% set r"))
    chat = [*HELLO, calling("a", "b"), result("a", "Rain"), said("system", "A"), result("b", "Sun")]
    chat += [said("developer", "B"), said("assistant", "So."), said("system", "C")]
    assert prompt(tokenizer, chat).endswith(
        "<|tool|>Rain<|tool|>Sun\n\nA\n\nB<|assistant|>So.<|user|>C<|assistant|>"
    )


def test_a_template_that_takes_anything_gets_the_chat_as_it_is(tokenizer_with):
    chat = [said(role, "a") for role in ("system", "system", "user", "user", "system")]
    assert prompt(tokenizer_with(PLAIN), chat) == "[system]a[system]a[user]a[user]a[system]a"


def test_a_template_of_one_call_a_message_gets_each_with_its_own_result(tokenizer_with):
    chat = [*HELLO, calling("Oslo", "Rome"), result("Rome", "Sun"), result("Oslo", "Snow")]
    text = prompt(tokenizer_with(FIRST_CALL_ONLY), chat)
    assert re.findall("Oslo|Rome|Sun|Snow", text) == ["Oslo", "Snow", "Rome", "Sun"]


def test_a_template_that_shows_no_tools_gets_a_guide_in_its_own_format():
    text = prompt(served("deepseek-v3.1").tokenizer, [*HELLO, calling("a")], tools())
    assert json.dumps(tools()[0]) in text and "<tool_call>" not in text
    assert wide("the function's name<|tool^sep|>") in text
    assert wide('weather<|tool^sep|>{"city": "a"}<|tool^call^end|>') in text


def test_a_template_that_shows_tools_and_drops_calls_still_gets_them(tokenizer_with):
    tokenizer = tokenizer_with("{{ tools }} Use <tool_call>." + PLAIN)
    assert tokenizer.unparsed(tools=True) is None
    assert '"arguments": {"city": "a"}' in prompt(tokenizer, [*HELLO, calling("a")], tools())


def test_gpt_oss_keeps_the_reasoning_before_a_call_and_stops_at_the_call():
    tokenizer = served("gpt-oss", "special").tokenizer
    answer = calling("a") | {"content": "I look.", "reasoning_content": "Hm"}
    assert "analysis<|message|>Hm\n\nI look.<|end|>" in prompt(tokenizer, [*HELLO, answer], tools())
    ids = tokenizer.encode(f"<|channel|>a{END}<|call|>", add_special_tokens=False)
    assert (tokenizer.decode(ids), ids[-1] in tokenizer.eos_ids) == (f"<|channel|>a{END}", True)


@pytest.mark.parametrize("family", ALL_TEMPLATES)
def test_a_format_of_ours_is_parsed(family):
    tokenizer = served(family).tokenizer
    assert tokenizer.unparsed(tools=True) is tokenizer.unparsed(tools=False) is None


@pytest.mark.parametrize(
    ("template", "without_tools", "with_tools"),
    [
        (PLAIN, None, None),
        (None, "no chat template", "no chat template"),
        ("{{ tools }}" + PLAIN, None, "tool calls"),
        (PLAIN.replace(SAY, SAY + "{{ m.tool_calls }}"), None, "tool calls"),
        # A look-alike, whose values have no line breaks around them.
        (ALL_TEMPLATES["qwen3-coder"].replace("\\n", ""), None, "tool calls"),
        (PLAIN.replace(SAY, "({{ m.reasoning_content }})" + SAY), "reasoning", "reasoning"),
        (PLAIN + "{# <think></think><answer></answer> #}", "reasoning", "reasoning"),
    ],
)
def test_another_format_is_recognised(tokenizer_with, template, without_tools, with_tools):
    tokenizer = tokenizer_with(template)
    for offered, cause in ((False, without_tools), (True, with_tools)):
        reason = tokenizer.unparsed(tools=offered)
        assert cause in reason if cause else reason is None


def test_no_reasoning_is_refused_only_where_the_model_would_reason(tokenizer_with):
    assert tokenizer_with(PLAIN + "</think>").effort_variables("none") == {}
    with pytest.raises(RequestError, match="no reasoning effort 'none'"):
        tokenizer_with("{{ reasoning_effort }}" + PLAIN + "<think>").effort_variables("none")


@pytest.mark.parametrize(
    ("family", "template", "parsers"),
    [
        ("qwen3", ALL_TEMPLATES["qwen3"], ["hermes", "qwen3"]),
        ("qwen3_moe", ALL_TEMPLATES["qwen3-coder"], ["qwen3_coder"]),
        ("mimo_v2_flash", ALL_TEMPLATES["qwen3.5"], ["mimo", "mimo"]),
        ("glm4_moe", ALL_TEMPLATES["glm-4.5"], ["glm47", "glm47"]),
        ("mistral", ALL_TEMPLATES["mistral-nemo"], ["mistral"]),
        ("deepseek_v32", ALL_TEMPLATES["deepseek-v3.1"], ["deepseek_v31", "deepseek_v3"]),
        ("deepseek_v32", None, ["deepseek_v32", "deepseek_v3"]),
        ("qwen3", None, []),
        ("llama", PLAIN, []),
    ],
)
def test_which_of_vllms_parsers_a_checkpoint_needs(tmp_path, family, template, parsers):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    flags = vllm_parser_flags(family, chat_template_in(tmp_path))
    assert [flag for flag in flags if not flag.startswith("--")] == parsers
    assert ("--enable-auto-tool-choice" in flags) == bool(parsers)
