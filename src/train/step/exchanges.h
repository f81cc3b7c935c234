#pragma once

// What the ranks of a data-parallel run send one another in a step, beside the weights that they all-gather.
// Each exchange is woven into a finished program, and starts as soon as its tensor has its last value.

#include <functional>
#include <span>

#include "model/model.h"
#include "program/program.h"

namespace tonic {

// Gives the pass that adds to some whole gradients, one for each trained() tensor.
using PassBuilder = std::function<Program(std::span<const Tensor> gradients)>;

// That pass, after which the owners' `accumulators` hold the sum over all ranks.
//
// Up to stage 1 those are whole, so only a step's last pass need be this one. From stage 2 on they have only
// their owner's rows, and a whole gradient is a temporary that lasts about two layers.
Program summing_gradients(const Model& model, std::span<const Tensor> accumulators, DType dtype,
                          const PassBuilder& build);

// An update of each rank's own rows, made to use the norm of everyone's gradients and to hand the new weights
// round. Given an empty program, it does just the latter.
Program sharing_updates(const Model& model, Program update);

}  // namespace tonic
