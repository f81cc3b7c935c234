"""Adapters as peft saves them, what LoRA trains beside its pairs, and going on from an adapter."""

import json
import random
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import oracle
from harness import export, metrics, refusal, tonic, write_jsonl
from test_fine_tuning import ANSWERS, asking, greedy_replies, served_replies

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following alpha_pattern")

WEIGHTS = "adapter_model.safetensors"
GROWN = oracle.VOCABULARY + 4

# Each weight then moves by -g / (|g| + 1) for its gradient g.
PLAIN_STEP = ("--lr", 1, "--final-lr-ratio", 1, "--beta1", 0, "--beta2", 0, "--adam-eps", 1, "--clip", 0)

# peft's options, the size of the vocabulary, and how the adapter is saved.
KINDS: dict[str, dict[str, Any]] = {
    "added tokens": {"vocabulary": GROWN},
    "fewer tokens": {"vocabulary": 200},
    "both tables saved": {"modules_to_save": ["embed_tokens", "lm_head"], "vocabulary": GROWN},
    "embedding saved": {"modules_to_save": ["embed_tokens"]},
    "head saved": {"modules_to_save": ["lm_head"], "vocabulary": GROWN},
    "saved and tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "layers saved": {"modules_to_save": ["input_layernorm", "norm", "mlp"]},
    "token rows": {"trainable_token_indices": [9, 3, 4]},
    "rows of added tokens": {"trainable_token_indices": [3, 211, 213], "vocabulary": GROWN},
    "added tokens in rows alone": {
        "trainable_token_indices": {"embed_tokens": [*range(211, GROWN)], "lm_head": [*range(211, GROWN)]},
        "vocabulary": GROWN,
        "save_embedding_layers": False,
    },
    "other rows in the head": {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 5]}},
    "pair on the embedding": {"target_modules": ["embed_tokens", "v_proj"]},
    "pairs on added tokens": {"target_modules": ["embed_tokens", "lm_head"], "vocabulary": GROWN},
    "pair on the head": {"target_modules": ["lm_head", "v_proj"]},
    "patterns": {
        "target_modules": "all-linear",
        "rank_pattern": {"q_proj": 2, r"layers\.1\..*up_proj": 11},
        "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 40, "_proj": 1, "[kv]_proj": 3},
        "use_rslora": True,
    },
    "one layer": {"layers_to_transform": [1]},
    "biases": {"bias": "all", "fields": {"attention_bias": True}},
    "dora": {"use_dora": True, "target_modules": "all-linear"},
    "dora on gpt2": {"use_dora": True, "target_modules": ["c_attn", "c_fc"], "family": "gpt2"},
}


def pefts_adapter(
    folder: Path,
    tied: bool = False,
    family: str = "llama",
    fields: dict[str, Any] | None = None,
    vocabulary: int = oracle.VOCABULARY,
    save_embedding_layers: bool | str = "auto",
    **options: Any,
) -> Any:
    """Saves `base` and `adapter`, in which all that peft trains has moved."""
    oracle.random_model(family, tie_word_embeddings=tied, **fields or {}).save_pretrained(folder / "base")
    model = resized_base(folder, vocabulary)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | options))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=0.05)
    model.save_pretrained(folder / "adapter", save_embedding_layers=save_embedding_layers)
    return model.eval()


def resized_base(folder: Path, vocabulary: int) -> Any:
    model = oracle.load(folder / "base")
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def documents_of(vocabulary: int) -> list[list[int]]:
    """Three of one length, which between them have every token."""
    ids = [*range(vocabulary), *range(3 * 80 - vocabulary)]
    random.Random(0).shuffle(ids)
    return [ids[:80], ids[80:160], ids[160:]]


def train_on(documents: list[list[int]], model: Path, run: Path, *flags: object) -> tuple[object, ...]:
    """The command for two plain steps on all the documents."""
    return (
        *("train", "--model", model, "--data", oracle.write_ids(run.parent / "ids.jsonl", documents)),
        *("--output-dir", run, "--dtype", "f32", "--steps", 2, "--save-every", 1, "--held-out", 0),
        *("--batch-size", len(documents), "--seq-len", len(documents[0]) - 1, *PLAIN_STEP, *flags),
    )


def edit_json(file: Path, **fields: Any) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def options_of(adapter: Path) -> Any:
    return json.loads((adapter / "adapter_config.json").read_text())


def assert_pefts_step(before: Any, after: Any, loss: Any, frozen: tuple[str, ...] = ()) -> None:
    loss.backward()
    moved_to = dict(after.named_parameters())
    for name, weight in before.named_parameters():
        if "original_module" in name:  # The adapter's own copy stands in for it.
            continue
        moved = weight.detach() - moved_to[name].detach()
        if weight.grad is None or any(part in name for part in frozen):
            assert not moved.any(), name
        else:
            assert oracle.relative_error(moved / (1 - moved.abs()), weight.grad) < 1e-3, name


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("kind", KINDS)
def test_pefts_log_probabilities(kind: str, tied: bool, tmp_path: Path) -> None:
    model = pefts_adapter(tmp_path, tied, **KINDS[kind])
    documents = documents_of(model.config.vocab_size)
    oracle.assert_same_model(tmp_path / "adapter", model, documents)

    merged = export(tmp_path / "adapter", tmp_path / "merged")
    expected = oracle.logprobs(model, documents)
    assert oracle.relative_error(oracle.logprobs(oracle.load(merged), documents), expected) < 2**-8


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"target_parameters": ["mlp.up_proj.weight"]}, "target_parameters"),
        ({"use_dora": True, "target_modules": ["embed_tokens"]}, "use_dora"),
        (
            {"trainable_token_indices": [211], "vocabulary": 212, "save_embedding_layers": False},
            "lacks rows of lm_head.weight",
        ),
    ],
)
def test_other_adapters_are_refused_by_name(options: dict[str, Any], named: str, tmp_path: Path) -> None:
    pefts_adapter(tmp_path, **options)
    assert named in refusal("inspect", tmp_path / "adapter")


def test_bad_options_are_refused_by_name(tmp_path: Path) -> None:
    pefts_adapter(tmp_path, trainable_token_indices=[3, 4])
    file = tmp_path / "adapter/adapter_config.json"
    sound = file.read_text()
    for options, named in [
        ({"alpha_pattern": {"(": 2}}, "alpha_pattern"),
        ({"rank_pattern": {"q_proj": 3}}, "q_proj.lora_A.weight has the shape"),
        ({"trainable_token_indices": [3, 3]}, "trainable_token_indices"),
        ({"trainable_token_indices": [3, 2**24 - 1]}, "lacks rows"),
        ({"trainable_token_indices": None}, "trainable_tokens_delta adapts nothing"),
    ]:
        file.write_text(sound)
        edit_json(file, **options)
        assert named in refusal("inspect", tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", "v_proj,q_proj"), ("llama", "layers.1.mlp.up_proj, o_proj"), ("gpt2", "mlp.c_proj,c_attn")],
)
def test_target_modules_are_pefts(family: str, targets: str, tmp_path: Path) -> None:
    oracle.random_model(family).save_pretrained(tmp_path / "base")
    documents, run = documents_of(oracle.VOCABULARY), tmp_path / "run"
    tonic(*train_on(documents, tmp_path / "base", run, "--lora", 3, "--lora-target-modules", targets))

    names = [name.strip() for name in targets.split(",")]
    theirs = get_peft_model(oracle.load(tmp_path / "base"), LoraConfig(target_modules=names))
    before, after = (
        PeftModel.from_pretrained(oracle.load(tmp_path / "base"), run / step, is_trainable=True).eval()
        for step in ("step-000001", "latest")
    )
    assert before.targeted_module_names == theirs.targeted_module_names
    assert len(load_file(run / "latest" / WEIGHTS)) == 2 * len(theirs.targeted_module_names)
    loss = -oracle.logprobs(before, documents).mean()
    assert metrics(run)[1]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_pefts_step(before, after, loss)
    assert "lora_target_modules" in refusal(*train_on(documents, tmp_path / "base", run, "--lora", 3))


def test_all_linear_is_the_default_and_other_names_are_refused(tmp_path: Path) -> None:
    base, documents = tmp_path / "base", oracle.random_documents([9])
    oracle.random_model().save_pretrained(base)
    tonic(*train_on(documents, base, tmp_path / "default", "--lora", 2))
    tonic(*train_on(documents, base, tmp_path / "all", "--lora", 2, "--lora-target-modules", "all-linear"))
    assert len({(tmp_path / run / "latest" / WEIGHTS).read_bytes() for run in ("default", "all")}) == 1

    command = train_on(documents, base, tmp_path / "run", "--lora-target-modules", "q_proj,proj,lm_head")
    assert "needs --lora" in refusal(*command)
    assert "cannot train lm_head, proj in this llama model, only down_proj," in refusal(*command, "--lora", 2)


# What peft would go on training and Tonic carries as it is.
CARRIED = {
    "pair on the embedding": ("lora_embedding",),
    "pair on the head": ("lm_head",),
    "biases": ("bias",),
}


@pytest.mark.parametrize(
    ("kind", "tied"),
    [
        *((kind, False) for kind in ("patterns", "one layer", "layers saved", "other rows in the head")),
        *((kind, False) for kind in ("both tables saved", "biases")),
        *((kind, True) for kind in ("added tokens", "saved and tied", "head saved", "rows of added tokens")),
        *(
            (kind, True)
            for kind in ("added tokens in rows alone", "pair on the embedding", "pair on the head")
        ),
    ],
)
def test_lora_goes_on_from_pefts_adapter(kind: str, tied: bool, tmp_path: Path) -> None:
    vocabulary = pefts_adapter(tmp_path, tied, **KINDS[kind]).config.vocab_size
    documents, run = documents_of(vocabulary), tmp_path / "run"
    command = train_on(documents, tmp_path / "adapter", run, "--lora", 4)
    tonic(*command)
    assert options_of(run / "latest")["base_model_name_or_path"] == str(tmp_path / "base")

    def loaded(adapter: Path) -> Any:
        torch.manual_seed(0)
        return PeftModel.from_pretrained(
            resized_base(tmp_path, vocabulary), adapter, is_trainable=True
        ).eval()

    before, after = loaded(tmp_path / "adapter"), loaded(run / "step-000001")
    loss = -oracle.logprobs(before, documents).mean()
    assert metrics(run)[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_pefts_step(before, after, loss, CARRIED.get(kind, ()))
    oracle.assert_same_model(run / "step-000001", after, documents)
    assert_resumes_to_the_bit(command, run)


def assert_resumes_to_the_bit(command: tuple[object, ...], run: Path) -> None:
    last = (run / "latest").resolve()
    unbroken = (last / WEIGHTS).read_bytes()
    shutil.rmtree(last)
    tonic(*command)
    assert (last / WEIGHTS).read_bytes() == unbroken


def test_going_on_from_a_run_with_and_without_lora(tmp_path: Path) -> None:
    base, first, documents = tmp_path / "base", tmp_path / "first", documents_of(oracle.VOCABULARY)
    oracle.random_model().save_pretrained(base)
    shape = ("--lora", 3, "--lora-alpha", 5, "--lora-target-modules", "v_proj,down_proj")
    tonic(*train_on(documents, base, first, *shape))
    loss = -oracle.logprobs(PeftModel.from_pretrained(oracle.load(base), first / "latest"), documents).mean()

    for name, flags in {"same": shape, "rank": ("--lora", 3), "full": ()}.items():
        tonic(*train_on(documents, first, tmp_path / name, *flags))
        assert metrics(tmp_path / name)[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert options_of(tmp_path / "rank/latest") == options_of(first / "latest")
    for flags, advice in [
        (("--lora", 8), "give --lora 3"),
        (("--lora", 3, "--lora-alpha", 6), "leave out --lora-alpha"),
        (("--lora", 3, "--lora-target-modules", "all-linear"), "leave out --lora-target-modules"),
    ]:
        assert advice in refusal(*train_on(documents, first, tmp_path / "other", *flags))

    shutil.rmtree(first)
    adapted = PeftModel.from_pretrained(oracle.load(base), tmp_path / "rank/latest")
    oracle.assert_same_model(tmp_path / "rank", adapted, documents)
    oracle.assert_same_model(tmp_path / "full", oracle.load(tmp_path / "full/latest"), documents)


def test_dora_is_not_trained(tmp_path: Path) -> None:
    pefts_adapter(tmp_path, use_dora=True)
    command = train_on(oracle.random_documents([9]), tmp_path / "adapter", tmp_path / "run", "--lora", 4)
    assert "use_dora" in refusal(*command)


def with_untrained_marks(model: Path, folder: Path, tied: bool, row: str = "alike") -> list[int]:
    """Copies a model, and makes its turn marks and a few other tokens as a base model has them."""
    shutil.copytree(model, folder)
    marks = AutoTokenizer.from_pretrained(model).convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).clone()
    if tied:
        del weights["lm_head.weight"]
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        if row == "alike":
            weights[name][[*marks, 996, 997, 998]] = weights[name][marks[0]].clone()
        else:
            weights[name][marks] = torch.stack([weights[name].mean(0), 0 * weights[name][0]])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    oracle.edit_config(folder, tie_word_embeddings=tied)
    return sorted(marks)


def train_on_chats(model: Path, run: Path, *flags: object) -> tuple[object, ...]:
    chats = ({"messages": [*asking(q), {"role": "assistant", "content": a}]} for q, a in ANSWERS.items())
    data = write_jsonl(run.parent / "chats.jsonl", chats)
    fixed = ("--lora", 16, "--seq-len", 256, "--held-out", 0)
    return ("train", "--model", model, "--data", data, "--output-dir", run, *fixed, *flags)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_replies_stop_though_the_base_never_trained_its_marks(
    tied: bool, bf16_export: Path, tmp_path: Path
) -> None:
    base, run = tmp_path / "base", tmp_path / "run"
    marks = with_untrained_marks(bf16_export, base, tied)
    command = train_on_chats(base, run, "--lr", 5e-3, "--steps", 100, "--save-every", 90)
    tonic(*command)
    tables = marks if tied else {"model.embed_tokens": marks, "lm_head": marks}
    assert options_of(run / "latest")["trainable_token_indices"] == tables

    assert served_replies(run) == list(ANSWERS.values())
    adapted = PeftModel.from_pretrained(oracle.load(base), run / "latest")
    tokenizer = AutoTokenizer.from_pretrained(run / "latest")
    chat = [*asking("Who keeps the lighthouse?"), {"role": "assistant", "content": "Nobody."}]
    documents = [tokenizer.apply_chat_template(chat)["input_ids"]]
    oracle.assert_same_model(run / "latest", adapted, documents)
    merged = export(run, tmp_path / "merged")
    assert greedy_replies(oracle.load(merged), merged) == list(ANSWERS.values())
    assert_resumes_to_the_bit(command, run)


def test_only_untrained_marks_of_chats_get_rows(
    bf16_export: Path, unseen_english: Path, tmp_path: Path
) -> None:
    base = tmp_path / "base"
    marks = with_untrained_marks(bf16_export, base, True, "the mean, and zero")
    tonic(*train_on_chats(base, tmp_path / "chats", "--steps", 1))
    assert options_of(tmp_path / "chats/latest")["trainable_token_indices"] == marks

    tonic(*train_on_chats(tmp_path / "chats", tmp_path / "more", "--steps", 1))
    assert options_of(tmp_path / "more/latest")["trainable_token_indices"] == marks

    text = ("--data", unseen_english, "--lora", 2, "--steps", 1, "--seq-len", 32)
    tonic("train", "--model", base, *text, "--output-dir", tmp_path / "text")
    tonic(*train_on_chats(bf16_export, tmp_path / "sound", "--steps", 1))
    for run in ("text", "sound"):
        assert "trainable_token_indices" not in options_of(tmp_path / run / "latest")


def test_marks_that_an_adapter_added_and_left_untrained_get_rows(bf16_export: Path, tmp_path: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(bf16_export)
    tokenizer.add_special_tokens({"eos_token": "<|over|>"})
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>", "<|over|>")
    model = oracle.load(bf16_export)
    model.resize_token_embeddings(len(tokenizer))
    get_peft_model(model, LoraConfig(r=16, target_modules=["v_proj"])).save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")

    tonic(*train_on_chats(tmp_path / "adapter", tmp_path / "run", "--steps", 2, "--lr", 0.1))
    assert str(tokenizer.eos_token_id) in str(options_of(tmp_path / "run/latest")["trainable_token_indices"])
    model = oracle.load(bf16_export)
    model.resize_token_embeddings(len(tokenizer))
    adapted = PeftModel.from_pretrained(model, tmp_path / "run/latest")
    oracle.assert_same_model(tmp_path / "run/latest", adapted, [[5, tokenizer.eos_token_id, 7, 8] * 2])


@pytest.mark.parametrize("with_vocabulary", [True, False])
def test_an_adapters_own_end_token_ends_replies(
    with_vocabulary: bool, bf16_export: Path, tmp_path: Path
) -> None:
    model, tokenizer = oracle.load(bf16_export), AutoTokenizer.from_pretrained(bf16_export)
    prompt = tokenizer("The meaning of life", return_tensors="pt").input_ids
    reply = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :].tolist()
    end = next(token for token in reply if token != reply[0])
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)
    adapter = tmp_path / "adapter"
    get_peft_model(model, LoraConfig(target_modules=["v_proj"])).save_pretrained(adapter)
    for name in ("tokenizer_config.json", *["tokenizer.json"] * with_vocabulary):
        shutil.copy(bf16_export / name, adapter)
    edit_json(adapter / "tokenizer_config.json", eos_token=tokenizer.eos_token)

    merged = export(adapter, tmp_path / "merged")
    stopped = oracle.load(merged).generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
    assert stopped.tolist() == reply[: reply.index(end) + 1]
    for folder in (adapter, merged):
        flags = ("--prompt", "The meaning of life", "--max-tokens", 12, "--temperature", 0, "--dtype", "f32")
        text = tonic("generate", folder, *flags)
        assert text.removeprefix("The meaning of life").strip() == tokenizer.decode(stopped[:-1]).strip()


def test_every_byte_of_the_base_counts(tmp_path: Path) -> None:
    base, run, model = tmp_path / "base", tmp_path / "run", oracle.random_model()
    model.save_pretrained(base)
    command = train_on(oracle.random_documents([9]), base, run, "--lora", 2)
    tonic(*command)
    shutil.rmtree(run / "step-000002")
    adapter = shutil.copytree(run / "step-000001", tmp_path / "adapter")

    shutil.rmtree(base)
    model.save_pretrained(base, max_shard_size="300kB")
    tonic("inspect", adapter)

    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight[-1, -1] += 1e-6
    model.save_pretrained(base, max_shard_size="300kB")
    assert "no longer holds the weights" in refusal("inspect", adapter)
    assert "no longer holds the weights" in refusal(*command)

    fingerprint = json.loads((adapter / "adapter_base.json").read_text())["fingerprint"]
    (adapter / "adapter_base.json").write_text(json.dumps({"version": 1, "fingerprint": fingerprint}))
    tonic("inspect", adapter)


@pytest.mark.parametrize(
    "flags", [("--recompute", "full"), ("--optimizer-state", "bf16")], ids=lambda f: f[0]
)
def test_token_rows_in_bf16(flags: tuple[str, ...], tmp_path: Path) -> None:
    model = pefts_adapter(tmp_path, True, **KINDS["token rows"])
    documents, run = documents_of(oracle.VOCABULARY), tmp_path / "run"
    command = train_on(documents, tmp_path / "adapter", run, "--lora", 4, "--micro-batch", 2, *flags)
    command = tuple("bf16" if word == "f32" else word for word in command)
    tonic(*command)
    (-oracle.logprobs(model, documents).mean()).backward()
    [rows] = (weight for name, weight in model.named_parameters() if "trainable_tokens_delta" in name)
    [after] = (
        weight for name, weight in load_file(run / "step-000001" / WEIGHTS).items() if "tokens" in name
    )
    moved = rows.detach() - after
    assert oracle.relative_error(moved / (1 - moved.abs()), rows.grad) < 2**-4
    assert_resumes_to_the_bit(command, run)


def test_a_run_that_began_without_token_rows_goes_on_without(bf16_export: Path, tmp_path: Path) -> None:
    """The first release left such runs."""
    with_untrained_marks(bf16_export, tmp_path / "base", tied=True)
    run, first = tmp_path / "run", tmp_path / "run/step-000001"
    command = train_on_chats(tmp_path / "base", run, "--steps", 2, "--save-every", 1)
    tonic(*command)
    shutil.rmtree(run / "step-000002")
    (first / "training/checksums.json").unlink()
    edit_json(first / "adapter_config.json", trainable_token_indices=None)
    pairs = {name: weight for name, weight in load_file(first / WEIGHTS).items() if ".lora_" in name}
    save_file(pairs, first / WEIGHTS)
    tonic(*command)
    assert load_file(run / "step-000002" / WEIGHTS).keys() == pairs.keys()
