// The readers of bodies that are one literal.

#include "server/reply/call_reader.h"

#include <utility>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/json.h"
#include "server/reply/literal_reader.h"

namespace tonic {
namespace {

// Hands each step's JSON to take(), from the opening bracket through the closing one.
class BracketReader : public CallReader {
 public:
  explicit BracketReader(const ReplyForm& form) : literal_(form.markup.calls.quote) {}

  Outcome read(std::string& input, Message& message) final {
    std::string_view rest = input;
    for (bool goes_on = true; goes_on && !rest.empty();) {
      std::string json;
      const size_t size = literal_.step(rest, json);
      take(rest.substr(0, size), json, message);
      rest.remove_prefix(size);
      goes_on = size > 0 && depth() > 0;
    }
    input.erase(0, input.size() - rest.size());
    return depth() == 0 || literal_.has_broken_off() ? finish(input, message) : Outcome::undecided;
  }

  Outcome finish(std::string& /*input*/, Message& message) final {
    std::string json;
    literal_.finish(json);
    take({}, json, message);
    return conclude(message);
  }

 protected:
  int64_t depth() const { return literal_.depth(); }

 private:
  virtual void take(std::string_view text, std::string_view json, Message& message) = 0;
  virtual Outcome conclude(Message& message) = 0;

  LiteralReader literal_;
};

class ArgumentsReader final : public BracketReader {
 public:
  ArgumentsReader(const ReplyForm& form, int64_t index) : BracketReader(form), index_(index) {}

 private:
  void take(std::string_view /*text*/, std::string_view json, Message& message) override {
    if (!json.empty()) message.add_arguments(index_, json);
  }

  Outcome conclude(Message& /*message*/) override { return Outcome::call; }

  int64_t index_;
};

// Where the name comes first, as it nearly always does, the arguments are passed on as they arrive.
class ObjectReader final : public BracketReader {
 public:
  ObjectReader(const ReplyForm& form, int64_t index) : BracketReader(form), form_(form), index_(index) {}

  std::string text() const override { return text_; }

 private:
  enum class Part : uint8_t { head, arguments, tail };

  void take(std::string_view text, std::string_view json, Message& message) override {
    if (part_ == Part::head && depth() == 2 && !std::exchange(nested_before_, true) &&
        begin_arguments(message))
      part_ = Part::arguments;
    if (part_ == Part::head) {
      text_ += text;
      head_ += json;
    } else if (part_ == Part::arguments && !json.empty()) {
      message.add_arguments(index_, json);
      if (depth() == 1) part_ = Part::tail;
    }
  }

  Outcome conclude(Message& message) override {
    if (part_ != Part::head) return Outcome::call;
    const Json call = parse_call(head_);
    if (call.is_null()) return Outcome::text;
    const Json arguments = arguments_of(call);
    message.calls.push_back({index_, call[name_key()],
                             arguments.is_null()     ? "{}"
                             : arguments.is_string() ? arguments.get<std::string>()
                                                     : arguments.dump()});
    return Outcome::call;
  }

  // The head ends where a nested value begins. Completed with a stand-in, it shows whose value that is.
  bool begin_arguments(Message& message) const {
    const Json call = parse_call(head_ + "[]}");
    if (!arguments_of(call).is_array()) return false;
    message.calls.push_back({index_, call[name_key()]});
    return true;
  }

  const std::string& name_key() const { return form_.markup.calls.name_key; }

  // Null unless the text is an object that names one of the tools.
  Json parse_call(std::string_view text) const try {
    Json call = parse_json(text, "a tool call");
    const Json name = call.is_object() ? call.value(name_key(), Json()) : Json();
    return name.is_string() && form_.find_tool(name.get<std::string>()) != nullptr ? call : nullptr;
  } catch (const Error&) {
    return nullptr;
  }

  // Models confuse the two usual keys.
  Json arguments_of(const Json& call) const {
    for (const char* key : {form_.markup.calls.arguments_key.c_str(), "arguments", "parameters"}) {
      if (call.contains(key)) return call[key];
    }
    return nullptr;
  }

  const ReplyForm& form_;
  int64_t index_;
  Part part_ = Part::head;
  std::string text_;  // The head as it was written,
  std::string head_;  // and as JSON.
  bool nested_before_ = false;
};

}  // namespace

std::unique_ptr<CallReader> make_object_reader(const ReplyForm& form, int64_t index) {
  return std::make_unique<ObjectReader>(form, index);
}

std::unique_ptr<CallReader> make_literal_reader(const ReplyForm& form, int64_t index) {
  return std::make_unique<ArgumentsReader>(form, index);
}

}  // namespace tonic
