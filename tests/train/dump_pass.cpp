// dump_pass DEVICE MODEL DATA FOLDER
//
// Packs all the documents into one f32 batch and writes what the end-to-end tests compare with PyTorch: the
// logits to FOLDER/logits.safetensors, and the gradient of the mean loss to FOLDER/model.safetensors, under
// the weights' own names.

#include <string>
#include <vector>

#include "backend/open.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/write_model.h"
#include "core/error.h"
#include "model/decoder.h"
#include "program/executable.h"
#include "train/loss_batch.h"
#include "train/optimizer.h"

namespace tonic {
namespace {

void run(Backend& backend, const Program& program) {
  Executable executable(backend, program);
  const DeviceMemory arena = backend.allocate(executable.arena_bytes());
  executable.bind(arena.get());
  executable.run();
  backend.synchronize();
}

void write_logits(Backend& backend, const Tensor& logits, const Path& file) {
  std::vector<float> values(logits.count());
  backend.download(logits, values.data());
  const TensorEntry entry{"logits", DType::f32, {logits.rows, logits.cols}};
  TensorWriter writer(file, {&entry, 1});
  writer.write(values.data(), logits.bytes());
  writer.finish();
}

void dump_pass(const std::string& device, const Path& folder, const std::string& data, const Path& output) {
  const Checkpoint checkpoint(folder);
  const ModelSpec& spec = checkpoint.config().spec;
  const Corpus corpus = Corpus::load({&data, 1}, nullptr, spec.vocabulary);
  std::vector<Excerpt> excerpts;
  for (const Document& document : corpus.documents()) {
    excerpts.push_back({document.first(document.size() - 1), document.subspan(1)});
  }
  const int64_t rows = corpus.tokens() - std::ssize(excerpts);

  const std::unique_ptr<Backend> backend = open_backend(device);
  Model model(*backend, spec, {.activations = DType::f32, .trainable = true});
  Pool pool(*backend);
  LossBatch batch(pool, model, rows);
  const Optimizer optimizer(pool, model);
  const Tensor scale = pool.add(DType::f32, 1, 1);
  const Tensor logits = pool.add(DType::f32, rows, spec.vocabulary);
  model.allocate();
  pool.allocate();
  checkpoint.load_into(model);
  batch.upload(excerpts);
  const float mean = 1 / static_cast<float>(rows);
  backend->upload(scale, &mean);

  Program forward;
  const Tensor hidden = emit_decoder(forward, model, batch.inputs(), nullptr);
  forward.emit(Linear{.x = hidden, .weight = model.weight(Role::head).values, .out = logits});
  run(*backend, forward);
  write_logits(*backend, logits, output / "logits.safetensors");

  const std::span<const Tensor> gradients = optimizer.gradients();
  run(*backend, gradient_program(model, batch.inputs(), batch.head(), scale, gradients, Recompute::none));
  write_model(output, checkpoint.config(), WeightFormat::f32,
              [&](int parameter, int64_t first_row, int64_t count, float* values) {
                backend->download(gradients[parameter].slice(first_row, count), values);
              });
}

}  // namespace
}  // namespace tonic

int main(int argc, char** argv) {
  tonic::require(argc == 5, "usage: dump_pass DEVICE MODEL DATA FOLDER");
  tonic::dump_pass(argv[1], argv[2], argv[3], argv[4]);
}
