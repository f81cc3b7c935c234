#include "backend/ref/reference.h"

#include "backend/ref/delta_net.h"
#include "backend/ref/forward.h"
#include "backend/ref/fp8_training.h"
#include "backend/ref/library.h"
#include "backend/ref/routing.h"
#include "backend/ref/training.h"
#include "ops/host_backend.h"

namespace tonic {
namespace {

class ReferenceBackend final : public HostBackend {
 public:
  const DeviceInfo& info() const override { return info_; }

  Kernel prepare(const Op& op) override {
    const auto run = []<class Typed>(const Typed& typed) {
      if constexpr (!FusedOp<Typed>) ref::run(typed);
    };
    return {"reference", [op, run](std::byte*) { std::visit(run, op); }};
  }

 private:
  DeviceInfo info_{.kind = "reference", .description = "float64 reference", .is_host = true};
};

}  // namespace

std::unique_ptr<Backend> open_reference_backend() { return std::make_unique<ReferenceBackend>(); }

}  // namespace tonic
