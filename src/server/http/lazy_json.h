#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "core/json.h"

namespace tonic {

// Text that is written a piece at a time. Its long JSON lists make each item only when the text has reached
// it, so neither the time for a piece nor the memory grows with the whole.
class LazyJson {
 public:
  using MakeItem = std::function<Json(int64_t index)>;

  // A list, or a stand-in for it. It goes into the next value that is added, or into the item being made.
  Json list(int64_t count, MakeItem make_item);

  void add(std::string text) { parts_.push_back({.text = std::move(text)}); }
  void add_json(const Json& value) { insert(parts_.end(), value); }

  bool empty() const { return parts_.empty(); }

  // Moves text to `piece` until that has `bytes` or there is no more.
  void write(std::string& piece, size_t bytes);

 private:
  // Its text, and then the items of a list from `next` on.
  struct Part {
    std::string text;
    int64_t count = 0;
    MakeItem make_item;
    int64_t next = 0;
  };
  using Parts = std::list<Part>;

  void insert(Parts::iterator place, const Json& value);
  void spell_out(const Json& value, Parts& parts);

  Parts parts_;
  std::vector<Part> stand_ins_;  // A stand-in is a binary value, whose subtype is an index of these.
};

}  // namespace tonic
