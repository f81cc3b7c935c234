#include "data/records/post_training.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "data/packing.h"

namespace tonic {
namespace {

// The example that ends with the record's last answer.
std::optional<Example> last_example(const Encoder& encoder, const Json& by_role, int64_t seq_len) {
  std::vector<Example> examples = encoder.encode({.kind = Record::chat, .text = by_role.dump()}, seq_len);
  if (examples.empty() || examples.back().trained().trained() == 0) return std::nullopt;
  return std::move(examples.back());
}

// The tokens before an answer that is only a placeholder. They are the prompt that the server would build.
std::vector<int32_t> ids_before_answer(const Encoder& encoder, const Json& by_role) {
  std::optional<Example> example = last_example(encoder, by_role, INT32_MAX);
  require(example.has_value(), "the record has no prompt that an answer could follow");
  const std::span<const int32_t> targets = usable_part(*example, INT32_MAX).targets;
  example->ids.resize(std::find(targets.rbegin(), targets.rend(), kNoTarget).base() - targets.begin() + 1);
  return std::move(example->ids);
}

// The field that --columns calls the answer, or else the first with a usual name. A bare answer counts before
// a worked solution.
std::optional<std::string> answer_in(const Json& fields, const FieldNames& names) {
  std::vector<std::string> wanted = {"answer", "solution", "completion", "output", "response"};
  for (const auto& [field, role] : names.columns) {
    if (role == FieldRole::answer || role == FieldRole::completion) wanted = {field};
  }
  for (const std::string& name : wanted) {
    for (const auto& [key, value] : fields.items()) {
      if (lower_case(key) == name && value.is_primitive() && !value.is_null())
        return value.is_string() ? value.get<std::string>() : value.dump();
    }
  }
  return std::nullopt;
}

bool names_prompt(const Json& by_role) {
  return std::ranges::any_of(std::initializer_list<const char*>{"prompt", "instruction", "question", "input"},
                             [&](const char* name) { return by_role.contains(name); });
}

// One side of a preference. Without a prompt, a side is a whole conversation or a whole text.
std::optional<Example> side_of(const Encoder& encoder, Json by_role, const char* side, int64_t seq_len) {
  const Json answer = by_role[side];
  for (const char* name : {"chosen", "rejected", "label"}) by_role.erase(name);
  if (names_prompt(by_role)) {
    by_role.erase("messages");  // Where data sets have both, it repeats the chosen side.
    by_role["completion"] = answer;
  } else if (by_role.contains("messages")) {
    by_role["chosen"] = answer;
  } else {
    by_role[answer.is_string() && !spells_messages(answer.get<std::string>()) ? "completion" : "messages"] =
        answer;
  }
  return last_example(encoder, by_role, seq_len);
}

}  // namespace

std::optional<Question> Question::read(const Encoder& encoder, const Source& source, const Record& record,
                                       int64_t seq_len) {
  constexpr const char* kPlaceholder = "x";
  Json fields = record.fields.empty() ? Json::object() : parse_json(record.fields, "the record");
  Question question{.answer = answer_in(fields, source.fields)};
  const auto take_text = [&](const std::string& text) {
    require(!text.empty(), "the prompt is empty");
    question.ids = ids_before_answer(encoder, {{"prompt", text}, {"completion", kPlaceholder}});
    fields["prompt"] = text;
  };

  if (record.kind == Record::tokens) {
    for (Example& example : encoder.encode(record, seq_len)) question.ids = std::move(example.ids);
    require(!question.ids.empty(), "the prompt is empty");
    fields["prompt"] = question.ids;
  } else if (record.kind == Record::plain) {
    take_text(record.text);
  } else if (const ChatRecord chat(record.text); chat.completion) {
    take_text(chat.completion->prompt);
  } else {
    Json& messages = (*chat.request)["messages"];
    for (; !messages.empty() && messages.back()["role"] == "assistant"; messages.erase(messages.size() - 1)) {
      if (!question.answer && messages.back()["content"].is_string())
        question.answer = messages.back()["content"];
    }
    require(!messages.empty(), "the prompt is empty");
    fields["prompt"] = messages;
    messages.push_back({{"role", "assistant"}, {"content", kPlaceholder}});
    question.ids = ids_before_answer(encoder, *chat.request);
    question.is_chat = true;
  }
  if (question.length() >= seq_len) return std::nullopt;
  question.fields = fields.dump();
  return question;
}

std::optional<Preference> Preference::read(const Encoder& encoder, const Source& /*source*/,
                                           const Record& record, int64_t seq_len) {
  require(record.kind == Record::chat, R"(preferences need records with the fields "chosen" and "rejected")");
  const Json by_role = parse_json(record.text, "the record");
  std::optional<Example> chosen = side_of(encoder, by_role, "chosen", seq_len);
  std::optional<Example> rejected = side_of(encoder, by_role, "rejected", seq_len);
  if (!chosen || !rejected) return std::nullopt;

  // What whole sides have in common is their prompt. It would count equally for both.
  const bool are_whole = !names_prompt(by_role) && !by_role.contains("messages");
  const int64_t common = std::ranges::mismatch(chosen->ids, rejected->ids).in1 - chosen->ids.begin();
  for (Example* side : {&*chosen, &*rejected}) {
    if (are_whole && common > 0) std::fill_n(side->targets.begin(), common - 1, kNoTarget);
    const int64_t usable = usable_part(*side, seq_len).size();
    side->ids.resize(usable + 1);
    side->targets.resize(usable);
    if (side->trained().trained() == 0) return std::nullopt;
  }
  const bool is_chat = chosen->is_chat;
  return Preference{std::move(*chosen), std::move(*rejected), is_chat};
}

}  // namespace tonic
