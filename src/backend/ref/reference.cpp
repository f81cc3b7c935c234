#include "backend/ref/reference.h"

#include "backend/ref/definitions.h"
#include "ops/host_backend.h"
#include "ops/unfused.h"

namespace tonic {
namespace {

class ReferenceBackend final : public HostBackend {
 public:
  const DeviceInfo& info() const override { return info_; }

  Kernel prepare(const Op& op) override {
    if (has_epilogue(op)) return prepare_unfused(*this, op);
    const auto run = []<class Typed>(const Typed& typed) {
      if constexpr (!std::is_same_v<Typed, Projection>) ref::run(typed);
    };
    return {"reference", [op, run](std::byte*) { std::visit(run, op); }};
  }

 private:
  DeviceInfo info_{.kind = "reference",
                   .description = "float64 reference",
                   .is_host = true,
                   .fused_products = true,
                   .fused_projections = true};
};

}  // namespace

std::unique_ptr<Backend> open_reference_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace tonic
