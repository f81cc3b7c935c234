#pragma once

// Sources read once through, in the order of their files.

#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "data/records/examples.h"
#include "data/records/record_layout.h"

namespace tonic {

// Calls visit(record) until it returns false. Broken records come too. Returns what became of the fields.
FieldUse for_each_record(const Source& source, const std::function<bool(Record)>& visit);

struct InOrder {
  static constexpr int64_t kAll = std::numeric_limits<int32_t>::max();

  int64_t vocabulary = 0;
  int64_t seq_len = kAll;        // Chats are split at turns to fit it.
  int64_t documents = kAll;      // The most to visit of each source.
  int64_t summarized_bytes = 0;  // So much of a source is summarized, even if less is visited.
};

// Passes on the examples some megabytes at a time, and returns a summary of each source for the user. Throws
// for a source without any.
std::vector<std::string> for_each_example(
    const DataSpec& data, const Tokenizer* tokenizer, const InOrder& options,
    const std::function<void(const Source&, std::span<const Example>)>& visit);

}  // namespace tonic
