#include "server/schema.h"

#include <cmath>
#include <ctime>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/utf8.h"

namespace tonic {
namespace {

// A double holds the float exactly, and is written with every digit that it needs. JSON has no infinity, for
// which OpenAI writes -9999.
double logprob_number(float logprob) { return std::isfinite(logprob) ? logprob : -9999; }

Json finish_reason(Finish finish) {
  if (finish == Finish::none) return nullptr;
  return finish == Finish::stop ? "stop" : "length";
}

std::string as_event(const Json& value) { return "data: " + value.dump() + "\n\n"; }

}  // namespace

ReplySchema::ReplySchema(const Completion& completion, const ServedModel& model)
    : completion_(completion),
      model_(model),
      chat_(completion.endpoint == Endpoint::chat),
      id_(fmt::format("{}-{:016x}{:016x}", chat_ ? "chatcmpl" : "cmpl", fresh_seed(), fresh_seed())),
      created_(std::time(nullptr)) {}

std::string ReplySchema::whole(std::span<const Choice> choices, int64_t generated_tokens) const {
  Json list = Json::array();
  for (int64_t index = 0; index < std::ssize(choices); ++index) {
    list.push_back(choice(index, choices[index].delta(), true));
  }
  Json reply = envelope(std::move(list));
  reply["usage"] = usage(generated_tokens);
  if (chat_ && completion_.return_token_ids) reply["prompt_token_ids"] = completion_.prompt_of(0).ids;
  return reply.dump();
}

std::string ReplySchema::event(int64_t index, const Delta& delta, bool first) const {
  Json list = Json::array();
  list.push_back(choice(index, delta, first));
  Json chunk = envelope(std::move(list));
  if (completion_.stream_usage) chunk["usage"] = nullptr;
  if (chat_ && completion_.return_token_ids && first)
    chunk["prompt_token_ids"] = completion_.prompt_of(0).ids;
  return as_event(chunk);
}

std::string ReplySchema::last_events(int64_t generated_tokens) const {
  std::string done = "data: [DONE]\n\n";
  if (!completion_.stream_usage) return done;
  Json chunk = envelope(Json::array());
  chunk["usage"] = usage(generated_tokens);
  return as_event(chunk) + done;
}

Json ReplySchema::envelope(Json choices) const {
  const char* chat_object = completion_.stream ? "chat.completion.chunk" : "chat.completion";
  return {{"id", id_},
          {"object", chat_ ? chat_object : "text_completion"},
          {"created", created_},
          {"model", model_.name},
          {"choices", std::move(choices)}};
}

Json ReplySchema::choice(int64_t index, const Delta& delta, bool first) const {
  Json choice = {{"index", index}};
  if (chat_) {
    Json& message = choice[completion_.stream ? "delta" : "message"];
    if (first) message["role"] = "assistant";
    message["content"] = delta.text;
  } else {
    choice["text"] = delta.text;
  }
  choice["finish_reason"] = finish_reason(delta.finish);
  if (completion_.return_token_ids) {
    if (!chat_ && first) choice["prompt_token_ids"] = completion_.prompt_of(index).ids;
    choice["token_ids"] = delta.generated;
  }
  Json& logprobs = choice["logprobs"];
  if (completion_.logprobs) logprobs = chat_ ? chat_logprobs(delta) : text_logprobs(delta);
  return choice;
}

Json ReplySchema::usage(int64_t generated_tokens) const {
  int64_t prompt_tokens = 0;
  for (const Prompt& prompt : completion_.prompts) prompt_tokens += std::ssize(prompt.ids);
  return {{"prompt_tokens", prompt_tokens},
          {"completion_tokens", generated_tokens},
          {"total_tokens", prompt_tokens + generated_tokens}};
}

Json ReplySchema::text_logprobs(const Delta& delta) const {
  Json::array_t tokens;
  Json::array_t logprobs;
  Json::array_t alternatives;
  Json::array_t offsets;
  for (const auto& [token, offset, scored] : delta.tokens) {
    tokens.emplace_back(spelling(token.id));
    offsets.emplace_back(offset);
    Json& logprob = logprobs.emplace_back();
    Json& likeliest = alternatives.emplace_back();
    if (!scored) continue;
    logprob = logprob_number(token.logprob);
    for (const Candidate& other : token.alternatives) {
      likeliest.emplace(spelling(other.id), logprob_number(other.logprob));
    }
    likeliest.emplace(spelling(token.id), logprob_number(token.logprob));
  }
  return {{"tokens", std::move(tokens)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(alternatives)},
          {"text_offset", std::move(offsets)}};
}

Json ReplySchema::chat_logprobs(const Delta& delta) const {
  Json::array_t content;
  for (const PlacedToken& placed : delta.tokens) {
    Json::array_t likeliest;
    for (const Candidate& other : placed.token.alternatives)
      likeliest.push_back(chat_token(other.id, other.logprob));
    content.push_back(chat_token(placed.token.id, placed.token.logprob));
    content.back()["top_logprobs"] = std::move(likeliest);
  }
  return {{"content", std::move(content)}};
}

Json ReplySchema::chat_token(int32_t id, float logprob) const {
  const std::string_view bytes = model_.tokenizer.token_bytes(id);
  return {{"token", spelling(id)},
          {"logprob", logprob_number(logprob)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

// Spellings are keys, so those that are no text must still differ: part of a character is written as OpenAI
// writes it, and an id that the tokenizer lacks as vLLM writes any id on request.
std::string ReplySchema::spelling(int32_t id) const {
  const std::string_view bytes = model_.tokenizer.token_bytes(id);
  if (completion_.tokens_as_ids || bytes.empty()) return fmt::format("token_id:{}", id);
  if (find_invalid_utf8(bytes) == std::string_view::npos) return std::string(bytes);
  std::string escaped = "bytes:";
  for (const char byte : bytes) escaped += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return escaped;
}

}  // namespace tonic
