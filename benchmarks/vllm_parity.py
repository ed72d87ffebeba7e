"""A real vLLM behind `mixfleet serve`, in an uneven pipeline, against transformers.

    MIXFLEET_VLLM=/path/to/vllm python benchmarks/vllm_parity.py

It needs a CPU build of vLLM, in an environment of its own. It exits 1 if any check fails.
"""

import json
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from servers import SMOLLM, Server, cpu_fleet, keep_to_cores, served
from transformers import AutoModelForCausalLM, AutoTokenizer

LAYERS = (20, 10)
LIMITS = {"max_sequences": 8, "max_batch_tokens": 32, "kv_tokens": 4096}
OUTPUT_TOKENS = 32
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Q: What is 17 + 25?\nA: 42\nQ: What is 9 + 30?\nA:",
    "Crème brûlée 🍮 is a dessert that",
    "A pipeline splits a model by layers, while tensor parallelism splits each layer, so",
    "To bake bread you need flour, water, salt and yeast. Mix them, knead the dough until it is "
    "smooth, and leave it in a warm place for an hour or two. When it has doubled in size, the "
    "next step is to",
]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
    "additionalProperties": False,
}

Check = tuple[str, bool]


class Reference:
    def __init__(self) -> None:
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
        self.prompts: list[list[int]] = [tokenizer.encode(text) for text in PROMPTS]
        self._model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
        self._model.generation_config.eos_token_id = None

    def greedy(self, prompt: list[int], **options: Any) -> tuple[list[int], torch.Tensor]:
        """The tokens, and the model's own logprobs at each."""
        output = self._model.generate(
            ids := torch.tensor([prompt]),
            attention_mask=torch.ones_like(ids),
            max_new_tokens=OUTPUT_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        return output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(1)


def complete(server: Server, prompt: list[int], **options: object) -> Any:
    return server.client.completions.create(
        model=server.model,
        prompt=prompt,
        temperature=0,
        max_tokens=OUTPUT_TOKENS,
        extra_body={"ignore_eos": True, "return_token_ids": True, **options},
    ).choices[0]


def leader(server: Server) -> dict[str, Any]:
    status = server.client.get(str(server.client.base_url.join("/status")), cast_to=object)
    return status["replicas"][0]["workers"][0]


def sampling_checks(server: Server, reference: Reference) -> Iterator[Check]:
    prompts = reference.prompts
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda prompt: complete(server, prompt, logprobs=5), prompts))
    expected = [reference.greedy(prompt) for prompt in prompts]
    same = sum(a.token_ids == ids for a, (ids, _) in zip(answers, expected, strict=True))
    yield f"{same} of {len(prompts)} greedy answers equal, token for token", same == len(prompts)

    worst = max(
        abs(given - float(row[id]))
        for answer, (ids, rows) in zip(answers, expected, strict=True)
        for given, id, row in zip(answer.logprobs.token_logprobs, ids, rows, strict=True)
    )
    yield f"their logprobs differ by at most {worst:.1e}", worst < 1e-3

    plain = expected[0][0]
    for ours, theirs in (
        ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
        ({"logit_bias": {plain[0]: -100}}, {"sequence_bias": [[[plain[0]], -100.0]]}),
    ):
        ids, _ = reference.greedy(prompts[0], **theirs)
        agrees = complete(server, prompts[0], **ours).token_ids == ids != plain
        yield f"{next(iter(ours))} changes the tokens in the same way", agrees

    reply = server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": "Name the capital of France."}],
        temperature=0,
        max_tokens=100,
        response_format={"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}},
    ).choices[0]
    answer = json.loads(reply.message.content or "") if reply.finish_reason == "stop" else {}
    yield f"a JSON schema gives {json.dumps(answer)}", [*answer] == SCHEMA["required"]


def checks(server: Server) -> Iterator[Check]:
    log = Path(leader(server)["log"])
    print(f"vLLM's log, with its version and arguments, is {log}")
    environment = Path(f"/proc/{leader(server)['pid']}/environ").read_text().split("\0")
    partition = f"VLLM_PP_LAYER_PARTITION={','.join(map(str, LAYERS))}"
    yield f"vLLM runs with {partition}", partition in environment
    yield from sampling_checks(server, Reference())


def report(findings: Iterator[Check]) -> None:
    """Print each as it comes, and exit."""
    failed = False
    for finding, passed in findings:
        print(f"{'ok' if passed else 'FAILED':8}{finding}", flush=True)
        failed |= not passed
    sys.exit(failed)


def main() -> None:
    cards = [{"memory": "2 GiB", "cores": [core]} for core in keep_to_cores(len(LAYERS))]
    stages = [{"cards": [f"local/{n}"], "layers": layers} for n, layers in enumerate(LAYERS)]
    workload = {"input_tokens": 32, "output_tokens": OUTPUT_TOKENS, "max_context": 512}
    fleet = cpu_fleet(cards, [{"limits": LIMITS, "stages": stages}], engine="vllm", **workload)
    with served({"vllm": fleet}) as servers:
        report(checks(servers["vllm"]))


if __name__ == "__main__":
    main()
