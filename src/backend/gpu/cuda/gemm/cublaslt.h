#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "backend/gpu/device.h"
#include "ops/backend.h"

namespace tonic::gpu {

// out = a b * scale + addend * addend_scale + bias, after any transposition.
struct CublasGemm {
  Tensor a;
  bool transpose_a;
  Tensor b;
  bool transpose_b;
  Tensor addend;  // Optional. May be `out` itself.
  Tensor out;

  // Each output must walk the inner dimension in order, in one accumulator. Otherwise the sum may be split,
  // in a way that repeats from run to run.
  bool in_order;
  Tensor bias;  // Optional: one for each column.

  // For FP8 operands: one for each row of the result, and one for each column. Or just one of each.
  Tensor a_scales;
  Tensor b_scales;

  int64_t matrices = 1;  // Each of a, b, addend and out stacks this many, for as many products.
  float scale = 1;
  float addend_scale = 1;

  // FP8 sums stay in the tensor cores' short accumulator, instead of going to a float every 128 elements.
  bool short_sums = false;
};

// NVIDIA's library of large products. It is opened rather than linked, so the program starts without it.
class CublasLt {
 public:
  explicit CublasLt(const Device& device);

  // Nothing, if the library has no such algorithm.
  std::optional<Kernel> prepare(const CublasGemm& gemm);

 private:
  struct Library;
  struct Plan;

  std::shared_ptr<const Plan> plan_for(const CublasGemm& gemm) const;

  const Device& device_;
  std::shared_ptr<Library> library_;
  std::map<std::vector<int64_t>, std::shared_ptr<const Plan>> plans_;
};

}  // namespace tonic::gpu
