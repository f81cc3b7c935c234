// Compiled once for each instruction set. Nothing outside that set's namespace may be left out of line here:
// the linker could hand this copy to a caller on a processor that cannot run it. A test checks the object
// files.

#include "backend/cpu/kernels.h"

#include "backend/cpu/simd/attention.h"
#include "backend/cpu/simd/attention_grad.h"
#include "backend/cpu/simd/optimizer.h"
#include "backend/cpu/simd/products.h"
#include "backend/cpu/simd/rows.h"
#include "backend/cpu/simd/rows_grad.h"

namespace tonic::cpu::TONIC_ISA {

void run_op(const Op& op, DType activations, Job& job) {
  const auto run_typed = [&]<class Typed>(const Typed& typed) {
    if constexpr (ScalarOp<Typed>) {
      scalar::run(typed, job);
    } else {
      activations == DType::bf16 ? run<Bf16>(typed, job) : run<float>(typed, job);
    }
  };
  std::visit(run_typed, op);
}

}  // namespace tonic::cpu::TONIC_ISA
