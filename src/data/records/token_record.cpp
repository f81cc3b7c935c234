#include "data/records/token_record.h"

#include <algorithm>

#include "data/excerpt.h"

namespace tonic {
namespace {

// Whether each of the labels that count is the id `distance` places on.
bool labels_lie_ahead(const TokenColumns& columns, size_t distance) {
  for (size_t at = 0; at + distance < columns.ids.size(); ++at) {
    if (columns.labels[at] >= 0 && columns.labels[at] != columns.ids[at + distance]) return false;
  }
  return true;
}

}  // namespace

Record token_record(TokenColumns columns) {
  if (columns.labels.empty()) columns.labels = columns.ids;
  // Some pipelines shift the labels themselves. Shifting them again would teach the token after the next.
  if (!labels_lie_ahead(columns, 0) && labels_lie_ahead(columns, 1))
    std::shift_right(columns.labels.begin(), columns.labels.end(), 1);

  Record record{.kind = Record::tokens};
  for (size_t at = 0; at < columns.ids.size(); ++at) {
    if (!columns.attention_mask.empty() && columns.attention_mask[at] == 0) continue;
    const bool is_trained =
        columns.labels[at] >= 0 &&
        std::ranges::all_of(columns.loss_masks, [&](const auto& mask) { return mask[at] != 0; });
    if (!record.ids.empty()) record.targets.push_back(is_trained ? columns.labels[at] : kNoTarget);
    record.ids.push_back(columns.ids[at]);
  }
  if (record.ids.empty()) return {};
  if (std::ranges::equal(record.targets, std::span(record.ids).subspan(1)))
    record.targets = std::vector<int32_t>();
  return record;
}

}  // namespace tonic
