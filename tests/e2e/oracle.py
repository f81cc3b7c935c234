"""transformers and PyTorch, as the definition of what a model computes."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

# The models are so small that more threads would only wait for each other.
torch.set_num_threads(1)

VOCABULARY = 211

# Grouped queries, and no width that is a multiple of a kernel's tile or of an FP8 block.
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 120,
    "intermediate_size": 328,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rope_theta": 500.0,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def random_model(family: str = "llama", **fields: Any) -> Any:
    """Weights large enough that every term matters, and norm gains that are not all one."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **(SHAPE | fields)))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight.uniform_(0.5, 1.5)
            else:
                weight.normal_(std=0.08)
    return model


def random_documents(lengths: list[int]) -> list[list[int]]:
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def load(folder: Path, dtype: Any = torch.float32) -> Any:
    """Loads a folder, in which every tensor must find its place."""
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def logits(model: Any, documents: list[list[int]]) -> Any:
    """A row for each target, with every document run alone."""
    return torch.cat(
        [model(torch.tensor([ids[:-1]]), use_cache=False).logits[0] for ids in documents]
    ).float()


def logprobs(model: Any, documents: list[list[int]]) -> Any:
    targets = torch.tensor([token for ids in documents for token in ids[1:]])
    return -F.cross_entropy(logits(model, documents), targets, reduction="none")


def relative_error(actual: Any, expected: Any) -> float:
    return float((actual - expected.detach()).norm() / expected.detach().norm())
