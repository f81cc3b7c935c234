#include "engine/fair_queue.h"

#include <algorithm>
#include <utility>

namespace tonic {

RequestGroup* FairQueue::find(GroupId id) {
  const auto found = places_.find(id);
  return found == places_.end() ? nullptr : &*found->second;
}

void FairQueue::add(GroupId id, Sequence sequence) {
  if (!places_.contains(id)) places_[id] = groups_.insert(groups_.end(), {.id = id});
  sequence.group = find(id);
  sequence.group->waiting.push_back(std::move(sequence));
  ++size_;
}

std::optional<Sequence> FairQueue::remove(RequestId id) {
  for (RequestGroup& group : groups_) {
    const auto found = std::ranges::find(group.waiting, id, &Sequence::id);
    if (found == group.waiting.end()) continue;
    Sequence sequence = std::move(*found);
    group.waiting.erase(found);
    --size_;
    forget_if_empty(group);
    return sequence;
  }
  return std::nullopt;
}

const RequestGroup* FairQueue::next() const {
  if (size_ == 0) return nullptr;
  const RequestGroup* best = nullptr;
  for (const RequestGroup& group : groups_) {
    if (!is_ready(group)) continue;
    if (group.running < share_) return &group;
    if (best == nullptr || group.running / share_ < best->running / share_) best = &group;
  }
  return best;
}

RequestGroup* FairQueue::newcomer_with_shortest_prompt() {
  const auto length = [](const RequestGroup& group) { return group.waiting.front().tokens.size(); };
  RequestGroup* best = nullptr;
  for (RequestGroup& group : groups_) {
    if (is_ready(group) && group.admissions == 0 && (best == nullptr || length(group) < length(*best)))
      best = &group;
  }
  return best;
}

Sequence FairQueue::take(RequestGroup& group) {
  Sequence sequence = std::move(group.waiting.front());
  group.waiting.pop_front();
  --size_;
  ++group.running;
  if (++group.admissions % share_ == 0) groups_.splice(groups_.end(), groups_, places_.at(group.id));
  return sequence;
}

void FairQueue::put_back(Sequence sequence) {
  RequestGroup& group = *sequence.group;
  group.waiting.push_front(std::move(sequence));
  ++size_;
  --group.running;
  groups_.splice(groups_.begin(), groups_, places_.at(group.id));
}

void FairQueue::retire(const Sequence& sequence) {
  --sequence.group->running;
  forget_if_empty(*sequence.group);
}

void FairQueue::forget_if_empty(const RequestGroup& group) {
  if (group.running == 0 && group.waiting.empty()) groups_.erase(places_.extract(group.id).mapped());
}

}  // namespace tonic
