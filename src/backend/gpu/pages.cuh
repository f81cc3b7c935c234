#pragma once

#include "backend/gpu/launch.cuh"

namespace tonic::gpu {

// A page holds the key heads and then the value heads, each as [kPageTokens, dim]. `head` counts through
// both.
template <class T>
__device__ __forceinline__ T* cached_head(Matrix<T> cache, int dim, int page, int head, int place) {
  return cache[page] + (head * kPageTokens + place) * dim;
}

// Where attention finds one sequence's keys and values for one KV head: in the batch, or in pages.
template <class T>
class KeysAndValues {
 public:
  __device__ KeysAndValues(Matrix<T> qkv, Matrix<T> cache, const int32_t* page_table, const Heads& heads,
                           const Tile& tile, int kv_head)
      : pages_(cache ? page_table + tile.first_page : nullptr),
        first_(cache ? cached_head(cache, heads.dim, 0, kv_head, 0)
                     : qkv[tile.first_row - tile.first_position] + heads.q_width() + kv_head * heads.dim),
        stride_(cache ? cache.cols : qkv.cols),
        dim_(heads.dim),
        to_value_(heads.kv_width() * (cache ? kPageTokens : 1)) {}

  __device__ const T* key(unsigned position) const {
    if (pages_ == nullptr) return first_ + int64_t{stride_} * position;
    return first_ + int64_t{stride_} * pages_[position / kPageTokens] + position % kPageTokens * dim_;
  }

  __device__ const T* value(unsigned position) const { return key(position) + to_value_; }

 private:
  const int32_t* pages_;
  const T* first_;
  int stride_;
  int dim_;
  int to_value_;
};

}  // namespace tonic::gpu
