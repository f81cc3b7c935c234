#include "data/tally.h"

#include <algorithm>

#include <fmt/format.h>

#include "data/packing.h"
#include "data/wording.h"

namespace tonic {
namespace {

void add_document(Tally& tally, std::span<const Example> examples, int64_t seq_len) {
  const Example& first = examples.front();
  const auto any = [&](const auto& holds) { return std::ranges::any_of(examples, holds) ? 1 : 0; };
  const auto trained_in_row = [&](const Example& example) { return usable_part(example, seq_len).trained(); };
  const auto loses = [&](const Example& example) {
    return trained_in_row(example) < example.trained().trained();
  };

  ++tally.documents;
  tally.chats += first.is_chat ? 1 : 0;
  if (!first.shape.empty()) tally.shapes.insert(first.shape);
  tally.fields.left_out.insert(first.fields_left_out.begin(), first.fields_left_out.end());
  tally.spell_characters += first.spelling == Spelling::characters ? 1 : 0;
  tally.spell_tokens += first.spelling == Spelling::tokens ? 1 : 0;
  for (const Example& example : examples) {
    tally.tokens += usable_part(example, seq_len).size();
    tally.trained += trained_in_row(example);
    if (example.has_prompt)
      tally.longest_prompted = std::max(tally.longest_prompted, usable_part(example, INT32_MAX).size());
  }
  if (!first.has_prompt) return;
  ++tally.prompted;
  tally.split += any(std::mem_fn(&Example::lacks_history));
  tally.cut += any([&](const Example& example) { return loses(example) && trained_in_row(example) > 0; });
  tally.dropped +=
      any([&](const Example& example) { return loses(example) && trained_in_row(example) == 0; });
  tally.unanswered += first.trained().trained() == 0 ? 1 : 0;
  tally.lack_reasoning += any(std::mem_fn(&Example::lacks_reasoning));
}

}  // namespace

void Tally::add(int64_t record_count, std::span<const Example> examples, int64_t seq_len) {
  records += record_count;
  while (!examples.empty()) {
    const auto is_of_another = [&](const Example& example) { return example.id != examples.front().id; };
    const size_t count = std::ranges::find_if(examples, is_of_another) - examples.begin();
    add_document(*this, examples.first(count), seq_len);
    examples = examples.subspan(count);
  }
}

std::string describe_findings(const Source& source, const Tally& tally, bool is_whole) {
  constexpr size_t kMostFilesShown = 4;
  std::string text = fmt::format(
      "; read as {}", tally.shapes.empty() ? "documents" : fmt::to_string(fmt::join(tally.shapes, " and ")));
  if (!tally.fields.read.empty()) text += " from " + some_names(tally.fields.read, kMostFieldsShown);
  text += fmt::format("; {:.0f}% of the tokens trained",
                      100.0 * tally.trained / std::max<int64_t>(tally.tokens, 1));
  if (!tally.fields.left_out.empty())
    text += "; fields left out: " + some_names(tally.fields.left_out, kMostFieldsShown);
  for (const auto& [reason, names] : source.left_out) {
    text += fmt::format("; {} left out {}: {}", counted(std::ssize(names), "file"), reason,
                        some_names(names, kMostFilesShown));
  }

  const std::string_view answered = tally.chats > 0 ? "chat" : "document";
  const auto note = [&](int64_t count, std::string_view noun, std::string_view what) {
    if (count == 0) return;
    text += fmt::format("; {} {}", counted(count, noun), what);
    if (!is_whole) text += fmt::format(" in a sample of {}", tally.records);
  };
  note(tally.split, answered, "split at turns to fit --seq-len");
  note(tally.cut, answered, "cut short by --seq-len");
  note(tally.dropped, answered, "left out for want of an answer within --seq-len");
  note(tally.unanswered, answered, "with no answer to train");
  note(tally.lack_reasoning, answered,
       "trained without reasoning, for which the chat template has no place (see --chat-template-kwargs)");
  note(tally.spell_tokens, "text", "with special tokens that are read as such (see --no-special-tokens)");
  note(tally.spell_characters, "text",
       "with special tokens that stay characters (see --allow-special-tokens)");
  note(tally.records - tally.documents, "record", "skipped");
  return text;
}

}  // namespace tonic
