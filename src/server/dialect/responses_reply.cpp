#include <ctime>

#include <fmt/format.h>

#include "server/dialect/block_writer.h"
#include "server/dialect/responses.h"
#include "server/dialect/transcript.h"

namespace tonic {
namespace {

// Each block is an item of the output. Text and reasoning are the one content part of theirs.
class ResponseWriter final : public BlockWriter {
 public:
  ResponseWriter(const ReplyContext& context, std::shared_ptr<const ResponseTerms> terms)
      : BlockWriter(context), terms_(std::move(terms)) {}

  // A stream has the settings in two events at once, and the text in four.
  int64_t held_bytes() const override {
    return 4 * BlockWriter::held_bytes() + 3 * std::ssize(terms_->settings) + std::ssize(terms_->input);
  }

 private:
  struct Names {
    std::string_view id_prefix;
    std::string_view delta_event;
    std::string_view done_event;
  };

  static const Names& names_of(const Block& block) {
    static constexpr Names kByKind[] = {
        {"rs", "response.reasoning_text.delta", "response.reasoning_text.done"},
        {"msg", "response.output_text.delta", "response.output_text.done"},
        {"fc", "response.function_call_arguments.delta", "response.function_call_arguments.done"}};
    return kByKind[static_cast<size_t>(block.kind)];
  }

  // It is stored before the client hears of its end, so the next request will find it.
  std::string whole() override {
    std::vector<std::string> items(blocks().size());
    for (size_t index = 0; index < items.size(); ++index) items[index] = finished_item(index).dump();
    Json state = {{"status", is_cut() ? "incomplete" : "completed"}, {"usage", tokens()}};
    if (is_cut()) state["incomplete_details"]["reason"] = "max_output_tokens";
    std::string body = response(state, items);
    if (terms_->store != nullptr)
      terms_->store->add({"resp_" + digits_, terms_->previous_id, messages(), std::move(items), body});
    return body;
  }

  void on_begin() override {
    const std::string begun = response({{"status", "in_progress"}});
    emit_response("response.created", begun);
    emit_response("response.in_progress", begun);
  }

  void on_open() override {
    const Block& block = blocks().back();
    Json place = {{"item_id", item_id(last())}, {"output_index", last()}};
    if (block.kind != Kind::call) place["content_index"] = 0;
    place_ = inside_of(place);
    emit_item("response.output_item.added", item(last(), "in_progress", {}));
    if (block.kind != Kind::call) emit_in_place("response.content_part.added", {{"part", part(block)}});
  }

  void on_text(const std::string& piece) override {
    emit_text(names_of(blocks().back()).delta_event, {{"delta", piece}});
  }

  void on_close() override {
    const Block& block = blocks().back();
    Json finished = finished_item(last());
    if (block.kind == Kind::call) {
      emit_text(names_of(block).done_event, {{"name", finished["name"]}, {"arguments", block.text}});
    } else {
      emit_text(names_of(block).done_event, {{"text", block.text}});
      emit_in_place("response.content_part.done", {{"part", part(block)}});
    }
    emit_item("response.output_item.done", std::move(finished));
  }

  void on_end() override { emit_response(is_cut() ? "response.incomplete" : "response.completed", whole()); }

  // The reference gives the details as members of the event, but OpenAI's client raises on `error` alone.
  void on_error(const ApiError& error) override {
    const Json details = {{"code", "server_error"}, {"message", error.what()}};
    Json members = details;
    members["error"] = describe_error(error, Dialect::openai);
    emit_numbered("error", inside_of(members));
    emit_response("response.failed", response({{"status", "failed"}, {"error", details}}));
  }

  void emit_numbered(std::string_view type, std::string_view members) {
    emit(type, fmt::format(R"("sequence_number":{},{})", sequence_number_++, members));
  }

  void emit_response(std::string_view type, const std::string& json) {
    emit_numbered(type, R"("response":)" + json);
  }

  void emit_item(std::string_view type, Json item) {
    emit_numbered(type, inside_of({{"output_index", last()}, {"item", std::move(item)}}));
  }

  void emit_in_place(std::string_view type, const Json& members) {
    emit_numbered(type, place_ + ',' + inside_of(members));
  }

  void emit_text(std::string_view type, Json members) {
    if (blocks().back().kind == Kind::text) members["logprobs"] = Json::array();
    emit_in_place(type, members);
  }

  size_t last() const { return blocks().size() - 1; }
  bool is_cut() const { return outcome().finish == Finish::length; }

  std::string item_id(size_t index) const {
    return fmt::format("{}_{}_{}", names_of(blocks()[index]).id_prefix, digits_, index);
  }

  static Json part(const Block& block) {
    if (block.kind == Kind::reasoning) return {{"type", "reasoning_text"}, {"text", block.text}};
    return {{"type", "output_text"},
            {"text", block.text},
            {"annotations", Json::array()},
            {"logprobs", Json::array()}};
  }

  Json item(size_t index, const char* status, Json::array_t parts) const {
    const Block& block = blocks()[index];
    Json item = {{"id", item_id(index)}, {"status", status}};
    if (block.kind == Kind::reasoning) {
      item.update({{"type", "reasoning"}, {"summary", Json::array()}, {"content", std::move(parts)}});
    } else if (block.kind == Kind::text) {
      item.update({{"type", "message"}, {"role", "assistant"}, {"content", std::move(parts)}});
    } else {
      item.update({{"type", "function_call"},
                   {"call_id", block.call_id},
                   {"name", block.name},
                   {"arguments", block.text}});
      for (const std::string& space : terms_->namespaces) {
        if (block.name.starts_with(space + "."))
          item.update({{"namespace", space}, {"name", block.name.substr(space.size() + 1)}});
      }
    }
    return item;
  }

  Json finished_item(size_t index) const {
    return item(index, is_cut() && index == last() ? "incomplete" : "completed", {part(blocks()[index])});
  }

  std::string response(const Json& state, std::span<const std::string> items = {}) const {
    Json head = {{"id", "resp_" + digits_}, {"object", "response"},
                 {"created_at", created_},  {"model", context().model.name},
                 {"error", nullptr},        {"incomplete_details", nullptr},
                 {"usage", nullptr}};
    head.update(state);
    return fmt::format(R"({{{},"output":[{}],{}}})", inside_of(head), fmt::join(items, ","),
                       terms_->settings);
  }

  Json tokens() const {
    return {{"input_tokens", usage().prompt_tokens},
            {"input_tokens_details", {{"cached_tokens", usage().cached_tokens}, {"cache_write_tokens", 0}}},
            {"output_tokens", usage().completion_tokens},
            {"output_tokens_details", {{"reasoning_tokens", outcome().reasoning_tokens}}},
            {"total_tokens", usage().prompt_tokens + usage().completion_tokens}};
  }

  // The input and the output, as the next request's conversation begins.
  std::string messages() const {
    Transcript turn;
    for (const Block& block : blocks()) {
      if (block.kind == Kind::reasoning) turn.add_reasoning(block.text);
      if (block.kind == Kind::text) turn.add_text(block.text);
      if (block.kind == Kind::call) turn.add_call(block.call_id, block.name, block.text);
    }
    return fmt::format("{}{}{}", terms_->input, terms_->input.empty() ? "" : ",",
                       turn.messages().front().dump());
  }

  std::shared_ptr<const ResponseTerms> terms_;
  std::string digits_ = unique_digits();
  int64_t created_ = std::time(nullptr);
  int64_t sequence_number_ = 0;
  std::string place_;  // The members by which events name the last block.
};

}  // namespace

std::unique_ptr<ReplyWriter> make_response_writer(const ReplyContext& context,
                                                  std::shared_ptr<const ResponseTerms> terms) {
  return std::make_unique<ResponseWriter>(context, std::move(terms));
}

}  // namespace tonic
