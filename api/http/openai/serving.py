"""The served model, which turns a client's request into work for the backend."""

import json
import logging
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from mixfleet.api.http.errors import TOO_LONG_CODE, RequestError
from mixfleet.api.http.openai.chat import UNSUPPORTED_CODE, Tool
from mixfleet.api.http.openai.forwarded import chat_fields, embedding_fields, without_reasoning
from mixfleet.api.http.openai.protocol import (
    Body,
    ChatRequest,
    CompletionRequest,
    EmbeddingRequest,
    GenerationRequest,
    StreamOptions,
    Translation,
)
from mixfleet.api.http.text.grammar import Calling, GrammarWriter, require_narrow
from mixfleet.api.http.text.tokenizer import USUAL_TOKEN_BYTES, Tokenizer
from mixfleet.api.http.text.tool_formats import END_THINK, Schema, Thinking
from mixfleet.common.errors import InputError
from mixfleet.executor.engines.forwarding import Forwarded
from mixfleet.executor.types import Generation, Grammar, LogitsOptions, SamplingParams
from mixfleet.executor.vocabulary import json_config, matcher_for, trouble_of
from mixfleet.planner.engines.native import NativeCapabilities

log = logging.getLogger(__name__)

USE_VLLM = "Serve the model with --engine vllm, which takes such a request whole."
DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's
# A chat's body may be far larger than its prompt, as templates drop earlier reasoning.
CHAT_BODY_BYTES, CHAT_BODY_BYTES_PER_TOKEN = 3 * 2**20, 32
MAX_PROMPT_LIST_TOKENS = 2**22
MAX_GRAMMAR_BYTES = 4 * 2**20  # it is sent to every worker with each choice
# The keys of generation_config.json that vLLM takes for defaults, and their names in a request.
_DEFAULTS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p")},
    **{f"{kind}_penalty": f"{kind}_penalty" for kind in ("repetition", "presence", "frequency")},
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class Submission:
    """A request as it arrived, with the limits that were in force."""

    body: bytes
    form: type[Body]
    tenant: str  # stands for its API key; empty if the server has none
    max_context: int
    max_choices: int

    def require_no_more_than_a_chat(self) -> None:
        most_bytes = CHAT_BODY_BYTES + CHAT_BODY_BYTES_PER_TOKEN * self.max_context
        if (size := len(self.body)) > most_bytes:
            cause = f"the chat takes {size:,} bytes, and may take {most_bytes:,}"
            raise _too_long(self.max_context, cause, self.form.history or "messages")


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """All that the front needs of a request. Each prompt has `n` generations in a row."""

    generations: Sequence[Generation]
    # To pass `check_grammar` first, by the parameter that it enforces.
    grammars: Mapping[str, str] = field(default_factory=dict)
    n: int = 1
    sequences: int  # that the engine will run
    stop: Sequence[str] = ()
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    logprobs: bool = False
    return_token_ids: bool = False
    thinking: Thinking | None = None  # as the prompt leaves it
    tools: Mapping[str, Schema] = field(default_factory=dict)  # the parameters of those on offer
    for_reply: Any = None  # see `Translation.for_reply`

    @property
    def forwarded(self) -> bool:
        return isinstance(self.generations[0], Forwarded)


@dataclass(frozen=True, eq=False)
class ServedModel:
    """The model as the API sees it: its name, tokenizer, limits and sampling defaults."""

    name: str
    tokenizer: Tokenizer
    vocab: int
    max_context: int
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for what a request leaves out
    max_grammar_items: int = NativeCapabilities.max_grammar_items
    forwards: bool = False  # its engine takes the requests that we cannot treat exactly

    @classmethod
    def preloaded(cls, checkpoint: Path, **settings: Any) -> Self:
        """The model of this checkpoint, with all loaded that its first request would wait for."""
        tokenizer = Tokenizer(checkpoint)
        with suppress(InputError):  # the model has no tokenizer.json, which is told to who needs it
            tokenizer.vocabulary()
        with suppress(InputError):  # likewise for a chat template
            tokenizer.render_chat([{"role": "user", "content": "Hello"}], {})
        tokenizer.surely_exceeds("Hello", 1)
        return cls(tokenizer=tokenizer, **settings)

    def prepare(self, submission: Submission) -> Prepared:
        """Validate, template and tokenize a request. Its cost is the client's to choose."""
        limited = replace(self, max_context=submission.max_context)  # a new plan may change it
        if submission.form.history and not (self.forwards and b"base64" in submission.body):
            submission.require_no_more_than_a_chat()  # images have only the limit of any body
        request, for_reply = submission.form.parse(submission.body), None
        self.check_name(request.model)
        cache_salt = _cache_salt(submission.tenant, request.cache_salt)
        if isinstance(request, EmbeddingRequest):
            return limited._prepare_embeddings(request, cache_salt)
        if isinstance(request, Translation):
            request.require_answerable()
            for_reply, request = request.for_reply(), request.translated(self.tokenizer)
        assert isinstance(request, GenerationRequest)
        if request.choices > submission.max_choices:
            raise RequestError(
                f"The request asks for {request.choices:,} choices, "
                f"and the queue holds {submission.max_choices:,}."
            )
        if isinstance(request, ChatRequest) and limited._must_forward(request):
            return replace(limited._prepare_forwarded(request, cache_salt), for_reply=for_reply)
        return replace(limited._prepare(request, cache_salt), for_reply=for_reply)

    def check_grammar(self, param: str, lark: str) -> None:
        """Compile it as a worker will, so that a bad one is refused before any answer starts."""
        matcher = matcher_for(lark, self.tokenizer.vocabulary())
        matcher.compute_bitmask()
        if trouble := trouble_of(matcher):
            raise RequestError(f"A schema in {param} cannot be enforced: {trouble}.", param)

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise unknown_model(str(name), [self.name])

    def check_ids(self, ids: list[int], param: str) -> None:
        for id in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id < self.vocab:
                raise RequestError(
                    f"Token id {id} is outside the vocabulary, 0 to {self.vocab - 1}.", param
                )

    def rendered(self, request: ChatRequest) -> str:
        """A chat as the template writes it, for `Tokenizer.encode_chat`."""
        messages = [message.for_template() for message in request.messages]
        tools = [tool.model_dump(exclude_unset=True) for tool in request.offered]
        effort = self.tokenizer.effort_variables(request.reasoning_effort)
        return self.tokenizer.render_chat(messages, effort | request.chat_template_kwargs, tools)

    def _must_forward(self, request: ChatRequest) -> bool:
        """Whether only the engine can treat it exactly. Raises RequestError if that cannot."""
        reason = self.tokenizer.unparsed(tools=bool(request.offered))
        if request.has_images:
            reason = (
                "The native engine takes no images: parts of type 'image_url' are not supported."
            )
        if reason and not self.forwards:
            param = "messages"
            if not (request.has_images or self.tokenizer.unparsed(tools=False)):
                param = "tools"
            raise RequestError(f"{reason} {USE_VLLM}", param, code=UNSUPPORTED_CODE)
        return reason is not None

    def _prepare_forwarded(self, request: ChatRequest, cache_salt: str) -> Prepared:
        self._refuse_hopeless(_said(request), "messages")
        self.check_ids(request.stop_token_ids, "stop_token_ids")
        with suppress(RequestError):  # vLLM may know an effort that the template does not
            effort = self.tokenizer.effort_variables(request.reasoning_effort)
            if "reasoning_effort" in effort:
                request = request.model_copy(update=effort)
        request = without_reasoning(request, self._opens_reasoning)
        try:
            prompt = self.tokenizer.encode_chat(self.rendered(request))
        except RequestError:  # vLLM has its own way to write some models' prompts
            prompt = self.tokenizer.encode(_said(request), add_special_tokens=False)
        prompt = self._for_router(prompt)
        room = self.max_context - len(prompt)
        asked = request.max_completion_tokens or request.max_tokens
        most = min(asked or self.defaults.get("max_tokens", room), room)
        sampling, seed = self._sampling(request, None), request.seed
        forwarded = Forwarded(
            prompt,
            most,
            stop_token_ids=frozenset(request.stop_token_ids),
            open_ended=most != asked,
            cache_salt=cache_salt,
            parent=uuid.uuid4().hex if request.n > 1 else None,
            kind="chat",
            fields=chat_fields(request) | {"max_tokens": most if most < room else None},
            streamed=request.stream,
        )
        samplings = (
            replace(sampling, seed=None if seed is None else seed + at) for at in range(request.n)
        )
        return _prepared(request, [replace(forwarded, sampling=each) for each in samplings])

    def _prepare_embeddings(self, request: EmbeddingRequest, cache_salt: str) -> Prepared:
        if not self.forwards:
            message = f"The native engine gives no embeddings. {USE_VLLM}"
            raise RequestError(message, code=UNSUPPORTED_CODE)
        for each in request.input:
            self.check_ids(each if isinstance(each, list) else [], "input")
        longest = max(request.input, key=len)[: USUAL_TOKEN_BYTES * self.max_context]
        if isinstance(longest, str):
            longest = self.tokenizer.encode(longest, add_special_tokens=False)
        forwarded = Forwarded(
            self._for_router(longest),
            max_tokens=1,
            cache_salt=cache_salt,
            kind="embeddings",
            fields=embedding_fields(request),
        )
        return Prepared(generations=[forwarded], sequences=len(request.input))

    def _for_router(self, estimate: list[int]) -> list[int]:
        """An estimated prompt, made one that no check refuses. vLLM judges the real one."""
        return [id for id in estimate if id < self.vocab][: self.max_context - 1] or [0]

    def _opens_reasoning(self, request: ChatRequest) -> bool:
        with suppress(RequestError):
            prompt = self.tokenizer.encode_chat(self.rendered(request))
            return self.tokenizer.thinking(prompt) == "open"
        return False

    def _prepare(self, request: GenerationRequest, cache_salt: str) -> Prepared:
        thinking, calling, tools = None, None, {}
        if isinstance(request, ChatRequest):
            prompts = [self._chat_prompt(request)]
            thinking, calling = self.tokenizer.thinking(prompts[0]), _calling(request)
            tools = {tool.function.name: tool.function.parameters for tool in request.offered}
            default_tokens = self.defaults.get("max_tokens", self.max_context)
        else:
            assert isinstance(request, CompletionRequest)
            prompts, default_tokens = self._text_prompts(request), DEFAULT_COMPLETION_TOKENS
        grammars = self._grammars(request, thinking, calling)
        lark = grammars.get("tools") or grammars.get("response_format")
        grammar = Grammar(lark, self.tokenizer.eos_ids, cache_salt) if lark else None
        sampling = self._sampling(request, grammar)
        self.check_ids(request.stop_token_ids, "stop_token_ids")
        eos_ids = () if request.ignore_eos else self.tokenizer.eos_ids
        stop_ids, seed = frozenset((*eos_ids, *request.stop_token_ids)), request.seed
        parent = uuid.uuid4().hex if request.choices > 1 else None
        generations = [
            Generation(
                prompt,
                most := self._max_tokens(request, prompt, default_tokens),
                sampling if seed is None else replace(sampling, seed=seed + index),
                stop_ids,
                open_ended=most != (request.max_completion_tokens or request.max_tokens),
                cache_salt=cache_salt,
                parent=parent,
            )
            for prompt in prompts
            for index in range(request.n)
        ]
        prepared = _prepared(request, generations)
        return replace(prepared, grammars=grammars, thinking=thinking, tools=tools)

    def _chat_prompt(self, request: ChatRequest) -> list[int]:
        self._refuse_hopeless(_said(request), "messages")
        tokenizer, rendered = self.tokenizer, self.rendered(request)
        self._refuse_hopeless(tokenizer.plain(rendered), "messages")
        ids = tokenizer.encode_chat(rendered, add_special_tokens=request.add_special_tokens)
        return self._checked(ids, "messages")

    def _text_prompts(self, request: CompletionRequest) -> list[list[int]]:
        prompts, total, most = [], 0, max(MAX_PROMPT_LIST_TOKENS, self.max_context)
        for prompt in request.prompt:
            if prompt and isinstance(prompt, str):
                self._refuse_hopeless(prompt, "prompt")
                special = request.add_special_tokens
                prompt = self.tokenizer.encode(prompt, add_special_tokens=special)
            prompts.append(self._checked(prompt if isinstance(prompt, list) else [], "prompt"))
            if (total := total + len(prompt)) > most:
                raise RequestError(
                    f"The prompts come to more than {most:,} tokens. Send them in parts.", "prompt"
                )
        return prompts

    def _refuse_hopeless(self, text: str, param: str) -> None:
        if self.tokenizer.surely_exceeds(text, self.max_context):
            raise self._too_long(f"the prompt has more, in {len(text)} characters", param)

    def _checked(self, prompt: list[int], param: str) -> list[int]:
        if not prompt:
            raise RequestError("The prompt is empty.", param)
        if len(prompt) >= self.max_context:
            raise self._too_long(f"the prompt has {len(prompt)}, leaving none to answer", param)
        self.check_ids(prompt, param)
        return prompt

    def _grammars(
        self, request: GenerationRequest, thinking: Thinking | None, calling: Calling | None
    ) -> dict[str, str]:
        """Write its grammars, by parameter.

        That of `tools` includes the other, kept to place a fault.
        """
        schema, tokenizer = request.response_format.rules, self.tokenizer
        if schema is None and not (calling and calling.constrains):
            return {}
        if request.ignore_eos or not tokenizer.eos_ids:
            raise RequestError(
                "Output in a fixed format has to end with an end-of-sequence token.", "ignore_eos"
            )

        def written(param: str, schemas: list[Schema], calling: Calling | None) -> str:
            for each in schemas:
                require_narrow(each, self.max_grammar_items, param)
            writer = GrammarWriter(tokenizer.mark_ids, tokenizer.markup)
            if len(lark := writer.write(thinking, schema, calling)) > MAX_GRAMMAR_BYTES:
                raise RequestError(
                    f"The grammar for {param} takes {len(lark):,} bytes, and the limit is "
                    f"{MAX_GRAMMAR_BYTES:,}.",
                    param,
                )
            return lark

        grammars = {}
        if schema is not None:
            grammars["response_format"] = written("response_format", [schema], None)
        if calling:
            grammars["tools"] = written("tools", [f.parameters for f in calling.functions], calling)
        return grammars

    def _max_tokens(self, request: GenerationRequest, prompt: list[int], default: int) -> int:
        room = self.max_context - len(prompt)
        asked = request.max_completion_tokens or request.max_tokens
        if asked and asked > room and not request.lowers_max_tokens:
            param = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
            cause = f"the prompt has {len(prompt)} and {param} is {asked}"
            raise self._too_long(f"{cause}. Lower that to {room}, or shorten the prompt", param)
        return min(asked or default, room)

    def _sampling(self, request: GenerationRequest, grammar: Grammar | None) -> SamplingParams:
        left_out = self.defaults.keys() - request.model_fields_set
        request = request.model_copy(update={name: self.defaults[name] for name in left_out})
        self.check_ids(list(request.logit_bias), "logit_bias")
        if request.alternatives is not None:
            self.tokenizer.vocabulary()  # refuses if there is none to give the tokens' bytes
        logits_options = LogitsOptions(
            request.presence_penalty,
            request.frequency_penalty,
            request.repetition_penalty,
            request.min_p,
            tuple(request.logit_bias.items()),
            grammar,
        )
        return SamplingParams(
            request.temperature,
            request.top_p,
            top_k=request.top_k if 0 < request.top_k < self.vocab else 0,
            logits_options=None if logits_options == LogitsOptions() else logits_options,
            logprobs=request.alternatives,
        )

    def _too_long(self, cause: str, param: str) -> RequestError:
        return _too_long(self.max_context, cause, param)


def sampling_defaults(checkpoint: Path) -> dict[str, Any]:
    """What `generation_config.json` recommends, under the names of a request's parameters."""
    path, defaults = checkpoint / "generation_config.json", {}
    config = json_config(path)
    for key, name in _DEFAULTS.items():
        if config.get(key) is not None:
            try:
                checked = CompletionRequest.model_validate({"prompt": "", name: config[key]})
                defaults[name] = getattr(checked, name)
            except ValidationError:
                log.warning("%s: %s cannot be %r, and is ignored.", path, key, config[key])
    return defaults


def _cache_salt(tenant: str, own: str | None) -> str:
    """One name for the pair, in characters that vLLM accepts. Empty if there is neither."""
    return sha256(json.dumps([tenant, own]).encode()).hexdigest() if tenant or own else ""


def _said(request: ChatRequest) -> str:
    """The text of a chat that any template keeps."""
    return "".join(
        each.content.rpartition(END_THINK)[2] if each.role == "assistant" else each.content
        for each in request.messages
    )


def _prepared(request: GenerationRequest, generations: Sequence[Generation]) -> Prepared:
    return Prepared(
        generations=generations,
        n=request.n,
        sequences=len(generations),
        stop=request.stop,
        stream=request.stream,
        stream_options=request.stream_options,
        logprobs=request.alternatives is not None,
        return_token_ids=request.return_token_ids,
    )


def _too_long(max_context: int, cause: str, param: str) -> RequestError:
    # These are OpenAI's opening words and code, which clients match to shorten their history.
    return RequestError(
        f"This model's maximum context length is {max_context} tokens, but {cause}.",
        param,
        code=TOO_LONG_CODE,
    )


def _calling(request: ChatRequest) -> Calling | None:
    functions, choice = [tool.function for tool in request.offered], request.tool_choice
    if isinstance(choice, Tool):
        named = [function for function in functions if function.name == choice.function.name]
        return Calling(named, required=True, parallel=False)
    if not functions:
        return None
    return Calling(functions, choice == "required", request.parallel_tool_calls)


def unknown_model(name: str, served: list[str]) -> RequestError:
    use = " or ".join(f"'{each}'" for each in served)
    message = f"The model '{name}' is not served here. Use {use}."
    return RequestError(message, "model", code="model_not_found", status=404)
