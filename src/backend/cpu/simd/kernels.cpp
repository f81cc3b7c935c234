// Compiled once for each instruction set. Nothing outside that set's namespace may be left out of line here:
// the linker could hand this copy to a caller on a processor that cannot run it. A test checks the objects.

#include "backend/cpu/kernels.h"

#include "backend/cpu/simd/activations.h"
#include "backend/cpu/simd/attention.h"
#include "backend/cpu/simd/attention_grad.h"
#include "backend/cpu/simd/delta_net_grad.h"
#include "backend/cpu/simd/muon.h"
#include "backend/cpu/simd/norms.h"
#include "backend/cpu/simd/optimizer.h"
#include "backend/cpu/simd/products.h"
#include "backend/cpu/simd/qkv.h"
#include "backend/cpu/simd/rows.h"
#include "backend/cpu/simd/softmax.h"

namespace tonic::cpu::TONIC_ISA {
namespace {

template <class Typed>
void run_if_present(const Typed* op, DType activations, Job& job) {
  if (op == nullptr) return;
  if constexpr (FusedOp<Typed> && !std::is_same_v<Typed, ResidualNorm>) {
    return;  // The back end accepts no other.
  } else if constexpr (ScalarOp<Typed>) {
    scalar::run(*op, job);
  } else if (activations == DType::f16) {
    if constexpr (LibraryOp<Typed>) run<F16>(*op, job);
  } else {
    activations == DType::bf16 ? run<Bf16>(*op, job) : run<float>(*op, job);
  }
}

}  // namespace

// std::visit would leave its exception class here.
void run_op(const Op& op, DType activations, Job& job) {
  [&]<class... Typed>(const std::variant<Typed...>& any) {
    (run_if_present(std::get_if<Typed>(&any), activations, job), ...);
  }(op);
}

}  // namespace tonic::cpu::TONIC_ISA
