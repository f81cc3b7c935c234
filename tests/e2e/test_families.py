"""Every family's logits, gradients and files, against transformers."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import oracle
from harness import DEVICE, TONIC, export, metrics, refusal, tonic
from oracle import DOCUMENTS

# The longest document is far past the window and the original context, and the padding token occurs in it.
WINDOW = {"sliding_window": 20}
PADDING = {"pad_token_id": DOCUMENTS[1][5]}
STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", **STRETCHED}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}
QWEN_WINDOW = {"use_sliding_window": True, "max_window_layers": 1, **WINDOW}

# The balancing loss is made large enough to show in the gradients.
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
NARROW = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, **EXPERTS}
GPT_OSS = {"rope_scaling": YARN | {"truncate": False}, **NARROW, **WINDOW}

# Three of four layers are DeltaNets, and the longest document takes ten of their chunks.
DELTA = {"num_hidden_layers": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
QWEN_HYBRID = {"head_dim": 32, **DELTA}
SHARED_EXPERT = {
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 56,
    "num_experts": 8,
    **NARROW,
}
MROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
GEMMA = {
    "head_dim": 16,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    **WINDOW,
}
GEMMA4 = {"global_head_dim": 32, "rope_theta": None, "final_logit_softcapping": 3.0, **GEMMA}
ONLY_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4],
    "long_factor": [2.0, 3.0, 4.0, 5.0, 6.0],
}
GROWING = {"rope_theta": 500.0, "llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0, **YARN}

VARIANTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "llama/tied": {"tie_word_embeddings": True},
    "llama/biases": {"attention_bias": True, "mlp_bias": True, "head_dim": 14, "rope_scaling": LLAMA3},
    "llama/linear": {"rope_scaling": {"type": "linear", "factor": 3.0}, **PADDING},
    "mistral": WINDOW,
    "qwen2": {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, **QWEN_WINDOW},
    "qwen3": {"head_dim": 24, "attention_bias": True, "tie_word_embeddings": True, **QWEN_WINDOW},
    "olmo": {"clip_qkv": 1.0, **PADDING},
    "olmo2": {},
    "olmo2/tied": {"tie_word_embeddings": True, **PADDING},
    "olmo3": {"num_hidden_layers": 4, "rope_scaling": YARN | {"attention_factor": 1.3}, **WINDOW},
    "gpt2": {"n_inner": 100},
    "mixtral": {"head_dim": 16, **NARROW, **WINDOW},
    "mixtral/wide-heads": {"head_dim": 258, **NARROW},
    "qwen3_moe": {"num_hidden_layers": 4, "moe_intermediate_size": 40, "norm_topk_prob": True, **NARROW}
    | {"mlp_only_layers": [2], "use_sliding_window": True, **WINDOW},
    "qwen3_moe/sparse-step": {"moe_intermediate_size": 40, "decoder_sparse_step": 2, **NARROW},
    "olmoe": {"clip_qkv": 1.0, **NARROW, **PADDING},
    "gpt_oss": {"head_dim": 16, **GPT_OSS},
    "gpt_oss/wide-heads": {"head_dim": 258, **GPT_OSS},
    "smollm3": {"num_hidden_layers": 4, "use_sliding_window": True, "rope_scaling": YARN, **WINDOW},
    "granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
    | {"logits_scaling": 1.5, "mlp_bias": True},
    "ministral3": {"head_dim": 16, "rope_parameters": GROWING},
    "phi3": WINDOW,
    "phi3/long-rope": {
        "partial_rotary_factor": 0.5,
        "rope_scaling": LONG_ROPE,
        "original_max_position_embeddings": 160,
    },
    "gemma3_text": {
        "query_pre_attn_scalar": 24,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        **GEMMA,
        **PADDING,
    },
    "gemma4_text": {
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": oracle.VOCABULARY,
        **GEMMA4,
    }
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, **PADDING},
    "gemma4_text/experts": {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 8}
    | {"top_k_experts": 2, "moe_intermediate_size": 40, **GEMMA4, **ONLY_KEYS},
    "gemma4_unified_text": GEMMA4 | ONLY_KEYS,
    "qwen3_5_text": QWEN_HYBRID,
    "qwen3_5_text/yarn": {
        "rope_scaling": YARN | MROPE,
        "attention_bias": True,
        "tie_word_embeddings": True,
        **QWEN_HYBRID,
    },
    "qwen3_5_moe_text": QWEN_HYBRID | SHARED_EXPERT,
    "qwen3_next": {"mlp_only_layers": [1], "norm_topk_prob": False, **QWEN_HYBRID, **SHARED_EXPERT},
    "olmo_hybrid": {},
    "olmo_hybrid/no-rope": {
        "rope_theta": None,
        "linear_allow_neg_eigval": False,
        "linear_conv_kernel_dim": 3,
        **DELTA,
    },
}
FAMILIES = [name for name in VARIANTS if "/" not in name]


def saved_variant(name: str, folder: Path) -> Any:
    model = oracle.random_model(name.split("/")[0], **VARIANTS[name])
    model.save_pretrained(folder)
    return model


def training_loss(model: Any) -> Any:
    """The mean over all targets, plus any balancing loss over all their tokens."""
    loss = -oracle.logprobs(model, DOCUMENTS).mean()
    config = model.config
    if not hasattr(config, "router_aux_loss_coef"):
        return loss
    outputs = [model(torch.tensor([ids[:-1]]), output_router_logits=True) for ids in DOCUMENTS]
    routers = tuple(torch.cat(layer) for layer in zip(*(out.router_logits for out in outputs), strict=True))
    balance = load_balancing_loss_func(routers, config.num_experts, config.num_experts_per_tok)
    return loss + config.router_aux_loss_coef * balance


def assert_same_logits(folder: Path, model: Any) -> Path:
    """Checks all three passes, and returns the folder of our gradients."""
    dump = folder.parent / "dump"
    dump.mkdir()
    data = oracle.write_ids(folder.parent / "documents.jsonl", DOCUMENTS)
    subprocess.run([TONIC.with_name("dump_pass"), DEVICE, folder, data, dump], check=True)
    ours, theirs = load_file(dump / "logits.safetensors"), oracle.logits(model, DOCUMENTS)
    for name in ("training", "prefill", "decode"):
        assert oracle.relative_error(ours[name], theirs) < 1e-4, name
    return dump


def round_to_bf16(model: Any) -> Any:
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    return model


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_gradients_and_export(name: str, tmp_path: Path) -> None:
    model = saved_variant(name, tmp_path / "model")
    gradients = oracle.load(assert_same_logits(tmp_path / "model", model)).state_dict()
    training_loss(model).backward()
    for tensor, weight in model.named_parameters():
        assert oracle.relative_error(gradients[tensor], weight.grad) < 1e-3, tensor

    exported = oracle.load(export(tmp_path / "model", tmp_path / "bf16"))
    for field in ("tie_word_embeddings", "pad_token_id", "router_aux_loss_coef"):
        assert getattr(exported.config, field, None) == getattr(model.config, field, None)
    assert torch.equal(oracle.logits(exported, DOCUMENTS), oracle.logits(round_to_bf16(model), DOCUMENTS))
    oracle.assert_same_model(tmp_path / "bf16", model)  # In the other spelling of config.json.


@pytest.mark.parametrize("family", [*FAMILIES, "tiny_llama_v2"])
def test_training_from_a_preset(family: str, tmp_path: Path) -> None:
    config = tmp_path / "run.yaml"
    # Qwen's hybrids attend in every fourth layer, and turn a quarter of each head.
    hidden, layers = (64, 4) if "linear_num_key_heads" in VARIANTS.get(family, {}) else (32, 2)
    config.write_text(
        json.dumps({"preset": "tiny", "model": {"hidden_size": hidden, "num_hidden_layers": layers}})
    )
    data = oracle.write_ids(tmp_path / "ids.jsonl", DOCUMENTS)
    flags = ("--steps", 8, "--batch-size", 2, "--seq-len", 64, "--lr", 0.02)
    tonic(
        "train",
        "--config",
        config,
        "--arch",
        family,
        "--data",
        data,
        "--output-dir",
        tmp_path / "run",
        *flags,
    )

    model = oracle.load(tmp_path / "run/latest")
    oracle.assert_same_model(tmp_path / "run", model)
    assert model.config.pad_token_id is None
    assert -oracle.logprobs(model, DOCUMENTS).mean() < 6, "it began at 6.9"


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt2"])
def test_transformers_loads_the_fp8_export(family: str, tmp_path: Path) -> None:
    oracle.need_compressed_tensors()
    saved_variant(family, tmp_path / "model")
    folder = export(tmp_path / "model", tmp_path / "fp8", "--quantize", "fp8")
    loaded = oracle.load(folder, "auto")
    loaded(torch.tensor([[0]]))  # The first call widens the weights.

    widened = oracle.load(export(folder, tmp_path / "widened"))
    theirs = loaded.state_dict()
    for name, weight in widened.state_dict().items():
        assert theirs[name].dtype == torch.bfloat16 or name.endswith("A_log")  # Their OLMo keeps that in f32.
        assert oracle.relative_error(theirs[name].float(), weight) < 2**-7, name  # They round the scales too.
    oracle.assert_same_model(tmp_path / "widened", widened)


@pytest.mark.parametrize(("family", "is_quantized"), [("gpt_oss", False), ("olmoe", True)])
def test_the_fp8_export_tells_vllm_of_its_experts(family: str, is_quantized: bool, tmp_path: Path) -> None:
    """It asks whether a layer's first expert is ignored."""
    oracle.need_compressed_tensors()
    from compressed_tensors.utils import match_name

    saved_variant(family, tmp_path / "model")
    folder = export(tmp_path / "model", tmp_path / "fp8", "--quantize", "fp8")
    ignored = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    assert any(match_name("model.layers.1.mlp.experts.0.up_proj", entry) for entry in ignored) != is_quantized


def test_gpt2_has_no_fp8_export(tmp_path: Path) -> None:
    saved_variant("gpt2", tmp_path / "model")
    flags = ("--output-dir", tmp_path / "fp8", "--quantize", "fp8")
    assert "--dtype fp8" in refusal("export", "--checkpoint", tmp_path / "model", *flags)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "gpt2"])
def test_a_missing_context_is_the_familys_own(family: str, tmp_path: Path) -> None:
    """YaRN can take its original context from it."""
    saved_variant(family, tmp_path / "model")
    config = json.loads((tmp_path / "model/config.json").read_text())
    del config["max_position_embeddings"]
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    exported = json.loads((export(tmp_path / "model", tmp_path / "bf16") / "config.json").read_text())
    assert exported["max_position_embeddings"] == AutoConfig.for_model(family).max_position_embeddings


def test_long_rope_takes_its_long_factors_on_request(tmp_path: Path) -> None:
    """transformers chooses by a document's length, and Tonic by the context that it is given."""
    model = saved_variant("phi3/long-rope", tmp_path / "model")
    documents = oracle.random_documents([200])
    ours = oracle.our_logprobs(tmp_path / "model", documents, "--dtype", "f32", "--seq-len", 256)
    assert oracle.relative_error(ours, oracle.logprobs(model, documents)) < 1e-5


def test_yarn_extends_the_context_as_model_cards_advise(tmp_path: Path) -> None:
    saved_variant("qwen3", tmp_path / "model")
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    oracle.edit_config(tmp_path / "model", rope_parameters={"rope_theta": 500.0, **scaling})
    oracle.assert_same_model(
        tmp_path / "model", oracle.load(tmp_path / "model"), oracle.random_documents([500])
    )


def test_stacked_experts(tmp_path: Path) -> None:
    """As Qwen3.5 is published, though transformers saves an expert at a time."""
    model = saved_variant("qwen3_5_moe_text", tmp_path / "model")
    assert model.state_dict()["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    save_file(model.state_dict(), tmp_path / "model/model.safetensors")
    oracle.assert_same_model(tmp_path / "model", model)


@pytest.mark.parametrize("variant", ["phi3", "gemma4_text", "qwen3_5_text", "qwen3_next", "olmo_hybrid"])
def test_peft_loads_our_adapter(variant: str, tmp_path: Path) -> None:
    base = saved_variant(variant, tmp_path / "base")
    before = oracle.logprobs(base, DOCUMENTS)
    data = oracle.write_ids(tmp_path / "ids.jsonl", DOCUMENTS)
    flags = ("--lora", 4, "--steps", 3, "--lr", 0.01, "--seq-len", 64, "--batch-size", 2, "--dtype", "f32")
    tonic("train", "--model", tmp_path / "base", "--data", data, "--output-dir", tmp_path / "run", *flags)
    adapted = PeftModel.from_pretrained(base, tmp_path / "run/latest")
    oracle.assert_same_model(tmp_path / "run", adapted)
    assert oracle.logprobs(adapted, DOCUMENTS).mean() > before.mean() + 0.1


def test_gpt_oss_defaults(tmp_path: Path) -> None:
    """A config with no rotary fields at all means the published YaRN."""
    saved_variant("gpt_oss", tmp_path / "model")
    oracle.edit_config(tmp_path / "model", rope_parameters=None, layer_types=None)
    oracle.assert_same_model(tmp_path / "model", oracle.load(tmp_path / "model"))


def give_mxfp4_experts(folder: Path, model: Any) -> dict[str, Any]:
    """Puts the same random experts in a gpt-oss and in its folder, whose tensors it returns."""
    tensors = load_file(folder / "model.safetensors")
    for name, weight in model.state_dict().items():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {name + "_blocks": blocks, name + "_scales": scales}
            weight.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, folder / "model.safetensors")
    oracle.edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    return tensors


def test_mxfp4_experts(tmp_path: Path) -> None:
    folder = tmp_path / "model"
    model = saved_variant("gpt_oss", folder)
    tensors = give_mxfp4_experts(folder, model)
    assert "with MXFP4 experts" in tonic("inspect", folder)
    assert_same_logits(folder, model)
    exported = oracle.load(export(folder, tmp_path / "bf16"))
    assert torch.equal(oracle.logits(exported, DOCUMENTS), oracle.logits(round_to_bf16(model), DOCUMENTS))

    tensors["model.layers.1.mlp.experts.down_proj_scales"][3, 2, 1] = 255
    save_file(tensors, folder / "model.safetensors")
    error = refusal("eval", folder, "--data", tmp_path / "documents.jsonl")
    assert "layers.1.mlp.experts.down_proj_scales holds the exponent 255" in error


def test_an_adapter_leaves_mxfp4_experts_small(tmp_path: Path) -> None:
    base = tmp_path / "base"
    give_mxfp4_experts(base, saved_variant("gpt_oss", base))
    data = oracle.write_ids(tmp_path / "ids.jsonl", oracle.random_documents([33] * 8) * 20)
    flags = ("--model", base, "--data", data, "--lora", 8, "--steps", 8, "--lr", 0.003, "--seq-len", 64)
    for name, choice in {"small": (), "wide": ("--dtype", "bf16")}.items():
        tonic("train", *flags, "--batch-size", 4, "--output-dir", tmp_path / name, *choice)
    small, wide = (
        [line["loss"] for line in metrics(tmp_path / run) if "loss" in line] for run in ("small", "wide")
    )
    assert small == pytest.approx(wide, rel=0.01)
    assert small[-1] < small[0]

    bench = ("bench", "train", base, "--lora", 8, "--steps", 1, "--batch", 1, "--seq", 16, "--profile")
    widenings = [tonic(*bench, *choice).count("\ngather ") for choice in ((), ("--dtype", "bf16"))]
    assert widenings[0] > widenings[1]


class TinyLlamaV2:
    """AMD's TinyTransformer v2 in plain PyTorch, on a dictionary of its tensors."""

    CONFIG = {"model_type": "tiny_llama_v2", "vocab_size": oracle.VOCABULARY, "hidden_dim": 48, "n_layers": 2}
    CONFIG |= {"n_heads": 4, "n_kv_heads": 2, "intermediate_dim": 80, "max_seq_len": 256, "dropout": 0.1}
    device = "cpu"

    def __init__(self) -> None:
        torch.manual_seed(0)
        block = {"norm1": [48], "attention.qkv_proj": [96, 48], "attention.o_proj": [48, 48], "norm2": [48]}
        block |= {"feed_forward.gate_up_proj": [160, 48], "feed_forward.down_proj": [48, 80]}
        shapes = {"token_embedding": [oracle.VOCABULARY, 48], "norm": [48]}
        shapes |= {f"blocks.{i}.{name}": shape for i in range(2) for name, shape in block.items()}
        self.weights = {name: (len(shape) == 1) + 0.2 * torch.randn(shape) for name, shape in shapes.items()}

    def parameters(self) -> Any:
        return self.weights.values()

    def __call__(self, ids: Any, **_: object) -> Any:
        angles = torch.arange(ids.shape[1])[:, None] * 10000 ** (-torch.arange(0, 12, 2) / 12)

        def rotate(x: Any) -> Any:
            pairs = torch.view_as_complex(x.unflatten(-1, (6, 2)).contiguous())
            return torch.view_as_real(pairs * torch.exp(1j * angles)).flatten(-2)

        def apply(name: str, x: Any) -> Any:
            weight = self.weights[name]
            return F.rms_norm(x, [48], weight, 1e-6) if weight.ndim == 1 else F.linear(x, weight)

        x = self.weights["token_embedding"][ids]
        for block in ("blocks.0.", "blocks.1."):
            qkv = apply(block + "attention.qkv_proj", apply(block + "norm1", x))
            q, k, v = qkv.unflatten(-1, (8, 12)).transpose(1, 2).split([4, 2, 2], dim=1)
            mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
            x = x + apply(block + "attention.o_proj", mixed.transpose(1, 2).flatten(2))
            gate, up = apply(block + "feed_forward.gate_up_proj", apply(block + "norm2", x)).chunk(2, dim=-1)
            x = x + apply(block + "feed_forward.down_proj", F.silu(gate) * up)
        return SimpleNamespace(logits=apply("token_embedding", apply("norm", x)))

    def save(self, folder: Path) -> Path:
        """As a compiled model's training checkpoint, with the tied head listed too."""
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.CONFIG))
        weights = self.weights | {"output_proj": self.weights["token_embedding"].clone()}
        save_file(
            {f"_orig_mod.{name}.weight": w for name, w in weights.items()}, folder / "model.safetensors"
        )
        return folder


def test_tiny_llama_v2(tmp_path: Path) -> None:
    model = TinyLlamaV2()
    folder = model.save(tmp_path / "model")
    for weight in model.parameters():
        weight.requires_grad_()
    (-oracle.logprobs(model, DOCUMENTS).mean()).backward()

    # Our gradients are saved as a llama's, in which each head's rows of q and k come evens first.
    ours = load_file(assert_same_logits(folder, model) / "model.safetensors")
    for name, weight in model.weights.items():
        layer = name.replace("blocks", "model.layers")[: len("model.layers.0.")]
        sources = {
            "token_embedding": ["model.embed_tokens"],
            "norm": ["model.norm"],
            "norm1": [layer + "input_layernorm"],
            "norm2": [layer + "post_attention_layernorm"],
            "qkv_proj": [f"{layer}self_attn.{part}_proj" for part in "qkv"],
            "o_proj": [layer + "self_attn.o_proj"],
            "gate_up_proj": [layer + "mlp.gate_proj", layer + "mlp.up_proj"],
            "down_proj": [layer + "mlp.down_proj"],
        }[name.split(".")[-1]]
        gradient = torch.cat([ours[source + ".weight"] for source in sources])
        if "qkv" in name:
            gradient[:72] = gradient[:72].view(6, 2, 6, 48).transpose(1, 2).reshape(72, 48)
        assert oracle.relative_error(gradient, weight.grad) < 1e-3, name

    exported = oracle.load(export(folder, tmp_path / "llama"))
    assert type(exported).__name__ == "LlamaForCausalLM"
    expected = oracle.logits(round_to_bf16(model), DOCUMENTS)
    assert oracle.relative_error(oracle.logits(exported, DOCUMENTS), expected) < 1e-4
