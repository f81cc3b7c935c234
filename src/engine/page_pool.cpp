#include "engine/page_pool.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tonic {

PagePool::PagePool(const Limits& limits)
    : groups_(limits.groups),
      step_tokens_(limits.step_tokens),
      caches_prefixes_(limits.caches_prefixes),
      tree_(groups_.count()),
      pages_(limits.pages),
      free_(limits.pages) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

std::optional<int64_t> PagePool::start(Lease& lease, std::span<const int32_t> reusable, int64_t length,
                                       int64_t spare) {
  identify(lease, reusable);
  const int64_t places = cached_places(lease);

  // A page that others are using costs nothing, unless a window will leave it behind and need another.
  int64_t needed = groups_.most_pages(length, step_tokens_);
  for (const PrefixTree::Prefix* prefix : std::span(lease.prefixes).first(places)) {
    for (int group = 0; group < groups_.full; ++group) needed -= pages_[prefix->pages[group]].users > 0;
  }
  if (needed + spare > available_pages()) return std::nullopt;

  lease.behind = groups_.windowed > 0 ? groups_.pages_behind(places * kPageTokens) : 0;
  lease.published = places;
  for (int64_t place = 0; place < places; ++place) {
    for (int group = 0; group < groups_.count(); ++group) {
      lease.pages.push_back(holds(lease, place, group) ? lease.prefixes[place]->pages[group] : 0);
      if (holds(lease, place, group)) share(lease.pages.back());
    }
  }
  return places * kPageTokens;
}

void PagePool::identify(Lease& lease, std::span<const int32_t> tokens) {
  if (!caches_prefixes_) return;
  for (size_t place = lease.prefixes.size(); place < tokens.size() / kPageTokens; ++place) {
    PrefixTree::Prefix* const parent = place > 0 ? lease.prefixes.back() : nullptr;
    lease.prefixes.push_back(
        tree_.extend(parent, tokens.subspan(place * kPageTokens).first<kPageTokens>(), lease.salt));
  }
}

// A prefix can be resumed if the full groups have all of its pages, and the others those within the window.
int64_t PagePool::cached_places(const Lease& lease) const {
  int64_t longest = 0;
  int64_t after_last_gap = 0;
  for (int64_t places = 1; places <= std::ssize(lease.prefixes); ++places) {
    const std::vector<int32_t>& pages = lease.prefixes[places - 1]->pages;
    const auto missing = std::ranges::find(pages, kNoPage);
    if (missing < pages.begin() + groups_.full) break;
    if (missing != pages.end()) after_last_gap = places;
    if (after_last_gap <= groups_.pages_behind(places * kPageTokens)) longest = places;
  }
  return longest;
}

bool PagePool::grow(Lease& lease, int64_t length) {
  const int64_t wanted = ceil_div(length, kPageTokens) * groups_.count();
  if (wanted - std::ssize(lease.pages) > available_pages()) return false;
  while (std::ssize(lease.pages) < wanted) lease.pages.push_back(take());
  return true;
}

// Where another sequence has already offered the same tokens, this one's page stays its own.
void PagePool::publish(Lease& lease, std::span<const int32_t> tokens) {
  identify(lease, tokens);
  const int64_t places = std::min(std::ssize(lease.prefixes), std::ssize(tokens) / kPageTokens);
  for (; lease.published < places; ++lease.published) {
    PrefixTree::Prefix* const prefix = lease.prefixes[lease.published];
    for (int group = 0; group < groups_.count(); ++group) {
      if (prefix->pages[group] != kNoPage) continue;
      prefix->pages[group] = lease.pages[lease.published * groups_.count() + group];
      pages_[prefix->pages[group]].prefix = prefix;
      PrefixTree::hold(prefix);
    }
  }
}

void PagePool::slide(Lease& lease, int64_t position) {
  for (; groups_.windowed > 0 && lease.behind < groups_.pages_behind(position); ++lease.behind) {
    for (int group = groups_.full; group < groups_.count(); ++group) {
      release(std::exchange(lease.pages[lease.behind * groups_.count() + group], 0));
    }
  }
}

// From the last page back, so that a prefix loses its end before its start.
void PagePool::end(Lease& lease) {
  for (int64_t index = std::ssize(lease.pages) - 1; index >= 0; --index) {
    if (holds(lease, index / groups_.count(), index % groups_.count())) release(lease.pages[index]);
  }
  for (PrefixTree::Prefix* const prefix : lease.prefixes) tree_.release(prefix);
  lease = {};
}

int32_t PagePool::take() {
  if (free_.empty()) {
    const int32_t evicted = cached_.front();
    cached_.pop_front();
    free_.push_back(evicted);
    PrefixTree::Prefix* const prefix = std::exchange(pages_[evicted].prefix, nullptr);
    std::ranges::replace(prefix->pages, evicted, kNoPage);
    tree_.release(prefix);
  }
  const int32_t number = free_.back();
  free_.pop_back();
  pages_[number].users = 1;
  return number;
}

void PagePool::share(int32_t number) {
  Page& page = pages_[number];
  if (page.users++ == 0) cached_.erase(page.in_cached);
}

void PagePool::release(int32_t number) {
  Page& page = pages_[number];
  if (--page.users > 0) return;
  if (page.prefix != nullptr) {
    page.in_cached = cached_.insert(cached_.end(), number);
  } else {
    free_.push_back(number);
  }
}

}  // namespace tonic
