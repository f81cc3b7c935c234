"""Files that other programs wrote give the tokens that `tokenizers` and transformers give."""

import json
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from data_files import FORMATS, documents, rows, write_records
from harness import attempt, parse_lines, refusal, tonic

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Name a river."},
    {"role": "assistant", "content": "The Nile."},
    {"role": "user", "content": "The Nile."},
    {"role": "assistant", "content": "Sí, el Nilo 😀"},
]


@pytest.fixture(scope="module")
def texts(passages: list[str]) -> list[str]:
    return [text.strip() for text in passages[:250]] + ['a "quoted" back\\slash, a\ttab and 😀']


@pytest.mark.parametrize("extension", FORMATS)
def test_every_format_gives_the_same_tokens(
    extension: str, texts: list[str], bf16_export: Path, tmp_path: Path
) -> None:
    records = [{"id": str(number), "text": text, "score": 0.5} for number, text in enumerate(texts)]
    data = write_records(tmp_path / f"data.{extension}", records)
    reference = Tokenizer.from_file(str(bf16_export / "tokenizer.json"))
    end = reference.token_to_id("<|endoftext|>")
    expected = [[*reference.encode(text).ids, end] for text in texts]
    assert [document["ids"] for document in documents(bf16_export, data)] == expected

    plain = write_records(tmp_path / "plain.jsonl", records)
    assert rows(bf16_export, 50, 64, "--data", data) == rows(bf16_export, 50, 64, "--data", plain)
    score = json.loads(tonic("eval", bf16_export, "--data", data, "--limit", 3, "--json"))
    assert score["tokens"] == sum(len(ids) - 1 for ids in expected[:3])


def test_parquet_types_and_codecs(bf16_export: Path, tmp_path: Path) -> None:
    texts, path = ["one", "two\nlines", "one"], tmp_path / "data.parquet"
    expected = documents(
        bf16_export, write_records(tmp_path / "data.jsonl", [{"text": text} for text in texts])
    )
    coded = pyarrow.dictionary(pyarrow.int8(), pyarrow.string())
    for kind, codec in [(pyarrow.large_string(), "zstd"), (coded, "gzip"), (pyarrow.string_view(), "none")]:
        table = pyarrow.table({"meta": [{"a": 1, "b": "x"}] * 3, "story": pyarrow.array(texts, kind)})
        pyarrow.parquet.write_table(table, path, compression=codec)
        assert documents(bf16_export, path) == expected
    for kind in [pyarrow.list_(pyarrow.uint16()), pyarrow.large_list(pyarrow.int64())]:
        ids = pyarrow.array([document["ids"] for document in expected], kind)
        pyarrow.parquet.write_table(pyarrow.table({"input_ids": ids}), path)
        assert documents(bf16_export, path) == expected


def test_broken_files_are_named(texts: list[str], bf16_export: Path, tmp_path: Path) -> None:
    def error(path: Path) -> str:
        return refusal("eval", bf16_export, "--data", path)

    records = [{"text": text} for text in texts]
    holed = write_records(tmp_path / "holed.parquet", [*records[:149], {"text": None}, *records[149:]])
    assert 'holed.parquet, row 150: the record has no "text"' in error(holed)
    skipping = attempt("data", bf16_export, "--data", holed, "--all", "--json", "--skip-bad-records")
    assert len(parse_lines(skipping.stdout)) == len(texts)
    assert "holed.parquet, row 150" in skipping.stderr

    assert "add --columns question=q,answer=a" in error(
        write_records(tmp_path / "pairs.parquet", [{"q": "x", "a": "y"}])
    )
    for extension, cause in [("parquet", "cannot be read as Parquet"), ("jsonl.zst", "cut short")]:
        path = write_records(tmp_path / f"short.{extension}", records)
        path.write_bytes(path.read_bytes()[:-20])
        assert str(path) in error(path)
        assert cause in error(path)


def test_six_formats_mix_by_their_weights_in_tokens(bf16_export: Path, tmp_path: Path) -> None:
    """Each source repeats a digit of its own, in documents of its own length and number."""
    weights, flags = [5, 1, 3, 8, 2, 1], []
    for digit, extension in enumerate(FORMATS):
        records = [{"text": "\n".join(str(digit) * 3 ** (digit + 1))}] * (70 - 13 * digit)
        flags += ["--data", write_records(tmp_path / f"{digit}.{extension}", records)]
    reference = Tokenizer.from_file(str(bf16_export / "tokenizer.json"))
    counts: Counter[str] = Counter()
    for row in rows(bf16_export, 2000, 64, *flags, "--weights", ",".join(map(str, weights))):
        tokens = [token for excerpt in row for token in (*excerpt["tokens"], excerpt["targets"][-1])]
        counts[reference.decode(tokens).strip()[:1]] += len(tokens) - len(row)
    for digit, weight in enumerate(weights):
        assert counts[str(digit)] / counts.total() == pytest.approx(weight / sum(weights), rel=0.01)


@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
def test_a_chat_is_scored_on_its_answers(extension: str, bf16_export: Path, tmp_path: Path) -> None:
    data = write_records(tmp_path / f"chat.{extension}", [{"prompt": "unused", "messages": CHAT}])
    reference = AutoTokenizer.from_pretrained(bf16_export)
    [line] = parse_lines(tonic("eval", bf16_export, "--data", data, "--logprobs"))
    assert line["ids"] == reference.apply_chat_template(CHAT, return_dict=False)
    trained = [index for index, flag in enumerate(line["trained"]) if flag]
    assert (
        reference.decode([line["ids"][i] for i in trained]) == "The Nile.<|im_end|>Sí, el Nilo 😀<|im_end|>"
    )

    score = json.loads(tonic("eval", bf16_export, "--data", data, "--json"))
    assert score["tokens"] == len(trained)
    assert score["loss"] == pytest.approx(-sum(line["logprobs"][i] for i in trained) / len(trained))
    assert "assistant\n⟦The Nile.<|im_end|>⟧\n<|im_start|>user\nThe Nile." in tonic(
        "data", bf16_export, "--data", data
    )


def test_eval_makes_room_for_a_later_source_of_longer_documents(bf16_export: Path, tmp_path: Path) -> None:
    short = write_records(tmp_path / "short.jsonl", [{"input_ids": [1, 2, 3]}])
    long = write_records(tmp_path / "long.jsonl", [{"input_ids": list(range(700))}])
    apart = [tonic("eval", bf16_export, "--data", data, "--logprobs") for data in (short, long)]
    together = attempt("eval", bf16_export, "--data", short, "--data", long, "--logprobs")
    assert together.stdout == "".join(apart)
    assert together.stderr.count("Device: ") == 1
