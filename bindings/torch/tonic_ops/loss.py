from typing import Any

import torch
from torch import Tensor

from . import abi


def results(
    x: Tensor, weight: Tensor, targets: Tensor, wants_d_x: bool, wants_d_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty((), dtype=torch.float32),
        x.new_empty(x.shape if wants_d_x else 0),
        x.new_zeros(weight.shape if wants_d_weight else 0, dtype=torch.float32),
    )


@abi.define(results)
def cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, wants_d_x: bool, wants_d_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss with its gradients, which are taken while each chunk of logits exists.

    Dividing by the number of targets here would push float16 gradients below the smallest number.
    """
    loss, d_x, d_weight = results(x, weight, targets, wants_d_x, wants_d_weight)
    logprobs = loss.new_empty(len(x))
    wanted = (d_x if wants_d_x else None, d_weight if wants_d_weight else None)
    abi.run("linear_cross_entropy", x.device, x, weight, targets, logprobs, logprobs.new_ones(1), *wanted)
    return -logprobs.sum(), d_x, d_weight


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def backward(ctx: Any, d_loss: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    dtype = ctx.saved_tensors[0].dtype
    scale = d_loss[None]  # With no axis, it would be rounded to the gradient's dtype.
    d_x, d_weight = (
        (gradient * scale).to(dtype) if wanted else None
        for gradient, wanted in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    )
    return d_x, d_weight, None, None, None


cross_entropy.register_autograd(backward, setup_context=save)


def linear_cross_entropy(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The float32 mean of cross_entropy(x @ weight.T, targets), without ever holding all the logits.

    x is [..., width], weight is [classes, width] and targets are [...]. Negative targets are left out, and
    the mean of none is zero.
    """
    op = "linear_cross_entropy"
    if x.dim() == 0 or targets.shape != x.shape[:-1]:
        raise ValueError(f"{op}: targets must be {list(x.shape[:-1])}, but are {list(targets.shape)}")
    x, targets = x.reshape(targets.numel(), x.shape[-1]), abi.as_int32(op, "targets", targets).flatten()
    abi.require_viewable(op, x=x, weight=weight, targets=targets)
    wanted = (torch.is_grad_enabled() and tensor.requires_grad for tensor in (x, weight))
    return cross_entropy(x, weight, targets, *wanted)[0] / (targets >= 0).sum().clamp(min=1)
