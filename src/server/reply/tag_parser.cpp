// The reply parser of models that mark up their replies in text: Qwen's, Llama's and any plain one.

#include <array>
#include <optional>
#include <utility>

#include "server/reply/call_reader.h"
#include "server/reply/markers.h"
#include "server/reply/reply_parser.h"

namespace tonic {
namespace {

using namespace std::string_view_literals;

// The line breaks before a tag are layout, which the chat template puts back.
constexpr std::array kReasoningOpeners = {"\n<think>"sv, kThinkBegin};
constexpr std::array kReasoningClosers = {"\n\n</think>"sv, "\n</think>"sv, kThinkEnd};
constexpr std::array kCallOpeners = {"\n\n<tool_call>"sv, "\n<tool_call>"sv, kCallBegin};
constexpr std::array kCallClosers = {kCallEnd};
constexpr std::string_view kSpace = " \t\r\n";

class TagParser final : public ReplyParser {
 public:
  explicit TagParser(const ReplyForm& form) : form_(form) {
    const bool reasons = form.reasoning == Reasoning::begun;
    if (reasons) state_ = State::before_reasoning;
    if (form.continues) state_ = reasons ? State::reasoning : State::text;
  }

  void push(std::string_view text, Message& message) override {
    held_ += text;
    while (!held_.empty() && !over() && advance(message)) continue;
  }

  // Some tokenizers make the tags special.
  bool push_special(std::string_view token, Message& message) override {
    const bool is_tag =
        token == kThinkBegin || token == kThinkEnd || token == kCallBegin || token == kCallEnd;
    if (is_tag) push(token, message);
    return is_tag;
  }

  void finish(Message& message) override {
    if (state_ == State::call) end_call(reader_->finish(message), message);
    if (state_ == State::reasoning) message.reasoning += held_;
    if (state_ == State::opening || state_ == State::text) message.content += held_;
    held_.clear();
  }

  bool over() const override { return calls_ > 0 && !form_.parallel_calls; }

 private:
  enum class State : uint8_t { opening, before_reasoning, reasoning, gap, text, call, after_call };

  bool expects(CallStyle style) const { return form_.style == style && !form_.tools.empty(); }

  // Returns false if it needs more text.
  bool advance(Message& message) {
    switch (state_) {
      case State::opening:
        return branch_on(kReasoningOpeners, State::before_reasoning,
                         expects(CallStyle::llama) ? State::gap : State::text);
      case State::before_reasoning:
        return skip(kSpace) && enter(State::reasoning);
      case State::reasoning:
        return pass_until(kReasoningClosers, message.reasoning) && enter(State::gap);
      case State::gap:
        if (!skip(calls_ > 0 ? " \t\r\n;" : kSpace)) return false;
        return expects(CallStyle::llama) ? begin_call() : enter(State::text);
      case State::text:
        if (expects(CallStyle::qwen)) return pass_until(kCallOpeners, message.content) && begin_call();
        message.content += std::exchange(held_, {});
        return false;
      case State::call:
        return end_call(reader_->read(held_, message), message);
      case State::after_call:
        return skip(kSpace) && branch_on(kCallClosers, State::gap, State::gap);
    }
    return false;
  }

  bool enter(State state) {
    state_ = state;
    return true;
  }

  bool skip(std::string_view characters) {
    held_.erase(0, held_.find_first_not_of(characters));
    return !held_.empty();
  }

  // Moves text to `out` up to one of the markers, and says whether it has taken that too.
  bool pass_until(std::span<const std::string_view> markers, std::string& out) {
    const auto [begin, size] = find_marker(held_, markers);
    out.append(held_, 0, begin);
    latest_marker_ = held_.substr(begin, size);
    held_.erase(0, begin + size);
    return size > 0;
  }

  // Drops one of the markers if the text begins with it, and moves on as soon as that is known.
  bool branch_on(std::span<const std::string_view> markers, State if_there, State otherwise) {
    const auto [begin, size] = find_marker(held_, markers);
    if (begin > 0) return enter(otherwise);
    held_.erase(0, size);
    return size > 0 && enter(if_there);
  }

  bool begin_call() {
    reader_.emplace(form_.tools, calls_);
    return enter(State::call);
  }

  bool end_call(CallReader::Outcome outcome, Message& message) {
    if (outcome == CallReader::Outcome::undecided) return false;
    const bool tagged = form_.style == CallStyle::qwen;
    if (outcome == CallReader::Outcome::call) {
      ++calls_;
      return enter(tagged ? State::after_call : State::gap);
    }
    if (tagged) message.content += latest_marker_;
    message.content += reader_->text();
    return enter(State::text);
  }

  const ReplyForm& form_;
  State state_ = State::opening;
  std::string held_;
  std::string latest_marker_;
  std::optional<CallReader> reader_;
  int64_t calls_ = 0;
};

}  // namespace

std::unique_ptr<ReplyParser> make_tag_parser(const ReplyForm& form) {
  return std::make_unique<TagParser>(form);
}

}  // namespace tonic
