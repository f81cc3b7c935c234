// Rendering the whole history for each answer would take quadratic time. So an example's first prompt is
// rendered in full, and what each later turn adds is found with only the last few turns as its history. The
// example's last prompt is then rendered in full as a check. Should that differ, as when a template numbers
// its turns, the conversation is encoded again the slow way.

#include "chat/chat_encoder.h"

#include <algorithm>
#include <optional>

#include "chat/flagged_text.h"
#include "chat/turns.h"
#include "core/error.h"
#include "core/sizes.h"

namespace tonic {
namespace {

using Ids = std::vector<int32_t>;

// The most answers before a turn that are rendered to find what it adds.
constexpr int64_t kNearAnswers = 4;

constexpr int64_t kMostChatTokens = 1 << 26;

// Whether `text` begins with characters that tokenize as those of `start` do.
bool goes_on_from(jinja::TextView text, jinja::TextView start) {
  const auto essence = [](char32_t element) {
    return jinja::code_point(element) | (element & jinja::kPlain);
  };
  return std::ranges::equal(text.substr(0, start.size()), start, {}, essence, essence);
}

class ExampleBuilder {
 public:
  ExampleBuilder(const Turns& turns, const Tokenizer& tokenizer, int64_t most_tokens, int64_t near_answers)
      : turns_(turns), tokenizer_(tokenizer), most_tokens_(most_tokens), near_answers_(near_answers) {}

  // Nothing, if near turns have misled it.
  std::optional<std::vector<ChatExample>> build(const std::vector<bool>& is_trained) {
    for (int64_t answer = 0; answer < turns_.answers(); ++answer) {
      // A greeting that opens the conversation answers no prompt.
      if (!is_trained[turns_.message_of(answer)] || turns_.message_of(answer) == 0) continue;
      if (examples_.empty() || !extend(answer)) {
        if (!is_sound()) return std::nullopt;
        start(answer);
      }
      last_ = answer;
    }
    if (!is_sound()) return std::nullopt;
    add_rest();
    return std::move(examples_);
  }

 private:
  // A prompt, or what it adds to the open example, and the reply to it.
  struct Exchange {
    jinja::Text prompt;
    Turns::Reply reply;
    Ids prompt_ids;
    CompletionIds reply_ids;

    int64_t tokens() const { return std::ssize(prompt_ids) + std::ssize(reply_ids.ids); }
  };

  // Text after a special token is tokenized on its own, so `end_token`, with which the example so far ends,
  // stands for all of that.
  Exchange tokenize(jinja::TextView end_token, jinja::TextView prompt, Turns::Reply reply) const {
    Exchange exchange{.prompt = jinja::Text(prompt), .reply = std::move(reply)};
    const jinja::Text lead = jinja::Text(end_token) + exchange.prompt;
    exchange.prompt_ids = FlatText(lead).encode(tokenizer_);
    exchange.reply_ids =
        completion_ids(tokenizer_, exchange.prompt_ids,
                       FlatText(lead + exchange.reply.text).encode(tokenizer_), exchange.reply.text);
    if (!end_token.empty()) exchange.prompt_ids.erase(exchange.prompt_ids.begin());
    return exchange;
  }

  // Halves the history until the exchange fits.
  void start(int64_t answer) {
    while (true) {
      const jinja::Text prompt = turns_.prompt(begins_, answer);
      const Exchange exchange = tokenize({}, prompt, turns_.reply(begins_, answer, prompt));
      if (exchange.tokens() > most_tokens_ && begins_ < turns_.latest_beginning(answer)) {
        begins_ += ceil_div(turns_.latest_beginning(answer) - begins_, 2);
        continue;
      }
      examples_.push_back({.lacks_history = begins_ > 0});
      text_.clear();
      append(exchange);
      near_ = begins_;
      near_text_ = text_;
      is_inferred_ = false;
      return;
    }
  }

  // Adds the answer to the open example, if its prompt goes on from there and there is room.
  bool extend(int64_t answer) {
    if (!is_canonical_) return false;
    if (last_ - near_ >= near_answers_) {
      near_ = last_;
      near_text_ = turns_.prompt(near_, last_);
      near_text_ += turns_.reply(near_, last_, near_text_).text;
    }
    const jinja::Text prompt = turns_.prompt(near_, answer);
    if (!goes_on_from(prompt, near_text_)) return false;
    const Exchange exchange = tokenize(end_token_, jinja::TextView(prompt).substr(near_text_.size()),
                                       turns_.reply(near_, answer, prompt));
    if (std::ssize(examples_.back().ids) + exchange.tokens() > most_tokens_) return false;
    append(exchange);
    near_text_ = prompt + exchange.reply.text;
    is_inferred_ = near_ != begins_;
    return true;
  }

  void append(const Exchange& exchange) {
    ChatExample& example = examples_.back();
    example.ids.insert(example.ids.end(), exchange.prompt_ids.begin(), exchange.prompt_ids.end());
    const int64_t begin = std::ssize(example.ids);
    example.ids.insert(example.ids.end(), exchange.reply_ids.ids.begin(), exchange.reply_ids.ids.end());
    example.answers.push_back({begin, std::ssize(example.ids)});
    all_tokens_ += exchange.tokens();
    require(all_tokens_ <= kMostChatTokens, "the chat's examples are over the limit of {} tokens in all",
            kMostChatTokens);
    example.lacks_reasoning |= exchange.reply.lacks_reasoning;

    text_ += exchange.prompt;
    last_prompt_size_ = text_.size();
    text_ += exchange.reply.text;
    end_token_ = exchange.reply.text.substr(exchange.reply.last_token);
    is_canonical_ = exchange.reply_ids.is_canonical && FlatText(end_token_).encode(tokenizer_).size() == 1;
  }

  bool is_sound() const {
    if (!is_inferred_) return true;
    const jinja::Text prompt = turns_.prompt(begins_, last_);
    return prompt.size() == last_prompt_size_ && goes_on_from(text_, prompt);
  }

  // What follows the last trained answer teaches nothing, but is shown and scored with the rest.
  void add_rest() {
    const jinja::Text stored = turns_.stored(near_);
    if (examples_.empty()) return examples_.push_back({.ids = FlatText(stored).encode(tokenizer_)});
    if (!is_canonical_ || !goes_on_from(stored, near_text_)) return;
    const Ids rest = FlatText(end_token_ + stored.substr(near_text_.size())).encode(tokenizer_);
    examples_.back().ids.insert(examples_.back().ids.end(), rest.begin() + 1, rest.end());
  }

  const Turns& turns_;
  const Tokenizer& tokenizer_;
  int64_t most_tokens_;
  int64_t near_answers_;
  std::vector<ChatExample> examples_;
  int64_t all_tokens_ = 0;

  // Of the open example, which is the last.
  int64_t begins_ = 0;  // See Turns.
  int64_t last_ = 0;    // Its last answer.
  jinja::Text text_;
  size_t last_prompt_size_ = 0;
  jinja::Text end_token_;
  bool is_canonical_ = false;  // Its tokens are those that its text has in a later prompt.
  bool is_inferred_ = false;   // Some of it was found with only near turns.

  // The same with a history that begins at `near_`.
  int64_t near_ = 0;
  jinja::Text near_text_;
};

}  // namespace

ChatEncoder::ChatEncoder(ChatTemplate chat_template, bool allow_special, const std::tm& date)
    : template_(std::move(chat_template)),
      traits_(probe(template_)),
      allow_special_(allow_special),
      date_(date) {}

std::vector<ChatExample> ChatEncoder::encode(const Conversation& conversation,
                                             const std::vector<bool>& is_trained, int64_t most_tokens) const {
  const Turns turns(template_, traits_, conversation, allow_special_, date_);
  const auto build = [&](int64_t near_answers) {
    return ExampleBuilder(turns, template_.tokenizer(), most_tokens, near_answers).build(is_trained);
  };
  std::optional<std::vector<ChatExample>> examples = build(kNearAnswers);
  if (!examples) examples = build(turns.answers());
  return std::move(*examples);
}

bool ChatEncoder::rewrites_turns() const try {
  const Json question = {{"role", "user"}, {"content", "Is it?"}};
  const Json answer = {
      {"role", "assistant"}, {"content", "It is."}, {traits_.reasoning_field, "Let me see."}};
  const Conversation conversation{.messages = Json::array({question, answer, question, answer})};
  return encode(conversation, std::vector(4, true), INT32_MAX).size() > 1;
} catch (const Error&) {
  return false;
}

CompletionIds completion_ids(const Tokenizer& tokenizer, std::span<const int32_t> prompt_ids,
                             std::span<const int32_t> joined_ids, jinja::TextView completion) {
  if (std::ranges::mismatch(prompt_ids, joined_ids).in1 == prompt_ids.end()) {
    return {.ids = {joined_ids.begin() + std::ssize(prompt_ids), joined_ids.end()}, .is_canonical = true};
  }
  // A SentencePiece tokenizer starts a text with a space, which a character that merges with none takes here.
  const Ids letter = tokenizer.encode("a", {.add_special = false});
  const jinja::Text lead =
      !letter.empty() && tokenizer.token_bytes(letter.front()).starts_with(' ') ? U"\x01" : U"";
  const Ids ids = FlatText(lead + jinja::Text(completion)).encode(tokenizer);
  return {.ids = {ids.begin() + std::ssize(FlatText(lead).encode(tokenizer)), ids.end()}};
}

}  // namespace tonic
