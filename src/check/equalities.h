#pragma once

// Cases for the bit equalities that the numerics contract rests on, at any size.

#include "check/cases.h"

namespace tonic {

// In these three, results that share a name must be equal.

// A GEMM of `all_rows`, and of fewer and fewer of them. Different counts go to different kernels and
// libraries.
void emit_batches(Rig& rig, int64_t outputs, int64_t inputs, const Encoding& encoding, int64_t all_rows);

// A GEMM of experts, and a dense one for each.
void emit_experts_and_dense(Rig& rig, const std::vector<double>& offsets, int64_t outputs, int64_t inputs,
                            const Encoding& encoding);

// Attention over one sequence as in training, and again from a KV cache in steps of prompts and of replies.
void emit_attention_steps(Rig& rig, const Heads& heads, int window, bool fp8_cache, int length);

// The rest must give the same bits with and without fusion.

enum class Before : uint8_t { nothing, norm, norm_of_sum, layer_norm_then_sum };
enum class After : uint8_t { nothing, glu, rotation, clipped_rotation_to_fp8 };

struct ProjectionCase {
  std::string name;
  int64_t inputs;
  int64_t outputs;
  Before before;
  After after;
  Heads heads{};
};

// Returns the GEMM's input.
Tensor emit_prologue(Rig& rig, Before before, int64_t rows, int64_t width);

// A GEMM with the ops on either side of it, for each number of rows.
void emit_projections(Rig& rig, const ProjectionCase& shape, const Encoding& encoding,
                      const std::vector<int64_t>& row_counts);

// Small instances of all these, which still reach each of a GPU's kernels.
void add_equality_cases(OpCases& cases);

}  // namespace tonic
