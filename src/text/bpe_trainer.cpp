#include "text/bpe_trainer.h"

#include <algorithm>
#include <memory_resource>
#include <utility>
#include <vector>

#include <malloc.h>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/host.h"
#include "core/thread_pool.h"
#include "text/byte_alphabet.h"
#include "text/pair_counts.h"
#include "text/pre_tokenizer.h"
#include "text/utf8.h"

namespace tonic {
namespace {

constexpr const char* kSpecialTokens[] = {"<|endoftext|>", "<|im_start|>", "<|im_end|>"};
static_assert(kMinTrainedVocab == 256 + std::size(kSpecialTokens));

constexpr std::string_view kChatTemplate = R"({% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
)";

// A merge rewrites every word that it occurs in, so longer words are learned from in pieces.
constexpr size_t kMaxWordBytes = 128;

// The shares of the memory for the words and for the pairs.
constexpr double kWordsShare = 0.7;
constexpr double kPairsShare = 0.3;

// With fewer, the pairs that are remembered could run out before the vocabulary is full.
constexpr int64_t kFewestPairsAToken = 4;

// The texts are counted in this many runs, whatever the number of cores.
constexpr int64_t kRuns = 32;

WordCounts count_words(std::span<const std::string> texts) {
  WordCounts counts;
  for (const std::string& text : texts) {
    require(find_invalid_utf8(text) == std::string::npos, "a tokenizer can be trained only on UTF-8");
    byte_level_words().scan(text, [&](std::string_view word, bool /*is_match*/) {
      for (size_t at = 0; at < word.size(); at += kMaxWordBytes) ++counts[word.substr(at, kMaxWordBytes)];
    });
  }
  return counts;
}

// GPT-2's pipeline exactly: for some model types transformers assumes it whatever the file says.
Tokenizer::Files describe(const std::vector<std::string>& tokens, Json merges) {
  Json::object_t vocab;
  vocab.reserve(tokens.size());
  for (const std::string& token : tokens) vocab.emplace_back(token, vocab.size());

  Json added_tokens;
  for (int64_t id = 256; id < kMinTrainedVocab; ++id) {
    added_tokens.push_back({{"id", id},
                            {"content", tokens[id]},
                            {"single_word", false},
                            {"lstrip", false},
                            {"rstrip", false},
                            {"normalized", false},
                            {"special", true}});
  }
  const Json byte_level = {
      {"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", true}};
  const Json tokenizer = {
      {"version", "1.0"},
      {"added_tokens", added_tokens},
      {"normalizer", nullptr},
      {"pre_tokenizer", byte_level},
      {"post_processor", nullptr},
      {"decoder", byte_level},
      {"model", {{"type", "BPE"}, {"vocab", std::move(vocab)}, {"merges", std::move(merges)}}}};
  const Json config = {{"tokenizer_class", "PreTrainedTokenizerFast"},
                       {"eos_token", kSpecialTokens[0]},
                       {"pad_token", kSpecialTokens[0]},
                       {"model_input_names", Json::array({"input_ids", "attention_mask"})},
                       {"clean_up_tokenization_spaces", false}};
  return {{"tokenizer.json", tokenizer.dump() + "\n"},
          {"tokenizer_config.json", config.dump(2) + "\n"},
          {"chat_template.jinja", std::string(kChatTemplate)}};
}

}  // namespace

struct BpeTrainer::Words {
  std::pmr::monotonic_buffer_resource spellings;
  WordCounts counts;
  int64_t bytes_to_learn = 0;
};

BpeTrainer::BpeTrainer(int64_t vocab_size, int64_t memory)
    : vocab_size_(vocab_size), memory_(memory), words_(std::make_unique<Words>()) {
  require(vocab_size >= kMinTrainedVocab, "a byte-level tokenizer needs a vocabulary of {} or more, not {}",
          kMinTrainedVocab, vocab_size);
}

BpeTrainer::~BpeTrainer() = default;

bool BpeTrainer::add(std::span<const std::string> texts, double memory_share) {
  std::vector<WordCounts> runs(kRuns);
  const auto start = [&](int64_t run) { return texts.begin() + std::ssize(texts) * run / kRuns; };
  ThreadPool(usable_cores()).for_each(kRuns, [&](int64_t run, int /*worker*/) {
    runs[run] = count_words({start(run), start(run + 1)});
  });

  const auto room = static_cast<int64_t>(memory_share * kWordsShare * memory_);
  for (const WordCounts& run : runs) {
    for (const auto& [word, count] : run) {
      if (const auto known = words_->counts.find(word); known != words_->counts.end()) {
        known->second += count;
        continue;
      }
      if (words_->bytes_to_learn > room) return false;
      words_->bytes_to_learn += PairCounts::word_bytes(std::ssize(word));
      auto* spelling = static_cast<char*>(words_->spellings.allocate(word.size(), 1));
      words_->counts.emplace(std::string_view(spelling, word.copy(spelling, word.size())), count);
    }
  }
  return true;
}

Tokenizer BpeTrainer::train(const std::function<void(int64_t)>& on_token) && {
  std::vector<std::string> tokens(256);
  for (int byte = 0; byte < 256; ++byte) tokens[byte] = spell_bytes(std::string(1, static_cast<char>(byte)));
  tokens.insert(tokens.end(), std::begin(kSpecialTokens), std::end(kSpecialTokens));

  Json merges = Json::array();
  {
    const auto affordable = static_cast<int64_t>(kPairsShare * memory_) / PairCounts::kPairBytes;
    PairCounts pairs(words_->counts, std::max(affordable, kFewestPairsAToken * vocab_size_));
    words_.reset();
    while (std::ssize(tokens) < vocab_size_) {
      const auto pair = pairs.merge_commonest(static_cast<int32_t>(tokens.size()));
      if (!pair) break;
      merges.push_back(tokens[pair->first] + " " + tokens[pair->second]);
      tokens.push_back(tokens[pair->first] + tokens[pair->second]);
      if (on_token) on_token(std::ssize(tokens));
    }
  }
  malloc_trim(0);  // Otherwise the pairs' many small blocks would stay resident.
  return Tokenizer(describe(tokens, std::move(merges)));
}

Tokenizer train_bpe(std::span<const std::string> texts, int64_t vocab_size) {
  BpeTrainer trainer(vocab_size);
  trainer.add(texts);
  return std::move(trainer).train();
}

}  // namespace tonic
