#include "runtime/calibration.h"

#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "chat/chat_template.h"
#include "core/error.h"
#include "core/random.h"
#include "data/in_order.h"
#include "engine/generate.h"
#include "runtime/generator.h"

namespace tonic {
namespace {

constexpr int64_t kHeldOutTokens = 4096;

// A chat up to the first word that its user says, from where a model writes both sides. Empty if it cannot
// chat.
std::vector<int32_t> chat_opening(const Tokenizer& tokenizer) try {
  const std::optional<ChatTemplate> chat = ChatTemplate::of(tokenizer);
  const Json messages = Json::array({{{"role", "user"}, {"content", ""}}});
  return chat ? chat->apply(messages, {.add_generation_prompt = false, .continue_final_message = true}).ids
              : std::vector<int32_t>{};
} catch (const Error&) {
  return {};
}

}  // namespace

// A Hessian takes many times more tokens than it has rows.
int64_t CalibrationText::tokens_for(const ModelSpec& spec) {
  int64_t widest = 0;
  for (const Parameter& parameter : ParameterTable(spec))
    widest = std::max(widest, parameter.cols * parameter.experts / parameter.active_experts);
  return std::clamp<int64_t>(16 * widest, kHeldOutTokens, 1 << 18);
}

CalibrationText::CalibrationText(const ModelSource& source, const DataSpec& data, const DeviceOptions& device,
                                 bool calibrates)
    : length_(std::min(kLongest, source.spec().context)) {
  const int64_t tokens = kHeldOutTokens + (calibrates ? tokens_for(source.spec()) : 0);
  data.sources.empty() ? generate(source, device, tokens) : read(source, data, tokens);

  const int64_t most = calibrates ? std::max<int64_t>(std::ssize(sequences_) / 4, 1) : std::ssize(sequences_);
  for (int64_t held = 0; held < kHeldOutTokens && held_out_ < most;)
    held += std::ssize(sequences_[held_out_++]);
}

// It samples the first documents of each source, so that one that is sorted by subject shows several.
void CalibrationText::read(const ModelSource& source, const DataSpec& data, int64_t tokens) {
  constexpr int64_t kDocuments = 16384;
  const std::optional<Tokenizer> tokenizer = source.tokenizer_if_any();
  std::multimap<uint64_t, Sequence> sample;  // By a random rank, of which the lowest stay.
  int64_t sampled = 0;
  uint64_t seen = 0;
  const auto visit = [&](const Source& /*source*/, std::span<const Example> examples) {
    for (const Example& example : examples) {
      for (std::span rest(example.ids); rest.size() > 1;) {
        const std::span window = rest.first(std::min<size_t>(length_, rest.size()));
        rest = rest.subspan(window.size());
        sample.emplace(Random(0).bits(seen++), Sequence(window.begin(), window.end()));
        for (sampled += std::ssize(window); sampled - std::ssize(sample.rbegin()->second) >= tokens;)
          sampled -= std::ssize(sample.extract(std::prev(sample.end())).mapped());
      }
    }
  };
  for_each_example(data, tokenizer ? &*tokenizer : nullptr,
                   {.vocabulary = source.spec().vocabulary, .seq_len = length_, .documents = kDocuments},
                   visit);
  for (auto& [_, sequence] : sample) sequences_.push_back(std::move(sequence));
  require(sequences_.size() > 1, "{} is too short to calibrate on: it has {} tokens",
          fmt::join(data.sources, ", "), sampled);
}

// Every other sequence is a chat. The rest go on from one of the commoner tokens, and none stops early.
void CalibrationText::generate(const ModelSource& source, const DeviceOptions& device, int64_t tokens) {
  const std::optional<Tokenizer> tokenizer = source.tokenizer_if_any();
  const Sequence text = tokenizer ? tokenizer->encode("") : Sequence{};
  const Sequence chat = tokenizer ? chat_opening(*tokenizer) : Sequence{};
  sequences_.resize(ceil_div(tokens, length_));
  for (uint64_t index = 0; index < sequences_.size(); ++index) {
    const bool is_chat = index % 2 == 1 && !chat.empty() && std::ssize(chat) < length_ / 2;
    sequences_[index] = is_chat ? chat : text;
    if (!is_chat)
      sequences_[index].push_back(
          static_cast<int32_t>(Random(0).below(index, ceil_div(source.spec().vocabulary, 4))));
  }

  const auto request_of = [&](int64_t index) {
    return Request{.prompt = sequences_[index],
                   .max_tokens = length_,
                   .sampling = {.seed = static_cast<uint64_t>(index), .temperature = 1}};
  };
  Generator::run(source, {.device = device, .context = length_}, {}, [&](Generator& generator) {
    Scheduler scheduler(generator.runner().limits());
    tonic::generate(generator.runner(), scheduler, std::ssize(sequences_), request_of,
                    [&](const Update& update) {
                      for (const Token& token : update.tokens) sequences_[update.request].push_back(token.id);
                      return true;
                    });
  });
}

std::vector<Excerpt> CalibrationText::excerpts(int64_t first, int64_t end) const {
  std::vector<Excerpt> all;
  for (const std::span ids : std::span(sequences_).subspan(first, end - first))
    all.push_back({ids.first(ids.size() - 1), ids.subspan(1)});
  return all;
}

}  // namespace tonic
