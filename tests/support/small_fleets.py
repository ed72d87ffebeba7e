"""Seeded random fleets and models, small enough to solve by brute force."""

import json
from random import Random

from mixfleet.hardware_profiles.fleet_file.load import fleet_from_document

DENSE = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_hidden_layers": 6,
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "torch_dtype": "bfloat16",
}
# Its first two layers are dense and light.
EXPERTS = DENSE | {
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "intermediate_size": 1024,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 768,
    "mlp_only_layers": [0, 1],
    "num_hidden_layers": 7,
}
LENGTHS = {"input_tokens": 300, "output_tokens": 100, "max_context": 1024}


def write_model(folder, config=DENSE, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return str(folder)


def random_document(seed, cards, *, zones=1, nics=("25 Gbit/s", "100 Gbit/s")):
    """The models above need about 1 GiB, and a card loses 1.2 GiB or more to its runtime."""
    rng = Random(seed)
    types = {
        name: {
            "memory": f"{rng.choice([1900, 2200, 2600, 3400, 4800])} MiB",
            "bandwidth": f"{rng.choice([50, 100, 200, 400])} GB/s",
            "tflops": {"bf16": rng.choice([5, 10, 30])},
        }
        for name in ("alpha", "beta", "gamma")
    }
    hosts = []
    while cards:
        count = rng.randint(1, min(cards, 3))
        twins = 2 if cards >= 2 * count and rng.random() < 0.4 else 1
        cards -= count * twins
        hosts.append(
            {
                "name": f"h{len(hosts)}",
                "count": twins,
                "cards": rng.choices(list(types), weights=[4, 2, 1], k=count),
                "link": rng.choice(["pcie3", "pcie4"]),
                "nic": rng.choice(nics),
                "zone": f"zone{rng.randrange(zones)}",
            }
        )
    return {"card_types": types, "hosts": hosts}


def random_fleet(seed, cards, **options):
    return fleet_from_document(random_document(seed, cards, **options))
