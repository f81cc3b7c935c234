#include "model/kv_cache.h"

#include <numeric>

namespace tonic {
namespace {

// Layers that share their groups of pages.
struct LayerKind {
  std::vector<int> layers;
  int parts = 1;  // How many of them fill a page.

  int pages() const { return static_cast<int>(ceil_div(std::ssize(layers), parts)); }
};

std::map<int, DeltaHeads> recurrent_layers(const ModelSpec& spec) {
  std::map<int, DeltaHeads> found;
  for (int layer = 0; layer < std::ssize(spec.layers); ++layer) {
    if (const auto* net = std::get_if<DeltaNetSpec>(&spec.layers[layer].mixer)) found[layer] = heads_of(*net);
  }
  return found;
}

bool has_pages(const LayerSpec& layer) { return layer.attends() && !layer.attention().kv_source; }

void share_places(const std::vector<LayerSpec>& layers, std::vector<CacheLayout::Place>& places) {
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (layers[layer].attends()) places[layer] = places[layers[layer].attention().kv_source.value_or(layer)];
  }
}

}  // namespace

CacheLayout::CacheLayout(const Model& model, bool fp8)
    : dtype(fp8 ? DType::fp8 : model.format().activations),
      activations(model.format().activations),
      places(model.spec().layers.size()),
      recurrent(recurrent_layers(model.spec())) {
  const std::vector<LayerSpec>& layers = model.spec().layers;
  LayerKind full;
  LayerKind windowed;
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    if (!has_pages(layers[layer])) continue;
    const AttentionSpec& attention = layers[layer].attention();
    const bool slides = attention.window > 0 && attention.window < model.format().context;
    places[layer].elements = heads_of(attention).page_elements();
    (slides ? windowed : full).layers.push_back(layer);
    if (slides) groups.window = std::max(groups.window, attention.window);
  }

  // The two kinds share tensors if the pages of each are alike, and those of one fill the other's exactly.
  const int64_t largest = std::ranges::max(places, {}, &Place::elements).elements;
  const auto fills_pages = [&](LayerKind& kind) {
    if (!kind.layers.empty()) kind.parts = static_cast<int>(largest / places[kind.layers.front()].elements);
    return std::ranges::all_of(kind.layers,
                               [&](int layer) { return places[layer].elements * kind.parts == largest; });
  };
  if (!fills_pages(full) || !fills_pages(windowed)) {
    full.layers.insert(full.layers.end(), windowed.layers.begin(), windowed.layers.end());
    full.parts = 1;
    windowed = {};
  }

  const int group_size = std::gcd(full.pages(), windowed.pages());
  groups = {
      full.pages() / group_size, windowed.pages() / group_size, groups.window, full.parts, windowed.parts,
      !recurrent.empty()};
  page_elements.resize(group_size);
  for (int first_page = 0; const LayerKind& kind : {full, windowed}) {
    for (int index = 0; index < std::ssize(kind.layers); ++index) {
      const int page = first_page + index / kind.parts;
      Place& place = places[kind.layers[index]];
      place = {page / group_size, page % group_size, index % kind.parts, place.elements};
      page_elements[place.tensor] = place.elements * kind.parts;
    }
    first_page += kind.pages();
  }
  share_places(layers, places);
}

// Layers of one size fill a tensor's parts and groups in turn. They take the groups that see furthest.
CacheLayout::CacheLayout(const Model& drafter, const CacheLayout& target)
    : dtype(target.dtype),
      activations(target.activations),
      groups(target.groups),
      places(drafter.spec().layers.size()),
      recurrent(recurrent_layers(drafter.spec())) {
  const std::vector<LayerSpec>& layers = drafter.spec().layers;
  const int parts = groups.parts_of(0);
  const int in_tensor = parts * (groups.full > 0 ? groups.full : groups.windowed);
  std::map<int64_t, std::pair<int, int>> filling;  // By size: a tensor, and how many layers have that size.
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (!has_pages(layers[layer])) continue;
    const int64_t elements = heads_of(layers[layer].attention()).page_elements();
    auto& [tensor, count] = filling[elements];
    const int index = count++ % in_tensor;
    if (index == 0) {
      tensor = static_cast<int>(page_elements.size());
      page_elements.push_back(parts * elements);
    }
    places[layer] = {index / parts, tensor, index % parts, elements};
  }
  share_places(layers, places);
  groups.has_states |= !recurrent.empty();
}

int64_t CacheLayout::page_bytes() const {
  return std::reduce(page_elements.begin(), page_elements.end()) * size_of(dtype);
}

int64_t CacheLayout::slot_bytes() const {
  int64_t bytes = 0;
  for (const auto& [_, heads] : recurrent)
    bytes += heads.state_elements() * size_of(wide_type(activations)) +
             heads.history_elements() * size_of(activations);
  return bytes;
}

KvCache::KvCache(Pool& pool, const CacheLayout& layout, int64_t pages, int64_t slots)
    : groups_(layout.groups), places_(layout.places) {
  for (const int64_t elements : layout.page_elements)
    tensors_.push_back(pool.add(layout.dtype, pages, elements));
  for (const auto& [layer, heads] : layout.recurrent) {
    states_[layer] = {pool.add(wide_type(layout.activations), slots, heads.state_elements()),
                      pool.add(layout.activations, slots, heads.history_elements())};
  }
}

// The batch's page numbers count parts, so a layer sees its tensor from its own first part on.
Tensor KvCache::pages(int layer) const {
  const auto [group, tensor, part, elements] = places_[layer];
  return tensors_[tensor].view(part * elements, tensors_[tensor].count() / elements - part, elements);
}

int64_t KvCache::window_of(int layer, int64_t wanted) const {
  const bool fits = group_of(layer) < groups_.full || (wanted > 0 && wanted <= groups_.window);
  return fits ? wanted : groups_.window;
}

Heads heads_of(const AttentionSpec& attention) {
  return {static_cast<int32_t>(attention.heads), static_cast<int32_t>(attention.kv_heads),
          static_cast<int32_t>(attention.head_dim)};
}

DeltaHeads heads_of(const DeltaNetSpec& net) {
  static_assert(DeltaNetSpec::kMaxTaps == DeltaHeads::kMaxTaps);
  return {static_cast<int32_t>(net.key_heads), static_cast<int32_t>(net.value_heads),
          static_cast<int32_t>(net.key_dim), static_cast<int32_t>(net.value_dim), net.interleaved};
}

}  // namespace tonic
