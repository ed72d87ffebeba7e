import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trials import save_tokenizer

from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.common.errors import InputError
from mixfleet.planner.workload.prompts import Prompt, Turn, prompt_ids, read_prompts, transcript_ids

CHAT = [("system", "Be brief."), ("user", "Où?"), ("assistant", "Here."), ("user", "Why?")]
MESSAGES = [{"role": role, "content": text} for role, text in [*CHAT, ("assistant", "Because.")]]
SHARE_GPT = {"system": "system", "user": "human", "assistant": "gpt"}
TRANSCRIPT = "System: Be brief.\ncustomer : Où?\n\nAgent:\nHere.\nUSER: Why?\nAssistant: Because.\n"


@pytest.fixture
def read(tmp_path):
    def read(text, name="prompts.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_prompts(tmp_path / name)

    return read


def said(prompts):
    return [([(turn.role, turn.content) for turn in p.turns], p.answer) for p in prompts]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("mark", ",;\t")
def test_a_table_keeps_every_line_of_a_cell(read, mark, encoding):
    asked = 'Fix this, please; "now":\n```\n# a remark\n```'
    quoted = '"' + asked.replace('"', '""') + '"'
    rows = [["Tickets", "", ""], [""] * 3, ["Body", "PROMPT", "Answer"], ["x", quoted, "Done"]]
    text = "".join(mark.join(row) + "\r\n" for row in [*rows, [""] * 3, ["y", "Où?", ""]])
    expected = [([("user", asked)], "Done"), ([("user", "Où?")], "")]
    assert said(read(text, "p.csv", encoding)) == expected


def test_a_table_of_one_column_needs_no_quotes(read):
    assert said(read("Prompt\nWell, why; how?\n", "p.csv")) == [([("user", "Well, why; how?")], "")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_has_one_prompt_a_line(read, encoding):
    prompts = read("\r\n[urgent] Où?  \r\n\r\n{name} says: hi", encoding=encoding)
    assert said(prompts) == [([("user", "[urgent] Où?")], ""), ([("user", "{name} says: hi")], "")]
    assert [prompt.where.rpartition(", ")[2] for prompt in prompts] == ["line 2", "line 4"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": MESSAGES, "model": "any"},
        MESSAGES,
        {"custom_id": "1", "body": {"messages": MESSAGES}},
        {"system": "Be brief.", "Messages": MESSAGES[1:-1], "response": "Because."},
        {"prompt": MESSAGES[:-1], "completion": "Because.", "messages": None},
        {
            "conversations": [
                {"from": SHARE_GPT[m["role"]], "value": m["content"]} for m in MESSAGES
            ]
        },
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]},
    ],
)
def test_each_form_of_a_chat_reads_alike(read, record):
    line, indented = json.dumps(record), json.dumps(record, indent=2)
    for text in (f"{line}\n\n\ufeff{line}", indented + indented, json.dumps([record, record])):
        assert said(read(text)) == [(CHAT, "Because.")] * 2


def test_text_transcripts_are_divided_by_rules(read):
    prompts = read(f"{TRANSCRIPT}\n---\n\n{TRANSCRIPT}-----\n")
    assert said(prompts) == [(CHAT, "Because.")] * 2
    assert prompts[1].where.endswith("line 11")


def test_an_instruction_comes_with_its_input(read):
    record = {"instruction": "Add.", "input": "1 2", "output": "3"}
    assert said(read(json.dumps(record))) == [([("user", "Add.\n\n1 2")], "3")]


def test_half_a_surrogate_pair_is_replaced(read):
    assert said(read(r'{"prompt": "a\ud83d"}')) == [([("user", "a\ufffd")], "")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", " \n\n", "no prompts"),
        ("p.json", "[]", "no prompts"),
        ("p.txt", '{"prompt": "a"}\n\n{"prompt": "b"', "line 3: not valid JSON"),
        ("p.txt", "{'prompt': 'a'}", "line 1: not valid JSON"),
        ("p.jsonl", "hello", "line 1: not valid JSON"),
        ("p.jsonl", "[" * 100_000, "not valid JSON"),
        ("p.jsonl", '{"promt": "a"}', '"messages" with a value, and found promt'),
        ("p.jsonl", '{"prompt": null}', "with a value, and found nothing"),
        ("p.jsonl", '{"prompt": [1, 2]}', "expected text"),
        ("p.jsonl", '{"prompt": " "}', "no text from the user"),
        ("p.json", '["a", 7]', "item 2: expected an object"),
        ("p.jsonl", '{"messages": ["a"]}', 'needs a "role"'),
        ("p.jsonl", '[{"role": "usr", "content": "a"}]', "Did you mean 'user'"),
        ("p.jsonl", '[{"role": "user", "content": [{"type": "image_url"}]}]', "expected text"),
        ("p.txt", "User: a\n---\nb\nUser: c", "line 3: a transcript must begin"),
        ("p.csv", "id,subject\n1,a", "no row names the columns"),
        ("p.csv", "id,prompt\n1,a\n2,", "line 3: expected"),
        ("p.csv", "id,prompt\n1,a, b", "3 values under 2"),
        ("p.csv", 'prompt\n"a\nb', "unexpected end"),
        ("p.csv", "prompt,Prompt\na,b", "two columns"),
    ],
    ids=lambda value: value[:24],
)
def test_mistakes_are_named(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(text, name)


KEYS = st.sampled_from(["messages", "prompt", "role", "content", "body", "system", "text", "input"])
LEAVES = st.none() | st.integers() | st.sampled_from(["user", "assistant", "", "x"])


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.recursive(LEAVES, lambda v: st.lists(v) | st.dictionaries(KEYS, v), max_leaves=8))
def test_any_json_is_read_or_refused(tmp_path_factory, record):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_text(json.dumps(record))
    try:
        prompts = read_prompts(path)
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert all(any(t.role == "user" and t.content for t in p.turns) for p in prompts)


def test_token_ids_follow_the_chat_template_if_there_is_one(tmp_path):
    prompt = Prompt("line 7", (Turn("system", "w9"), Turn("user", "w10 w11")), "w12")
    chat = Tokenizer(save_tokenizer(tmp_path / "chat"))
    assert prompt_ids(prompt, chat) == [2, 9, 3, 10, 11, 4]
    assert transcript_ids(prompt, chat) == [2, 9, 3, 10, 11, 4, 12]
    assert transcript_ids(prompt, Tokenizer(save_tokenizer(tmp_path, None))) == [9, 10, 11, 12]

    picky = "{{ raise_exception('no w11') if 'w11' in messages[-1].content else 'w5' }}"
    with pytest.raises(InputError, match=r"line 7: .*no w11"):
        prompt_ids(prompt, Tokenizer(save_tokenizer(tmp_path / "picky", picky)))


def test_the_example_file_reads():
    path = Path(__file__).parents[3] / "examples/prompts.jsonl"
    assert len(read_prompts(path)) == len(path.read_text().splitlines())
