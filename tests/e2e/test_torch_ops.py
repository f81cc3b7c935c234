"""The kernel library as users get it: from pip, as a Hugging Face kernel, and as a CMake package."""

import importlib
import math
import os
import re
import subprocess
import sys
from functools import partial

import kernels
import pytest
import torch
import torch.nn.functional as F

from harness import DEVICE, ROOT, TONIC, TORCH_DEVICE

BUILD = TONIC.parents[1]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LENGTHS = [1, 63, 65, 4097]

pytestmark = pytest.mark.skipif(DEVICE == "hip" and not torch.version.hip, reason="needs PyTorch for ROCm")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
needs_gpu = pytest.mark.skipif(TORCH_DEVICE != "cuda", reason="needs a GPU as TONIC_DEVICE")


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
    same_compiler = {"CXX": "c++"} | os.environ  # As in the build, so that ccache has the objects.
    subprocess.run([*pip, ROOT / "bindings/torch"], check=True, env=same_compiler)
    sys.path.insert(0, str(target))
    return importlib.import_module("tonic_ops")


@pytest.fixture(autouse=True)
def _seeded_on_the_device():
    torch.manual_seed(0)
    with torch.device(TORCH_DEVICE):
        yield


def strided(*shape, dtype=torch.float32):
    """Random, with its first two axes exchanged in memory and gaps between its rows."""
    return torch.randn(shape[1], shape[0], *shape[2:-1], shape[-1] + 3).to(dtype).transpose(0, 1)[..., 1:-2]


def value_and_gradients(function, inputs, d_out):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, d_out.to(out.dtype))]


def assert_as_close_as_pytorch(ours, theirs, *inputs):
    """At most twice PyTorch's distance from float64, where its own counts as no less than one rounding."""
    dtype = inputs[0].dtype
    d_out = torch.randn(ours(*inputs).shape).to(dtype)
    exact = value_and_gradients(theirs, [x.double() for x in inputs], d_out)
    results = zip(
        value_and_gradients(ours, inputs, d_out),
        value_and_gradients(theirs, inputs, d_out),
        exact,
        strict=True,
    )
    for index, (got, peer, wanted) in enumerate(results):
        assert got.shape == wanted.shape
        one_rounding = torch.finfo(dtype).eps / 2 * wanted.norm()
        assert (got - wanted).norm() <= 2 * max((peer - wanted).norm(), one_rounding), f"result {index}"


def visibility(queries, keys, causal=False, window=None):
    age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return (age >= (0 if causal else -math.inf)) & (age.abs() < (window or math.inf))


def pytorch_attention(q, k, v, visible):
    return F.scaled_dot_product_attention(
        *(x.transpose(1, 2).contiguous() for x in (q, k, v)), visible, enable_gqa=True
    ).transpose(1, 2)


@each_dtype
@pytest.mark.parametrize(
    ("queries", "keys", "dim", "options"),
    [
        *((length, length, 64, {"causal": True}) for length in LENGTHS[1:]),
        (300, 300, 128, {}),
        (1, 300, 128, {"causal": True}),
        (65, 63, 33, {}),
        (130, 257, 16, {"causal": True, "window": 40}),
        (257, 130, 258, {"window": 150}),
    ],
)
def test_attention(ops, dtype, queries, keys, dim, options):
    batch, heads = (1, 1) if keys > 1000 else (2, 2)
    q = strided(batch, queries, 2 * heads, dim, dtype=dtype)
    k, v = (strided(batch, keys, heads, dim, dtype=dtype) for _ in "kv")
    visible = visibility(queries, keys, **options)
    assert_as_close_as_pytorch(
        lambda *qkv: ops.flash_attention(*qkv, **options),
        lambda *qkv: pytorch_attention(*qkv, visible),
        q,
        k,
        v,
    )


@each_dtype
def test_attention_on_packed_and_padded_sequences(ops, dtype):
    bounds = torch.tensor([0, 1, 1, 64, 200])
    sequence = torch.bucketize(torch.arange(200), bounds, right=True)
    kept = (torch.rand(1, 200) < 0.8).index_fill(1, bounds[:-1], True)
    visible = visibility(200, 200, causal=True) & (sequence[:, None] == sequence) & kept
    assert_as_close_as_pytorch(
        lambda *qkv: ops.flash_attention(*qkv, causal=True, cu_seqlens=bounds, key_padding_mask=kept),
        lambda *qkv: pytorch_attention(*(x[None] for x in qkv), visible)[0],
        *torch.randn(3, 200, 3, 32).to(dtype),
    )


@each_dtype
def test_attention_with_sinks(ops, dtype):
    def written_out(q, k, v, sinks):
        scores = (torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.2).masked_fill(
            ~visibility(65, 65, True, 9), -math.inf
        )
        weights = torch.cat([scores, sinks.view(-1, 1, 1).expand(2, -1, 65, 1)], -1).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights[..., :-1], v)

    assert_as_close_as_pytorch(
        lambda q, k, v, sinks: ops.flash_attention(q, k, v, causal=True, scale=0.2, window=9, sinks=sinks),
        written_out,
        *torch.randn(3, 2, 65, 16, 32).to(dtype),
        torch.randn(16).to(dtype),
    )


@each_dtype
def test_a_query_that_sees_no_key_gives_zeros_and_hidden_keys_may_be_nan(ops, dtype):
    q, k, v, d_out = torch.randn(4, 1, 5, 2, 8).to(dtype)
    k[:, 1:3] = v[:, 1:3] = math.nan
    kept = torch.tensor([[True, False, False, True, True]])
    out, d_q, d_k, d_v = value_and_gradients(
        lambda *qkv: ops.flash_attention(*qkv, causal=True, window=2, key_padding_mask=kept), (q, k, v), d_out
    )
    for nothing in (out[:, 2], d_q[:, 2], d_k[:, 1:3], d_v[:, 1:3]):
        assert not nothing.any()
    assert torch.equal(out[:, 3:], ops.flash_attention(q[:, 3:], k[:, 3:], v[:, 3:], causal=True))
    assert all(gradient.isfinite().all() for gradient in (d_q, d_k, d_v))


def test_attention_repeats_to_the_bit_on_any_number_of_threads(ops):
    *qkv, d_out = torch.randn(4, 1, 2500, 1, 16).bfloat16()
    threads, results = torch.get_num_threads(), []
    for count in (1, 2, 7, threads):
        torch.set_num_threads(count)
        results.append(torch.stack(value_and_gradients(ops.flash_attention, qkv, d_out)))
    assert all(torch.equal(result, results[0]) for result in results)


@each_dtype
@pytest.mark.parametrize("width", [*LENGTHS, 768, 32768, 40000])
def test_softmax_norms_and_swiglu(ops, dtype, width):
    x, up = (3 * strided(5, 7, width, dtype=dtype) for _ in range(2))
    weight, bias = torch.randn(width, 2).to(dtype).T

    def clamped(gate, up):
        gate = gate.clamp(max=2.5)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-2.5, 2.5) + 1)

    assert_as_close_as_pytorch(ops.softmax, lambda x: x.softmax(-1), x)
    assert_as_close_as_pytorch(
        lambda x, w: ops.rms_norm(x, w, 0.01), lambda x, w: F.rms_norm(x, [width], w, 0.01), x, weight
    )
    assert_as_close_as_pytorch(
        ops.layer_norm, lambda x, w, b: F.layer_norm(x, [width], w, b), x, weight, bias
    )
    assert_as_close_as_pytorch(ops.swiglu, lambda gate, up: F.silu(gate) * up, x, up)
    assert_as_close_as_pytorch(lambda gate, up: ops.swiglu(gate, up, 1.702, 2.5, 1), clamped, x, up)


@each_dtype
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("length", LENGTHS)
def test_rope(ops, dtype, interleaved, length):
    dim = 64 if length == 65 else 38
    angles = torch.arange(4099.0, dtype=torch.float64)[:, None] * torch.logspace(0, -4, dim // 2)
    cos, sin = angles.cos().float(), angles.sin().float()
    positions = torch.stack([torch.arange(length), torch.arange(4099 - length, 4099)])

    def widen(table):
        return table.repeat_interleave(2, -1) if interleaved else table.tile(2)

    def written_out(*qk):
        x = torch.cat(qk, 2)
        low, high = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        turned = torch.stack([-high, low], -1 if interleaved else -2).flatten(-2)
        return (x * widen(cos)[positions, None] + turned * widen(sin)[positions, None]).to(x.dtype)

    q, k = strided(2, length, 2, dim, dtype=dtype), strided(2, length, 1, dim, dtype=dtype)
    assert_as_close_as_pytorch(
        lambda q, k: torch.cat(ops.rope(q, k, cos, sin, interleaved, positions), 2), written_out, q, k
    )
    wanted = ops.rope(q, k, cos, sin, interleaved, positions)[0]
    assert torch.equal(ops.rope(q, k, widen(cos)[positions], widen(sin)[positions], interleaved)[0], wanted)
    assert torch.equal(ops.rope(q, k, cos[:length], sin[:length], interleaved)[0][0], wanted[0])


@each_dtype
@pytest.mark.parametrize("dim", [24, 64])
def test_views_that_are_read_in_place_give_the_bits_of_dense_copies(ops, dtype, dim):
    cos, sin = torch.randn(2, 130, dim // 2)

    def block(q, k, v):
        rotated = ops.rope(q, k, cos, sin)
        return torch.stack([*rotated, ops.flash_attention(q, k, v, causal=True), ops.swiglu(q, k)])

    d_out = torch.randn(4, 2, 130, 3, dim)
    for views in (
        torch.randn(3, 2, 3, 130, dim).to(dtype).transpose(2, 3).unbind(),
        torch.randn(2, 130, 3, 3, dim).to(dtype).unbind(2),
        (
            *torch.randn(2, 130, 3, 2 * dim).to(dtype).chunk(2, -1),
            torch.randn(dim).to(dtype).expand_as(d_out[0]),
        ),
    ):
        dense = value_and_gradients(block, [x.contiguous() for x in views], d_out)
        assert all(map(torch.equal, value_and_gradients(block, views, d_out), dense))


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "width", "classes"),
    [(1, 65, 63), (63, 65, 4097), (130, 64, 1000), (2500 if TORCH_DEVICE == "cuda" else 300, 3, 120_000)],
)
def test_linear_cross_entropy(ops, dtype, tokens, width, classes):
    targets = torch.randint(classes, (1, tokens))
    targets[:, 1::5] = -100
    transposed = (torch.randn(width, classes) / width**0.5).to(dtype).T
    assert_as_close_as_pytorch(
        lambda x, weight: ops.linear_cross_entropy(x, weight, targets),
        lambda x, weight: F.cross_entropy((x @ weight.T)[0], targets[0]),
        strided(1, tokens, width, dtype=dtype),
        transposed,
    )


def test_the_loss_of_no_targets_is_zero(ops):
    def loss(x, weight):
        return ops.linear_cross_entropy(x, weight, torch.full([len(x)], -100))

    for tokens in (0, 3):
        results = value_and_gradients(loss, (torch.randn(tokens, 4), torch.randn(5, 4)), torch.tensor(1))
        assert not any(result.any() for result in results)


def test_opcheck(ops):
    def leaf(*shape):
        return torch.randn(shape, requires_grad=True)

    x, other, row, table = leaf(1, 5, 2, 8), leaf(1, 5, 2, 8), leaf(8), torch.randn(5, 4)
    for name, arguments in {
        "attention": (x, other, leaf(1, 5, 2, 8), None, None, leaf(2), 0.3, 2, True),
        "softmax_op": (x,),
        "norm_op": (x, row, leaf(8), 1e-5, True),
        "rope_op": (x, table, table, None, False, False),
        "swiglu_op": (x, other, 1.0, 7.0, 0.0),
        "cross_entropy": (leaf(3, 8), leaf(5, 8), torch.tensor([4, -1, 0], dtype=torch.int32), True, True),
    }.items():
        assert set(torch.library.opcheck(getattr(torch.ops.tonic_ops, name), arguments).values()) == {
            "SUCCESS"
        }


@pytest.fixture
def block(ops):
    """A loss that goes through every op, and its inputs."""
    cos, sin = torch.randn(2, 6, 32)
    targets, bounds = torch.randint(9, (2, 6)), torch.tensor([0, 5, 12])

    def loss(x, weight, head):
        q, k = ops.rope(ops.rms_norm(x, weight), ops.layer_norm(x, weight, weight), cos, sin)
        mixed = ops.flash_attention(q, k, ops.softmax(x), causal=True, cu_seqlens=bounds)
        return ops.linear_cross_entropy(ops.swiglu(*mixed.chunk(2, -1)).flatten(2), head, targets)

    return loss, (torch.randn(2, 6, 3, 64), torch.randn(64), torch.randn(9, 96))


def test_a_block_of_every_op_compiles_into_one_graph(block):
    loss, inputs = block
    compiled = value_and_gradients(torch.compile(loss, fullgraph=True), inputs, torch.tensor(1))
    torch.testing.assert_close(compiled, value_and_gradients(loss, inputs, torch.tensor(1)))


@needs_gpu
@each_dtype
def test_a_cuda_graph_captures_every_op(block, dtype):
    """Capture fails on a call that waits or allocates, and misses one that is on another stream."""
    loss, inputs = block
    inputs, one = [x.to(dtype) for x in inputs], torch.tensor(1.0)
    value_and_gradients(loss, inputs, one)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = value_and_gradients(loss, inputs, one)
    inputs[0].normal_()
    graph.replay()
    assert all(map(torch.equal, captured, value_and_gradients(loss, inputs, one)))


@needs_gpu
@each_dtype
def test_bad_indices_on_a_gpu_give_nan(ops, dtype):
    x, table = torch.randn(1, 4, 3, 64).to(dtype), torch.randn(4, 32)
    rotated, _ = ops.rope(x, x, table, table, positions=torch.tensor([[3, 4, -(2**40), 2**40]]))
    assert rotated[0, 0].isfinite().all()
    assert rotated[0, 1:].isnan().all()
    for target in (3, 2**40):
        assert ops.linear_cross_entropy(x[0, 0], x[0, 1], torch.tensor([0, target, 1])).isnan()
    for bounds in ([0, 2**40], [-(2**40), 4], [0, 3, 1, 4]):
        mixed, *_ = value_and_gradients(
            partial(ops.flash_attention, cu_seqlens=torch.tensor(bounds)), (x, x, x), x
        )
        assert mixed.isnan().any()


@needs_gpu
def test_the_last_row_past_2_to_the_31_elements_equals_itself_alone(ops):
    x = torch.randn(4100, 128, 32, 128, dtype=torch.bfloat16)
    weight, table = x[0, 0].flatten(), torch.randn(128, 64)
    for function in (
        lambda x: ops.softmax(x.flatten(2)).view_as(x),
        lambda x: ops.rms_norm(x.flatten(2), weight).view_as(x),
        lambda x: ops.layer_norm(x.flatten(1)).view_as(x),
        lambda x: ops.rms_norm(x.transpose(1, 2)).transpose(1, 2),
        lambda x: ops.rope(x, x[:, :, :1], table, table)[0],
        lambda x: ops.swiglu(x, x),
        lambda x: ops.flash_attention(x, x, x, causal=True),
    ):
        last_rows = [result[-1:].clone() for result in value_and_gradients(function, [x], x)]
        assert all(map(torch.equal, last_rows, value_and_gradients(function, [x[-1:]], x[-1:])))


def test_errors_name_the_op_and_what_it_received(ops):
    x, table = torch.randn(1, 4, 3, 8), torch.randn(4, 4)
    elsewhere = "meta" if TORCH_DEVICE == "cpu" else "cpu"
    for message, call in {
        "softmax: x is torch.float64, which no kernel takes": lambda: ops.softmax(x.double()),
        "softmax: x must be f32, f16 or bf16, but is i32[1, 4, 3, 8]": lambda: ops.softmax(x.int()),
        "rms_norm: weight must be f32[8], but is bf16[8]": lambda: ops.rms_norm(x, torch.ones(8).bfloat16()),
        f"rms_norm: weight must be on {x.device} like x, but is on {elsewhere}": lambda: ops.rms_norm(
            x, torch.ones(8, device=elsewhere)
        ),
        "layer_norm: bias must be f32[8], but is f32[7]": lambda: ops.layer_norm(x, None, torch.ones(7)),
        "flash_attention: v must be f32[1, 4, 3, 8], but is f32[1, 3, 3, 8]": lambda: ops.flash_attention(
            x, x, x[:, 1:]
        ),
        "divisor of q's 3 heads, but is f32[1, 4, 2, 8]": lambda: ops.flash_attention(
            x, x[:, :, 1:], x[:, :, 1:]
        ),
        "rope: cos must be f32[4, 4], but is f32[3, 4]": lambda: ops.rope(x, x, table[1:], table[1:]),
        "swiglu: up must be [1, 4, 3, 8], but is [4, 4]": lambda: ops.swiglu(x, table),
        "linear_cross_entropy: weight must be f32[any, 8], but is f32[4, 4]": lambda: (
            ops.linear_cross_entropy(x[0, 0], table, torch.arange(3))
        ),
    }.items():
        with pytest.raises(ValueError, match=re.escape(message)):
            call()


def test_the_cpu_refuses_bad_indices(ops):
    with torch.device("cpu"):
        x, table, ids = torch.randn(1, 4, 3, 8), torch.randn(4, 4), torch.tensor([[0, 1, 2, 2**32]])
    for message, call in {
        "flash_attention: starts must rise from 0": lambda: ops.flash_attention(
            x, x, x, cu_seqlens=ids[0, :3]
        ),
        "rope: positions must be at most 3, but element 3": lambda: ops.rope(
            x, x, table, table, positions=ids
        ),
        "linear_cross_entropy: targets must be at most 3": lambda: ops.linear_cross_entropy(
            table, table, ids[0]
        ),
    }.items():
        with pytest.raises(ValueError, match=re.escape(message)):
            call()


def test_hugging_face_kernels_loads_the_built_folder(ops):
    loaded = kernels.get_local_kernel(
        BUILD / "hf-kernels", backend="rocm" if torch.version.hip and TORCH_DEVICE == "cuda" else TORCH_DEVICE
    )
    x = torch.randn(3, 5)
    assert torch.equal(loaded.softmax(x), ops.softmax(x))


def test_the_manuals_c_example_builds_against_the_installed_package(tmp_path):
    page = (ROOT / "docs/kernels.md").read_text()
    for name, language in {"main.c": "c", "CMakeLists.txt": "cmake"}.items():
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.S)[1])
    for step in (
        ["--install", BUILD, "--component", "kernels", "--prefix", "prefix"],
        [
            "-B",
            "build",
            f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix",
            "-DCMAKE_C_FLAGS=-std=c99 -Wall -Wpedantic -Werror",
        ],
        ["--build", "build"],
    ):
        subprocess.run(["cmake", *step], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "build/example", text=True) == "0.269 0.731\n"
