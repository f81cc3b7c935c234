#include "engine/page_pool.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace tonic {

PagePool::PagePool(const Limits& limits)
    : groups_(limits.groups),
      step_tokens_(limits.step_tokens),
      caches_prefixes_(limits.caches_prefixes),
      tree_(groups_.count()),
      pages_(limits.pages),
      slots_(limits.state_slots) {}

bool PagePool::must_wait(Lease& lease, std::span<const int32_t> reusable) {
  if (!groups_.has_states) return false;
  identify(lease, reusable);
  const int64_t places = cached_places(lease, true);
  if (places == 0) return slots_.available() == 0;
  const int32_t snapshot = lease.prefixes[places - 1]->snapshot;
  const auto writes_it = [&](const HeldSlot& held) { return held.is_written && held.number == snapshot; };
  return slots_.available() < (slots_.is_used(snapshot) ? 1 : 2) ||
         std::ranges::any_of(held_slots_, writes_it);
}

std::optional<int64_t> PagePool::start(Lease& lease, std::span<const int32_t> reusable, int64_t length,
                                       int64_t spare) {
  identify(lease, reusable);
  const int64_t places = cached_places(lease, groups_.has_states);

  // A page that others are using costs nothing, unless a window will leave it behind and need another.
  int64_t needed = groups_.most_pages(length, step_tokens_);
  for (const PrefixTree::Prefix* prefix : std::span(lease.prefixes).first(places)) {
    for (int group = 0; group < groups_.full; ++group) needed -= pages_.is_used(prefix->pages[group]);
  }
  if (needed + spare > available_pages()) return std::nullopt;

  lease.behind = groups_.windowed > 0 ? groups_.pages_behind(places * kPageTokens) : 0;
  lease.published = places;
  for (int64_t place = 0; place < places; ++place) {
    for (int group = 0; group < groups_.count(); ++group) {
      lease.pages.push_back(holds(lease, place, group) ? lease.prefixes[place]->pages[group] : 0);
      if (holds(lease, place, group)) pages_.share(lease.pages.back());
    }
  }
  if (groups_.has_states) start_state(lease, places, std::ssize(reusable));
  return places * kPageTokens;
}

// A template's last few tokens, which open the reply, are often gone from the next turn's prompt.
void PagePool::start_state(Lease& lease, int64_t places, int64_t reusable) {
  constexpr int64_t kOpeningTokens = 7;
  if (places > 0) slots_.share(lease.resumed = lease.prefixes[places - 1]->snapshot);
  lease.slot = slots_.take(tree_);
  if (!caches_prefixes_) return;
  const int64_t near_end = (reusable - kOpeningTokens) / kPageTokens;
  const int64_t branch = cached_places(lease, false);
  if (near_end > places) lease.landmarks.push_back(near_end * kPageTokens);
  if (branch > places && branch < near_end) lease.landmarks.push_back(branch * kPageTokens);
}

int64_t PagePool::furthest_end(const Lease& lease) {
  return lease.landmarks.size() > 1 ? lease.landmarks.front() - 1 : std::numeric_limits<int64_t>::max();
}

StateSlots PagePool::advance_state(Lease& lease, int64_t begin, int64_t end) {
  constexpr int64_t kLongPiece = 256;
  if (!groups_.has_states) return {};
  if (lease.spare != kNoBlock) return draft_states(lease);
  StateSlots slots{.read = lease.slot, .write = lease.slot};
  if (lease.resumed != kNoBlock)
    held_slots_.push_back({slots.read = std::exchange(lease.resumed, kNoBlock), false});
  lease.in_slot = end;
  if (lease.landmarks.empty()) return slots;

  const bool matters = lease.landmarks.back() <= end;
  const int64_t position = matters ? lease.landmarks.back() : end / kPageTokens * kPageTokens;
  if (matters) lease.landmarks.pop_back();
  if ((!matters && position - begin < kLongPiece) || slots_.available() == 0) return slots;
  PrefixTree::Prefix* const prefix = lease.prefixes[position / kPageTokens - 1];
  if (prefix->snapshot != kNoBlock) return slots;
  slots.snapshot = slots_.take(tree_);
  slots.snapshot_position = static_cast<int32_t>(position);
  slots_.publish(slots.snapshot, prefix, prefix->snapshot);
  held_slots_.push_back({slots.snapshot, true, matters});
  return slots;
}

void PagePool::end_step() {
  for (const HeldSlot& held : std::exchange(held_slots_, {})) slots_.release(held.number, held.matters);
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
int64_t PagePool::cached_places(const Lease& lease, bool with_snapshot) const {
  int64_t longest = 0;
  int64_t after_last_gap = 0;
  for (int64_t places = 1; places <= std::ssize(lease.prefixes); ++places) {
    const std::vector<int32_t>& pages = lease.prefixes[places - 1]->pages;
    const auto missing = std::ranges::find(pages, kNoBlock);
    if (missing < pages.begin() + groups_.full) break;
    if (missing != pages.end()) after_last_gap = places;
    if (with_snapshot && lease.prefixes[places - 1]->snapshot == kNoBlock) continue;
    if (after_last_gap <= groups_.pages_behind(places * kPageTokens)) longest = places;
  }
  return longest;
}

bool PagePool::grow(Lease& lease, int64_t length) {
  const int64_t wanted = ceil_div(length, kPageTokens) * groups_.count();
  if (wanted - std::ssize(lease.pages) > available_pages()) return false;
  while (std::ssize(lease.pages) < wanted) lease.pages.push_back(pages_.take(tree_));
  return true;
}

// Within a chunk, a slot only notes each position's inputs, and later ones can replace those of a draft.
int64_t PagePool::grow_for_drafts(Lease& lease, int64_t length) {
  const int64_t places = (std::ssize(lease.pages) + available_pages()) / groups_.count();
  length = std::min(length, places * kPageTokens);
  if (const int64_t chunk_end = round_up(lease.in_slot + 1, SequenceSpan::kChunk);
      groups_.has_states && length >= chunk_end) {
    if (slots_.available() > 0) {
      lease.spare = slots_.take(tree_);
    } else {
      length = chunk_end - 1;
    }
  }
  grow(lease, length);
  return length;
}

StateSlots PagePool::draft_states(const Lease& lease) {
  return {.read = lease.slot, .write = lease.spare != kNoBlock ? lease.spare : lease.slot};
}

int64_t PagePool::keep(Lease& lease, int64_t kept, int64_t computed) {
  for (; std::ssize(lease.pages) > ceil_div(kept + 1, kPageTokens) * groups_.count(); lease.pages.pop_back())
    pages_.release(lease.pages.back());
  if (!groups_.has_states) return kept;
  if (lease.spare == kNoBlock) return lease.in_slot = kept;
  if (computed > lease.in_slot && kept / SequenceSpan::kChunk == computed / SequenceSpan::kChunk) {
    std::swap(lease.slot, lease.spare);
    lease.in_slot = kept;
  }
  slots_.release(std::exchange(lease.spare, kNoBlock));
  return lease.in_slot;
}

// Where another sequence has already offered the same tokens, this one's page stays its own.
void PagePool::publish(Lease& lease, std::span<const int32_t> tokens) {
  identify(lease, tokens);
  const int64_t places = std::min(std::ssize(lease.prefixes), std::ssize(tokens) / kPageTokens);
  for (; lease.published < places; ++lease.published) {
    PrefixTree::Prefix* const prefix = lease.prefixes[lease.published];
    for (int group = 0; group < groups_.count(); ++group)
      pages_.publish(lease.pages[lease.published * groups_.count() + group], prefix, prefix->pages[group]);
  }
}

void PagePool::slide(Lease& lease, int64_t position) {
  for (; groups_.windowed > 0 && lease.behind < groups_.pages_behind(position); ++lease.behind) {
    for (int group = groups_.full; group < groups_.count(); ++group) {
      pages_.release(std::exchange(lease.pages[lease.behind * groups_.count() + group], 0));
    }
  }
}

// From the last page back, so that a prefix loses its end before its start.
void PagePool::end(Lease& lease) {
  for (int64_t index = std::ssize(lease.pages) - 1; index >= 0; --index) {
    if (holds(lease, index / groups_.count(), index % groups_.count())) pages_.release(lease.pages[index]);
  }
  if (const int64_t places = lease.in_slot / kPageTokens; places > 0 && places <= std::ssize(lease.prefixes))
    slots_.publish(lease.slot, lease.prefixes[places - 1], lease.prefixes[places - 1]->snapshot);
  for (const int32_t slot : {lease.resumed, lease.spare, lease.slot}) {
    if (slot != kNoBlock) slots_.release(slot);
  }
  for (PrefixTree::Prefix* const prefix : lease.prefixes) tree_.release(prefix);
  lease = {};
}

}  // namespace tonic
