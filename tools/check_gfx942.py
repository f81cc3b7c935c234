#!/usr/bin/env python3
"""Fails if a gfx942 kernel in a program spills registers, or a matrix kernel has no matrix instructions.

Usage: check_gfx942.py LLVM_BIN PROGRAM
"""

import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"
MATRIX_KERNELS = (
    "mfma_skinny_gemm",
    "mfma_tiled_gemm",
    "mfma_attention",
    "mfma_query_grad",
    "mfma_key_value_grad",
)


@dataclass
class Kernel:
    name: str
    registers: int
    scratch_bytes: int  # For each lane: spills, and arrays that did not stay in registers.
    instructions: set[str]  # Of the matrix cores.


def code_objects(program: bytes) -> Iterator[bytes]:
    """Each source file leaves a bundle: a count, then an offset, a size and a target for each entry."""
    for bundle in re.finditer(BUNDLE, program):
        (count,) = struct.unpack_from("<Q", program, bundle.end())
        entry = bundle.end() + 8
        for _ in range(count):
            offset, size, target_size = struct.unpack_from("<QQQ", program, entry)
            entry += 24 + target_size
            if b"gfx942" in program[entry - target_size : entry]:
                yield program[bundle.start() + offset : bundle.start() + offset + size]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def kernels_in(llvm: Path, code: bytes) -> Iterator[Kernel]:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(code)
        notes = output_of(llvm / "llvm-readelf", "--notes", file.name)
        listing = re.split(r"^\w+ <(\w+)>:$", output_of(llvm / "llvm-objdump", "-d", file.name), flags=re.M)
    bodies = dict(zip(listing[1::2], listing[2::2], strict=True))
    for note in re.split(r"^  - ", notes, flags=re.M)[1:]:
        if fields := dict(re.findall(r"^    \.(\w+): +(\S+)$", note, flags=re.M)):
            yield Kernel(
                name=fields["name"],
                registers=int(fields["vgpr_count"]),
                scratch_bytes=int(fields["private_segment_fixed_size"]),
                instructions=set(re.findall(r"v_mfma\w+", bodies[fields["name"]])),
            )


def faults_of(kernel: Kernel) -> Iterator[str]:
    if kernel.scratch_bytes > 0:
        yield f"spills {kernel.scratch_bytes} bytes a lane"
    if "mfma_" in kernel.name and not kernel.instructions:
        yield "has no v_mfma"


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    llvm, program = map(Path, sys.argv[1:])
    kernels = [kernel for code in code_objects(program.read_bytes()) for kernel in kernels_in(llvm, code)]
    faults = [
        f"{output_of('c++filt', '-p', k.name).strip()} {fault}" for k in kernels for fault in faults_of(k)
    ]
    for name in MATRIX_KERNELS:
        forms = [kernel for kernel in kernels if f"{len(name)}{name}" in kernel.name]
        if not forms:
            faults.append(f"{program} has no {name}")
            continue
        used = sorted(set().union(*(form.instructions for form in forms)))
        print(
            f"{name}: {len(forms)} forms, up to {max(f.registers for f in forms)} registers, {' '.join(used)}"
        )
    if faults:
        sys.exit("\n".join(faults))
    print(f"None of the {len(kernels)} kernels spills.")


if __name__ == "__main__":
    main()
