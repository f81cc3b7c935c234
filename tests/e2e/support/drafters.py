"""Drafters with random weights in their published layouts, and their papers' models in plain PyTorch.

Nothing is cached: each set of drafts is worked out afresh from the whole text.
"""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from oracle import randomise

HEADS, KV_HEADS, HEAD_DIM, THETA, EPS = 4, 2, 16, 10_000.0, 1e-6


def rms_norm(x: Any, gain: Any) -> Any:
    return F.rms_norm(x, gain.shape, gain, EPS)


def states_of(target: Any, tokens: list[int]) -> list[Any]:
    """The input of each layer, and then the output of the last, before the final norm."""
    last: list[Any] = []
    hook = target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    with torch.no_grad():
        states = target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states
    hook.remove()
    return [state[0] for state in [*states[:-1], *last]]


@dataclass
class Drafter:
    """`weights` has the speculators library's names."""

    target: Any
    weights: dict[str, Any]
    taps: list[int]
    head_dim: int = HEAD_DIM
    theta: float = THETA

    def linear(self, name: str, x: Any) -> Any:
        return F.linear(x, self.weights[f"{name}.weight"])

    def norm(self, name: str, x: Any) -> Any:
        """Nothing happens where the drafter has no such norm."""
        return rms_norm(x, self.weights[f"{name}.weight"]) if f"{name}.weight" in self.weights else x

    def embed(self, tokens: list[int]) -> Any:
        return self.weights.get("embed_tokens.weight", self.target.model.embed_tokens.weight)[tokens]

    def logits(self, hidden: Any) -> Any:
        return F.linear(hidden, self.weights.get("lm_head.weight", self.target.lm_head.weight))

    def token_of(self, logits: Any) -> int:
        row = int(logits.argmax())
        return row + int(self.weights["d2t"][row]) if "d2t" in self.weights else row

    def projected_states(self, tokens: list[int]) -> Any:
        states = states_of(self.target, tokens)
        joined = torch.cat([self.norm(f"fc_norm.{i}", states[tap]) for i, tap in enumerate(self.taps)], -1)
        return self.linear("fc", self.norm("input_norm", joined))

    def layer(self, index: int, residual: Any, inputs: Any, visible: Any) -> Any:
        """`inputs` is what attention projects, at every position. The residual has the last few."""
        prefix = f"layers.{index}."
        angles = torch.arange(len(inputs))[:, None] / self.theta ** (
            torch.arange(0, self.head_dim, 2) / self.head_dim
        )

        def heads(name: str) -> Any:
            x = (
                self.linear(f"{prefix}self_attn.{name}_proj", inputs)
                .unflatten(-1, (-1, self.head_dim))
                .transpose(0, 1)
            )
            if name == "v":
                return x
            a, b = self.norm(f"{prefix}self_attn.{name}_norm", x).chunk(2, -1)
            return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

        rows = len(residual)
        mixed = F.scaled_dot_product_attention(
            heads("q")[:, -rows:], heads("k"), heads("v"), visible[-rows:], enable_gqa=True
        )
        residual = residual + self.linear(f"{prefix}self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        x = self.norm(f"{prefix}post_attention_layernorm", residual)
        gated = F.silu(self.linear(f"{prefix}mlp.gate_proj", x)) * self.linear(f"{prefix}mlp.up_proj", x)
        return residual + self.linear(f"{prefix}mlp.down_proj", gated)


def causal(length: int, window: int = 0) -> Any:
    everything = torch.ones(length, length, dtype=torch.bool)
    return everything.tril().triu(1 - window) if window else everything.tril()


@dataclass(kw_only=True)
class BlockDrafter(Drafter):
    block: int
    mask_token: int
    anchor_drafts: bool
    windows: list[int]

    def block_logits(self, tokens: list[int]) -> Any:
        """For each draft, before any Markov term."""
        context = self.norm("hidden_norm", self.projected_states(tokens[:-1]))
        x = self.embed([tokens[-1]] + [self.mask_token] * (self.block - 1))
        length = len(context) + self.block
        for index, window in enumerate(self.windows):
            inputs = torch.cat([context, self.norm(f"layers.{index}.input_layernorm", x)])
            x = self.layer(
                index, x, inputs, causal(length, window) if window else torch.ones(length, length) > 0
            )
        return self.logits(self.norm("norm", x))[0 if self.anchor_drafts else 1 :]

    def markov_term(self, previous: Any) -> Any:
        if "markov_head.markov_w1.weight" not in self.weights:
            return 0
        return self.linear("markov_head.markov_w2", self.weights["markov_head.markov_w1.weight"][previous])

    def drafts(self, tokens: list[int], count: int) -> list[int]:
        drafted = tokens[-1:]
        for logits in self.block_logits(tokens)[:count]:
            drafted.append(self.token_of(logits + self.markov_term(drafted[-1])))
        return drafted[1:]


@dataclass
class Eagle3(Drafter):
    norm_before_residual: bool = False
    norm_output: bool = False

    def drafts(self, tokens: list[int], count: int) -> list[int]:
        features, following = self.projected_states(tokens[:-1]), tokens[1:]
        for _ in range(count):
            normed = self.norm("layers.0.hidden_norm", features)
            inputs = torch.cat([self.norm("layers.0.input_layernorm", self.embed(following)), normed], -1)
            last = self.layer(
                0, (normed if self.norm_before_residual else features)[-1:], inputs, causal(len(inputs))
            )
            following = [*following, self.token_of(self.logits(self.norm("norm", last)))]
            features = torch.cat([features, self.norm("norm", last) if self.norm_output else last])
        return following[-count:]


class Mtp(torch.nn.Module):
    """Its layer and its final norm are those of transformers' own model of one layer."""

    def __init__(self, target: Any) -> None:
        super().__init__()
        config = copy.deepcopy(target.config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.model = type(target.model)(config)
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.pre_fc_norm_embedding = copy.deepcopy(self.model.norm)
        self.pre_fc_norm_hidden = copy.deepcopy(self.model.norm)
        randomise(self)
        self.targets = [target]  # In a list, so that it is no part of this module.

    def add_to(self, folder: Path) -> None:
        own = {f"mtp.{name.removeprefix('model.')}": value for name, value in self.state_dict().items()}
        del own["mtp.embed_tokens.weight"]
        file = folder / "model.safetensors"
        save_file({name: value.clone() for name, value in (load_file(file) | own).items()}, file)

    @torch.no_grad()
    def drafts(self, tokens: list[int], count: int) -> list[int]:
        (target,) = self.targets
        features, following = target.model.norm(states_of(target, tokens[:-1])[-1]), tokens[1:]
        for _ in range(count):
            embedded = self.pre_fc_norm_embedding(target.model.embed_tokens.weight[following])
            x = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(features)], -1))
            last = self.model(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, -1:]
            following = [*following, int(target.lm_head(last).argmax())]
            features = torch.cat([features, last])
        return following[-count:]


def random_weights(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """The queries' gains are large, so that what is drafted depends on which keys are seen."""
    generator = torch.Generator().manual_seed(1)
    return {
        f"{name}.weight": (4 if "q_norm" in name else len(shape) == 1)
        + 0.15 * torch.randn(shape, generator=generator)
        for name, shape in shapes.items()
    }


def layer_shapes(index: int, hidden: int, inputs: int, has_qk_norm: bool) -> dict[str, tuple[int, ...]]:
    shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (HEADS * HEAD_DIM, inputs),
        "self_attn.k_proj": (KV_HEADS * HEAD_DIM, inputs),
        "self_attn.v_proj": (KV_HEADS * HEAD_DIM, inputs),
        "self_attn.o_proj": (hidden, HEADS * HEAD_DIM),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (64, hidden),
        "mlp.up_proj": (64, hidden),
        "mlp.down_proj": (hidden, 64),
    }
    if has_qk_norm:
        shapes |= {"self_attn.q_norm": (HEAD_DIM,), "self_attn.k_norm": (HEAD_DIM,)}
    return {f"layers.{index}.{name}": shape for name, shape in shapes.items()}


def layer_fields(target: Any, model_type: str, layers: int) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "vocab_size": target.config.vocab_size,
        "hidden_size": target.config.hidden_size,
        "intermediate_size": 64,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "rope_theta": THETA,
        "rms_norm_eps": EPS,
        "max_position_embeddings": 32,  # Published ones are often far short of their targets'.
    }


def draft_vocabulary(target: Any, rows: int) -> dict[str, Any]:
    size = target.config.vocab_size
    ids = torch.randperm(size, generator=torch.Generator().manual_seed(2))[:rows].sort().values
    return {"d2t": ids - torch.arange(rows), "t2d": torch.isin(torch.arange(size), ids)}


def save(folder: Path, fields: dict[str, Any], weights: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    save_file(weights, folder / "model.safetensors")


def save_block_drafter(folder: Path, target: Any, layout: str) -> BlockDrafter:
    """The wrapped one has a short head and a layer with a window."""
    hidden, size = target.config.hidden_size, target.config.vocab_size
    taps, mask_token, windows = [1, target.config.num_hidden_layers], 7, [0, 0]
    shapes = {"fc": (hidden, 2 * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
    shapes |= layer_shapes(0, hidden, hidden, True) | layer_shapes(1, hidden, hidden, True)
    fields = layer_fields(target, "qwen3", 2)
    named = {"target_layer_ids": [tap - 1 for tap in taps], "mask_token_id": mask_token}
    rows = 96 if layout == "wrapped dspark" else size
    if layout == "dflash":
        fields |= {"architectures": ["DFlashDraftModel"], "block_size": 16, "dflash_config": named}
    else:
        shapes |= {"lm_head": (rows, hidden), "confidence_head.proj": (1, hidden + 32)}
        shapes |= {"markov_head.markov_w1": (size, 32), "markov_head.markov_w2": (rows, 32)}
    markov = {
        "block_size": 7,
        "markov_rank": 32,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
    }
    if layout == "dspark":
        shapes["embed_tokens"] = (size, hidden)
        fields |= {"architectures": ["Qwen3DSparkModel"], **named, **markov}
    weights = random_weights(shapes)
    if layout == "wrapped dspark":
        windows = [20, 0]
        fields = markov | {
            "speculators_model_type": "dspark",
            "transformer_layer_config": fields
            | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]},
            "draft_vocab_size": rows,
            "aux_hidden_state_layer_ids": taps,
            "mask_token_id": mask_token,
            "sample_from_anchor": True,
        }
        weights |= draft_vocabulary(target, rows)
    save(folder, fields, weights)
    return BlockDrafter(
        target,
        weights,
        taps,
        block=fields["block_size"],
        mask_token=mask_token,
        anchor_drafts=layout != "dflash",
        windows=windows,
    )


def save_eagle3(folder: Path, target: Any, layout: str) -> Eagle3:
    """The wrapped one has its own embedding, and every option."""
    hidden, layers, rows = target.config.hidden_size, target.config.num_hidden_layers, 96
    shapes = {
        "fc": (hidden, 3 * hidden),
        "layers.0.hidden_norm": (hidden,),
        "norm": (hidden,),
        "lm_head": (rows, hidden),
    }
    shapes |= layer_shapes(0, hidden, 2 * hidden, False)
    fields = layer_fields(target, "llama", 1)
    if layout == "eagle3":
        weights = random_weights(shapes) | draft_vocabulary(target, rows)
        stored = {name.replace("layers.0.", "midlayer."): value for name, value in weights.items()}
        save(folder, fields | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": rows}, stored)
        return Eagle3(target, weights, [2, layers // 2, layers - 3])

    shapes |= {"embed_tokens": (target.config.vocab_size, hidden), "input_norm": (3 * hidden,)}
    weights = random_weights(shapes | {f"fc_norm.{i}": (hidden,) for i in range(3)}) | draft_vocabulary(
        target, rows
    )
    flags = dict.fromkeys(["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"], True)
    wrapper = {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": fields,
        "draft_vocab_size": rows,
    }
    save(folder, wrapper | flags | {"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}, weights)
    return Eagle3(target, weights, [0, 1, 3], norm_before_residual=True, norm_output=True)


LAYOUTS = ["dflash", "dspark", "wrapped dspark", "eagle3", "wrapped eagle3"]


def save_drafter(folder: Path, target: Any, layout: str) -> BlockDrafter | Eagle3:
    return (save_eagle3 if "eagle3" in layout else save_block_drafter)(folder, target, layout)
