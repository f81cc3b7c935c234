#!/usr/bin/env python3
"""Times a Gated DeltaNet layer beside flash-linear-attention's, on a GPU. Needs `pip install fla-core`.

Tonic's op is the whole layer between its projections: the convolution, the rule and the gated norm. The peer
is timed on the same, and on the rule alone. Prints one JSON object for each shape, in microseconds.
"""

import argparse
import json
import subprocess
from collections.abc import Callable

import torch
import torch.nn.functional as F
from fla.modules.causal_conv1d.ops import causal_conv1d
from fla.modules.norm.fused_norm_gate import rms_norm_gated
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from triton.testing import do_bench


def time_passes(forward: Callable[[], torch.Tensor], inputs: list[torch.Tensor]) -> list[float]:
    with torch.no_grad():
        forward_ms = do_bench(forward, return_mode="median")
    out = forward()
    d_out = torch.randn_like(out)
    backward_ms = do_bench(
        lambda: torch.autograd.grad(out, inputs, d_out, retain_graph=True), return_mode="median"
    )
    return [round(1000 * forward_ms, 1), round(1000 * backward_ms, 1)]


def time_peer(
    sequences: int, key_heads: int, value_heads: int, length: int, dim: int
) -> dict[str, list[float]]:
    def random(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    heads = (key_heads, key_heads, value_heads)
    qkv = [random(sequences, length, count, dim) for count in heads]
    filters = [random(count * dim, 4) for count in heads]
    gates, gain = random(sequences, length, value_heads, dim), random(dim)
    log_decays = (-F.softplus(random(sequences, length, value_heads).float())).detach().requires_grad_()
    strengths = random(sequences, length, value_heads).sigmoid().detach().requires_grad_()

    def rule(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = chunk_gated_delta_rule(
            q, k, v, g=log_decays, beta=strengths, use_qk_l2norm_in_kernel=True
        )[0]
        return out

    def layer() -> torch.Tensor:
        pairs = zip(qkv, filters, strict=True)
        mixed = rule(
            *(causal_conv1d(x.flatten(2), taps, activation="silu")[0].view_as(x) for x, taps in pairs)
        )
        out: torch.Tensor = rms_norm_gated(mixed, gates, gain, None)
        return out

    of_rule = [*qkv, log_decays, strengths]
    return {
        "peer_layer_us": time_passes(layer, [*of_rule, *filters, gates, gain]),
        "peer_rule_us": time_passes(lambda: rule(*qkv), of_rule),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tonic", default="build/bin/tonic")
    command = [
        parser.parse_args().tonic,
        "bench",
        "kernels",
        "--only",
        "delta_net",
        "--device",
        "cuda",
        "--json",
    ]
    for ours in map(json.loads, subprocess.check_output(command, text=True).splitlines()):
        row = {"shape": ours["shape"], "tonic_layer_us": [ours["fwd_us"], ours["bwd_us"]]}
        print(json.dumps(row | time_peer(*ours["shape"])), flush=True)


if __name__ == "__main__":
    main()
