// The input is a request's body, which goes to every route that takes one, for a model of each call style. If
// it is accepted, its bytes then stand in for the tokens of a reply.

#include <cstdlib>
#include <sstream>

#include <nlohmann/json.hpp>

#include "core/random.h"
#include "server/api/api.h"
#include "text/bpe_trainer.h"

extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t max_size);

namespace tonic {
namespace {

constexpr const char* kMarkup[] = {"<|start|>",  "<|channel|>", "<|message|>", "<|end|>",     "<|call|>",
                                   "<|return|>", "<think>",     "</think>",    "<tool_call>", "</tool_call>"};

constexpr Limits kLimits{.vocabulary = kMinTrainedVocab + std::size(kMarkup),
                         .context = 4096,
                         .pages = 256,
                         .sequences = 1,
                         .step_tokens = 64,
                         .step_outputs = 64};

Tokenizer make_tokenizer() {
  Tokenizer::Files files = train_bpe({}, kMinTrainedVocab).files();
  Json tokenizer = parse_json(files["tokenizer.json"], "tokenizer.json");
  for (int64_t id = kMinTrainedVocab; const char* token : kMarkup) {
    Json added = tokenizer["added_tokens"].back();
    added.update({{"id", id++}, {"content", token}});
    tokenizer["added_tokens"].push_back(std::move(added));
  }
  files["tokenizer.json"] = tokenizer.dump();
  files["chat_template.jinja"] = "{{ tools | tojson }}{{ messages | tojson }}{{ reasoning_effort }}";
  return Tokenizer(std::move(files));
}

// Digits stand for the markup.
void write_reply(const JobSpec& spec, const ServedModel& model, std::string_view bytes) {
  const Completion& completion = spec.completion;
  Update update{.finish = Finish::length};
  for (const uint8_t byte : bytes) {
    update.tokens.push_back({byte >= '0' && byte <= '9' ? int32_t{kMinTrainedVocab} + byte - '0' : byte});
  }
  Choice choice(completion, 0, model.tokenizer);
  choice.accept(std::move(update));
  const std::vector scored_prompts = {ScoredPrompt(completion.prompts.front(), model.tokenizer)};
  LazyJson text;
  const ReplyContext context{completion, scored_prompts, model, text};
  const std::unique_ptr<ReplyWriter> whole_writer = spec.make_writer(context);
  whole_writer->add_whole({&choice, 1}, {});
  std::string whole;
  text.write(whole, SIZE_MAX);
  if (!Json::accept(whole)) std::abort();

  const std::unique_ptr<ReplyWriter> stream_writer = spec.make_writer(context);
  const Event event{.delta = choice.take_delta(), .first = true};
  stream_writer->add_event(event);
  std::string events;
  text.write(events, SIZE_MAX);
  std::istringstream lines(events + stream_writer->last_events({}));
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("data: {") && !Json::accept(line.substr(line.find('{')))) std::abort();
  }
}

void try_everywhere(std::string_view body) {
  static const Tokenizer tokenizer = make_tokenizer();
  static const ServedModel models[] = {{"m", tokenizer, {256}, {.calls = hermes_calls()}},
                                       {"m", tokenizer, {256}, {.calls = llama_calls()}},
                                       {"m", tokenizer, {256}, {.calls = harmony_calls()}}};
  static Tenant tenant(0, 1 << 20);
  const auto attempt = [&](const char* path, const ServedModel& model) {
    const ParsedRequest parsed = parse_request(route_of(path), body, model, kLimits, tenant);
    if (const auto* spec = std::get_if<JobSpec>(&parsed)) return write_reply(*spec, model, body);
    if (std::get<HttpResponse>(parsed).status >= 500) std::abort();
  };
  for (const char* path : {"/v1/completions", "/tokenize", "/detokenize", "/v1/responses/input_tokens",
                           "/v1/messages/count_tokens"})
    attempt(path, models[0]);
  for (const ServedModel& model : models) {
    for (const char* path : {"/v1/chat/completions", "/v1/responses", "/v1/messages"}) attempt(path, model);
  }
}

void collect(Json& value, std::vector<Json*>& nodes) {
  nodes.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& child : value) collect(child, nodes);
}

// Most changes to the bytes would end at the JSON parser. This changes one value, or adds one.
std::string with_another_value(std::string_view body, Random random) {
  static const Json kOddValues = parse_json(
      R"([null, true, false, 0, 1, -1, 0.5, 1e300, 2147483648, 18446744073709551615, "", "auto", "required",
          [], {}, [[]], [""], {"$ref": "#"}])",
      "the odd values");
  Json request = parse_json(body, "the body");
  std::vector<Json*> nodes;
  collect(request, nodes);
  Json& target = *nodes[random.below(0, nodes.size())];
  const Json& other = *nodes[random.below(1, nodes.size())];
  Json value = random.below(2, 2) == 0 ? other : kOddValues[random.below(3, kOddValues.size())];

  std::string text = target.is_string() ? target.get<std::string>() : "type";
  const size_t size = text.size();
  text.resize(size + 32);
  text.resize(LLVMFuzzerMutate(text.data(), size, text.size()));
  if (random.below(4, 2) == 0 || !(target.is_string() || target.is_structured())) {
    target = std::move(value);
  } else if (target.is_string()) {
    target = text;
  } else if (target.is_array()) {
    target.push_back(std::move(value));
  } else {
    target[text] = std::move(value);
  }
  return request.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace
}  // namespace tonic

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t max_size, unsigned seed) {
  if (seed % 4 == 0) return LLVMFuzzerMutate(data, size, max_size);
  try {
    return tonic::with_another_value({data, size}, tonic::Random(seed)).copy(data, max_size);
  } catch (const tonic::Error&) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  tonic::try_everywhere({data, size});
  return 0;
}
