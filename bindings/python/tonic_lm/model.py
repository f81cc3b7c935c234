"""A model on its device, for loops of your own."""

import json
import math
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from .abi import checked, library, request, setting_texts

StrPath = str | os.PathLike[str]
Message = Mapping[str, Any]
Prompt = str | Sequence[Message] | Sequence[int]
AnyModel = TypeVar("AnyModel", bound="Model")


@dataclass(frozen=True)
class Reply:
    prompt_ids: list[int]
    ids: list[int]  # With any stop token.
    logprobs: list[float]  # Of those, before the temperature.
    text: str
    truncated: bool  # It reached a limit before a stop token.

    @property
    def sequence(self) -> list[int]:
        return self.prompt_ids + self.ids

    def weights(self, weight: float) -> list[float]:
        """For `Trainer.accumulate` on `sequence`: this weight for the reply's tokens, and 0 for the rest."""
        return [0.0] * (len(self.prompt_ids) - 1) + [weight] * len(self.ids)


class Model:
    """Frozen weights: a Hugging Face folder, an adapter, a GGUF file, a Hub id or a training run.

    `seq_len` is the most tokens in a sequence, by default the model's context up to 2,048. Threads may share
    a model, and their calls take turns.
    """

    def __init__(
        self,
        model: StrPath,
        *,
        device: str = "auto",
        dtype: str = "auto",
        seq_len: int | None = None,
        threads: int | None = None,
    ) -> None:
        self._open(model=model, device=device, dtype=dtype, seq_len=seq_len, threads=threads)

    def _open(self, **options: object) -> None:
        self._handle = checked(library.tonic_lm_open(request(**options)))
        self._free = weakref.finalize(self, library.tonic_lm_close, self._handle)
        self._free.atexit = False  # A daemon thread may still be within a call.
        self._turn = threading.Lock()

    def _call(self, method: str, **members: object) -> Any:
        function, text = getattr(library, f"tonic_lm_{method}"), request(**members)
        with self._turn:
            return json.loads(checked(function(self._handle if self._free.alive else None, text)))

    def close(self) -> None:
        """Frees the device's memory now, and not only once the model is collected."""
        with self._turn:
            self._free()

    def __enter__(self: AnyModel) -> AnyModel:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Whatever the text spells stays text. The special tokens are the tokenizer's own, such as BOS."""
        return self._call("encode", text=text, add_special_tokens=add_special_tokens)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **template_variables: object,
    ) -> list[int]:
        """The prompt that the server would build, up to where the assistant's answer begins."""
        chat = {"messages": messages, "tools": tools, "chat_template_kwargs": template_variables or None}
        return self._call("encode", chat=chat)

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return self._call("decode", ids=ids, skip_special_tokens=skip_special_tokens)

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        n: int = 1,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        stop_ids: Sequence[int] | None = None,
    ) -> list[Reply]:
        """`n` replies to each prompt in turn. A prompt is a text, a list of messages or a list of ids."""
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list: pass [prompt] for one")
        encoded = [ids for ids in map(self._ids_of, prompts) for _ in range(n)]
        sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
        replies = self._call(
            "generate", prompts=encoded, max_tokens=max_tokens, stop_ids=stop_ids, **sampling
        )
        return [Reply(ids, **reply) for ids, reply in zip(encoded, replies, strict=True)]

    def _ids_of(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self.encode(prompt)
        if isinstance(prompt, Mapping):
            raise TypeError("a chat is a list of messages: pass [messages] for one")
        if len(prompt) > 0 and isinstance(prompt[0], Mapping):
            return self.encode_chat(cast(Sequence[Message], prompt))
        return list(map(int, cast(Sequence[int], prompt)))

    def score(self, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
        """The log-probability of each token after a sequence's first."""
        return self._call("score", sequences=sequences)


class Trainer(Model):
    """A model that learns. It samples and scores with the weights of its latest step.

    `batch_size` is how many replies are sampled at once. `checkpoint` is a folder from `save` to go on from.
    The other arguments are `tonic train`'s settings.
    """

    def __init__(
        self,
        model: StrPath,
        *,
        device: str = "auto",
        dtype: str = "auto",
        seq_len: int | None = None,
        threads: int | None = None,
        checkpoint: StrPath | None = None,
        batch_size: int | None = None,
        micro_batch: int | None = None,
        recompute: str | None = None,
        max_memory: float | None = None,
        lora: int | None = None,
        lora_alpha: float | None = None,
        lora_target_modules: Sequence[str] | None = None,
        seed: int | None = None,
        optimizer: str | None = None,
        optimizer_state: str | None = None,
        lr: float | None = None,
        beta1: float | None = None,
        beta2: float | None = None,
        adam_eps: float | None = None,
        weight_decay: float | None = None,
        clip: float | None = None,
    ) -> None:
        settings = {name: value for name, value in locals().items() if name != "self"}
        own = {
            name: settings.pop(name)
            for name in ("model", "device", "dtype", "seq_len", "threads", "checkpoint")
        }
        self._open(settings=setting_texts(settings), **own)

    def accumulate(
        self, sequences: Sequence[Sequence[int]], weights: Sequence[Sequence[float]]
    ) -> list[list[float]]:
        """Adds the gradient of the sum of -weight * log-probability, and returns what `score` would.

        There is a weight for each token after a sequence's first.
        """
        return self._call("accumulate", sequences=sequences, weights=weights)

    def step(self, lr: float | None = None) -> float:
        """Applies the gradients and returns their norm. If that is NaN, they were dropped instead."""
        norm = self._call("step", lr=lr)
        return math.nan if norm is None else norm

    def save(self, folder: StrPath) -> None:
        """Writes a Hugging Face model or a peft adapter, with the optimizer's state, into a new folder."""
        self._call("save", folder=folder)
