#include "server/request/conversation.h"

#include "chat/conversation.h"

namespace tonic {

RenderedChat render_conversation(Parameters& parameters, const ServedModel& model, int64_t max_tokens) {
  require(
      model.chat_template.has_value(),
      "the model '{}' has no chat template: use /v1/completions, or start the server with --chat-template",
      model.name);
  const auto [messages, tools, variables, origins] = read_conversation(parameters, model.traits);
  const bool continues = parameters.flag("continue_final_message");
  const bool opens_turn = parameters.flag("add_generation_prompt", !continues);
  if (continues && opens_turn)
    parameters.refuse("continue_final_message", "rules out 'add_generation_prompt'");
  return {model.chat_template->apply(messages, {.tools = &tools,
                                                .variables = &variables,
                                                .add_generation_prompt = opens_turn,
                                                .allow_special = model.allow_special_tokens,
                                                .continue_final_message = continues,
                                                .max_tokens = max_tokens}),
          continues ? std::optional(messages.back()["content"].get<std::string>()) : std::nullopt};
}

}  // namespace tonic
