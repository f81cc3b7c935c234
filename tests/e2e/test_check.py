"""`tonic check`, and the verdict that a GPU keeps of it."""

import json
import os
import re

import pytest

from harness import DEVICE, attempt

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs TONIC_DEVICE=cuda")
ANNOUNCEMENT = "Checking the kernels on this GPU"


@pytest.fixture
def run(tmp_path):
    def with_own_cache(*args, **variables):
        return attempt(*args, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), **variables})

    return with_own_cache


def test_the_device_passes(run):
    result = run("check", "--device", DEVICE)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.fullmatch(rf"Device: {DEVICE} \(.+\)\nAll \d{{3}} cases passed in [\d.]+ s\n", result.stdout)


def test_the_cpu_is_not_checked_unasked(run, tmp_path):
    assert ANNOUNCEMENT not in run("inspect", "tiny", "--device", "cpu").stderr
    assert not list(tmp_path.iterdir())


@needs_cuda
def test_a_gpu_is_checked_once_and_its_verdict_is_heeded(run, tmp_path):
    assert ANNOUNCEMENT in run("inspect", "tiny").stderr
    assert ANNOUNCEMENT not in run("inspect", "tiny").stderr
    [file] = (tmp_path / "tonic/checks").iterdir()
    verdict = json.loads(file.read_text())
    assert verdict["avoided"] == []

    file.write_text(json.dumps(verdict | {"avoided": ["wgmma_gemm", "mma_gemm"]}))
    slower = run("inspect", "tiny")
    assert "without mma_gemm" in slower.stderr
    assert "general_gemm" in slower.stdout

    file.write_text(json.dumps(verdict | {"avoided": ["gumbel_max"]}))
    refused = run("bench", "decode", "tiny", "--context", 16)
    assert refused.returncode == 1
    assert "sample: its kernel, gumbel_max, cannot be trusted on this GPU" in refused.stderr

    file.write_text("{")
    assert ANNOUNCEMENT in run("inspect", "tiny").stderr


@needs_cuda
@pytest.mark.parametrize(
    "families",
    [
        "cublaslt",
        "wgmma_gemm,wgmma_attention,cluster_sampling",
        "wgmma_gemm,wgmma_attention,mma_gemm,mma_attention",
    ],
)
def test_the_kernels_that_stand_behind_others_pass_too(run, families):
    result = run("check", "--device", DEVICE, TONIC_AVOID_KERNELS=families)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"without {families.split(',')[-1]}" in result.stdout
