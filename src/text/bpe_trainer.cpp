#include "text/bpe_trainer.h"

#include <queue>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/host.h"
#include "core/thread_pool.h"
#include "text/bpe.h"
#include "text/byte_alphabet.h"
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

using WordCounts = boost::unordered_flat_map<std::string_view, int64_t>;

WordCounts count_words(std::span<const std::string> texts) {
  ThreadPool pool(usable_cores());
  std::vector<WordCounts> counts(pool.size());
  pool.for_each(std::ssize(texts), [&](int64_t index, int worker) {
    require(find_invalid_utf8(texts[index]) == std::string::npos, "a tokenizer can be trained only on UTF-8");
    byte_level_words().scan(texts[index], [&](std::string_view word, bool /*is_match*/) {
      for (size_t at = 0; at < word.size(); at += kMaxWordBytes)
        ++counts[worker][word.substr(at, kMaxWordBytes)];
    });
  });
  for (const WordCounts& part : std::span(counts).subspan(1)) {
    for (const auto& [word, count] : part) counts[0][word] += count;
  }
  return std::move(counts[0]);
}

// The distinct words as tokens so far, and how often each pair of tokens is adjacent in the text.
class PairCounts {
 public:
  explicit PairCounts(const WordCounts& counts) {
    for (const auto& [text, count] : counts) {
      Word& word = words_.emplace_back(Word{.count = count});
      for (const char byte : text) word.tokens.push_back(static_cast<uint8_t>(byte));
      for (size_t i = 1; i < text.size(); ++i) add(word.tokens[i - 1], word.tokens[i], word);
    }
    queue_new_pairs();
  }

  // Replaces the commonest pair by `id` everywhere and returns it, unless no pair occurs twice.
  std::optional<std::pair<int32_t, int32_t>> merge_commonest(int32_t id) {
    // A queued pair's count can only fall, so the top is the commonest once its own count is up to date.
    while (!queue_.empty()) {
      const auto [count, inverted_key] = queue_.top();
      queue_.pop();
      const uint64_t key = ~inverted_key;
      if (pairs_[key].count != count) {
        queue(key);
        continue;
      }
      const auto left = static_cast<int32_t>(key >> 32);
      const auto right = static_cast<int32_t>(key);
      for (const int32_t word : std::exchange(pairs_[key].words, {})) replace(words_[word], left, right, id);
      queue_new_pairs();
      return std::pair(left, right);
    }
    return std::nullopt;
  }

 private:
  struct Word {
    std::vector<int32_t> tokens;
    int64_t count;
  };
  struct Pair {
    int64_t count = 0;
    std::vector<int32_t> words;  // that hold it or once did
  };

  void add(int32_t left, int32_t right, const Word& word) {
    const auto index = static_cast<int32_t>(&word - words_.data());
    Pair& pair = pairs_[pair_key(left, right)];
    if (pair.words.empty()) new_pairs_.push_back(pair_key(left, right));
    if (pair.words.empty() || pair.words.back() != index) pair.words.push_back(index);
    pair.count += word.count;
  }

  void replace(Word& word, int32_t left, int32_t right, int32_t id) {
    std::vector<int32_t>& tokens = word.tokens;
    size_t kept = 0;
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (tokens[i] != left || i + 1 == tokens.size() || tokens[i + 1] != right) {
        tokens[kept++] = tokens[i];
        continue;
      }
      if (kept > 0) {
        pairs_[pair_key(tokens[kept - 1], left)].count -= word.count;
        add(tokens[kept - 1], id, word);
      }
      if (++i + 1 < tokens.size()) {
        pairs_[pair_key(right, tokens[i + 1])].count -= word.count;
        add(id, tokens[i + 1], word);
      }
      tokens[kept++] = id;
    }
    tokens.resize(kept);
  }

  // Inverting the key breaks ties in favour of the older tokens.
  void queue(uint64_t key) {
    if (const int64_t count = pairs_[key].count; count >= 2) queue_.emplace(count, ~key);
  }

  void queue_new_pairs() {
    for (const uint64_t key : std::exchange(new_pairs_, {})) queue(key);
  }

  std::vector<Word> words_;
  boost::unordered_flat_map<uint64_t, Pair> pairs_;
  std::vector<uint64_t> new_pairs_;
  std::priority_queue<std::pair<int64_t, uint64_t>> queue_;
};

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

Tokenizer train_bpe(std::span<const std::string> texts, int64_t vocab_size) {
  require(vocab_size >= kMinTrainedVocab, "a byte-level tokenizer needs a vocabulary of {} or more, not {}",
          kMinTrainedVocab, vocab_size);
  std::vector<std::string> tokens(256);
  for (int byte = 0; byte < 256; ++byte) tokens[byte] = spell_bytes(std::string(1, static_cast<char>(byte)));
  tokens.insert(tokens.end(), std::begin(kSpecialTokens), std::end(kSpecialTokens));

  PairCounts pairs(count_words(texts));
  Json merges = Json::array();
  while (std::ssize(tokens) < vocab_size) {
    const auto pair = pairs.merge_commonest(static_cast<int32_t>(tokens.size()));
    if (!pair) break;
    merges.push_back(tokens[pair->first] + " " + tokens[pair->second]);
    tokens.push_back(tokens[pair->first] + tokens[pair->second]);
  }
  return Tokenizer(describe(tokens, std::move(merges)));
}

}  // namespace tonic
