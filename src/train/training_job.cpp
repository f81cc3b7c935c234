#include "train/training_job.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/chat_template.h"
#include "train/method.h"
#include "train/run_folder.h"

namespace tonic {
namespace {

// The special token that follows an answer. A base model often has a template but does not stop there.
std::optional<int32_t> end_of_turn(const Tokenizer& tokenizer) {
  constexpr std::string_view kAnswer = "Quite so";
  const std::optional<ChatTemplate> chat = ChatTemplate::of(tokenizer);
  if (!chat) return std::nullopt;
  const Json messages = {{{"role", "user"}, {"content", "Is it?"}},
                         {{"role", "assistant"}, {"content", kAnswer}}};
  std::string text;
  try {
    text = chat->apply(messages, {.add_generation_prompt = false}).text;
  } catch (const Error&) {
    return std::nullopt;  // It wants more, such as a system message.
  }
  const size_t at = text.rfind(kAnswer);
  if (at == std::string::npos) return std::nullopt;
  for (const int32_t id : tokenizer.encode(text.substr(at), {.add_special = false})) {
    if (tokenizer.is_special(id)) return id;
  }
  return std::nullopt;
}

}  // namespace

Method TrainingJob::method() const {
  Method method = method_for(dtype, settings);
  if (settings.lora == 0) {
    require(settings.lora_alpha == Settings::kAutomatic, "--lora-alpha needs --lora");
    return method;
  }
  require(base != nullptr, "--lora adapts trained weights, so it needs --model");
  require(!base->has_adapter(), "--lora cannot adapt an adapter: merge that first, with `tonic export`");
  require(!belongs_to_unfinished_run(base->folder()),
          "an adapter needs its base for good, but the unfinished run may yet remove {}: adapt a copy from "
          "`tonic export`",
          base->folder().string());
  require(!method.muon_momentum, "--optimizer muon is for whole matrices, so it does not go with --lora");
  method.lora =
      lora_for(model, settings.lora,
               settings.lora_alpha == Settings::kAutomatic ? 2.0 * settings.lora : settings.lora_alpha);
  return method;
}

Json TrainingJob::model_definition() const {
  Json definition = model_fields(model);
  definition["dtype"] = name_of(dtype);
  definition["initial_weights"] = base != nullptr ? base_fingerprint : "random";
  definition["tokenizer"] = base != nullptr || tokenizer ? "given" : "trained";
  return definition;
}

void TrainingJob::adopt_stop_tokens(bool has_chats) {
  if (!tokenizer) return;
  const auto stop_at = [&](std::optional<int32_t> id) {
    if (id) add_eos_id(model, *id);
  };
  stop_at(tokenizer->eos_id());
  if (base == nullptr) {
    model.bos_id = tokenizer->bos_id();
    stop_at(tokenizer->find_token("<|im_end|>"));
  }
  if (has_chats) stop_at(end_of_turn(*tokenizer));
}

}  // namespace tonic
