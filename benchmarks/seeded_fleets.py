"""Seeded fleets of unlike cards, each with a model, a workload and latency targets."""

from pathlib import Path
from random import Random
from typing import Any

CARDS = {"A100-PCIe-40GB": 40, "L40S": 48, "A10": 24, "RTX 3090": 24, "RTX 4090": 24, "L4": 24}
MODELS = {  # with the GiB of cards that serve each with room to spare
    "meta-llama/Llama-3.1-8B": 48,
    "Qwen/Qwen3-14B": 72,
    "Qwen/Qwen3-30B-A3B": 120,
    "Qwen/Qwen3-32B": 120,
}
LENGTHS = ((256, 256), (1024, 256), (1024, 64), (2048, 512), (4096, 128), (16_000, 300))


def seeded_fleet(seed: int, scratch: Path) -> dict[str, Any]:
    """A fleet file's document. If its lengths vary, their trace is written in `scratch`."""
    rng = Random(seed)
    model, hosts, gib = rng.choice(list(MODELS)), [], 0
    wanted_gib = MODELS[model] * rng.uniform(1, 2.5)
    while gib < wanted_gib:
        card, count = rng.choice(list(CARDS)), rng.choice([1, 2, 2, 4])
        hosts.append({"name": f"h{len(hosts)}", "cards": [card] * count, "link": "pcie4"})
        gib += count * CARDS[card]

    prompt, answer = rng.choice(LENGTHS)
    defaults: dict[str, Any] = {"model": model, "engine": rng.choice(["native", "vllm"])}
    if rng.random() < 0.5:
        defaults |= {"input_tokens": prompt, "output_tokens": answer}
    else:
        rows = ["input_tokens,output_tokens"]
        for _ in range(500):
            factors = (min(rng.lognormvariate(-0.18, 0.6), 1.9) for _ in range(2))
            rows.append(f"{round(prompt * next(factors))},{round(answer * next(factors)) + 1}")
        (trace := scratch / f"lengths-{seed}.csv").write_text("\n".join(rows) + "\n")
        defaults["trace"] = str(trace)
    defaults["tpot"] = rng.choice(["auto", "auto", "auto", "none"])
    if rng.random() < 0.6:
        defaults["ttft"] = f"{rng.choice([2, 5]) * max(1, prompt // 1000):d} s"
    network = {"bandwidth": rng.choice(["10 Gbit/s", "25 Gbit/s"]), "latency": "0.2 ms"}
    return {"name": f"seed-{seed}", "defaults": defaults, "network": network, "hosts": hosts}
