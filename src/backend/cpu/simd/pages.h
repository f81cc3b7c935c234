#pragma once

// A page of the KV cache holds, for each key head in turn, its keys as one panel of packing.h and then its
// values as [kPageTokens][dim]. Both are the way round that attention's products read them.

#include "backend/cpu/packing.h"
#include "backend/cpu/simd/vectors.h"
#include "ops/records.h"

namespace tonic::cpu::TONIC_ISA {

static_assert(kPageTokens == kPanelWidth);

template <class T>
struct PageOfHead {
  View<T> keys;  // With a group for a row.
  View<T> values;
};

template <class T>
PageOfHead<T> page_of(const Tensor& cache, const Heads& heads, int64_t page, int64_t kv_head) {
  const int64_t elements = int64_t{kPageTokens} * heads.dim;
  T* start = row_of<T>(cache, page) + 2 * kv_head * elements;
  return {{start, kGroupElements<T>}, {start + elements, heads.dim}};
}

}  // namespace tonic::cpu::TONIC_ISA
