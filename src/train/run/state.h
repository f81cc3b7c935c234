#pragma once

// What a run's checkpoint holds. It is a Hugging Face folder, or with LoRA a peft one, and beside that:
//
//   training/state.json              a RunState
//   training/optimizer.safetensors   the moments
//
// RunFolder adds a copy of the run's definition there, and the checksums of all the files.
// These have a folder of their own, because some loaders take every *.safetensors at the top for weights.

#include <optional>
#include <string>

#include "train/run/job.h"

namespace tonic {

// With the weights and the moments, all that a run needs to go on. Its random numbers follow from the seed.
struct RunState {
  int64_t step = 0;
  int64_t skipped = 0;
  std::string data_position;  // The token stream's, as JSON.

  // What the rounding depends on.
  std::string device;
  int64_t micro_batch = 0;
  int64_t ranks = 1;

  std::optional<double> initial_loss;   // Held out, of a fine-tune's base.
  std::optional<double> held_out_loss;  // The last that was measured.
  int64_t best_step = 0;                // The one with the lowest, or zero.
  double best_loss = 0;
  std::optional<double> initial_reward;  // Likewise.
  std::optional<double> held_out_reward;

  static RunState read(const Path& checkpoint);
};

// Writes into an existing folder.
void save_training(const Path& checkpoint, const TrainingJob& job, const Trainer& trainer,
                   const StateReader& read, const RunState& state);

// What save_training() writes, or a little more.
int64_t checkpoint_bytes(const TrainingJob& job, const Trainer& trainer);

// Throws an Error that names the file, if the checkpoint is damaged. One without checksums is only opened.
void verify_training(const Path& checkpoint);

// Gives an allocated trainer its weights and moments: a checkpoint's, or else those that the job starts from.
// Any reference gets the latter.
void load_training(const std::optional<Path>& checkpoint, const TrainingJob& job, Trainer& trainer);

}  // namespace tonic
