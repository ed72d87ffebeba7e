"""The stand-in for `vllm serve`, with its checkpoint run by transformers in place of the hash."""

import sys
from functools import cache
from pathlib import Path

import fake_vllm
import torch
from transformers import AutoModelForCausalLM


def install(folder):
    environment = fake_vllm.install(folder)
    program = Path(environment["MIXFLEET_VLLM"])
    program.write_text(f"#!/bin/sh\nexec '{sys.executable}' '{__file__}' \"$@\"\n")
    return environment


@cache
def model():
    return AutoModelForCausalLM.from_pretrained(sys.argv[2])


@torch.inference_mode()
def logprobs(tokens):
    return model()(torch.tensor([tokens])).logits[0].log_softmax(1)


def continuation(prompt, count):
    assert count == 1
    return [int(logprobs(prompt)[-1].argmax())]


def prompt_logprobs(prompt, count):
    """As vLLM gives them: the token that follows, and then the likeliest."""
    return [
        {str(id): {"logprob": float(row[id])} for id in [token, *row.topk(count).indices.tolist()]}
        for token, row in zip(prompt[1:], logprobs(prompt), strict=False)
    ]


if __name__ == "__main__":
    model()
    fake_vllm.continuation, fake_vllm.prompt_logprobs = continuation, prompt_logprobs
    fake_vllm.main()
