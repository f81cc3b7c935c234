#pragma once

// Text from a model in training, so that a person can judge it as it goes.

#include <optional>
#include <span>
#include <vector>

#include "data/excerpt.h"
#include "text/tokenizer.h"
#include "train/report/step_record.h"
#include "train/run/data_parallel.h"

namespace tonic {

using Prompt = std::vector<int32_t>;

// The start of the first of the excerpts that has a suitable one: a few words of text, or a chat up to its
// first answer.
std::optional<Prompt> opening_of(std::span<const Excerpt> excerpts);

// Continues each prompt with the inference engine, on the model's own weights. The random draws are the same
// on every call, so samples differ only by what the model has learned.
std::vector<TextSample> draw_samples(DataParallel& replicas, const Tokenizer& tokenizer,
                                     std::span<const Prompt> prompts, int64_t max_tokens,
                                     const std::vector<int32_t>& stop_tokens);

}  // namespace tonic
