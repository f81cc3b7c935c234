#!/usr/bin/env python3
"""Runs lm-eval through `tonic serve` and through transformers, in f32, and fails if their scores differ.

It needs `pip install 'lm-eval[api]'`. The tasks are made on the spot from Debian's fortunes, one for each of
lm-eval's kinds of request: choosing a saying's last word, writing it, and the perplexity of whole sayings.
"""

import argparse
import json
import math
import random
import tempfile
from pathlib import Path
from typing import Any

import lm_eval

from served import served

SAYINGS = Path("/usr/share/games/fortunes/wisdom")
TASKS: dict[str, dict[str, Any]] = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "start",
        "doc_to_target": " {{last}}",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 4, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{start}} {{last}}",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    },
}


def write_documents(path: Path, count: int) -> None:
    sentences = (text.split("--")[0].strip() for text in SAYINGS.read_text().split("\n%\n"))
    sayings = [words for text in sentences if text.endswith(".") and 6 < len(words := text[:-1].split()) < 20]
    rng = random.Random(0)
    with path.open("w") as file:
        for *start, last in sayings[:count]:
            choices = [other[-1] for other in rng.sample(sayings, 3)]
            choices.insert(answer := rng.randrange(4), last)
            print(
                json.dumps({"start": " ".join(start), "last": last, "choices": choices, "answer": answer}),
                file=file,
            )


def scores(documents: Path, kind: str, **model_args: object) -> dict[str, float]:
    data = {"data_files": {"test": str(documents)}, "cache_dir": str(documents.parent)}
    source = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    tasks = [{"task": name, **source, **task} for name, task in TASKS.items()]
    results = lm_eval.simple_evaluate(kind, model_args, tasks, device="cpu", batch_size=8, bootstrap_iters=0)
    return {
        f"{name} {metric['metric']}": results["results"][name][metric["metric"] + ",none"]
        for name, task in TASKS.items()
        for metric in task["metric_list"]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder or a Hub id")
    parser.add_argument("--documents", type=int, default=60)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        documents = Path(folder) / "sayings.jsonl"
        write_documents(documents, args.documents)
        with served(args.model, "--dtype", "f32", "--served-model-name", args.model) as url:
            ours = scores(documents, "local-completions", model=args.model, base_url=url + "/v1/completions")
        theirs = scores(documents, "hf", pretrained=args.model, dtype="float32")

    for name in ours:
        print(
            json.dumps({"bench": "lm_eval", "score": name, "tonic": ours[name], "transformers": theirs[name]})
        )
    if not all(math.isclose(ours[name], theirs[name], rel_tol=1e-4) for name in ours):
        raise SystemExit("the scores differ")


if __name__ == "__main__":
    main()
