// dump_pass DEVICE MODEL DATA FOLDER
//
// Runs a model in f32 on all the documents at once, and writes what the end-to-end tests compare with
// PyTorch. FOLDER/logits.safetensors has a row for each target, as "training", "prefill" and "decode" compute
// it. The rest of FOLDER is a model whose weights are the gradient of the mean loss.

#include <algorithm>
#include <string>
#include <vector>

#include "backend/open.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/write_model.h"
#include "core/error.h"
#include "data/in_order.h"
#include "model/decoder.h"
#include "program/executable.h"
#include "train/step/loss_batch.h"
#include "train/step/optimizer.h"

namespace tonic {
namespace {

// A program with an arena of its own.
class Runnable {
 public:
  Runnable(Backend& backend, const Program& program)
      : backend_(backend),
        executable_(backend, program),
        arena_(backend.allocate(executable_.arena_bytes())) {
    executable_.bind(arena_.get());
  }

  void run() const {
    executable_.run();
    backend_.synchronize();
  }

 private:
  Backend& backend_;
  Executable executable_;
  DeviceMemory arena_;
};

Program logits_program(const Model& model, const BatchInputs& batch, const KvCache* cache,
                       const Tensor& logits) {
  Program program;
  const Tensor hidden = emit_decoder(program, model, batch, cache);
  program.emit(Scale{emit_logits(program, model, hidden).values, logits});
  return program;
}

struct Job {
  Backend& backend;
  const Checkpoint& checkpoint;
  std::vector<Excerpt> excerpts;
  int64_t targets = 0;
};

std::vector<float> training_logits(const Job& job, const Path& gradient_folder) {
  const ModelSpec& spec = job.checkpoint.config().spec;
  Model model(job.backend, spec, {.activations = DType::f32, .trainable = true});
  Pool pool(job.backend);
  LossBatch batch(pool, model, job.targets);
  Optimizer optimizer(pool, model);
  const Tensor scale = pool.add(DType::f32, 1, 1);
  const Tensor logits = pool.add(DType::f32, job.targets, spec.vocabulary);
  model.allocate();
  pool.allocate();
  optimizer.load_weights(job.checkpoint.rows());
  batch.upload(job.excerpts);
  const float mean = 1 / static_cast<float>(job.targets);
  job.backend.upload(scale, &mean);

  const std::span<const Tensor> gradients = optimizer.gradients();
  Runnable(job.backend,
           gradient_program(model, batch.inputs(), batch.head(), scale, gradients, Recompute::none))
      .run();
  write_model(gradient_folder, job.checkpoint.config(), WeightFormat{DType::f32},
              [&](int parameter, int64_t first_row, int64_t rows, float* values) {
                job.backend.download(gradients[parameter].slice(first_row, rows), values);
              });

  Runnable(job.backend, logits_program(model, batch.inputs(), nullptr, logits)).run();
  std::vector<float> values(logits.count());
  job.backend.download(logits, values.data());
  return values;
}

// Every document advances by `chunk` tokens a step, on pages that interleave with the others'.
std::vector<float> paged_logits(const Job& job, int64_t chunk) {
  const ModelSpec& spec = job.checkpoint.config().spec;
  const int64_t sequences = std::ssize(job.excerpts);
  const int64_t rows = sequences * chunk;
  Model model(job.backend, spec, {.activations = DType::f32, .encodings = job.checkpoint.config().encodings});
  const CacheLayout layout(model);
  const int64_t pages_each = ceil_div(spec.context, kPageTokens) * layout.groups.count();
  Pool pool(job.backend);
  Batch batch(pool, rows, sequences, spec.context, layout.groups);
  const KvCache cache(pool, layout, sequences * pages_each, sequences);
  const Tensor logits = pool.add(DType::f32, rows, spec.vocabulary);
  model.allocate();
  pool.allocate();
  job.checkpoint.load_into(model);
  const Runnable step(job.backend, logits_program(model, batch.inputs(rows, sequences), &cache, logits));

  std::vector<std::vector<int32_t>> pages(sequences);
  for (int32_t page = 0; page < sequences * pages_each; ++page) pages[page % sequences].push_back(page);

  std::vector<float> values(job.targets * spec.vocabulary);
  for (int32_t position = 0;; position += chunk) {
    std::vector<Piece> pieces;
    std::vector<int64_t> first_targets;
    for (int64_t i = 0, first = 0; i < sequences; first += std::ssize(job.excerpts[i++].tokens)) {
      const int64_t left = std::ssize(job.excerpts[i].tokens) - position;
      if (left <= 0) continue;
      pieces.push_back({job.excerpts[i].tokens.subspan(position, std::min(left, chunk)),
                        position,
                        pages[i],
                        {.read = static_cast<int32_t>(i), .write = static_cast<int32_t>(i)}});
      first_targets.push_back(first + position);
    }
    if (pieces.empty()) return values;
    batch.upload(job.backend, pieces, rows);
    step.run();
    for (int64_t i = 0, row = 0; i < std::ssize(pieces); row += std::ssize(pieces[i++].tokens)) {
      job.backend.download(logits.slice(row, std::ssize(pieces[i].tokens)),
                           &values[first_targets[i] * spec.vocabulary]);
    }
  }
}

void dump_pass(const std::string& device, const Path& folder, const std::string& data, const Path& output) {
  const Checkpoint checkpoint(folder);
  const int64_t vocabulary = checkpoint.config().spec.vocabulary;
  std::vector<Example> documents;
  for_each_example({.sources = {data}}, nullptr, {.vocabulary = vocabulary},
                   [&](const Source&, std::span<const Example> some) {
                     documents.insert(documents.end(), some.begin(), some.end());
                   });
  const std::unique_ptr<Backend> backend = open_backend(device, 1);
  Job job{*backend, checkpoint};
  for (const Example& document : documents) {
    job.excerpts.push_back(document.whole());
    job.targets += document.whole().size();
  }

  const Shape shape = {job.targets, vocabulary};
  const TensorEntry entries[] = {
      {"training", DType::f32, shape}, {"prefill", DType::f32, shape}, {"decode", DType::f32, shape}};
  TensorWriter writer(output / "logits.safetensors", entries);
  for (const std::vector<float>& logits :
       {training_logits(job, output), paged_logits(job, 37), paged_logits(job, 1)}) {
    writer.write(logits.data(), std::ssize(logits) * sizeof(float));
  }
  writer.finish();
}

}  // namespace
}  // namespace tonic

int main(int argc, char** argv) {
  tonic::require(argc == 5, "usage: dump_pass DEVICE MODEL DATA FOLDER");
  tonic::dump_pass(argv[1], argv[2], argv[3], argv[4]);
}
