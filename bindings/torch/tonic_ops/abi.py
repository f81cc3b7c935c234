"""tonic/kernels.h through ctypes, so that one build serves every version of PyTorch."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

# Of the ops. A copy that is loaded under another name beside this one gets its own.
NAMESPACE = __name__.rpartition(".")[0].replace(".", "_")

MAX_RANK = 4
DEVICES = {"cpu": 0, "cuda": 2 if torch.version.hip else 1}  # PyTorch for ROCm calls its GPUs "cuda" too.
OK, NEEDS_WORKSPACE, INVALID = range(3)
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int32: 3, torch.uint8: 4}

# A call is offered this much workspace at once. One that needs more has enough work to hide asking again.
FIRST_WORKSPACE_BYTES = 2**20

Axes = ctypes.c_int64 * MAX_RANK

library = ctypes.CDLL(str(Path(__file__).with_name("libtonic_kernels.so")))
library.tonic_last_error.restype = ctypes.c_char_p


class View(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("dtype", "device", "rank")),
        ("sizes", Axes),
        ("strides", Axes),
    ]


class Call(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("device", "stream", "workspace")),
        ("workspace_bytes", ctypes.c_size_t),
    ]


class AttentionArgs(ctypes.Structure):
    _fields_ = [
        *((name, View) for name in ("q", "k", "v", "starts", "key_mask", "sinks", "out", "log_sums")),
        ("scale", ctypes.c_float),
        ("window", ctypes.c_int32),
        ("causal", ctypes.c_bool),
    ]


class GluShape(ctypes.Structure):
    _fields_ = [(name, ctypes.c_float) for name in ("slope", "limit", "shift")]


def check(status: int) -> None:
    if status != OK:
        raise (ValueError if status == INVALID else RuntimeError)(library.tonic_last_error().decode())


@functools.cache
def opened(device: torch.device, threads: int) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    check(library.tonic_open(DEVICES[device.type], threads, ctypes.byref(handle)))
    return handle


def view(tensor: torch.Tensor | None) -> View:
    if tensor is None:
        return View()
    sizes = tuple(tensor.shape)
    device = DEVICES["cuda" if tensor.is_cuda else "cpu"]
    return View(tensor.data_ptr(), DTYPES[tensor.dtype], device, len(sizes), sizes, tensor.stride())


def as_argument(value: object) -> object:
    if value is None or isinstance(value, torch.Tensor):
        return view(value)
    return ctypes.c_float(value) if isinstance(value, float) else value


def run(kernel: str, device: torch.device, *values: object) -> None:
    """Calls tonic_KERNEL on PyTorch's threads or its current stream, with a workspace from its allocator."""
    if device.type == "cpu":
        call = Call(opened(device, torch.get_num_threads()))
    elif device.index == torch.cuda.current_device():
        call = Call(opened(device, 0), torch._C._cuda_getCurrentRawStream(device.index))
    else:
        with torch.cuda.device(device):
            return run(kernel, device, *values)

    function = getattr(library, f"tonic_{kernel}")
    arguments = [ctypes.byref(call), *map(as_argument, values)]
    call.workspace_bytes, status = FIRST_WORKSPACE_BYTES, NEEDS_WORKSPACE
    while status == NEEDS_WORKSPACE:
        workspace = torch.empty(call.workspace_bytes, dtype=torch.uint8, device=device)
        call.workspace = workspace.data_ptr()
        status = function(*arguments)
    return check(status)


def require_viewable(op: str, **tensors: torch.Tensor | None) -> None:
    """Refuses what a view cannot describe. The library checks everything else."""
    present = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    first, device = present[0][0], present[0][1].device
    if device.type not in DEVICES and device.type != "meta":
        raise ValueError(f"{op}: {first} must be on the CPU or CUDA, but is on {device}")
    for name, tensor in present:
        if tensor.device != device:
            raise ValueError(f"{op}: {name} must be on {device} like {first}, but is on {tensor.device}")
        if tensor.dtype not in DTYPES:
            raise ValueError(f"{op}: {name} is {tensor.dtype}, which no kernel takes")
        if not 1 <= tensor.dim() <= MAX_RANK:
            raise ValueError(f"{op}: {name} must have 1 to {MAX_RANK} axes, but has {tensor.dim()}")


def dense_like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape)


def as_int32(op: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Saturates, so that an index that is too large stays too large."""
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{op}: {name} must be torch.int32 or torch.int64, but is {tensor.dtype}")
    return tensor if tensor.dtype == torch.int32 else tensor.clamp(-(2**31), 2**31 - 1).to(torch.int32)


def define(results: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Registers a function as an op. To the compiler it is `results`, which only allocates its outputs."""

    def register(function: Callable[..., Any]) -> Any:
        op = torch.library.custom_op(
            f"{NAMESPACE}::{function.__name__}", function, mutates_args=(), device_types=list(DEVICES)
        )
        op.register_fake(results)
        return op

    return register
