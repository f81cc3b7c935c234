#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "server/request/served_model.h"

namespace tonic {

// An adapter that has been opened and checked.
struct OpenedAdapter {
  std::shared_ptr<ServedModel> model;
  std::function<void(int slot)> upload;  // For the engine's thread.
};

// Opens the adapter at a path that a client has given, or throws an Error.
using AdapterOpener = std::function<OpenedAdapter(const std::string& name, const std::string& path)>;

// What a request's `model` may name: the base, and its adapters. Any thread may use it.
class ModelList {
 public:
  using Entry = std::shared_ptr<const ServedModel>;

  // The base outlives it.
  ModelList(const ServedModel& base, int slots);

  bool takes_adapters() const { return !slots_.empty(); }
  std::vector<Entry> all() const;

  // No name means the base. These three throw an ApiError.
  Entry find(const std::optional<std::string>& name) const;

  // It calls fill(slot) before any request can name the adapter. Slots are taken in order.
  void add(const std::shared_ptr<ServedModel>& adapter, const std::function<void(int slot)>& fill);

  // Replies under way go on, and keep its slot until they end.
  void remove(const std::string& name);

 private:
  std::vector<Entry>::const_iterator place_of(const std::string& name) const;

  mutable std::mutex mutex_;
  std::vector<Entry> entries_;  // The base comes first.
  std::vector<std::weak_ptr<const ServedModel>> slots_;
  uint64_t loads_ = 0;
};

}  // namespace tonic
