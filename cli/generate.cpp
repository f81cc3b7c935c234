#include "generate.h"

#include <algorithm>
#include <cstdio>
#include <deque>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "engine/generate.h"
#include "engine/model_runner.h"
#include "engine/shared_steps.h"
#include "model_source.h"
#include "output.h"
#include "queries.h"

namespace tonic {

Sampling SamplingFlags::over(const Sampling& defaults) const {
  return {.seed = seed.value_or(fresh_seed()),
          .temperature = temperature.value_or(defaults.temperature),
          .top_p = top_p.value_or(defaults.top_p),
          .top_k = top_k.value_or(defaults.top_k),
          .min_p = min_p.value_or(defaults.min_p),
          .repetition_penalty = repetition_penalty.value_or(defaults.repetition_penalty)};
}

PrintedReply print_reply(Runner& runner, Scheduler& scheduler, const Completion& completion,
                         const Tokenizer& tokenizer, const volatile std::sig_atomic_t* interrupted) {
  Choice choice(completion, 0, tokenizer);
  PrintedReply reply;
  bool is_reasoning = false;
  generate(runner, scheduler, completion.request_for(0), [&](Update update) {
    if (update.finish == Finish::none && interrupted != nullptr && *interrupted != 0) {
      update.finish = Finish::length;
    }
    choice.accept(std::move(update));
    const Delta delta = choice.take_delta();
    const Message& message = delta.message;
    fmt::print(stderr, "{}", message.reasoning);
    is_reasoning |= !message.reasoning.empty();
    if (!message.content.empty() && std::exchange(is_reasoning, false)) fmt::print(stderr, "\n\n");
    fmt::print("{}", message.content);
    require(std::fflush(stdout) == 0, "cannot write to standard output");
    reply.content += message.content;
    reply.finish = delta.finish;
    return reply.finish == Finish::none;
  });
  print_line("");
  return reply;
}

namespace {

Json to_json(const Query& query, const Delta& reply) {
  Json line = {{"prompt", parse_json(query.shown, "the prompt")}, {"completion", reply.message.content}};
  if (!reply.message.reasoning.empty()) line["reasoning"] = reply.message.reasoning;
  for (const CallPiece& call : reply.message.calls)
    line["tool_calls"].push_back(
        {{"type", "function"}, {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
  line["finish_reason"] = reply.finish == Finish::length ? "length"
                          : reply.has_called             ? "tool_calls"
                                                         : "stop";
  return line;
}

// A JSON line for each, in their order.
void print_replies(Runner& runner, Scheduler& scheduler, const std::vector<Query>& queries,
                   const Tokenizer& tokenizer) {
  std::deque<Choice> unprinted;
  int64_t printed = 0;
  const auto start = [&](int64_t index) {
    unprinted.emplace_back(queries[index].completion, 0, tokenizer);
    return queries[index].completion.request_for(0);
  };
  generate(runner, scheduler, std::ssize(queries), start, [&](const Update& update) {
    Choice& choice = unprinted[update.request - printed];
    choice.accept(update);
    const bool goes_on = choice.delta().finish == Finish::none;
    for (; !unprinted.empty() && unprinted.front().delta().finish != Finish::none; unprinted.pop_front())
      print_json(to_json(queries[printed++], unprinted.front().delta()));
    return goes_on;
  });
}

int generate_as_rank(const GenerateOptions& options, const Ranks& ranks) {
  const ModelSource source = leader_first(ranks, [&] { return ModelSource::open(options.model); });
  const Tokenizer tokenizer = with_chat_template(source.tokenizer(), options.chat_template);
  const std::vector<Query> queries =
      leader_first(ranks, [&] { return read_queries(options, source, tokenizer); });

  int64_t longest = 0;
  for (const Query& query : queries)
    longest = std::max(longest, std::ssize(query.completion.prompt_of(0).ids));
  const int64_t context = std::min(source.spec().context, longest + options.max_tokens);
  const LoadedModel loaded = load_model(source, options.device, context, ranks);
  constexpr int64_t kFewQueries = 64;  // Past this, the runner knows best how many to take at once.
  ModelRunner own(*loaded.model,
                  {.max_sequences = std::ssize(queries) <= kFewQueries ? std::ssize(queries) : 0,
                   .sharers = loaded.sharers});
  share_steps(ranks, own, [&](Runner& runner) {
    Scheduler scheduler(runner.limits());
    if (!options.prompts.sources.empty()) return print_replies(runner, scheduler, queries, tokenizer);
    const PrintedReply reply = print_reply(runner, scheduler, queries.front().completion, tokenizer);
    require(options.json_schema.empty() || Json::accept(reply.content),
            "the JSON is cut short: raise --max-tokens");
  });
  return 0;
}

}  // namespace

void run_generate(const GenerateOptions& options) {
  run_on_ranks(options.device, std::bind_front(generate_as_rank, options));
}

}  // namespace tonic
