#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "engine/prefix_tree.h"
#include "engine/request.h"

namespace tonic {

// What one sequence has of a PagePool. A "place" is a run of kPageTokens positions.
struct Lease {
  // [place][group]. A page that has been given back reads 0, since kernels expect every entry to be some
  // page.
  std::vector<int32_t> pages;
  int64_t behind = 0;                         // The places that the windowed groups have given back.
  int64_t published = 0;                      // The places that other sequences can find.
  std::vector<PrefixTree::Prefix*> prefixes;  // That end at each place, as far as they are known.
  std::string salt;  // Set before it starts. It shares pages only with leases that have the same.
};

// Hands out the pages of the KV cache by number, and is the prefix cache.
//
// A page is free, used by one or more sequences, or cached: unused, but still holding the end of a known
// prefix. Only full pages are shared, so nobody writes to one. Free pages are taken first, and then the
// cached ones that have been unused for longest.
class PagePool {
 public:
  explicit PagePool(const Limits& limits);

  int64_t available_pages() const { return std::ssize(free_) + cached_pages(); }
  int64_t cached_pages() const { return std::ssize(cached_); }

  // Starts a lease with the longest prefix of `reusable` that the cache holds, and returns its length. Does
  // neither if growing to `length` tokens would then leave fewer than `spare` pages available.
  std::optional<int64_t> start(Lease& lease, std::span<const int32_t> reusable, int64_t length,
                               int64_t spare);

  // Extends the lease to `length` tokens, if enough pages are available.
  bool grow(Lease& lease, int64_t length);

  // Offers the full pages of the sequence's first tokens to other sequences.
  void publish(Lease& lease, std::span<const int32_t> tokens);

  // Gives back what no query from `position` on can see.
  void slide(Lease& lease, int64_t position);

  void end(Lease& lease);

 private:
  struct Page {
    int32_t users = 0;
    PrefixTree::Prefix* prefix = nullptr;
    std::list<int32_t>::iterator in_cached;
  };

  void identify(Lease& lease, std::span<const int32_t> tokens);
  int64_t cached_places(const Lease& lease) const;
  bool holds(const Lease& lease, int64_t place, int group) const {
    return group < groups_.full || place >= lease.behind;
  }

  int32_t take();
  void share(int32_t number);
  void release(int32_t number);

  CacheGroups groups_;
  int64_t step_tokens_;
  bool caches_prefixes_;

  PrefixTree tree_;
  std::vector<Page> pages_;
  std::vector<int32_t> free_;  // The last is taken first, so that a light load keeps to the same memory.
  std::list<int32_t> cached_;  // The first is taken first.
};

}  // namespace tonic
