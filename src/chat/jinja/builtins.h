#pragma once

// Jinja's filters, tests and global functions, with those that transformers adds, and Python's methods.

#include <ctime>
#include <string_view>

#include "chat/jinja/value.h"
#include "core/error.h"

namespace tonic::jinja {

// Thrown by raise_exception(): the template's own verdict on the conversation, not a fault in it.
class Refusal : public Error {
 public:
  using Error::Error;
};

using Method = Value (*)(const Value& self, const Arguments& arguments);

// Python's method of that name on a string or a dict, or null.
Method find_method(Value::Type type, std::string_view name);

Value apply_filter(std::string_view name, const Value& input, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& input, const Arguments& arguments);

// What strftime_now() gives at that time.
Value format_time(const std::tm& time, const Arguments& arguments);

// All but namespace(), which belongs to the interpreter.
Variables global_functions();

}  // namespace tonic::jinja
