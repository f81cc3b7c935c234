#include "text/bpe.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <queue>
#include <utility>

#include "core/error.h"
#include "core/interruption.h"
#include "text/utf8.h"

namespace tonic {
namespace {

// How SentencePiece vocabularies spell a space.
constexpr std::string_view kSpaceMark = "\u2581";

// Where the second word starts: at a space mark that follows another character.
size_t find_second_word(std::string_view text) {
  size_t first = 0;
  while (text.substr(first).starts_with(kSpaceMark)) first += kSpaceMark.size();
  return text.find(kSpaceMark, first);
}

std::string_view pop_character(std::string_view& word) {
  size_t length = 1;
  while (length < word.size() && is_continuation_byte(word[length])) ++length;
  return std::exchange(word, word.substr(length)).substr(0, length);
}

// One line of a direct-mapped cache from words to their ids.
struct alignas(64) CachedWord {
  uint32_t model = 0;
  uint8_t bytes = 0;
  uint8_t count = 0;
  char text[26];
  int32_t ids[8];
};

constexpr size_t kCachedWords = 1 << 15;

}  // namespace

Bpe::Bpe(const Field& model) {
  if (!model["type"].is_null() && model["type"].string() != "BPE") model["type"].refuse();
  if (!model["dropout"].is_null() && model["dropout"].number() != 0) model["dropout"].refuse();
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[affix].is_null() && !model[affix].string().empty()) model[affix].refuse();
  }
  read_vocabulary(model["vocab"]);
  read_merges(model["merges"]);

  if (model["byte_fallback"].flag(false)) {
    for (int byte = 0; byte < 256; ++byte) fallback_bytes_[byte] = find(fmt::format("<0x{:02X}>", byte));
  }
  if (!model["unk_token"].is_null()) unknown_ = find(model["unk_token"].string());
  fuse_unknown_ = model["fuse_unk"].flag(false);
  ignore_merges_ = model["ignore_merges"].flag(false);

  // SentencePiece models take a whole text as one word. If no token spans two real words then no merge does,
  // so they can be encoded, and cached, one by one.
  const auto is_one_word = [](const std::string& token) {
    return find_second_word(token) == std::string::npos;
  };
  cut_at_space_marks_ = !ignore_merges_ && find(kSpaceMark) && std::ranges::all_of(tokens_, is_one_word) &&
                        std::ranges::all_of(fallback_bytes_, [](auto id) { return id.has_value(); });

  static std::atomic<uint32_t> models = 0;
  serial_ = ++models;
}

void Bpe::read_vocabulary(const Field& vocab) {
  vocab.for_each_member([&](const std::string& token, const Field& field) {
    const size_t id = field.token_id();
    if (id >= tokens_.size()) tokens_.resize(id + 1);
    if (!tokens_[id].empty()) field.refuse("is the id of another token too");
    tokens_[id] = token;
  });
  for (int32_t id = 0; id < std::ssize(tokens_); ++id) {
    if (!tokens_[id].empty()) ids_.emplace(tokens_[id], id);
    for (const uint8_t byte : tokens_[id])
      longest_token_with_[byte] = std::max(longest_token_with_[byte], tokens_[id].size());
  }
}

void Bpe::read_merges(const Field& merges) {
  int32_t rank = 0;
  std::vector<std::string_view> halves;
  merges.for_each([&](const Field& entry) {
    halves.clear();
    if (entry.is_string()) {
      const std::string_view both = entry.string();
      const size_t space = both.find(' ');
      if (space != std::string_view::npos) halves = {both.substr(0, space), both.substr(space + 1)};
    } else {
      entry.for_each([&](const Field& half) { halves.emplace_back(half.string()); });
    }
    if (halves.size() != 2) entry.refuse("should be two tokens");
    const auto left = find(halves[0]);
    const auto right = find(halves[1]);
    const auto joined = find(std::string(halves[0]).append(halves[1]));
    if (!left || !right || !joined) entry.refuse("needs a token that is not in the vocabulary");
    merges_[pair_key(*left, *right)] = {rank++, *joined};
  });
}

std::optional<int32_t> Bpe::find(std::string_view token) const {
  const auto found = ids_.find(token);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
  while (!word.empty()) {
    const std::string_view part = cut_at_space_marks_ ? word.substr(0, find_second_word(word)) : word;
    encode_cached(part, ids);
    word.remove_prefix(part.size());
  }
}

// A character fills at least so much of whichever token it ends up in. Those outside the vocabulary may
// vanish, unless they fall back to bytes.
int64_t Bpe::fewest_tokens(std::string_view word, int64_t enough) const {
  const auto share_of = [&](std::string_view symbol) {
    return static_cast<double>(symbol.size()) / longest_token_with_[static_cast<uint8_t>(symbol.back())];
  };
  double tokens = 0;
  while (!word.empty() && static_cast<int64_t>(tokens) <= enough) {
    const std::string_view character = pop_character(word);
    if (find(character)) {
      tokens += share_of(character);
    } else if (falls_back(character)) {
      for (const uint8_t byte : character) tokens += share_of(tokens_[*fallback_bytes_[byte]]);
    }
  }
  return static_cast<int64_t>(tokens);
}

void Bpe::encode_cached(std::string_view word, std::vector<int32_t>& ids) const {
  interruption_point();
  static thread_local std::vector<CachedWord> cache(kCachedWords);
  CachedWord& line = cache[std::hash<std::string_view>{}(word) % kCachedWords];
  if (line.model == serial_ && std::string_view(line.text, line.bytes) == word) {
    for (int i = 0; i < line.count; ++i) ids.push_back(line.ids[i]);
    return;
  }

  const size_t begin = ids.size();
  if (const auto whole = ignore_merges_ ? find(word) : std::nullopt) {
    ids.push_back(*whole);
  } else {
    append_characters(word, ids);
    merge(ids, begin);
  }
  if (word.size() <= std::size(line.text) && ids.size() - begin <= std::size(line.ids)) {
    line.model = serial_;
    line.bytes = word.copy(line.text, word.size());
    line.count = ids.size() - begin;
    std::copy_n(ids.data() + begin, line.count, line.ids);
  }
}

bool Bpe::falls_back(std::string_view character) const {
  return std::ranges::all_of(character, [&](uint8_t byte) { return fallback_bytes_[byte].has_value(); });
}

// A character outside the vocabulary becomes its bytes' tokens, else the unknown token, else nothing.
void Bpe::append_characters(std::string_view word, std::vector<int32_t>& ids) const {
  for (bool after_unknown = false; !word.empty();) {
    const std::string_view character = pop_character(word);
    const bool may_fuse = std::exchange(after_unknown, false) && fuse_unknown_;
    if (const auto id = find(character)) {
      ids.push_back(*id);
    } else if (falls_back(character)) {
      for (const uint8_t byte : character) ids.push_back(*fallback_bytes_[byte]);
    } else if (unknown_) {
      if (!may_fuse) ids.push_back(*unknown_);
      after_unknown = true;
    }
  }
}

// Applies merges to ids[begin:], lowest rank first and leftmost among equals. The symbols form a linked list,
// and a heap holds the candidates: those that a neighbour's merge has spoiled are skipped when they come up.
void Bpe::merge(std::vector<int32_t>& ids, size_t begin) const {
  constexpr int32_t kAbsorbed = -1;
  require(ids.size() - begin < std::numeric_limits<int32_t>::max(),
          "a word of over 2 GiB cannot be tokenized");
  int32_t* const symbols = ids.data() + begin;
  const auto count = static_cast<int32_t>(ids.size() - begin);

  struct Links {
    int32_t previous;
    int32_t next;
  };
  std::vector<Links> links(count);
  for (int32_t at = 0; at < count; ++at) links[at] = {at - 1, at + 1};

  const auto merge_at = [&](int32_t at) -> const Merge* {
    if (at < 0 || symbols[at] == kAbsorbed || links[at].next == count) return nullptr;
    const auto found = merges_.find(pair_key(symbols[at], symbols[links[at].next]));
    return found == merges_.end() ? nullptr : &found->second;
  };
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> candidates;
  const auto offer = [&](int32_t at) {
    interruption_point();
    if (const Merge* merge = merge_at(at)) candidates.push(pair_key(merge->rank, at));
  };
  for (int32_t at = 0; at < count; ++at) offer(at);

  while (!candidates.empty()) {
    const uint64_t candidate = candidates.top();
    candidates.pop();
    const auto at = static_cast<int32_t>(candidate);
    const Merge* merge = merge_at(at);
    if (merge == nullptr || pair_key(merge->rank, at) != candidate) continue;
    symbols[at] = merge->id;
    symbols[links[at].next] = kAbsorbed;
    links[at].next = links[links[at].next].next;
    if (links[at].next < count) links[links[at].next].previous = at;
    offer(links[at].previous);
    offer(at);
  }
  ids.resize(std::remove(symbols, symbols + count, kAbsorbed) - ids.data());
}

}  // namespace tonic
