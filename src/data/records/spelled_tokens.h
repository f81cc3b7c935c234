#pragma once

// Telling a text that a chat template has written from one that merely mentions a special token.

#include <bitset>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "data/data_spec.h"
#include "text/tokenizer.h"

namespace tonic {

// What becomes of the special tokens that a text spells.
enum class Spelling : uint8_t { none, characters, tokens };

class SpelledTokens {
 public:
  SpelledTokens(const Tokenizer& tokenizer, SpecialTokens policy);

  // Where the policy is to find out, they are tokens if the text starts or ends with one, and that is BOS or
  // EOS or has another beside it.
  Spelling spelling_of(std::string_view text) const;

 private:
  static size_t first_two_bytes(std::string_view text);

  // Empty if the text starts with none.
  std::string_view token_at(std::string_view text) const;

  SpecialTokens policy_;
  std::set<std::string, std::less<>> tokens_;
  std::set<size_t, std::greater<>> sizes_;
  std::bitset<1 << 16> openings_;
  std::set<std::string, std::less<>> bos_and_eos_;
};

}  // namespace tonic
