#pragma once

#include <vector>

#include "model/cache_groups.h"
#include "model/model.h"

namespace tonic {

// Where each layer keeps its keys and values. The n-th layers of all groups share the n-th tensor of pages.
struct CacheLayout {
  struct Place {
    int group;
    int tensor;
  };

  // FP8 halves the size, and rounds the keys and values.
  explicit CacheLayout(const Model& model, bool fp8 = false);

  int64_t page_bytes() const;
  int64_t token_bytes() const { return page_bytes() * groups.count() / kPageTokens; }

  DType dtype;
  CacheGroups groups;
  std::vector<Place> places;           // For each layer.
  std::vector<int64_t> page_elements;  // For each tensor.
};

class KvCache {
 public:
  KvCache(Pool& pool, const CacheLayout& layout, int64_t pages);

  const Tensor& layer(int index) const { return tensors_[places_[index].tensor]; }
  int group_of(int layer) const { return places_[layer].group; }

 private:
  std::vector<CacheLayout::Place> places_;
  std::vector<Tensor> tensors_;
};

Heads heads_of(const AttentionSpec& attention);

}  // namespace tonic
