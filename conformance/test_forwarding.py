"""A server with vLLM's parsers switched on reads forwarded chats, and still obeys our grammars."""

from dataclasses import replace

import llguidance
import pytest
import xgrammar
from reference.checkpoints import folder_of
from reference.engine import configured
from specimens import specimen
from vllm.config.reasoning import ReasoningConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.v1.structured_output.backend_guidance import serialize_guidance_grammar
from vllm.v1.structured_output.backend_types import StructuredOutputOptions
from vllm_plans import pin, vllm_plan

from mixfleet.executor.engines.forwarding import Forwarded, ForwardedRequest
from mixfleet.executor.engines.request import InflightRequest
from mixfleet.executor.engines.vllm.commands import Ports, Site, command_for, nodes_of
from mixfleet.executor.engines.vllm.forwarded import chat_body
from mixfleet.executor.engines.vllm.requests import body_of
from mixfleet.executor.types import Generation, Grammar, LogitsOptions, SamplingParams

FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]


def test_a_reasoning_parser_does_not_hold_our_grammars_back(card, monkeypatch):
    monkeypatch.setattr(ReasoningConfig, "initialize_token_ids", lambda *_: None)  # no tokenizer
    model = specimen("qwen3")
    plan = vllm_plan(
        model.source, {"a": [{"type": card}]}, pin(("a/0", len(model.architecture.layers)))
    )
    plan = replace(plan, model=replace(plan.model, source=folder_of(plan.model)))
    site = Site(listen="127.0.0.1", head="127.0.0.1", ports=Ports(1, 2, 3), parser_flags=FLAGS)
    (node,) = nodes_of(plan.fleet, plan.replicas[0])
    with configured(command_for(plan, node, site)) as config:
        outputs = config.structured_outputs_config
    assert (outputs.reasoning_parser, outputs.enable_in_reasoning) == ("qwen3", True)


def test_only_guidance_can_read_our_grammars():
    """Under "auto", vLLM tries xgrammar first."""
    grammar = Grammar('start: %json {"type": "object"}', frozenset({0}))
    sampling = SamplingParams(logits_options=LogitsOptions(grammar=grammar))
    sent = body_of(InflightRequest(Generation([1], 1, sampling), 9, 1), ())["structured_outputs"]
    for read in (xgrammar.Grammar.from_lark, xgrammar.Grammar.from_ebnf):
        with pytest.raises(RuntimeError):
            read(sent["grammar"])
    compiled = serialize_guidance_grammar(StructuredOutputOptions.GRAMMAR, sent["grammar"])
    assert not llguidance.LLMatcher.validate_grammar(compiled)
    assert xgrammar.Grammar.from_lark(grammar.lark)  # which it would, as we write it


def test_vllm_knows_every_field_that_a_forwarded_chat_adds():
    sampling = SamplingParams(
        seed=-1, logprobs=2, logits_options=LogitsOptions(logit_bias=((1, 2),))
    )
    fields = {"messages": [{"role": "user", "content": "Hello"}]}
    forwarded = Forwarded([1], 1, sampling, cache_salt="ab12", kind="chat", fields=fields)
    read = ChatCompletionRequest.model_validate(chat_body(ForwardedRequest(forwarded, 9, 1)))
    assert not read.model_extra
    assert (read.cache_salt, read.top_logprobs) == ("ab12", 2)
