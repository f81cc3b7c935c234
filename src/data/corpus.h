#pragma once

// A source is a file, a folder (searched to any depth) or a glob, of text or JSONL files.
//
// A JSONL record is one document: its `input_ids` as they are, else its `text`, else its only string field. A
// text file is one document, or several with <|endoftext|> between them.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace tonic {

// Token ids in a Corpus, which must outlive them.
using Document = std::span<const int32_t>;

// The documents of some sources, tokenized and in memory.
class Corpus {
 public:
  // Text gets the post-processor's special tokens and a final EOS. `tokenizer` may be null if every record
  // holds `input_ids`. All ids must be below `vocab_size`, which is the model's. Errors name the file and the
  // line.
  static Corpus load(std::span<const std::string> sources, const Tokenizer* tokenizer, int64_t vocab_size);

  Corpus(Corpus&&) = default;
  Corpus& operator=(Corpus&&) = default;

  // In the order of the sources, their sorted files and their lines. None is empty, and one at least has two
  // tokens.
  const std::vector<Document>& documents() const { return documents_; }

  int64_t tokens() const { return tokens_; }

  // UTF-8 bytes of all the text, for bits per byte. `input_ids` count as what they decode to, or as nothing
  // without a tokenizer.
  int64_t text_bytes() const { return text_bytes_; }

  // Sixteen hex digits that change with the documents' tokens and with the tokenizer's vocabulary.
  const std::string& fingerprint() const { return fingerprint_; }

 private:
  Corpus() = default;

  std::vector<std::vector<int32_t>> blocks_;
  std::vector<Document> documents_;
  int64_t tokens_ = 0;
  int64_t text_bytes_ = 0;
  std::string fingerprint_;
};

// Trains a byte-level BPE (text/bpe_trainer.h) on the sources' text, or on an even sample of it if there is
// much.
Tokenizer train_tokenizer(std::span<const std::string> sources, int64_t vocab_size);

}  // namespace tonic
