#pragma once

#include "model/batch.h"
#include "model/kv_cache.h"
#include "model/model.h"
#include "program/program.h"

namespace tonic {

// Hidden states that a drafter reads, at every row of a batch. The decoder fills them in.
struct Taps {
  explicit Taps(std::vector<int> wanted) : layers(std::move(wanted)), states(layers.size()) {}

  std::vector<int> layers;  // As in DrafterSpec.
  std::vector<Tensor> states;
};

// The one decoder, for training, scoring, prefill and decode on every device. Emits the ops from token ids to
// the final norm, a segment for each layer, and returns the hidden states. Attention reads `cache` if there
// is one, and otherwise the batch.
Tensor emit_decoder(Program& program, const Model& model, const BatchInputs& batch, const KvCache* cache,
                    Taps* taps = nullptr);

// The same, but it returns only the listed rows, if any. Of the others it computes what the cache needs.
Tensor emit_decoder_rows(Program& program, const Model& model, const BatchInputs& batch, const KvCache& cache,
                         const Tensor& rows, Taps* taps = nullptr);

// The decoder's first step alone.
Tensor emit_embedding(Program& program, const Model& model, const BatchInputs& batch);

struct Logits {
  Tensor values;

  // If they are capped: the op that takes their gradient, once it has replaced them, back through the cap.
  std::optional<SoftCapGrad> cap_grad;
};

// The head, on some of the hidden states.
Logits emit_logits(Program& program, const Model& model, const Tensor& hidden);

// What an adapter adds to its projection of x. With offsets, the factors are stacks of several.
Tensor emit_lora(Program& program, const LoraWeights& lora, Tensor x, const Tensor& offsets = {});

// Emits a role's GEMM, bias and adapter, in the device's arithmetic for it. `offsets` is for experts.
Tensor emit_linear(Program& program, const Model& model, const Tensor& x, Role role, int layer = kNoLayer,
                   const Tensor& offsets = {});

}  // namespace tonic
