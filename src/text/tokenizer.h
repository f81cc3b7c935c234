#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/files.h"

namespace tonic {

// The bytes [begin, end) of a text.
struct TextRange {
  int64_t begin = 0;
  int64_t end = 0;
};

struct EncodeOptions {
  // Adds what the tokenizer's post-processor adds, such as BOS.
  bool add_special = true;
  // A special token that touches one of these ranges, which are in order, is encoded as ordinary text.
  std::span<const TextRange> plain;
  // The work stops with TooManyTokens as soon as the text is known to have more.
  int64_t max_tokens = INT64_MAX;
};

struct TooManyTokens : Error {
  explicit TooManyTokens(int64_t most);
};

struct DecodeOptions {
  bool skip_special = false;
  // The ids follow other text. SentencePiece tokenizers otherwise drop a leading space.
  bool continuation = false;
};

// A BPE tokenizer in the format of the `tokenizers` library, giving transformers' ids. Copies are cheap and
// share their tables, and any number of threads may use one at once.
class Tokenizer {
 public:
  // Contents by file name. Only tokenizer.json must be there.
  using Files = std::map<std::string, std::string, std::less<>>;

  // Takes the place of chat_template.jinja in a chat that has tools.
  static constexpr const char* kToolTemplateFile = "additional_chat_templates/tool_use.jinja";

  static Tokenizer load(const Path& folder);

  // Errors name the files as if they lay in `folder`.
  explicit Tokenizer(Files files, const Path& folder = {});

  // Writes the files that this was made from, unchanged and with the chat template, into an existing folder.
  void save(const Path& folder) const;
  const Files& files() const;

  // Throws if `text` is not UTF-8.
  std::vector<int32_t> encode(std::string_view text, const EncodeOptions& options = {}) const;

  // As encode(), but whatever in `text` spells a special token stays text.
  std::vector<int32_t> encode_plain(std::string_view text, bool add_special = true) const;

  // Always valid UTF-8: see StreamDecoder.
  std::string decode(std::span<const int32_t> ids, DecodeOptions options = {}) const;

  // What a token stands for, which may be part of a character. Empty for an id outside the vocabulary, since
  // a model's embedding table is often larger than its tokenizer.
  std::string_view token_bytes(int32_t id) const;
  bool is_special(int32_t id) const;

  // One more than the largest id.
  int64_t vocab_size() const;

  // The text that tokenizer_config.json gives under a name such as "eos_token".
  const std::map<std::string, std::string, std::less<>>& named_tokens() const;
  std::optional<int32_t> bos_id() const;
  std::optional<int32_t> eos_id() const;

  // The id of the token that the vocabulary or the added tokens spell exactly so.
  std::optional<int32_t> find_token(std::string_view token) const;

 private:
  friend class StreamDecoder;
  struct Parts;

  std::shared_ptr<const Parts> parts_;
};

// Turns ids into text one at a time. Each string returned is valid UTF-8, with U+FFFD for bytes that form no
// character, and together they equal Tokenizer::decode().
class StreamDecoder {
 public:
  explicit StreamDecoder(Tokenizer tokenizer, DecodeOptions options = {});

  // The characters that `id` completes.
  std::string push(int32_t id);

  // U+FFFD if the ids ended inside a character.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  bool skip_special_;
  bool at_start_;
  std::string partial_;
};

}  // namespace tonic
