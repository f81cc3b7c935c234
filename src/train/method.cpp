#include "train/method.h"

#include "core/error.h"

namespace tonic {

Method method_for(DType dtype, const Settings& settings) {
  Method method{.dtype = dtype,
                .z_loss = static_cast<float>(settings.z_loss),
                .state = settings.optimizer_state == "bf16" ? DType::bf16 : DType::f32};
  if (settings.optimizer == "muon") method.muon_momentum = static_cast<float>(settings.muon_momentum);
  require(dtype != DType::f32 || method.state == DType::f32,
          "--optimizer-state bf16 keeps the weights in bf16, so it does not go with --dtype f32");
  return method;
}

DType training_dtype(std::string_view asked, const DeviceInfo& device) {
  require(asked != "fp8" || device.kind == "cuda" || device.kind == "hip",
          "--dtype fp8 trains only on a GPU: on {}, train in bf16 and run `tonic export --quantize fp8`",
          device.kind);
  return asked == "fp8" ? DType::fp8 : asked == "f32" ? DType::f32 : DType::bf16;
}

}  // namespace tonic
