#pragma once

#include <string_view>

#include "chat/jinja/value.h"

namespace tonic::jinja {

using Method = Value (*)(const Value& self, const Arguments& arguments);

// Python's method of that name on a string or a dict, or null.
Method find_method(Value::Type type, std::string_view name);

}  // namespace tonic::jinja
