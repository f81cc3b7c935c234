#pragma once

// A model that stays on its device while a caller samples from it, scores with it and trains it, a call at a
// time.

#include <optional>
#include <span>
#include <vector>

#include "runtime/model_source.h"
#include "runtime/train.h"
#include "server/request/served_model.h"

namespace tonic {

using TokenIds = std::vector<int32_t>;

// For one thread at a time. A call that is refused for its input has changed nothing.
class Session {
 public:
  virtual ~Session() = default;

  // The most tokens in a sequence.
  int64_t seq_len() const { return seq_len_; }

  const ServedModel& text() const { return text_; }

  // The prompt that the server builds for this body of a chat request.
  TokenIds encode_chat(const Json& request) const;

  // Each reply ends at seq_len() if not before.
  std::vector<Rollout> generate(std::vector<Request> requests);

  // The log-probability of each token after a sequence's first.
  PerTarget<TargetScore> score(std::span<const TokenIds> sequences) {
    return score_targets(excerpts_of(sequences));
  }

 protected:
  // A `seq_len` of zero means the model's context, up to 2,048.
  Session(const ModelSource& source, int64_t seq_len);

  std::vector<Excerpt> excerpts_of(std::span<const TokenIds> sequences) const;

 private:
  virtual std::vector<Rollout> sample(std::span<const Request> requests) = 0;
  virtual PerTarget<TargetScore> score_targets(std::span<const Excerpt> excerpts) = 0;

  ServedModel text_;
  int64_t vocabulary_;
  int64_t seq_len_;
};

// Its weights are as the server would load them, in any encoding.
class FrozenSession final : public Session {
 public:
  FrozenSession(const ModelSource& source, const DeviceOptions& device, int64_t seq_len);

 private:
  std::vector<Rollout> sample(std::span<const Request> requests) override {
    return roll_out(runner_, requests, {});
  }
  PerTarget<TargetScore> score_targets(std::span<const Excerpt> excerpts) override;

  LoadedModel loaded_;
  AllocatedScorer scoring_;
  ModelRunner runner_;
};

// It samples and scores with the weights of its latest step.
class TrainingSession final : public Session {
 public:
  // `source` is the options' model. It goes on from a `checkpoint` that save() wrote for the same options.
  TrainingSession(const ModelSource& source, const TrainOptions& options, int64_t seq_len,
                  const std::optional<Path>& checkpoint);

  // Adds the gradient of the sum of -weight x log-probability, and returns what score() would. There is a
  // weight for each token after a sequence's first.
  PerTarget<TargetScore> accumulate(std::span<const TokenIds> sequences, const PerTarget<float>& weights);

  // Applies the gradients at this learning rate, or else the settings', and returns their norm. If that is
  // not finite, they are dropped instead.
  float step(std::optional<float> learning_rate);

  // Writes a checkpoint as a run would, into a new folder.
  void save(const Path& folder);

 private:
  std::vector<Rollout> sample(std::span<const Request> requests) override {
    return replicas_.sample(requests);
  }
  PerTarget<TargetScore> score_targets(std::span<const Excerpt> excerpts) override {
    return replicas_.score_targets(excerpts);
  }

  std::unique_ptr<Backend> backend_;
  TrainingJob job_;
  DataParallel replicas_;
  RunState state_;
};

}  // namespace tonic
