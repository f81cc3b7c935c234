#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/block_pool.h"
#include "engine/request.h"
#include "model/batch.h"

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

  // With recurrent layers.
  int32_t slot = kNoBlock;
  int32_t spare = kNoBlock;        // Takes the state while drafts are verified, if they may end a chunk.
  int32_t resumed = kNoBlock;      // The snapshot that its first piece is to read.
  int64_t in_slot = 0;             // How many of its tokens the slot has taken in.
  std::vector<int64_t> landmarks;  // The positions to come at which a snapshot is wanted, the last first.
};

// Hands out the pages of the KV cache by number, and is the prefix cache.
//
// Only full pages are shared, so nobody writes to one. With recurrent layers a sequence also has a slot of
// state, and a prefix can be resumed only where it has a snapshot of one. A slot is as large as hundreds of
// pages, so snapshots are taken only where a later request is likely to branch off:
//
// - near the end of a prompt, for its other choices and for the conversation's next turn;
// - where a prompt leaves the cached pages, which is the end of what several prompts have in common;
// - where a sequence ends or is preempted, which costs nothing, since its own slot becomes the snapshot;
// - along a long prompt, as long as nothing else needs the slots.
class PagePool {
 public:
  explicit PagePool(const Limits& limits);

  int64_t available_pages() const { return pages_.available(); }
  int64_t cached_pages() const { return pages_.cached(); }

  // Whether the lease should start in a later step: for want of a slot, or for a snapshot that this step
  // writes.
  bool must_wait(Lease& lease, std::span<const int32_t> reusable);

  // Starts a lease with the longest prefix of `reusable` that the cache holds, and returns its length. Does
  // neither if growing to `length` tokens would then leave fewer than `spare` pages available.
  std::optional<int64_t> start(Lease& lease, std::span<const int32_t> reusable, int64_t length,
                               int64_t spare);

  // Extends the lease to `length` tokens, if enough pages are available.
  bool grow(Lease& lease, int64_t length);

  // Makes room for drafts, up to `length` tokens or as near to that as it can, and returns the length.
  int64_t grow_for_drafts(Lease& lease, int64_t length);

  // The slots for a piece that the model has yet to verify.
  static StateSlots draft_states(const Lease& lease);

  // Of the `computed` tokens only the first `kept` were verified. Gives back the pages of the rest, and
  // returns how many tokens the lease now holds. That is fewer than `kept` if a rejected draft ended a chunk
  // of recurrent state: the piece then did no lasting work, and the next must repeat its accepted tokens.
  int64_t keep(Lease& lease, int64_t kept, int64_t computed);

  // A piece takes at most one snapshot, so it must end by this position.
  static int64_t furthest_end(const Lease& lease);

  // The slots for the piece that takes the lease up to `end` in the step being planned.
  StateSlots advance_state(Lease& lease, int64_t begin, int64_t end);

  // Pieces of later steps may read the snapshots that this one writes, and overwrite those that it reads.
  void end_step();

  // Offers the full pages of the sequence's first tokens to other sequences.
  void publish(Lease& lease, std::span<const int32_t> tokens);

  // Gives back what no query from `position` on can see.
  void slide(Lease& lease, int64_t position);

  void end(Lease& lease);

 private:
  // A snapshot that the step being planned reads or writes.
  struct HeldSlot {
    int32_t number;
    bool is_written;
    bool matters = true;
  };

  void identify(Lease& lease, std::span<const int32_t> tokens);
  int64_t cached_places(const Lease& lease, bool with_snapshot) const;
  void start_state(Lease& lease, int64_t places, int64_t reusable);
  bool holds(const Lease& lease, int64_t place, int group) const {
    return group < groups_.full || place >= lease.behind;
  }

  CacheGroups groups_;
  int64_t step_tokens_;
  bool caches_prefixes_;

  PrefixTree tree_;
  BlockPool pages_;
  BlockPool slots_;
  std::vector<HeldSlot> held_slots_;
};

}  // namespace tonic
