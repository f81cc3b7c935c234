"""Tonic's fused kernels as differentiable PyTorch ops, on the CPU and on GPUs."""

from .attention import flash_attention
from .loss import linear_cross_entropy
from .rows import layer_norm, rms_norm, rope, softmax, swiglu

__all__ = ["flash_attention", "layer_norm", "linear_cross_entropy", "rms_norm", "rope", "softmax", "swiglu"]
