#include "train/step/comparer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/floats.h"
#include "core/host.h"
#include "model/decoder.h"
#include "program/executable.h"
#include "train/step/loss_batch.h"

namespace tonic {
namespace {

constexpr int64_t kComparedRows = 256;

}  // namespace

// One model: a program from a batch to its hidden states, and one from some of those to their logits.
class Comparer::Side {
 public:
  Side(const Model& model, int64_t rows)
      : backend_(model.backend()),
        pool_(backend_),
        batch_(pool_, model, rows),
        all_rows_(pool_.add(DType::i32, std::max(rows, kComparedRows), 1)),
        chosen_rows_(pool_.add(DType::i32, kComparedRows, 1)),
        targets_(pool_.add(DType::i32, kComparedRows, 1)),
        logprobs_(pool_.add(DType::f32, kComparedRows, 1)),
        log_sums_(pool_.add(DType::f32, kComparedRows, 1)),
        decoder_(backend_, decoder_program(model)),
        head_(backend_, head_program(model)) {}

  int64_t arena_bytes() const { return std::max(decoder_.arena_bytes(), head_.arena_bytes()); }
  int64_t bytes() const { return pool_.bytes() + arena_bytes(); }

  void allocate() {
    pool_.allocate();
    arena_ = backend_.allocate(arena_bytes());
    decoder_.bind(arena_.get());
    head_.bind(arena_.get());
    std::vector<int32_t> indices(all_rows_.rows);
    std::iota(indices.begin(), indices.end(), 0);
    backend_.upload(all_rows_, indices.data());
  }

  void run_decoder(std::span<const Excerpt> batch) {
    batch_.upload(batch);
    decoder_.run();
  }

  // Both lists have kComparedRows entries.
  void run_head(const std::vector<int32_t>& rows, const std::vector<int32_t>& targets) {
    backend_.upload(chosen_rows_, rows.data());
    backend_.upload(targets_, targets.data());
    head_.run();
    host_logits_.resize(logits_.bytes());
    backend_.download(logits_, host_logits_.data());
    backend_.download(logprobs_, logprobs.data());
    backend_.download(log_sums_, host_log_sums_.data());
  }

  // The log-probability of every token, for one of those rows.
  void read_row(int64_t row, std::vector<float>& values) const {
    values.resize(logits_.cols);
    const auto subtract_log_sum = [&]<class Logit>(const Logit* logits) {
      for (int64_t id = 0; id < logits_.cols; ++id)
        values[id] = static_cast<float>(logits[row * logits_.cols + id]) - host_log_sums_[row];
    };
    const void* logits = host_logits_.data();
    logits_.dtype == DType::f32 ? subtract_log_sum(static_cast<const float*>(logits))
                                : subtract_log_sum(static_cast<const Bf16*>(logits));
  }

  std::vector<float> logprobs = std::vector<float>(kComparedRows);  // Of the targets.

 private:
  // A program's temporaries end with it, so what is needed later is copied out.
  Tensor keep(Program& program, const Tensor& values) {
    const Tensor kept = pool_.add(values.dtype, values.rows, values.cols);
    return program.emit(Gather{.table = values, .indices = all_rows_.slice(0, values.rows), .out = kept}).out;
  }

  Program decoder_program(const Model& model) {
    Program program;
    hidden_ = keep(program, emit_decoder(program, model, batch_.inputs(), nullptr));
    return program;
  }

  Program head_program(const Model& model) {
    Program program;
    const Tensor x = program.temporary(hidden_.dtype, kComparedRows, hidden_.cols);
    program.emit(Gather{.table = hidden_, .indices = chosen_rows_, .out = x});
    const Tensor logits = emit_logits(program, model, x).values;
    program.emit(
        CrossEntropy{.logits = logits, .targets = targets_, .logprobs = logprobs_, .log_sums = log_sums_});
    logits_ = keep(program, logits);
    return program;
  }

  Backend& backend_;
  Pool pool_;
  LossBatch batch_;
  Tensor all_rows_;  // 0, 1, 2, ...
  Tensor chosen_rows_;
  Tensor targets_;
  Tensor logprobs_;
  Tensor log_sums_;
  Tensor hidden_;
  Tensor logits_;
  Executable decoder_;
  Executable head_;
  DeviceMemory arena_;

  std::vector<std::byte> host_logits_;
  std::vector<float> host_log_sums_ = std::vector<float>(kComparedRows);
};

void Comparison::operator+=(const Comparison& other) {
  targets += other.targets;
  nats += other.nats;
  reference_nats += other.reference_nats;
  divergence += other.divergence;
  agreements += other.agreements;
}

Comparer::Comparer(const Model& model, const Model& reference, int64_t rows)
    : rows_(rows),
      model_(std::make_unique<Side>(model, rows)),
      reference_(std::make_unique<Side>(reference, rows)),
      workers_(usable_cores()) {}

Comparer::~Comparer() = default;

int64_t Comparer::bytes() const { return model_->bytes() + reference_->bytes(); }

void Comparer::allocate() {
  model_->allocate();
  reference_->allocate();
}

Comparison Comparer::compare(std::span<const Excerpt> excerpts) {
  Comparison total;
  while (!excerpts.empty()) {
    const std::span<const Excerpt> batch = first_batch(excerpts, rows_);
    total += compare_batch(batch);
    excerpts = excerpts.subspan(batch.size());
  }
  return total;
}

Comparison Comparer::compare_batch(std::span<const Excerpt> batch) {
  model_->run_decoder(batch);
  reference_->run_decoder(batch);
  std::vector<std::pair<int32_t, int32_t>> trained;  // Each a row and its target.
  for (int32_t row = 0; const Excerpt& excerpt : batch) {
    for (const int32_t target : excerpt.targets) {
      if (target != kNoTarget) trained.emplace_back(row, target);
      ++row;
    }
  }

  Comparison total;
  std::vector<std::array<std::vector<float>, 2>> scratch(workers_.size());
  for (int64_t first = 0; first < std::ssize(trained); first += kComparedRows) {
    std::vector<Comparison> each(std::min(kComparedRows, std::ssize(trained) - first));
    std::vector<int32_t> rows(kComparedRows);
    std::vector<int32_t> targets(kComparedRows, kNoTarget);
    for (size_t at = 0; at < each.size(); ++at) std::tie(rows[at], targets[at]) = trained[first + at];
    model_->run_head(rows, targets);
    reference_->run_head(rows, targets);

    workers_.for_each(std::ssize(each), [&](int64_t row, int worker) {
      auto& [ours, theirs] = scratch[worker];
      model_->read_row(row, ours);
      reference_->read_row(row, theirs);
      const auto likeliest = [](const std::vector<float>& values) {
        return std::ranges::max_element(values) - values.begin();
      };
      each[row] = {.targets = 1,
                   .nats = -model_->logprobs[row],
                   .reference_nats = -reference_->logprobs[row],
                   .agreements = likeliest(ours) == likeliest(theirs) ? 1 : 0};
      // A table may be padded past the last token.
      for (size_t id = 0; id < std::min(ours.size(), theirs.size()); ++id)
        each[row].divergence += std::exp(theirs[id]) * (theirs[id] - ours[id]);
    });
    for (const Comparison& one : each) total += one;
  }
  return total;
}

}  // namespace tonic
