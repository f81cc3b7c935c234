#pragma once

// A prompt that several of a batch's sequences begin with goes through the model once.
//
// The batch's own rows hold such a prompt for the first of those sequences, and only the rest of the others.
// Rows meet only in mixers, so those alone work on a copy in which each sequence is whole:
//
//   own rows   P P P a a b b b c .          P: the prompt   a, b, c: three replies   .: padding
//   sequences  P P P a a P P P b b b P P P c .
//
// Each row has the bits that it would have had anyway. The last row of both layouts is always padding, whose
// gradient is zero.

#include <span>
#include <vector>

#include "data/excerpt.h"
#include "model/batch.h"
#include "model/model.h"

namespace tonic {

// What to expect of a run's batches. The programs are sized by it, and any batch is still computed rightly.
struct PromptSharing {
  int64_t group = 1;  // The most sequences that share one copy of a prompt.

  // The share of all their tokens that would be further copies. The first sizes the own rows. The second is
  // for shorter replies, of which a batch takes more, and sizes the mixers' layout.
  double repeats = 0;
  double most_repeats = 0;

  // For groups whose prompts and replies have these lengths. The mixers' copies are not free, so short
  // prompts are not shared.
  static PromptSharing of(int64_t group, double prompt_tokens, double reply_tokens);

  bool any() const { return group > 1; }

  // The own rows of a batch for that many tokens, in sequences of at most `seq_len`.
  int64_t rows_for(int64_t tokens, int64_t seq_len) const;
};

class SharedPrompts {
 public:
  // `rows` counts the own rows.
  SharedPrompts(Pool& pool, const Model& model, int64_t rows, const PromptSharing& sharing);

  // Adds what the mixers read to the inputs of the own rows.
  BatchInputs completing(BatchInputs own) const;

  // As many of the first excerpts as fit, and at least one.
  std::span<const Excerpt> first_batch(std::span<const Excerpt> excerpts) const;

  // Returns, for each excerpt, how many of its first tokens have no own rows. None of those has a target.
  std::vector<int64_t> upload(std::span<const Excerpt> excerpts);

 private:
  int64_t own_rows() const { return from_sequences_.indices.rows; }
  int64_t sequence_rows() const { return to_sequences_.indices.rows; }

  Backend& backend_;
  int64_t group_;
  RowCopy to_sequences_;
  RowCopy from_sequences_;
  Batch sequences_;
};

}  // namespace tonic
