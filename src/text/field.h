#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace tonic {

// A place in a JSON file. Reading it as the wrong type is an Error that names the file and the field. A field
// that is missing reads as null.
class Field {
 public:
  Field(const Json& value, std::string file) : value_(&value), place_(std::move(file) + ":") {}

  Field operator[](std::string_view key) const;

  bool is_null() const;
  bool is_string() const;
  bool is_array() const;
  bool is_object() const;

  const std::string& string() const;
  double number() const;
  bool flag(bool if_null) const;
  int32_t token_id() const;

  void for_each(const std::function<void(const Field&)>& visit) const;
  void for_each_member(const std::function<void(const std::string&, const Field&)>& visit) const;

  // The steps of a pipeline stage in order: none for null, and those under `list_key` for a "Sequence".
  std::vector<Field> steps(std::string_view list_key) const;

  // Throws "FILE: FIELD is VALUE, which `complaint`".
  [[noreturn]] void refuse(std::string_view complaint = "is not supported") const;

 private:
  const Json* value_;
  std::string place_;
};

}  // namespace tonic
