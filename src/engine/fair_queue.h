#pragma once

#include <list>
#include <optional>
#include <unordered_map>
#include <utility>

#include "engine/sequence.h"

namespace tonic {

// The sequences that one client has asked for at once. It lasts while any of them is running or waiting.
struct RequestGroup {
  GroupId id;
  std::list<Sequence> waiting;
  int64_t running = 0;
  int64_t admissions = 0;
  bool paused = false;

  // On the scheduler's clock of mask work: when the work that it has had will have been earned.
  int64_t masks_paid_at = 0;
};

// Holds the waiting sequences, and says whose turn it is.
//
// Groups take turns, `share` sequences at a time, and one that runs fewer whole shares goes first. So a group
// no larger than a share is served in order of arrival, and its sequences run together and share their
// prompt.
class FairQueue {
 public:
  explicit FairQueue(int64_t share) : share_(share) {}

  int64_t size() const { return size_; }
  int64_t groups() const { return std::ssize(groups_); }
  RequestGroup* find(GroupId id);

  void add(GroupId id, Sequence sequence);
  std::optional<Sequence> remove(RequestId id);

  // These give a group that is waiting and not paused, or null.
  const RequestGroup* next() const;
  RequestGroup* next() { return const_cast<RequestGroup*>(std::as_const(*this).next()); }
  RequestGroup* newcomer_with_shortest_prompt();

  // Whether the first would still come after the second if it ran one sequence fewer.
  bool must_yield(const RequestGroup& group, const RequestGroup& to) const {
    return (group.running - 1) / share_ > to.running / share_;
  }

  // A group's first sequence counts as running from take() until put_back() or retire().
  Sequence take(RequestGroup& group);
  void put_back(Sequence sequence);
  void retire(const Sequence& sequence);

 private:
  using Groups = std::list<RequestGroup>;

  static bool is_ready(const RequestGroup& group) { return !group.paused && !group.waiting.empty(); }
  void forget_if_empty(const RequestGroup& group);

  int64_t share_;
  int64_t size_ = 0;
  Groups groups_;  // In the order of their turns.
  std::unordered_map<GroupId, Groups::iterator> places_;
};

}  // namespace tonic
