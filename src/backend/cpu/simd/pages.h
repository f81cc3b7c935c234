#pragma once

// A page of the KV cache holds, for each key head in turn, its keys as [dim][kPageTokens] and then its values
// as [kPageTokens][dim]. Both are the way round that attention's products read them.

#include "backend/cpu/simd/vectors.h"
#include "ops/records.h"

namespace tonic::cpu::TONIC_ISA {

template <class T>
struct PageOfHead {
  View<T> keys;
  View<T> values;
};

template <class T>
PageOfHead<T> page_of(const Tensor& cache, const Heads& heads, int64_t page, int64_t kv_head) {
  const int64_t elements = int64_t{kPageTokens} * heads.dim;
  T* start = row_of<T>(cache, page) + 2 * kv_head * elements;
  return {{start, kPageTokens}, {start + elements, heads.dim}};
}

}  // namespace tonic::cpu::TONIC_ISA
