// The reply parser of gpt-oss. A reply is a series of messages,
//
//   <|start|>assistant[ to=NAME]<|channel|>CHANNEL[ to=NAME][ <|constrain|>json]<|message|>BODY<|end|>
//
// whose first two words the prompt has written. Only special tokens mark it up, never text that spells them.

#include <utility>

#include "server/reply/reply_parser.h"

namespace tonic {
namespace {

// Empty if the prefix is not there.
std::string_view word_after(std::string_view prefix, std::string_view header) {
  const size_t found = header.find(prefix);
  if (found == std::string_view::npos) return {};
  header.remove_prefix(found + prefix.size());
  return header.substr(0, header.find_first_of(" \n<"));
}

class HarmonyParser final : public ReplyParser {
 public:
  explicit HarmonyParser(const ReplyForm& form)
      : form_(form), part_(form.continues ? Part::content : Part::header), has_content_(form.continues) {}

  void push(std::string_view text, Message& message) override {
    if (part_ == Part::header) header_ += text;
    if (part_ == Part::reasoning) message.reasoning += text;
    if (part_ == Part::content) message.content += text;
    if (part_ == Part::arguments && !text.empty()) message.add_arguments(calls_ - 1, text);
  }

  bool push_special(std::string_view token, Message& message) override {
    if (token == "<|message|>") {
      if (part_ == Part::header) begin_body(message);
    } else if (token == "<|channel|>" || token == "<|constrain|>") {
      part_ = Part::header;
      header_ += token;
    } else if (token == "<|end|>" || token == "<|call|>" || token == "<|return|>" || token == "<|start|>") {
      part_ = Part::header;
      header_.clear();
    } else {
      return false;
    }
    marked_up_ = true;
    return true;
  }

  // A reply with no markup at all was no header after all.
  void finish(Message& message) override {
    if (!marked_up_) message.content += std::exchange(header_, {});
  }

  bool over() const override { return calls_ > 0 && !form_.parallel_calls && part_ != Part::arguments; }

 private:
  enum class Part : uint8_t { header, reasoning, content, arguments };

  // Commentary for nobody in particular is meant for the user.
  void begin_body(Message& message) {
    const std::string header = std::exchange(header_, {});
    const std::string_view tool = word_after("to=functions.", header);
    if (form_.find_tool(tool) != nullptr) {
      part_ = Part::arguments;
      message.calls.push_back({calls_++, std::string(tool)});
    } else {
      const bool reasons = word_after("<|channel|>", header) == "analysis";
      part_ = reasons ? Part::reasoning : Part::content;
      if (std::exchange(reasons ? has_reasoning_ : has_content_, true)) push("\n", message);
    }
  }

  const ReplyForm& form_;
  Part part_;
  std::string header_;
  int64_t calls_ = 0;
  bool marked_up_ = false;
  bool has_reasoning_ = false;
  bool has_content_;
};

}  // namespace

std::unique_ptr<ReplyParser> make_harmony_parser(const ReplyForm& form) {
  return std::make_unique<HarmonyParser>(form);
}

}  // namespace tonic
