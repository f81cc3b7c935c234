#!/usr/bin/env python3
"""Scores documents with an export in Tonic and in vLLM, and prints how far the log-probabilities lie apart.

It needs an environment that has vLLM. `rounding` is the yardstick: how far Tonic's own lie from its f32 ones.
"""

import argparse
import json
import subprocess
from statistics import fmean
from typing import Any

from transformers import AutoConfig
from vllm import LLM, SamplingParams

from served import TONIC


def score_in_tonic(model: str, flags: list[str], dtype: str) -> list[dict[str, Any]]:
    """Leaves out the documents that vLLM would refuse, since it has no room after them for a reply."""
    context = AutoConfig.from_pretrained(model).max_position_embeddings
    output = subprocess.check_output([TONIC, "eval", model, "--logprobs", "--dtype", dtype, *flags])
    return [document for document in map(json.loads, output.splitlines()) if len(document["ids"]) < context]


def score_in_vllm(model: str, documents: list[list[int]], dtype: str) -> list[float]:
    longest = max(map(len, documents))
    llm = LLM(model, dtype=dtype, max_model_len=longest + 1, skip_tokenizer_init=True, enforce_eager=True)
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    replies = llm.generate([{"prompt_token_ids": ids} for ids in documents], scoring, use_tqdm=False)
    return [
        place[token].logprob
        for ids, reply in zip(documents, replies, strict=True)
        for token, place in zip(ids[1:], reply.prompt_logprobs[1:], strict=True)
    ]


def targets_of(documents: list[dict[str, Any]]) -> list[float]:
    return [value for document in documents for value in document["logprobs"][1:]]


def mean_distance(first: list[float], second: list[float]) -> float:
    return fmean(abs(a - b) for a, b in zip(first, second, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to `tonic eval`, as --data must."
    )
    parser.add_argument("model", help="a folder that `tonic export` wrote")
    parser.add_argument("--f32", action="store_true", help="run both in f32")
    args, flags = parser.parse_known_args()

    exact = score_in_tonic(args.model, flags, "f32")
    ours = targets_of(exact if args.f32 else score_in_tonic(args.model, flags, "auto"))
    documents = [document["ids"] for document in exact]
    theirs = score_in_vllm(args.model, documents, "float32" if args.f32 else "bfloat16")
    result = {
        "model": args.model,
        "tokens": len(ours),
        "loss": -fmean(ours),
        "vllm_loss": -fmean(theirs),
        "distance": mean_distance(ours, theirs),
        "rounding": mean_distance(ours, targets_of(exact)),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
