#include "train/run/samples.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "chat/chat_template.h"

namespace tonic {
namespace {

// On one line, and with nothing that a terminal would obey.
std::string for_terminal(const std::string& text) {
  std::string shown = Json(text).dump();
  for (size_t at = 0; (at = shown.find('\xC2', at)) != std::string::npos; ++at) {
    if (static_cast<uint8_t>(shown[at + 1]) < 0xA0) shown.replace(at, 2, "?");  // The C1 controls.
  }
  return shown;
}

}  // namespace

Samples::Samples(const TrainingJob& job, DataParallel& replicas, bool has_chats)
    : job_(job), replicas_(replicas) {
  const std::string& text = job.settings.sample_prompt;
  if (text.empty()) return;
  require(job.tokenizer.has_value(), "--sample-prompt needs a model with a tokenizer");
  const auto chat = has_chats ? ChatTemplate::of(*job.tokenizer) : std::nullopt;
  prompts_ = {chat ? chat->apply(Json::array({{{"role", "user"}, {"content", text}}})).ids
                   : job.tokenizer->encode_plain(text)};
  const int64_t context = replicas.trainer().model().format().context;
  require(std::ssize(prompts_.front()) < context,
          "--sample-prompt has {} tokens, but must have fewer than {}", prompts_.front().size(), context);
}

void Samples::offer(std::span<const Excerpt> excerpts) {
  constexpr int64_t kTextTokens = 10;
  constexpr int64_t kMostTokens = 512;
  if (!job_.settings.sample_prompt.empty() || prompts_.size() == kMost) return;
  for (const Excerpt& excerpt : excerpts) {
    const auto answer = std::ranges::find_if(excerpt.targets, [](int32_t id) { return id != kNoTarget; });
    const int64_t untrained = answer - excerpt.targets.begin();
    const int64_t length = untrained > 0 ? untrained + 1 : std::min(kTextTokens, excerpt.size() / 2);
    if (length > 1 && length < std::min(excerpt.size(), kMostTokens)) {
      prompts_.emplace_back(excerpt.tokens.begin(), excerpt.tokens.begin() + length);
      return;
    }
  }
}

void Samples::draw(StepRecord& record, Progress& progress) try {
  constexpr int64_t kStepTokens = 64;  // Small, since the trainer has taken nearly all the memory.
  const int64_t max_tokens = job_.settings.sample_tokens;
  if (!job_.tokenizer || max_tokens == 0 || prompts_.empty()) return;
  EngineOptions options{.max_sequences = 1, .step_tokens = kStepTokens};
  std::vector<Request> requests;
  for (const std::vector<int32_t>& prompt : prompts_) {
    options.cache_tokens = std::max(options.cache_tokens, std::ssize(prompt) + max_tokens);
    requests.push_back({.prompt = prompt,
                        .max_tokens = max_tokens,
                        .sampling = {.seed = requests.size(), .temperature = 0.7F},
                        .stop_tokens = job_.model.eos_ids});
  }
  replicas_.with_runner(options, [&](Runner& runner) {
    for (const Rollout& rollout : roll_out(runner, requests, {})) {
      record.samples.push_back({job_.tokenizer->decode(rollout.prompt()),
                                job_.tokenizer->decode(rollout.reply(), {.continuation = true})});
    }
  });
  note_first(record, progress);
} catch (const Error& error) {
  // A lack of memory for a sample is no reason to lose a run.
  progress.note(fmt::format("step {}: no sample: {}", record.step, error.what()));
}

void Samples::note_first(const StepRecord& record, Progress& progress) {
  progress.note(fmt::format("step {}: sample {}", record.step, for_terminal(record.samples.front().text)));
}

}  // namespace tonic
