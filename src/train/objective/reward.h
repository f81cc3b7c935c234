#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "data/records/post_training.h"
#include "train/run/settings.h"

namespace tonic {

// A reply that is to be rewarded.
struct Submission {
  const Question& question;
  std::span<const int32_t> ids;  // With any stop token.
  std::string text;              // Without special tokens.

  // The record's fields, with `completion` and `completion_ids`, as one line of JSON.
  std::string json() const;
};

class Reward {
 public:
  virtual ~Reward() = default;

  // Called as each reply ends, while others are still being sampled. It neither waits nor throws.
  virtual void submit(const Submission& submission) = 0;

  // A finite value for each submission since the last call, in order. Otherwise it throws the cause.
  virtual std::vector<double> collect() = 0;

  virtual bool needs_answer() const { return false; }
};

// A reward in the caller's own process. It gets the json() of a whole step's submissions at once.
using RewardFunction = std::function<std::vector<double>(std::span<const std::string>)>;

// A job's rewards, in the order of their weights.
struct RewardSpecs {
  std::vector<std::string> built_in;  // Each NAME or NAME=ARGUMENT.
  std::vector<std::string> commands;
  std::vector<RewardFunction> functions;

  size_t size() const { return built_in.size() + commands.size() + functions.size(); }

  // As a run records them. A command goes by that word alone, so one that has failed can be mended or moved.
  std::vector<std::string> public_names() const;
};

// The weighted sum of a job's rewards.
class Rewards {
 public:
  // Starts the commands.
  Rewards(const RewardSpecs& specs, const Settings& settings);

  bool empty() const { return parts_.empty(); }

  // Throws if a reward compares replies with an answer that some question lacks.
  void require_answers(std::span<const Question> questions) const;

  // As a Reward's, but the indices 0, 1, 2, ... may come in any order, and collect() restores theirs.
  void submit(int64_t index, const Submission& submission);
  std::vector<double> collect();

 private:
  std::vector<std::unique_ptr<Reward>> parts_;
  std::vector<double> weights_;
  std::vector<int64_t> submitted_;
};

}  // namespace tonic
