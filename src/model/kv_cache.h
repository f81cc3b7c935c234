#pragma once

#include <vector>

#include "model/cache_groups.h"
#include "model/model.h"

namespace tonic {

// What each layer remembers of a sequence. One that attends has pages of keys and values, and the n-th layers
// of all groups share the n-th tensor of them. A recurrent one has a slot of state.
struct CacheLayout {
  struct Place {
    int group = 0;
    int tensor = 0;
    int part = 0;          // Of a page that holds several layers.
    int64_t elements = 0;  // In the layer's own page. Zero if it has none.
  };

  // FP8 halves the size of the pages, and rounds the keys and values.
  explicit CacheLayout(const Model& model, bool fp8 = false);

  // For a drafter, which goes by the numbers of its target's pages and has tensors of its own for them.
  CacheLayout(const Model& drafter, const CacheLayout& target);

  int64_t page_bytes() const;
  int64_t token_bytes() const { return page_bytes() * groups.count() / kPageTokens; }
  int64_t slot_bytes() const;

  DType dtype;
  DType activations;
  CacheGroups groups;
  std::vector<Place> places;            // For each layer.
  std::vector<int64_t> page_elements;   // For each tensor.
  std::map<int, DeltaHeads> recurrent;  // By layer.
};

class KvCache {
 public:
  // As in DeltaNet.
  struct State {
    Tensor states;
    Tensor histories;
  };

  KvCache(Pool& pool, const CacheLayout& layout, int64_t pages, int64_t slots);

  Tensor pages(int layer) const;
  int group_of(int layer) const { return places_[layer].group; }

  // What a layer whose own window is `wanted` can see. A drafter has no more pages than its target keeps.
  int64_t window_of(int layer, int64_t wanted) const;

  const State& state(int layer) const { return states_.at(layer); }

 private:
  CacheGroups groups_;
  std::vector<CacheLayout::Place> places_;
  std::vector<Tensor> tensors_;
  std::map<int, State> states_;
};

Heads heads_of(const AttentionSpec& attention);
DeltaHeads heads_of(const DeltaNetSpec& net);

}  // namespace tonic
