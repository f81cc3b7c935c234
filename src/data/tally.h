#pragma once

// What has been found in a source, and what becomes of it: the one account that a run's first lines, its
// report and `tonic data` all give.

#include <cstdint>
#include <set>
#include <span>
#include <string>

#include "data/records/examples.h"
#include "data/records/record_layout.h"

namespace tonic {

struct Tally {
  // The examples of `record_count` records, as they would be trained in rows of `seq_len`.
  void add(int64_t record_count, std::span<const Example> examples, int64_t seq_len);

  int64_t records = 0;
  int64_t documents = 0;  // The records that were not skipped.
  int64_t tokens = 0;     // That take up room in a row.
  int64_t trained = 0;
  int64_t longest_prompted = 0;  // The shortest row in which no example with a prompt would be cut.
  std::set<std::string_view> shapes;
  FieldUse fields;

  // Documents:
  int64_t prompted = 0;
  int64_t chats = 0;
  int64_t split = 0;       // at turns, to fit;
  int64_t cut = 0;         // with an answer that does not fit all the same;
  int64_t dropped = 0;     // with one of which no token fits;
  int64_t unanswered = 0;  // with nothing to train;
  int64_t lack_reasoning = 0;
  int64_t spell_characters = 0;  // See Spelling.
  int64_t spell_tokens = 0;
};

// Clauses for the user, each starting with "; ", on all that is not plain from the source's size. The tally
// may be of a sample.
std::string describe_findings(const Source& source, const Tally& tally, bool is_whole);

}  // namespace tonic
