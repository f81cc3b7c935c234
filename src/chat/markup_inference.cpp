#include "chat/markup_inference.h"

#include <algorithm>
#include <array>
#include <cctype>

#include <boost/algorithm/string/replace.hpp>

namespace tonic {
namespace {

using Syntax = CallFormat::Syntax;
using View = std::string_view;

constexpr View kTagOpeners = "<[";
constexpr View kTagClosers = ">]";

// Removes and returns the text before the word, and removes the word.
std::optional<View> take_through(View& text, View word) {
  const size_t at = text.find(word);
  if (at == View::npos) return std::nullopt;
  const View before = text.substr(0, at);
  text.remove_prefix(at + word.size());
  return before;
}

// Two different tags may begin or end alike, so these two never give part of one.
size_t shared_start(View one, View other) {
  const View start = one.substr(0, std::ranges::mismatch(one, other).in1 - one.begin());
  const size_t opener = start.find_last_of(kTagOpeners);
  return opener != View::npos && start.find_first_of(kTagClosers, opener) == View::npos ? opener
                                                                                        : start.size();
}

size_t shared_end(View one, View other) {
  const size_t size =
      std::mismatch(one.rbegin(), one.rend(), other.rbegin(), other.rend()).first - one.rbegin();
  return size - std::min(one.substr(one.size() - size).find_first_of(kTagOpeners), size);
}

// The calls without the turn around them, or the empty reasoning before them.
View calls_alone(const SampleTurns& turns, const ReasoningTags& reasoning) {
  View calls = turns.calls.substr(shared_start(turns.calls, turns.prompt));
  if (calls.find(reasoning.end) < calls.find(kSampleNames[0])) take_through(calls, reasoning.end);
  View ending = turns.answer;
  if (take_through(ending, kSampleAnswer)) calls.remove_suffix(shared_end(calls, ending));
  return without_layout(calls);
}

std::string with_slots(View text) {
  std::string markup(text);
  for (const View name : kSampleNames) boost::replace_all(markup, name, std::string{kNameSlot});
  for (const View id : kSampleIds) boost::replace_all(markup, id, std::string{kWordSlot});
  const auto is_in_word = [&](size_t at) {
    return at < markup.size() && std::isalnum(static_cast<unsigned char>(markup[at])) != 0;
  };
  for (size_t at = 0; at < markup.size(); ++at) {
    const bool is_counter =
        (markup[at] == '0' || markup[at] == '1') && !is_in_word(at - 1) && !is_in_word(at + 1);
    if (is_counter) markup[at] = kWordSlot;
  }
  return markup;
}

std::string marker_of(View first) {
  if (first.empty() || kTagOpeners.find(first.front()) == View::npos) return {};
  const View literal = first.substr(0, first.find_first_of(std::string{kNameSlot, kWordSlot}));
  return std::string(literal.substr(0, std::min(literal.find_first_of(kTagClosers), literal.size()) + 1));
}

// The text before each key and each value of one call. The first reaches back to the end of the call before.
using Gaps = std::array<View, 2 * std::size(kSampleKeys)>;

std::optional<Gaps> take_gaps(View& text) {
  const std::string number = std::to_string(kSampleNumber);
  const Gaps words = {kSampleKeys[0], kSampleText, kSampleKeys[1], number, kSampleKeys[2], kSampleText};
  Gaps gaps;
  for (size_t i = 0; i < gaps.size(); ++i) {
    const std::optional<View> gap = take_through(text, words[i]);
    if (!gap) return std::nullopt;
    gaps[i] = *gap;
  }
  return gaps;
}

// The last word in double quotes that ends before `end`.
View quoted_before(View text, size_t end) {
  text = text.substr(0, text.rfind('"', end - 1));
  return text.substr(text.rfind('"') + 1);
}

// Finds the syntax and the members' markup from the gaps, and then what lies outside a call's body.
class BodyInference {
 public:
  BodyInference(const Gaps& gaps, CallFormat& format) : format_(format) {
    const size_t bracket = gaps[0].find_last_of("{(");
    const View inside = bracket == View::npos ? "none" : gaps[0].substr(bracket + 1);
    if (without_layout(inside).empty() || without_layout(inside) == "\"" || without_layout(inside) == "'") {
      infer_literal(gaps, gaps[0][bracket], inside);
    } else {
      infer_tagged(gaps);
    }
  }

  // Of the gap before a first key.
  View before_body(View gap) const {
    if (format_.syntax == Syntax::tagged) return gap.substr(0, gap.size() - before_key_.size());
    const size_t bracket = gap.find_last_of("{(");
    return gap.substr(0, format_.syntax == Syntax::object ? gap.rfind('{', bracket - 1) : bracket);
  }

  // Of the gap after a last value. Nothing, if the body does not end as it should.
  std::optional<View> after_body(View gap) const {
    const bool is_tagged = format_.syntax == Syntax::tagged;
    const View closer = is_tagged ? format_.text_member.after : View(format_.brackets).substr(1);
    if (closer.empty() || !take_through(gap, closer)) return std::nullopt;
    if (format_.syntax == Syntax::object && !take_through(gap, "}")) return std::nullopt;
    return gap;
  }

 private:
  void infer_members(const Gaps& gaps) {
    const auto before_value = [&](View gap) {
      return std::string(before_key_) + kKeySlot + std::string(gap);
    };
    const auto after_value = [&](View gap) {
      gap.remove_suffix(std::min(before_key_.size() + format_.separator.size(), gap.size()));
      return std::string(gap);
    };
    format_.text_member = {before_value(gaps[1]), after_value(gaps[2])};
    format_.other_member = {before_value(gaps[3]), after_value(gaps[4])};
  }

  void infer_tagged(const Gaps& gaps) {
    format_.syntax = Syntax::tagged;
    before_key_ = gaps[2].substr(gaps[2].size() - shared_end(gaps[2], gaps[0]));
    if (!before_key_.empty()) infer_members(gaps);
  }

  void infer_literal(const Gaps& gaps, char bracket, View before_key) {
    before_key_ = before_key;
    format_.brackets = bracket == '{' ? "{}" : "()";
    if (without_layout(before_key).empty()) {
      format_.syntax = Syntax::literal;
      format_.separator = gaps[4].substr(0, gaps[4].size() - before_key.size());
      infer_members(gaps);
      if (format_.text_member.after.starts_with('<')) format_.quote = format_.text_member.after;
      return;
    }
    // In an object the name is a value, so a key and a colon come before it.
    const View head = gaps[0].substr(0, gaps[0].size() - before_key.size() - 1);
    const size_t name = head.rfind('"' + std::string(kSampleNames[0]) + '"');
    const bool is_value = name != View::npos && without_layout(head.substr(0, name)).ends_with("\":");
    format_.syntax = is_value ? Syntax::object : Syntax::json;
    if (!is_value) return;
    format_.name_key = quoted_before(head, name);
    format_.arguments_key = quoted_before(head, head.size());
  }

  CallFormat& format_;
  View before_key_;
};

}  // namespace

std::optional<CallFormat> infer_calls(const SampleTurns& turns, const ReasoningTags& reasoning) {
  if (turns.calls.find("to=functions." + std::string(kSampleNames[0])) != View::npos) return harmony_calls();
  View rest = calls_alone(turns, reasoning);
  const std::optional<Gaps> first = take_gaps(rest);
  if (!first || first->front().find(kSampleNames[0]) == View::npos) return std::nullopt;

  CallFormat format;
  const BodyInference body(*first, format);
  format.first = with_slots(body.before_body(first->front()));
  format.marker = marker_of(format.first);
  if (const std::optional<Gaps> second = take_gaps(rest))
    format.next = with_slots(body.after_body(body.before_body(second->front())).value_or(""));
  const std::optional<View> last = body.after_body(rest);
  if (!last) return std::nullopt;
  format.last = with_slots(*last);
  return format;
}

std::optional<ReasoningTags> infer_reasoning(View turn) {
  const View before = without_layout(take_through(turn, kSampleThought).value_or(""));
  const View after = without_layout(turn);
  const size_t opener = before.find_last_of(kTagOpeners);
  const size_t closer = after.find_first_of(kTagClosers);
  if (opener == View::npos || closer == View::npos || after.find_first_of(kTagOpeners) != 0)
    return std::nullopt;
  return ReasoningTags{std::string(before.substr(opener)), std::string(after.substr(0, closer + 1))};
}

}  // namespace tonic
