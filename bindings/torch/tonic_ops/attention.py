from ctypes import byref
from typing import Any

import torch
from torch import Tensor

from . import abi

MAX_WINDOW = 2**31 - 1


def arguments(tensors: tuple[Tensor | None, ...], scale: float, window: int, causal: bool) -> object:
    return byref(abi.AttentionArgs(*map(abi.view, tensors), scale, window, causal))


def results(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return abi.dense_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)


def gradients(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        abi.dense_like(q),
        abi.dense_like(k),
        abi.dense_like(v),
        q.new_zeros(q.shape[2], dtype=torch.float32),
    )


@abi.define(results)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    key_mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    window: int,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    out, log_sums = results(q)
    abi.run(
        "flash_attention",
        q.device,
        arguments((q, k, v, starts, key_mask, sinks, out, log_sums), scale, window, causal),
    )
    return out, log_sums


@abi.define(gradients)
def attention_grad(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    key_mask: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    scale: float,
    window: int,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_q, d_k, d_v, d_sinks = gradients(d_out, q, k, v)
    forward = arguments((q, k, v, starts, key_mask, sinks, out, log_sums), scale, window, causal)
    abi.run(
        "flash_attention_grad", q.device, forward, d_out, d_q, d_k, d_v, None if sinks is None else d_sinks
    )
    return d_q, d_k, d_v, d_sinks


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.settings = inputs[6:]


def backward(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    d_q, d_k, d_v, d_sinks = attention_grad(d_out, *ctx.saved_tensors, *ctx.settings)
    return (
        d_q,
        d_k,
        d_v,
        None,
        None,
        d_sinks.to(d_q.dtype) if ctx.needs_input_grad[5] else None,
        None,
        None,
        None,
    )


attention.register_autograd(backward, setup_context=save)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
) -> Tensor:
    """Attention in memory that is linear in the length. A query that sees no key gives zeros.

    Args:
        q: [batch, length, heads, dim], or with cu_seqlens [tokens, heads, dim].
        k, v: likewise, with any length and any divisor of the heads.
        causal: hides later keys. The last query is level with the last key.
        scale: of the scores; 1 / sqrt(dim) by default.
        window: a query sees only keys that are nearer than this.
        sinks: [heads], a further logit in each softmax's denominator.
        cu_seqlens: [sequences + 1] offsets that cut the tokens of the whole batch into sequences.
        key_padding_mask: bool [batch, keys], true for the keys that are kept.
    """
    op = "flash_attention"
    abi.require_viewable(op, q=q, k=k, v=v, sinks=sinks)
    if window is not None and window < 1:
        raise ValueError(f"{op}: window must be at least 1, but is {window}")
    if key_padding_mask is not None:
        if key_padding_mask.is_floating_point():
            raise ValueError(f"{op}: key_padding_mask must be bool, but is {key_padding_mask.dtype}")
        key_padding_mask = key_padding_mask.bool().to(torch.uint8)

    shape = q.shape
    if cu_seqlens is not None:
        cu_seqlens = abi.as_int32(op, "cu_seqlens", cu_seqlens)
        q, k, v = (x.flatten(0, -3)[None] if x.dim() >= 3 else x for x in (q, k, v))
        key_padding_mask = None if key_padding_mask is None else key_padding_mask.reshape(1, -1)
    abi.require_viewable(op, q=q, cu_seqlens=cu_seqlens, key_padding_mask=key_padding_mask)
    scale = max(shape[-1], 1) ** -0.5 if scale is None else float(scale)
    out, _ = attention(
        q, k, v, cu_seqlens, key_padding_mask, sinks, scale, min(window or 0, MAX_WINDOW), causal
    )
    return out.view(shape)
