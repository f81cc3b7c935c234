#include "runtime/prompts.h"

#include <map>

#include <nlohmann/json.hpp>

#include "data/formats/record_reader.h"
#include "data/in_order.h"
#include "grammar/grammar.h"
#include "text/utf8.h"

namespace tonic {
namespace {

class PromptReader {
 public:
  PromptReader(const PromptOptions& options, const ModelSource& source, const Tokenizer& tokenizer)
      : options_(options),
        source_(source),
        tokenizer_(tokenizer),
        limits_{.vocabulary = source.spec().vocabulary, .context = source.spec().context},
        defaults_(source.sampling_defaults(options.generation_config)),
        schema_(options.json_schema.empty() ? Json() : read_json(options.json_schema)) {}

  void add_text(const std::string& text) {
    require(find_invalid_utf8(text) == std::string::npos, "the prompt is not valid UTF-8");
    if (!options_.chat) return add_ids(tokenizer_.encode(text), text);
    add_chat({{"messages", {{{"role", "user"}, {"content", text}}}}}, text);
  }

  void add_record(const Record& record) {
    require(record.kind != Record::broken, "{}", record.text);
    if (record.kind == Record::plain) return add_text(record.text);
    if (record.kind == Record::tokens) return add_ids(record.ids, record.ids);
    const ChatRecord chat(record.text);
    if (chat.completion) return add_text(chat.completion->prompt);
    Json& messages = (*chat.request)["messages"];
    while (!messages.empty() && messages.back()["role"] == "assistant") messages.erase(messages.size() - 1);
    add_chat(*chat.request, messages);
  }

  Prompts prompts;

 private:
  void add_ids(std::vector<int32_t> ids, const Json& shown) {
    if (!schema_.is_null() && !text_grammar_)
      text_grammar_ = grammar_of_schema(Vocabulary::of(tokenizer_, limits_.vocabulary), schema_);
    add({.endpoint = Endpoint::text,
         .prompts = {{std::move(ids)}},
         .settings = {.stop_tokens = source_.eos_ids(tokenizer_), .grammar = text_grammar_}},
        shown);
  }

  // As a request to the server.
  void add_chat(Json request, const Json& shown) {
    if (!served_) {
      served_.emplace(
          source_.name(), tokenizer_, source_.eos_ids(tokenizer_),
          TextOptions{.allow_special_tokens = options_.prompts.special_tokens == SpecialTokens::allowed});
    }
    require(served_->chat_template.has_value(), "{} has no chat template: give one with --chat-template",
            source_.name());
    add_template_variables(options_.prompts.template_variables, request);
    Json& messages = request["messages"];
    if (!options_.system.empty() && !messages.empty() && messages.front()["role"] != "system")
      messages.insert(messages.begin(), Json{{"role", "system"}, {"content", options_.system}});
    const auto parse = [&] { return parse_completion(Endpoint::chat, request.dump(), *served_, limits_); };
    Completion completion = parse();
    if (!schema_.is_null()) {
      std::shared_ptr<const Grammar>& grammar =
          chat_grammars_[{completion.form->reasoning, request.value("tools", Json()).dump()}];
      request["guided_json"] = schema_;
      if (!grammar) grammar = parse().settings.grammar;
      completion.settings.grammar = grammar;
    }
    add(std::move(completion), shown);
  }

  void add(Completion completion, const Json& shown) {
    completion.settings.max_tokens = options_.max_tokens;
    completion.settings.sampling = options_.sampling.over(defaults_);
    check(completion.request_for(0), limits_);
    prompts.completions.push_back(std::move(completion));
    prompts.originals.push_back(shown.dump());
  }

  const PromptOptions& options_;
  const ModelSource& source_;
  const Tokenizer& tokenizer_;
  Limits limits_;
  Sampling defaults_;
  Json schema_;
  std::optional<ServedModel> served_;

  // Prompts share them, and with them the masks that have been worked out.
  std::shared_ptr<const Grammar> text_grammar_;
  std::map<std::pair<Reasoning, std::string>, std::shared_ptr<const Grammar>>
      chat_grammars_;  // By the tools too.
};

}  // namespace

Prompts read_prompts(const PromptOptions& options, const ModelSource& source, const Tokenizer& tokenizer) {
  PromptReader reader(options, source, tokenizer);
  if (options.prompts.sources.empty()) {
    reader.add_text(options.prompt);
    return std::move(reader.prompts);
  }
  for (const Source& prompts : list_sources(options.prompts)) {
    const size_t before = reader.prompts.completions.size();
    for_each_record(prompts, [&](Record record) {
      try {
        reader.add_record(record);
      } catch (const Error& error) {
        record.text = error.what();
        refuse_unless_skipped(prompts, record);
        fmt::print(stderr, "Skipped {}: {}\n", describe(prompts.files[record.id.file], record.place),
                   record.text);
      }
      return true;
    });
    require(reader.prompts.completions.size() > before, "{} has no prompts", prompts.name);
  }
  return std::move(reader.prompts);
}

}  // namespace tonic
