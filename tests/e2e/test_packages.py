"""The .deb and the tarball, unpacked outside the checkout, and the pipeline that they install."""

import os
import re
import subprocess
from pathlib import Path

import pyarrow.parquet
import pytest

from harness import DEVICE, ROOT, TONIC, tonic


def run(*command: object, **options: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def packages(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("dist")
    run("cpack", "--config", TONIC.parents[1] / "CPackConfig.cmake", "-B", folder)
    return folder


@pytest.mark.parametrize("kind", ["deb", "tar.gz"])
def test_a_package_trains_exports_and_serves(
    kind: str, packages: Path, passages: list[str], tmp_path: Path
) -> None:
    (package,) = packages.glob(f"*.{kind}")
    assert package.stat().st_size < 64 << 20
    prefix = tmp_path / "any where"
    prefix.mkdir()
    if kind == "deb":
        run("dpkg-deb", "--extract", package, prefix)
        assert not re.search("fmt|simdjson|yaml", run("dpkg-deb", "--field", package, "Depends"))
        (prefix,) = prefix.iterdir()
    else:
        run("tar", "--extract", "--file", package, "--directory", prefix, "--strip-components=1")

    assert run(prefix / "bin/tonic", "--version") == tonic("--version")
    libraries = run(
        "ldd", prefix / "bin/tonic", prefix / "lib/libtonic_kernels.so", prefix / "lib/tonic/parquet.so"
    )
    assert str(ROOT) not in libraries
    assert all(
        str(prefix) in line for line in libraries.splitlines() if re.search("fmt|simdjson|yaml|arrow", line)
    )

    pyarrow.parquet.write_table(pyarrow.table({"text": passages[:500]}), tmp_path / "my text.parquet")
    prompt = """It's "$HOME" \\n"""
    pipeline = (
        *(prefix / "bin/tonic-pipeline", "--config", prefix / "share/tonic/configs/micro.yaml", "--steps=3"),
        *("--data", "my text.parquet", "--output-dir", "my model", "--prompt", prompt, "--device", DEVICE),
    )
    options = {"cwd": tmp_path, "env": os.environ | {"TONIC_API_KEY": "key"}}
    reply = run(*pipeline, **options).partition(prompt)[2]
    assert reply.strip()
    assert " in fp8" in tonic("inspect", tmp_path / "my model/fp8")
    assert run(*pipeline, **options).partition(prompt)[2] == reply
