#include "bench/model_work.h"

#include <algorithm>
#include <cmath>

#include "model/kv_cache.h"

namespace tonic {
namespace {

bool is_layer_product(const Parameter& parameter) {
  return parameter.kind == ParameterKind::projection ||
         (parameter.kind == ParameterKind::table && parameter.layer != kNoLayer);
}

double keys_seen(const AttentionSpec& attention, double context) {
  return attention.window > 0 ? std::min(context, static_cast<double>(attention.window)) : context;
}

}  // namespace

double layer_flops(const Model& model, int64_t length) {
  double flops = 0;
  for (const Parameter& parameter : model.parameters()) {
    if (is_layer_product(parameter)) flops += 2.0 * parameter.active_count();
  }
  for (const AttentionSpec& attention : attentions_of(model.spec())) {
    const double most = keys_seen(attention, length);
    flops += 4.0 * attention.heads * attention.head_dim * (most - most * most / (2.0 * length));
  }
  for (const auto& [_, heads] : CacheLayout(model).recurrent) flops += 6.0 * heads.state_elements();
  return flops;
}

double head_flops(const Model& model) { return 2.0 * model.spec().vocabulary * model.spec().hidden; }

double prefill_flops(const Model& model, int64_t length) {
  double spared = 0;
  for (const Parameter& parameter : model.parameters()) {
    const bool follows_attention = parameter.layer + 1 == std::ssize(model.spec().layers) &&
                                   parameter.role != Role::qkv && parameter.role != Role::delta_in;
    if (is_layer_product(parameter) && follows_attention) spared += 2.0 * parameter.active_count();
  }
  return length * layer_flops(model, length) - (length - 1) * spared + head_flops(model);
}

double decode_bytes(const Model& model, int64_t sequences, double context) {
  const auto bytes_of = [](const EncodedTensor& weight) {
    return weight.bytes() + static_cast<double>(weight.group_scales().bytes()) / weight.encoding.group_rows;
  };
  double bytes = bytes_of(model.weight(Role::head).values);
  for (int index = 0; index < model.parameters().size(); ++index) {
    const Parameter& parameter = model.parameters()[index];
    if (!is_layer_product(parameter)) continue;

    // The share of the experts that some sequence uses, if they all choose at random.
    const double unused = 1 - static_cast<double>(parameter.active_count()) / parameter.count();
    bytes += (1 - std::pow(unused, sequences)) * bytes_of(model.weight(index).values);
  }
  for (const auto& [_, heads] : CacheLayout(model).recurrent)
    bytes += sequences * 4.0 * heads.state_elements();
  for (const AttentionSpec& attention : attentions_of(model.spec())) {
    bytes += sequences * keys_seen(attention, context) * 2 * attention.kv_heads * attention.head_dim *
             size_of(model.format().activations);
  }
  return bytes;
}

}  // namespace tonic
