#!/usr/bin/env python3
"""Fails if a source file includes a header from a layer that its own layer does not use."""

import re
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent / "src"
VENDOR_HEADER = re.compile(r"#include <(cuda|cublas|hip)")
VENDOR_FOLDERS = {"cuda", "hip"}


def layer_of(path: Path) -> str:
    """The nearest folder with a CMakeLists.txt, named as its target is: backend/cpu is backend_cpu."""
    folder = next(parent for parent in path.parents if (parent / "CMakeLists.txt").exists())
    return "_".join(folder.relative_to(SOURCES).parts)


def declared_uses() -> dict[str, set[str]]:
    uses = {}
    for build_file in SOURCES.rglob("CMakeLists.txt"):
        clause = re.search(r"USES((?:\s+[a-z_]+)+)", build_file.read_text())
        uses[layer_of(build_file)] = set(clause[1].split()) if clause else set()
    return uses


def reachable(layer: str, uses: dict[str, set[str]], above: tuple[str, ...] = ()) -> set[str]:
    if layer in above:
        sys.exit(f"layers use each other in a circle: {' -> '.join((*above, layer))}")
    return {layer}.union(*(reachable(lower, uses, (*above, layer)) for lower in uses[layer]))


def main() -> None:
    uses = declared_uses()
    faults = []
    for source in sorted(path for path in SOURCES.rglob("*") if path.suffix in {".h", ".cpp", ".cuh", ".cu"}):
        text, layer = source.read_text(), layer_of(source)
        for header in re.findall(r'#include "(?!tonic/)(.+)"', text):
            if not (SOURCES / header).exists() or layer_of(SOURCES / header) not in reachable(layer, uses):
                faults.append(f"{source}: layer {layer} may not include {header}")
        if VENDOR_HEADER.search(text) and VENDOR_FOLDERS.isdisjoint(source.relative_to(SOURCES).parts):
            faults.append(f"{source}: only a vendor's own folder may include its headers")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
