#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "text/tokenizer.h"

namespace tonic {

// The 256 bytes, then <|endoftext|>, <|im_start|> and <|im_end|>.
constexpr int64_t kMinTrainedVocab = 259;

// Learns a byte-level BPE of at most `vocab_size` entries from UTF-8 texts: fewer if no pair is left that
// occurs twice. The result depends on the texts alone, not on their order or the number of cores. Its EOS is
// <|endoftext|>, and it carries a ChatML template whose turns end with <|im_end|>.
Tokenizer train_bpe(std::span<const std::string> texts, int64_t vocab_size);

}  // namespace tonic
