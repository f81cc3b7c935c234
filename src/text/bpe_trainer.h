#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "text/tokenizer.h"

namespace tonic {

// The 256 bytes, then <|endoftext|>, <|im_start|> and <|im_end|>.
constexpr int64_t kMinTrainedVocab = 259;

// Learns a byte-level BPE from UTF-8 texts, of which it keeps only the distinct words and their counts. The
// result does not depend on the number of cores, nor, while memory is ample, on the order of the texts. Its
// EOS is <|endoftext|>, and it carries a ChatML template whose turns end with <|im_end|>.
class BpeTrainer {
 public:
  static constexpr int64_t kAmpleMemory = int64_t{1} << 36;

  // It takes at most `memory` bytes, beside what grows with the vocabulary and with one call's texts.
  explicit BpeTrainer(int64_t vocab_size, int64_t memory = kAmpleMemory);
  ~BpeTrainer();

  // Counts the texts' words. Returns false, having counted only some, once the words so far would take more
  // than this share of the memory to learn from.
  bool add(std::span<const std::string> texts, double memory_share = 1);

  // Merges until there are `vocab_size` tokens, or no pair is left that occurs twice. Each new number of
  // tokens is given to `on_token`.
  Tokenizer train(const std::function<void(int64_t)>& on_token = {}) &&;

 private:
  struct Words;

  int64_t vocab_size_;
  int64_t memory_;
  std::unique_ptr<Words> words_;
};

// The same in one call.
Tokenizer train_bpe(std::span<const std::string> texts, int64_t vocab_size);

}  // namespace tonic
