#include "train/step/shared_prompts.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/sizes.h"

namespace tonic {
namespace {

// Takes excerpts in order, and puts each in the group of the one before if they have the same prompt.
class Grouper {
 public:
  explicit Grouper(int64_t most) : most_(most) {}

  // Returns how many of its tokens an earlier member has brought.
  int64_t add(const Excerpt& excerpt) {
    const std::span<const int32_t> prompt = excerpt.prompt();
    member_ = std::ranges::equal(prompt, prompt_) ? (member_ + 1) % most_ : 0;
    prompt_ = prompt;
    return member_ > 0 ? std::ssize(prompt) : 0;
  }

  // The last excerpt's place in its group.
  int64_t member() const { return member_; }

 private:
  int64_t most_;
  int64_t member_ = -1;
  std::span<const int32_t> prompt_;
};

RowCopy row_copy(Pool& pool, int64_t from_rows, int64_t to_rows, int64_t most_copies) {
  return {pool.add(DType::i32, to_rows, 1), pool.add(DType::i32, from_rows, most_copies)};
}

int64_t sequence_rows_for(int64_t own_rows, const PromptSharing& sharing) {
  return round_up(std::llround(static_cast<double>(own_rows) / (1 - sharing.most_repeats)), Tile::kRows);
}

// A RowCopy on the host. Until a row is named it is tied to the other layout's last row.
class StagedCopy {
 public:
  explicit StagedCopy(const RowCopy& copy)
      : copy_(copy),
        indices_(copy.indices.count(), static_cast<int32_t>(copy.copies.rows - 1)),
        copies_(copy.copies.count(), static_cast<int32_t>(copy.indices.rows - 1)) {}

  void add(int64_t from, int64_t to, int64_t nth_copy = 0) {
    indices_[to] = static_cast<int32_t>(from);
    copies_[from * copy_.copies.cols + nth_copy] = static_cast<int32_t>(to);
  }

  void upload(Backend& backend) const {
    backend.upload(copy_.indices, indices_.data());
    backend.upload(copy_.copies, copies_.data());
  }

 private:
  const RowCopy& copy_;
  std::vector<int32_t> indices_;
  std::vector<int32_t> copies_;
};

}  // namespace

PromptSharing PromptSharing::of(int64_t group, double prompt_tokens, double reply_tokens) {
  constexpr int64_t kLargestGroup = 8;  // Each row's gradient is a sum of this many, whether shared or not.
  constexpr double kLeastRepeats = 0.15;
  group = std::min(group, kLargestGroup);
  const auto repeats = [&](double reply) {
    return (1 - 1.0 / group) * prompt_tokens / (prompt_tokens + reply);
  };
  if (repeats(reply_tokens) < kLeastRepeats) return {};
  return {group, repeats(reply_tokens), repeats(reply_tokens / 2)};
}

int64_t PromptSharing::rows_for(int64_t tokens, int64_t seq_len) const {
  if (!any()) return tokens;
  const int64_t own = std::llround(static_cast<double>(tokens) * (1 - repeats));
  return round_up(std::max(own, seq_len + 1), Tile::kRows);
}

SharedPrompts::SharedPrompts(Pool& pool, const Model& model, int64_t rows, const PromptSharing& sharing)
    : backend_(model.backend()),
      group_(sharing.group),
      to_sequences_(row_copy(pool, rows, sequence_rows_for(rows, sharing), group_)),
      from_sequences_(row_copy(pool, sequence_rows(), rows, 1)),
      sequences_(pool, sequence_rows(), {.spans = model.spec().is_recurrent()}) {}

BatchInputs SharedPrompts::completing(BatchInputs own) const {
  BatchInputs inputs = sequences_.inputs(sequence_rows());
  inputs.tokens = std::move(own.tokens);
  inputs.positions = std::move(own.positions);
  inputs.order = std::move(own.order);
  inputs.position_order = std::move(own.position_order);
  inputs.to_sequences = to_sequences_;
  inputs.from_sequences = from_sequences_;
  return inputs;
}

std::span<const Excerpt> SharedPrompts::first_batch(std::span<const Excerpt> excerpts) const {
  excerpts = tonic::first_batch(excerpts, sequence_rows() - 1);
  Grouper groups(group_);
  size_t count = 0;
  for (int64_t filled = 0; count < excerpts.size(); ++count) {
    filled += excerpts[count].size() - groups.add(excerpts[count]);
    if (filled >= own_rows() && count > 0) break;
  }
  return excerpts.first(count);
}

std::vector<int64_t> SharedPrompts::upload(std::span<const Excerpt> excerpts) {
  StagedCopy to_sequences(to_sequences_);
  StagedCopy from_sequences(from_sequences_);
  std::vector<Piece> pieces;
  std::vector<int64_t> borrowed;
  Grouper groups(group_);
  for (int64_t own_row = 0, row = 0, prompt_row = 0; const Excerpt& excerpt : excerpts) {
    const int64_t shared = borrowed.emplace_back(groups.add(excerpt));
    require(own_row + excerpt.size() - shared < own_rows() && row + excerpt.size() < sequence_rows(),
            "a batch of {} rows has no room for {} more tokens", own_rows(), excerpt.size());
    if (groups.member() == 0) prompt_row = own_row;
    for (int64_t at = 0; at < shared; ++at) to_sequences.add(prompt_row + at, row++, groups.member());
    for (int64_t at = shared; at < excerpt.size(); ++at) {
      to_sequences.add(own_row, row);
      from_sequences.add(row++, own_row++);
    }
    pieces.push_back({.tokens = excerpt.tokens});
  }
  sequences_.upload(backend_, pieces, sequence_rows());
  to_sequences.upload(backend_);
  from_sequences.upload(backend_);
  return borrowed;
}

}  // namespace tonic
