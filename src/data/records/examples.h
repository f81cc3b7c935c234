#pragma once

// From records to tokens.

#include <cstdint>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <stop_token>
#include <string>
#include <tuple>
#include <vector>

#include "chat/chat_encoder.h"
#include "core/thread_pool.h"
#include "data/excerpt.h"
#include "data/files/sources.h"
#include "data/records/chat_record.h"
#include "data/records/record.h"
#include "data/records/spelled_tokens.h"

namespace tonic {

// A tokenized document, or one of the sequences that a chat becomes. One of n tokens has n - 1 targets.
struct Example {
  std::vector<int32_t> ids;      // Never empty.
  std::vector<int32_t> targets;  // If it has a prompt: for each id but the last, what follows, or kNoTarget.
  bool has_prompt = false;       // Only some of it is trained, so it cannot be cut in two.
  bool is_chat = false;          // It has been through the chat template, here or before.
  int64_t text_bytes = 0;  // The UTF-8 bytes of what is trained, for bits per byte. Zero without a tokenizer.
  RecordId id;
  Place place;

  // For the summary of its source.
  std::string_view shape;
  std::set<std::string> fields_left_out;
  bool lacks_history = false;  // As ChatExample's.
  bool lacks_reasoning = false;
  Spelling spelling = Spelling::none;

  // With every token as a target, or with only those that are trained.
  Excerpt whole() const { return {std::span(ids).first(ids.size() - 1), std::span(ids).subspan(1)}; }
  Excerpt trained() const { return has_prompt ? Excerpt{whole().tokens, targets} : whole(); }

  // For each id, 1 if the model learns to predict it, else 0.
  std::vector<int> trained_flags() const;
};

// Text gets the post-processor's special tokens and a final EOS, chats go through the template, and ids stay
// as they are. Any number of threads may share one, and take turns on its workers.
class Encoder {
 public:
  // `tokenizer` may be null if every record holds ids, all of which must be below `vocabulary`.
  Encoder(const DataSpec& data, const Tokenizer* tokenizer, int64_t vocabulary);

  // As list_sources(), for this encoder.
  std::vector<Source> open_sources(const DataSpec& data) const;

  // In order. Chats are split at turns to fit rows of `seq_len`. The first broken record throws, unless the
  // source skips them: then the first few are reported.
  std::vector<Example> encode(const Source& source, std::vector<Record> records, int64_t seq_len,
                              const std::stop_token& stop = {});

  // One record's, on the calling thread. Throws if it is broken.
  std::vector<Example> encode(const Record& record, int64_t seq_len) const;

  // Throws for a broken record, unless its source skips them.
  void skip(const Source& source, const Record& broken);

 private:
  Example encode_text(const std::string& text) const;
  Example encode_completion(const ChatRecord::Completion& completion) const;
  std::vector<Example> encode_chat(const ChatRecord& chat, int64_t seq_len) const;
  std::vector<int32_t> ids_of(const std::string& text, Spelling spelling) const;
  bool is_marked_up(const Example& example) const;
  int32_t eos() const;

  std::optional<Tokenizer> tokenizer_;
  int64_t vocabulary_;
  // Such a position counts rows in which a long chat is cut short, and only a template shows tools.
  bool is_version_1_;
  std::string template_variables_;
  std::optional<SpelledTokens> spelled_;
  std::optional<ChatEncoder> chat_;
  std::string why_no_chats_;

  std::mutex turn_;
  ThreadPool workers_;
  std::set<std::tuple<const Source*, RecordId>> reported_;
};

// YYYY-MM-DD, in the local time zone, as the server's chat template sees it.
std::string today();

}  // namespace tonic
