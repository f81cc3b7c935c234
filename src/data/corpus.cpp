#include "data/corpus.h"

#include <algorithm>
#include <iterator>

#include <fmt/format.h>

#include "core/error.h"
#include "core/host.h"
#include "core/random.h"
#include "core/sizes.h"
#include "core/thread_pool.h"
#include "data/reader.h"
#include "text/bpe_trainer.h"

namespace tonic {
namespace {

// A running hash that is the same on every machine. It notices accidents, not forgeries.
class Fingerprint {
 public:
  template <class Values>
  void add(const Values& values) {
    add_word(values.size());
    for (const auto value : values) add_word(static_cast<std::make_unsigned_t<decltype(value)>>(value));
  }

  uint64_t value() const { return value_; }

 private:
  void add_word(uint64_t word) { value_ = Random(value_).bits(word); }

  uint64_t value_ = 0;
};

// The documents of one chunk, end to end.
struct Block {
  std::vector<int32_t> tokens;
  std::vector<size_t> lengths;
  int64_t text_bytes = 0;
};

Block tokenize(const Chunk& chunk, const Tokenizer* tokenizer, int64_t vocab_size) {
  Block block;
  const auto add = [&](std::span<const int32_t> ids) {
    const int32_t largest = std::ranges::max(ids);
    require(largest < vocab_size, "token id {} is outside the model's vocabulary of {}", largest, vocab_size);
    block.tokens.insert(block.tokens.end(), ids.begin(), ids.end());
    block.lengths.push_back(ids.size());
  };
  const auto add_text = [&](std::string_view text) {
    require(tokenizer != nullptr, R"(the model has no tokenizer.json, so its data must be "input_ids")");
    const auto eos = tokenizer->eos_id();
    require(eos.has_value(), "tokenizer_config.json names no eos_token to end this document with");
    std::vector<int32_t> ids = tokenizer->encode_plain(text);
    if (ids.empty() || ids.back() != *eos) ids.push_back(*eos);
    add(ids);
    block.text_bytes += std::ssize(text);
  };
  const auto add_ids = [&](std::span<const int32_t> ids) {
    add(ids);
    for (const int32_t id : ids) {
      if (tokenizer != nullptr && !tokenizer->is_special(id))
        block.text_bytes += std::ssize(tokenizer->token_bytes(id));
    }
  };
  read_chunk(chunk, add_text, add_ids);
  block.tokens.shrink_to_fit();
  return block;
}

// A token takes four bytes, and even a small vocabulary gets about two bytes of text into one.
std::vector<DataFile> list_files_that_fit(std::span<const std::string> sources) {
  std::vector<DataFile> files = list_files(sources);
  int64_t bytes = 0;
  for (const DataFile& file : files) bytes += static_cast<int64_t>(std::filesystem::file_size(file.path));
  const int64_t available = available_host_bytes();
  require(2 * bytes <= available, "{}: the tokens of {} of data need about {} of memory, and {} is available",
          fmt::join(sources, ", "), format_bytes(bytes), format_bytes(2 * bytes), format_bytes(available));
  return files;
}

}  // namespace

Corpus Corpus::load(std::span<const std::string> sources, const Tokenizer* tokenizer, int64_t vocab_size) {
  const std::vector<Chunk> chunks = cut_into_chunks(list_files_that_fit(sources));
  std::vector<Block> blocks(chunks.size());
  ThreadPool(usable_cores()).for_each(std::ssize(chunks), [&](int64_t index, int /*worker*/) {
    blocks[index] = tokenize(chunks[index], tokenizer, vocab_size);
  });

  Corpus corpus;
  Fingerprint fingerprint;
  for (Block& block : blocks) {
    Document rest = corpus.blocks_.emplace_back(std::move(block.tokens));
    corpus.tokens_ += std::ssize(rest);
    corpus.text_bytes_ += block.text_bytes;
    for (const size_t length : block.lengths) {
      fingerprint.add(corpus.documents_.emplace_back(rest.first(length)));
      rest = rest.subspan(length);
    }
  }
  require(corpus.tokens_ > std::ssize(corpus.documents_), "{} holds no document of two tokens or more",
          fmt::join(sources, ", "));
  for (int32_t id = 0; tokenizer != nullptr && id < tokenizer->vocab_size(); ++id) {
    fingerprint.add(tokenizer->token_bytes(id));
  }
  corpus.fingerprint_ = fmt::format("{:016x}", fingerprint.value());
  return corpus;
}

Tokenizer train_tokenizer(std::span<const std::string> sources, int64_t vocab_size) {
  constexpr size_t kSampleBytes = size_t{128} << 20;
  const std::vector<Chunk> chunks = cut_into_chunks(list_files_that_fit(sources));
  size_t bytes = 0;
  for (const Chunk& chunk : chunks) bytes += chunk.end - chunk.begin;

  const int64_t stride = std::max<int64_t>(1, ceil_div(bytes, kSampleBytes));
  std::vector<std::vector<std::string>> sampled(ceil_div(std::ssize(chunks), stride));
  ThreadPool(usable_cores()).for_each(std::ssize(sampled), [&](int64_t index, int /*worker*/) {
    const auto keep = [&](std::string_view text) { sampled[index].emplace_back(text); };
    read_chunk(chunks[index * stride], keep, [](std::span<const int32_t> /*ids*/) {});
  });
  std::vector<std::string> texts;
  for (auto& part : sampled) std::ranges::move(part, std::back_inserter(texts));
  return train_bpe(texts, vocab_size);
}

}  // namespace tonic
