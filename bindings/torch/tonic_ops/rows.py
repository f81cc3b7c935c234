"""The ops that treat each row alone."""

import math
from typing import Any

import torch
from torch import Tensor

from . import abi


def like_first(x: Tensor, *_: object) -> Tensor:
    return abi.dense_like(x)


def viewable(x: Tensor) -> Tensor:
    """With its first axes merged, if there are more than a view has."""
    return x.flatten(0, -abi.MAX_RANK) if x.dim() > abi.MAX_RANK else x


def shaped_like(x: Tensor, out: Tensor) -> Tensor:
    """Undoes viewable()."""
    return out.view(x.shape) if x.dim() > abi.MAX_RANK else out


@abi.define(like_first)
def softmax_op(x: Tensor) -> Tensor:
    abi.run("softmax", x.device, x, out := abi.dense_like(x))
    return out


@abi.define(like_first)
def softmax_grad(d_out: Tensor, out: Tensor) -> Tensor:
    abi.run("softmax_grad", out.device, d_out, out, d_x := abi.dense_like(out))
    return d_x


softmax_op.register_autograd(
    lambda ctx, d_out: softmax_grad(d_out, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def softmax(x: Tensor) -> Tensor:
    """Along the last axis. A row that is all minus infinity gives zeros."""
    abi.require_viewable("softmax", x=viewable(x))
    return shaped_like(x, softmax_op(viewable(x)))


def norm_gradients(d_out: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """d_x, and the rows d_weight and d_bias, which are cleared and rounded together."""
    return abi.dense_like(d_out), d_out.new_zeros(2, d_out.shape[-1], dtype=torch.float32)


@abi.define(like_first)
def norm_op(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool) -> Tensor:
    abi.run("norm", x.device, x, weight, bias, eps, centered, out := abi.dense_like(x))
    return out


@abi.define(norm_gradients)
def norm_grad(
    d_out: Tensor, x: Tensor, weight: Tensor | None, wants_d_bias: bool, eps: float, centered: bool
) -> tuple[Tensor, Tensor]:
    d_x, sums = norm_gradients(d_out)
    wanted = (None if weight is None else sums[0], sums[1] if wants_d_bias else None)
    abi.run("norm_grad", x.device, d_out, x, weight, eps, centered, d_x, *wanted)
    return d_x, sums


def save_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[3:]


def norm_backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    d_x, sums = norm_grad(d_out, *ctx.saved_tensors, ctx.needs_input_grad[2], *ctx.settings)
    wanted = zip((d_x, *sums.to(d_x.dtype).unbind()), ctx.needs_input_grad, strict=False)
    return *(gradient if is_wanted else None for gradient, is_wanted in wanted), None, None


norm_op.register_autograd(norm_backward, setup_context=save_norm)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Along the last axis."""
    abi.require_viewable("rms_norm", x=viewable(x), weight=weight)
    return shaped_like(x, norm_op(viewable(x), weight, None, float(eps), False))


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Along the last axis."""
    abi.require_viewable("layer_norm", x=viewable(x), weight=weight, bias=bias)
    return shaped_like(x, norm_op(viewable(x), weight, bias, float(eps), True))


@abi.define(like_first)
def rope_op(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, interleaved: bool, inverse: bool
) -> Tensor:
    abi.run("rope", x.device, x, cos, sin, positions, interleaved, inverse, out := abi.dense_like(x))
    return out


def save_rope(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.interleaved, ctx.inverse = inputs[4:]


def rope_backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return rope_op(d_out, *ctx.saved_tensors, ctx.interleaved, not ctx.inverse), None, None, None, None, None


rope_op.register_autograd(rope_backward, setup_context=save_rope)


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, positions: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Rotates q and k, each [batch, length, heads, dim], in float32.

    Args:
        cos, sin: [length, dim / 2] or [batch, length, dim / 2]. They may be `dim` wide, with each angle
            given for both elements of its pair, as transformers has them.
        interleaved: pairs neighbours, instead of element i with i + dim / 2.
        positions: [batch, length], the rows of cos and sin to use.
    """
    if positions is not None:
        positions = abi.as_int32("rope", "positions", positions)
    abi.require_viewable("rope", q=q, k=k, cos=cos, sin=sin, positions=positions)
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        raise ValueError("rope: cos and sin have no gradient, but require one")

    def as_table(angles: Tensor) -> Tensor:
        if angles.shape[-1] == q.shape[-1]:
            angles = angles[..., ::2] if interleaved else angles[..., : q.shape[-1] // 2]
        return (angles[0] if angles.dim() == 3 and len(angles) == 1 else angles).float()

    tables = (as_table(cos), as_table(sin), positions, interleaved, False)
    return rope_op(q, *tables), rope_op(k, *tables)


@abi.define(like_first)
def swiglu_op(gate: Tensor, up: Tensor, slope: float, limit: float, shift: float) -> Tensor:
    abi.run("swiglu", gate.device, gate, up, abi.GluShape(slope, limit, shift), out := abi.dense_like(gate))
    return out


@abi.define(lambda d_out, *_: (abi.dense_like(d_out), abi.dense_like(d_out)))
def swiglu_grad(
    d_out: Tensor, gate: Tensor, up: Tensor, slope: float, limit: float, shift: float
) -> tuple[Tensor, Tensor]:
    gradients = abi.dense_like(gate), abi.dense_like(up)
    abi.run("swiglu_grad", gate.device, d_out, gate, up, abi.GluShape(slope, limit, shift), *gradients)
    return gradients


def save_swiglu(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.glu_shape = inputs[2:]


swiglu_op.register_autograd(
    lambda ctx, d_out: (*swiglu_grad(d_out, *ctx.saved_tensors, *ctx.glu_shape), None, None, None),
    setup_context=save_swiglu,
)


def swiglu(gate: Tensor, up: Tensor, slope: float = 1, limit: float = math.inf, shift: float = 0) -> Tensor:
    """g * sigmoid(slope * g) * (clamp(up, -limit, limit) + shift), where g = min(gate, limit).

    The defaults give silu(gate) * up. gpt-oss has slope 1.702, limit 7 and shift 1.
    """
    if gate.shape != up.shape:
        raise ValueError(f"swiglu: up must be {list(gate.shape)}, but is {list(up.shape)}")
    abi.require_viewable("swiglu", gate=viewable(gate), up=viewable(up))
    return shaped_like(
        gate, swiglu_op(viewable(gate), viewable(up), float(slope), float(limit), float(shift))
    )
