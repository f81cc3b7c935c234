#include "model/kv_cache.h"

#include <numeric>

namespace tonic {

CacheLayout::CacheLayout(const Model& model, bool fp8)
    : dtype(fp8 ? DType::fp8 : model.format().activations) {
  const std::vector<LayerSpec>& layers = model.spec().layers;
  const auto elements_of = [](const LayerSpec& layer) { return heads_of(layer.attention).page_elements(); };

  // Layers with pages of different sizes cannot share tensors, so they all stay in one group.
  const bool alike =
      std::ranges::count(layers, elements_of(layers.front()), elements_of) == std::ssize(layers);
  const auto slides = [&](const LayerSpec& layer) {
    return alike && layer.attention.window > 0 && layer.attention.window < model.format().context;
  };
  const auto sliding = static_cast<int>(std::ranges::count_if(layers, slides));
  const auto others = static_cast<int>(layers.size()) - sliding;
  const int group_size = std::gcd(others, sliding);
  groups = {.full = others / group_size, .windowed = sliding / group_size};

  page_elements.resize(group_size);
  for (int next_full = 0, next_sliding = others; const LayerSpec& layer : layers) {
    const int rank = slides(layer) ? next_sliding++ : next_full++;
    places.push_back({.group = rank / group_size, .tensor = rank % group_size});
    page_elements[rank % group_size] = elements_of(layer);
    if (slides(layer)) groups.window = std::max(groups.window, layer.attention.window);
  }
}

int64_t CacheLayout::page_bytes() const {
  return std::reduce(page_elements.begin(), page_elements.end()) * size_of(dtype);
}

KvCache::KvCache(Pool& pool, const CacheLayout& layout, int64_t pages) : places_(layout.places) {
  for (const int64_t elements : layout.page_elements)
    tensors_.push_back(pool.add(layout.dtype, pages, elements));
}

Heads heads_of(const AttentionSpec& attention) {
  return {static_cast<int32_t>(attention.heads), static_cast<int32_t>(attention.kv_heads),
          static_cast<int32_t>(attention.head_dim)};
}

}  // namespace tonic
