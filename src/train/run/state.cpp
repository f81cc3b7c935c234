#include "train/run/state.h"

#include <nlohmann/json.hpp>

#include "checkpoint/peft/trained_adapter.h"
#include "checkpoint/staged_folder.h"
#include "checkpoint/write_model.h"
#include "core/error.h"
#include "train/run/checksums.h"
#include "train/run/definition.h"

namespace tonic {
namespace {

constexpr const char* kStateFile = "training/state.json";
constexpr const char* kMomentsFile = "training/optimizer.safetensors";

void write_state(const Path& file, const RunState& state) {
  Json json = {{"version", kRunVersion},
               {"step", state.step},
               {"device", state.device},
               {"micro_batch", state.micro_batch},
               {"data", parse_json(state.data_position, "the data's position")}};
  if (state.ranks > 1) json["ranks"] = state.ranks;
  if (state.skipped > 0) json["skipped"] = state.skipped;
  if (state.initial_loss) json["initial_loss"] = *state.initial_loss;
  if (state.held_out_loss) json["held_out_loss"] = *state.held_out_loss;
  if (state.initial_reward) json["initial_reward"] = *state.initial_reward;
  if (state.held_out_reward) json["held_out_reward"] = *state.held_out_reward;
  if (state.best_step > 0) json.update({{"best_step", state.best_step}, {"best_loss", state.best_loss}});
  write_json(file, json);
}

}  // namespace

RunState RunState::read(const Path& checkpoint) {
  constexpr int64_t kLimit = int64_t{1} << 32;
  const Path file = checkpoint / kStateFile;
  const Json json = read_versioned(file);
  ConfigReader fields(json, file.string());
  require(fields.has("data"), "{} has no position in the data", file.string());
  RunState state{.step = fields.size("step", kLimit),
                 .skipped = fields.size("skipped", kLimit, 0),
                 .data_position = json["data"].dump(),
                 .device = fields.text("device"),
                 .micro_batch = fields.size("micro_batch", kLimit),
                 .ranks = fields.size("ranks", kLimit, 1),
                 .best_step = fields.size("best_step", kLimit, 0),
                 .best_loss = fields.number("best_loss", 0)};
  if (fields.has("initial_loss")) state.initial_loss = fields.number("initial_loss");
  if (fields.has("held_out_loss")) state.held_out_loss = fields.number("held_out_loss");
  if (fields.has("initial_reward")) state.initial_reward = fields.number("initial_reward");
  if (fields.has("held_out_reward")) state.held_out_reward = fields.number("held_out_reward");
  return state;
}

void save_training(const Path& checkpoint, const TrainingJob& job, const Trainer& trainer,
                   const StateReader& read, const RunState& state) {
  const RowReader masters = std::bind_front(read, Slot::master);
  if (const std::optional<LoraSpec>& lora = trainer.model().format().lora) {
    write_adapter(checkpoint, job.model, *lora, job.adapter_base, job.earlier_adapter.get(), masters);
  } else {
    const bool is_narrow = trainer.optimizer().dtype() == DType::bf16;
    write_model(checkpoint, job.model, is_narrow ? WeightFormat{DType::bf16} : WeightFormat{DType::f32},
                masters);
  }
  if (job.tokenizer) job.tokenizer->save(checkpoint);
  create_folder((checkpoint / kStateFile).parent_path());
  trainer.optimizer().save_moments(checkpoint / kMomentsFile, read);
  write_state(checkpoint / kStateFile, state);
}

int64_t checkpoint_bytes(const TrainingJob& job, const Trainer& trainer) {
  constexpr int64_t kSmallFiles = 64 << 10;
  constexpr int64_t kHeadersOfATensor = 1 << 10;
  const Optimizer& optimizer = trainer.optimizer();
  int64_t bytes = kSmallFiles + optimizer.moment_bytes();
  for (const TrainedTensor& tensor : trainer.model().trained())
    bytes += kHeadersOfATensor + tensor.rows * tensor.cols * size_of(optimizer.dtype());
  for (const auto& [_, tensor] : job.model.carried.tensors()) bytes += std::ssize(tensor.bytes);
  if (job.earlier_adapter) bytes += job.earlier_adapter->files().file_bytes();  // It may all be carried.
  if (job.tokenizer) {
    for (const auto& [name, contents] : job.tokenizer->files()) bytes += std::ssize(contents);
  }
  return bytes;
}

void verify_training(const Path& checkpoint) {
  // An adapter's configuration has no checksum, since users may edit it.
  const bool is_adapter = Adapter::is_in(checkpoint) || exists(checkpoint / "adapter_model.safetensors");
  if (is_adapter) const Adapter adapter(checkpoint);
  if (verify_files(checkpoint)) return;
  read_json(checkpoint / kStateFile);
  const TensorFiles moments(checkpoint / kMomentsFile);
  if (!is_adapter) const Checkpoint model(checkpoint);
}

void load_training(const std::optional<Path>& checkpoint, const TrainingJob& job, Trainer& trainer) {
  Optimizer& optimizer = trainer.optimizer();
  const std::optional<LoraSpec>& lora = trainer.model().format().lora;
  if (lora) job.base->load_into(trainer.model());
  if (job.teacher_weights) job.teacher_weights->load_into(*trainer.teacher());
  if (job.method().keeps_reference) {
    optimizer.load_weights(job.starting_weights(trainer.model()));
    trainer.swap_reference();
  }
  if (!checkpoint) {
    optimizer.load_weights(job.starting_weights(trainer.model()));
    return;
  }
  if (lora) {
    optimizer.load_weights(adapter_rows(Adapter(*checkpoint), job.model, *lora));
  } else {
    const Checkpoint whole(*checkpoint);
    const Checkpoint saved = whole.config().spec.drafter ? whole.without_tables() : whole;
    require(saved.config().spec == job.model.spec, "{} does not hold this run's model", checkpoint->string());
    optimizer.load_weights(saved.rows());
  }
  optimizer.load_moments(*checkpoint / kMomentsFile);
}

}  // namespace tonic
