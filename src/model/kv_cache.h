#pragma once

#include <vector>

#include "model/model.h"

namespace tonic {

// Keys and values in pages of kPageTokens tokens. A page number means the same page in every layer.
class KvCache {
 public:
  KvCache(Pool& pool, const Model& model, int64_t pages);

  // One page's size over all layers.
  static int64_t page_bytes(const Model& model);

  const Tensor& layer(int index) const { return layers_[index]; }

 private:
  std::vector<Tensor> layers_;
};

Heads heads_of(const AttentionSpec& attention);

}  // namespace tonic
