"""Writes the body of a call to vLLM's `/v1/completions`."""

from collections.abc import Sequence

from mixfleet.executor.engines.request import InflightRequest
from mixfleet.executor.types import LogitsOptions

# An unused rule that xgrammar cannot read. Under "auto", vLLM would otherwise give it some of our
# grammars, and it does not enforce all that guidance does.
GUIDANCE_ONLY = '\nGUIDANCE_ONLY: "a" & "a"\n'


def starts_over(request: InflightRequest) -> bool:
    """Whether earlier output must be written again, as vLLM minds none that comes as prompt."""
    logits_options = request.sampling.logits_options or LogitsOptions()
    return bool(
        logits_options.grammar
        or logits_options.presence_penalty
        or logits_options.frequency_penalty
    )


def sampling_of(request: InflightRequest) -> dict[str, object]:
    """The fields that a chat and a text completion share."""
    sampling, logits_options = request.sampling, request.sampling.logits_options or LogitsOptions()
    fields: dict[str, object] = {
        "temperature": sampling.temperature if sampling.top_p else 0,
        "top_p": sampling.top_p or 1,
        "top_k": sampling.top_k,
        "min_p": logits_options.min_p,
        "presence_penalty": logits_options.presence_penalty,
        "frequency_penalty": logits_options.frequency_penalty,
        "repetition_penalty": logits_options.repetition_penalty,
        "logit_bias": {str(token): bias for token, bias in logits_options.logit_bias} or None,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
    if request.generation.cache_salt:
        fields["cache_salt"] = request.generation.cache_salt
    return fields


def body_of(request: InflightRequest, known: Sequence[int]) -> dict[str, object]:
    """The request for what follows the prompt and these first tokens of the output."""
    sampling, logits_options = request.sampling, request.sampling.logits_options or LogitsOptions()
    stops = request.generation.stop_token_ids
    body = sampling_of(request) | {
        "prompt": [*request.prompt, *known],
        "max_tokens": len(request.output) + request.remaining - len(known),
        "logprobs": sampling.logprobs,
        "ignore_eos": True,  # the request's stop tokens include those that it wants of these
    }
    if logits_options.grammar:
        body["structured_outputs"] = {"grammar": logits_options.grammar.lark + GUIDANCE_ONLY}
        stops |= logits_options.grammar.end_ids  # after one of them, vLLM would allow any text
    if request.generation.sampling.seed is not None or starts_over(
        request
    ):  # a seed slows its sampler
        assert sampling.seed is not None
        body["seed"] = (sampling.seed + len(known)) % 2**63  # or its first draws would come again
    return body | {"stop_token_ids": sorted(stops)}
