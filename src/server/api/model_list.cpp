#include "server/api/model_list.h"

#include <algorithm>

#include "server/dialect/api_error.h"

namespace tonic {

ModelList::ModelList(const ServedModel& base, int slots) : entries_{Entry(Entry(), &base)}, slots_(slots) {}

std::vector<ModelList::Entry> ModelList::all() const {
  const std::lock_guard lock(mutex_);
  return entries_;
}

std::vector<ModelList::Entry>::const_iterator ModelList::place_of(const std::string& name) const {
  const auto place = std::ranges::find(entries_, name, &ServedModel::name);
  if (place != entries_.end()) return place;
  std::vector<std::string_view> names;
  names.reserve(entries_.size());
  for (const Entry& entry : entries_) names.emplace_back(entry->name);
  throw ApiError(404,
                 fmt::format("there is no model '{}': this server has '{}'", name, fmt::join(names, "', '")),
                 "model", "model_not_found");
}

ModelList::Entry ModelList::find(const std::optional<std::string>& name) const {
  const std::lock_guard lock(mutex_);
  return !name || name->empty() ? entries_.front() : *place_of(*name);
}

void ModelList::add(const std::shared_ptr<ServedModel>& adapter, const std::function<void(int)>& fill) {
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(entries_, adapter->name, &ServedModel::name) > 0)
    throw ApiError(400, fmt::format("there is already a model named '{}'", adapter->name));
  const auto free = std::ranges::find_if(slots_, &std::weak_ptr<const ServedModel>::expired);
  if (free == slots_.end())
    throw ApiError(409,
                   fmt::format("all {} slots for adapters are in use: unload one, and let its replies end",
                               slots_.size()));
  adapter->adapter = {static_cast<int32_t>(free - slots_.begin()) + 1, ++loads_};
  fill(adapter->adapter.slot);
  *free = entries_.emplace_back(adapter);
}

void ModelList::remove(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto place = place_of(name);
  if (place == entries_.begin()) throw ApiError(400, fmt::format("'{}' is the base, not an adapter", name));
  entries_.erase(place);
}

}  // namespace tonic
