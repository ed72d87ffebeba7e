"""Reads a file of the user's prompts or chat transcripts, and tokenizes them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from mixfleet.common.errors import InputError, suggestion
from mixfleet.common.files import read_text
from mixfleet.common.tables import csv_rows, plain_name

# The names that OpenAI's logs, ShareGPT, Alpaca and help desks' exports use.
CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "instruction", "question", "text", "input")
ANSWER_KEYS = ("completion", "response", "answer", "output")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "customer"), "user"),
    **dict.fromkeys(("assistant", "gpt", "agent"), "assistant"),
    "tool": "tool",
}

_JSON_START = re.compile(r'\s*(\{\s*["\'}]|\[\s*[\[{"\]])')
_TURN = re.compile(rf"^[ \t]*({'|'.join(ROLES)})[ \t]*:", re.IGNORECASE | re.MULTILINE)
_RULE = re.compile(r"^[ \t]*-{3,}[ \t]*$", re.MULTILINE)
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # files joined by `cat` keep their byte order marks


@dataclass(frozen=True)
class Turn:
    """One message of a chat."""

    role: str
    content: str


@dataclass(frozen=True)
class Prompt:
    """A chat up to the point at which the model is to answer."""

    where: str  # such as "chats.jsonl, line 3"
    turns: tuple[Turn, ...]  # all that comes before the answer
    answer: str = ""  # the last one that the file records, if any

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [{"role": turn.role, "content": turn.content} for turn in self.turns]


class ChatTokenizer(Protocol):
    """What turning a prompt into token ids needs of a tokenizer."""

    eos_ids: frozenset[int]

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def encode_chat(self, rendered: str) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def render_chat(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """Apply the chat template. Raises InputError if there is none, or it refuses."""


def read_prompts(path: str | Path) -> list[Prompt]:
    """Read JSON Lines, a JSON array, a table, "User: ..." transcripts, or one prompt a line."""
    text = read_text(path)
    if _JSON_START.match(text) or Path(path).suffix.lower() in (".json", ".jsonl", ".ndjson"):
        prompts = [_from_record(record, where) for record, where in _records(text, path)]
    elif Path(path).suffix.lower() in (".csv", ".tsv"):
        prompts = [_from_record(record, where) for record, where in _table(text, Path(path))]
    elif _TURN.match(text.lstrip("\n\t -")):
        prompts = list(_transcripts(text, path))
    else:
        prompts = [
            Prompt(f"{path}, line {number}", (Turn("user", line.strip()),))
            for number, line in enumerate(text.split("\n"), 1)
            if line.strip()
        ]
    if not prompts:
        raise InputError(f"{path}: there are no prompts in it.")
    return prompts


def prompt_ids(prompt: Prompt, tokenizer: ChatTokenizer) -> list[int]:
    """Tokenize a prompt as the chat route would. With no chat template, it is the bare text."""
    try:
        text = tokenizer.render_chat(prompt.messages, {})
    except InputError as error:
        if _has_chat_template(tokenizer):
            raise InputError(f"{prompt.where}: {error}") from None
        text = "\n\n".join(turn.content for turn in prompt.turns)
        return tokenizer.encode(text, add_special_tokens=True)
    return tokenizer.encode_chat(text)


def transcript_ids(prompt: Prompt, tokenizer: ChatTokenizer) -> list[int]:
    """Tokenize the prompt and then its recorded answer, as if the model had given it."""
    return prompt_ids(prompt, tokenizer) + tokenizer.encode(prompt.answer, add_special_tokens=False)


def _has_chat_template(tokenizer: ChatTokenizer) -> bool:
    try:
        return bool(tokenizer.render_chat([{"role": "user", "content": "Hello"}], {}))
    except InputError:
        return False


def _records(text: str, path: str | Path) -> Iterator[tuple[object, str]]:
    """Read one JSON value after another, each on any number of lines."""
    decoder, start, end, line = json.JSONDecoder(strict=False), 0, 0, 1
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start, where = gap.end(), f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: not valid JSON: {error}.") from None
        if isinstance(value, list) and not any(map(_role_of, value[:1])):
            yield from ((item, f"{path}, item {index}") for index, item in enumerate(value, 1))
        else:
            yield value, where


def _table(text: str, path: Path) -> Iterator[tuple[object, str]]:
    """Yield each row as a record, of the columns that say what they hold."""

    def is_header(names: list[str], _: str) -> bool:
        return any(plain_name(name) in PROMPT_KEYS for name in names)

    wanted = f"Name the column of prompts one of: {', '.join(PROMPT_KEYS)}."
    rows = csv_rows(path, text, is_header, wanted, prose=True)
    line, header = next(rows)
    names, known = list(map(plain_name, header)), (*PROMPT_KEYS, *ANSWER_KEYS, "system")
    if repeated := [name for name in known if names.count(name) > 1]:
        raise InputError(f"{path}, line {line}: two columns are called '{repeated[0]}'.")
    for line, cells in rows:
        record = {n: cell for n, cell in zip(names, cells, strict=True) if cell and n in known}
        yield record, f"{path}, line {line}"


def _from_record(record: object, where: str) -> Prompt:
    if isinstance(record, str):
        return _from_turns([Turn("user", record)], where)
    if isinstance(record, list):
        return _from_turns([_turn(message, where) for message in record], where)
    if not isinstance(record, dict):
        raise InputError(f"{where}: expected an object, a string or a list of messages.")
    fields = {key.strip().lower(): value for key, value in record.items() if value is not None}
    if "body" in fields:  # a request in OpenAI's batch format
        return _from_record(fields["body"], where)
    if not (key := next((key for key in CHAT_KEYS + PROMPT_KEYS if key in fields), None)):
        raise InputError(
            f'{where}: expected a "prompt" or "messages" with a value, '
            f"and found {', '.join(fields) or 'nothing'}."
        )
    turns = [Turn("system", _text(fields["system"], where))] if fields.get("system") else []
    asked = fields[key]
    if isinstance(asked, list) and (key in CHAT_KEYS or any(map(_role_of, asked[:1]))):
        turns += [_turn(message, where) for message in asked]
    else:
        detail = fields.get("input") if key == "instruction" else None
        turns.append(Turn("user", "\n\n".join(_text(t, where) for t in (asked, detail) if t)))
    answers = [fields[key] for key in ANSWER_KEYS if isinstance(fields.get(key), str)]
    return _from_turns(turns + [Turn("assistant", answer) for answer in answers[:1]], where)


def _role_of(message: object) -> str:
    return str(message.get("role") or message.get("from") or "") if type(message) is dict else ""


def _turn(message: Any, where: str) -> Turn:
    if not (role := _role_of(message).strip().lower()):
        raise InputError(f'{where}: each message needs a "role" and a "content".')
    if role not in ROLES:
        raise InputError(f"{where}: unknown role '{role}'. {suggestion(role, ROLES)}")
    return Turn(ROLES[role], _text(message.get("content") or message.get("value") or "", where))


def _text(content: object, where: str) -> str:
    match content:
        case str():
            # JSON can spell half of a surrogate pair, which no tokenizer takes.
            return content.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        case {"text": str(text)}:
            return _text(text, where)
        case list() if all(isinstance(part, dict) for part in content):
            return "\n".join(_text(part, where) for part in content)
    raise InputError(f"{where}: expected text, and found {json.dumps(content)[:60]}.")


def _transcripts(text: str, path: str | Path) -> Iterator[Prompt]:
    line = 1
    for block in _RULE.split(text):
        if block.strip():
            blank_lines = block[: -len(block.lstrip())].count("\n")
            where = f"{path}, line {line + blank_lines}"
            before, *parts = _TURN.split(block)
            if before.strip():
                raise InputError(f"{where}: a transcript must begin with a role, such as 'User:'.")
            pairs = zip(parts[::2], parts[1::2], strict=True)
            yield _from_turns([Turn(ROLES[r.lower()], said.strip()) for r, said in pairs], where)
        line += block.count("\n")


def _from_turns(turns: list[Turn], where: str) -> Prompt:
    answers = []
    while turns and turns[-1].role == "assistant":
        answers.append(turns.pop().content)
    if not any(turn.role == "user" and turn.content.strip() for turn in turns):
        raise InputError(f"{where}: there is no text from the user.")
    return Prompt(where, tuple(turns), "\n".join(reversed(answers)))
