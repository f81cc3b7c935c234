#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "backend/gpu/kernels/gemm_problem.h"

namespace tonic::gpu {

constexpr std::string_view kCublasLt = "cublaslt";  // The name of its kernels, and of their family.

// NVIDIA's library of large products. It is opened rather than linked, so the program starts without it.
class CublasLt {
 public:
  // Gives our own kernel for a product.
  using Witness = std::function<Kernel(const Linear&)>;

  explicit CublasLt(const Device& device);

  size_t version() const;

  // The sum may be split, in a way that repeats from run to run. With `short_sums`, FP8 sums stay in the
  // tensor cores' short accumulator, instead of going to a float every 128 elements.
  //
  // Both give nothing if the library has no such algorithm.
  std::optional<Kernel> prepare(const GemmProblem& gemm, bool short_sums = false);

  // Within the numerics contract. The library does not say in what order an algorithm sums, so each is first
  // tried beside the witness, and passed over unless it gives the same bits.
  std::optional<Kernel> prepare_exactly(const Linear& op, const Witness& witness);

 private:
  struct Library;
  struct Plan;

  // Whether an algorithm from the library's search will do.
  using Filter = std::function<bool(const Plan&)>;

  Plan describe(const GemmProblem& gemm, bool short_sums) const;
  std::optional<Kernel> search(const GemmProblem& gemm, bool short_sums, const Filter& in_order);
  Kernel bind(const GemmProblem& gemm, std::shared_ptr<const Plan> plan) const;
  bool agrees(const Plan& plan, const Linear& op, const Witness& witness);

  const Device& device_;
  std::shared_ptr<Library> library_;
  std::map<std::vector<int64_t>, std::shared_ptr<const Plan>> plans_;
  std::map<std::vector<int64_t>, bool> trials_;
};

}  // namespace tonic::gpu
