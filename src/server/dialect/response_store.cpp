#include "server/dialect/response_store.h"

#include <iterator>

namespace tonic {

int64_t StoredResponse::bytes() const {
  constexpr size_t kOverhead = 512;  // The ids, and the nodes that hold it.
  size_t total = kOverhead + messages.capacity() + body.capacity();
  for (const std::string& item : items) total += sizeof(std::string) + item.capacity();
  return static_cast<int64_t>(total);
}

void ResponseStore::add(StoredResponse response) {
  const int64_t bytes = response.bytes();
  if (bytes > max_bytes_) return;
  Responses added = {std::make_shared<const StoredResponse>(std::move(response))};

  const std::scoped_lock lock(mutex_);
  while (bytes_ + bytes > max_bytes_) forget(std::prev(responses_.end()));
  by_id_.emplace(added.front()->id, added.begin());
  responses_.splice(responses_.begin(), added);
  bytes_ += bytes;
}

std::shared_ptr<const StoredResponse> ResponseStore::find(std::string_view id) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return nullptr;
  responses_.splice(responses_.begin(), responses_, found->second);
  return responses_.front();
}

bool ResponseStore::erase(std::string_view id) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return false;
  forget(found->second);
  return true;
}

void ResponseStore::forget(Responses::iterator response) {
  bytes_ -= (*response)->bytes();
  by_id_.erase((*response)->id);
  responses_.erase(response);
}

}  // namespace tonic
