"""transformers and PyTorch, as the definition of what a model computes."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from harness import parse_lines, skip_unless_ci, tonic, write_jsonl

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

# The plainest of transformers' implementations.
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}


def random_documents(lengths: list[int]) -> list[list[int]]:
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


# They pack into one batch, across the edges of attention's tiles.
DOCUMENTS = random_documents([2, 150, 17, 64, 33])


@torch.no_grad()
def randomise(model: Any, deviation: float = 0.08) -> Any:
    """Weights large enough that every term matters: gains are not one, and gates reach their clamp."""
    for name, weight in model.named_parameters():
        if name.endswith(("sinks", "gate_up_proj_bias")):
            weight.normal_(std=3)
        elif name.endswith(("A_log", "dt_bias")):  # So that some heads remember a whole document.
            weight.normal_(mean=-1.5, std=1.5)
        elif "conv1d" in name:
            weight.normal_(std=0.5)
        elif weight.ndim == 1 and name.endswith(("weight", "scale")):
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(std=deviation)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.copy_(torch.randint(4, 12, (1,)) / 8)
    return model.eval()


def random_model(family: str = "llama", **fields: Any) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **json.loads(json.dumps(SHAPE | fields)))
    return randomise(AutoModelForCausalLM.from_config(config, **EAGER))


def load(folder: Path, dtype: Any = torch.float32, loader: Any = AutoModelForCausalLM, **options: Any) -> Any:
    """Loads a folder, in which every tensor must find its place."""
    model, report = loader.from_pretrained(folder, dtype=dtype, output_loading_info=True, **EAGER, **options)
    assert not any(report.values()), report
    return model


def need_compressed_tensors() -> None:
    if importlib.util.find_spec("compressed_tensors") is None:
        skip_unless_ci("transformers needs the compressed-tensors package to load quantized weights")


def edit_config(folder: Path, **fields: Any) -> None:
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def logits(model: Any, documents: list[list[int]]) -> Any:
    """A row for each target, with every document run alone."""
    inputs = (torch.tensor([ids[:-1]], device=model.device) for ids in documents)
    return torch.cat([model(ids, use_cache=False).logits[0] for ids in inputs]).float()


def logprobs(model: Any, documents: list[list[int]]) -> Any:
    targets = torch.tensor([token for ids in documents for token in ids[1:]], device=model.device)
    return -F.cross_entropy(logits(model, documents), targets, reduction="none").cpu()


def write_ids(path: Path, documents: list[list[int]]) -> Path:
    return write_jsonl(path, ({"input_ids": ids} for ids in documents))


def our_logprobs(folder: Path, documents: list[list[int]], *flags: object) -> Any:
    data = write_ids(folder.parent / "scored.jsonl", documents)
    lines = parse_lines(tonic("eval", folder, "--data", data, "--logprobs", *flags))
    assert [(line["ids"], line["logprobs"][0]) for line in lines] == [(ids, None) for ids in documents]
    return torch.tensor([value for line in lines for value in line["logprobs"][1:]])


def relative_error(actual: Any, expected: Any) -> float:
    return float((actual.detach() - expected.detach()).norm() / expected.detach().norm())


def assert_same_model(folder: Path, model: Any, documents: list[list[int]] = DOCUMENTS) -> None:
    assert (
        relative_error(our_logprobs(folder, documents, "--dtype", "f32"), logprobs(model, documents)) < 1e-5
    )
