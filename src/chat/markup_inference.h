#pragma once

// Finds a model's markup in what its template makes of a sample, so that a new model needs no code. The
// sample's words occur nowhere else, and whatever lies between them is markup.

#include <optional>
#include <string_view>

#include "chat/markup.h"

namespace tonic {

// Each call has three arguments, whose keys are in alphabetical order: a text, a number and a text.
constexpr std::string_view kSampleNames[] = {"probe_first", "probe_second"};
constexpr std::string_view kSampleIds[] = {"Id1234567", "Id7654321"};
constexpr std::string_view kSampleKeys[] = {"key_a", "key_b", "key_c"};
constexpr std::string_view kSampleText = "Some text";
constexpr int kSampleNumber = 31415926;
constexpr std::string_view kSampleAnswer = "Quite so";
constexpr std::string_view kSampleThought = "Let me see";

// Three renderings, each from the end of one question on.
struct SampleTurns {
  std::string_view prompt;
  std::string_view answer;
  std::string_view calls;  // Of the first name, and of the second if the template takes two.
};

// Nothing, if the template writes no calls or writes them in a way that a CallFormat cannot describe.
std::optional<CallFormat> infer_calls(const SampleTurns& turns, const ReasoningTags& reasoning);

// From a turn that has the sample's thought. Nothing, unless that stands between two tags.
std::optional<ReasoningTags> infer_reasoning(std::string_view turn);

}  // namespace tonic
