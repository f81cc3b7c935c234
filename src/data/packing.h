#pragma once

// From a window's examples to the rows that a model sees.

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "core/random.h"
#include "data/records/examples.h"

namespace tonic {

// What can be trained of an example in rows of `seq_len`. Text goes on in another row, but an answer cannot,
// as it means nothing without its prompt. So it ends with the last trained target that fits, and may come out
// empty.
Excerpt usable_part(const Example& example, int64_t seq_len);

// The stretches of a source's documents that are never trained on.
class HeldOut {
 public:
  static constexpr int64_t kShortestStretch = 256;

  HeldOut() = default;

  // Sets aside at most `tokens` tokens from all over the examples, the same on every call. It takes whole
  // documents, and stretches of texts that are too long for that.
  HeldOut(std::span<const Example> examples, int64_t tokens, int64_t seq_len);
  HeldOut(HeldOut&&) = default;
  HeldOut& operator=(HeldOut&&) = default;

  // None is longer than `seq_len`. They last as long as this does.
  const std::vector<Excerpt>& excerpts() const { return excerpts_; }

  // Appends what is left of the usable part of the document `id`.
  void add_rest(const RecordId& id, Excerpt usable, std::vector<Excerpt>& rest) const;

 private:
  std::map<RecordId, std::map<int64_t, int64_t>> stretches_;  // Their sizes, by where they begin.
  std::vector<std::vector<int32_t>> kept_;                    // What the excerpts point into.
  std::vector<Excerpt> excerpts_;
};

// Shuffles the documents and packs them. Texts are laid end to end and cut into full rows and one last short
// one, and each chat goes whole into the row that it fills best. The rows are then shuffled too, so that
// those of a long text are apart. Thus documents of `seq_len` + 1 tokens each get a row of their own.
std::vector<Row> pack(std::span<const Example> examples, const HeldOut& held_out, int64_t seq_len,
                      Random random);

}  // namespace tonic
