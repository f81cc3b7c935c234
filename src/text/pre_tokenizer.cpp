#include "text/pre_tokenizer.h"

#include <utility>

#include "text/byte_alphabet.h"

namespace tonic {

const Pattern& byte_level_words() {
  static const Pattern kWords(
      R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)");
  return kWords;
}

PrependScheme prepend_scheme_of(const Field& metaspace) {
  const Field scheme = metaspace["prepend_scheme"];
  if (!metaspace["add_prefix_space"].flag(true)) return PrependScheme::never;
  if (scheme.is_null() || scheme.string() == "always") return PrependScheme::always;
  if (scheme.string() == "first") return PrependScheme::first;
  if (scheme.string() == "never") return PrependScheme::never;
  scheme.refuse();
}

PreTokenizer::PreTokenizer(const Field& field) {
  for (const Field& step : field.steps("pretokenizers")) add(step);
}

PreTokenizer::Split::Behavior PreTokenizer::behavior_of(const Field& field) {
  if (field.is_null() || field.string() == "Isolated") return Split::isolated;
  if (field.string() == "Removed") return Split::removed;
  if (field.string() == "MergedWithPrevious") return Split::merged_with_previous;
  if (field.string() == "MergedWithNext") return Split::merged_with_next;
  if (field.string() == "Contiguous") return Split::contiguous;
  field.refuse();
}

void PreTokenizer::add(const Field& step) {
  const std::string& type = step["type"].string();
  if (type == "Split") {
    steps_.emplace_back(Split{Pattern::from_json(step["pattern"]), behavior_of(step["behavior"]),
                              step["invert"].flag(false)});
  } else if (type == "Digits") {
    steps_.emplace_back(Split{Pattern(step["individual_digits"].flag(false) ? R"(\p{N})" : R"(\p{N}+)")});
  } else if (type == "Punctuation") {
    steps_.emplace_back(Split{Pattern(R"([!-/:-@\[-`{-~\p{P}])"), behavior_of(step["behavior"])});
  } else if (type == "ByteLevel") {
    if (std::exchange(spells_bytes_, true)) step["type"].refuse("may come only once");
    if (step["add_prefix_space"].flag(true)) steps_.emplace_back(Prefix{" "});
    if (step["use_regex"].flag(true)) steps_.emplace_back(Split{byte_level_words()});
    steps_.emplace_back(SpellBytes{});
  } else if (type == "Metaspace") {
    const std::string& mark = step["replacement"].string();
    if (mark.empty() || mark.size() > 4 || mark.find(' ') != std::string::npos) step["replacement"].refuse();
    steps_.emplace_back(ReplaceSpaces{mark});
    const PrependScheme scheme = prepend_scheme_of(step);
    if (scheme != PrependScheme::never) steps_.emplace_back(Prefix{mark, scheme == PrependScheme::first});
    if (step["split"].flag(true)) steps_.emplace_back(Split{Pattern::literal(mark), Split::merged_with_next});
  } else {
    step["type"].refuse();
  }
}

void PreTokenizer::run(size_t index, std::string_view text, bool at_start, const Emit& emit) const {
  if (text.empty()) return;
  if (index == steps_.size()) return emit(text);
  const auto& step = steps_[index++];

  if (const auto* split = std::get_if<Split>(&step)) {
    // The word being gathered ends where the next part begins.
    const char* word = text.data();
    const auto end_word = [&](const char* end) {
      run(index, {word, end}, at_start && word == text.data(), emit);
      word = end;
    };
    bool after_match = false;
    split->pattern.scan(text, [&](std::string_view part, bool found) {
      const bool match = found != split->invert;
      const bool joins = (split->behavior == Split::merged_with_previous && match && !after_match) ||
                         (split->behavior == Split::merged_with_next && after_match && !match) ||
                         (split->behavior == Split::contiguous && match == after_match);
      if (!joins) end_word(part.data());
      if (split->behavior == Split::removed && match) word += part.size();
      after_match = match;
    });
    end_word(text.data() + text.size());
  } else if (const auto* prefix = std::get_if<Prefix>(&step)) {
    if (text.starts_with(prefix->text) || (prefix->first_only && !at_start))
      return run(index, text, at_start, emit);
    run(index, prefix->text + std::string(text), at_start, emit);
  } else if (const auto* spaces = std::get_if<ReplaceSpaces>(&step)) {
    std::string replaced;
    for (const char& byte : text) replaced += byte == ' ' ? spaces->replacement : std::string_view(&byte, 1);
    run(index, replaced, at_start, emit);
  } else {
    run(index, spell_bytes(text), at_start, emit);
  }
}

}  // namespace tonic
