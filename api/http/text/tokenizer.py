"""A checkpoint's tokenizer, chat template and end-of-sequence tokens."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import tokenizers
from llguidance import LLTokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from mixfleet.api.http.errors import RequestError
from mixfleet.api.http.text.chat_template import ChatTemplate
from mixfleet.api.http.text.control_tokens import ControlTokens
from mixfleet.api.http.text.tool_formats import END_ANSWER, Thinking, ToolFormat
from mixfleet.common.errors import InputError
from mixfleet.executor.vocabulary import configured_end_ids, load_vocabulary

PROMPT_END_TOKENS = 16  # enough for a mark in letters, and the line breaks after it
USUAL_TOKEN_BYTES = 6  # a little more than prose and code have
SLICE_CHARS = 2**15
_WORD_START = re.compile(" [A-Za-z0-9]")
_WORD_START_IN_TOKEN = re.compile("(?:^|[ Ġ▁])[A-Za-z0-9]")  # each is some vocabulary's space


class Tokenizer:
    """Turns text and chats into token ids, and ids into text."""

    def __init__(self, checkpoint: Path) -> None:
        self._pretrained = _load(checkpoint)
        self._core = self._pretrained.backend_tokenizer
        # Some checkpoints keep these from training, and would cut or pad every prompt.
        self._core.no_truncation()
        self._core.no_padding()
        self._checkpoint = checkpoint
        added = self._core.get_added_tokens_decoder()
        self._template = str(self._pretrained.chat_template)
        self.markup = ToolFormat.of(self._template)
        marks = self.markup.marks
        self.mark_ids = {token.content: id for id, token in added.items() if token.content in marks}
        # Some checkpoints call their marks special, but the parser has to see them.
        self._special_ids = frozenset(
            id for id, token in added.items() if token.special and token.content not in marks
        )
        # The sources often disagree, and the model may end its turn with any of them.
        ends = [self._pretrained.eos_token_id]
        if self.markup.channels:
            ends += map(self._core.token_to_id, END_ANSWER)
        self.eos_ids = configured_end_ids(checkpoint).union(id for id in ends if id is not None)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """The ids of a raw prompt, in which a control token's name is that token."""
        return _encode(self._core, text, add_special_tokens)

    def encode_chat(self, rendered: str, *, add_special_tokens: bool = False) -> list[int]:
        """The ids of what `render_chat` gave. Only the template's own marks are control tokens."""
        return _encode(self._control.core, self._control.for_core(rendered), add_special_tokens)

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Whether it has more tokens than this, for no more work than tokenizing that many.

        Tokenizing takes a hundred times the text's memory. False means only that it is affordable.
        """
        if len(text) <= tokens:
            return False
        most_chars, most_words = self._most_in_a_token
        if len(text) > tokens * most_chars:
            return True
        if next(islice(_WORD_START.finditer(text), tokens * most_words, None), None):
            return True
        if len(text.encode()) <= tokens * USUAL_TOKEN_BYTES:
            return False
        counted = 0
        for start in range(0, len(text), SLICE_CHARS):
            ids = self.encode(text[start : start + SLICE_CHARS], add_special_tokens=False)
            counted += len(ids) - most_chars  # the cut may have broken one token into many
            if counted > tokens:
                return True
        return False

    def plain(self, rendered: str) -> str:
        """What `render_chat` gave, as the model reads it."""
        return self._control.plain(rendered)

    def decode(self, ids: Sequence[int]) -> str:
        shown = [id for id in ids if id not in self._special_ids]
        return str(self._core.decode(shown, skip_special_tokens=False))

    def vocabulary(self) -> LLTokenizer:
        return load_vocabulary(self._checkpoint, self.eos_ids)

    def bytes_of(self, id: int) -> bytes:
        vocabulary = self.vocabulary()
        return vocabulary.decode_bytes([id]) if id < vocabulary.vocab_size else f"<[{id}]>".encode()

    def unparsed(self, *, tools: bool) -> str | None:
        """Why we cannot exactly parse its answers to a chat with or without tools, if we cannot."""
        if not self._pretrained.chat_template:
            return "This model has no chat template, so it can only serve /v1/completions."
        if not self._chat.has_known_reasoning:
            return "This model marks its reasoning in a format that mixfleet does not parse."
        if tools and not self._chat.has_known_calls:
            return "This model writes its tool calls in a format that mixfleet does not parse."
        return None

    def thinking(self, prompt: Sequence[int]) -> Thinking | None:
        """Where a chat's prompt leaves the model's reasoning. None if it has none."""
        end = self._core.decode(prompt[-PROMPT_END_TOKENS:], skip_special_tokens=False)
        return self.markup.thinking(end)

    def effort_variables(self, effort: str | None) -> dict[str, object]:
        """How to ask the template for this much reasoning."""
        if effort is None or (effort == "none" and not self.markup.reasons):
            return {}
        if effort == "none" and "enable_thinking" in self._template:
            return {"enable_thinking": False}
        if nearest := self._chat.effort(effort):
            return {"reasoning_effort": nearest}
        if effort == "none" and self._chat.thinking == "closed":
            return {}
        raise RequestError(
            f"This model's chat template has no reasoning effort '{effort}'. Leave it out.",
            "reasoning_effort",
            code="unsupported_parameter",
        )

    def has_text(self, id: int) -> bool:
        """False for special tokens, and for the ids that pad a model's vocabulary."""
        return id not in self._special_ids and self._core.id_to_token(id) is not None

    def render_chat(
        self,
        messages: list[dict[str, Any]],
        variables: Mapping[str, Any],
        tools: Sequence[dict[str, Any]] = (),
    ) -> str:
        """Apply the chat template. The result holds guards: give it to `encode_chat` or `plain`."""
        if not self._pretrained.chat_template:
            raise RequestError("This model has no chat template. Use /v1/completions.", "messages")
        # Through the renderer's own arguments, a client could run a template of its choosing.
        arguments = inspect.signature(self._pretrained.apply_chat_template).parameters
        if reserved := sorted(variables.keys() & arguments):
            raise RequestError(
                f"chat_template_kwargs may not set '{reserved[0]}'.", "chat_template_kwargs"
            )
        control = self._control
        messages = control.guarded(messages)
        for each in messages if self.markup.reasons else ():
            if each["role"] == "assistant" and not each.get("reasoning_content"):
                each["content"] = control.with_reasoning(each["content"])
        tools, variables = control.guarded(list(tools)), control.guarded(dict(variables))
        try:
            return self._chat.prompt(messages, tools, variables)
        except Exception as error:  # a template is a program, and may fail in any way
            raise RequestError(
                f"The model's chat template refused these messages: {control.plain(str(error))}",
                "messages",
            ) from None

    @cached_property
    def _chat(self) -> ChatTemplate:
        render = partial(self._pretrained.apply_chat_template, tokenize=False)
        return ChatTemplate(render, self._template, self.markup)

    @cached_property
    def _control(self) -> ControlTokens:
        return ControlTokens(self._core, self._template, self.markup.marks)

    @cached_property
    def _most_in_a_token(self) -> tuple[int, int]:
        """The most characters that any token has, and the most beginnings of words."""
        vocab = self._core.get_vocab()
        words = max(len(_WORD_START_IN_TOKEN.findall(token)) for token in vocab)
        return max(map(len, vocab)), max(words, 1)


def _encode(core: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, this works out no offsets.
    (encoding,) = core.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return list(encoding.ids)


def _load(checkpoint: Path) -> PreTrainedTokenizerFast:
    # Given none of these, transformers makes up an empty tokenizer.
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    if not any((checkpoint / name).is_file() for name in names):
        raise InputError(f"{checkpoint} has no tokenizer: none of {', '.join(names)} is there.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
    except Exception as error:  # each format's reader has errors of its own
        raise InputError(f"Cannot load the tokenizer in {checkpoint}: {error}") from error
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise InputError(f"The tokenizer in {checkpoint} is of an unsupported kind.")
    return tokenizer
