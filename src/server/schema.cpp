#include "server/schema.h"

#include <cmath>
#include <ctime>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/random.h"
#include "server/tokenization.h"

namespace tonic {
namespace {

// A double holds the float exactly, and is written with every digit that it needs. JSON has no infinity, for
// which OpenAI writes -9999.
double logprob_number(float logprob) { return std::isfinite(logprob) ? logprob : -9999; }

Json finish_reason(const Delta& delta) {
  if (delta.finish == Finish::none) return nullptr;
  if (delta.finish == Finish::length) return "length";
  return delta.has_called ? "tool_calls" : "stop";
}

Json describe(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.completion_tokens},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
          {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}}};
}

std::string as_event(const Json& value) { return "data: " + value.dump() + "\n\n"; }

}  // namespace

ReplySchema::ReplySchema(const Completion& completion, const ServedModel& model)
    : completion_(completion),
      model_(model),
      chat_(completion.endpoint == Endpoint::chat),
      id_(fmt::format("{}-{:016x}{:016x}", chat_ ? "chatcmpl" : "cmpl", fresh_seed(), fresh_seed())),
      call_seed_(fresh_seed()),
      created_(std::time(nullptr)) {}

std::string ReplySchema::whole(std::span<const Choice> choices, const Usage& usage) const {
  Json list = Json::array();
  for (int64_t index = 0; index < std::ssize(choices); ++index) {
    list.push_back(choice(index, choices[index].delta(), true));
  }
  Json reply = envelope(std::move(list));
  reply["usage"] = describe(usage);
  if (chat_ && completion_.return_token_ids) reply["prompt_token_ids"] = completion_.prompt_of(0).ids;
  if (chat_ && completion_.prompt_alternatives)
    reply["prompt_logprobs"] = prompt_logprobs(choices.front().delta());
  return reply.dump();
}

std::string ReplySchema::event(int64_t index, const Delta& delta, bool first, const Usage& usage) const {
  Json list = Json::array();
  list.push_back(choice(index, delta, first));
  Json chunk = envelope(std::move(list));
  if (completion_.stream_usage) chunk["usage"] = completion_.running_usage ? describe(usage) : Json();
  if (chat_ && completion_.return_token_ids && first)
    chunk["prompt_token_ids"] = completion_.prompt_of(0).ids;
  return as_event(chunk);
}

std::string ReplySchema::last_events(const Usage& usage) const {
  std::string done = "data: [DONE]\n\n";
  if (!completion_.stream_usage) return done;
  Json chunk = envelope(Json::array());
  chunk["usage"] = describe(usage);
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
    choice[completion_.stream ? "delta" : "message"] = message(index, delta.message, first);
  } else {
    choice["text"] = delta.message.content;
    if (completion_.prompt_alternatives) choice["prompt_logprobs"] = prompt_logprobs(delta);
  }
  choice["finish_reason"] = finish_reason(delta);
  if (completion_.return_token_ids) {
    if (!chat_ && first) choice["prompt_token_ids"] = completion_.prompt_of(index).ids;
    choice["token_ids"] = delta.generated;
  }
  Json& logprobs = choice["logprobs"];
  if (completion_.logprobs) logprobs = chat_ ? chat_logprobs(delta) : text_logprobs(delta);
  return choice;
}

// Clients know the reasoning by two names, vLLM's earlier and its later one.
Json ReplySchema::message(int64_t index, const Message& message, bool first) const {
  Json fields;
  if (first) fields["role"] = "assistant";
  const bool says_something_else = !message.calls.empty() || !message.reasoning.empty();
  fields["content"] = message.content.empty() && says_something_else ? Json() : Json(message.content);
  if (!message.reasoning.empty()) {
    fields["reasoning_content"] = message.reasoning;
    fields["reasoning"] = message.reasoning;
  }
  for (const CallPiece& piece : message.calls) {
    Json call;
    if (completion_.stream) call["index"] = piece.index;
    if (!piece.name.empty()) {
      call["id"] = fmt::format("call_{:016x}", Random(call_seed_).fork(index).bits(piece.index));
      call["type"] = "function";
      call["function"]["name"] = piece.name;
    }
    call["function"]["arguments"] = piece.arguments;
    fields["tool_calls"].push_back(std::move(call));
  }
  return fields;
}

// A token's rank is known only if it is among the alternatives.
Json ReplySchema::prompt_logprobs(const Delta& delta) const {
  Json::array_t positions(1);
  for (const Token& token : delta.prompt_tokens) {
    Json& candidates = positions.emplace_back();
    const auto add = [&](int32_t id, float logprob, const Json& rank) {
      candidates[std::to_string(id)] = {
          {"logprob", logprob_number(logprob)}, {"rank", rank}, {"decoded_token", spelling(id)}};
    };
    add(token.id, token.logprob, nullptr);
    for (int rank = 0; const Candidate& other : token.alternatives) add(other.id, other.logprob, ++rank);
  }
  return positions;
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

std::string ReplySchema::spelling(int32_t id) const {
  return completion_.tokens_as_ids ? fmt::format("token_id:{}", id) : spell_token(model_.tokenizer, id);
}

}  // namespace tonic
