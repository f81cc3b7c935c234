#pragma once

#include <optional>
#include <string_view>

#include "model/model.h"
#include "train/run/settings.h"
#include "train/step/shared_prompts.h"

namespace tonic {

// A frozen model to learn from.
struct Teacher {
  ModelSpec spec;
  Encodings encodings;
  float beta;  // As in divergence_term().
};

// What is trained, and how.
struct Method {
  DType dtype = DType::bf16;  // fp8 is bf16 but for the projections' products.
  std::optional<LoraSpec> lora;
  Encodings frozen;                    // With LoRA, the weights that stay in integers or MXFP4.
  std::optional<float> muon_momentum;  // Without it, AdamW alone.
  float z_loss = 0;
  DType state = DType::f32;  // Of the gradients, the moments and the masters.

  float temperature = 1;  // Divides the logits in the loss.
  std::optional<Teacher> teacher;
  bool weighs_targets = false;   // Steps are made of Trainer::accumulate() and update().
  bool keeps_reference = false;  // A copy of the weights that training began with.
  bool samples = false;          // An engine stays on the device.
  PromptSharing sharing;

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

// All but what depends on the models or the data: LoRA, the teacher and the sharing of prompts.
Method method_for(DType dtype, const Settings& settings);

// What a value of --dtype means in training. Only pretraining takes FP8 unasked. Beside frozen weights in
// integers, all else is in bf16.
DType training_dtype(std::string_view asked, const DeviceInfo& device, const ModelSpec& spec,
                     bool is_pretraining);

}  // namespace tonic
