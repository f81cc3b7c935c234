#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "chat/chat_template.h"
#include "chat/traits.h"
#include "engine/request.h"
#include "server/reply/reply_parser.h"
#include "text/tokenizer.h"

namespace tonic {

class Vocabulary;

constexpr Sampling kNeutralSampling{.temperature = 1};

struct TextOptions {
  bool allow_special_tokens = false;  // In chat messages.
  std::optional<CallFormat> calls;    // Overrules the template's.
};

// The text side of the model. Any number of threads may use it at once.
class ServedModel {
 public:
  ServedModel(std::string served_name, Tokenizer model_tokenizer, std::vector<int32_t> model_eos_ids,
              const TextOptions& options = {});

  // The tokens as grammars see them. Most servers never need this, so the first call makes it.
  std::shared_ptr<const Vocabulary> vocabulary(int64_t size) const;

  std::string name;
  Tokenizer tokenizer;
  std::optional<ChatTemplate> chat_template;
  TemplateTraits traits;
  std::vector<int32_t> eos_ids;
  bool allow_special_tokens;
  Sampling default_sampling = kNeutralSampling;  // For what a request leaves out.

  // Of an adapter. Another may have had its slot before, so cached prefixes go by the serial number.
  struct {
    int32_t slot = 0;
    uint64_t serial = 0;
  } adapter;

 private:
  mutable std::once_flag vocabulary_made_;
  mutable std::shared_ptr<const Vocabulary> vocabulary_;
};

}  // namespace tonic
