#include "chat/fitting.h"

#include <algorithm>
#include <span>
#include <unordered_map>

#include "chat/flagged_text.h"
#include "chat/jinja/printing.h"
#include "core/interruption.h"
#include "core/random.h"

namespace tonic {
namespace {

std::string& content_of(Json& message) { return message["content"].get_ref<std::string&>(); }

// Models write JSON with Python's spacing. A call that comes back so spelled still matches the prefix cache.
std::string as_models_write(const Json& arguments) {
  return jinja::to_utf8(jinja::to_json(to_value(arguments, 0), {}));
}

std::string tools_as_text(const Json& tools, const CallFormat& format) {
  std::string text = "You can call these functions:\n";
  for (const Json& tool : tools) text += tool["function"].dump() + '\n';
  return text + fmt::format(
                    "\nTo call one, reply like this, and you will be given its result:\n{}\n"
                    "If none is needed, just answer.",
                    format.spell("FUNCTION", R"({"ARGUMENT": VALUE})"));
}

// Between two calls, the format's `next` takes the place of its `last` and its `first`.
void append_call(std::string& calls, const CallFormat& format, const Json& function) {
  const std::string call =
      format.spell(function["name"].get<std::string>(), as_models_write(function["arguments"]));
  if (calls.empty() || format.next.empty()) {
    calls += call;
  } else {
    calls.replace(calls.size() - format.last.size(), format.last.size(),
                  format.next + call.substr(format.first.size()));
  }
}

// The same for the same id.
void shorten_id(Json& id) {
  constexpr size_t kLength = 9;
  constexpr std::string_view kDigits = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  auto& text = id.get_ref<std::string&>();
  if (text.size() == kLength && text.find_first_not_of(kDigits) == std::string::npos) return;
  Random random(0);
  for (const unsigned char byte : text) random = random.fork(byte);
  text.resize(kLength);
  for (size_t i = 0; i < kLength; ++i) text[i] = kDigits[random.below(i, kDigits.size())];
}

// Builds the fitted messages from the given ones, in order.
class Fitter {
 public:
  Fitter(const TemplateTraits& traits, Conversation& conversation)
      : traits_(traits),
        given_(std::move(conversation.messages.get_ref<Json::array_t&>())),
        fitted_((conversation.messages = Json::array()).get_ref<Json::array_t&>()),
        origins_(conversation.origins) {}

  void fit(const std::string& addition_to_system) {
    size_t index = 0;
    if (!addition_to_system.empty()) {
      Json system = {{"role", "system"}, {"content", ""}};
      if (given_.front()["role"] == "system") system = std::move(given_[index++]);
      content_of(system) += (content_of(system).empty() ? "" : "\n\n") + addition_to_system;
      add(std::move(system), 0);
    }
    while (index < given_.size()) {
      const Json& message = given_[index];
      if (!traits_.takes.several_calls && message.contains("tool_calls") &&
          message["tool_calls"].size() > 1) {
        index = add_one_call_at_a_time(index);
      } else {
        add(std::move(given_[index]), index);
        ++index;
      }
    }
  }

 private:
  // Each call is followed by its result: the one with its id, or else the one in its place. Returns the index
  // of the message after those.
  size_t add_one_call_at_a_time(size_t index) {
    Json message = std::move(given_[index]);
    Json::array_t calls = std::move(message["tool_calls"].get_ref<Json::array_t&>());
    const std::span results =
        std::span(given_).subspan(index + 1).first(std::min(calls.size(), given_.size() - index - 1));
    if (std::ranges::count_if(results, [](const Json& next) { return next["role"] == "tool"; }) <
        std::ssize(calls)) {
      refuse_parameter(fmt::format("messages[{}].tool_calls", index),
                       "may hold only one call with this model, unless a result follows for each");
    }
    std::unordered_map<std::string, size_t> place_of;
    for (size_t place = 0; place < calls.size(); ++place) place_of.emplace(calls[place]["id"], place);
    const auto place_in_calls = [&](const Json& result) {
      const auto found = place_of.find(result.value("tool_call_id", ""));
      return found == place_of.end() ? calls.size() : found->second;
    };
    std::ranges::stable_sort(results, {}, place_in_calls);

    for (size_t place = 0; place < calls.size(); ++place) {
      message["tool_calls"] = Json::array({std::move(calls[place])});
      add(std::exchange(message, {{"role", "assistant"}, {"content", ""}}), index);
      add(std::move(results[place]), index + 1 + place);
    }
    return index + 1 + calls.size();
  }

  void add(Json message, size_t origin) {
    interruption_point();
    const TemplateTraits::Tolerance& takes = traits_.takes;
    if (message.contains("tool_calls")) fit_calls(message);
    if (!takes.any_call_id && message["role"] == "tool")
      shorten_id(*message.emplace("tool_call_id", "").first);
    if (!takes.results && message["role"] == "tool")
      message = {{"role", "user"}, {"content", "The function returned:\n" + content_of(message)}};

    const Json previous = fitted_.empty() ? Json() : fitted_.back()["role"];
    if (message["role"] == "system") {
      const bool is_leading = previous.is_null() || previous == "system";
      if (!takes.system_message || (!is_leading && !takes.later_system_messages)) message["role"] = "user";
    }
    const Json& role = message["role"];
    const bool both_answer = role == "assistant" && previous == "assistant" &&
                             !message.contains("tool_calls") && !fitted_.back().contains("tool_calls");
    const bool joins = (both_answer && !takes.consecutive_answers) ||
                       (role == "system" && previous == "system" && !takes.later_system_messages) ||
                       (role == "user" && previous == "user" && !takes.consecutive_questions) ||
                       (role == "user" && previous == "tool" && !takes.question_after_result);
    if (joins) {
      content_of(fitted_.back()) += "\n\n" + content_of(message);
      origins_.back().end = origin + 1;
    } else {
      fitted_.push_back(std::move(message));
      origins_.push_back({origin, origin + 1});
    }
  }

  // Calls that the template would drop go into the content, as the model is meant to write them.
  void fit_calls(Json& message) const {
    std::string spelled;
    for (Json& call : message["tool_calls"]) {
      Json& arguments = call["function"]["arguments"];
      if (!traits_.writes_calls) {
        append_call(spelled, traits_.markup.calls, call["function"]);
      } else {
        if (!arguments.is_object() && !traits_.takes.cut_arguments) arguments = Json::object();
        if (traits_.wants_arguments_as_text && !arguments.is_string()) arguments = as_models_write(arguments);
      }
      if (!traits_.takes.any_call_id) shorten_id(call["id"]);
    }
    if (traits_.writes_calls) return;
    content_of(message) += spelled;
    message.erase("tool_calls");
  }

  const TemplateTraits& traits_;
  Json::array_t given_;
  Json::array_t& fitted_;
  std::vector<Conversation::Origin>& origins_;
};

}  // namespace

void fit_to_template(Conversation& conversation, const TemplateTraits& traits) {
  const bool shows_them_itself = traits.shows_tools || conversation.tools.is_null();
  Fitter(traits, conversation)
      .fit(shows_them_itself ? ""
                             : tools_as_text(std::exchange(conversation.tools, {}), traits.markup.calls));
}

}  // namespace tonic
