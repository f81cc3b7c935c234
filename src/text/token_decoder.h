#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "text/field.h"
#include "text/normalizer.h"

namespace tonic {

// The "decoder" of tokenizer.json, in the form that streaming needs: the bytes of each token by itself, and
// the spaces to drop from the first.
class TokenDecoder {
 public:
  explicit TokenDecoder(const Field& field);

  std::string bytes_of(std::string token) const;
  size_t leading_spaces() const { return leading_spaces_; }

 private:
  // Applied in this order.
  std::optional<Normalizer> replace_;
  std::string space_mark_;
  bool byte_level_ = false;
  bool byte_fallback_ = false;
  bool space_between_ = false;
  size_t leading_spaces_ = 0;
};

}  // namespace tonic
