#include "train/step/method.h"

#include <algorithm>

#include "core/error.h"
#include "model/fp8_training.h"

namespace tonic {
namespace {

// In narrower models the casts take much of what the products save.
bool gains_from_fp8(const ModelSpec& spec) {
  constexpr int64_t kNarrowest = 1536;
  return spec.hidden >= kNarrowest &&
         std::ranges::all_of(ParameterTable(spec), [](const Parameter& parameter) {
           return parameter.kind != ParameterKind::projection || Fp8Training::takes(parameter);
         });
}

}  // namespace

Method method_for(DType dtype, const Settings& settings) {
  Method method{
      .dtype = dtype,
      .z_loss = static_cast<float>(settings.z_loss),
      .state = settings.optimizer_state == "bf16" ? DType::bf16 : DType::f32,
      .temperature = static_cast<float>(settings.temperature),
      .weighs_targets = settings.samples_replies() || settings.objective == "dpo",
      .keeps_reference = settings.objective == "dpo" || (settings.objective == "grpo" && settings.beta > 0),
      .samples = settings.samples_replies()};
  require(dtype != DType::fp8 || settings.objective == "sft",
          "--objective {} compares log-probabilities exactly, so it trains in bf16 or f32, not fp8",
          settings.objective);
  if (settings.optimizer == "muon") method.muon_momentum = static_cast<float>(settings.muon_momentum);
  require(dtype != DType::f32 || method.state == DType::f32,
          "--optimizer-state bf16 keeps the weights in bf16, so it does not go with --dtype f32");
  return method;
}

DType training_dtype(std::string_view asked, const DeviceInfo& device, const ModelSpec& spec,
                     bool is_pretraining) {
  // It has been measured only on a Hopper.
  const bool is_faster = device.kind == "cuda" && device.fp8_gemms && gains_from_fp8(spec);
  if (asked == "auto") return is_pretraining && is_faster ? DType::fp8 : DType::bf16;
  require(!asked.starts_with("fp8-"), "--dtype {} is for inference: train in bf16, f32 or fp8", asked);
  require(asked != "fp8" || device.kind == "cuda" || device.kind == "hip",
          "--dtype fp8 trains only on a GPU: on {}, train in bf16 and run `tonic export --quantize fp8`",
          device.kind);
  return asked == "fp8" ? DType::fp8 : asked == "f32" ? DType::f32 : DType::bf16;
}

}  // namespace tonic
