"""However a plan cuts SmolLM2, `mixfleet serve` gives the greedy tokens that transformers does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import SMOLLM, ServeProcess, pinned_fleet, text_completions
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = [pytest.mark.slow, text_completions]

OUTPUT_TOKENS = 40
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Rivers",
    "Q: What is 17 + 25?\nA: 42\nQ: What is 9 + 30?\nA:",
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the "
    "weather in his book. One night in November he saw",
    "To bake bread you need flour, water, salt and yeast. Mix them, knead the dough until it is "
    "smooth, and leave it in a warm place for an hour or two. When it has doubled in size, the "
    "next step is to",
    "Crème brûlée 🍮 is a dessert that",
    "A pipeline splits a model by layers, while tensor parallelism splits each layer, so",
]
# The longer prompts take several steps, and the pages hold only two or three whole requests.
LIMITS = {"max_batch_tokens": 16, "max_sequences": 8, "max_context": 128, "kv_tokens": 160}
LAYOUTS = {
    "uneven TP2 into TP1": [[(2, 12), (1, 18)]],
    "two replicas of one card": [[(1, 30)], [(1, 30)]],
}


@pytest.fixture(scope="module")
def expected():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    model.generation_config.eos_token_id = None
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    assert batch.input_ids.shape[1] > 2 * LIMITS["max_batch_tokens"]
    output = model.generate(**batch, do_sample=False, max_new_tokens=OUTPUT_TOKENS)
    return [
        (ids, tokenizer.decode(ids, skip_special_tokens=True))
        for ids in output[:, -OUTPUT_TOKENS:].tolist()
    ]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_greedy_tokens_equal_those_of_transformers(tmp_path, expected, layout):
    def complete(index):
        stream = index % 2 == 0
        reply = server.client.completions.create(
            model=SMOLLM,
            prompt=PROMPTS[index],
            temperature=0,
            max_tokens=OUTPUT_TOKENS,
            stream=stream,
            extra_body={"ignore_eos": True, "return_token_ids": True},
        )
        pieces = [chunk.choices[0] for chunk in (reply if stream else [reply])]
        return [id for p in pieces for id in p.token_ids], "".join(p.text for p in pieces)

    with ServeProcess(tmp_path, pinned_fleet(tmp_path, layout, **LIMITS)) as server:
        server.wait_until_ready()
        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            assert list(pool.map(complete, range(len(PROMPTS)))) == expected
        planned, running = server.get("/plan").json()["replicas"], server.replicas()

    assert sum(replica["preemptions"] for replica in running) > 0
    for stages, plan, status in zip(layout, planned, running, strict=True):
        assert plan["limits"].items() >= LIMITS.items()
        assert status["steps"] >= OUTPUT_TOKENS
        assert status["kv_tokens_in_use"] == 0
        assert len(status["workers"]) == sum(cards for cards, _ in stages)
        for (cards, layers), stage in zip(stages, plan["stages"], strict=True):
            assert stage["layers"][1] - stage["layers"][0] == layers
            heads = {card["heads"][1] - card["heads"][0] for card in stage["cards"]}
            assert len(heads) == cards  # no two alike
