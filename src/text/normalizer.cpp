#include "text/normalizer.h"

#include <algorithm>
#include <cstdint>

#include <utf8proc.h>

#include "core/error.h"
#include "text/pattern.h"
#include "text/utf8.h"

namespace tonic {
namespace {

struct NormalForm {
  bool compose;
  bool compatibility;
};

int combining_class(int32_t character) { return utf8proc_get_property(character)->combining_class; }

// utf8proc_map() would do all of this, but it orders combining marks in quadratic time.
std::string to_normal_form(std::string_view text, NormalForm form) {
  constexpr int kLongestDecomposition = 18;
  const auto decompose =
      static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (form.compatibility ? UTF8PROC_COMPAT : 0));
  std::vector<int32_t> characters;
  while (!text.empty()) {
    int32_t parts[kLongestDecomposition];
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(pop_front_char(text)), parts,
                                               kLongestDecomposition, decompose, nullptr);
    characters.insert(characters.end(), parts, parts + count);
  }
  for (auto marks = characters.begin(); marks != characters.end();) {
    const auto end = std::find_if(marks, characters.end(), [](int32_t c) { return combining_class(c) == 0; });
    if (end - marks > 1) std::ranges::stable_sort(marks, end, {}, combining_class);
    marks = std::find_if(end, characters.end(), combining_class);
  }
  if (form.compose) {
    const auto compose = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    characters.resize(utf8proc_normalize_utf32(characters.data(), std::ssize(characters), compose));
  }
  std::string normal;
  for (const int32_t character : characters) append_utf8(normal, character);
  return normal;
}

// U+11A7 combines with nothing, but utf8proc 2.8 drops it after a Hangul syllable.
void append_normal_form(MarkedText& output, MarkedView input, NormalForm form) {
  const bool plain = input.has_plain();
  for (std::string_view rest = input.text; !rest.empty();) {
    const std::string_view part = rest.substr(0, rest.find("\u11A7", 1));
    output.append(to_normal_form(part, form), plain);
    rest.remove_prefix(part.size());
  }
}

// ASCII is normal and never combines with what precedes it, so only the runs of other characters need work,
// each with the one character before it.
MarkedText normalize(MarkedView input, NormalForm form) {
  const auto is_ascii = [](char byte) { return (byte & 0x80) == 0; };
  const char* const end = input.text.data() + input.text.size();
  MarkedText output;
  for (const char* done = input.text.data(); done != end;) {
    const char* run = std::find_if_not(done, end, is_ascii);
    const char* const run_end = std::find_if(run, end, is_ascii);
    if (run != done) --run;
    output.append(input.slice({done, run}));
    append_normal_form(output, input.slice({run, run_end}), form);
    done = run_end;
  }
  return output;
}

MarkedText prepend(MarkedView input, std::string_view prefix) {
  MarkedText output;
  if (!input.text.empty()) output.append(prefix, false);
  output.append(input);
  return output;
}

MarkedText replace(MarkedView input, const Pattern& pattern, std::string_view content, size_t max_bytes) {
  MarkedText output;
  pattern.scan(input.text, [&](std::string_view part, bool is_match) {
    if (is_match) {
      output.append(content, input.slice(part).has_plain());
    } else {
      output.append(input.slice(part));
    }
    require(output.text.size() <= max_bytes, "the tokenizer's Replace steps make the text too long");
  });
  return output;
}

}  // namespace

Normalizer::Normalizer(const Field& field) {
  for (const Field& step : field.steps("normalizers")) {
    const std::string& type = step["type"].string();
    if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
      const NormalForm form{.compose = type.back() == 'C', .compatibility = type[2] == 'K'};
      steps_.emplace_back([form](MarkedView input, size_t) { return normalize(input, form); });
    } else if (type == "Prepend") {
      steps_.emplace_back(
          [prefix = step["prepend"].string()](MarkedView input, size_t) { return prepend(input, prefix); });
    } else if (type == "Replace") {
      steps_.emplace_back(
          [pattern = Pattern::from_json(step["pattern"]), content = step["content"].string()](
              MarkedView input, size_t max_bytes) { return replace(input, pattern, content, max_bytes); });
    } else {
      step["type"].refuse();
    }
  }
}

MarkedText Normalizer::apply(MarkedView input) const {
  constexpr size_t kMaxGrowth = 64;
  MarkedText text;
  text.append(input);
  for (const auto& step : steps_) text = step(text.view(), kMaxGrowth * (input.text.size() + 1));
  return text;
}

std::string Normalizer::apply(std::string_view input) const {
  return apply({input, std::string(input.size(), 0)}).text;
}

}  // namespace tonic
