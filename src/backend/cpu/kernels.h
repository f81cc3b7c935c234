#pragma once

#include "backend/cpu/job.h"
#include "ops/op.h"

namespace tonic::cpu {

// The ops that mostly copy, count or choose, or that share scalar code with the GPUs. One build of them
// serves every instruction set.
namespace scalar {

void run(const Gather& op, Job& job);
void run(const Clear& op, Job& job);
void run(const Dispatch& op, Job& job);
void run(const Relayout& op, Job& job);
void run(const Quantize& op, Job& job);
void run(const GatherColumns& op, Job& job);
void run(const AdjustLogits& op, Job& job);
void run(const Sample& op, Job& job);
void run(const TopTokens& op, Job& job);
void run(const Divergence& op, Job& job);
void run(const Route& op, Job& job);
void run(const RouteGrad& op, Job& job);
void run(const BalanceGrad& op, Job& job);
void run(const SortRoutes& op, Job& job);
void run(const CountRoutes& op, Job& job);

// These refuse.
void run(const Collective& op, Job& job);
void run(const Cast& op, Job& job);
void run(const Fp8Gemm& op, Job& job);

}  // namespace scalar

template <class TypedOp>
concept ScalarOp = requires(const TypedOp& op, Job& job) { scalar::run(op, job); };

// Runs any op that the back end accepts. simd/kernels.cpp is compiled once into each namespace below.
using RunOp = void(const Op& op, DType activations, Job& job);

// clang-format off
namespace portable { RunOp run_op; }
namespace avx2 { RunOp run_op; }
namespace avx512 { RunOp run_op; }
namespace avx512_bf16 { RunOp run_op; }
// clang-format on

}  // namespace tonic::cpu
