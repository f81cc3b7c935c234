#include "data/corpus.h"

#include <fmt/format.h>

#include "data/examples.h"
#include "data/fingerprint.h"
#include "data/token_stream.h"

namespace tonic {

Corpus Corpus::load(std::span<const std::string> sources, const Tokenizer* tokenizer, int64_t vocab_size) {
  Corpus corpus;
  Fingerprint fingerprint;
  const auto keep = [&](const Source& source, std::span<const Example> examples) {
    for (const Example& example : examples) {
      require(!example.is_chat, R"({}: chat "messages" are not supported)", source.name);
      corpus.documents_.emplace_back(corpus.blocks_.emplace_back(example.ids));
      corpus.tokens_ += std::ssize(example.ids);
      corpus.text_bytes_ += example.text_bytes;
      for (const int32_t id : example.ids) fingerprint.add(id);
    }
  };
  for_each_example({.sources = {sources.begin(), sources.end()}}, tokenizer, vocab_size, keep);
  require(corpus.tokens_ > std::ssize(corpus.documents_), "{} holds no document of two tokens or more",
          fmt::join(sources, ", "));
  for (int32_t id = 0; tokenizer != nullptr && id < tokenizer->vocab_size(); ++id) {
    fingerprint.add(tokenizer->token_bytes(id));
  }
  corpus.fingerprint_ = fingerprint.hex();
  return corpus;
}

Tokenizer train_tokenizer(std::span<const std::string> sources, int64_t vocab_size) {
  return train_tokenizer(DataSpec{.sources = {sources.begin(), sources.end()}}, vocab_size);
}

}  // namespace tonic
