"""GGUF files mean to Tonic what they mean to llama.cpp, whichever of the two wrote them."""

import json
import random
import re
import shutil
import struct
from pathlib import Path
from typing import Any

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

import llama_cpp
import oracle
from harness import attempt, export, parse_lines, refusal, tonic
from mock_hub import TOKEN, mock_hub
from oracle import DOCUMENTS, our_logprobs

# The width fills the blocks of 256, and the feed-forward layer's only those of 32.
SHAPE = {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 192, "num_attention_heads": 4}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"type": "longrope", "short_factor": [1.1] * 24, "long_factor": [1.3**i for i in range(24)]}
GROWING = {"rope_theta": 500.0, "llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}

# Three value heads share each key head, and a block of 256 spans heads that are not neighbours in Tonic.
QWEN_HYBRID = {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
QWEN_HYBRID |= {"linear_num_key_heads": 4, "linear_num_value_heads": 12}
QWEN_HYBRID |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
SHARED_EXPERT = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96}
SHARED_EXPERT |= {"num_experts": 4, "num_experts_per_tok": 2}
GEMMA = {"head_dim": 16, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = GEMMA | {"global_head_dim": 32, "rope_theta": None}
ONLY_KEYS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

VARIANTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "llama/3": {
        "tie_word_embeddings": True,
        "max_position_embeddings": 16384,
        "rope_theta": 5e5,
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192},
    },
    "llama/biases": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "mistral": {"sliding_window": None},
    "mixtral": EXPERTS,
    "qwen2": {"rope_scaling": YARN},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"moe_intermediate_size": 64, "norm_topk_prob": True, **EXPERTS},
    "olmo": {"clip_qkv": 1.0, "num_key_value_heads": 4},
    "olmo2": {},
    "olmo3": {"num_hidden_layers": 4, "sliding_window": 20, "rope_theta": 5e5, "rope_scaling": YARN},
    "olmoe": {"num_key_value_heads": 4, **EXPERTS},
    "gpt2": {"n_inner": 192},
    "gpt_oss": {"head_dim": 64, "sliding_window": 20, "rope_scaling": {"rope_type": "default"}, **EXPERTS},
    "smollm3": {"num_hidden_layers": 4},
    "granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
    | {"logits_scaling": 1.5},
    "ministral3": {"head_dim": 32, "rope_parameters": YARN | GROWING},
    "phi3": {"sliding_window": 200},
    "phi3/long-rope": {"partial_rotary_factor": 0.75, "rope_scaling": LONG_ROPE}
    | {"original_max_position_embeddings": 256, "max_position_embeddings": 1024},
    "gemma3_text": GEMMA
    | {"query_pre_attn_scalar": 16, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "gemma4_text": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 1000, "final_logit_softcapping": 3.0}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text/experts": GEMMA4
    | ONLY_KEYS
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "gemma4_unified_text": GEMMA4 | ONLY_KEYS,
    "qwen3_5_text": QWEN_HYBRID,
    "qwen3_5_moe_text": QWEN_HYBRID | SHARED_EXPERT,
    "qwen3_next": QWEN_HYBRID | SHARED_EXPERT,
}


def saved_model(name: str, folder: Path, tokenizer: Path, **fields: Any) -> Any:
    model = oracle.random_model(name.split("/")[0], **SHAPE | VARIANTS[name] | fields)
    oracle.randomise(model, 0.04)
    for tensor, weight in model.named_parameters():
        if name.startswith("gemma4") and "q_norm" in tensor:  # Its scores have no other scale.
            weight.data /= len(weight) ** 0.5
    model.bfloat16().save_pretrained(folder)
    for file in [*tokenizer.glob("tokenizer*"), *tokenizer.glob("*.jinja")]:
        shutil.copy(file, folder)
    return oracle.load(folder)


def export_gguf(model: Path, folder: Path, *flags: str) -> Path:
    (file,) = export(model, folder, "--format", "gguf", *flags).glob("*.gguf")
    return file


@pytest.fixture(scope="module")
def text(passages: list[str]) -> str:
    return "\n\n".join(passages[:40])


@pytest.fixture(scope="module")
def llama(bf16_export: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A folder that holds a random model in `model`, and its bf16 export in `gguf`."""
    folder = tmp_path_factory.mktemp("llama")
    saved_model("llama", folder / "model", bf16_export)
    export_gguf(folder / "model", folder / "gguf")
    return folder


@pytest.fixture(scope="module")
def llama_file(llama: Path) -> Path:
    return llama / "gguf/model-BF16.gguf"


@pytest.mark.parametrize("name", VARIANTS)
def test_an_export_is_the_same_model(name: str, bf16_export: Path, text: str, tmp_path: Path) -> None:
    model = saved_model(name, tmp_path / "model", bf16_export)
    file = export_gguf(tmp_path / "model", tmp_path / "gguf")
    oracle.assert_same_model(file, model)

    chunks, theirs = llama_cpp.score(llama_cpp.quantize(file, tmp_path / "wide.gguf", "F32"), text)
    ids = AutoTokenizer.from_pretrained(bf16_export)(text)["input_ids"]
    assert chunks[0] + chunks[1] == ids[: 2 * llama_cpp.CONTEXT]
    # Its KV cache is in f16, which now and then sends a token to another expert.
    assert (theirs - llama_cpp.scored_part(oracle.logprobs(model, chunks))).abs().quantile(0.9) < 0.005


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *(
            ("llama", kind)
            for kind in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS")
        ),
        *((name, "Q4_K_M") for name in ("mixtral", "qwen3_5_text", "qwen3_next", "gemma4_text")),
        ("mixtral", "MXFP4_MOE"),
    ],
)
def test_llama_cpps_files_give_their_exact_values(
    name: str, kind: str, bf16_export: Path, tmp_path: Path
) -> None:
    saved_model(name, tmp_path / "model", bf16_export)
    file = llama_cpp.quantize(
        export_gguf(tmp_path / "model", tmp_path / "gguf"), tmp_path / "small.gguf", kind
    )
    wide = llama_cpp.quantize(file, tmp_path / "wide.gguf", "F32")
    exact = our_logprobs(wide, DOCUMENTS, "--dtype", "f32")
    assert oracle.relative_error(our_logprobs(file, DOCUMENTS, "--dtype", "f32"), exact) < 1e-6
    assert oracle.relative_error(our_logprobs(file, DOCUMENTS), exact) < 0.01

    ((amount, unit),) = re.findall(
        r"weights in memory +([\d.]+) (.)iB", tonic("inspect", file, "--device", "cpu")
    )
    assert float(amount) * {"K": 2**10, "M": 2**20}[unit] < 1.25 * file.stat().st_size


@pytest.mark.parametrize("recipe", ["q4_k_m", "q5_k_m", "q6_k", "q8_0", "q4_0"])
def test_a_recipe_has_llama_cpps_types_and_runs_there(
    recipe: str, llama: Path, llama_file: Path, text: str, tmp_path: Path
) -> None:
    ours = export_gguf(llama / "model", tmp_path / "ours", "--quantize", recipe)
    theirs = llama_cpp.quantize(llama_file, tmp_path / "theirs.gguf", recipe)
    assert ours.name == f"model-{recipe.upper()}.gguf"
    types = [{one.name: one.tensor_type for one in gguf.GGUFReader(file).tensors} for file in (ours, theirs)]
    assert types[0] == types[1]

    chunks, there = llama_cpp.score(ours, text)
    assert (
        oracle.relative_error(there, llama_cpp.scored_part(our_logprobs(ours, chunks, "--dtype", "f32")))
        < 0.005
    )
    data = oracle.write_ids(tmp_path / "ids.jsonl", DOCUMENTS)
    flags = ("--against", llama_file, "--data", data, "--dtype", "f32", "--json")
    assert json.loads(tonic("eval", ours, *flags))["kl"] < json.loads(tonic("eval", theirs, *flags))["kl"]


def test_rounding_follows_the_files_order_of_value_heads(
    bf16_export: Path, english: Path, tmp_path: Path
) -> None:
    saved_model("qwen3_5_text", tmp_path / "model", bf16_export)
    whole = export_gguf(tmp_path / "model", tmp_path / "gguf")
    ours = export_gguf(
        tmp_path / "model", tmp_path / "ours", "--quantize", "q4_k_m", "--calibration", str(english)
    )
    theirs = llama_cpp.quantize(whole, tmp_path / "theirs.gguf", "Q4_K_M")
    data = oracle.write_ids(tmp_path / "ids.jsonl", DOCUMENTS)
    flags = ("--against", whole, "--data", data, "--dtype", "f32", "--json")
    assert json.loads(tonic("eval", ours, *flags))["kl"] < json.loads(tonic("eval", theirs, *flags))["kl"]


@pytest.mark.parametrize(
    ("name", "keys", "spare"),
    [
        ("qwen3_5_text", {"block_count": 3, "nextn_predict_layers": 1}, ["2.attn_q", "2.nextn.eh_proj"]),
        ("gemma4_text", {}, ["2.attn_k", "2.attn_k_norm", "3.attn_v"]),
    ],
)
def test_the_converters_spare_tensors_are_passed_over(
    name: str, keys: dict[str, int], spare: list[str], bf16_export: Path, tmp_path: Path
) -> None:
    model = saved_model(name, tmp_path / "model", bf16_export)
    file = export_gguf(tmp_path / "model", tmp_path / "gguf")
    tensors = [f"blk.{module}.weight" for module in spare]
    oracle.assert_same_model(llama_cpp.with_more(file, tmp_path / "more.gguf", keys, tensors), model)
    stray = llama_cpp.with_more(file, tmp_path / "stray.gguf", keys, ["blk.4.attn_k.weight"])
    assert "blk.4.attn_k.weight has no place" in refusal("inspect", stray)


def test_the_converters_joined_projections_are_read(bf16_export: Path, tmp_path: Path) -> None:
    model = saved_model("qwen3_5_text", tmp_path / "model", bf16_export)
    joins = {
        "0.attn_qkv_gate": ["0.attn_qkv", "0.attn_gate"],
        "0.ssm_beta_alpha": ["0.ssm_beta", "0.ssm_alpha"],
        "1.attn_qkv": ["1.attn_q", "1.attn_k", "1.attn_v"],
    }
    file = export_gguf(tmp_path / "model", tmp_path / "gguf")
    oracle.assert_same_model(llama_cpp.with_joined(file, tmp_path / "joined.gguf", joins), model)


def test_the_converters_list_of_rotating_layers_is_read(bf16_export: Path, tmp_path: Path) -> None:
    saved_model("smollm3", tmp_path / "model", bf16_export)
    file = export_gguf(tmp_path / "model", tmp_path / "gguf")
    keys = {"attention.rope_pattern": [True, False, True, True]}
    model = oracle.load(tmp_path / "model", no_rope_layers=[1, 0, 1, 1])
    oracle.assert_same_model(llama_cpp.with_more(file, tmp_path / "listed.gguf", keys, []), model)


def test_a_multimodal_model_exports_its_text_model(tmp_path: Path) -> None:
    text = oracle.random_model("qwen3_5_text", **SHAPE | QWEN_HYBRID).config.to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 256}
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    model = oracle.randomise(AutoModelForImageTextToText.from_config(config), 0.04)
    model.bfloat16().save_pretrained(tmp_path / "model")
    oracle.assert_same_model(
        export_gguf(tmp_path / "model", tmp_path / "gguf"), oracle.load(tmp_path / "model")
    )


def test_a_trained_model_chats_from_its_file_as_from_its_folder(
    bf16_export: Path, text: str, tmp_path: Path
) -> None:
    export_gguf(bf16_export, tmp_path / "gguf")
    flags = ("--chat", "--prompt", text[:200] + " \u4f60\u597d <|im_end|>", "--max-tokens", 30, "--seed", 1)
    assert tonic("generate", tmp_path / "gguf", *flags) == tonic("generate", bf16_export, *flags)


def test_split_files_and_other_names(llama_file: Path, tmp_path: Path) -> None:
    expected = our_logprobs(llama_file, DOCUMENTS)
    (tmp_path / "parts").mkdir()
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 8, llama_file, tmp_path / "parts/model")
    shutil.copy(llama_file, tmp_path / "MODEL.GGUF")
    shutil.copy(llama_file, tmp_path / "sha256-0a1b")
    for name in ("parts", "parts/model-00001-of-00003.gguf", "MODEL.GGUF", "sha256-0a1b"):
        assert torch.equal(our_logprobs(tmp_path / name, DOCUMENTS), expected)
    assert "-00001-of-00003.gguf" in refusal("inspect", tmp_path / "parts/model-00002-of-00003.gguf")
    shutil.copy(llama_file, tmp_path / "other.gguf")
    assert "MODEL.GGUF, other.gguf" in refusal("inspect", tmp_path)


def test_a_type_chooses_a_file_on_the_hub(
    llama_file: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    repo = tmp_path / "hub/owner/name"
    (repo / "large").mkdir(parents=True)
    for decoy in ("name-UD-Q4_K_M.gguf", "mmproj-BF16.gguf", "name-IQ4_K_M.gguf"):
        (repo / decoy).write_text("not this one")
    shutil.copy(llama_file, repo / "name-Q4_K_M.gguf")
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 8, llama_file, repo / "large/name-BF16")
    flags = ("--prompt", "Once", "--max-tokens", 8, "--seed", 1)
    expected = tonic("generate", llama_file, *flags)
    with mock_hub(tmp_path / "hub") as hub:
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN_PATH"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert tonic("generate", "owner/name:q4_k_m", *flags) == expected
        assert tonic("generate", "owner/name:BF16", *flags) == expected
        assert "name-UD-Q4_K_M" in refusal("inspect", "owner/name:Q8_0")
        assert "OWNER/NAME:Q4_K_M" in refusal("inspect", "owner/name")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert tonic("generate", "owner/name:BF16", *flags) == expected


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "qwen3_next"])
def test_pefts_adapter_fits_the_files_order_of_rows(name: str, bf16_export: Path, tmp_path: Path) -> None:
    model = saved_model(name, tmp_path / "model", bf16_export)
    file = export_gguf(tmp_path / "model", tmp_path / "gguf")
    modules = ["in_proj_qkvz", "out_proj"] if name == "qwen3_next" else "all-linear"
    config = LoraConfig(r=4, target_modules=modules, init_lora_weights=False)
    adapted = get_peft_model(model, config)
    adapted.peft_config["default"].base_model_name_or_path = str(file)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    oracle.assert_same_model(tmp_path / "adapter", adapted)
    assert parse_lines(tonic("tokenize", tmp_path / "adapter", stdin="Hi")) == parse_lines(
        tonic("tokenize", tmp_path / "model", stdin="Hi")
    )


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("mistral", {"sliding_window": 20}, "sliding_window"),
        ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 32}}, "rope_freqs"),
        ("qwen3_moe", {"norm_topk_prob": False}, "feed-forward"),
        ("gemma3_text", {"query_pre_attn_scalar": 24}, "scale of attention"),
        ("smollm3", {"no_rope_layer_interval": 2}, "layers that rotate"),
        ("qwen3_5_text", {"linear_value_head_dim": 32}, "linear_value_head_dim"),
    ],
)
def test_what_the_keys_cannot_say_is_not_exported(
    name: str, fields: dict[str, Any], cause: str, bf16_export: Path, tmp_path: Path
) -> None:
    saved_model(name, tmp_path / "model", bf16_export, **fields)
    assert cause in refusal(
        "export", "--checkpoint", tmp_path / "model", "--output-dir", tmp_path / "out", "--format", "gguf"
    )
    assert not (tmp_path / "out").exists()


def test_damage_is_refused_by_name(llama_file: Path, tmp_path: Path) -> None:
    file = llama_cpp.quantize(llama_file, tmp_path / "model.gguf", "Q4_0")
    whole = file.read_bytes()
    data = oracle.write_ids(tmp_path / "ids.jsonl", DOCUMENTS)

    def refusal_of(contents: bytes) -> str:
        file.write_bytes(contents)
        return refusal("eval", file, "--data", data)

    def patched(at: int, new: bytes) -> bytes:
        return whole[:at] + new + whole[at + len(new) :]

    def after(name: bytes) -> int:
        return whole.index(name) + len(name)

    start = next(
        one.data_offset for one in gguf.GGUFReader(file).tensors if one.name == "blk.1.ffn_up.weight"
    )
    assert "blk.1.ffn_up.weight has a scale that is NaN" in refusal_of(patched(start, b"\xff\x7f"))
    assert "blk.1.ffn_up.weight runs past the end" in refusal_of(whole[: start + 100])
    assert "blk.1.ffn_up.weight is Q3_K" in refusal_of(patched(after(b"blk.1.ffn_up.weight") + 20, b"\x0b"))
    assert "no tensor blk.1.ffn_up.weight" in refusal_of(whole.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"))
    assert "key llama.rope.freq_bass" in refusal_of(whole.replace(b"freq_base", b"freq_bass"))
    assert "key tokenizer.ggml.tokens" in refusal_of(
        patched(after(b"ggml.tokens") + 8, struct.pack("<Q", 2**60))
    )
    assert "general.architecture" in refusal_of(whole.replace(b"llama", b"mamba", 1))
    assert "not a GGUF file" in refusal_of(b"<html>")

    draw = random.Random(0)
    for _ in range(60):
        at = draw.choice([draw.randrange(1000), after(b"output_norm.weight") + draw.randrange(1000)])
        file.write_bytes(patched(at, draw.randbytes(1)))
        assert attempt("inspect", file).returncode in (0, 1), at
