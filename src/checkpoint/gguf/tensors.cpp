// Between a file's tensors and a model's parameters.

#include <charconv>
#include <numeric>

#include <fmt/format.h>

#include "checkpoint/gguf/traits.h"
#include "core/error.h"

namespace tonic {
namespace {

constexpr std::string_view kBlockPrefix = "blk.";

constexpr RoleModule kUsualModules[] = {{Role::embedding, "token_embd"},
                                        {Role::positions, "position_embd"},
                                        {Role::final_norm, "output_norm"},
                                        {Role::head, "output"},
                                        {Role::attention_norm, "attn_norm"},
                                        {Role::qkv, "attn_q"},
                                        {Role::qkv, "attn_k"},
                                        {Role::qkv, "attn_v"},
                                        {Role::q_norm, "attn_q_norm"},
                                        {Role::k_norm, "attn_k_norm"},
                                        {Role::sinks, "attn_sinks.weight"},
                                        {Role::attention_out, "attn_output"},
                                        {Role::attention_post_norm, "post_attention_norm"},
                                        {Role::delta_in, "attn_qkv"},
                                        {Role::delta_in, "attn_gate"},
                                        {Role::delta_gates, "ssm_beta"},
                                        {Role::delta_gates, "ssm_alpha"},
                                        {Role::delta_filter, "ssm_conv1d.weight"},
                                        {Role::delta_log_rates, "ssm_a"},
                                        {Role::delta_step_biases, "ssm_dt.bias"},
                                        {Role::delta_norm, "ssm_norm"},
                                        {Role::delta_out, "ssm_out"},
                                        {Role::feed_forward_norm, "ffn_norm"},
                                        {Role::router, "ffn_gate_inp"},
                                        {Role::gate_up, "ffn_gate"},
                                        {Role::gate_up, "ffn_up"},
                                        {Role::down, "ffn_down"},
                                        {Role::feed_forward_post_norm, "post_ffw_norm"},
                                        {Role::shared_gate_up, "ffn_gate_shexp"},
                                        {Role::shared_gate_up, "ffn_up_shexp"},
                                        {Role::shared_down, "ffn_down_shexp"},
                                        {Role::shared_gate, "ffn_gate_inp_shexp"},
                                        {Role::shared_post_norm, "post_ffw_norm_1"},
                                        {Role::router_norm, "ffn_gate_inp.scale"},
                                        {Role::experts_norm, "pre_ffw_norm_2"},
                                        {Role::expert_scales, "ffn_down_exps.scale"},
                                        {Role::experts_post_norm, "post_ffw_norm_2"},
                                        {Role::layer_embeddings, "per_layer_token_embd"},
                                        {Role::layer_projections, "per_layer_model_proj"},
                                        {Role::layer_inputs_norm, "per_layer_proj_norm"},
                                        {Role::layer_input_gate, "inp_gate"},
                                        {Role::layer_input_out, "proj"},
                                        {Role::layer_input_post_norm, "post_norm"},
                                        {Role::result_scale, "layer_output_scale.weight"}};

// A file may have all of a role's parts in one tensor instead.
constexpr RoleModule kJoinedModules[] = {{Role::qkv, "attn_qkv"},
                                         {Role::delta_in, "attn_qkv_gate"},
                                         {Role::delta_gates, "ssm_beta_alpha"},
                                         {Role::gate_up, "ffn_gate_up"}};

std::string tensor_name(const Parameter& parameter, std::string_view module) {
  const bool is_whole =
      parameter.kind == ParameterKind::coefficients || module.find('.') != std::string_view::npos;
  const char* suffix = is_whole ? "" : parameter.kind == ParameterKind::bias ? ".bias" : ".weight";
  const std::string block =
      parameter.layer == kNoLayer ? "" : fmt::format("{}{}.", kBlockPrefix, parameter.layer);
  return fmt::format("{}{}{}{}", block, module, parameter.routed ? "_exps" : "", suffix);
}

std::vector<std::string> tensor_names(const GgufArchitecture::Traits& traits, const Parameter& parameter) {
  std::vector<std::string> names;
  for (const auto table : {std::span(traits.modules), std::span<const RoleModule>(kUsualModules)}) {
    for (const auto& [role, module] : table) {
      if (role == parameter.role) names.push_back(tensor_name(parameter, module));
    }
    if (!names.empty()) return names;
  }
  fail("GGUF has no tensor for {}", parameter.name());
}

// In Tonic consecutive value heads share a key head, while in llama.cpp they take the key heads in turn.
// These are the places there of `count` things, of which the last are the value heads', `width` to each.
std::vector<int32_t> tiled_places(const DeltaNetSpec& net, int64_t count, int64_t width) {
  const int64_t group = net.value_heads / net.key_heads;
  const int64_t first = count - net.value_heads * width;
  std::vector<int32_t> places(count);
  std::iota(places.begin(), places.end(), 0);
  for (int64_t head = 0; head < net.value_heads; ++head) {
    const std::span own = std::span(places).subspan(first + head * width, width);
    std::iota(own.begin(), own.end(), first + (head % group * net.key_heads + head / group) * width);
  }
  return places;
}

void tile_value_heads(const DeltaNetSpec& net, Role role, StoredPart& part) {
  if (role == Role::delta_in || role == Role::delta_filter)
    part.row_places = tiled_places(net, part.rows, net.value_dim);
  if (role == Role::delta_gates) part.row_places = tiled_places(net, part.rows, 1);
  if (role == Role::delta_log_rates || role == Role::delta_step_biases)
    part.col_places = tiled_places(net, part.cols, 1);
  if (role == Role::delta_out) part.col_places = tiled_places(net, part.cols, net.value_dim);
}

// The queries, keys, values and output gates of each key head, which llama.cpp sorts by their kind.
std::vector<StoredPart> cut_by_key_head(const DeltaNetSpec& net, const StoredPart& whole) {
  const int64_t values = net.value_heads / net.key_heads * net.value_dim;
  std::vector<StoredPart> parts;
  for (int64_t first_row = 0; first_row < whole.rows;) {
    for (const int64_t rows : {net.key_dim, net.key_dim, values, values}) {
      parts.push_back({.name = fmt::format("{}.from_row_{}.weight", whole.module(), first_row),
                       .shape = {rows, whole.cols},
                       .first_row = first_row,
                       .rows = rows,
                       .cols = whole.cols});
      first_row += rows;
    }
  }
  return parts;
}

Shape shape_of(const GgufTensor& tensor, const Parameter& parameter) {
  const int64_t rows = tensor.rows() / parameter.experts;
  const bool is_vector = tensor.parts.front().shape.size() == 1;
  Shape shape = is_vector ? Shape{rows * parameter.cols} : Shape{rows, parameter.cols};
  if (parameter.routed) shape.insert(shape.begin(), parameter.experts);
  return shape;
}

}  // namespace

int64_t GgufTensor::rows() const {
  return std::transform_reduce(parts.begin(), parts.end(), int64_t{0}, std::plus{},
                               std::mem_fn(&StoredPart::rows));
}

std::vector<StoredPart> GgufArchitecture::parts(const Family& family, const Parameter& parameter,
                                                const ModelSpec& spec) const {
  std::vector<StoredPart> parts = family.text_model().saved_as().Family::parts(parameter, spec);
  const Role role = parameter.role;
  if (parameter.kind == ParameterKind::gain && spec.norm_kind == NormKind::offset_rms &&
      role != Role::delta_norm)
    parts.front().form = StoredPart::Form::plus_one;
  if (role == Role::delta_log_rates) parts.front().form = StoredPart::Form::minus_exp;
  if (role == Role::qkv && traits_->rotates_neighbours) {
    for (StoredPart& part : std::span(parts).first(2)) {
      part.interleaved_rows = part.rows;
      part.group_rows = spec.layers[parameter.layer].attention().head_dim;
    }
  }
  const auto* net =
      parameter.layer == kNoLayer ? nullptr : std::get_if<DeltaNetSpec>(&spec.layers[parameter.layer].mixer);
  if (net == nullptr) return parts;
  if (net->interleaved) return role == Role::delta_in ? cut_by_key_head(*net, parts.front()) : parts;
  if (net->value_heads > net->key_heads) {
    for (StoredPart& part : parts) tile_value_heads(*net, role, part);
  }
  return parts;
}

// The parts take the names in turn, and neighbours of one name are one tensor.
std::vector<GgufTensor> GgufArchitecture::tensors(const ModelConfig& config,
                                                  const TensorFiles::Tensors& stored) const {
  const ParameterTable table(config.spec);
  std::vector<GgufTensor> tensors;
  for (int index = 0; index < table.size(); ++index) {
    const Parameter& parameter = table[index];
    const std::vector<StoredPart> all = parts(*config.family, parameter, config.spec);
    std::vector<std::string> names = tensor_names(*traits_, parameter);
    for (const auto& [role, module] : kJoinedModules) {
      // Where a key head's parts lie together, a joined tensor would have another order.
      if (role != parameter.role || (all.size() > names.size() && !parameter.routed)) continue;
      const std::string joined = tensor_name(parameter, module);
      if (stored.empty() ? parameter.routed && traits_->joins_experts : stored.contains(joined))
        names = {joined};
    }
    for (size_t turn = 0; turn < std::min(names.size(), all.size()); ++turn) {
      if (turn == 0 || names[turn] != names[turn - 1]) tensors.push_back({names[turn], index});
      for (size_t part = turn; part < all.size(); part += names.size())
        tensors.back().parts.push_back(all[part]);
      tensors.back().shape = shape_of(tensors.back(), parameter);
    }
  }
  return tensors;
}

// Beside the rotation's, there may be blocks that guess at further tokens, and the keys and values of a layer
// that reads another's.
bool GgufArchitecture::is_spare(const std::string& tensor, const Json& metadata,
                                const ModelSpec& spec) const {
  if (!tensor.starts_with(kBlockPrefix)) return gguf_rotary_tensors(spec).contains(tensor);
  size_t block = 0;
  const auto [end, error] =
      std::from_chars(&tensor[kBlockPrefix.size()], std::to_address(tensor.end()), block);
  if (error != std::errc{}) return false;
  if (block >= spec.layers.size()) return block < metadata.at(fmt::format("{}.block_count", traits_->name));
  const LayerSpec& layer = spec.layers[block];
  const std::string_view module(end, std::to_address(tensor.end()));
  return layer.attends() && layer.attention().kv_source &&
         (module.starts_with(".attn_k") || module.starts_with(".attn_v"));
}

}  // namespace tonic
