#include "data/packing.h"

#include <algorithm>

#include "data/permutation.h"

namespace tonic {

Excerpt usable_part(const Example& example, int64_t seq_len) {
  const Excerpt all = example.trained();
  if (!example.is_chat) return all;
  int64_t length = std::min(all.size(), seq_len);
  while (length > 0 && all.targets[length - 1] == kNoTarget) --length;
  return all.slice(0, length);
}

HeldOut::HeldOut(std::span<const Example> examples, int64_t tokens, int64_t seq_len) {
  struct Candidate {
    const Example* example;
    int64_t begin;
    Excerpt excerpt;
  };
  // Stretches are short enough for the held-out text to come from many places.
  const int64_t text_stretch = std::max<int64_t>(256, tokens / 16);
  std::vector<Candidate> candidates;
  for (const Example& example : examples) {
    const Excerpt usable = usable_part(example, seq_len);
    const int64_t stretch = example.is_chat ? seq_len : text_stretch;
    for (int64_t begin = 0; begin < usable.size(); begin += stretch) {
      candidates.push_back({&example, begin, usable.slice(begin, std::min(stretch, usable.size() - begin))});
    }
  }
  shuffle(candidates, Random(0));
  for (const auto& [example, begin, excerpt] : candidates) {
    if (excerpt.size() > tokens) continue;
    tokens -= excerpt.size();
    const Stretch& kept = stretches_[example->id][begin] = {{excerpt.tokens.begin(), excerpt.tokens.end()},
                                                            {excerpt.targets.begin(), excerpt.targets.end()}};
    Excerpt{kept.tokens, kept.targets}.cut(seq_len, excerpts_);
  }
}

void HeldOut::add_rest(const RecordId& id, Excerpt usable, std::vector<Excerpt>& rest) const {
  int64_t at = 0;
  const auto add_until = [&](int64_t end) {
    end = std::min(end, usable.size());
    if (end > at) rest.push_back(usable.slice(at, end - at));
  };
  if (const auto found = stretches_.find(id); found != stretches_.end()) {
    for (const auto& [begin, stretch] : found->second) {
      add_until(begin);
      at = begin + std::ssize(stretch.tokens);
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
    held_out.add_rest(example.id, usable_part(example, seq_len), example.is_chat ? chats : texts);
  }
  std::vector<Row> rows;
  pack_texts(texts, seq_len, rows);
  pack_chats(chats, seq_len, rows);
  shuffle(rows, random.fork(1));
  return rows;
}

}  // namespace tonic
