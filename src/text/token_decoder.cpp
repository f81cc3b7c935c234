#include "text/token_decoder.h"

#include <charconv>
#include <cstdint>

#include "text/byte_alphabet.h"
#include "text/pre_tokenizer.h"

namespace tonic {

TokenDecoder::TokenDecoder(const Field& field) {
  if (field.is_null()) {
    space_between_ = true;
    leading_spaces_ = 1;
  }
  // First come steps that rewrite each token, then those that make it bytes, then those on the joined text.
  enum { start, rewritten, bytes, joined, stripped } stage = start;
  for (const Field& step : field.steps("decoders")) {
    const std::string& type = step["type"].string();
    if (type == "Replace" && stage == start) {
      replace_.emplace(step);
      stage = rewritten;
    } else if (type == "Metaspace" && stage == start) {
      space_mark_ = step["replacement"].string();
      if (prepend_scheme_of(step) != PrependScheme::never) leading_spaces_ = std::string::npos;
      stage = rewritten;
    } else if (type == "ByteFallback" && stage < bytes) {
      byte_fallback_ = true;
      stage = bytes;
    } else if (type == "ByteLevel" && stage < bytes) {
      byte_level_ = true;
      stage = joined;
    } else if (type == "Fuse" && stage <= joined) {
      stage = joined;
    } else if (type == "Strip" && stage == joined && leading_spaces_ == 0) {
      const double spaces = step["start"].number();
      if (step["content"].string() != " " || spaces > 1 || step["stop"].number() != 0) step.refuse();
      leading_spaces_ = spaces == 1 ? 1 : 0;
      stage = stripped;
    } else {
      step["type"].refuse("is not supported here");
    }
  }
}

std::string TokenDecoder::bytes_of(std::string token) const {
  if (replace_) token = replace_->apply(token);
  if (!space_mark_.empty()) {
    for (size_t at = 0; (at = token.find(space_mark_, at)) != std::string::npos; ++at) {
      token.replace(at, space_mark_.size(), " ");
    }
  }
  if (byte_level_) return unspell_bytes(token).value_or(token);
  if (byte_fallback_ && token.size() == 6 && token.starts_with("<0x") && token.ends_with('>')) {
    uint8_t byte = 0;
    if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) return {static_cast<char>(byte)};
  }
  return space_between_ ? " " + token : token;
}

}  // namespace tonic
