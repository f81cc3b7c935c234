"""`tonic push`, against a mock that huggingface_hub also uploads to and downloads from."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
from huggingface_hub import HfApi, ModelCard, constants
from safetensors.torch import load, load_file, save_file

from harness import ROOT, TONIC, attempt, export, metrics, refusal, tonic
from mock_hub import TOKEN
from writable_hub import Files, Repo, State, writable_hub


@pytest.fixture
def hub(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Iterator[State]:
    with writable_hub() as state:
        settings = {
            "HF_ENDPOINT": state.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": tmp_path / "home",
            "HF_HUB_CACHE": tmp_path / "cache",
            "HF_HUB_OFFLINE": 0,
            "no_proxy": "127.0.0.1",
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        yield state
    assert state.misplaced_tokens == 0


def contents(folder: Path) -> Files:
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def pushed(hub: State, name: str, kind: str = "model", branch: str = "main") -> Files:
    files = hub.repos[kind, name].files(branch)
    return {path: file for path, file in files.items() if path != ".gitattributes"}


def assert_no_paths(files: Files, *folders: Path) -> None:
    assert not [(name, folder) for name, file in files.items() for folder in folders if bytes(folder) in file]


@pytest.mark.parametrize("shard_size", ["5GB", "200kB"])
def test_it_uploads_what_the_official_client_does(
    shard_size: str, hub: State, trained_run: Path, tmp_path: Path
) -> None:
    """The one file goes in parts, and the shards go whole."""
    folder = export(trained_run, tmp_path / "model", "--max-shard-size", shard_size)
    api = HfApi(endpoint=hub.url, token=TOKEN)
    api.create_repo("me/theirs", private=True)
    api.upload_folder(repo_id="me/theirs", folder_path=folder)
    theirs = hub.requests.copy()
    hub.objects.clear()
    hub.requests.clear()

    assert "(private)" in tonic("push", folder, "me/ours")
    assert pushed(hub, "me/ours") == pushed(hub, "me/theirs") == contents(folder)
    assert hub.repos["model", "me/ours"].private
    assert hub.requests["put_part" if shard_size == "5GB" else "put"] > 1
    for action in ("put", "put_part", "join", "verify", "commit"):
        assert hub.requests[action] == theirs[action]

    snapshot = Path(api.snapshot_download("me/ours", cache_dir=tmp_path / "theirs"))
    assert contents(folder).items() <= contents(snapshot).items()
    asking = ("--prompt", "The", "--max-tokens", 8, "--temperature", 0)
    assert tonic("generate", "me/ours", *asking) == tonic("generate", folder, *asking)


def test_what_is_there_is_not_sent_again(hub: State, bf16_export: Path, tmp_path: Path) -> None:
    folder = shutil.copytree(bf16_export, tmp_path / "model")
    tonic("push", folder, "me/model")
    hub.requests.clear()
    assert tonic("push", folder, "me/model").startswith("Up to date")
    assert hub.requests["commit"] == 0

    (folder / "README.md").write_text("Mine")
    assert tonic("push", folder, "me/model").startswith("Pushed 1 of")
    tonic("push", folder, "me/copy@try/this")
    assert hub.requests["put_part"] == 0
    assert pushed(hub, "me/model") == pushed(hub, "me/copy", branch="try/this") == contents(folder)
    assert pushed(hub, "me/copy") == {}


def test_old_weights_go_and_other_files_stay(hub: State, bf16_export: Path, tmp_path: Path) -> None:
    tonic("push", bf16_export, "me/model")
    others = dict.fromkeys(["notes/model.safetensors", "model-q4.safetensors", "LICENSE"], b"kept")
    hub.repos["model", "me/model"].files().update(others)
    folder = export(bf16_export, tmp_path / "shards", "--max-shard-size", "200kB")
    expected = contents(folder) | others
    for name in (".env", "chats.jsonl"):
        (folder / name).write_text("secret")
    assert "Left out: .env, chats.jsonl" in attempt("push", folder, "me/model").stderr
    assert pushed(hub, "me/model") == expected


def test_a_template_for_tools_goes_and_comes_back(hub: State, bf16_export: Path, tmp_path: Path) -> None:
    folder = shutil.copytree(bf16_export, tmp_path / "model")
    name = "additional_chat_templates/tool_use.jinja"
    (folder / name).parent.mkdir()
    (folder / name).write_text("{{ tools }}")
    tonic("push", folder, "me/model")
    assert Path(tonic("pull", "me/model").strip(), name).read_text() == "{{ tools }}"
    tonic("push", bf16_export, "me/model")
    assert pushed(hub, "me/model") == contents(bf16_export)


def test_passing_failures_are_retried(hub: State, bf16_export: Path) -> None:
    hub.faults = {"create": [429], "put_part": [0, 503], "commit": [500]}
    result = attempt("push", bf16_export, "me/model")
    assert pushed(hub, "me/model") == contents(bf16_export)
    assert not any(hub.faults.values())
    assert TOKEN not in result.stdout + result.stderr


def test_a_failed_push_changes_nothing_and_resumes(hub: State, bf16_export: Path) -> None:
    hub.faults = {"commit": [403]}
    result = attempt("push", bf16_export, "me/model")
    assert result.returncode == 1
    assert '403: "Out of order"; check that HF_TOKEN may write' in result.stderr
    assert pushed(hub, "me/model") == {}
    hub.requests.clear()
    tonic("push", bf16_export, "me/model")
    assert hub.requests["put_part"] == 0
    assert pushed(hub, "me/model") == contents(bf16_export)


def test_nothing_is_public_unless_asked(hub: State, bf16_export: Path, fp8_export: Path) -> None:
    assert "(public)" in tonic("push", bf16_export, "me/model", "--public")
    assert not hub.repos["model", "me/model"].private
    assert "pass --public" in refusal("push", fp8_export, "me/model")
    assert pushed(hub, "me/model") == contents(bf16_export)


def test_a_run_gets_a_card_and_keeps_its_optimizer(hub: State, trained_run: Path) -> None:
    assert "## Training" in tonic("push", trained_run, "me/run", "--dry-run")
    assert not hub.requests
    tonic("push", trained_run, "me/run")
    files = pushed(hub, "me/run")
    card = ModelCard(files.pop("README.md").decode())
    assert files == {name: file for name, file in contents(trained_run / "latest").items() if "/" not in name}
    assert card.data.library_name == "transformers"
    assert f"{metrics(trained_run)[-1]['held_out_loss']:.4f}" in card.text
    assert "| `english.jsonl` | 100.0% |" in card.text


def test_a_card_names_the_run_that_was_the_base(
    trained_run: Path, unseen_english: Path, tmp_path: Path
) -> None:
    tonic("train", "--model", trained_run, "--data", unseen_english, "--steps", 1, "--output-dir", tmp_path)
    assert f"made from `{trained_run.name}`" in tonic("push", tmp_path, "me/tuned", "--dry-run")


def test_an_adapter_comes_back_with_its_base(
    hub: State, bf16_export: Path, unseen_english: Path, tmp_path: Path
) -> None:
    tonic("push", bf16_export, "me/base")
    data = shutil.copy(unseen_english, tmp_path / "a`|<b>.jsonl")
    run = tmp_path / "run"
    tonic("train", "--model", "me/base", "--lora", 2, "--data", data, "--steps", 2, "--output-dir", run)
    assert "holds something else" in refusal("push", run, "me/base")
    tonic("push", run, "me/adapter")
    card = ModelCard(pushed(hub, "me/adapter")["README.md"].decode())
    assert (card.data.library_name, card.data.base_model) == ("peft", "me/base")
    assert "| `a??<b>.jsonl` |" in card.text
    scoring = ("--data", data, "--limit", 5, "--logprobs")
    assert (
        tonic("eval", "me/adapter", *scoring)
        == tonic("eval", run, *scoring)
        != tonic("eval", "me/base", *scoring)
    )


def test_an_adapter_of_a_local_base_names_no_path(
    hub: State, trained_run: Path, unseen_english: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    run = tmp_path / "run"
    tonic(
        "train",
        "--model",
        trained_run,
        "--lora",
        2,
        "--data",
        unseen_english,
        "--steps",
        1,
        "--output-dir",
        run,
    )
    before = contents(run)
    tonic("push", run, "me/adapter")
    files = pushed(hub, "me/adapter")
    assert_no_paths(files, tmp_path.parent)
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == trained_run.name
    assert contents(run) == before

    monkeypatch.chdir(trained_run.parent)
    scoring = ("--data", unseen_english, "--limit", 2, "--logprobs")
    assert tonic("eval", "me/adapter", *scoring) == tonic("eval", run, *scoring)


def test_a_base_from_the_cache_goes_by_its_id(
    hub: State, bf16_export: Path, unseen_english: Path, tmp_path: Path
) -> None:
    tonic("push", bf16_export, "me/base")
    base, run = tonic("pull", "me/base").strip(), tmp_path / "run"
    tonic("train", "--model", base, "--lora", 2, "--data", unseen_english, "--steps", 1, "--output-dir", run)
    tonic("push", run, "me/adapter")
    assert (
        json.loads(pushed(hub, "me/adapter")["adapter_config.json"])["base_model_name_or_path"] == "me/base"
    )


def test_paths_that_other_tools_wrote_stay_here(
    hub: State, bf16_export: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret/base").mkdir(parents=True)
    folder = shutil.copytree(bf16_export, tmp_path / "model")
    fields = {  # As written, and as published.
        "_name_or_path": ("/mnt/secret client/base/", "base"),
        "name_or_path": ("secret/base", "base"),
        "teacher_name_or_path": ("Qwen/Qwen3-8B",) * 2,
        "vocab_file": ("../secret/v2/vocab.json", "vocab.json"),
        "cache_dir": ("C:\\Users\\secret\\cache", "cache"),
        "notes": ({"sources": ["~/secret/a.txt", "/home/ada"]}, {"sources": ["a.txt", "~"]}),
        "command": ("train --data=/secret/a.txt /no_think 1/2", "train --data=a.txt /no_think 1/2"),
        "paper": ("https://example.com/a/b",) * 2,
        "mask_token": ("/a/b",) * 2,
    }
    written, published = ({key: pair[side] for key, pair in fields.items()} for side in range(2))
    names = ["config.json", "generation_config.json", "tokenizer_config.json"]
    settings = {name: json.loads((folder / name).read_text()) for name in names}
    for name in names:
        (folder / name).write_text(json.dumps(settings[name] | {"training": written}))
    tensors = load_file(bf16_export / "model.safetensors")
    save_file(
        tensors, folder / "model.safetensors", {"format": "pt", "run": json.dumps({"out": "/secret/run"})}
    )
    card = "From [{}](x), on `{}`. POST to /v1/chat/completions."
    (folder / "README.md").write_text(card.format(written["_name_or_path"], "/home/ada/secret/a.txt"))
    before = contents(folder)

    assert "The path /secret/run is published as run" in attempt("push", folder, "me/model").stderr
    files = pushed(hub, "me/model")
    assert not [name for name, file in files.items() if b"secret" in file and name != "tokenizer.json"]
    for name in names:
        assert json.loads(files[name]) == settings[name] | {"training": published}
    assert files["README.md"].decode() == card.format("base", "a.txt")
    assert files["tokenizer.json"] == before["tokenizer.json"]
    arrived = load(files["model.safetensors"])
    assert all(arrived[name].equal(tensor) for name, tensor in tensors.items())
    assert contents(folder) == before
    assert tonic("push", folder, "me/model").startswith("Up to date")


def test_the_owners_card_stays(
    hub: State, trained_run: Path, bf16_export: Path, fp8_export: Path, tmp_path: Path
) -> None:
    def card() -> bytes:
        return pushed(hub, "me/model")["README.md"]

    def write_on_the_hub(text: bytes) -> None:
        hub.repos["model", "me/model"].files()["README.md"] = text

    hub.after_verify = lambda: write_on_the_hub(b"Written during the upload")
    tonic("push", bf16_export, "me/model")
    assert card() == b"Written during the upload"
    hub.after_verify = lambda: None

    write_on_the_hub((bf16_export / "README.md").read_bytes())
    tonic("push", fp8_export, "me/model")
    assert card() == (fp8_export / "README.md").read_bytes()

    for edited in (card().replace(b"parameters", b"weights"), card() + b"More", b""):
        write_on_the_hub(edited)
        for folder in (trained_run, bf16_export):  # One has no card, and the other Tonic's.
            assert "Kept the repository's own README.md" in attempt("push", folder, "me/model").stderr
            assert pushed(hub, "me/model")["config.json"] != (fp8_export / "config.json").read_bytes()
            assert card() == edited

    folder = shutil.copytree(bf16_export, tmp_path / "model")
    (folder / "README.md").write_bytes(b"Edited here. " + (folder / "README.md").read_bytes())
    tonic("push", folder, "me/model")
    assert card() == (folder / "README.md").read_bytes()


def test_kernels_go_to_the_branch_of_their_version(hub: State) -> None:
    folder = TONIC.parents[1] / "hf-kernels"
    other_variant = {"build/torch-xpu/__init__.py": b"kept"}
    hub.repos["kernel", "me/tonic-ops"] = repo = Repo(private=True)
    repo.files().update({"build/torch-cpu/old.py": b"stale", **other_variant})
    tonic("push", folder, "me/tonic-ops")
    files = pushed(hub, "me/tonic-ops", "kernel", "v1")
    assert files == pushed(hub, "me/tonic-ops", "kernel")
    assert_no_paths(files, ROOT)
    assert ModelCard(files.pop("README.md").decode()).data.library_name == "kernels"
    built = {name: file for name, file in contents(folder).items() if "__pycache__" not in name}
    assert files == built | other_variant


def test_refusals(hub: State, bf16_export: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    assert "OWNER/NAME" in refusal("push", bf16_export, "model")
    assert "there is no folder" in refusal("push", tmp_path / "absent", "me/model")
    cut = shutil.copytree(bf16_export, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((cut / "model.safetensors").read_bytes()[:-1])
    assert "model.safetensors" in refusal("push", cut, "me/model")
    monkeypatch.delenv("HF_TOKEN")
    assert "set HF_TOKEN" in refusal("push", bf16_export, "me/model")
    assert not hub.requests

    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    message = refusal("push", bf16_export, "me/model")
    assert "the Hub refuses HF_TOKEN" in message
    assert "hf_wrong" not in message
