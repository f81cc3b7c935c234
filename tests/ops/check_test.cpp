// `tonic check` finds kernels that have been made wrong on purpose.

#include <set>

#include <gmock/gmock.h>

#include "backend/open.h"
#include "check/checklist.h"
#include "check/values.h"
#include "ops/avoided_kernel.h"
#include "ops/host_backend.h"
#include "support/tensors.h"

namespace tonic {
namespace {

// The CPU, with three faults: a fast GEMM whose bits depend on the batch, a library that is a little off for
// gradients, and a softmax that is too, with nothing behind it.
class Sabotaged final : public HostBackend {
 public:
  const DeviceInfo& info() const override { return cpu_->info(); }
  int64_t packed_bytes(const Tensor& weight) const override { return cpu_->packed_bytes(weight); }
  void upload_rows(const Tensor& target, int64_t first_row, int64_t rows, const void* source) override {
    cpu_->upload_rows(target, first_row, rows, source);
  }
  void avoid(std::string_view name) override { avoided.emplace(name); }

  Kernel prepare(const Op& op) override {
    Kernel kernel = cpu_->prepare(op);
    if (const auto* gemm = std::get_if<Linear>(&op); gemm != nullptr && !avoided.contains("fast")) {
      kernel.family = "fast";
      if (gemm->out.rows == 288) spoil(kernel, gemm->out.view(0, 1, 1), 1 + 0x1p-7);
    } else if (const auto* grad = std::get_if<LinearInputGrad>(&op);
               grad != nullptr && !avoided.contains("library")) {
      kernel.family = "library";
      spoil(kernel, grad->d_x, 1.02);
    } else if (const auto* softmax = std::get_if<Softmax>(&op)) {
      kernel.name = "only_softmax";
      if (avoided.contains(kernel.name)) throw AvoidedKernel(kernel.name);
      spoil(kernel, softmax->out, 1.02);
    }
    return kernel;
  }

  std::set<std::string> avoided;

 private:
  void spoil(Kernel& kernel, const Tensor& result, double factor) {
    kernel.launch = [this, launch = kernel.launch, result, factor](std::byte* workspace) {
      launch(workspace);
      std::vector<double> values = values_of(*this, result);
      for (double& value : values) value *= factor;
      set_values(*this, result, values);
    };
  }

  std::unique_ptr<Backend> cpu_ = open_backend("cpu");
};

TEST(Checklist, BlamesEachPlantedFaultAndNothingElse) {
  using testing::FieldsAre;
  using testing::HasSubstr;
  Sabotaged backend;
  EXPECT_THAT(check_kernels(backend).findings,
              testing::ElementsAre(FieldsAre(HasSubstr("'d_x' from"), "library", true),
                                   FieldsAre(HasSubstr("is off by 0.0"), "only_softmax", false),
                                   FieldsAre(HasSubstr("'288 rows' has other bits"), "fast", true)));
  EXPECT_THAT(backend.avoided, testing::ElementsAre("fast", "library", "only_softmax"));
}

}  // namespace
}  // namespace tonic
