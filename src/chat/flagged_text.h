#pragma once

// Into and out of a template's values. Their characters carry flags (jinja/text.h), which is how a message's
// text stays text whatever the template does with it.

#include <cstdint>
#include <string>
#include <vector>

#include "chat/jinja/value.h"
#include "core/json.h"
#include "text/tokenizer.h"

namespace tonic {

// Every string and key carries `flags`.
jinja::Value to_value(const Json& json, char32_t flags);

// Likewise, except that a standard role carries none: some templates build a special token from it, as in
// "<|" + role + "|>".
jinja::Value message_value(const Json& message, char32_t flags);

// Rendered text as UTF-8, with the ranges in which no special token may lie.
struct FlatText {
  explicit FlatText(jinja::TextView rendered);

  std::vector<int32_t> encode(const Tokenizer& tokenizer, int64_t max_tokens = INT64_MAX) const {
    return tokenizer.encode(text, {.add_special = false, .plain = plain, .max_tokens = max_tokens});
  }

  std::string text;
  std::vector<TextRange> plain;
};

}  // namespace tonic
