#include "model/kv_cache.h"

namespace tonic {

KvCache::KvCache(Pool& pool, const Model& model, int64_t pages) {
  for (const LayerSpec& layer : model.spec().layers) {
    layers_.push_back(pool.add(model.format().activations, pages, heads_of(layer.attention).page_elements()));
  }
}

int64_t KvCache::page_bytes(const Model& model) {
  int64_t elements = 0;
  for (const LayerSpec& layer : model.spec().layers) elements += heads_of(layer.attention).page_elements();
  return elements * size_of(model.format().activations);
}

Heads heads_of(const AttentionSpec& attention) {
  return {static_cast<int32_t>(attention.heads), static_cast<int32_t>(attention.kv_heads),
          static_cast<int32_t>(attention.head_dim)};
}

}  // namespace tonic
