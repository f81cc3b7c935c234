"""`tonic tokenize` gives the ids of the `tokenizers` library."""

import json
import random
from collections.abc import Callable
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from harness import ROOT, skip_unless_ci, tonic

END = "<|endoftext|>"

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
QWEN = LLAMA3.replace("{1,3}", "")
O200K = (
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)
TEKKEN = O200K.replace(f"{CONTRACTIONS}?", "").replace("{1,3}", "")

FRAGMENTS = [
    *[
        "Lot 9081726...sold?!",
        "don't",
        "WE'LL",
        "'\u017f",
        "camelCase",
        "x",
        "_",
        "3.14",
        "//",
        "<0x41>",
        "\u2581",
    ],
    *[
        "Straße",
        "Привет",
        "Ελλάδα",
        "日本語",
        "한국어",
        "مرحبا",
        "हिन्दी",
        "ภาษาไทย",
        "½",
        "²",
        "Ⅷ",
        "ǅ",
        "ﬁ",
        "😀",
    ],
    *[
        "e\u0301",
        "\u0323\u0307",
        "\u0338",
        "\u212b",
        "\u1112\u1161\u11ab",
        "\u1100\u1161\u11a7",
        "\u200d",
        "\ufeff",
    ],
    *[" ", " ", " ", "   ", "\t", "\n", "\r\n", "\x00", "\x1c", "\x85", "\xa0", "\u180e", "\u2028", "\u3000"],
    *[END, "<|end", "<left>", "<right>", "word", "<think>", "<think>>", "café"],
]
SOURCE_CODE = "".join(path.read_text() for path in sorted((ROOT / "src/text").glob("*.cpp")))


def odd_text(seed: int, count: int = 3000) -> str:
    """Short strings of awkward characters, which END keeps apart."""
    rng = random.Random(seed)

    def fragment() -> str:
        return rng.choice(FRAGMENTS) if rng.random() < 0.9 else chr(rng.randrange(0x500))

    return END.join("".join(fragment() for _ in range(rng.randrange(12))) for _ in range(count))


def split_then_bytes(regex: str, behavior: str = "isolated", invert: bool = False) -> pre.PreTokenizer:
    split = pre.Split(Regex(regex), behavior, invert)
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def byte_level(
    pre_tokenizer: pre.PreTokenizer, normalizer: object = None, whole_words: bool = False
) -> Tokenizer:
    # Learning across word boundaries makes any wrong boundary change the ids.
    tokenizer = Tokenizer(models.BPE(ignore_merges=whole_words))
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=2000, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(odd_text(0).split(END), trainer)
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    return tokenizer


def sentence_piece(
    scheme: str | None, split: bool = False, spanning: bool = False, fallback: bool = True
) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=fallback))
    tokenizer.pre_tokenizer = pre.Metaspace(split=not spanning)
    reserved = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=1500, limit_alphabet=80, special_tokens=reserved, show_progress=False
    )
    tokenizer.train_from_iterator(odd_text(0).split(END), trainer)
    tokenizer = Tokenizer(tokenizer.model)
    if scheme:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=split)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def llama3() -> Tokenizer:
    tokenizer = byte_level(split_then_bytes(LLAMA3), whole_words=True)
    around = processors.TemplateProcessing("a $A b", special_tokens=[("a", 7), ("b", 8)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), around])
    return tokenizer


PIPELINES: dict[str, Callable[[], Tokenizer]] = {
    "llama2": lambda: sentence_piece(None),
    "mistral": lambda: sentence_piece("first"),
    "metaspace_split": lambda: sentence_piece("always", split=True),
    "tokens_span_words": lambda: sentence_piece("never", spanning=True),
    "unknown_tokens": lambda: sentence_piece("first", fallback=False),
    "llama3": llama3,
    "tekken": lambda: byte_level(split_then_bytes(TEKKEN), whole_words=True),
    "qwen": lambda: byte_level(split_then_bytes(QWEN), normalizers.NFC()),
    "olmo": lambda: byte_level(pre.ByteLevel(add_prefix_space=False), normalizers.NFC()),
    "gpt_oss": lambda: byte_level(split_then_bytes(O200K), whole_words=True),
    "prefix_space": lambda: byte_level(pre.ByteLevel(), normalizers.NFKC()),
    "decomposed": lambda: byte_level(pre.ByteLevel(), normalizers.NFD()),
    "chain": lambda: byte_level(
        pre.Sequence([pre.Punctuation("contiguous"), pre.ByteLevel(add_prefix_space=False), pre.Digits()])
    ),
}


def assert_same_ids(folder: Path, text: str) -> None:
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = reference.encode(text).ids
    ids = json.loads(tonic("tokenize", folder, stdin=text))
    # The first difference says more than the two long lists would.
    at = next((i for i, (a, b) in enumerate(zip(ids, expected, strict=False)) if a != b), len(expected))
    near = slice(max(0, at - 4), at + 4)
    assert [reference.id_to_token(i) for i in ids[near]] == [reference.id_to_token(i) for i in expected[near]]
    assert ids == expected


def save(tokenizer: Tokenizer, folder: Path) -> Path:
    tokenizer.add_special_tokens([END, AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)])
    tokenizer.add_tokens([AddedToken("word", single_word=True), "<think>", "<think>>", "cafe\u0301"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines(name: str, tmp_path: Path) -> None:
    save(PIPELINES[name](), tmp_path)
    for text in ["", " ", "<left> a", odd_text(1) + SOURCE_CODE]:
        assert_same_ids(tmp_path, text)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_split_behaviors(behavior: str, invert: bool, tmp_path: Path) -> None:
    for regex in [r"[\s.]", r"\p{Ll}*"]:
        assert_same_ids(
            save(byte_level(split_then_bytes(regex, behavior, invert)), tmp_path), odd_text(2, 500)
        )


def test_a_script_leaves_out_the_punctuation_that_is_used_with_it(tmp_path: Path) -> None:
    tokenizer = Tokenizer(models.BPE({"日": 0, "。": 1, "日。": 2}, [("日", "。")]))
    tokenizer.pre_tokenizer = pre.Split(Regex(r"\p{Han}+"), "isolated")
    assert_same_ids(save(tokenizer, tmp_path), "日。")


@pytest.mark.parametrize("name", ["qwen", "gpt_oss", "llama2"])
def test_long_runs(name: str, tmp_path: Path) -> None:
    runs = [" ", "a", "A", "\n ", "7", "\u0323\u0307"]
    assert_same_ids(save(PIPELINES[name](), tmp_path), END.join(run * 50_000 for run in runs))


@pytest.mark.parametrize(
    "repo",
    ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "allenai/OLMo-2-0425-1B-Instruct"],
)
def test_published_tokenizers(repo: str) -> None:
    try:
        folder = snapshot_download(repo, allow_patterns=["tokenizer*.json"])
    except OSError as error:
        skip_unless_ci(f"cannot download {repo}: {error}")
    assert_same_ids(Path(folder), odd_text(3) + SOURCE_CODE)


def entry(content: str, **flags: bool) -> dict[str, object]:
    return {"content": content, "special": True, "normalized": False, **flags}


# What the other files declare, given the first id that tokenizer.json leaves free.
DECLARATIONS: dict[str, Callable[[int], dict[str, dict[str, object]]]] = {
    "turn_marks": lambda free: {
        "tokenizer_config": {
            "added_tokens_decoder": {free + 1: entry("<turn>"), free: entry("<end>", rstrip=True)},
            "eos_token": "<end>",
        }
    },
    "ids_with_gaps": lambda free: {
        "tokenizer_config": {"added_tokens_decoder": {free + 9: entry("<turn>"), free + 70: entry("<end>")}}
    },
    "other_flags": lambda free: {
        "tokenizer_config": {
            "added_tokens_decoder": {
                free - 7: entry(END, lstrip=True),
                free - 6: entry("<left>"),
                free - 1: entry("cafe\u0301", special=False),
                5: entry("x", single_word=True),
            }
        }
    },
    "named_and_listed": lambda free: {
        "tokenizer_config": {
            "additional_special_tokens": ["<tool>", END],
            "image_token": "<image>",
            "pad_token": "<pad>",
            "eos_token": {"__type": "AddedToken", "content": "<end>", "lstrip": True},
            "bos_token": "<turn>",
            "unk_token": "_",
            "add_bos_token": True,
        }
    },
    "older_files": lambda free: {
        "tokenizer_config": {"eos_token": "<image>"},
        "special_tokens_map": {
            "eos_token": {"content": "<end>", "rstrip": True},
            "additional_special_tokens": ["<pad>"],
        },
        "added_tokens": {"<tool>": free + 1, "<turn>": free, "<left>": free - 6},
    },
    "older_files_left_aside": lambda free: {
        "tokenizer_config": {"added_tokens_decoder": {free: entry("<turn>")}},
        "special_tokens_map": {"pad_token": "<pad>"},
        "added_tokens": {"<tool>": free + 1},
    },
}


@pytest.mark.parametrize("name", DECLARATIONS)
def test_tokens_that_other_files_declare(name: str, tmp_path: Path) -> None:
    tokenizer = PIPELINES["qwen"]()
    save(tokenizer, tmp_path)
    for stem, contents in DECLARATIONS[name](tokenizer.get_vocab_size()).items():
        (tmp_path / f"{stem}.json").write_text(json.dumps(contents))
    marks = ["<turn>", "<end>", "<tool>", "<image>", "<pad>"]
    text = odd_text(5, 300) + "".join(f"a {mark} b{mark}" for mark in marks)
    expected = PreTrainedTokenizerFast.from_pretrained(tmp_path).encode(text)
    assert expected != tokenizer.encode(text).ids
    assert json.loads(tonic("tokenize", tmp_path, stdin=text)) == expected


def test_transformers_loads_a_trained_tokenizer(trained_run: Path) -> None:
    reference = AutoTokenizer.from_pretrained(trained_run / "latest")
    text = odd_text(4) + SOURCE_CODE
    assert json.loads(tonic("tokenize", trained_run, stdin=text)) == reference.encode(text)
    assert reference.decode(reference.encode(text)) == text
    assert reference.eos_token == END

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a river."}]
    ours = json.loads(tonic("tokenize", trained_run, "--chat", stdin=json.dumps({"messages": messages})))
    assert ours["ids"] == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
