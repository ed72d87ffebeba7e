"""Small tokenizers whose templates mark reasoning and calls as each family of models does."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from mixfleet.api.http.openai.serving import ServedModel
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.api.http.text.tool_formats import ToolFormat
from mixfleet.api.http.text.tool_parser import MessageParser

END, TURN = "<|end|>", "<|assistant|>"
HELLO = [{"role": "user", "content": "Hello"}]
TAGS = ("think", "tool_call", "arg_key", "arg_value")
MARKS = [f"<{slash}{tag}>" for tag in TAGS for slash in ("", "/")]
_SHOW_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"


def _template(call, *, thought="", prompt="", first=None, between="\n", last=""):
    """`call` writes `f`, a function with its arguments. `thought` writes the reasoning, `r`.

    `first`, `between` and `last` are the text before, between and after the calls.
    """
    first = "('\\n' if m.content else '')" if first is None else repr(first)
    return (
        _SHOW_TOOLS + "{% for m in messages %}{{ '<|' ~ m.role ~ '|>' }}"
        "{% set r = m.reasoning_content %}{% if r %}" + thought + "{% endif %}{{ m.content }}"
        "{% for f in (m.tool_calls or []) | map(attribute='function') %}"
        "{{ " + f"{first} if loop.first else {between!r}" + " }}" + call + ""
        "{% if loop.last %}{{ " + repr(last) + " }}{% endif %}{% endfor %}"
        "{% endfor %}{% if add_generation_prompt %}" + TURN + prompt + "{% endif %}"
    )


def _glm_call(gap):
    return (
        "<tool_call>{{ f.name }}GAP{% for key, value in f.arguments.items() %}"
        "<arg_key>{{ key }}</arg_key>GAP"
        "<arg_value>{{ value if value is string else value | tojson }}</arg_value>GAP"
        "{% endfor %}</tool_call>"
    ).replace("GAP", gap)


_QWEN_CALL = "{{ '<tool_call>\\n' ~ f | tojson ~ '\\n</tool_call>' }}"
_CODER_CALL = (
    "{{ '<tool_call>\\n<function=' ~ f.name ~ '>\\n' }}"
    "{% for key, value in f.arguments.items() %}{{ '<parameter=' ~ key ~ '>\\n' }}"
    "{{ value if value is string else value | tojson }}{{ '\\n</parameter>\\n' }}{% endfor %}"
    "{{ '</function>\\n</tool_call>' }}"
)
TEMPLATES = {
    "qwen3": _template(
        _QWEN_CALL,
        thought="{{ '<think>\\n' ~ r ~ '\\n</think>\\n\\n' }}",
        prompt="{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}",
    ),
    "qwen3-coder": _template(_CODER_CALL),
    "glm-4.5": _template(
        _glm_call("{{ '\\n' }}"), thought="{{ '\\n<think>' ~ r }}</think>{{ '\\n' }}"
    ),
    "glm-4.7": _template(_glm_call(""), thought="<think>{{ r }}</think>", prompt="<think>"),
    "glm-4": (
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}{% for m in messages %}"
        "{{ '<|' ~ m.role ~ '|>' ~ m.metadata ~ '\\n' ~ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}" + TURN + "{% endif %}"
    ),
}


def wide(text):
    """With DeepSeek's look-alikes for bars and underscores."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace(
        "^", "\N{LOWER ONE EIGHTH BLOCK}"
    )


def _deepseek(call, between):
    """As in DeepSeek's own, the arguments have to be a string, and no tool is shown."""
    call = wide(f"<|tool^call^begin|>{call}<|tool^call^end|>")
    first, last = wide("<|tool^calls^begin|>"), wide("<|tool^calls^end|>")
    template = _template(call, first=first, between=between, last=last)
    return template.removeprefix(_SHOW_TOOLS)


_DSML_CALL = (
    "{{ '<DSMLinvoke name=\"' ~ f.name ~ '\">\\n' }}{% for key, value in f.arguments.items() %}"
    '<DSMLparameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
    "{{ value if value is string else value | tojson }}{{ '</DSMLparameter>\\n' }}{% endfor %}"
    "</DSMLinvoke>"
)
_MISTRAL_ID = "{{ raise_exception('Bad id') if m.tool_calls[loop.index0].id | length != 9 }}"
# With the families that only the tests of parsing and of grammars go through.
ALL_TEMPLATES = TEMPLATES | {
    "qwen3.5": _template(_CODER_CALL, thought="<think>{{ r }}</think>", prompt="<think>"),
    "llama-3": "{# <|start_header_id|> #}"
    + _template(
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}{{ "}" }}',
        first="",
        between="; ",
    ).replace(
        "{{ m.content }}", "{{ m.content }}{{ '<|python_tag|>' if m.content and m.tool_calls }}"
    ),
    "mistral-nemo": _template(
        _MISTRAL_ID + '{{ (f | tojson)[:-1] }}, "id": "{{ m.tool_calls[loop.index0].id }}"}',
        first="[TOOL_CALLS][",
        between=", ",
        last="]",
    ),
    "magistral": _template(
        _MISTRAL_ID + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ m.tool_calls[loop.index0].id }}"
        "[ARGS]{{ f.arguments | tojson }}",
        thought="[THINK]{{ r }}[/THINK]",
        first="",
        between="",
    ),
    "deepseek-v3": _deepseek(
        "function<|tool^sep|>{{ f.name ~ '\\n```json\\n' + f.arguments + '\\n```' }}", "\n"
    ),
    "deepseek-v3.1": _deepseek("{{ f.name }}<|tool^sep|>{{ '' + f.arguments }}", ""),
    "deepseek-v3.2": _template(
        _DSML_CALL,
        thought="<think>{{ r }}</think>",
        prompt="<think>",
        first="\n\n<DSMLfunction_calls>\n",
        last="\n</DSMLfunction_calls>",
    ).replace("DSML", wide("|DSML|")),
    "gpt-oss": _template(
        "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>"
        "{{ f.arguments | tojson }}",
        thought="<|channel|>analysis<|message|>{{ r }}<|end|><|start|>assistant",
        first="",
        between="<|end|><|start|>assistant",
    ).replace(
        "{{ m.content }}",
        "{% if m.role != 'assistant' %}{{ m.content }}"
        "{% elif not m.tool_calls %}<|channel|>final<|message|>{{ m.content }}"
        "{% elif m.content %}<|channel|>analysis<|message|>{{ m.content }}<|end|><|start|>assistant"
        "{% endif %}",
    ),
}
ALWAYS_REASON = ("glm-4.7", "qwen3.5", "deepseek-v3.2")

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "unit": {"type": "string", "enum": ["C", "F"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "hours": {"type": "array", "items": {"$ref": "#/$defs/hour"}, "maxItems": 2},
        "exact": {"type": "boolean"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"hour": {"type": "integer", "minimum": 0, "maximum": 23}},
}
PARAMETERS = {"weather": WEATHER, "weather.now": {}}


def tools(**others):
    return [
        {"type": "function", "function": {"name": name, "parameters": parameters, **others}}
        for name, parameters in PARAMETERS.items()
    ]


def save_tokenizer(folder, template, marks="added", special=()):
    """Its `marks` are "added" tokens, "special" ones, or "spelled" in ordinary tokens."""
    core = tokenizers.Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    corpus = [json.dumps(tools()), '>\n{"a": "b"}}\n</parameter>\n<parameter=\n\n' * 9]
    core.train_from_iterator(corpus, trainer)  # so that tokens straddle the parts of a call
    markup = ToolFormat.of(template or "")
    own = [*MARKS, *(mark for mark in markup.marks if mark not in (*MARKS, END, TURN))]
    core.add_special_tokens([END, TURN, *own * (marks == "special")])
    core.add_tokens(own * (marks == "added"))
    if markup.channels:  # in which END ends a message, and not the answer
        core.add_special_tokens(["<|return|>", "<|call|>"])
    core.add_special_tokens([token for token in special if token not in own])
    core.save(str(folder / "tokenizer.json"))
    eos = "<|return|>" if markup.channels else END
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return core


_FOLDERS = TemporaryDirectory()


@cache
def served(family, marks="added"):
    folder = Path(mkdtemp(dir=_FOLDERS.name))
    core = save_tokenizer(folder, ALL_TEMPLATES[family], marks)
    return ServedModel(family, Tokenizer(folder), core.get_vocab_size(), 8192)


@cache
def _prompt(model):
    return model.tokenizer.render_chat(HELLO, {})


def written(model, reasoning="", content="", calls=()):
    """What the model writes to say this, by its template. A call is a name and its arguments."""
    answer = {"role": "assistant", "content": content, "reasoning_content": reasoning}
    if calls:
        answer["tool_calls"] = [{"function": {"name": n, "arguments": a}} for n, a in calls]
    prompt, both = _prompt(model), model.tokenizer.render_chat([*HELLO, answer], {})
    both = model.tokenizer.plain(both)
    assert both.startswith(prompt)
    return both.removeprefix(prompt).rpartition(TURN)[0]


def parsed(model, pieces, offered=PARAMETERS, prompt=None, cut=False):
    """The reasoning, the content, each call's name and arguments, and whether any is finished."""
    markup = model.tokenizer.markup
    parser = MessageParser(markup.thinking(prompt or _prompt(model)), markup, offered)
    reasoning, content, calls = "", "", []
    for left, piece in zip(reversed(range(len(pieces))), pieces, strict=True):
        delta = parser.add(piece, last=not left, cut=cut and not left)
        reasoning, content = reasoning + delta.reasoning, content + delta.content
        for call in delta.calls:
            if call.name:
                calls.append((call.name, ""))
            assert call.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + call.arguments)
    return reasoning, content, calls, parser.called


def allows(model, grammar, text):
    grammar, ids = grammar.deep_copy(), model.tokenizer.encode(text, add_special_tokens=False)
    return grammar.try_consume_tokens(ids) == len(ids) and grammar.is_accepting()
