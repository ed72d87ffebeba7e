"""Split phases, n-gram speculation and 8-bit formats at once, through the openai client."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from serving import SMOLLM, ServeProcess, mixfleet, scrape, wait_for, write_fleet

pytestmark = pytest.mark.slow

CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
FLEET = {
    "defaults": {"model": SMOLLM, "input_tokens": 48, "output_tokens": 16, "max_context": 256},
    "hosts": [{"name": "local", "cards": [{"type": "cpu", "memory": "1 GiB", "threads": 1}] * 2}],
    "pin": [
        {"role": "prefill", "weights": "w8a8", "kv": "fp8", "stages": [{"cards": ["local/0"]}]},
        {
            "role": "decode",
            "weights": "int8",
            "kv": "int8",
            "speculation": {"draft": "ngram", "tokens": 3, "acceptance": 0.95},
            "stages": [{"cards": ["local/1"]}],
        },
    ],
}


def question(country):
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def test_everything_together(tmp_path):
    def ask(country):
        stream = server.client.chat.completions.create(
            model=SMOLLM, messages=question(country), temperature=0, max_tokens=10, stream=True
        )
        return "".join(chunk.choices[0].delta.content for chunk in stream)

    answer, corpus = "The capital of France is Paris.", tmp_path / "transcripts.jsonl"
    corpus.write_text(json.dumps({"messages": question("France"), "answer": answer}))
    with ServeProcess(tmp_path, write_fleet(tmp_path, FLEET), "--draft-corpus", corpus) as server:
        planned = server.wait_until_ready().get("/plan").json()["replicas"]
        names = {replica["role"]: replica["name"] for replica in planned}
        prefill, decode = names["prefill"], names["decode"]
        assert ask("France").startswith(answer)
        # Only the corpus has them: in the prompt, "capital of France" is followed by "?".
        assert scrape(server.url)["spec_decode_num_accepted_tokens_total"][decode] >= 3
        with ThreadPoolExecutor() as pool:
            for city, text in zip(CAPITALS.values(), pool.map(ask, CAPITALS), strict=True):
                assert city in text
        wait_for(lambda: not any(replica["kv_tokens_in_use"] for replica in server.replicas()))
        metrics = scrape(server.url)
        assert "flatters drafts" in mixfleet("bench", server.url, "--requests", 1).stderr

    formats = {replica["role"]: (replica["weights"], replica["kv"]) for replica in planned}
    assert formats == {"prefill": ("w8a8", "fp8"), "decode": ("int8", "int8")}
    assert metrics["hand_offs_total"] == {prefill: 1 + len(CAPITALS), decode: 0}
    assert metrics["hand_off_failures_total"][prefill] == 0
    assert metrics["hand_off_seconds_total"][prefill] > 0
    assert "Traceback" not in server.log
