#include "backend/cpu/kernels.h"
#include "core/error.h"

namespace tonic::cpu::scalar {

// A launch is rehearsed as it is prepared, so these throw before anything runs.
void run(const Cast& /*op*/, Job& /*job*/) { fail("{}: the CPU does not multiply in FP8", Cast::kName); }
void run(const Fp8Gemm& /*op*/, Job& /*job*/) {
  fail("{}: the CPU does not multiply in FP8", Fp8Gemm::kName);
}

}  // namespace tonic::cpu::scalar
