#pragma once

// From records to tokens.

#include <cstdint>
#include <functional>
#include <limits>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <stop_token>
#include <tuple>
#include <vector>

#include "core/thread_pool.h"
#include "data/excerpt.h"
#include "data/record.h"
#include "data/sources.h"
#include "text/chat_template.h"

namespace tonic {

// A tokenized document. One of n tokens has n - 1 targets.
struct Example {
  std::vector<int32_t> ids;      // Never empty.
  std::vector<int32_t> targets;  // Only for a chat: see ChatTokens.
  bool is_chat = false;
  int64_t text_bytes = 0;  // The UTF-8 bytes of what is trained, for bits per byte. Zero without a tokenizer.
  RecordId id;
  Place place;

  // With every token as a target, or with only those that are trained.
  Excerpt whole() const { return {std::span(ids).first(ids.size() - 1), std::span(ids).subspan(1)}; }
  Excerpt trained() const { return is_chat ? Excerpt{whole().tokens, targets} : whole(); }

  // For each id, 1 if the model learns to predict it, else 0.
  std::vector<int> trained_flags() const;
};

// Text gets the post-processor's special tokens and a final EOS, chats go through the template, and ids stay
// as they are. Any number of threads may share one, and take turns on its workers.
class Encoder {
 public:
  // `tokenizer` may be null if every record holds ids, all of which must be below `vocabulary`.
  Encoder(const Tokenizer* tokenizer, int64_t vocabulary);

  // In order. The first broken record throws, unless the source skips them: then the first few are reported.
  std::vector<Example> encode(const Source& source, std::vector<Record> records,
                              const std::stop_token& stop = {});

 private:
  void prepare_for(const Source& source, const Record& record);
  Example encode(const Record& record) const;
  void report_skipped(const Source& source, const Record& broken);

  std::optional<Tokenizer> tokenizer_;
  int64_t vocabulary_;

  std::mutex turn_;
  ThreadPool workers_;
  std::optional<ChatTemplate> chat_;
  std::set<std::tuple<const Source*, RecordId>> reported_;
};

constexpr int64_t kEveryExample = std::numeric_limits<int64_t>::max();

// Passes on the documents of the sources in the order of their files, some megabytes at a time, and at most
// `limit` of each source. Throws for a source without any.
void for_each_example(const DataSpec& data, const Tokenizer* tokenizer, int64_t vocabulary,
                      const std::function<void(const Source&, std::span<const Example>)>& visit,
                      int64_t limit = kEveryExample);

}  // namespace tonic
