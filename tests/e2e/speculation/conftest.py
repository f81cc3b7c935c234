import pytest

from drafters import Mtp
from oracle import load
from tiny_policy import save_policy

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "head_dim": 32,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}

TARGETS = {
    "llama": ("llama", {}),
    "windows": ("qwen3", WINDOWS | {"use_sliding_window": True, "head_dim": 32}),
    "only windows": ("mistral", {"sliding_window": 200}),
    "hybrid": ("qwen3_5_text", HYBRID),
    "hybrid experts": ("qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64}),
}


@pytest.fixture(scope="session")
def target_named(tmp_path_factory):
    """Gives a folder, its model, and the MTP head that a hybrid has."""
    made = {}

    def target(name):
        if name not in made:
            family, fields = TARGETS[name]
            shape = {"num_hidden_layers": 4, "max_position_embeddings": 512, "eos_token_id": 256}
            folder = save_policy(tmp_path_factory.mktemp("target"), family, **shape | fields)
            model = load(folder)
            head = Mtp(model) if "hybrid" in name else None
            if head is not None:
                head.add_to(folder)
            made[name] = folder, model, head
        return made[name]

    return target
