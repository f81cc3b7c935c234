#pragma once

// Python's operators on values.

#include <string_view>

#include "chat/jinja/value.h"

namespace tonic::jinja {

bool equal(const Value& a, const Value& b);
bool less(const Value& a, const Value& b);

// `symbol` is an arithmetic operator, "~", a comparison, "in" or "not in".
Value apply_operator(std::string_view symbol, const Value& a, const Value& b);

// object[key], or undefined.
Value item_of(const Value& object, const Value& key);

// object[start:stop:step], with none for a bound that is left out.
Value slice_of(const Value& object, const Value& start, const Value& stop, const Value& step);

// Adds a member, or replaces the value of one with the same key.
void set_member(Dict& members, Value key, Value value);

}  // namespace tonic::jinja
