#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "text/field.h"
#include "text/pattern.h"

namespace tonic {

// How the ByteLevel step finds words: GPT-2's expression.
const Pattern& byte_level_words();

// Whether a Metaspace step marks the start of no text, of the first only, or of every one.
enum class PrependScheme { never, first, always };
PrependScheme prepend_scheme_of(const Field& metaspace);

// The "pre_tokenizer" of tokenizer.json: it cuts text into the words within which BPE merges.
class PreTokenizer {
 public:
  using Emit = std::function<void(std::string_view word)>;

  explicit PreTokenizer(const Field& field);

  // `at_start` says that nothing comes before `text`, not even an added token.
  void split(std::string_view text, bool at_start, const Emit& emit) const { run(0, text, at_start, emit); }

 private:
  // Each declared step is one or more of these.
  struct Split {
    enum Behavior { removed, isolated, merged_with_previous, merged_with_next, contiguous };

    Pattern pattern;
    Behavior behavior = isolated;
    bool invert = false;
  };
  struct Prefix {
    std::string text;
    bool first_only = false;
  };
  struct ReplaceSpaces {
    std::string replacement;
  };
  struct SpellBytes {};

  static Split::Behavior behavior_of(const Field& field);
  void add(const Field& step);

  // Passes `text` through the steps from `index` on.
  void run(size_t index, std::string_view text, bool at_start, const Emit& emit) const;

  std::vector<std::variant<Split, Prefix, ReplaceSpaces, SpellBytes>> steps_;
  bool spells_bytes_ = false;
};

}  // namespace tonic
