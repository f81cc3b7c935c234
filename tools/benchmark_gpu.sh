#!/usr/bin/env bash
# The GPU rows of docs/benchmarks.md, on any card. One that fails does not stop the rest.
# Usage: tools/benchmark_gpu.sh PATH_TO_TONIC DEVICE
set -uo pipefail
status=0
while read -r arguments; do
  echo "== tonic bench $arguments"
  # shellcheck disable=SC2086
  "$1" bench $arguments --device "$2" </dev/null || status=1
done <<'EOF'
kernels
train small --arch llama --batch 64 --seq 1024 --profile
train medium --arch llama --batch 8 --seq 2048 --dtype bf16
train medium --arch llama --batch 8 --seq 2048 --dtype fp8
train small --arch mixtral --batch 32 --seq 1024
decode llama-1b
decode llama-8b --profile
decode llama-8b --dtype fp8
decode llama-8b --context 8000
decode llama-8b --batch 64
decode gpt-oss-20b
prefill llama-8b --seq 2048
prefill llama-8b --seq 2048 --dtype fp8
EOF
exit $status
