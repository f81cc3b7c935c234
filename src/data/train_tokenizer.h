#pragma once

#include <functional>
#include <string_view>

#include "data/data_spec.h"
#include "text/bpe_trainer.h"

namespace tonic {

// Trains a byte-level BPE on the sources' text, or on a sample of it if there is much. The process stays
// within `memory`, or 128 MiB if that is more, by taking a smaller sample. A long job gives `note` lines for
// the user.
Tokenizer train_tokenizer(
    const DataSpec& data, int64_t vocab_size, int64_t memory = BpeTrainer::kAmpleMemory,
    const std::function<void(std::string_view)>& note = [](std::string_view) {});

}  // namespace tonic
