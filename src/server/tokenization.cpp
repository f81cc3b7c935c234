#include "server/tokenization.h"

#include <nlohmann/json.hpp>

#include "server/api_error.h"
#include "server/completion.h"
#include "server/conversation.h"
#include "server/tools.h"
#include "text/utf8.h"

namespace tonic {
namespace {

// A short list of ids may stand for a great deal of text.
constexpr size_t kMaxTokens = 1 << 21;

std::vector<int32_t> read_tokens(Parameters& parameters, const ServedModel& model) {
  if (parameters.find("messages") == nullptr) {
    const bool add_special = parameters.flag("add_special_tokens", true);
    return model.tokenizer.encode(parameters.required_text("prompt"), {.add_special = add_special});
  }
  const bool has_tools = !read_tool_offer(parameters).callable.empty();
  return render_conversation(parameters, has_tools ? parameters.find("tools") : nullptr, model).prompt.ids;
}

}  // namespace

HttpResponse tokenize(std::string_view body, const ServedModel& model, const Limits& limits) {
  const Json object = parse_json(body, "the request's body");
  Parameters parameters(object);
  check_model_name(parameters.text("model"), model);
  const bool spell = parameters.flag("return_token_strs");
  const std::vector<int32_t> ids = read_tokens(parameters, model);
  parameters.refuse_the_rest();
  require(ids.size() <= kMaxTokens, "the text has {} tokens, and the limit is {}", ids.size(), kMaxTokens);

  Json reply = {{"count", ids.size()}, {"max_model_len", limits.context}, {"tokens", ids}};
  Json& spellings = reply["token_strs"] = spell ? Json::array() : Json();
  for (size_t i = 0; spell && i < ids.size(); ++i) spellings.push_back(spell_token(model.tokenizer, ids[i]));
  return json_response(reply);
}

HttpResponse detokenize(std::string_view body, const ServedModel& model, const Limits& limits) {
  const Json object = parse_json(body, "the request's body");
  Parameters parameters(object);
  check_model_name(parameters.text("model"), model);
  if (parameters.find("tokens") == nullptr) parameters.refuse("tokens", "is required");
  const std::vector<int32_t> ids = read_token_ids(parameters.list("tokens"), "tokens", limits.vocabulary);
  parameters.refuse_the_rest();
  if (ids.size() > kMaxTokens) parameters.refuse("tokens", fmt::format("takes up to {} ids", kMaxTokens));
  return json_response({{"prompt", model.tokenizer.decode(ids)}});
}

std::string spell_token(const Tokenizer& tokenizer, int32_t id) {
  const std::string_view bytes = tokenizer.token_bytes(id);
  if (bytes.empty()) return fmt::format("token_id:{}", id);
  if (find_invalid_utf8(bytes) == std::string_view::npos) return std::string(bytes);
  std::string escaped = "bytes:";
  for (const char byte : bytes) escaped += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return escaped;
}

}  // namespace tonic
