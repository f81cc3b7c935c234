#pragma once

// A run's run.json: the `definition` that a command must repeat to resume the run, the `extensions` by which
// it has been made longer, and facts about it.

#include <string>

#include <nlohmann/json.hpp>

#include "core/json.h"
#include "train/run/settings.h"

namespace tonic {

constexpr int kRunVersion = 2;

// Reads a file of a run, and refuses one of another version.
Json read_versioned(const Path& file);

class RunDefinition {
 public:
  // A run that has yet to begin. Any command fits it.
  RunDefinition() = default;
  explicit RunDefinition(const Path& file);

  // The model's fields and the defining settings, by name. It is an empty object until the run has begun.
  const Json& fields() const { return run_.at("definition"); }
  int64_t steps() const { return fields().value("steps", int64_t{0}); }

  // How the run differs in these fields, in words that follow "whose", or nothing. A field that is newer than
  // the run is no difference while it is neutral: a setting as it is in Settings{}, and anything else null,
  // false, zero or empty.
  std::string differences(const Json& asked) const;

  // Gives each defining count that is still automatic the value that the run has had.
  void inherit(Settings& settings) const;

  // Reconciles `settings.steps` with the run's, which has reached `step`, and fills `settings.extensions`. A
  // larger count extends the run, and one that it had before stands for the present one.
  void extend(Settings& settings, int64_t step);

  // The latest step at which the run was finished before it was extended, or zero.
  int64_t earlier_finish() const;

  // Fills in whichever of these the run lacks.
  void begin(const Json& asked, const Json& facts);

  // As a file. The facts name paths on this machine, so a checkpoint's copy goes without them.
  std::string text() const;
  std::string text_without_facts() const;

 private:
  std::vector<Extension> extensions() const;

  Json run_ = {{"version", kRunVersion}, {"definition", Json::object()}};
};

}  // namespace tonic
