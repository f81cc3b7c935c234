#pragma once

// The least work that a model needs, by which benchmarks turn times into rates.

#include "model/model.h"

namespace tonic {

// The forward pass of the layers, for the average token of a sequence of `length`: two for each weight of a
// product that the token uses, and causal attention's own.
double layer_flops(const Model& model, int64_t length);

double head_flops(const Model& model);

// A whole prompt. The head, and the last layer's products after attention, are for its last token alone.
double prefill_flops(const Model& model, int64_t length);

// What a decode step cannot help reading: the weights of its products, and the keys and values that it sees.
double decode_bytes(const Model& model, int64_t sequences, double context);

}  // namespace tonic
