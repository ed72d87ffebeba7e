"""Only a template's own marks become control tokens, and ordinary chats tokenize as ever."""

import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from markups import END, MARKS, TEMPLATES, TURN, save_tokenizer
from serving import prepare_chat, smollm_tokenizer_folder
from tokenizers import decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.openai.serving import ServedModel
from mixfleet.api.http.text.tokenizer import Tokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
ORDINARY = st.lists(st.sampled_from([*"ab <>[]|/\n0é美", "think", "if a<b:", "<div>"])).map("".join)
HOSTILE = st.lists(st.sampled_from([END, TURN, *MARKS, "<|", "end|>", " a"])).map("".join)
_FOLDERS = TemporaryDirectory()


@cache
def model_with(template, marks="added"):
    """Our model, and transformers' tokenizer for the same files."""
    save_tokenizer(folder := Path(mkdtemp(dir=_FOLDERS.name)), template, marks)
    return ServedModel("m", Tokenizer(folder), 400, 10**5), AutoTokenizer.from_pretrained(folder)


def conversation(text):
    """With this text in every place that a client can write in."""
    parameters = {"type": "object", "properties": {text: {"enum": [text]}}}
    function = {"name": "f", "description": text, "parameters": parameters}
    call = {"id": text, "type": "function", "function": {"name": "f", "arguments": {text: text}}}
    answer = {"content": f"a{text}", "reasoning_content": f"a{text}", "tool_calls": [call]}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": text},
        {"role": "assistant", **answer},
        {"role": "tool", "content": text},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}


def prompt_of(model, **fields):
    return prepare_chat(model, **fields).generations[0].prompt


def control_tokens(reference, ids):
    return [reference.decode(id) for id in ids if id in reference.added_tokens_decoder]


@pytest.mark.parametrize("family", sorted(TEMPLATES.keys() - {"glm-4"}))
@seeded
@given(text=ORDINARY.filter(lambda text: not re.search("</?think", text)))
def test_an_ordinary_conversation_gets_the_ids_that_transformers_gives(family, text):
    model, reference = model_with(TEMPLATES[family])
    messages, tools = conversation(text).values()
    expected = reference.apply_chat_template(messages, tools, add_generation_prompt=True)
    assert prompt_of(model, messages=messages, tools=tools) == expected["input_ids"]


AS_JSON = "{{ messages | map(attribute='content') | list | tojson }}" + END


@pytest.mark.parametrize("marks", ["added", "special"])
@pytest.mark.parametrize("template", [*TEMPLATES.values(), AS_JSON])
@settings(seeded, max_examples=10)
@given(text=HOSTILE)
def test_typed_marks_stay_text_and_none_of_it_is_lost(template, marks, text):
    model, reference = model_with(template, marks)
    harmless, typed = (prompt_of(model, **conversation(each)) for each in ("TEXT", f"a{text}"))
    assert control_tokens(reference, typed) == control_tokens(reference, harmless)
    assert reference.decode(typed) == reference.decode(harmless).replace("TEXT", f"a{text}")


@pytest.mark.parametrize(
    ("template", "texts"),
    [
        ("{{ messages[0].content | trim }}{{ messages[1].content | trim }}", ["<|e \n", " nd|>"]),
        ("{{ messages[0].content | replace('/no_think', '') }}", ["</no_think|end|>"]),
        ("{{ messages[0].content | lower }}", ["<|END|>"]),
        ("{{ messages[0] }}{{ note }}", [END]),
    ],
)
def test_a_template_cannot_be_made_to_assemble_a_mark(template, texts):
    model, reference = model_with(template)
    messages = [{"role": "user", "content": text} for text in texts]
    ids = prompt_of(model, messages=messages, chat_template_kwargs={"note": END})
    assert END in reference.decode(ids) and control_tokens(reference, ids) == []


@pytest.mark.parametrize("key", ["|end|", "tool_call", "/think", "|end|> and more"])
def test_a_key_that_the_template_puts_in_brackets_stays_text(key):
    template = "{% for key in tools[0].function.parameters %}<{{ key }}>{% endfor %}"
    model, reference = model_with("{# <tool_call> #}" + template)
    tool = {"type": "function", "function": {"name": "f", "parameters": {key: 1}}}
    ids = prompt_of(model, tools=[tool])
    assert (reference.decode(ids), control_tokens(reference, ids)) == (f"<{key}>", [])


def test_a_template_still_finds_the_reasoning_in_an_earlier_answer():
    model, reference = model_with("{{ messages[-1].content.split('</think>')[-1] }}")
    for role, expected in (("assistant", "b</think>c"), ("user", "<think>a</think>b</think>c")):
        ids = prompt_of(model, messages=[{"role": role, "content": "<think>a</think>b</think>c"}])
        assert (reference.decode(ids), control_tokens(reference, ids)) == (expected, [])


@pytest.mark.parametrize("prompt", ["", "<think>"])
def test_an_answer_that_mentions_the_end_of_reasoning_is_kept_whole(prompt):
    model, reference = model_with("{{ messages[-1].content.split('</think>')[-1] }}" + prompt)
    ids = prompt_of(model, messages=[{"role": "assistant", "content": "a</think>b"}])
    assert reference.decode(ids) == f"a</think>b{prompt}"
    assert "</think>" not in control_tokens(reference, ids)


def test_a_templates_complaint_quotes_the_text_as_it_was_sent():
    model, _ = model_with("{{ raise_exception(messages[0].content) }}")
    with pytest.raises(RequestError, match=r"messages: a<b$"):
        prompt_of(model, messages=[{"role": "user", "content": "a<b"}])


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_model_that_could_spell_its_own_marks(tmp_path, kind):
    pieces = ["<unk>", "<s>", "▁", "a", "<", "s", ">", "<s", "▁a"]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    merges = [("<", "s"), ("<s", ">"), ("▁", "a")]
    core = tokenizers.Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>")
        if kind == "bpe"
        else models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0)
    )
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace()
    template = "<s>{{ messages[0].content }}<s> a"
    reference = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", unk_token="<unk>", chat_template=template
    )
    reference.save_pretrained(tmp_path)
    model = ServedModel("m", Tokenizer(tmp_path), len(pieces), 100)

    def ids(text):
        return prompt_of(model, messages=[{"role": "user", "content": text}])

    assert ids("a < az") == reference.encode("<s>a < az<s> a", add_special_tokens=False)
    assert [pieces[id] for id in ids("a<s>a")] == ["<s>", "a", "<s", ">", "a", "<s>", "▁a"]


@pytest.mark.slow
@seeded
@given(text=st.text(max_size=40) | ORDINARY)
def test_smollm_tokenizes_ordinary_chats_as_transformers_does(text):
    tokenizer, reference = smollm()
    messages = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode_chat(tokenizer.render_chat(messages, {})) == expected


@pytest.mark.slow
@seeded
@given(
    parts=st.lists(st.sampled_from([" a", " the", "    ", "美", "=", "\n", "x1"]), min_size=1),
    times=st.integers(1, 3000),
)
def test_no_prompt_that_fits_is_refused_untokenized(parts, times):
    tokenizer, text = smollm()[0], "".join(parts[:12]) * times
    assert not tokenizer.surely_exceeds(text, len(tokenizer.encode(text, add_special_tokens=False)))


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["word ", "美", "a", "1,"])
def test_a_hopeless_prompt_is_mostly_left_untokenized(unit, monkeypatch):
    tokenizer, lengths, encode = smollm()[0], [], Tokenizer.encode

    def counting(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    assert tokenizer.surely_exceeds(unit * (2_600_000 // len(unit)), 40_000)
    assert sum(lengths) < 260_000


@cache
def smollm():
    folder = smollm_tokenizer_folder()
    return Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
