#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tonic {

// It holds its own turn alone, so a conversation's memory grows with its length and not with the square.
struct StoredResponse {
  std::string id;
  std::string previous_id;         // Empty at the start of a conversation.
  std::string messages;            // Its input and output as chat messages: a JSON list, less the brackets.
  std::vector<std::string> items;  // The JSON of each item of its output.
  std::string body;                // As the client got it.

  int64_t bytes() const;
};

// The Responses API's memory. It forgets what has gone unused for longest. Any thread may call it.
class ResponseStore {
 public:
  explicit ResponseStore(int64_t max_bytes) : max_bytes_(max_bytes) {}

  // One that is larger than the whole store is not kept.
  void add(StoredResponse response);

  // Null if there is none.
  std::shared_ptr<const StoredResponse> find(std::string_view id);

  // Returns whether there was one.
  bool erase(std::string_view id);

 private:
  using Responses = std::list<std::shared_ptr<const StoredResponse>>;

  void forget(Responses::iterator response);

  const int64_t max_bytes_;
  std::mutex mutex_;
  Responses responses_;  // The last to be used comes first.
  std::unordered_map<std::string_view, Responses::iterator> by_id_;
  int64_t bytes_ = 0;
};

}  // namespace tonic
