#!/usr/bin/env python3
"""Encodes a text as one string in Tonic and in tokenizers, and fails if the ids differ.

Prints the CPU seconds of each. Tonic's are those of the whole command, which also loads and prints.
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

from tokenizers import Tokenizer

from served import TONIC


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id")
    parser.add_argument("text", type=Path)
    args = parser.parse_args()
    text = args.text.read_bytes()

    tokenizer = Tokenizer.from_pretrained(args.model)
    start = time.process_time()
    [theirs] = tokenizer.encode_batch_fast([text.decode()])
    their_seconds = time.process_time() - start

    ours = subprocess.check_output([TONIC, "tokenize", args.model], input=text)
    if json.loads(ours) != theirs.ids:
        raise SystemExit("the ids differ")
    our_seconds = os.times().children_user + os.times().children_system
    row = {"bench": "tokenize", "model": args.model, "bytes": len(text)}
    print(json.dumps(row | {"tonic_s": round(our_seconds, 2), "tokenizers_s": round(their_seconds, 2)}))


if __name__ == "__main__":
    main()
