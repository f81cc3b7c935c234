#include "server/request/served_model.h"

#include <algorithm>

#include "core/error.h"
#include "grammar/vocabulary.h"
#include "text/utf8.h"

namespace tonic {

ServedModel::ServedModel(std::string served_name, Tokenizer model_tokenizer,
                         std::vector<int32_t> model_eos_ids, const TextOptions& options)
    : name(std::move(served_name)),
      tokenizer(std::move(model_tokenizer)),
      chat_template(ChatTemplate::of(tokenizer)),
      traits(chat_template ? probe(*chat_template) : TemplateTraits{}),
      eos_ids(std::move(model_eos_ids)),
      allow_special_tokens(options.allow_special_tokens) {
  require(find_invalid_utf8(name) == std::string::npos,
          "the model's name is not UTF-8: set --served-model-name");
  if (options.calls) traits.markup.calls = *options.calls;
  if (!traits.markup.is_harmony()) return;

  for (const char* token : {"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"}) {
    require(tokenizer.is_special(tokenizer.find_token(token).value_or(-1)),
            "{} speaks harmony, but its tokenizer has no special token {}", name, token);
  }
  // <|end|> closes the reasoning as well, so it never ends a reply.
  std::erase(eos_ids, *tokenizer.find_token("<|end|>"));
  for (const char* token : {"<|call|>", "<|return|>"}) {
    const int32_t id = *tokenizer.find_token(token);
    if (std::ranges::count(eos_ids, id) == 0) eos_ids.push_back(id);
  }
}

std::shared_ptr<const Vocabulary> ServedModel::vocabulary(int64_t size) const {
  std::call_once(vocabulary_made_, [&] { vocabulary_ = Vocabulary::of(tokenizer, size); });
  return vocabulary_;
}

}  // namespace tonic
