// The reader of arguments that each stand between tags, as bare text.

#include <array>
#include <utility>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "server/reply/call_reader.h"
#include "server/reply/literal_reader.h"
#include "server/reply/markers.h"
#include "server/reply/markup_match.h"

namespace tonic {
namespace {

// As JSON, if it is a literal of one of the types. Otherwise as a string.
std::string typed_value(std::string_view text, ValueTypes types) try {
  LiteralReader reader;
  std::string json;
  std::string_view rest = without_layout(text);
  if (rest.starts_with('(')) return quoted_text(text);  // Prose far more often than a tuple.
  for (size_t size = 1; size > 0 && !rest.empty(); rest.remove_prefix(size)) size = reader.step(rest, json);
  reader.finish(json);
  const Json value = parse_json(json, "an argument");
  return rest.empty() && !value.is_string() && types.allows(value) ? json : quoted_text(text);
} catch (const Error&) {
  return quoted_text(text);
}

// A value that can only be a string, such as a file's content, is passed on as it arrives.
class TaggedReader final : public CallReader {
 public:
  TaggedReader(const CallFormat& format, const CallableTool& tool, int64_t index)
      : format_(format), tool_(tool), index_(index) {}

  Outcome read(std::string& input, Message& message) override {
    while (true) {
      if (part_ == Part::between) {
        const MarkupMatch text = match_markup(format_.text_member.before, input);
        const MarkupMatch other = match_markup(format_.other_member.before, input);
        if (!text && !other)
          return text.is_undecided() || other.is_undecided() ? Outcome::undecided : close(message);
        begin_member(text ? text : other, /*is_marked_as_text=*/text && !other, input, message);
      }
      if (part_ == Part::lead && !skip_lead(input)) return Outcome::undecided;
      if (!read_value(input, message)) return Outcome::undecided;
    }
  }

  Outcome finish(std::string& input, Message& message) override {
    if (part_ == Part::between) return close(message);
    if (types_.is_only_string()) pass_on(input, message);
    input.clear();
    return Outcome::call;
  }

 private:
  enum class Part : uint8_t { between, lead, value };

  void begin_member(const MarkupMatch& match, bool is_marked_as_text, std::string& input, Message& message) {
    const auto known = tool_.arguments.find(match.word);
    types_ = is_marked_as_text                ? ValueTypes::only_string()
             : known == tool_.arguments.end() ? ValueTypes::any()
                                              : known->second;
    message.add_arguments(index_, fmt::format("{}{}: {}", std::exchange(has_members_, true) ? ", " : "{",
                                              quoted_text(match.word), types_.is_only_string() ? "\"" : ""));
    input.erase(0, match.size);
    part_ = Part::lead;
  }

  // White space in a value counts, but for a line break at either end where the template writes one.
  bool skip_lead(std::string& input) {
    if (input.empty()) return false;
    if (format_.text_member.before.ends_with('\n') && input.front() == '\n') input.erase(0, 1);
    part_ = Part::value;
    return true;
  }

  bool read_value(std::string& input, Message& message) {
    const std::string_view after = format_.text_member.after;
    const std::array closers = {after.substr(0, after.find_last_not_of(kLayout) + 1), without_layout(after)};
    const auto [begin, size] = find_marker(input, closers);
    const std::string_view text = std::string_view(input).substr(0, begin);
    types_.is_only_string() ? pass_on(text, message) : void(value_ += text);
    input.erase(0, begin + size);
    if (size == 0) return false;
    message.add_arguments(index_,
                          types_.is_only_string() ? "\"" : typed_value(std::exchange(value_, {}), types_));
    part_ = Part::between;
    return true;
  }

  void pass_on(std::string_view text, Message& message) const {
    std::string json;
    append_escaped(json, text);
    if (!json.empty()) message.add_arguments(index_, json);
  }

  Outcome close(Message& message) const {
    message.add_arguments(index_, has_members_ ? "}" : "{}");
    return Outcome::call;
  }

  const CallFormat& format_;
  const CallableTool& tool_;
  int64_t index_;
  Part part_ = Part::between;
  bool has_members_ = false;
  ValueTypes types_ = ValueTypes::any();  // Of the member that is being read.
  std::string value_;
};

}  // namespace

std::unique_ptr<CallReader> make_tagged_reader(const ReplyForm& form, const CallableTool& tool,
                                               int64_t index) {
  return std::make_unique<TaggedReader>(form.markup.calls, tool, index);
}

}  // namespace tonic
