#include "text/field.h"

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace tonic {

Field Field::operator[](std::string_view key) const {
  static const Json kNull;
  if (!is_object()) refuse("should be an object");
  const auto found = value_->find(std::string(key));
  Field member = *this;
  member.value_ = found == value_->end() ? &kNull : &*found;
  member.place_.append(place_.ends_with(':') ? " " : ".").append(key);
  return member;
}

bool Field::is_null() const { return value_->is_null(); }
bool Field::is_string() const { return value_->is_string(); }
bool Field::is_array() const { return value_->is_array(); }
bool Field::is_object() const { return value_->is_object(); }

const std::string& Field::string() const {
  if (!is_string()) refuse("should be a string");
  return value_->get_ref<const std::string&>();
}

double Field::number() const {
  if (!value_->is_number()) refuse("should be a number");
  return value_->get<double>();
}

bool Field::flag(bool if_null) const {
  if (is_null()) return if_null;
  if (!value_->is_boolean()) refuse("should be true or false");
  return value_->get<bool>();
}

int32_t Field::token_id() const {
  constexpr uint64_t kMaxTokens = 1 << 22;
  if (!value_->is_number_unsigned() || value_->get<uint64_t>() >= kMaxTokens) {
    refuse(fmt::format("should be a token id below {}", kMaxTokens));
  }
  return value_->get<int32_t>();
}

void Field::for_each(const std::function<void(const Field&)>& visit) const {
  if (!is_array()) refuse("should be an array");
  Field item = *this;
  item.place_ += "[]";
  for (const Json& value : *value_) {
    item.value_ = &value;
    visit(item);
  }
}

void Field::for_each_member(const std::function<void(const std::string&, const Field&)>& visit) const {
  if (!is_object()) refuse("should be an object");
  Field member = *this;
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    member.value_ = &value;
    member.place_.replace(place_.size(), std::string::npos, ".").append(key);
    visit(key, member);
  }
}

std::vector<Field> Field::steps(std::string_view list_key) const {
  constexpr size_t kMaxSteps = 64;
  if (is_null()) return {};
  if ((*this)["type"].string() != "Sequence") return {*this};
  std::vector<Field> all;
  (*this)[list_key].for_each([&](const Field& item) {
    for (Field& step : item.steps(list_key)) all.push_back(std::move(step));
    require(all.size() <= kMaxSteps, "{} has more than {} steps", place_, kMaxSteps);
  });
  return all;
}

void Field::refuse(std::string_view complaint) const {
  constexpr size_t kShown = 100;
  std::string shown = is_null() ? "missing" : value_->dump(-1, ' ', /*ensure_ascii=*/true);
  if (shown.size() > kShown) shown.replace(kShown, std::string::npos, "...");
  fail("{} is {}, which {}", place_, shown, complaint);
}

}  // namespace tonic
