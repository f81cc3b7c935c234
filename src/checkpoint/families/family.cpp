#include "checkpoint/families/family.h"

#include <fmt/format.h>

#include "core/error.h"

namespace tonic {

std::vector<StoredPart> Family::parts(const Parameter& parameter, const ModelSpec& /*spec*/) const {
  const bool is_matrix =
      parameter.kind == ParameterKind::table || parameter.kind == ParameterKind::projection;
  const char* suffix = parameter.kind == ParameterKind::sinks  ? ""
                       : parameter.kind == ParameterKind::bias ? ".bias"
                                                               : ".weight";
  std::vector<StoredPart> parts;
  int64_t first_row = 0;
  for (int64_t expert = 0; expert < parameter.experts; ++expert) {
    const std::vector<std::string> names = modules(parameter, expert);
    for (size_t segment = 0; segment < names.size(); ++segment) {
      const int64_t rows =
          names.size() == 1 ? parameter.rows / parameter.experts : parameter.segments[segment];
      parts.push_back(
          {.name = names[segment] + suffix,
           .shape = is_matrix ? std::vector{rows, parameter.cols} : std::vector{rows * parameter.cols},
           .first_row = first_row,
           .rows = rows,
           .cols = parameter.cols});
      first_row += rows;
    }
  }
  return parts;
}

std::vector<std::string> Family::modules(const Parameter& parameter, int64_t expert) const {
  // {0} is the layer, and {1} the expert's place in it.
  constexpr std::pair<Role, std::string_view> kModules[] = {
      {Role::embedding, "model.embed_tokens"},
      {Role::attention_norm, "model.layers.{0}.input_layernorm"},
      {Role::qkv, "model.layers.{0}.self_attn.q_proj"},
      {Role::qkv, "model.layers.{0}.self_attn.k_proj"},
      {Role::qkv, "model.layers.{0}.self_attn.v_proj"},
      {Role::q_norm, "model.layers.{0}.self_attn.q_norm"},
      {Role::k_norm, "model.layers.{0}.self_attn.k_norm"},
      {Role::sinks, "model.layers.{0}.self_attn.sinks"},
      {Role::attention_out, "model.layers.{0}.self_attn.o_proj"},
      {Role::feed_forward_norm, "model.layers.{0}.post_attention_layernorm"},
      {Role::router, "model.layers.{0}.mlp.gate"},
      {Role::gate_up, "model.layers.{0}.mlp.{1}gate_proj"},
      {Role::gate_up, "model.layers.{0}.mlp.{1}up_proj"},
      {Role::down, "model.layers.{0}.mlp.{1}down_proj"},
      {Role::final_norm, "model.norm"},
      {Role::head, "lm_head"}};
  const std::string place = parameter.routed ? fmt::format("experts.{}.", expert) : "";
  std::vector<std::string> found;
  for (const auto& [role, module] : kModules) {
    if (role == parameter.role) found.push_back(fmt::format(fmt::runtime(module), parameter.layer, place));
  }
  if (found.empty()) fail("{} has no tensor for {}", name(), parameter.name());
  return found;
}

std::string Family::in_layer(const Parameter& parameter, std::string_view module) {
  return fmt::format("model.layers.{}.{}", parameter.layer, module);
}

const Family& find_family(std::string_view name, std::string_view origin) {
  std::vector<std::string_view> names;
  for (const auto& group : {dense_families(), fused_families(), routed_families()}) {
    for (const Family* family : group) {
      if (family->name() == name) return *family;
      names.push_back(family->name());
    }
  }
  fail("{} is \"{}\", but the supported families are {}", origin, name, fmt::join(names, ", "));
}

}  // namespace tonic
