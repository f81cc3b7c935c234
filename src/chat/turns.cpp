// A template says how a turn is stored, which is not always how it was written: many open the reasoning in
// the prompt and cut it out of stored answers, or move the system message once a turn is no longer the last.
// So a reply is found by rendering the conversation through it, lining that up with the prompt at the end of
// the history, and putting back whatever reasoning the template has cut.

#include "chat/turns.h"

#include <algorithm>

#include "chat/flagged_text.h"
#include "chat/jinja/builtins.h"
#include "core/error.h"

namespace tonic {
namespace {

using jinja::kNowhere;
using jinja::Text;
using jinja::TextView;

constexpr TextView kOpenTag = U"<think>";
constexpr TextView kCloseTag = U"</think>";

bool begins_with(TextView text, TextView start) { return jinja::equal(text.substr(0, start.size()), start); }

TextView without_leading_space(TextView text) {
  return text.substr(std::ranges::find_if_not(text, jinja::is_space) - text.begin());
}

TextView without_outer_space(TextView text) {
  while (!text.empty() && jinja::is_space(text.back())) text.remove_suffix(1);
  return without_leading_space(text);
}

// Skips a tag, if the text has it next but for white space.
TextView without_tag(TextView text, TextView tag) {
  const TextView rest = without_leading_space(text);
  return begins_with(rest, tag) ? rest.substr(tag.size()) : text;
}

// Just after the last character with that flag, or zero.
size_t end_of_flagged(TextView text, char32_t flag) {
  return text.rend() - std::find_if(text.rbegin(), text.rend(), [&](char32_t c) { return (c & flag) != 0; });
}

size_t start_of_answer(TextView text) {
  return std::ranges::find_if(text, [](char32_t c) { return (c & jinja::kFromAnswer) != 0; }) - text.begin();
}

// What `answered` has in addition to the prompt.
TextView after_prompt(TextView answered, TextView prompt) {
  const TextView opener = prompt.substr(end_of_flagged(prompt, jinja::kFromHistory));
  TextView before_answer = answered.substr(0, start_of_answer(answered));
  const size_t history_end = end_of_flagged(before_answer, jinja::kFromHistory);
  before_answer.remove_prefix(history_end);

  size_t common = std::ranges::mismatch(opener, before_answer).in1 - opener.begin();
  // Where the two go on with different tags, the start that those share belongs to neither.
  if (common < opener.size() && common < before_answer.size()) {
    common = opener.substr(0, common).find_last_of(U" \n>]:") + 1;
  }
  return answered.substr(history_end + common);
}

// A message's reasoning, from its own field or from the start of its content.
struct Thought {
  Thought(const Json& message, const std::string& field, char32_t flags) {
    const Text content = jinja::from_utf8(message["content"].get_ref<const std::string&>(), flags);
    if (message.contains(field)) {
      words = without_outer_space(jinja::from_utf8(message[field].get_ref<const std::string&>(), flags));
      block = Text(kOpenTag) + U'\n' + words + U'\n' + Text(kCloseTag) + U"\n\n";
      answer = content;
    } else if (const size_t close = jinja::find(content, kCloseTag); close != kNowhere) {
      answer = without_leading_space(TextView(content).substr(close + kCloseTag.size()));
      const TextView inner = without_tag(TextView(content).substr(0, close), kOpenTag);
      words = without_outer_space(inner);
      block = Text(kOpenTag) + Text(inner) + content.substr(close, content.size() - answer.size() - close);
    }
  }

  Text words;
  Text block;   // With its tags and the space after them.
  Text answer;  // The content without it.
};

Text with_thought(TextView written, TextView block) {
  const TextView answer = without_leading_space(without_tag(without_tag(written, kOpenTag), kCloseTag));
  return Text(block) + Text(answer);
}

// The prompt has opened the reasoning, perhaps with a new line after the tag.
Text without_opening(TextView written, TextView prompt) {
  const TextView rest = without_tag(written, kOpenTag);
  const bool repeats_line_end =
      rest.size() < written.size() && prompt.back() == U'\n' && begins_with(rest, U"\n");
  return Text(rest.substr(repeats_line_end ? 1 : 0));
}

// The model writes its own tags as tokens, even where a user could only spell them.
void allow_special_tags(Text& written, const Tokenizer& tokenizer) {
  if (!tokenizer.is_special(tokenizer.find_token(ReasoningTags().end).value_or(-1))) return;
  for (const TextView tag : {kOpenTag, kCloseTag}) {
    if (const size_t at = jinja::find(written, tag); at != kNowhere) written.replace(at, tag.size(), tag);
  }
}

// A template that knows no calls may drop them without a word, which would teach the model to say nothing.
void require_calls_written(const Json& message, TextView written) {
  if (!message.contains("tool_calls")) return;
  for (const Json& call : message["tool_calls"]) {
    const Json& name = call["function"]["name"];
    require(jinja::find(written, jinja::from_utf8(name.get_ref<const std::string&>())) != kNowhere,
            "the model's chat template does not write the call of {}", name.dump());
  }
}

}  // namespace

Turns::Turns(const ChatTemplate& chat_template, const TemplateTraits& traits,
             const Conversation& conversation, bool allow_special, const std::tm& date)
    : template_(chat_template),
      traits_(traits),
      messages_(conversation.messages),
      plain_(allow_special ? 0 : jinja::kPlain),
      variables_(chat_template.variables({.tools = &conversation.tools,
                                          .variables = &conversation.variables,
                                          .allow_special = allow_special})) {
  variables_["strftime_now"] = jinja::Value(
      jinja::Function([date](const jinja::Arguments& format) { return jinja::format_time(date, format); }));

  Answer next{};
  for (const Json& message : messages_) {
    const Json& role = message["role"];
    if (role == "system" && system_messages_ == next.message) ++system_messages_;
    if (role == "user") {
      if (next.question_end != next.message) next.question_begin = next.message;
      next.question_end = next.message + 1;
    }
    if (role == "assistant") answers_.push_back(next);
    values_.push_back(message_value(message, plain_ | jinja::kFromHistory));
    ++next.message;
  }
}

jinja::List Turns::history(int64_t begins, int64_t end) const {
  const auto first = values_.begin();
  if (begins == 0) return {first, first + end};
  const Answer& answer = answers_[begins];
  jinja::List list(first, first + system_messages_);
  list.insert(list.end(), first + answer.question_begin, first + answer.question_end);
  list.insert(list.end(), first + answer.message, first + end);
  return list;
}

Text Turns::prompt(int64_t begins, int64_t answer) const {
  return template_.render(history(begins, message_of(answer)), /*add_generation_prompt=*/true, variables_);
}

Turns::Reply Turns::reply(int64_t begins, int64_t answer, TextView prompt) const {
  constexpr size_t kLastWords = 32;
  const Reasoning state = ReasoningTags().after(
      jinja::to_utf8(prompt.substr(prompt.size() - std::min(prompt.size(), kLastWords))));
  const char32_t flags = plain_ | jinja::kFromAnswer;
  const Json& message = messages_[message_of(answer)];
  const Thought thought(message, traits_.reasoning_field, flags);

  jinja::List list = history(begins, message_of(answer));
  if (state == Reasoning::over && !thought.block.empty()) {
    Json bare = message;
    bare.erase(traits_.reasoning_field);
    bare["content"] = jinja::to_utf8(thought.answer);
    list.push_back(message_value(bare, flags));
  } else {
    list.push_back(message_value(message, flags));
  }
  const Text answered = template_.render(std::move(list), /*add_generation_prompt=*/false, variables_);
  Reply reply{.text = Text(after_prompt(answered, prompt))};
  require_calls_written(message, reply.text);

  // Reasoning that is written comes first, so the answer cannot be taken for it unless there is a tag too.
  const bool has_tag = jinja::find(reply.text, kCloseTag) != kNowhere;
  const bool shows_thought =
      jinja::find(reply.text, thought.words) != kNowhere && (has_tag || !traits_.knows_think_tags);
  if (state != Reasoning::over && traits_.knows_think_tags && !thought.block.empty() && !shows_thought) {
    reply.text = with_thought(reply.text, thought.block);
  } else if (state == Reasoning::begun && !has_tag) {
    reply.text = with_thought(reply.text, Text(kOpenTag) + U"\n\n" + Text(kCloseTag) + U"\n\n");
  } else {
    reply.lacks_reasoning = !thought.words.empty() && (state == Reasoning::over || !shows_thought);
  }
  if (state == Reasoning::begun) reply.text = without_opening(reply.text, prompt);
  allow_special_tags(reply.text, template_.tokenizer());
  end_turn(reply);
  return reply;
}

// A reply ends with the template's usual end of a turn, else with the last special token that it writes, as
// after a call. If it writes none, EOS is added, so that the model learns to stop.
void Turns::end_turn(Reply& reply) const {
  const Tokenizer& tokenizer = template_.tokenizer();
  const size_t answer_end = end_of_flagged(reply.text, jinja::kFromAnswer);
  const TextView closing = TextView(reply.text).substr(answer_end);
  size_t end = 0;
  for (const int32_t id : FlatText(closing).encode(tokenizer)) {
    if (!tokenizer.is_special(id)) continue;
    const Text token = jinja::from_utf8(tokenizer.token_bytes(id));
    const size_t at = closing.find(token, end);
    if (at == kNowhere) continue;
    reply.last_token = answer_end + at;
    end = at + token.size();
    if (id == traits_.end_of_turn) break;
  }
  if (end > 0 && traits_.end_of_turn) return reply.text.resize(answer_end + end);

  require(
      tokenizer.eos_id().has_value(),
      "the chat template ends no answer with a special token, and tokenizer_config.json names no eos_token");
  reply.last_token = reply.text.size();
  reply.text += jinja::from_utf8(tokenizer.named_tokens().at("eos_token"));
}

Text Turns::stored(int64_t begins) const try {
  return template_.render(history(begins, std::ssize(values_)), /*add_generation_prompt=*/false, variables_);
} catch (const Error&) {
  return {};
}

}  // namespace tonic
