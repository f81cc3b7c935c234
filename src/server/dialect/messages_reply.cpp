#include <nlohmann/json.hpp>

#include "server/dialect/block_writer.h"
#include "server/dialect/messages.h"

namespace tonic {
namespace {

// Arguments that are no object, such as those of a call which was cut short, have no form in this API.
Json input_of(const std::string& arguments) try {
  Json input = parse_json(arguments, "the arguments");
  return input.is_object() ? input : Json::object();
} catch (const Error&) {
  return Json::object();
}

class MessageWriter final : public BlockWriter {
 public:
  explicit MessageWriter(const ReplyContext& context) : BlockWriter(context) {}

 private:
  std::string whole() override {
    Json::array_t content;
    for (const Block& block : blocks()) content.push_back(describe(block));
    return message(std::move(content), ending()).dump();
  }

  void on_begin() override {
    const Json no_ending = {{"stop_reason", nullptr}, {"stop_sequence", nullptr}};
    emit("message_start", inside_of({{"message", message({}, no_ending)}}));
  }

  void on_open() override {
    emit_about_block("content_block_start", "content_block", describe(blocks().back()));
  }

  void on_text(const std::string& piece) override {
    switch (blocks().back().kind) {
      case Kind::reasoning:
        return emit_delta("thinking_delta", "thinking", piece);
      case Kind::text:
        return emit_delta("text_delta", "text", piece);
      case Kind::call:
        return emit_delta("input_json_delta", "partial_json", piece);
    }
  }

  void on_close() override {
    if (blocks().back().kind == Kind::reasoning) emit_delta("signature_delta", "signature", id_);
    emit("content_block_stop", inside_of({{"index", blocks().size() - 1}}));
  }

  void on_end() override {
    emit("message_delta", inside_of({{"delta", ending()}, {"usage", tokens()}}));
    emit("message_stop", "");
  }

  void on_error(const ApiError& error) override {
    emit("error", inside_of({{"error", describe_error(error, Dialect::anthropic)}}));
  }

  void emit_about_block(std::string_view type, const char* name, Json value) {
    emit(type, inside_of({{"index", blocks().size() - 1}, {name, std::move(value)}}));
  }

  void emit_delta(const char* type, const char* name, const std::string& text) {
    emit_about_block("content_block_delta", "delta", {{"type", type}, {name, text}});
  }

  // Nothing checks a signature, but clients drop thinking that has none.
  Json describe(const Block& block) const {
    if (block.kind == Kind::text) return {{"type", "text"}, {"text", block.text}};
    if (block.kind == Kind::reasoning)
      return {{"type", "thinking"}, {"thinking", block.text}, {"signature", block.text.empty() ? "" : id_}};
    return {{"type", "tool_use"},
            {"id", block.call_id},
            {"name", block.name},
            {"input", block.text.empty() ? Json::object() : input_of(block.text)}};
  }

  Json message(Json::array_t content, const Json& ending) const {
    Json message = {{"id", id_},
                    {"type", "message"},
                    {"role", "assistant"},
                    {"model", context().model.name},
                    {"content", std::move(content)}};
    message.update(ending);
    message["usage"] = tokens();
    return message;
  }

  const char* stop_reason() const {
    if (outcome().finish == Finish::length) {
      const bool used_all = usage().completion_tokens == context().completion.settings.max_tokens;
      return used_all ? "max_tokens" : "model_context_window_exceeded";
    }
    return outcome().has_called ? "tool_use" : outcome().stop.empty() ? "end_turn" : "stop_sequence";
  }

  Json ending() const {
    return {{"stop_reason", stop_reason()},
            {"stop_sequence", outcome().stop.empty() ? Json() : Json(outcome().stop)}};
  }

  // Here the cached tokens are not among the input tokens.
  Json tokens() const {
    return {{"input_tokens", usage().prompt_tokens - usage().cached_tokens},
            {"cache_creation_input_tokens", 0},
            {"cache_read_input_tokens", usage().cached_tokens},
            {"output_tokens", usage().completion_tokens}};
  }

  std::string id_ = "msg_" + unique_digits();
};

}  // namespace

std::unique_ptr<ReplyWriter> make_message_writer(const ReplyContext& context) {
  return std::make_unique<MessageWriter>(context);
}

}  // namespace tonic
