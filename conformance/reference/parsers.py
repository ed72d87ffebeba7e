"""vLLM's own parsers, switched on by our flags and driven as its chat route drives them."""

import json
from contextlib import suppress

from transformers import AutoTokenizer
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.parser import ParserManager

from reference.engine import _parser


class VllmParser:
    """Each way to parse gives the reasoning, the content, and each call's name and arguments."""

    def __init__(self, folder, flags, tools):
        chosen = _parser().parse_args(["serve", str(folder), *flags])
        ServeSubcommand().validate(chosen)
        self._is_harmony = chosen.tool_call_parser == "openai"
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._class = ParserManager.get_parser(
            chosen.tool_call_parser,
            chosen.reasoning_parser,
            chosen.enable_auto_tool_choice,
            is_harmony=self._is_harmony,
            tokenizer=self._tokenizer,
        )
        self._request = ChatCompletionRequest(messages=[], tools=tools, tool_choice="auto")

    def whole(self, prompt, text, variables):
        parser = self._parser(variables)
        parser.set_prompt_token_ids(self._encode(prompt))
        reasoning, content, calls = parser.parse(text, self._request, True, self._answer(text))
        return _tidied(reasoning, content, [(call.name, call.arguments) for call in calls or ()])

    def streamed(self, prompt, text, variables):
        """A token at a time."""
        parser, prompt_ids, ids = self._parser(variables), self._encode(prompt), self._answer(text)
        reasoning, content, calls, sent = "", "", {}, 0
        for count, token in enumerate(ids, 1):
            so_far = self._decode(ids[:count]).rstrip("\N{REPLACEMENT CHARACTER}")
            piece, sent = so_far[sent:], len(so_far)
            last = count == len(ids)
            delta = parser.parse_delta(piece, [token], self._request, prompt_ids, finished=last)
            if delta:
                reasoning += delta.reasoning or ""
                content += delta.content or ""
                for call in delta.tool_calls or ():
                    name, arguments = calls.get(call.index, ("", ""))
                    name += call.function.name or ""
                    calls[call.index] = name, arguments + (call.function.arguments or "")
        return _tidied(reasoning, content, calls.values())

    def _parser(self, variables):
        return self._class(self._tokenizer, self._request.tools, chat_template_kwargs=variables)

    def _answer(self, text):
        return self._encode(f"{text}<|return|>" if self._is_harmony else text)

    def _encode(self, text):
        if self._is_harmony:  # the library takes only the real vocabulary
            return get_encoding().encode(text, allowed_special="all")
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _decode(self, ids):
        return (get_encoding() if self._is_harmony else self._tokenizer).decode(ids)


def _tidied(reasoning, content, calls):
    """Without the white space around the texts, which each of vLLM's parsers treats its own way."""

    def decoded(arguments):
        with suppress(ValueError):
            return json.loads(arguments)
        return arguments

    calls = [(name, decoded(arguments)) for name, arguments in calls]
    return (reasoning or "").strip(), (content or "").strip(), calls
