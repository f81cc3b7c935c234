#include <algorithm>
#include <cmath>
#include <ctime>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "server/dialect/completions.h"
#include "server/dialect/tokenization.h"

namespace tonic {
namespace {

// A double holds the float exactly, and is written with every digit that it needs. JSON has no infinity, for
// which OpenAI writes -9999.
double logprob_number(float logprob) { return std::isfinite(logprob) ? logprob : -9999; }

Json describe(const Usage& usage) {
  return {{"prompt_tokens", usage.prompt_tokens},
          {"completion_tokens", usage.completion_tokens},
          {"total_tokens", usage.prompt_tokens + usage.completion_tokens},
          {"prompt_tokens_details", {{"cached_tokens", usage.cached_tokens}}}};
}

// The engine reports as many alternatives as the prompt or the reply wants, whichever is more.
std::span<const Candidate> best_alternatives(const Token& token, size_t count) {
  return std::span(token.alternatives).first(std::min(token.alternatives.size(), count));
}

constexpr const char* kEventBegin = "data: ";
constexpr const char* kEventEnd = "\n\n";

std::string as_event(std::string_view data) { return fmt::format("{}{}{}", kEventBegin, data, kEventEnd); }

class CompletionWriter final : public ReplyWriter {
 public:
  explicit CompletionWriter(const ReplyContext& context)
      : completion_(context.completion),
        scored_prompts_(context.scored_prompts),
        model_(context.model),
        text_(context.text) {}

  void add_whole(std::span<const Choice> choices, const Usage& usage) override;
  void add_event(const Event& event) override;
  std::string last_events(const Usage& usage) override;
  std::string error_events(const ApiError& error) override;

 private:
  Json envelope(Json choices) const;
  Json choice(int64_t index, const Delta& delta, bool first) const;
  Json message(const Message& message, bool first) const;
  std::span<const PlacedToken> scored_prompt_of(int64_t index) const;
  Json prompt_logprobs(int64_t index) const;
  Json text_logprobs(std::span<const PlacedToken> prompt, std::span<const PlacedToken> reply) const;
  Json chat_logprobs(std::span<const PlacedToken> reply) const;
  Json chat_token(int32_t id, float logprob) const;
  std::string spelling(int32_t id) const;

  const Completion& completion_;
  const std::vector<ScoredPrompt>& scored_prompts_;
  const ServedModel& model_;
  LazyJson& text_;
  bool chat_ = completion_.endpoint == Endpoint::chat;
  std::string id_ = (chat_ ? "chatcmpl-" : "cmpl-") + unique_digits();
  int64_t created_ = std::time(nullptr);
};

void CompletionWriter::add_whole(std::span<const Choice> choices, const Usage& usage) {
  Json reply = envelope(text_.list(std::ssize(choices), [this, choices](int64_t index) {
    return choice(index, choices[index].delta(), true);
  }));
  reply["usage"] = describe(usage);
  if (chat_ && completion_.return_token_ids) reply["prompt_token_ids"] = completion_.prompt_of(0).ids;
  if (chat_ && completion_.prompt_alternatives) reply["prompt_logprobs"] = prompt_logprobs(0);
  text_.add_json(reply);
}

void CompletionWriter::add_event(const Event& event) {
  Json list = Json::array();
  list.push_back(choice(event.index, event.delta, event.first));
  Json chunk = envelope(std::move(list));
  if (completion_.stream_usage) chunk["usage"] = completion_.running_usage ? describe(event.usage) : Json();
  if (chat_ && completion_.return_token_ids && event.first)
    chunk["prompt_token_ids"] = completion_.prompt_of(0).ids;
  text_.add(kEventBegin);
  text_.add_json(chunk);
  text_.add(kEventEnd);
}

std::string CompletionWriter::last_events(const Usage& usage) {
  if (!completion_.stream_usage) return as_event("[DONE]");
  Json chunk = envelope(Json::array());
  chunk["usage"] = describe(usage);
  if (completion_.draft_usage)
    chunk["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] = usage.drafted_tokens;
  return as_event(chunk.dump()) + as_event("[DONE]");
}

std::string CompletionWriter::error_events(const ApiError& error) {
  return as_event(error_response(error, Dialect::openai).body) + as_event("[DONE]");
}

Json CompletionWriter::envelope(Json choices) const {
  const char* chat_object = completion_.stream ? "chat.completion.chunk" : "chat.completion";
  return {{"id", id_},
          {"object", chat_ ? chat_object : "text_completion"},
          {"created", created_},
          {"model", model_.name},
          {"choices", std::move(choices)}};
}

Json CompletionWriter::choice(int64_t index, const Delta& delta, bool first) const {
  Json choice = {{"index", index}};
  if (chat_) {
    choice[completion_.stream ? "delta" : "message"] = message(delta.message, first);
  } else {
    choice["text"] = delta.message.content;
    if (completion_.prompt_alternatives) choice["prompt_logprobs"] = prompt_logprobs(index);
  }
  choice["finish_reason"] =
      delta.outcome.finish == Finish::none ? Json() : Json(delta.outcome.finish_reason());
  if (completion_.return_token_ids) {
    if (!chat_ && first) choice["prompt_token_ids"] = completion_.prompt_of(index).ids;
    choice["token_ids"] = delta.generated;
  }
  Json& logprobs = choice["logprobs"];
  if (completion_.logprobs) {
    const auto prompt =
        completion_.echo_logprobs && first ? scored_prompt_of(index) : std::span<const PlacedToken>();
    logprobs = chat_ ? chat_logprobs(delta.tokens) : text_logprobs(prompt, delta.tokens);
  }
  return choice;
}

// Clients know the reasoning by two names, vLLM's earlier and its later one.
Json CompletionWriter::message(const Message& message, bool first) const {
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
      call["id"] = new_call_id();
      call["type"] = "function";
      call["function"]["name"] = piece.name;
    }
    call["function"]["arguments"] = piece.arguments;
    fields["tool_calls"].push_back(std::move(call));
  }
  return fields;
}

std::span<const PlacedToken> CompletionWriter::scored_prompt_of(int64_t index) const {
  return scored_prompts_[completion_.prompt_index(index)].tokens();
}

// A token's rank is known only if it is among the alternatives.
Json CompletionWriter::prompt_logprobs(int64_t index) const {
  const std::span<const PlacedToken> prompt = scored_prompt_of(index);
  return text_.list(std::ssize(prompt), [this, prompt](int64_t position) {
    const auto& [token, offset, scored] = prompt[position];
    Json candidates;
    const auto add = [&](int32_t id, float logprob, const Json& rank) {
      candidates[std::to_string(id)] = {
          {"logprob", logprob_number(logprob)}, {"rank", rank}, {"decoded_token", spelling(id)}};
    };
    if (scored) add(token.id, token.logprob, nullptr);
    for (int rank = 0; const Candidate& other : best_alternatives(token, *completion_.prompt_alternatives))
      add(other.id, other.logprob, ++rank);
    return candidates;
  });
}

Json CompletionWriter::text_logprobs(std::span<const PlacedToken> prompt,
                                     std::span<const PlacedToken> reply) const {
  const auto column = [&](auto field) {
    return text_.list(
        std::ssize(prompt) + std::ssize(reply), [prompt, reply, field](size_t position) -> Json {
          return field(position < prompt.size() ? prompt[position] : reply[position - prompt.size()]);
        });
  };
  const auto likeliest = [this](const PlacedToken& placed) {
    Json logprobs;
    for (const Candidate& other : best_alternatives(placed.token, completion_.alternatives))
      logprobs.emplace(spelling(other.id), logprob_number(other.logprob));
    if (placed.scored) logprobs.emplace(spelling(placed.token.id), logprob_number(placed.token.logprob));
    return logprobs;
  };
  return {{"tokens", column([this](const PlacedToken& placed) { return spelling(placed.token.id); })},
          {"token_logprobs", column([](const PlacedToken& placed) {
             return placed.scored ? Json(logprob_number(placed.token.logprob)) : Json();
           })},
          {"top_logprobs", column(likeliest)},
          {"text_offset", column([](const PlacedToken& placed) { return placed.offset; })}};
}

Json CompletionWriter::chat_logprobs(std::span<const PlacedToken> reply) const {
  const auto entry = [this, reply](int64_t position) {
    const Token& token = reply[position].token;
    Json::array_t likeliest;
    for (const Candidate& other : best_alternatives(token, completion_.alternatives))
      likeliest.push_back(chat_token(other.id, other.logprob));
    Json fields = chat_token(token.id, token.logprob);
    fields["top_logprobs"] = std::move(likeliest);
    return fields;
  };
  return {{"content", text_.list(std::ssize(reply), entry)}};
}

Json CompletionWriter::chat_token(int32_t id, float logprob) const {
  const std::string_view bytes = model_.tokenizer.token_bytes(id);
  return {{"token", spelling(id)},
          {"logprob", logprob_number(logprob)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

std::string CompletionWriter::spelling(int32_t id) const {
  return completion_.tokens_as_ids ? fmt::format("token_id:{}", id) : spell_token(model_.tokenizer, id);
}

}  // namespace

std::unique_ptr<ReplyWriter> make_completion_writer(const ReplyContext& context) {
  return std::make_unique<CompletionWriter>(context);
}

}  // namespace tonic
