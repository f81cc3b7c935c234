#include "data/packing.h"

#include <algorithm>

#include "data/permutation.h"

namespace tonic {

Excerpt usable_part(const Example& example, int64_t seq_len) {
  const Excerpt all = example.trained();
  if (!example.has_prompt) return all;
  int64_t length = std::min(all.size(), seq_len);
  while (length > 0 && all.targets[length - 1] == kNoTarget) --length;
  return all.slice(0, length);
}

HeldOut::HeldOut(std::span<const Example> examples, int64_t tokens, int64_t seq_len) {
  struct Candidate {
    RecordId id;
    int64_t begin;
    std::vector<Excerpt> excerpts;
    int64_t size = 0;
  };
  // Stretches are short enough for the held-out text to come from many places.
  const int64_t text_stretch = std::max(kShortestStretch, tokens / 16);
  std::vector<Candidate> candidates;
  for (const Example& example : examples) {
    const Excerpt usable = usable_part(example, seq_len);
    const int64_t stretch = example.has_prompt ? seq_len : text_stretch;
    for (int64_t begin = 0; begin < usable.size(); begin += stretch) {
      // The examples of one chat share their history, so they go together.
      if (!example.has_prompt || candidates.empty() || candidates.back().id != example.id)
        candidates.push_back({example.id, begin});
      candidates.back().excerpts.push_back(usable.slice(begin, std::min(stretch, usable.size() - begin)));
      candidates.back().size += candidates.back().excerpts.back().size();
    }
  }
  shuffle(candidates, Random(0));
  for (const Candidate& candidate : candidates) {
    if (candidate.size > tokens) continue;
    tokens -= candidate.size;
    stretches_[candidate.id][candidate.begin] = candidate.size;
    for (const Excerpt& excerpt : candidate.excerpts) {
      const auto keep = [&](std::span<const int32_t> ids) {
        return std::span(kept_.emplace_back(ids.begin(), ids.end()));
      };
      Excerpt{keep(excerpt.tokens), keep(excerpt.targets)}.cut(seq_len, excerpts_);
    }
  }
}

void HeldOut::add_rest(const RecordId& id, Excerpt usable, std::vector<Excerpt>& rest) const {
  int64_t at = 0;
  const auto add_until = [&](int64_t end) {
    end = std::min(end, usable.size());
    if (end > at) rest.push_back(usable.slice(at, end - at));
  };
  if (const auto found = stretches_.find(id); found != stretches_.end()) {
    for (const auto& [begin, size] : found->second) {
      add_until(begin);
      at = begin + size;
    }
  }
  add_until(usable.size());
}

namespace {

void pack_texts(std::span<const Excerpt> texts, int64_t seq_len, std::vector<Row>& rows) {
  int64_t room = 0;
  for (const Excerpt& text : texts) {
    for (int64_t at = 0; at < text.size();) {
      if (room == 0) {
        rows.emplace_back();
        room = seq_len;
      }
      const int64_t length = std::min(room, text.size() - at);
      rows.back().push_back(text.slice(at, length));
      at += length;
      room -= length;
    }
  }
}

void pack_chats(std::span<const Excerpt> chats, int64_t seq_len, std::vector<Row>& rows) {
  std::multimap<int64_t, size_t> rows_by_room;
  for (const Excerpt& chat : chats) {
    auto tightest = rows_by_room.lower_bound(chat.size());
    if (tightest == rows_by_room.end()) {
      tightest = rows_by_room.emplace(seq_len, rows.size());
      rows.emplace_back();
    }
    const auto [room, row] = *tightest;
    rows[row].push_back(chat);
    rows_by_room.erase(tightest);
    rows_by_room.emplace(room - chat.size(), row);
  }
}

}  // namespace

std::vector<Row> pack(std::span<const Example> examples, const HeldOut& held_out, int64_t seq_len,
                      Random random) {
  std::vector<Excerpt> texts;
  std::vector<Excerpt> chats;
  for (const int64_t index : permutation(std::ssize(examples), random.fork(0))) {
    const Example& example = examples[index];
    held_out.add_rest(example.id, usable_part(example, seq_len), example.has_prompt ? chats : texts);
  }
  std::vector<Row> rows;
  pack_texts(texts, seq_len, rows);
  pack_chats(chats, seq_len, rows);
  shuffle(rows, random.fork(1));
  return rows;
}

}  // namespace tonic
