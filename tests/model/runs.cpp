#include "model/runs.h"

#include <numeric>

#include "core/random.h"
#include "core/sizes.h"
#include "support/tensors.h"

namespace tonic {
namespace {

void run_once(Backend& backend, const Program& program, BufferReuse reuse, bool as_graph) {
  Executable executable(backend, program, reuse);
  const DeviceMemory arena = backend.allocate(executable.arena_bytes());
  executable.bind(arena.get());
  if (as_graph) executable.capture();
  executable.run();
  backend.synchronize();
}

}  // namespace

Documents random_documents(const std::vector<int>& lengths, int64_t vocabulary) {
  Documents documents;
  for (const int length : lengths) {
    const Random random(documents.size());
    std::vector<int32_t>& tokens = documents.emplace_back(length);
    for (int i = 0; i < length; ++i) tokens[i] = static_cast<int32_t>(random.below(i, vocabulary));
  }
  return documents;
}

void fill_randomly(Model& model) {
  model.allocate();
  for (int index = 0; index < model.parameters().size(); ++index) {
    const Parameter& parameter = model.parameters()[index];
    const Random random(index);
    std::vector<Bf16> values(parameter.count());
    for (int64_t i = 0; i < parameter.count(); ++i) {
      const bool is_gain = parameter.kind == ParameterKind::gain;
      values[i] = Bf16(is_gain ? parameter.init_mean + random.bell(i) / 4
                               : random.bell(i) / std::sqrt(std::max<float>(parameter.cols, 16)));
    }
    model.load_rows(index, 0, parameter.rows, values.data(), DType::bf16);
  }
}

Scores score(const Model& model, const Documents& documents, const ScoringOptions& options) {
  std::vector<Piece> pieces;
  std::vector<int32_t> targets;
  for (const auto& tokens : documents) {
    pieces.push_back({std::span(tokens).first(tokens.size() - 1)});
    targets.insert(targets.end(), tokens.begin() + 1, tokens.end());
  }
  const int64_t real_rows = std::ssize(targets);
  const int64_t rows = real_rows + options.padding;
  targets.resize(rows, -1);

  Backend& backend = model.backend();
  const DType wide = wide_type(model.format().activations);
  Pool pool(backend);
  Batch batch(pool, rows, Batch::Extras::of(model.spec()));
  const LossHead head{pool.add(DType::i32, rows, 1), pool.add(wide, rows, 1), options.chunk_logits};
  const Tensor scale = pool.add(wide, 1, 1);
  std::vector<Tensor> gradients;
  for (const Parameter& parameter : model.parameters()) {
    if (options.gradients) gradients.push_back(pool.add(wide, parameter.rows, parameter.cols));
  }
  pool.allocate();
  batch.upload(backend, pieces, rows);
  backend.upload(head.targets, targets.data());
  set_values(backend, scale, std::vector{1.0});

  run_once(backend,
           options.gradients
               ? gradient_program(model, batch.inputs(rows), head, scale, gradients, options.recompute)
               : scoring_program(model, batch.inputs(rows), head),
           options.reuse, false);
  Scores scores{values_of(backend, head.logprobs.slice(0, real_rows))};
  for (const Tensor& gradient : gradients) scores.gradients.push_back(values_of(backend, gradient));
  return scores;
}

std::vector<double> serve(const Model& model, const Documents& documents, int longest_chunk, bool as_graphs) {
  constexpr int64_t kPadding = 1;
  const int64_t sequences = std::ssize(documents) + kPadding;
  const CacheLayout layout(model);
  const int64_t pages_each = ceil_div(model.spec().context, kPageTokens) * layout.groups.count();
  const int64_t max_rows = sequences * longest_chunk;

  Backend& backend = model.backend();
  Pool pool(backend);
  Batch batch(pool, max_rows, sequences, model.spec().context, layout.groups);
  const KvCache cache(pool, layout, sequences * pages_each, sequences);
  const SamplingHead all_outputs = SamplingHead::in(pool, model, max_rows);
  pool.allocate();
  std::vector<int32_t> pages(sequences * pages_each);
  std::iota(pages.rbegin(), pages.rend(), 0);
  std::vector<int32_t> every_row(max_rows);
  std::iota(every_row.begin(), every_row.end(), 0);
  backend.upload(all_outputs.rows, every_row.data());

  std::vector<std::vector<double>> logprobs(documents.size());
  for (uint64_t step = 0;; ++step) {
    std::vector<Piece> pieces;
    std::vector<SamplingControls> controls;
    std::vector<size_t> owners;
    for (size_t i = 0; i < documents.size(); ++i) {
      const size_t done = logprobs[i].size();
      const size_t count = std::min(1 + Random(step).below(i, longest_chunk), documents[i].size() - 1 - done);
      if (count == 0) continue;
      pieces.push_back({std::span(documents[i]).subspan(done, count),
                        static_cast<int32_t>(done),
                        std::span(pages).subspan(i * pages_each, pages_each),
                        {.read = static_cast<int32_t>(i), .write = static_cast<int32_t>(i)}});
      for (size_t next = done + 1; next <= done + count; ++next)
        controls.push_back({.forced_token = documents[i][next]});
      owners.insert(owners.end(), count, i);
    }
    if (pieces.empty()) break;

    const int64_t padding = step % 2 == 0 ? kPadding : 0;
    const int64_t rows = std::ssize(controls) + padding;
    const SamplingHead head = all_outputs.first(std::ssize(controls));
    batch.upload(backend, pieces, rows);
    backend.upload(head.controls, controls.data());
    run_once(backend, serving_program(model, batch.inputs(rows, std::ssize(pieces) + padding), cache, head),
             BufferReuse::on, as_graphs);
    for (size_t row = 0; const double logprob : values_of(backend, head.logprobs))
      logprobs[owners[row++]].push_back(logprob);
  }

  std::vector<double> joined;
  for (const auto& document : logprobs) joined.insert(joined.end(), document.begin(), document.end());
  return joined;
}

}  // namespace tonic
