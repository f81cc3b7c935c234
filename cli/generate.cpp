#include <algorithm>
#include <cstdio>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "core/console.h"
#include "core/error.h"

namespace tonic {
namespace {

Json to_json(const std::string& prompt, const Delta& reply) {
  Json line = {{"prompt", parse_json(prompt, "the prompt")}, {"completion", reply.message.content}};
  if (!reply.message.reasoning.empty()) line["reasoning"] = reply.message.reasoning;
  for (const CallPiece& call : reply.message.calls)
    line["tool_calls"].push_back(
        {{"type", "function"}, {"function", {{"name", call.name}, {"arguments", call.arguments}}}});
  line["finish_reason"] = reply.outcome.finish_reason();
  return line;
}

int generate_as_rank(const GenerateOptions& options, const Ranks& ranks) {
  const ModelSource source = leader_first(ranks, [&] { return ModelSource::open(options.model); });
  const Tokenizer tokenizer = with_chat_template(source.tokenizer(), options.chat_template);
  const Prompts prompts = leader_first(ranks, [&] { return read_prompts(options, source, tokenizer); });

  int64_t longest = 0;
  for (const Completion& completion : prompts.completions)
    longest = std::max(longest, std::ssize(completion.prompt_of(0).ids));
  constexpr int64_t kFewPrompts = 64;  // Past this, the engine knows best how many to take at once.
  const int64_t count = std::ssize(prompts.completions);
  const ModelSpec& spec = source.spec();
  const int64_t context = longest < spec.usual_context() ? spec.usual_context() : spec.context;
  const GeneratorOptions sized{.device = options.device,
                               .context = std::min(context, longest + options.max_tokens),
                               .engine = {.max_sequences = count <= kFewPrompts ? count : 0},
                               .draft = options.draft};
  Generator::run(source, sized, ranks, [&](Generator& generator) {
    if (!options.prompts.sources.empty()) {
      return generator.complete(prompts.completions, tokenizer, [&](int64_t index, const Delta& reply) {
        print_json(to_json(prompts.originals[index], reply));
      });
    }
    const PrintedReply reply =
        print_reply(generator, prompts.completions[0], tokenizer, [] { return false; });
    require(options.json_schema.empty() || Json::accept(reply.content),
            "the JSON is cut short: raise --max-tokens");
  });
  return 0;
}

}  // namespace

PrintedReply print_reply(Generator& generator, const Completion& completion, const Tokenizer& tokenizer,
                         const std::function<bool()>& is_interrupted) {
  PrintedReply reply;
  bool is_reasoning = false;
  const auto print = [&](const Delta& delta) {
    const Message& message = delta.message;
    fmt::print(stderr, "{}", message.reasoning);
    is_reasoning |= !message.reasoning.empty();
    if (!message.content.empty() && std::exchange(is_reasoning, false)) fmt::print(stderr, "\n\n");
    fmt::print("{}", message.content);
    require(std::fflush(stdout) == 0, "cannot write to standard output");
    reply.content += message.content;
    reply.finish = delta.outcome.finish;
  };
  generator.stream(completion, tokenizer, print, is_interrupted);
  print_line("");
  return reply;
}

void run_generate(const GenerateOptions& options) {
  run_on_ranks(options.device, std::bind_front(generate_as_rank, options));
}

}  // namespace tonic
