"""What models write, by mistake too, and how it is to be read. vLLM's parsers get it as well."""

from typing import NamedTuple

from markups import wide

CITY, DAYS = ("weather", {"city": "Köln"}), ("weather", {"city": "Köln", "days": 3})
NOW = ("weather.now", {})


class Case(NamedTuple):
    family: str
    text: str
    reasoning: str
    content: str
    calls: list


def _qwen(*parameters, name="weather", closed=True):
    end = "</parameter>\n" if closed else ""
    inner = "".join(f"<parameter={key}>\n{value}\n{end}" for key, value in parameters)
    return f"<function={name}>\n{inner}</function>"


def _call(inner):
    return f"<tool_call>\n{inner}\n</tool_call>"


def _dsml(text):
    return text.replace("DSML", wide("|DSML|"))


_KOELN, _THREE = ("city", "Köln"), ("days", 3)
_GLM_CITY = "<tool_call>weather<arg_key>city</arg_key><arg_value>Köln"
_GLM_DAYS = "<arg_key>days</arg_key><arg_value>3"
_GLM = f"{_GLM_CITY}</arg_value></tool_call>"
_JSON = '{"name": "weather", "arguments": {"city": "Köln"}}'
_LLAMA = _JSON.replace("arguments", "parameters")
_INVOKE = '<DSMLinvoke name="weather">\n<DSMLparameter name="city" string="true">Köln'
_DSML_DAYS = '<DSMLparameter name="days" string="false">3</DSMLparameter>\n</DSMLinvoke>'
_ANALYSIS = "<|channel|>analysis<|message|>User greets. Reply.<|end|><|start|>assistant"
_GREETS, _ARGUMENTS = "User greets. Reply.", '<|message|>{"city": "Köln"}'
_XML = '<a>\n  <parameter name="db">x</parameter>\n  <parameter name="port">y</parameter>\n</a>'
_DRAFT = f"I could {_call(_qwen(_KOELN))} but no."
_QUOTING = f"So:\n{_call(_qwen(_KOELN, _THREE))}\n{_call(_qwen(name='weather.now'))}\nEnd."
_GLM_QUOTING = f"So: {_GLM_CITY}</arg_value>{_GLM_DAYS}</arg_value></tool_call> End."


def _city(text):
    return [("weather", {"city": text})]


def _glm_city(text):
    return f"Hm</think>{_GLM.replace('Köln', text)}"


CASES = {
    "glm, a call drafted in reasoning": Case(
        "glm-4.7", f"Hm {_GLM} No.</think>Hi", f"Hm {_GLM} No.", "Hi", []
    ),
    "glm, a closing tag in a value": Case(
        "glm-4.7", _glm_city("a</arg_value>b"), "Hm", "", _city("a</arg_value>b")
    ),
    "glm, a call in a value": Case(
        "glm-4.7", _glm_city(_GLM_QUOTING), "Hm", "", _city(_GLM_QUOTING)
    ),
    "glm, no end of a key": Case(
        "glm-4.7",
        f"Hm</think>{_GLM_CITY.replace('</arg_key>', '')}</arg_value>{_GLM_DAYS}</arg_value>"
        "</tool_call>",
        "Hm",
        "",
        [DAYS],
    ),
    "glm, no start of a key": Case(
        "glm-4.7",
        f"Hm</think>{_GLM_CITY}</arg_value>days</arg_key><arg_value>3</arg_value></tool_call>",
        "Hm",
        "",
        [DAYS],
    ),
    "glm, no end of the last call": Case(
        "glm-4.7", f"Hm</think>{_GLM_CITY}</arg_value>{_GLM_DAYS}</arg_value>", "Hm", "", [DAYS]
    ),
    "qwen3.5, a call drafted in reasoning": Case(
        "qwen3.5", f"{_DRAFT}\n</think>\n\nHi", _DRAFT, "Hi", []
    ),
    "qwen3.5, a draft and then a call in reasoning": Case(
        "qwen3.5", f"{_DRAFT}\n{_call(_qwen(name='weather.now'))}\n</think>", _DRAFT, "", [NOW]
    ),
    "qwen3.5, text after a call in reasoning that never ends": Case(
        "qwen3.5", f"{_call(_qwen(_KOELN))} Wait.", f"{_call(_qwen(_KOELN))} Wait.", "", [CITY]
    ),
    "qwen3-coder, a value closed twice": Case(
        "qwen3-coder", _call(_qwen(("city", "Köln\n</parameter>"), _THREE)), "", "", [DAYS]
    ),
    "qwen3-coder, XML in a value": Case(
        "qwen3-coder", _call(_qwen(("city", _XML))), "", "", _city(_XML)
    ),
    "qwen3-coder, calls in a value": Case(
        "qwen3-coder", _call(_qwen(("city", _QUOTING))), "", "", _city(_QUOTING)
    ),
    "qwen3-coder, keys as attributes": Case(
        "qwen3-coder",
        _call(_qwen(('"city"', "Köln"), ('"days"', 3))).replace('="', ' name="'),
        "",
        "",
        [DAYS],
    ),
    "qwen3-coder, keys as tags": Case(
        "qwen3-coder",
        _call("<function=weather>\n<city>Köln</city>\n</function>"),
        "",
        _call("<function=weather>\n<city>Köln</city>\n</function>"),
        [],
    ),
    "glm, call before the end of reasoning": Case("glm-4.7", f"Hm{_GLM}", "Hm", "", [CITY]),
    "glm, reasoning ended after the call": Case("glm-4.7", f"Hm{_GLM}</think>", "Hm", "", [CITY]),
    "glm, no end of a value": Case(
        "glm-4.7", f"Hm</think>{_GLM_CITY}{_GLM_DAYS}</arg_value></tool_call>", "Hm", "", [DAYS]
    ),
    "glm, no end of the last value": Case(
        "glm-4.7", f"Hm</think>{_GLM_CITY}</tool_call>", "Hm", "", [CITY]
    ),
    "glm, no end of a call": Case(
        "glm-4.7", f"Hm</think>{_GLM_CITY}</arg_value>{_GLM}", "Hm", "", [CITY, CITY]
    ),
    "qwen3.5, call before the end of reasoning": Case(
        "qwen3.5", f"Hm\n\n{_call(_qwen(_KOELN))}", "Hm", "", [CITY]
    ),
    "qwen3.5, reasoning that quotes the format": Case(
        "qwen3.5",
        "Use <tool_call> tags.</think>Hi",
        "Use <tool_call> tags.",
        "Hi",
        [],
    ),
    "qwen3, call before the end of reasoning": Case(
        "qwen3", f"<think>\nHm\n{_call(_JSON)}", "Hm", "", [CITY]
    ),
    "qwen3-coder, no opening": Case(
        "qwen3-coder", f"I look.\n\n{_qwen(_KOELN)}\n</tool_call>", "", "I look.", [CITY]
    ),
    "qwen3-coder, neither opening nor closing": Case("qwen3-coder", _qwen(_KOELN), "", "", [CITY]),
    "qwen3-coder, no line break after a value": Case(
        "qwen3-coder", _call(_qwen(_KOELN)).replace("Köln\n", "Köln"), "", "", [CITY]
    ),
    "qwen3-coder, no end of a value": Case(
        "qwen3-coder",
        _call(_qwen(_KOELN, _THREE)).replace("</parameter>\n", "", 1),
        "",
        "",
        [DAYS],
    ),
    "qwen3-coder, no end of any value": Case(
        "qwen3-coder", _call(_qwen(_KOELN, _THREE, closed=False)), "", "", [DAYS]
    ),
    "qwen3-coder, two functions in one call": Case(
        "qwen3-coder", _call(f"{_qwen(_KOELN)}\n{_qwen(name='weather.now')}"), "", "", [CITY, NOW]
    ),
    "qwen3-coder, no end of a function": Case(
        "qwen3-coder", _call(_qwen(_KOELN)).replace("</function>", ""), "", "", [CITY]
    ),
    "qwen3-coder, tags in a value": Case(
        "qwen3-coder",
        _call(_qwen(("city", "<parameter=x></function>."))),
        "",
        "",
        [("weather", {"city": "<parameter=x></function>."})],
    ),
    "qwen3-coder, a closing tag in JSON": Case(
        "qwen3-coder",
        _call(_qwen(("hours", '["</parameter>"]'))),
        "",
        "",
        [("weather", {"hours": ["</parameter>"]})],
    ),
    "qwen3-coder, Python's notation": Case(
        "qwen3-coder",
        _call(_qwen(("hours", "['a', None]"), ("exact", True))),
        "",
        "",
        [("weather", {"hours": ["a", None], "exact": True})],
    ),
    "qwen3-coder, prose about the format": Case(
        "qwen3-coder", "Write <function=f> first.", "", "Write <function=f> first.", []
    ),
    "llama, a call": Case("llama-3", _LLAMA, "", "", [CITY]),
    "llama, with its tag": Case("llama-3", f"<|python_tag|>{_LLAMA}", "", "", [CITY]),
    "llama, two calls": Case("llama-3", f"{_LLAMA}; {_LLAMA}", "", "", [CITY, CITY]),
    "llama, with a type": Case("llama-3", f'{{"type": "function", {_LLAMA[1:]}', "", "", [CITY]),
    "llama, an answer in JSON": Case(
        "llama-3", '{"name": "Ann", "age": 3}', "", '{"name": "Ann", "age": 3}', []
    ),
    "mistral, a list without ids": Case(
        "mistral-nemo", f"[TOOL_CALLS] [{_JSON}, {_JSON}]", "", "", [CITY, CITY]
    ),
    "mistral, no mark before the arguments": Case(
        "magistral", '[THINK]Hm[/THINK][TOOL_CALLS]weather{"city": "Köln"}', "Hm", "", [CITY]
    ),
    "deepseek, no opening": Case(
        "deepseek-v3.2",
        _dsml(f"Hm</think>{_INVOKE}</DSMLparameter>\n{_DSML_DAYS}"),
        "Hm",
        "",
        [DAYS],
    ),
    "deepseek, no end of a value": Case(
        "deepseek-v3.2",
        _dsml(f"Hm</think><DSMLfunction_calls>\n{_INVOKE}\n{_DSML_DAYS}\n</DSMLfunction_calls>"),
        "Hm",
        "",
        [DAYS],
    ),
    "harmony, an answer": Case(
        "gpt-oss", f"{_ANALYSIS}<|channel|>final<|message|>Hello!", _GREETS, "Hello!", []
    ),
    "harmony, a preamble and a call": Case(
        "gpt-oss",
        f"{_ANALYSIS}<|channel|>commentary<|message|>I look.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json{_ARGUMENTS}",
        _GREETS,
        "I look.",
        [CITY],
    ),
    "harmony, a call on the wrong channel": Case(
        "gpt-oss",
        f"{_ANALYSIS}<|channel|>analysis to=functions.weather{_ARGUMENTS}",
        _GREETS,
        "",
        [CITY],
    ),
    "harmony, an answer in JSON": Case(
        "gpt-oss", "<|channel|>final <|constrain|>json<|message|>{}", "", "{}", []
    ),
}
