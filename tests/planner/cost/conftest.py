import json

import pytest

from mixfleet.planner.models.sources import load_model


@pytest.fixture
def variant(tmp_path_factory):
    """Writes a built-in model's config with some keys changed, and gives its folder."""

    def write(model, **changes):
        folder = tmp_path_factory.mktemp("model")
        (folder / "config.json").write_text(json.dumps(load_model(model).config | changes))
        return str(folder)

    return write


@pytest.fixture
def hybrid(variant):
    """A model of Qwen3.5-27B's shape: three layers in four have linear attention."""
    full = {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256}
    linear = {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_conv_kernel_dim": 4}
    linear |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    family = {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]}
    return variant("Qwen/Qwen3-32B", intermediate_size=17408, **family, **full, **linear)
