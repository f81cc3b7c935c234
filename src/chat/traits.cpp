#include "chat/traits.h"

#include <nlohmann/json.hpp>

#include "chat/chat_template.h"
#include "chat/markup_inference.h"
#include "core/error.h"

namespace tonic {
namespace {

constexpr std::string_view kQuestion = "Go on then";
constexpr std::string_view kSoughtText = "Mind this";

bool shows(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

Json message_of(const char* role, std::string_view content) { return {{"role", role}, {"content", content}}; }

Json sample_tools() {
  Json properties;
  for (const std::string_view key : kSampleKeys)
    properties[key] = {{"type", key == kSampleKeys[1] ? "integer" : "string"}, {"description", "A value."}};
  const Json parameters = {{"type", "object"}, {"properties", properties}, {"required", kSampleKeys}};
  Json tools;
  for (const std::string_view name : kSampleNames) {
    tools.push_back({{"type", "function"},
                     {"function", {{"name", name}, {"description", "Probes."}, {"parameters", parameters}}}});
  }
  return tools;
}

class Prober {
 public:
  explicit Prober(const ChatTemplate& chat_template) : template_(chat_template) {}

  TemplateTraits traits() && {
    probe_variables();
    probe_reasoning();
    probe_calls();
    probe_tolerance();
    return std::move(traits_);
  }

 private:
  // Empty if the template will not have it.
  std::string render(Json::array_t messages, const ChatOptions& options = {}) const try {
    return template_.apply(std::move(messages), options).text;
  } catch (const Error&) {
    return {};
  }

  std::string after_question(Json::array_t messages, const ChatOptions& options) const {
    messages.insert(messages.begin(), question_);
    const std::string text = render(std::move(messages), options);
    return shows(text, kQuestion) ? text.substr(text.rfind(kQuestion) + kQuestion.size()) : "";
  }

  std::string turn(const Json& message, const Json* tools = nullptr) const {
    return after_question(Json::array_t(1, message), {.tools = tools, .add_generation_prompt = false});
  }

  Json calling(int calls, std::string_view id_prefix = "") const {
    const Json arguments = {
        {kSampleKeys[0], kSampleText}, {kSampleKeys[1], kSampleNumber}, {kSampleKeys[2], kSampleText}};
    Json message = message_of("assistant", "");
    for (int call = 0; call < calls; ++call) {
      const Json function = {
          {"name", kSampleNames[call]},
          {"arguments", traits_.wants_arguments_as_text ? Json(arguments.dump()) : arguments}};
      message["tool_calls"].push_back({{"id", fmt::format("{}{}", id_prefix, kSampleIds[call])},
                                       {"type", "function"},
                                       {"function", function}});
    }
    return message;
  }

  std::string prompt_with(const char* variable, const Json& value) const {
    const Json variables = {{variable, value}};
    return render(Json::array_t(1, question_), {.variables = &variables});
  }

  void probe_variables() {
    traits_.reads_enable_thinking =
        prompt_with("enable_thinking", true) != prompt_with("enable_thinking", false);
    if (prompt_with("reasoning_effort", "low") == prompt_with("reasoning_effort", "high")) return;
    for (size_t level = 0; level < kReasoningEfforts.size(); ++level) {
      if (!prompt_with("reasoning_effort", kReasoningEfforts[level]).empty())
        traits_.efforts.push_back(level);
    }
  }

  // Some templates keep reasoning only beside a call.
  void probe_reasoning() {
    for (const Json& bare : {calling(1), answer_}) {
      for (const char* field : {"reasoning", "thinking", "reasoning_content"}) {
        Json message = bare;
        message[field] = kSampleThought;
        const std::string text = turn(message);
        if (!shows(text, kSampleThought)) continue;
        traits_.reasoning_field = field;
        traits_.markup.reasoning = infer_reasoning(text).value_or(traits_.markup.reasoning);
      }
    }
    const std::string stored =
        turn(message_of("assistant", fmt::format("<think>{}</think>{}", kSampleThought, kSampleAnswer)));
    traits_.knows_think_tags = ReasoningTags().after(after_question({}, {})) != Reasoning::possible ||
                               (shows(stored, kSampleAnswer) && !shows(stored, kSampleThought));
    traits_.end_of_turn = special_token_after_answer(turn(answer_));
  }

  std::optional<int32_t> special_token_after_answer(std::string_view text) const {
    const Tokenizer& tokenizer = template_.tokenizer();
    if (!shows(text, kSampleAnswer)) return std::nullopt;
    for (const int32_t id :
         tokenizer.encode(text.substr(text.rfind(kSampleAnswer)), {.add_special = false})) {
      if (tokenizer.is_special(id)) return id;
    }
    return std::nullopt;
  }

  void probe_calls() {
    const std::string listing = render(Json::array_t(1, question_), {.tools = &tools_});
    traits_.shows_tools = shows(listing, kSampleNames[0]);
    traits_.wants_arguments_as_text = turn(calling(1), &tools_).empty();
    std::string calls = turn(calling(2), &tools_);
    const bool takes_several = shows(calls, kSampleNames[1]);
    if (!takes_several) calls = turn(calling(1), &tools_);
    const std::optional<CallFormat> format = infer_calls(
        {after_question({}, {.tools = &tools_}), turn(answer_, &tools_), calls}, traits_.markup.reasoning);

    // Where the tools are ours to show, so is an example of a call.
    traits_.writes_calls = format && (traits_.shows_tools || format->has_json_arguments());
    if (traits_.writes_calls) {
      traits_.markup.calls = *format;
      traits_.takes.several_calls = takes_several;
      traits_.takes.any_call_id = !turn(calling(1, "call_"), &tools_).empty();
      Json cut = calling(1);
      cut["tool_calls"][0]["function"]["arguments"] = "{";
      traits_.takes.cut_arguments = format->has_json_arguments() && !turn(cut, &tools_).empty();
    } else if (traits_.shows_tools && shows(listing, hermes_calls().marker)) {
      traits_.markup.calls = hermes_calls();
    } else if (traits_.shows_tools && shows(listing, granite_calls().marker)) {
      traits_.markup.calls = granite_calls();
    } else {
      traits_.shows_tools = false;
    }
  }

  void probe_tolerance() {
    const auto keeps = [&](Json::array_t messages, const Json* tools = nullptr) {
      return shows(render(std::move(messages), {.tools = tools}), kSoughtText);
    };
    const Json system = message_of("system", kSoughtText);
    TemplateTraits::Tolerance& takes = traits_.takes;
    takes.system_message = keeps({system, question_});

    // One that moves to the top would change every earlier turn's tokens.
    const std::string late = render({message_of("system", "Hush."), question_, answer_, system, question_});
    takes.later_system_messages =
        shows(late, kSoughtText) && late.find(kSoughtText) > late.find(kSampleAnswer);
    takes.consecutive_questions = keeps({message_of("user", kSoughtText), question_});
    takes.consecutive_answers = keeps({question_, message_of("assistant", kSoughtText), answer_, question_});

    Json result = message_of("tool", kSoughtText);
    result["tool_call_id"] = kSampleIds[0];
    const Json call = traits_.writes_calls ? calling(1) : answer_;
    const Json* tools = traits_.shows_tools ? &tools_ : nullptr;
    takes.results = keeps({question_, call, result}, tools);
    takes.question_after_result = keeps({question_, call, result, question_}, tools);

    const Json bare_tools = Json::array({{{"type", "function"}, {"function", {{"name", kSampleNames[0]}}}}});
    takes.bare_tools =
        tools == nullptr || !render(Json::array_t(1, question_), {.tools = &bare_tools}).empty();
  }

  const ChatTemplate& template_;
  const Json tools_ = sample_tools();
  const Json question_ = message_of("user", kQuestion);
  const Json answer_ = message_of("assistant", kSampleAnswer);
  TemplateTraits traits_;
};

}  // namespace

TemplateTraits probe(const ChatTemplate& chat_template) { return Prober(chat_template).traits(); }

}  // namespace tonic
