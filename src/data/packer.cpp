#include "data/packer.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/random.h"
#include "core/sizes.h"

namespace tonic {
namespace {

int64_t count_targets(Document document) { return std::max<int64_t>(0, std::ssize(document) - 1); }

Excerpt excerpt_of(Document document, int64_t begin, int64_t length) {
  return {document.subspan(begin, length), document.subspan(begin + 1, length)};
}

// 0 to count - 1 in an order that, unlike std::shuffle's, is the same with every standard library.
std::vector<int64_t> permutation(int64_t count, Random random) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[random.below(i, i + 1)]);
  return order;
}

}  // namespace

std::vector<Excerpt> cut_into_excerpts(Document document, int64_t max_length) {
  std::vector<Excerpt> excerpts;
  const int64_t targets = count_targets(document);
  for (int64_t begin = 0; begin < targets; begin += max_length) {
    excerpts.push_back(excerpt_of(document, begin, std::min(max_length, targets - begin)));
  }
  return excerpts;
}

Split hold_out(std::span<const Document> documents, int64_t targets) {
  // Stretches are short enough for the held-out text to come from many places.
  const int64_t stretch = std::max<int64_t>(256, targets / 16);
  std::vector<Excerpt> candidates;
  for (const Document document : documents) {
    for (const Excerpt& excerpt : cut_into_excerpts(document, stretch)) candidates.push_back(excerpt);
  }
  std::vector<bool> chosen(candidates.size());
  for (const int64_t index : permutation(std::ssize(candidates), Random(0))) {
    const int64_t length = std::ssize(candidates[index].targets);
    chosen[index] = length <= targets;
    if (chosen[index]) targets -= length;
  }

  // Neighbouring stretches share a token. Those on the same side become one document again.
  Split split;
  for (size_t index = 0; index < candidates.size(); ++index) {
    std::vector<Document>& side = chosen[index] ? split.held_out : split.train;
    const int32_t* begin = candidates[index].tokens.data();
    if (!side.empty() && &side.back().back() == begin) {
      begin = side.back().data();
      side.pop_back();
    }
    side.emplace_back(begin, &candidates[index].targets.back() + 1);
  }
  return split;
}

Packer::Packer(std::vector<Document> documents, int64_t batch_size, int64_t seq_len, uint64_t seed)
    : documents_(std::move(documents)), batch_size_(batch_size), seq_len_(seq_len), seed_(seed) {
  require(batch_size > 0 && seq_len > 0, "cannot pack {} rows of {} tokens", batch_size, seq_len);
  for (const Document document : documents_) targets_ += count_targets(document);
  require(targets_ > 0, "there is no document of two tokens or more to train on");
}

std::vector<Row> Packer::batch(int64_t step) {
  checked_product({step + 2, batch_size_, seq_len_});
  std::vector<Row> rows;
  for (int64_t slot = step * batch_size_; slot < (step + 1) * batch_size_; ++slot) {
    const int64_t number = slot * seq_len_ / targets_;
    rows.push_back(row(first_row(number) + epoch(number).rows[slot - first_row(number)]));
  }
  return rows;
}

int64_t Packer::first_row(int64_t epoch_number) const { return ceil_div(epoch_number * targets_, seq_len_); }

const Packer::Epoch& Packer::epoch(int64_t number) {
  if (const auto found = recent_epochs_.find(number); found != recent_epochs_.end()) return found->second;
  // An epoch's last row runs into the next, so two are in use at a time.
  std::erase_if(recent_epochs_, [&](const auto& entry) { return entry.first != number - 1; });

  const Random random = Random(seed_).fork(number);
  Epoch made{.documents = permutation(std::ssize(documents_), random.fork(0)),
             .rows = permutation(first_row(number + 1) - first_row(number), random.fork(1))};
  int64_t end = 0;
  for (const int64_t index : made.documents) made.ends.push_back(end += count_targets(documents_[index]));
  return recent_epochs_[number] = std::move(made);
}

Row Packer::row(int64_t index) {
  Row excerpts;
  const int64_t end = (index + 1) * seq_len_;
  for (int64_t at = index * seq_len_; at < end; at += std::ssize(excerpts.back().tokens)) {
    const Epoch& current = epoch(at / targets_);
    const auto document_end = std::ranges::upper_bound(current.ends, at % targets_);
    const Document document = documents_[current.documents[document_end - current.ends.begin()]];
    const int64_t left = *document_end - at % targets_;
    excerpts.push_back(excerpt_of(document, count_targets(document) - left, std::min(left, end - at)));
  }
  return excerpts;
}

}  // namespace tonic
