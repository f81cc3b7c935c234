#include "train/run/monitor.h"

#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "chat/chat_template.h"
#include "core/error.h"

namespace tonic {
namespace {

constexpr size_t kMostSamples = 4;

Prompt given_prompt(const TrainingJob& job, bool is_chat) {
  const std::string& text = job.settings.sample_prompt;
  require(job.tokenizer.has_value(), "--sample-prompt needs a model with a tokenizer");
  const auto chat = is_chat ? ChatTemplate::of(*job.tokenizer) : std::nullopt;
  return chat ? chat->apply(Json::array({{{"role", "user"}, {"content", text}}})).ids
              : job.tokenizer->encode_plain(text);
}

// On one line, and with nothing that a terminal would obey.
std::string for_terminal(const std::string& text) {
  std::string shown = Json(text).dump();
  for (size_t at = 0; (at = shown.find('\xC2', at)) != std::string::npos; ++at) {
    if (static_cast<uint8_t>(shown[at + 1]) < 0xA0) shown.replace(at, 2, "?");  // The C1 controls.
  }
  return shown;
}

}  // namespace

Monitor::Monitor(const TrainingJob& job, const TokenStream& stream, DataParallel& replicas)
    : job_(job), stream_(stream), replicas_(replicas) {
  if (!job.settings.sample_prompt.empty()) {
    prompts_ = {given_prompt(job, stream.has_chats())};
    const int64_t context = replicas.trainer().model().format().context;
    require(std::ssize(prompts_.front()) < context,
            "--sample-prompt has {} tokens, but must have fewer than {}", prompts_.front().size(), context);
    return;
  }
  for (const SourceInfo& source : stream.eval_sources().empty() ? stream.sources() : stream.eval_sources()) {
    const std::optional<Prompt> opening = opening_of(source.held_out);
    if (opening && prompts_.size() < kMostSamples) prompts_.push_back(*opening);
  }
}

void Monitor::offer_prompts(std::span<const Row> rows) {
  for (const Row& row : rows) {
    if (!prompts_.empty()) return;
    if (const auto opening = opening_of(row)) prompts_ = {*opening};
  }
}

void Monitor::evaluate(StepRecord& record, Progress& progress) {
  score(record, progress);
  if (job_.tokenizer && job_.settings.sample_tokens > 0 && !prompts_.empty()) sample(record, progress);
}

// Sources count as they do in training, however much each holds out. Those of --eval-data count by their
// tokens.
void Monitor::score(StepRecord& record, Progress& progress) {
  std::vector<double> losses;
  double sum = 0;
  double weight = 0;
  for (const SourceInfo& source : stream_.sources()) {
    losses.push_back(source.held_out.empty() ? NAN : replicas_.score(source.held_out).loss());
    if (source.held_out.empty()) continue;
    sum += source.weight * losses.back();
    weight += source.weight;
  }
  for (const SourceInfo& source : stream_.eval_sources()) {
    const Score score = replicas_.score(source.held_out);
    sum += score.nats;
    weight += static_cast<double>(score.targets);
  }
  if (weight == 0) return;
  record.held_out_loss = sum / weight;
  record.source_losses = losses;
  progress.note(fmt::format("step {}: held-out loss {:.3f}{}", record.step, sum / weight,
                            losses.size() > 1 && stream_.eval_sources().empty()
                                ? fmt::format(" ({:.3f})", fmt::join(losses, ", "))
                                : ""));
}

void Monitor::sample(StepRecord& record, Progress& progress) {
  try {
    record.samples =
        draw_samples(replicas_, *job_.tokenizer, prompts_, job_.settings.sample_tokens, job_.model.eos_ids);
    progress.note(fmt::format("step {}: sample {}", record.step, for_terminal(record.samples.front().text)));
  } catch (const Error& error) {
    // A lack of memory for a sample is no reason to lose a run.
    progress.note(fmt::format("step {}: no sample: {}", record.step, error.what()));
  }
}

}  // namespace tonic
