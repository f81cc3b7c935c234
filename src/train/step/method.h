#pragma once

#include <optional>
#include <string_view>

#include "model/model.h"
#include "train/run/settings.h"

namespace tonic {

// What is trained, and how.
struct Method {
  DType dtype = DType::bf16;  // fp8 is bf16 but for the projections' products.
  std::optional<LoraSpec> lora;
  Encodings frozen;                    // With LoRA, the weights that stay in integers or MXFP4.
  std::optional<float> muon_momentum;  // Without it, AdamW alone.
  float z_loss = 0;
  DType state = DType::f32;  // Of the gradients, the moments and the masters.

  Communicator* ranks = nullptr;  // Of data parallelism.
  int sharers = 1;                // How many of them use this device's memory.

  DType activations() const { return dtype == DType::fp8 ? DType::bf16 : dtype; }

  ModelFormat format(int64_t context, int zero) const {
    return {.activations = activations(),
            .encodings = frozen,
            .trainable = true,
            .context = context,
            .lora = lora,
            .sharding = {ranks, zero, muon_momentum.has_value()}};
  }
};

// All but LoRA, which depends on the model.
Method method_for(DType dtype, const Settings& settings);

// What a value of --dtype means in training. Only pretraining takes FP8 unasked. Beside frozen weights in
// integers, all else is in bf16.
DType training_dtype(std::string_view asked, const DeviceInfo& device, const ModelSpec& spec,
                     bool is_pretraining);

}  // namespace tonic
