"""Data sets streamed from a mock Hub are the same data as their files on a disk."""

import base64
import gzip
import random
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from data_files import documents, rows, write_records
from harness import MICRO, attempt, metrics, refusal, tonic
from mock_hub import TOKEN, Server, mock_hub

OSCAR = "oscar-corpus/colossal-oscar-1.0"
MC4_LANGUAGES = ["bg-Latn", "de", "haw"]


@pytest.fixture(scope="module")
def datasets(passages: list[str], tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Folders with the layouts and the fields of OSCAR, FineWeb-Edu and C4."""
    root = tmp_path_factory.mktemp("datasets")
    unused = iter(passages)

    def write(name: str, field: str, **others: object) -> None:
        write_records(root / name, [{field: next(unused), **others} for _ in range(120)])

    for snapshot in ["05-06-23", "2023-23"]:
        for language, part in [("de", "_part_1"), ("de", "_part_2"), ("en", "_part_1"), ("fr", "")]:
            folder = f"{OSCAR}/{snapshot}/{language}_meta"
            metadata = {"identification": {"label": language, "prob": 0.9}, "quality_warnings": None}
            headers = {"warc-date": "2023"}
            write(
                f"{folder}/{language}_meta{part}.jsonl.zst",
                "content",
                warc_headers=headers,
                metadata=metadata,
            )
            (root / folder / "checksum.sha256").write_text("0" * 64)
    (root / OSCAR / "README.md").write_text("# OSCAR")
    for name in ["sample/10BT/000_00000", "sample/10BT/001_00000", "data/CC-MAIN-2024-10/000_00000"]:
        write(f"HuggingFaceFW/fineweb-edu/{name}.parquet", "text", id="<urn>", language="en", score=3.5)
    for name in [
        "en/c4-train.00000-of-01024",
        "en/c4-validation.00000-of-00008",
        "en.noclean/c4-train.00000-of-07168",
        *(f"multilingual/c4-{name}.tfrecord-00000-of-00001" for name in [*MC4_LANGUAGES, "de-validation"]),
    ]:
        write(f"allenai/c4/{name}.json.gz", "text", timestamp="2019", url="about:blank")
    write("allenai/c4@parquet/en/train/0000.parquet", "text")
    return root


@pytest.fixture
def hub(datasets: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Server]:
    with mock_hub(datasets) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ["HF_HUB_OFFLINE", "HF_ASSETS_CACHE", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN"]:
            monkeypatch.delenv(name, raising=False)
        yield server


def test_oscar_trains_to_the_weights_of_its_local_files(hub: Server, datasets: Path, tmp_path: Path) -> None:
    def weights(source: object, run: Path) -> bytes:
        tonic("train", "--config", MICRO, "--data", source, "--steps", 4, "--output-dir", run)
        return (run / "latest/model.safetensors").read_bytes()

    assert weights("oscar", tmp_path / "streamed") == weights(datasets / OSCAR, tmp_path / "local")
    assert hub.events["page"] > 2
    assert hub.events["429"] == hub.store.events["drop"] == 2
    assert hub.store.events["token"] == 0


def test_names_and_addresses_choose_the_right_files(hub: Server, datasets: Path, bf16_export: Path) -> None:
    for source, local in {
        "oscar:fr,de": f"{OSCAR}/*/{{de,fr}}_meta",
        "fineweb-edu": "HuggingFaceFW/fineweb-edu/sample",
        "c4": "allenai/c4/en/*train*",
        "c4:en.noclean": "allenai/c4/en.noclean",
        "c4:multilingual": f"allenai/c4/multilingual/c4-{{{','.join(MC4_LANGUAGES)}}}.*",
        "c4:de,haw": "allenai/c4/multilingual/c4-{de,haw}.*",
        "hf://datasets/allenai/c4@~parquet": "allenai/c4@parquet",
        "hf://datasets/allenai/c4@~parquet/en/train/*.parquet": "allenai/c4@parquet",
        "hf://datasets/allenai/c4@refs/convert/parquet/en/train": "allenai/c4@parquet",
        "hf://datasets/allenai/c4@refs%2Fconvert%2Fparquet/en": "allenai/c4@parquet",
        f"hf://datasets/{OSCAR}": OSCAR,
        f"hf://datasets/{OSCAR}@main/2023-23/en_meta/": f"{OSCAR}/2023-23/en_meta",
        "hf://datasets/allenai/c4/en.noclean": "allenai/c4/en.noclean",
        "hf://datasets/allenai/c4/en/c4-validation.00000-of-00008.json.gz": "allenai/c4/en/*validation*",
    }.items():
        assert documents(bf16_export, source) == documents(bf16_export, datasets / local), source
    scores = [
        tonic("eval", bf16_export, "--data", source, "--limit", 3)
        for source in ("c4", datasets / "allenai/c4/en/*train*")
    ]
    assert scores[0] == scores[1]


def test_refusals_say_what_to_do(hub: Server, bf16_export: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    def error(source: str) -> str:
        return refusal("data", bf16_export, "--data", source)

    assert "no such data set" in error("hf://datasets/nobody/nothing")
    assert "no such branch" in error("c4@v2")
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    stderr = attempt("data", bf16_export, "--data", "oscar").stderr
    assert f'cannot get {OSCAR}: the Hub refuses HF_TOKEN: "Invalid credentials' in stderr
    monkeypatch.delenv("HF_TOKEN")
    assert f"accept its terms at {hub.url}/datasets/{OSCAR} and set HF_TOKEN" in error("oscar")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert "no file that matches **/ger_meta" in error("oscar:de,ger")


def test_an_expired_token_stops_neither_public_nor_cached_data(
    hub: Server, bf16_export: Path, tmp_path: Path
) -> None:
    words = ("data", bf16_export, "--data", "c4:multilingual")
    expected = tonic(*words)
    hub.token = "hf_another"
    cached = attempt(*words)
    assert (cached.returncode, cached.stdout) == (0, expected)
    assert re.search("refuses HF_TOKEN.*using the cached list", cached.stderr)

    shutil.rmtree(tmp_path / "home")
    hub.is_gated = False
    public = attempt(*words)
    assert (public.returncode, public.stdout) == (0, expected)
    assert public.stderr.count("going on without it") == 1


@pytest.fixture(scope="module")
def large_file(datasets: Path) -> Path:
    """Five blocks."""
    noise = random.Random(0)
    records = [
        {"n": [base64.b64encode(noise.randbytes(9000)).decode()], "text": f"Item {n}"} for n in range(1000)
    ]
    return write_records(datasets / "mock/large/data.jsonl.zst", records)


def test_a_redirect_is_used_until_it_expires_and_a_renewed_token_is_read(
    hub: Server, large_file: Path, bf16_export: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def log_in(token: str) -> None:
        hub.token = hub.store.signature = token
        (tmp_path / "token").write_text(token)

    log_in("hf_old")
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "token"))
    hub.store.events["request"] = 100  # Past the connections that it drops.
    hub.store.before_download = lambda offset: log_in("hf_new") if offset >= 2**22 else None
    streamed = rows(bf16_export, 20, 64, "--data", "hf://datasets/mock/large")
    assert streamed == rows(bf16_export, 20, 64, "--data", large_file)
    assert hub.store.events["bytes"] == large_file.stat().st_size
    assert hub.store.events["403"] == 1
    assert hub.events["resolve"] == 3  # For the commit, the file's address, and its address again.


def test_a_large_file_streams_through_a_bounded_cache(
    hub: Server, large_file: Path, bf16_export: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    source, expected = "hf://datasets/mock/large", rows(bf16_export, 20, 64, "--data", large_file)

    def cached_bytes() -> int:
        return sum(path.stat().st_size for path in (tmp_path / "home").rglob("*") if path.is_file())

    tonic("data", bf16_export, "--data", source, "--limit", 1)
    assert hub.store.events["bytes"] < large_file.stat().st_size / 2
    assert rows(bf16_export, 20, 64, "--data", source, "--data-cache", 0.005) == expected
    assert 0 < cached_bytes() <= 0.005 * 2**30 < large_file.stat().st_size

    assert rows(bf16_export, 20, 64, "--data", source) == expected
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    requests = hub.events["request"]
    assert rows(bf16_export, 20, 64, "--data", source) == expected
    assert hub.events["request"] == requests


def test_cached_data_serves_with_a_warning_when_the_hub_does_not(hub: Server, bf16_export: Path) -> None:
    words = ("data", bf16_export, "--data", "oscar", "--limit", 2)
    expected = tonic(*words)
    hub.commit = "a captive portal's answer"
    result = attempt(*words)
    assert (result.returncode, result.stdout) == (0, expected)
    assert "using the cached list" in result.stderr


def test_a_run_that_meets_a_broken_record_saves_and_resumes_exactly(
    hub: Server, datasets: Path, bf16_export: Path, tmp_path: Path
) -> None:
    """Records this short fill a window with few tokens, so the run soon reaches the second."""
    lines = [f'{{"input_ids": [{n % 251}, {n % 241}]}}\n' for n in range(140_000)]
    lines[130_000] = '{"input_ids": [1,\n'
    local = datasets / "mock/broken/data.jsonl.gz"
    local.parent.mkdir(parents=True)
    local.write_bytes(gzip.compress("".join(lines).encode(), 1))
    config = tmp_path / "speck.yaml"
    config.write_text("preset: tiny\nmodel: {hidden_size: 32, intermediate_size: 32, num_hidden_layers: 1}\n")
    flags: list[object] = ["--config", config, "--tokenizer", bf16_export]
    flags += ["--batch-size", 64, "--seq-len", 128, "--steps", 18]
    streamed = ["train", *flags, "--data", "hf://datasets/mock/broken", "--output-dir", tmp_path / "streamed"]

    stopped = attempt(*streamed)
    assert stopped.returncode == 1
    assert "hf://datasets/mock/broken/data.jsonl.gz, line 130001: the record is not valid" in stopped.stderr
    assert 0 < len(metrics(tmp_path / "streamed")) < 18

    shutil.rmtree(tmp_path / "home")
    hub.commit = "b" * 40
    assert "Resuming" in attempt(*streamed, "--skip-bad-records").stderr
    tonic("train", *flags, "--data", local, "--skip-bad-records", "--output-dir", tmp_path / "local")
    weights = [(tmp_path / run / "latest/model.safetensors").read_bytes() for run in ("streamed", "local")]
    assert weights[0] == weights[1]

    local.write_bytes(gzip.compress("".join(lines[1:]).encode(), 1))
    hub.commit = "c" * 40
    assert "whose data or tokenizer differs" in refusal(*streamed, "--skip-bad-records")
