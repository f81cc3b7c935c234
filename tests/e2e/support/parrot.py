"""Makes a model that answers anything with the same tokens, unless a mask stops it."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH = 32


def make_parrot(
    folder: Path, template: str, script: Sequence[str], special: Sequence[str] = (), context: int = 4096
) -> Path:
    """A Llama whose layer does nothing, so that each token decides the next one.

    Each piece of the script is one token, and none may occur twice. Any other token is followed by the first.
    The last is the end of text. Pieces like <|this|> are special, and those like <this> are added tokens.
    """
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = [
        piece if piece.startswith("<") and piece.endswith(">") else splitter.pre_tokenize_str(piece)[0][0]
        for piece in script
    ]
    tokens = list(dict.fromkeys([*sorted(splitter.alphabet()), *spelled, *special]))
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tags = [token for token in tokens if token.startswith("<") and token.endswith(">")]
    tokenizer.add_special_tokens([tag for tag in tags if tag.startswith("<|")])
    tokenizer.add_tokens([tag for tag in tags if not tag.startswith("<|")])

    # A token's embedding is its place in the script, and the head maps a place to the token that follows.
    ids = [tokens.index(piece) for piece in spelled]
    places = np.zeros(len(tokens), int)
    places[ids[:-1]] = range(1, len(ids))
    head = np.zeros((len(tokens), WIDTH), np.float32)
    head[ids, range(len(ids))] = 4

    square = np.zeros((WIDTH, WIDTH), np.float32)
    ones = np.ones(WIDTH, np.float32)
    projections = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    weights = {
        "model.embed_tokens": np.eye(WIDTH, dtype=np.float32)[places],
        "model.norm": ones,
        "lm_head": head,
        **{f"model.layers.0.{name}": square for name in projections},
        **{f"model.layers.0.{name}_layernorm": ones for name in ("input", "post_attention")},
    }
    config = {
        "model_type": "llama",
        "vocab_size": len(tokens),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": context,
        "eos_token_id": ids[-1],
    }
    folder.mkdir()
    save_file({f"{name}.weight": value for name, value in weights.items()}, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)
    return folder
