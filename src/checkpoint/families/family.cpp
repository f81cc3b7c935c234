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
  const auto at = [&](std::string_view module) { return in_layer(parameter, module); };
  const std::string mlp = parameter.routed ? fmt::format("mlp.experts.{}.", expert) : "mlp.";
  switch (parameter.role) {
    case Role::embedding:
      return {"model.embed_tokens"};
    case Role::attention_norm:
      return {at("input_layernorm")};
    case Role::qkv:
      return {at("self_attn.q_proj"), at("self_attn.k_proj"), at("self_attn.v_proj")};
    case Role::q_norm:
      return {at("self_attn.q_norm")};
    case Role::k_norm:
      return {at("self_attn.k_norm")};
    case Role::sinks:
      return {at("self_attn.sinks")};
    case Role::attention_out:
      return {at("self_attn.o_proj")};
    case Role::feed_forward_norm:
      return {at("post_attention_layernorm")};
    case Role::router:
      return {at("mlp.gate")};
    case Role::gate_up:
      return {at(mlp + "gate_proj"), at(mlp + "up_proj")};
    case Role::down:
      return {at(mlp + "down_proj")};
    case Role::final_norm:
      return {"model.norm"};
    case Role::head:
      return {"lm_head"};
    default:
      fail("{} has no tensor for {}", name(), parameter.name());
  }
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
