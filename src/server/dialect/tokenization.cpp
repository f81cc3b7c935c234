#include "server/dialect/tokenization.h"

#include <nlohmann/json.hpp>

#include "core/sizes.h"
#include "server/dialect/api_error.h"
#include "server/http/lazy_json.h"
#include "server/request/completion.h"
#include "server/request/conversation.h"
#include "server/request/request_body.h"
#include "server/request/tools.h"
#include "text/utf8.h"

namespace tonic {
namespace {

constexpr int64_t kMaxTokens = 1 << 21;
constexpr int64_t kMaxTextBytes = 32 << 20;  // A short list of ids may stand for a great deal of text.

}  // namespace

std::vector<int32_t> read_tokens(Parameters& parameters, const ServedModel& model) {
  check_model_name(parameters.text("model"), model);
  if (parameters.find("messages") == nullptr) {
    const bool add_special = parameters.flag("add_special_tokens", true);
    return model.tokenizer.encode(parameters.required_text("prompt"),
                                  {.add_special = add_special, .max_tokens = kMaxTokens});
  }
  read_tool_offer(parameters);  // For its checks.
  return render_conversation(parameters, model, kMaxTokens).prompt.ids;
}

HttpResponse tokenize(std::string_view body, const ServedModel& model, const Limits& limits) {
  const RequestBody object(body, /*may_list_tokens=*/false);
  Parameters parameters(object.json());
  const bool spell = parameters.flag("return_token_strs");
  const std::vector<int32_t> ids = read_tokens(parameters, model);
  parameters.refuse_the_rest();

  LazyJson text;
  const auto id = [&](int64_t index) { return ids[index]; };
  const auto spelling = [&](int64_t index) { return spell_token(model.tokenizer, ids[index]); };
  text.add_json({{"count", ids.size()},
                 {"max_model_len", limits.context},
                 {"tokens", text.list(std::ssize(ids), id)},
                 {"token_strs", spell ? text.list(std::ssize(ids), spelling) : Json()}});
  HttpResponse response{.content_type = "application/json"};
  text.write(response.body, SIZE_MAX);
  return response;
}

HttpResponse detokenize(std::string_view body, const ServedModel& model, const Limits& limits) {
  const RequestBody object(body, /*may_list_tokens=*/true);
  Parameters parameters(object.json());
  check_model_name(parameters.text("model"), model);
  if (parameters.find("tokens") == nullptr) parameters.refuse("tokens", "is required");
  const std::vector<int32_t> ids = read_token_ids(parameters.list("tokens"), "tokens", limits.vocabulary);
  parameters.refuse_the_rest();
  if (std::ssize(ids) > kMaxTokens)
    parameters.refuse("tokens", fmt::format("takes up to {} ids", kMaxTokens));
  int64_t bytes = 0;
  for (const int32_t id : ids) bytes += std::ssize(model.tokenizer.token_bytes(id));
  if (bytes > kMaxTextBytes)
    parameters.refuse("tokens", "stand for more text than " + format_bytes(kMaxTextBytes));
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
