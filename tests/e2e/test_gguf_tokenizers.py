"""An export splits text as its tokenizer did, both in Tonic and in llama.cpp."""

import json
from pathlib import Path
from typing import Any

import gguf
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

import llama_cpp
import oracle
from harness import export, parse_lines, tonic

MARKED = "\u0939\u093f\u0928\u094d\u0926\u0940 \u0e17\u0e35\u0e48"  # Words with combining marks in them.
SPACE = "\u2581"


def qwen(passages: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = BpeTrainer(vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    tokenizer.train_from_iterator(passages + [MARKED] * 200, trainer)
    tokenizer.add_special_tokens(["<|im_end|>"])
    return tokenizer


def sentence_piece(passages: list[str], special: list[str], *first_steps: Any) -> Tokenizer:
    """`special` begins with the unknown token and BOS."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    reserved = special + [f"<0x{byte:02X}>" for byte in range(256)]
    learner.train_from_iterator(
        [" ".join(p.split()) for p in passages], BpeTrainer(vocab_size=600, special_tokens=reserved)
    )
    vocabulary = learner.get_vocab() | {SPACE * 2: learner.get_vocab_size()}
    # As in a tokenizer that transformers has converted, any two pieces that spell a third are merged.
    cuts = [
        (piece[:at], piece[at:])
        for piece in sorted(vocabulary, key=vocabulary.__getitem__)
        for at in range(len(piece))
    ]
    merges = [pair for pair in cuts if all(half in vocabulary for half in pair)]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=special[0], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([*first_steps, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    bos = special[1]
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, 1)])
    tokenizer.add_special_tokens(special)
    return tokenizer


def gemma(passages: list[str]) -> Tokenizer:
    tokenizer = sentence_piece(passages, ["<unk>", "<bos>", "<end_of_turn>", "<turn|>", "<|tool_call>"])
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("\n", "\n\n", SPACE * 2)])
    return tokenizer


def phi3(passages: list[str]) -> Tokenizer:
    tokenizer = sentence_piece(passages, ["<unk>", "<s>", "<|endoftext|>"], normalizers.Prepend(SPACE))
    tokenizer.add_special_tokens(
        [AddedToken(name, rstrip=True, normalized=False) for name in ("</s>", "<|end|>")]
    )
    return tokenizer


GEMMA = {"head_dim": 16, "sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = GEMMA | {"global_head_dim": 32, "rope_theta": None, "hidden_size_per_layer_input": 0}


@pytest.mark.parametrize(
    ("family", "fields", "learn", "ending", "key", "value"),
    [
        ("qwen3", {}, qwen, "<|im_end|>", "pre", "qwen35"),
        ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 16}, gemma, "<end_of_turn>", "model", "llama"),
        ("gemma4_text", GEMMA4, gemma, "<turn|>", "model", "gemma4"),
        ("phi3", {}, phi3, "<|end|>", "model", "llama"),
    ],
    ids=["qwen35", "gemma3", "gemma4", "phi3"],
)
def test_an_export_gives_the_same_ids(
    family: str,
    fields: dict[str, Any],
    learn: Any,
    ending: str,
    key: str,
    value: str,
    passages: list[str],
    tmp_path: Path,
) -> None:
    tokenizer = learn(passages[:100])
    oracle.random_model(family, vocab_size=640, **fields).save_pretrained(tmp_path / "model")
    tokenizer.save(str(tmp_path / "model/tokenizer.json"))
    bos = tokenizer.encode("").tokens
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps({"bos_token": bos[0] if bos else None}))
    (file,) = export(tmp_path / "model", tmp_path / "gguf", "--format", "gguf").glob("*.gguf")
    assert gguf.GGUFReader(file).fields[f"tokenizer.ggml.{key}"].contents() == value

    text = f"{passages[200]}\n\n     the 1234 {MARKED} \U0001f642{ending}\nThat's all"
    expected = tokenizer.encode(text).ids
    assert llama_cpp.tokenize(file, text) == expected
    assert parse_lines(tonic("tokenize", file, stdin=text)) == [expected]

    settings = json.loads((export(file, tmp_path / "back") / "generation_config.json").read_text())
    ids = settings["eos_token_id"]
    assert tokenizer.token_to_id(ending) in (ids if isinstance(ids, list) else [ids])


def test_gemma4s_markup_is_printed_by_llama_cpp_but_stays_special(
    passages: list[str], tmp_path: Path
) -> None:
    tokenizer = gemma(passages[:100])
    oracle.random_model("gemma4_text", vocab_size=640, **GEMMA4).save_pretrained(tmp_path / "model")
    tokenizer.save(str(tmp_path / "model/tokenizer.json"))
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps({"bos_token": "<bos>"}))
    (file,) = export(tmp_path / "model", tmp_path / "gguf", "--format", "gguf").glob("*.gguf")
    kinds = gguf.GGUFReader(file).fields["tokenizer.ggml.token_type"].contents()
    assert kinds[tokenizer.token_to_id("<|tool_call>")] == gguf.TokenType.USER_DEFINED

    added = json.loads((export(file, tmp_path / "back") / "tokenizer.json").read_text())["added_tokens"]
    assert [token["special"] for token in added if token["content"] == "<|tool_call>"] == [True]
