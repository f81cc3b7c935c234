#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

#include "text/field.h"

struct pcre2_real_code_8;

namespace tonic {

// A regular expression in the dialect of tokenizer.json (Oniguruma's), run by PCRE2.
class Pattern {
 public:
  explicit Pattern(std::string_view regex);
  static Pattern literal(std::string_view text);

  // {"Regex": ...} or {"String": ...}
  static Pattern from_json(const Field& field);

  // Whether it matches anywhere in valid UTF-8.
  bool matches(std::string_view text) const { return find(text, 0, false).has_value(); }

  // Cuts valid UTF-8 into matches and the gaps between them, calling visit(part, is_match) for each in order.
  // Gaps are never empty; matches may be.
  template <class Visit>
  void scan(std::string_view text, const Visit& visit) const {
    size_t done = 0;
    for (bool follows_match = false; const auto match = find(text, done, follows_match);
         follows_match = true) {
      const size_t begin = match->data() - text.data();
      if (begin > done) visit(text.substr(done, begin - done), false);
      visit(*match, true);
      done = begin + match->size();
    }
    if (done < text.size()) visit(text.substr(done), false);
  }

 private:
  std::optional<std::string_view> find(std::string_view text, size_t from, bool follows_match) const;

  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace tonic
