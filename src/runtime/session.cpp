#include "runtime/session.h"

#include <cmath>

#include "checkpoint/staged_folder.h"
#include "server/request/completion.h"

namespace tonic {
namespace {

ServedModel text_side_of(const ModelSource& source) {
  const Tokenizer tokenizer = source.tokenizer();
  return {source.name(), tokenizer, source.eos_ids(tokenizer)};
}

// A server fills its GPU, but here a second model may follow. So the engine takes a quarter of what is free.
EngineOptions modest_engine(const Model& model) {
  const auto free = static_cast<double>(model.backend().free_bytes());
  const auto weights = static_cast<double>(model.bytes());
  return {.gpu_memory_utilization = (weights + free / 4) / (weights + free)};
}

}  // namespace

Session::Session(const ModelSource& source, int64_t seq_len)
    : text_(text_side_of(source)),
      vocabulary_(source.spec().vocabulary),
      seq_len_(seq_len != 0 ? seq_len : std::min<int64_t>(source.spec().usual_context(), 2048)) {
  require(seq_len_ > 1 && seq_len_ <= source.spec().context,
          "seq_len must be from 2 to the model's context of {}, but is {}", source.spec().context, seq_len_);
}

TokenIds Session::encode_chat(const Json& request) const {
  return read_completion(Endpoint::chat, request, text_, {.vocabulary = vocabulary_, .context = seq_len_})
      .prompts.front()
      .ids;
}

std::vector<Rollout> Session::generate(std::vector<Request> requests) {
  for (Request& request : requests) {
    check(request, {.vocabulary = vocabulary_, .context = seq_len_});
    request.max_tokens = std::min(request.max_tokens, seq_len_ - std::ssize(request.prompt));
  }
  return sample(requests);
}

std::vector<Excerpt> Session::excerpts_of(std::span<const TokenIds> sequences) const {
  std::vector<Excerpt> excerpts;
  for (const std::span<const int32_t> ids : sequences) {
    require(ids.size() > 1 && std::ssize(ids) <= seq_len_,
            "sequence {} has {} tokens, but must have from 2 to seq_len, which is {}", excerpts.size(),
            ids.size(), seq_len_);
    for (const int32_t id : ids) {
      require(id >= 0 && id < vocabulary_, "sequence {} holds token {}, but the model's ids are 0 to {}",
              excerpts.size(), id, vocabulary_ - 1);
    }
    excerpts.push_back({ids.first(ids.size() - 1), ids.subspan(1)});
  }
  return excerpts;
}

FrozenSession::FrozenSession(const ModelSource& source, const DeviceOptions& device, int64_t seq_len)
    : Session(source, seq_len),
      loaded_(load_model(source, device, Session::seq_len())),
      scoring_(*loaded_.model, Session::seq_len()),
      runner_(*loaded_.model, modest_engine(*loaded_.model)) {}

PerTarget<TargetScore> FrozenSession::score_targets(std::span<const Excerpt> excerpts) {
  PerTarget<TargetScore> scores;
  while (scores.size() < excerpts.size()) {
    const std::span<const Excerpt> batch =
        scoring_.scorer.batch().first_batch(excerpts.subspan(scores.size()));
    append_by_excerpt(scoring_.scorer.score_targets(batch), batch, scores);
  }
  return scores;
}

TrainingSession::TrainingSession(const ModelSource& source, const TrainOptions& options, int64_t seq_len,
                                 const std::optional<Path>& checkpoint)
    : Session(source, seq_len),
      backend_(open_device(options.device)),
      job_(custom_job(options, backend_->info())),
      replicas_({*backend_}, job_) {
  constexpr int64_t kUsualSequences = 64;
  Settings& settings = job_.settings;
  settings.schedule = "constant";
  settings.steps = INT32_MAX;
  settings.warmup_steps = 0;
  if (checkpoint) {
    verify_training(*checkpoint);
    require(Adapter::is_in(*checkpoint) == (settings.lora > 0), "{} was saved {} LoRA", checkpoint->string(),
            settings.lora > 0 ? "without" : "with");
    state_ = RunState::read(*checkpoint);
  }
  job_.adopt_stop_tokens(/*has_chats=*/false);
  job_.prepare_adapter(checkpoint, /*has_chats=*/false);
  replicas_.fit(settings.batch_size != Settings::kAutomatic ? settings.batch_size : kUsualSequences,
                Session::seq_len(), state_.micro_batch);
  replicas_.start(checkpoint);
  state_.data_position = "{}";  // The caller keeps its own place in its data.
  state_.device = backend_->info().kind;
  state_.micro_batch = replicas_.trainer().plan().micro_batch;
}

PerTarget<TargetScore> TrainingSession::accumulate(std::span<const TokenIds> sequences,
                                                   const PerTarget<float>& weights) {
  const std::vector<Excerpt> excerpts = excerpts_of(sequences);
  require(weights.size() == excerpts.size(), "there are {} sequences, but weights for {}", excerpts.size(),
          weights.size());
  for (size_t index = 0; index < excerpts.size(); ++index) {
    require(weights[index].size() == excerpts[index].targets.size(),
            "sequence {} has {} tokens after its first, but {} weights", index, excerpts[index].size(),
            weights[index].size());
    for (const float weight : weights[index])
      require(std::isfinite(weight), "sequence {} has a weight of {}", index, weight);
  }
  return replicas_.accumulate(excerpts, weights);
}

float TrainingSession::step(std::optional<float> learning_rate) {
  AdamControls controls = adam_controls(job_.settings, state_.step + 1, state_.step + 1 - state_.skipped);
  controls.learning_rate = learning_rate.value_or(controls.learning_rate);
  require(std::isfinite(controls.learning_rate) && controls.learning_rate >= 0,
          "the learning rate cannot be {}", controls.learning_rate);
  const float gradient_norm = replicas_.update(controls);
  ++state_.step;
  state_.skipped += std::isfinite(gradient_norm) ? 0 : 1;
  return gradient_norm;
}

void TrainingSession::save(const Path& folder) {
  require(state_.step > 0, "there is nothing to save before the first step");
  StagedFolder staged(folder);
  save_training(staged.path(), job_, replicas_.trainer(), std::bind_front(&DataParallel::read, &replicas_),
                state_);
  staged.commit();
}

}  // namespace tonic
