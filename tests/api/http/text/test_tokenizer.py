"""Tokenizers, chat templates, and text released from a stream of tokens."""

import json
import random
import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import smollm_tokenizer_folder
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.text.detokenizer import BROKEN, Detokenizer, Reasoning, StopScanner
from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.api.http.text.tool_formats import ToolFormat
from mixfleet.common.errors import InputError

seeded = settings(derandomize=True, deadline=None, database=None)
HELLO = [{"role": "user", "content": "Hello"}]


def save_sentencepiece(folder, chat_template=None):
    """Shaped like Llama 2's and Mistral's: a mark for spaces, and bytes for unknown characters."""
    pieces = ["<s>", "</s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    core.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    core.enable_truncation(8)
    PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(save_sentencepiece(tmp_path_factory.mktemp("sentencepiece")))


@pytest.fixture(scope="module")
def smollm():
    return Tokenizer(smollm_tokenizer_folder())


@pytest.fixture(
    scope="module", params=["sentencepiece", pytest.param("smollm", marks=pytest.mark.slow)]
)
def tokenizer(request):
    return request.getfixturevalue(request.param)


def released(tokenizer, ids, after=()):
    detokenizer = Detokenizer(tokenizer, after)
    return [*map(detokenizer.add, ids), detokenizer.unreleased()]


@seeded
@given(text=st.text("ab é美味🍮\n", min_size=1), cut=st.integers(0, 20))
def test_text_continues_its_prompt_and_no_character_is_split(tokenizer, text, cut):
    ids = tokenizer.encode(text, add_special_tokens=True)
    while BROKEN in tokenizer.decode(ids[:cut]):
        cut -= 1
    pieces = released(tokenizer, ids[cut:], after=ids[:cut])
    assert tokenizer.decode(ids[:cut]) + "".join(pieces) == tokenizer.decode(ids)
    assert pieces[-1] == ""


def test_a_space_survives_the_start_of_a_completion_and_special_tokens(sentencepiece):
    bos, word = sentencepiece.encode("a", add_special_tokens=True)
    assert "".join(released(sentencepiece, [word, bos, 9999, word])) == "a a"
    assert "".join(released(sentencepiece, [word], after=[bos, word])) == " a"


@pytest.mark.slow
def test_any_tokens_decode_as_they_would_at_once(smollm):
    partial = [id for id in range(49152) if BROKEN in smollm.decode([id])]
    rng = random.Random(0)
    for _ in range(300):
        ids = rng.choices(partial + rng.sample(range(49200), rng.choice([0, 100])), k=80)
        assert "".join(released(smollm, ids)) == smollm.decode(ids)


def test_tokens_that_all_end_inside_a_character(tmp_path):
    ((chars, _),) = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str("美")
    vocab = {chars[0]: 0, chars[1:] + chars[0]: 1, chars[1:]: 2}
    core = tokenizers.Tokenizer(models.BPE(vocab, []))
    core.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    assert "".join(released(Tokenizer(tmp_path), [0, *[1] * 99, 2])) == "美" * 100


@pytest.mark.parametrize("repeated", [slice(-1, None), slice(0, 1), slice(None)])
def test_the_decoded_window_does_not_grow(tokenizer, monkeypatch, repeated):
    ids = tokenizer.encode("🍮", add_special_tokens=True)[repeated] * 500
    decode, windows = tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: windows.append(len(ids)) or decode(ids))
    released(tokenizer, ids, after=ids)
    assert max(windows) <= 32


@seeded
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_stops_do_not_depend_on_where_the_text_is_cut(pieces, stops):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
            break
    scanner, shown = StopScanner(stops), ""
    for piece in pieces:
        shown += scanner.add(piece)
        if scanner.stopped:
            break
        assert not scanner.held or any(stop.startswith(scanner.held) for stop in stops)
    assert (shown + scanner.held, bool(scanner.stopped)) == (expected, expected != text)


@pytest.mark.parametrize(
    ("template", "thinking", "before"),
    [
        ("<think>", "open", "Say STOP.\n</think>\n\n"),
        ("<think>", "optional", "\n<think>\nSay STOP.</think>\n"),
        ("<think>", "optional", "<thin"),
        ("[THINK]", "optional", "[THINK]STOP[/THINK]"),
        (
            "<|channel|>analysis<|message|>",
            "optional",
            "<|channel|>analysis<|message|>STOP<|end|><|channel|>final<|message|>",
        ),
    ],
)
def test_a_stop_counts_only_after_the_reasoning(template, thinking, before):
    text = f"{before}One STOP two"
    for pieces in [[*text], *([text[:at], text[at:]] for at in range(len(text)))]:
        scanner = StopScanner(["STOP", "\n"], Reasoning(thinking, ToolFormat.of(template)))
        shown = "".join(scanner.add(piece) for piece in pieces if not scanner.stopped)
        assert (shown, scanner.stopped) == (f"{before}One ", "STOP")


def test_a_saved_truncation_is_not_applied(sentencepiece):
    assert len(sentencepiece.encode("a a a a a a a a a a", add_special_tokens=True)) == 11


def test_end_of_sequence_ids_come_from_every_source(tmp_path):
    save_sentencepiece(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 8]}))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 0}))
    assert Tokenizer(tmp_path).eos_ids == {0, 1, 7, 8}


def test_templates_get_their_variables_and_the_roles_that_they_know(tmp_path):
    template = "{{ messages[0].role }} {{ enable_thinking }}{# developer #}"
    tokenizer = Tokenizer(save_sentencepiece(tmp_path, template))
    messages = [{"role": "developer", "content": ""}]
    assert tokenizer.render_chat(messages, {"enable_thinking": False}) == "developer False"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
    ],
)
def test_a_template_that_fails_is_a_bad_request(tmp_path, template, cause):
    with pytest.raises(RequestError, match=cause):
        Tokenizer(save_sentencepiece(tmp_path, template)).render_chat(HELLO, {})


@pytest.mark.slow
def test_a_missing_or_broken_tokenizer_is_bad_input(tmp_path):
    shutil.copy(smollm_tokenizer_folder() / "config.json", tmp_path)
    with pytest.raises(InputError, match="has no tokenizer"):
        Tokenizer(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="Cannot load the tokenizer"):
        Tokenizer(tmp_path)
