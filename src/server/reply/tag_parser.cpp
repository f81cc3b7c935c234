// The reply parser of every model that marks up its replies in text, which is all but harmony's.

#include <utility>

#include "server/reply/call_reader.h"
#include "server/reply/markers.h"
#include "server/reply/markup_match.h"
#include "server/reply/reply_parser.h"

namespace tonic {
namespace {

using Markers = std::vector<std::string>;

// The line breaks before a tag are layout, which the chat template puts back.
Markers on_any_line(const std::string& tag) { return {"\n\n" + tag, "\n" + tag, tag}; }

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
    const ReasoningTags& tags = form_.markup.reasoning;
    const bool is_tag =
        tags.begin.starts_with(token) || token == tags.end || (!form_.tools.empty() && format_.uses(token));
    if (is_tag) push(token, message);
    return is_tag;
  }

  void finish(Message& message) override {
    if (state_ == State::before_body && format_.syntax == CallFormat::Syntax::tagged) begin_body(message);
    if (state_ == State::body) end_body(reader_->finish(held_, message), message);
    if (state_ == State::before_body) message.content += head_;
    if (state_ == State::reasoning) {
      message.reasoning += held_;
    } else if (state_ != State::after_body) {
      message.content += held_;
    }
    held_.clear();
  }

  bool over() const override { return calls_ > 0 && !form_.parallel_calls; }

 private:
  enum class State : uint8_t {
    opening,
    before_reasoning,
    reasoning,
    gap,
    text,
    head,
    before_body,
    body,
    after_body
  };

  bool calls_open_answers() const { return !form_.tools.empty() && format_.marker.empty(); }

  // Returns false if it needs more text.
  bool advance(Message& message) {
    switch (state_) {
      case State::opening:
        return open();
      case State::before_reasoning:
        return skip(kLayout) && enter(State::reasoning);
      case State::reasoning:
        if (!pass_until(reasoning_closers_, message.reasoning)) return false;
        held_.erase(0, std::exchange(marker_size_, 0));
        return enter(State::gap);
      case State::gap:
        return skip(calls_ > 0 ? " \t\r\n;" : kLayout) &&
               enter(calls_open_answers() ? State::head : State::text);
      case State::text:
        if (!form_.tools.empty() && !format_.marker.empty())
          return pass_until(call_openers_, message.content) && enter(State::head);
        message.content += std::exchange(held_, {});
        return false;
      case State::head:
        return read_first_head(message);
      case State::before_body:
        return take_layout() && begin_body(message);
      case State::body:
        return end_body(reader_->read(held_, message), message);
      case State::after_body:
        return read_after_body();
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

  // Moves text to `out` up to one of the markers, and says whether it has reached one.
  bool pass_until(const Markers& markers, std::string& out) {
    const auto [begin, size] = find_marker(held_, markers);
    out.append(held_, 0, begin);
    held_.erase(0, begin);
    marker_size_ = size;
    return size > 0;
  }

  bool open() {
    const auto [begin, size] = find_marker(held_, reasoning_openers_);
    if (begin > 0) return enter(calls_open_answers() ? State::gap : State::text);
    held_.erase(0, size);
    return size > 0 && enter(State::before_reasoning);
  }

  // Takes a head that names one of the tools, or leaves that to the body.
  bool take_head(const MarkupMatch& match) {
    tool_ = form_.find_tool(match.word);
    if (!match || (tool_ == nullptr && format_.syntax != CallFormat::Syntax::object)) return false;
    head_ = held_.substr(0, match.size);
    held_.erase(0, match.size);
    return enter(State::before_body);
  }

  bool read_first_head(Message& message) {
    const MarkupMatch match = match_markup(format_.first, held_);
    if (match.is_undecided()) return false;
    if (take_head(match)) return true;
    message.content.append(held_, 0, marker_size_);
    held_.erase(0, marker_size_);
    return enter(State::text);
  }

  // Returns whether anything follows it.
  bool take_layout() {
    head_.append(held_, 0, held_.find_first_not_of(kLayout));
    return skip(kLayout);
  }

  // Whatever the syntax, a body may be JSON, which is how masks hold it to any schema.
  bool begin_body(Message& message) {
    const std::string_view first = std::string_view(held_).substr(0, 1);
    if (first != "{" && format_.syntax == CallFormat::Syntax::tagged) {
      reader_ = make_tagged_reader(form_, *tool_, calls_);
    } else if (first == "{" || (first == "(" && format_.syntax == CallFormat::Syntax::literal)) {
      reader_ = (format_.syntax == CallFormat::Syntax::object ? make_object_reader : make_literal_reader)(
          form_, calls_);
    } else {
      return return_as_text("", message);
    }
    if (format_.syntax != CallFormat::Syntax::object) message.calls.push_back({calls_, tool_->name});
    return enter(State::body);
  }

  bool end_body(CallReader::Outcome outcome, Message& message) {
    if (outcome == CallReader::Outcome::undecided) return false;
    if (outcome == CallReader::Outcome::text) return return_as_text(reader_->text(), message);
    ++calls_;
    return enter(State::after_body);
  }

  bool return_as_text(const std::string& body, Message& message) {
    message.content += head_ + body;
    return enter(State::text);
  }

  // An object's brace tells a call from other text even where no markup comes between two.
  MarkupMatch match_next() const {
    if (format_.syntax != CallFormat::Syntax::object)
      return format_.next.empty() ? MarkupMatch() : match_markup(format_.next, held_);
    MarkupMatch match = match_markup(format_.next + '{', held_);
    if (match) --match.size;
    return match;
  }

  bool read_after_body() {
    const MarkupMatch next = match_next();
    const MarkupMatch last = match_markup(format_.last, held_);
    if (next.is_undecided() || (!next && last.is_undecided())) return false;
    if (take_head(next)) {
      head_.erase(0, last.size);  // That much belongs to the call before.
      return true;
    }
    held_.erase(0, last.size);
    return enter(State::gap);
  }

  const ReplyForm& form_;
  const CallFormat& format_ = form_.markup.calls;
  const Markers reasoning_openers_ = {"\n" + form_.markup.reasoning.begin, form_.markup.reasoning.begin};
  const Markers reasoning_closers_ = on_any_line(form_.markup.reasoning.end);
  const Markers call_openers_ = on_any_line(format_.marker);

  State state_ = State::opening;
  std::string held_;
  size_t marker_size_ = 0;  // Of the one that `held_` begins with.
  std::string head_;        // The markup before the body, in case that is no call.
  const CallableTool* tool_ = nullptr;
  std::unique_ptr<CallReader> reader_;
  int64_t calls_ = 0;
};

}  // namespace

std::unique_ptr<ReplyParser> make_tag_parser(const ReplyForm& form) {
  return std::make_unique<TagParser>(form);
}

}  // namespace tonic
