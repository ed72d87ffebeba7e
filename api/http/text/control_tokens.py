"""Keeps a client's text from becoming control tokens when a chat is tokenized.

A chat template gives one string, in which a typed `<|im_end|>` looks just like its own. So:

1. Before the template runs, a guard is put inside anything in the client's text that could be, or
   become part of, a control token. Whatever control tokens come out whole are the template's.
2. Those are given secret names, and the guards are taken out again.
3. The string is tokenized by a copy of the tokenizer that knows control tokens by those names only.

Text that holds no control token comes out as the same ids as from the tokenizer itself.
"""

import json
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

import tokenizers

from mixfleet.api.http.text.tool_formats import END_THINK, THINK

BRACKETS = "<["
_FENCED = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].*>")  # as <|fim_prefix|> is
# Templates look these up in a tool's parameters, so they must stay as they are.
_SCHEMA_WORDS = {
    *("type", "properties", "required", "items", "enum", "description", "default", "title"),
    *("object", "array", "string", "number", "integer", "boolean", "null"),
}


class ControlTokens:
    """Guards a client's text against one tokenizer's control tokens."""

    def __init__(self, core: tokenizers.Tokenizer, template: str, marks: Collection[str]) -> None:
        """Control tokens are the special ones, and the added ones that mark up a conversation."""
        names = {
            token.content
            for token in core.get_added_tokens_decoder().values()
            if token.special
            or token.content in marks
            or _FENCED.fullmatch(token.content)
            or (token.content.startswith(tuple(BRACKETS)) and token.content in template)
        }
        self._guard, self._prefix = _nonce(), _nonce()
        # Guarding every bracket also covers a token whose halves the template brings together.
        self._starts = {name[0] if name[0] in BRACKETS else name for name in names}
        self._insides = {name[cut:-cut] for name in names for cut in (1, 2)} - _SCHEMA_WORDS
        self._tails = tuple(name[cut:] for name in names for cut in (1, 2) if len(name) > cut + 1)
        longest_first = sorted(names, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(self._unguarded, longest_first)) or "(?!)")
        self.core = _renamed(core, {name: self._prefix + name for name in names})

    def guarded(self, value: Any, *, in_schema: bool = False) -> Any:
        """A copy of a JSON value, with guards in each of its strings and keys."""
        if isinstance(value, list):
            return [self.guarded(each, in_schema=in_schema) for each in value]
        if isinstance(value, dict):
            return {
                self.guarded(key, in_schema=in_schema): self.guarded(
                    each, in_schema=in_schema or key in ("parameters", "arguments")
                )
                for key, each in value.items()
            }
        if not isinstance(value, str):
            return value
        if in_schema:  # some templates write a key in brackets of their own, as <key>
            if value and value in self._insides:
                value += self._guard
            elif value.startswith(self._tails):
                value = value[0] + self._guard + value[1:]
        for start in self._starts:
            value = value.replace(start, start[0] + self._guard + start[1:])
        return value

    def with_reasoning(self, guarded: str) -> str:
        """Take the guards out of the two marks around the reasoning that an answer begins with.

        Templates look for them, to drop the reasoning of earlier turns. Any other is only text.
        """
        begin, end = self.guarded(THINK), self.guarded(END_THINK)
        if not guarded.lstrip().startswith(begin):
            return guarded
        return guarded.replace(begin, THINK, 1).replace(end, END_THINK, 1)

    def plain(self, text: str) -> str:
        """The text without its guards."""
        return text.replace(self._guard, "")

    def for_core(self, rendered: str) -> str:
        """What the template made of guarded input, as `self.core` is to read it."""
        return self.plain(self._pattern.sub(rf"{self._prefix}\g<0>", rendered))

    def _unguarded(self, name: str) -> str:
        """A pattern for it. A token of one character has its guard after it."""
        return re.escape(name) + (f"(?!{self._guard})" if len(name) == 1 else "")


def _nonce() -> str:
    """A random string of digits, which no filter of a template or normalizer changes."""
    return "0" + "".join(secrets.choice("123456789") for _ in range(19))


def _renamed(core: tokenizers.Tokenizer, names: Mapping[str, str]) -> tokenizers.Tokenizer:
    """A copy in which these tokens keep their ids, and no text but the new name leads to them."""
    document = json.loads(core.to_str())
    model = document["model"]
    for token in document["added_tokens"]:
        token["content"] = names.get(token["content"], token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(token, token): id for token, id in model["vocab"].items()}
    else:
        model["vocab"] = [(names.get(token, token), score) for token, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        model["merges"] = [
            pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))
        ]
    return tokenizers.Tokenizer.from_str(json.dumps(document))
