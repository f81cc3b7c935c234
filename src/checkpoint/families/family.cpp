#include "checkpoint/families/family.h"

#include <fmt/format.h>

#include "core/error.h"

namespace tonic {

namespace {

// A convolution's filter has a middle dimension for the one input of each channel.
std::vector<int64_t> stored_shape(const Parameter& parameter, int64_t rows) {
  if (parameter.role == Role::delta_filter) return {rows, 1, parameter.cols};
  const bool is_matrix =
      parameter.kind == ParameterKind::table || parameter.kind == ParameterKind::projection;
  return is_matrix ? std::vector{rows, parameter.cols} : std::vector{rows * parameter.cols};
}

}  // namespace

std::vector<StoredPart> Family::parts(const Parameter& parameter, const ModelSpec& /*spec*/) const {
  const char* suffix = parameter.kind == ParameterKind::coefficients ? ""
                       : parameter.kind == ParameterKind::bias       ? ".bias"
                                                                     : ".weight";
  std::vector<StoredPart> parts;
  int64_t first_row = 0;
  for (int64_t expert = 0; expert < parameter.experts; ++expert) {
    const std::vector<std::string> names = modules(parameter, expert);
    for (size_t segment = 0; segment < parameter.segments.size(); ++segment) {
      const std::string name = names[std::min(segment, names.size() - 1)] + suffix;
      if (parts.empty() || parts.back().name != name)
        parts.push_back({.name = name, .first_row = first_row, .rows = 0, .cols = parameter.cols});
      parts.back().rows += parameter.segments[segment];
      parts.back().shape = stored_shape(parameter, parts.back().rows);
      first_row += parameter.segments[segment];
    }
  }
  return parts;
}

std::vector<std::string> Family::modules(const Parameter& parameter, int64_t expert) const {
  std::vector<std::string> found =
      listed({{Role::embedding, "model.embed_tokens"},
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
              {Role::head, "lm_head"}},
             parameter, expert);
  if (found.empty()) fail("{} has no tensor for {}", name(), parameter.name());
  return found;
}

std::vector<std::string> Family::listed(ModuleNames names, const Parameter& parameter, int64_t expert) {
  const std::string place = parameter.routed ? fmt::format("experts.{}.", expert) : "";
  std::vector<std::string> found;
  for (const auto& [role, module] : names) {
    if (role == parameter.role) found.push_back(fmt::format(fmt::runtime(module), parameter.layer, place));
  }
  return found;
}

std::vector<std::string> Family::listed_or_usual(ModuleNames names, const Parameter& parameter,
                                                 int64_t expert) const {
  const std::vector<std::string> found = listed(names, parameter, expert);
  return found.empty() ? Family::modules(parameter, expert) : found;
}

std::string Family::in_layer(const Parameter& parameter, std::string_view module) {
  return fmt::format("model.layers.{}.{}", parameter.layer, module);
}

const Family& find_family(std::string_view name, std::string_view origin) {
  std::vector<std::string_view> names;
  for (const auto& group : {dense_families(), fused_families(), routed_families(), gemma_families(),
                            hybrid_families(), multimodal_families()}) {
    for (const Family* family : group) {
      if (family->name() == name) return *family;
      if (names.empty() || names.back() != family->name()) names.push_back(family->name());
    }
  }
  fail("{} is \"{}\", but the supported families are {}", origin, name, fmt::join(names, ", "));
}

}  // namespace tonic
