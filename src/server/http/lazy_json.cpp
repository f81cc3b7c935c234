#include "server/http/lazy_json.h"

#include <utility>

#include <nlohmann/json.hpp>

#include "core/interruption.h"

namespace tonic {

Json LazyJson::list(int64_t count, MakeItem make_item) {
  constexpr int64_t kFewItems = 4;
  if (count > kFewItems) {
    stand_ins_.push_back({.count = count, .make_item = std::move(make_item)});
    return Json::binary({}, stand_ins_.size() - 1);
  }
  Json::array_t items;
  for (int64_t index = 0; index < count; ++index) items.push_back(make_item(index));
  return items;
}

void LazyJson::insert(Parts::iterator place, const Json& value) {
  Parts parts(1);
  if (stand_ins_.empty()) {
    parts.back().text = value.dump();
  } else {
    spell_out(value, parts);
    stand_ins_.clear();
  }
  parts_.splice(place, parts);
}

// The last of the parts has no list.
void LazyJson::spell_out(const Json& value, Parts& parts) {
  if (value.is_binary()) {
    parts.back().text += '[';
    parts.push_back(std::move(stand_ins_[value.get_binary().subtype()]));
    parts.push_back({.text = "]"});
  } else if (value.is_structured()) {
    parts.back().text += value.is_object() ? '{' : '[';
    for (auto item = value.begin(); item != value.end(); ++item) {
      if (item != value.begin()) parts.back().text += ',';
      if (value.is_object()) parts.back().text += Json(item.key()).dump() + ':';
      spell_out(*item, parts);
    }
    parts.back().text += value.is_object() ? '}' : ']';
  } else {
    parts.back().text += value.dump();
  }
}

void LazyJson::write(std::string& piece, size_t bytes) {
  while (!parts_.empty() && piece.size() < bytes) {
    interruption_point();
    Part& part = parts_.front();
    piece += std::exchange(part.text, {});
    if (part.next == part.count) {
      parts_.pop_front();
      continue;
    }
    if (part.next > 0) piece += ',';
    const Json item = part.make_item(part.next++);
    insert(parts_.begin(), item);
  }
}

}  // namespace tonic
