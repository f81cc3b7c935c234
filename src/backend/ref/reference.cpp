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
    return {"reference", [op](std::byte*) { std::visit([](const auto& typed) { ref::run(typed); }, op); }};
  }

 private:
  DeviceInfo info_{
      .kind = "reference", .description = "float64 reference", .is_host = true, .fused_products = true};
};

}  // namespace

std::unique_ptr<Backend> open_reference_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace tonic
