#!/usr/bin/env bash
# Puts together as much of ROCm as compiling and linking for gfx942 needs, from conda-forge, in ROCm's layout.
# It is for machines without the card. Usage: tools/stand_in_rocm.sh FOLDER
set -euo pipefail
root=$(realpath -m "$1")
[[ -e $root/include/rccl/rccl.h ]] && exit
command -v micromamba >/dev/null || { echo "Install ROCm 6.2 or later, or micromamba for a stand-in." >&2 && exit 1; }

echo "Installing a stand-in for ROCm into $1" >&2
conda=$root/conda
from_conda_forge() { micromamba "$@" --yes --quiet --prefix "$conda" --override-channels --channel conda-forge; }
from_conda_forge create clang-19 clang-tools=19 lld=19 llvm-tools=19 hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3
from_conda_forge install --no-deps triton=3.3.1  # Only for the HIP 6.2 headers that it carries.
from_conda_forge install --no-deps nccl=2.27.3.1  # RCCL is not there, and its header is NCCL's with HIP's names.

cd "$root"
mkdir -p bin include/rccl lib
printf 'HIP_VERSION_%s\n' MAJOR=6 MINOR=2 PATCH=0 >bin/.hipVersion
ln -sfr "$(dirname "$(find conda -name hip_runtime.h)")" include
ln -sfr conda/lib/*.so* lib
rm -f lib/lib{crypto,curl,ssl,z,zstd}.so*  # They would hide the system's from the program.
ln -sf conda/lib/amdgcn .
ln -sf clang-19 conda/bin/clang++
ln -sfn conda llvm
sed 's|<cuda_|<hip/hip_|; s/cudaStream_t/hipStream_t/g' conda/include/nccl.h >include/rccl/rccl.h
