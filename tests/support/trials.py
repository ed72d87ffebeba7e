"""Tiny models that have a tokenizer, and prompts for them."""

import random

import tokenizers
from checkpoints import VOCAB, build_checkpoint
from deployments import ThreadLauncher
from transformers import PreTrainedTokenizerFast

from mixfleet.api.http.text.tokenizer import Tokenizer
from mixfleet.executor.tools.validate.sample import SampleRun
from mixfleet.planner.models.sources import load_model
from mixfleet.planner.workload.prompts import Prompt, Turn

MARKS = ["<unknown>", "<end>", "<system>", "<user>", "<assistant>"]
WORDS = [f"w{id}" for id in range(len(MARKS), VOCAB)]  # "w17" is token 17
TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% endfor %}<assistant>"


def save_tokenizer(folder, template=TEMPLATE):
    vocab = {word: id for id, word in enumerate(MARKS + WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unknown>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    pretrained = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=template
    )
    pretrained.save_pretrained(folder)
    return folder


def chat_model(folder, variant="llama", **config):
    """As mixfleet reads it, and as transformers runs it."""
    reference = build_checkpoint(folder, variant, **config)
    return load_model(str(save_tokenizer(folder))), reference


def made_up_prompts(*lengths, words=WORDS):
    chooser = random.Random(0)
    return [
        Prompt(f"line {line}", (Turn("user", " ".join(chooser.choices(words, k=length))),))
        for line, length in enumerate(lengths, 1)
    ]


def trial_of(plan):
    return SampleRun(plan, Tokenizer, ThreadLauncher())
