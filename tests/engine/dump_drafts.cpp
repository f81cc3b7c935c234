// dump_drafts DEVICE MODEL DRAFTER TOKEN...
//
// Continues the tokens greedily in f32, and prints a JSON line for each of the drafter's steps, with the
// tokens so far and its drafts. Random drafters are never right, so before the drafts are verified, some of
// them are replaced by the true tokens.

#include <nlohmann/json.hpp>

#include "core/console.h"
#include "core/error.h"
#include "engine/generate.h"
#include "runtime/generator.h"

namespace tonic {
namespace {

constexpr int64_t kDrafts = 4;

std::vector<int32_t> whole_text(Runner& runner, const Request& request) {
  std::vector<int32_t> text = request.prompt;
  generate(runner, request, [&](const Update& update) {
    for (const Token& token : update.tokens) text.push_back(token.id);
    return true;
  });
  return text;
}

void dump_drafts(Runner& runner, const Request& request) {
  const std::vector<int32_t> text = whole_text(runner, request);
  Limits limits = runner.limits();
  limits.overlaps_steps = limits.drafts.on_host = false;
  Scheduler scheduler(limits);
  scheduler.add(0, request);
  for (int64_t round = 0; !scheduler.idle();) {
    const Step& step = scheduler.plan();
    runner.start(step);
    StepOutputs outputs = runner.finish();
    if (step.drafts > 0) {
      const auto next = text.begin() + step.controls.front().position;
      Json line = {{"tokens", std::vector(text.begin(), next)}};
      for (const Token& draft : outputs.tokens) line["drafts"].push_back(draft.id);
      print_json(line);
      for (int64_t right = std::min<int64_t>(round++ % (kDrafts + 1), step.drafts); right-- > 0;)
        outputs.tokens[right].id = next[right];
    }
    scheduler.advance(std::move(outputs));
  }
}

}  // namespace
}  // namespace tonic

int main(int argc, char** argv) try {
  using namespace tonic;
  require(argc > 4, "usage: dump_drafts DEVICE MODEL DRAFTER TOKEN...");
  Request request{.max_tokens = 40};
  for (int index = 4; index < argc; ++index) request.prompt.push_back(std::stoi(argv[index]));
  const GeneratorOptions options{.device = {.device = argv[1], .dtype = "f32"},
                                 .engine = {.max_sequences = 1, .step_tokens = 24},
                                 .draft = {.drafter = argv[3], .tokens = kDrafts}};
  Generator::run(ModelSource::open(argv[2]), options, {},
                 [&](Generator& generator) { dump_drafts(generator.runner(), request); });
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
