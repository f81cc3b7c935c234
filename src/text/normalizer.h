#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "text/field.h"
#include "text/marked_text.h"

namespace tonic {

// The "normalizer" of tokenizer.json: Unicode normal forms, Prepend and Replace.
class Normalizer {
 public:
  explicit Normalizer(const Field& field);

  bool empty() const { return steps_.empty(); }

  // What replaces plain text is plain.
  MarkedText apply(MarkedView input) const;
  std::string apply(std::string_view input) const;

 private:
  std::vector<std::function<MarkedText(MarkedView input, size_t max_bytes)>> steps_;
};

}  // namespace tonic
