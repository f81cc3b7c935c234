"""The functions of tonic_lm.h. ctypes releases the GIL around each call."""

import ctypes
import json
import os
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int, c_void_p
from pathlib import Path
from typing import Any

ABI_VERSION = 1
MODEL_METHODS = ("encode", "decode", "generate", "score", "accumulate", "step", "save")

RewardCallback = CFUNCTYPE(c_int, c_void_p, c_int, c_char_p, POINTER(c_double))
StopCallback = CFUNCTYPE(c_int, c_void_p)


class TonicError(RuntimeError):
    """Tonic refused a call or could not finish it. The message names the cause."""


class Callbacks(ctypes.Structure):
    _fields_ = (("context", c_void_p), ("reward", RewardCallback), ("should_stop", StopCallback))


def _load() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(Path(__file__).parent / "lib/libtonic_lm.so"))
    if (version := loaded.tonic_lm_abi_version()) != ABI_VERSION:
        raise ImportError(
            f"libtonic_lm.so has version {version} of its ABI, but this package needs {ABI_VERSION}"
        )
    signatures: dict[str, tuple[Any, ...]] = {
        "last_error": (c_char_p,),
        "open": (c_void_p, c_char_p),
        "close": (None, c_void_p),
        "train": (c_char_p, c_char_p, POINTER(Callbacks)),
        **dict.fromkeys(MODEL_METHODS, (c_char_p, c_void_p, c_char_p)),
    }
    for name, (result, *arguments) in signatures.items():
        function = getattr(loaded, f"tonic_lm_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


library = _load()


def _plain(value: Any) -> Any:
    """Paths, and the arrays and scalars of NumPy and PyTorch, as JSON can hold them."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else list(value)


def request(**members: object) -> bytes:
    return json.dumps(members, default=_plain, allow_nan=False).encode()


def checked(result: Any) -> Any:
    if result is None:
        raise TonicError(library.tonic_lm_last_error().decode(errors="replace"))
    return result


def setting_texts(settings: dict[str, Any]) -> dict[str, str]:
    """Each setting that is given, as its flag would spell it."""

    def text(value: object) -> str:
        if isinstance(value, list | tuple):
            return ",".join(map(text, value))
        return str(value).lower() if isinstance(value, bool) else str(value)

    return {name: text(value) for name, value in settings.items() if value is not None}
