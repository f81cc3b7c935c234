#include "queries.h"

#include <map>

#include <nlohmann/json.hpp>

#include "data/in_order.h"
#include "data/record_reader.h"
#include "grammar/grammar.h"
#include "model_source.h"
#include "text/utf8.h"

namespace tonic {
namespace {

class QueryMaker {
 public:
  QueryMaker(const GenerateOptions& options, const ModelSource& source, const Tokenizer& tokenizer)
      : options_(options),
        source_(source),
        tokenizer_(tokenizer),
        limits_{.vocabulary = source.spec().vocabulary, .context = source.spec().context},
        defaults_(source.sampling_defaults(options.generation_config)),
        schema_(options.json_schema.empty() ? Json() : read_json(options.json_schema)) {}

  Query of_text(const std::string& text) {
    require(find_invalid_utf8(text) == std::string::npos, "the prompt is not valid UTF-8");
    if (!options_.chat) return of_ids(tokenizer_.encode(text), text);
    return of_chat({{"messages", {{{"role", "user"}, {"content", text}}}}}, text);
  }

  Query of_record(const Record& record) {
    require(record.kind != Record::broken, "{}", record.text);
    if (record.kind == Record::plain) return of_text(record.text);
    if (record.kind == Record::tokens) return of_ids(record.ids, record.ids);
    const ChatRecord chat(record.text);
    if (chat.completion) return of_text(chat.completion->prompt);
    Json& messages = (*chat.request)["messages"];
    while (!messages.empty() && messages.back()["role"] == "assistant") messages.erase(messages.size() - 1);
    return of_chat(*chat.request, messages);
  }

 private:
  Query of_ids(std::vector<int32_t> ids, const Json& shown) {
    if (!schema_.is_null() && !text_grammar_)
      text_grammar_ = grammar_of_schema(Vocabulary::of(tokenizer_, limits_.vocabulary), schema_);
    return finished({.endpoint = Endpoint::text,
                     .prompts = {{std::move(ids)}},
                     .settings = {.stop_tokens = source_.eos_ids(tokenizer_), .grammar = text_grammar_}},
                    shown);
  }

  // As a request to the server.
  Query of_chat(Json request, const Json& shown) {
    if (!served_) {
      served_.emplace(
          source_.name(), tokenizer_, source_.eos_ids(tokenizer_),
          TextOptions{.allow_special_tokens = options_.prompts.special_tokens == SpecialTokens::allowed});
    }
    require(served_->chat_template.has_value(), "{} has no chat template: give one with --chat-template",
            options_.model);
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
    return finished(std::move(completion), shown);
  }

  Query finished(Completion completion, const Json& shown) const {
    completion.settings.max_tokens = options_.max_tokens;
    completion.settings.sampling = options_.sampling.over(defaults_);
    check(completion.request_for(0), limits_);
    return {std::move(completion), shown.dump()};
  }

  const GenerateOptions& options_;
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

std::vector<Query> read_queries(const GenerateOptions& options, const ModelSource& source,
                                const Tokenizer& tokenizer) {
  QueryMaker maker(options, source, tokenizer);
  if (options.prompts.sources.empty()) return {maker.of_text(options.prompt)};

  std::vector<Query> queries;
  for (const Source& prompts : list_sources(options.prompts)) {
    const size_t before = queries.size();
    for_each_record(prompts, [&](Record record) {
      try {
        queries.push_back(maker.of_record(record));
      } catch (const Error& error) {
        record.text = error.what();
        refuse_unless_skipped(prompts, record);
        fmt::print(stderr, "Skipped {}: {}\n", describe(prompts.files[record.id.file], record.place),
                   record.text);
      }
      return true;
    });
    require(queries.size() > before, "{} has no prompts", prompts.name);
  }
  return queries;
}

}  // namespace tonic
